//! An accepted connection, plain or with TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::slots::Slot;

/// How a connection came in. Its requests carry this as an extension.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConnectionInfo {
    pub(crate) is_tls: bool,
    /// Whether the port was full, so that the connection may only check health and scrape metrics.
    pub(crate) is_for_probes: bool,
}

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A client's socket, which counts against the limit until it is dropped.
pub(crate) struct Connection {
    io: Box<dyn Io>,
    is_tls: bool,
    slot: Slot,
}

impl Connection {
    pub(super) fn plain(socket: TcpStream, slot: Slot) -> Self {
        Self { io: Box::new(socket), is_tls: false, slot }
    }

    pub(super) fn tls(stream: TlsStream<TcpStream>, slot: Slot) -> Self {
        Self { io: Box::new(stream), is_tls: true, slot }
    }

    pub(crate) fn info(&self) -> ConnectionInfo {
        ConnectionInfo { is_tls: self.is_tls, is_for_probes: self.slot.is_for_probes() }
    }

    /// The socket, unless the connection has lost its slot.
    fn io(&mut self, cx: &mut Context) -> io::Result<Pin<&mut Box<dyn Io>>> {
        if self.slot.has_expired(cx) {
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
