//! Takes a port, and accepts its connections up to a limit.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::places::{Place, Places, connections_within, raise_file_limit};
use crate::{Error, Result, ServerTls};

/// When another router stops, all its callers come at once.
const BACKLOG: u32 = 4096;
/// Accepting fails at once, and again, while the process is out of file handles.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
const WARN_EVERY: Duration = Duration::from_secs(60);
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// A silent peer is probed after this, so that one that has vanished gives its place up.
const PROBE_AFTER: Duration = Duration::from_secs(60);
/// The first byte of every TLS connection, and of no HTTP one.
const TLS_HANDSHAKE: u8 = 0x16;

/// A port that is taken and not yet served.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    limit: usize,
    pub(crate) tls: Option<ServerTls>,
}

impl Listener {
    /// Takes the address that `flag`, such as `--listen`, gave. Port 0 takes a free one. Needs a tokio runtime.
    ///
    /// It raises the process's limit on open files, and takes no more connections than fit within that.
    pub fn bind(flag: &str, address: SocketAddr) -> Result<Self> {
        let limit = connections_within(raise_file_limit());
        let open = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(BACKLOG)?;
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

    /// A connection beyond `max_connections` gets the [open paths](crate::is_open_path) alone, for a few seconds.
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

    /// With TLS, a plain connection gets the [open paths](crate::is_open_path) alone, since
    /// Kubernetes' gRPC probes cannot use TLS.
    #[must_use]
    pub fn with_tls(self, tls: Option<ServerTls>) -> Self {
        Self { tls, ..self }
    }

    /// `protocol` is the ALPN name of what will be served.
    pub(crate) fn incoming(self, protocol: &'static [u8]) -> Incoming {
        let places = Places::new(self.limit);
        Incoming { listener: self, protocol, places, handshakes: JoinSet::new(), warned: None }
    }
}

pub(crate) struct Incoming {
    listener: Listener,
    protocol: &'static [u8],
    places: Places,
    /// Each has its own task, so that a silent client holds up no other.
    handshakes: JoinSet<Option<Connection>>,
    /// When the log last said that the port is full.
    warned: Option<Instant>,
}

impl Incoming {
    /// The next connection. Dropping the future loses none.
    pub(crate) async fn next(&mut self) -> Connection {
        loop {
            let accepted = tokio::select! {
                accepted = self.listener.socket.accept() => accepted,
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
            };
            let (socket, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(PAUSE_AFTER_ERROR).await;
                    continue;
                }
            };
            let place = self.places.take();
            if place.as_ref().is_none_or(Place::is_for_probes) {
                self.warn_of_limit();
            }
            let Some(place) = place else {
                // Lets the displaced connections close.
                tokio::task::yield_now().await;
                continue;
            };
            // This fails only for a socket that is closed already, which its first read shows.
            socket.set_nodelay(true).ok();
            SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE_AFTER)).ok();
            let Some(tls) = self.listener.tls.clone() else {
                return Connection { io: Box::new(socket), is_tls: false, place };
            };
            let displaced = place.displaced();
            let opening = timeout(HANDSHAKE_TIME, handshake(socket, tls, self.protocol, place));
            self.handshakes.spawn(async move {
                let opened = displaced.run_until_cancelled(opening).await?;
                let opened = opened.unwrap_or_else(|late| Err(late.into()));
                opened.inspect_err(|error| tracing::debug!("no TLS handshake with {peer}: {error}")).ok()
            });
        }
    }

    fn warn_of_limit(&mut self) {
        if self.warned.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            self.warned = Some(Instant::now());
            let Listener { address, limit, .. } = self.listener;
            tracing::warn!(
                "all {limit} connections of {address} are open; new ones get only health and metrics"
            );
        }
    }
}

async fn handshake(
    socket: TcpStream,
    tls: ServerTls,
    protocol: &[u8],
    place: Place,
) -> io::Result<Connection> {
    let mut first = [0];
    socket.peek(&mut first).await?;
    let is_tls = first == [TLS_HANDSHAKE];
    let io: Box<dyn Io> =
        if is_tls { Box::new(tls.acceptor(protocol).accept(socket).await?) } else { Box::new(socket) };
    Ok(Connection { io, is_tls, place })
}

/// How a connection came in. Its requests carry this as an extension.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConnectionInfo {
    pub(crate) is_tls: bool,
    /// Whether the port was full.
    pub(crate) is_for_probes: bool,
}

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A client's socket, which counts against the limit until it is dropped.
pub(crate) struct Connection {
    io: Box<dyn Io>,
    is_tls: bool,
    place: Place,
}

impl Connection {
    pub(crate) fn info(&self) -> ConnectionInfo {
        ConnectionInfo { is_tls: self.is_tls, is_for_probes: self.place.is_for_probes() }
    }

    /// The socket, unless the connection has lost its place.
    fn io(&mut self, cx: &mut Context) -> io::Result<Pin<&mut Box<dyn Io>>> {
        if self.place.has_expired(cx) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(Pin::new(&mut self.io))
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.io(cx)?.poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.io(cx)?.poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bufs: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.io(cx)?.poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.io(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.io(cx)?.poll_shutdown(cx)
    }
}
