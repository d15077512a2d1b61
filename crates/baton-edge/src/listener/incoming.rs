//! Accepts a listener's connections, and makes their TLS handshakes.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Listener;
use super::connection::Connection;
use super::slots::{Slot, Slots};
use crate::ServerTls;

/// While the process is out of file handles, accepting fails at once, so retrying without a pause would spin.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
const WARN_EVERY: Duration = Duration::from_secs(60);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// TCP keepalives begin after this much silence, so that a peer that has vanished frees its slot.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);
/// The first byte of every TLS connection. No HTTP connection begins with it.
const TLS_HANDSHAKE: u8 = 0x16;

impl Listener {
    /// `protocol` is the ALPN name of what will be served, such as `h2`.
    pub(crate) fn incoming(self, protocol: &'static [u8]) -> Incoming {
        let slots = Slots::new(self.limit);
        Incoming { listener: self, protocol, slots, handshakes: JoinSet::new(), last_warning: None }
    }
}

/// A listener's stream of connections.
pub(crate) struct Incoming {
    listener: Listener,
    protocol: &'static [u8],
    slots: Slots,
    /// Each handshake has its own task, so that a silent client delays no other.
    handshakes: JoinSet<Option<Connection>>,
    /// When the log last said that the port is full.
    last_warning: Option<Instant>,
}

impl Incoming {
    /// The next connection that is ready for requests. Dropping the future loses no connection.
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
            let slot = self.slots.take();
            if slot.as_ref().is_none_or(Slot::is_for_probes) {
                self.warn_of_limit();
            }
            let Some(slot) = slot else {
                // This lets the tasks of evicted connections run, and so free their slots.
                tokio::task::yield_now().await;
                continue;
            };
            // These fail only for a socket that is closed already, which its first read will show.
            socket.set_nodelay(true).ok();
            SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_AFTER)).ok();
            match self.listener.tls.clone() {
                None => return Connection::plain(socket, slot),
                Some(tls) => self.start_handshake(socket, peer, tls, slot),
            }
        }
    }

    fn start_handshake(&mut self, socket: TcpStream, peer: SocketAddr, tls: ServerTls, slot: Slot) {
        let evicted = slot.evicted();
        let opening = timeout(HANDSHAKE_TIMEOUT, handshake(socket, tls, self.protocol, slot));
        self.handshakes.spawn(async move {
            let opened = evicted.run_until_cancelled(opening).await?;
            let opened = opened.unwrap_or_else(|elapsed| Err(elapsed.into()));
            opened.inspect_err(|error| tracing::debug!("no TLS handshake with {peer}: {error}")).ok()
        });
    }

    fn warn_of_limit(&mut self) {
        if self.last_warning.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            self.last_warning = Some(Instant::now());
            let Listener { address, limit, .. } = self.listener;
            tracing::warn!(
                "all {limit} connections of {address} are open; new ones get only health and metrics"
            );
        }
    }
}

/// A client that does not begin with TLS gets a plain connection, on which only the open paths are served.
async fn handshake(socket: TcpStream, tls: ServerTls, protocol: &[u8], slot: Slot) -> io::Result<Connection> {
    let mut first_byte = [0];
    socket.peek(&mut first_byte).await?;
    if first_byte != [TLS_HANDSHAKE] {
        return Ok(Connection::plain(socket, slot));
    }
    let stream = tls.acceptor(protocol).accept(socket).await?;
    Ok(Connection::tls(stream, slot))
}
