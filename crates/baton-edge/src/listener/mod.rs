//! Takes a port, and accepts connections on it up to a limit.

mod connection;
mod incoming;
mod slots;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};

pub(crate) use self::connection::{Connection, ConnectionInfo};
use self::slots::{connections_within, raise_file_limit};
use crate::{Error, Result, ServerTls};

/// The queue of connections that wait to be accepted. When another router stops, all its callers come at once.
const BACKLOG: u32 = 4096;

/// A port that is taken and not yet served.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    /// The most connections that are served in full.
    limit: usize,
    pub(crate) tls: Option<ServerTls>,
}

impl Listener {
    /// Takes the address that `flag`, such as `--listen`, gave. Port 0 takes a free port, and `[::]` takes IPv6 and
    /// IPv4, or whichever of them the machine has. Needs a tokio runtime.
    ///
    /// It raises the process's limit on open files, and accepts no more connections than fit within that limit.
    pub fn bind(flag: &str, address: SocketAddr) -> Result<Self> {
        let limit = connections_within(raise_file_limit());
        let open = || {
            let socket = listen(address)?;
            Ok(Self { address: socket.local_addr()?, socket, limit, tls: None })
        };
        open().map_err(|cause: io::Error| {
            let cause = match cause.kind() {
                io::ErrorKind::AddrInUse => "the port is already in use".into(),
                io::ErrorKind::AddrNotAvailable => "this machine does not have that address".into(),
                _ => cause.to_string(),
            };
            Error(format!("cannot listen on {address}: {cause}; choose another address with {flag}"))
        })
    }

    /// The address that was taken.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A connection beyond `max_connections` gets only the [open paths](crate::is_open_path), for a few seconds.
    #[must_use]
    pub fn with_limit(self, max_connections: usize) -> Self {
        let Self { address, limit, .. } = self;
        if limit < max_connections {
            tracing::warn!(
                "{address} takes {limit} connections, not {max_connections}; for more, raise the hard limit on \
                 open files"
            );
        }
        Self { limit: max_connections.min(limit), ..self }
    }

    /// With TLS, a plain connection gets only the [open paths](crate::is_open_path). It gets those because
    /// Kubernetes' gRPC probes cannot use TLS.
    #[must_use]
    pub fn with_tls(self, tls: Option<ServerTls>) -> Self {
        Self { tls, ..self }
    }
}

fn listen(mut address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(v6) if v6.ip().is_unspecified() => match dual_stack_socket() {
            Ok(socket) => socket,
            Err(error) => {
                tracing::warn!("listening on IPv4 only, as this machine has no IPv6: {error}");
                address.set_ip(Ipv4Addr::UNSPECIFIED.into());
                TcpSocket::new_v4()?
            }
        },
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// An IPv6 socket that takes IPv4 connections too, whatever the system's default (`net.ipv6.bindv6only`) is.
fn dual_stack_socket() -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v6()?;
    // A system that refuses this still serves IPv6.
    SockRef::from(&socket).set_only_v6(false).ok();
    Ok(socket)
}
