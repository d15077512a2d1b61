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

/// One side's own certificate and key, and the authority that signs the other side's certificate.
#[derive(Clone, Copy, Debug)]
pub struct TlsFiles<'a> {
    cert: FileSetting<'a>,
    key: FileSetting<'a>,
    ca: FileSetting<'a>,
}

/// A setting that may name a file. Errors give the setting's name.
#[derive(Clone, Copy, Debug)]
struct FileSetting<'a> {
    name: &'static str,
    path: Option<&'a Path>,
}

impl FileSetting<'_> {
    fn file(self) -> Option<NamedFile> {
        self.path.map(|path| NamedFile::new(self.name, path))
    }
}

impl<'a> TlsFiles<'a> {
    /// For a router's ports.
    pub fn router(cert: Option<&'a Path>, key: Option<&'a Path>, client_ca: Option<&'a Path>) -> Self {
        Self {
            cert: FileSetting { name: "--tls-cert", path: cert },
            key: FileSetting { name: "--tls-key", path: key },
            ca: FileSetting { name: "--tls-client-ca", path: client_ca },
        }
    }

    /// For a caller of a router.
    pub fn caller(cert: Option<&'a Path>, key: Option<&'a Path>, ca: Option<&'a Path>) -> Self {
        Self {
            cert: FileSetting { name: "--tls-client-cert", path: cert },
            key: FileSetting { name: "--tls-client-key", path: key },
            ca: FileSetting { name: "--tls-ca", path: ca },
        }
    }

    /// For either end of the link between routers and workers.
    pub(crate) fn link(cert: Option<&'a Path>, key: Option<&'a Path>, ca: Option<&'a Path>) -> Self {
        Self {
            cert: FileSetting { name: "--link-tls-cert", path: cert },
            key: FileSetting { name: "--link-tls-key", path: key },
            ca: FileSetting { name: "--link-tls-ca", path: ca },
        }
    }

    /// For the connection to an OpenTelemetry collector.
    pub(crate) fn collector(cert: Option<&'a Path>, key: Option<&'a Path>, ca: Option<&'a Path>) -> Self {
        Self {
            cert: FileSetting { name: "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", path: cert },
            key: FileSetting { name: "OTEL_EXPORTER_OTLP_CLIENT_KEY", path: key },
            ca: FileSetting { name: "OTEL_EXPORTER_OTLP_CERTIFICATE", path: ca },
        }
    }

    /// Whether any of the files is named.
    pub fn any(&self) -> bool {
        [self.cert, self.key, self.ca].iter().any(|setting| setting.path.is_some())
    }

    /// Watches the files, and calls `build` with their contents at first and after each change.
    fn watch<T: Send + Sync + 'static>(
        self,
        build: impl Fn(Credentials) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Watched<T>> {
        if self.cert.path.is_some() != self.key.path.is_some() {
            return Err(Error(format!(
                "only one of {} and {} is set; set both",
                self.cert.name, self.key.name
            )));
        }
        let files = [self.cert, self.key, self.ca].map(FileSetting::file);
        Watched::files(files.iter().flatten().cloned().collect(), move |texts| {
            // There is one text for each file that is named, in the same order.
            let mut texts = texts.iter();
            let [cert, key, ca] =
                files.each_ref().map(|file| Some(Pem { file: file.as_ref()?, text: texts.next()? }));
            build(Credentials {
                own: cert.zip(key).map(|(cert, key)| OwnCertificate::new(cert, key)).transpose()?,
                roots: ca.map(|ca| ca.roots()).transpose()?,
            })
        })
    }
}

/// The checked contents of a [`TlsFiles`].
struct Credentials {
    own: Option<OwnCertificate>,
    /// The authorities that may sign the other side's certificate.
    roots: Option<RootCertStore>,
}

/// A certificate chain and its key, in the forms that the two TLS APIs take.
struct OwnCertificate {
    for_rustls: CertifiedKey,
    for_tonic: Identity,
}

/// The text of a PEM file.
struct Pem<'a> {
    file: &'a NamedFile,
    text: &'a str,
}

impl Pem<'_> {
    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        match CertificateDer::pem_slice_iter(self.text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if !certificates.is_empty() => Ok(certificates),
            _ => Err(self.file.error("holds no whole certificate; it must be PEM, with BEGIN CERTIFICATE")),
        }
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots
                .add(certificate)
                .map_err(|error| self.file.error(format!("has a bad certificate: {error}")))?;
        }
        Ok(roots)
    }
}

impl OwnCertificate {
    fn new(cert: Pem, key: Pem) -> Result<Self> {
        let chain = cert.certificates()?;
        let private = PrivateKeyDer::from_pem_slice(key.text.as_bytes())
            .map_err(|_| key.file.error("holds no private key; it must be PEM, with no passphrase"))?;
        let for_rustls = CertifiedKey::from_der(chain, private, &ciphers()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => key
                .file
                .error(format!("is not the key of the first certificate in {}", cert.file.path.display())),
            rustls::Error::InvalidCertificate(_) => cert.file.error(format!("cannot be used: {error}")),
            _ => key.file.error(format!("cannot be used: {error}")),
        })?;
        Ok(Self { for_rustls, for_tonic: Identity::from_pem(cert.text, key.text) })
    }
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
        let ca_without_cert = Error(format!(
            "{} needs {} and {}; set them too",
            files.ca.name, files.cert.name, files.key.name
        ));
        let config = files.watch(move |Credentials { own, roots }| {
            let own = own.ok_or_else(|| ca_without_cert.clone())?;
            let verifier = match roots {
                None => WebPkiClientVerifier::no_client_auth(),
                Some(roots) => WebPkiClientVerifier::builder_with_provider(roots.into(), ciphers())
                    .build()
                    .map_err(setup_failed)?,
            };
            Ok(ServerConfig::builder_with_provider(ciphers())
                .with_safe_default_protocol_versions()
                .map_err(setup_failed)?
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(own.for_rustls))))
        })?;
        Ok(Some(Self { config: Arc::new(config), mutual: files.ca.path.is_some() }))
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

/// The TLS of a gRPC client. If no authority is named, it trusts the system's authorities.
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
        let config = files.watch(move |Credentials { own, roots }| {
            let mut config = ClientTlsConfig::new().trust_anchors(roots.unwrap_or_else(system_roots).roots);
            if let Some(own) = own {
                config = config.identity(own.for_tonic);
            }
            if let Some(name) = &server_name {
                config = config.domain_name(name);
            }
            Ok(config)
        })?;
        Ok(Self(config))
    }

    /// Secures `endpoint`, whose scheme must be `https`, with the current contents of the files.
    pub fn secure(&self, endpoint: Endpoint) -> Result<Endpoint> {
        endpoint.tls_config(ClientTlsConfig::clone(&self.0.current())).map_err(setup_failed)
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

fn setup_failed(error: impl std::error::Error) -> Error {
    Error(format!("cannot set up TLS: {}", root_cause(&error)))
}
