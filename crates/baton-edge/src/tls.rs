//! TLS and mutual TLS, from PEM files that may be renewed in place.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{self, RootCertStore, ServerConfig};
use tonic::transport::{ClientTlsConfig, Endpoint, Identity};

use crate::watched::{NamedFile, Watched};
use crate::{Error, Result, root_cause};

/// One side's own certificate and key, and the authority that signs the other side's.
#[derive(Clone, Copy, Debug)]
pub struct TlsFiles<'a> {
    /// The settings that gave the three paths.
    settings: [&'static str; 3],
    paths: [Option<&'a Path>; 3],
}

impl<'a> TlsFiles<'a> {
    /// A router's ports: `--tls-cert`, `--tls-key` and `--tls-client-ca`.
    pub fn router(cert: Option<&'a Path>, key: Option<&'a Path>, client_ca: Option<&'a Path>) -> Self {
        Self { settings: ["--tls-cert", "--tls-key", "--tls-client-ca"], paths: [cert, key, client_ca] }
    }

    /// A router's caller: `--tls-client-cert`, `--tls-client-key` and `--tls-ca`.
    pub fn caller(cert: Option<&'a Path>, key: Option<&'a Path>, ca: Option<&'a Path>) -> Self {
        Self { settings: ["--tls-client-cert", "--tls-client-key", "--tls-ca"], paths: [cert, key, ca] }
    }

    pub(crate) fn link(cert: Option<&'a Path>, key: Option<&'a Path>, ca: Option<&'a Path>) -> Self {
        Self { settings: ["--link-tls-cert", "--link-tls-key", "--link-tls-ca"], paths: [cert, key, ca] }
    }

    pub(crate) fn collector(cert: Option<&'a Path>, key: Option<&'a Path>, ca: Option<&'a Path>) -> Self {
        let settings = [
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE",
            "OTEL_EXPORTER_OTLP_CLIENT_KEY",
            "OTEL_EXPORTER_OTLP_CERTIFICATE",
        ];
        Self { settings, paths: [cert, key, ca] }
    }

    /// Whether any of the files is named.
    pub fn any(&self) -> bool {
        self.paths.iter().any(Option::is_some)
    }

    /// Follows the files, and gives `build` what they hold whenever that changes.
    fn watch<T: Send + Sync + 'static>(
        self,
        build: impl Fn(Material) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Watched<T>> {
        let files = [0, 1, 2].map(|at| self.paths[at].map(|path| NamedFile::new(self.settings[at], path)));
        if files[0].is_some() != files[1].is_some() {
            let [cert, key, _] = self.settings;
            return Err(Error(format!("only one of {cert} and {key} is set; set both")));
        }
        Watched::files(files.iter().flatten().cloned().collect(), move |texts| {
            let mut texts = texts.iter();
            let [cert, key, ca] = files
                .each_ref()
                .map(|file| file.as_ref().and_then(|file| Some(Pem { file, text: texts.next()? })));
            build(Material {
                own: cert.zip(key).map(|(cert, key)| own_identity(cert, key)).transpose()?,
                roots: ca.map(|ca| ca.roots()).transpose()?,
            })
        })
    }
}

/// The checked contents of a [`TlsFiles`].
struct Material {
    /// The same certificate and key, as rustls and as tonic take them.
    own: Option<(CertifiedKey, Identity)>,
    roots: Option<RootCertStore>,
}

struct Pem<'a> {
    file: &'a NamedFile,
    text: &'a str,
}

impl Pem<'_> {
    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        match CertificateDer::pem_slice_iter(self.text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if !certificates.is_empty() => Ok(certificates),
            _ => Err(self.file.fault("holds no whole certificate; it must be PEM, with BEGIN CERTIFICATE")),
        }
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots
                .add(certificate)
                .map_err(|error| self.file.fault(format!("has a bad certificate: {error}")))?;
        }
        Ok(roots)
    }
}

fn own_identity(cert: Pem, key: Pem) -> Result<(CertifiedKey, Identity)> {
    let chain = cert.certificates()?;
    let private = PrivateKeyDer::from_pem_slice(key.text.as_bytes())
        .map_err(|_| key.file.fault("holds no private key; it must be PEM, with no passphrase"))?;
    let pair = CertifiedKey::from_der(chain, private, &ciphers()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            key.file.fault(format!("is not the key of the first certificate in {}", cert.file.path.display()))
        }
        rustls::Error::InvalidCertificate(_) => cert.file.fault(format!("cannot be used: {error}")),
        _ => key.file.fault(format!("cannot be used: {error}")),
    })?;
    Ok((pair, Identity::from_pem(cert.text, key.text)))
}

/// The TLS of a listener. With an authority, it takes only clients that the authority has signed.
#[derive(Clone)]
pub struct ServerTls {
    config: Arc<Watched<ServerConfig>>,
    mutual: bool,
}

impl ServerTls {
    /// Gives `None` when no file is named.
    pub fn load(files: TlsFiles) -> Result<Option<Self>> {
        if !files.any() {
            return Ok(None);
        }
        let [cert, key, ca] = files.settings;
        let config = files.watch(move |Material { own, roots }| {
            let (own, _) = own.ok_or_else(|| Error(format!("{ca} needs {cert} and {key}; set them too")))?;
            let verifier = match roots {
                None => WebPkiClientVerifier::no_client_auth(),
                Some(roots) => WebPkiClientVerifier::builder_with_provider(roots.into(), ciphers())
                    .build()
                    .map_err(unusable)?,
            };
            Ok(ServerConfig::builder_with_provider(ciphers())
                .with_safe_default_protocol_versions()
                .map_err(unusable)?
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(own))))
        })?;
        Ok(Some(Self { config: Arc::new(config), mutual: files.paths[2].is_some() }))
    }

    pub(crate) fn is_mutual(&self) -> bool {
        self.mutual
    }

    pub(crate) fn acceptor(&self, protocol: &[u8]) -> TlsAcceptor {
        let mut config = ServerConfig::clone(&self.config.current());
        config.alpn_protocols = vec![protocol.to_vec()];
        Arc::new(config).into()
    }
}

/// The TLS of a gRPC client. With no authority, it trusts the system's.
pub struct ClientTls(Watched<ClientTlsConfig>);

impl ClientTls {
    /// The server's certificate must hold `server_name`, or without that the host that is dialled.
    pub fn load(files: TlsFiles, server_name: Option<&str>) -> Result<Self> {
        if let Some(name) = server_name.filter(|name| ServerName::try_from(*name).is_err()) {
            return Err(Error(format!(
                "the TLS server name is {name:?}; it must be a DNS name, with no port"
            )));
        }
        let server_name = server_name.map(str::to_owned);
        let config = files.watch(move |Material { own, roots }| {
            let mut config = ClientTlsConfig::new().trust_anchors(roots.unwrap_or_else(system_roots).roots);
            if let Some((_, identity)) = own {
                config = config.identity(identity);
            }
            if let Some(name) = &server_name {
                config = config.domain_name(name);
            }
            Ok(config)
        })?;
        Ok(Self(config))
    }

    /// Secures `endpoint`, whose scheme must be `https`, with the files as they now stand.
    pub fn secure(&self, endpoint: Endpoint) -> Result<Endpoint> {
        endpoint.tls_config(ClientTlsConfig::clone(&self.0.current())).map_err(unusable)
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but tonic and reqwest bring it already")]
fn ciphers() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

fn unusable(error: impl std::error::Error) -> Error {
    Error(format!("cannot set up TLS: {}", root_cause(&error)))
}
