//! Turns the configured workers, addresses or DNS names, into the set of addresses to dial.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

const RESOLVE_EVERY: Duration = Duration::from_secs(2);
/// How long the last answer stands when a look-up fails. A name with no pods behind it fails just as a broken
/// resolver does, so the router can neither drop the workers at once nor keep them for ever.
const KEEP_LAST_ANSWER: Duration = Duration::from_secs(30);

/// Checks that a configured worker is `HOST:PORT`. An IPv6 address is written in brackets, as in
/// `[::1]:50052`.
pub(crate) fn check_target(target: &str) -> Result<(), String> {
    let is_name = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_'))
    };
    let port = match target.parse::<SocketAddr>() {
        Ok(address) => Some(address.port()),
        Err(_) => target.rsplit_once(':').filter(|(host, _)| is_name(host)).and_then(|(_, p)| p.parse().ok()),
    };
    match port {
        Some(1..) => Ok(()),
        _ => Err(format!("worker is {target:?}; it must be HOST:PORT, such as 127.0.0.1:50052")),
    }
}

/// Calls `dial` for each address that `targets` name, now or later, with a token that is cancelled once no
/// target names that address. `discovered` is called once with all addresses, after each target's first
/// look-up. Never returns.
pub(super) async fn discover<F: Future>(
    targets: Vec<String>,
    discovered: impl FnOnce(BTreeSet<SocketAddr>) -> F,
    dial: impl FnMut(SocketAddr, CancellationToken),
) {
    let count = targets.len();
    let numbered = |(index, target)| answers(target).map(move |addresses| (index, addresses));
    let answers = stream::select_all(targets.into_iter().enumerate().map(numbered));
    follow(answers.chain(stream::pending()), count, discovered, dial).await;
}

async fn follow<F: Future>(
    mut answers: impl Stream<Item = (usize, Vec<SocketAddr>)> + Unpin,
    targets: usize,
    discovered: impl FnOnce(BTreeSet<SocketAddr>) -> F,
    mut dial: impl FnMut(SocketAddr, CancellationToken),
) {
    let mut discovered = Some(discovered);
    let mut latest = HashMap::new();
    let mut dialled = HashMap::<SocketAddr, DropGuard>::new();
    while let Some((target, addresses)) = answers.next().await {
        latest.insert(target, addresses);
        let named: BTreeSet<SocketAddr> = latest.values().flatten().copied().collect();
        if let Some(discovered) = discovered.take_if(|_| latest.len() == targets) {
            discovered(named.clone()).await;
        }
        dialled.retain(|address, _| named.contains(address));
        for address in named {
            dialled.entry(address).or_insert_with(|| {
                let unlisted = CancellationToken::new();
                dial(address, unlisted.clone());
                unlisted.drop_guard()
            });
        }
    }
}

/// The addresses that `target` names: one answer for an IP address, and repeated answers for a DNS name.
fn answers(target: String) -> BoxStream<'static, Vec<SocketAddr>> {
    if let Ok(address) = target.parse() {
        return stream::iter([vec![address]]).boxed();
    }
    let name = Name { target, pause: Duration::ZERO, answered: None, failing: false };
    stream::unfold(name, |mut name| async { Some((name.next_answer().await, name)) }).boxed()
}

struct Name {
    target: String,
    pause: Duration,
    answered: Option<Instant>,
    failing: bool,
}

impl Name {
    async fn next_answer(&mut self) -> Vec<SocketAddr> {
        loop {
            let is_first = self.pause.is_zero();
            tokio::time::sleep(std::mem::replace(&mut self.pause, RESOLVE_EVERY)).await;
            match tokio::net::lookup_host(&self.target).await {
                Ok(addresses) => {
                    self.answered = Some(Instant::now());
                    self.failing = false;
                    return one_family(addresses.collect());
                }
                Err(error) => {
                    if !std::mem::replace(&mut self.failing, true) {
                        tracing::warn!("cannot resolve the worker name {} yet: {error}", self.target);
                    }
                    if is_first || self.answered.take_if(|at| at.elapsed() > KEEP_LAST_ANSWER).is_some() {
                        return Vec::new();
                    }
                }
            }
        }
    }
}

/// Keeps only the IPv4 addresses of a name that has both kinds, since a dual-stack worker must not be linked
/// twice. A name with only IPv6 addresses keeps those.
fn one_family(mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    if addresses.iter().any(SocketAddr::is_ipv4) {
        addresses.retain(SocketAddr::is_ipv4);
    }
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(number: u8) -> SocketAddr {
        SocketAddr::from(([127, 0, 0, number], 50052))
    }

    #[tokio::test]
    async fn an_address_is_dialled_once_while_any_target_names_it() {
        let answers = [
            (0, vec![pod(1), pod(2)]),
            (1, vec![pod(2)]),
            (0, vec![pod(3)]),
            (0, vec![pod(3)]),
            (0, vec![pod(1), pod(3)]),
        ];
        let mut dialled = Vec::new();
        let answers = stream::iter(answers).chain(stream::pending());
        let (sender, receiver) = std::sync::mpsc::channel();
        let (at_start, mut found) = tokio::sync::oneshot::channel();
        let discovered = |addresses| std::future::ready(at_start.send(addresses));
        let dial = |address, token| sender.send((address, token)).unwrap();
        let mut following = Box::pin(follow(answers, 2, discovered, dial));
        assert!(futures::poll!(&mut following).is_pending());
        assert_eq!(found.try_recv().unwrap(), [pod(1), pod(2)].into());
        dialled.extend(receiver.try_iter().map(|(address, unlisted)| (address, unlisted.is_cancelled())));
        assert_eq!(dialled, [(pod(1), true), (pod(2), false), (pod(3), false), (pod(1), false)]);
    }

    #[test]
    fn a_host_with_both_families_is_one_worker() {
        let v6: SocketAddr = "[::1]:50052".parse().unwrap();
        assert_eq!(one_family(vec![v6, pod(1)]), [pod(1)]);
        assert_eq!(one_family(vec![v6]), [v6]);
    }

    #[test]
    fn a_target_is_a_host_and_a_port() {
        for good in ["127.0.0.1:1", "[::1]:50052", "localhost:80", "baton-workers.default.svc:50052"] {
            assert_eq!(check_target(good), Ok(()));
        }
        for bad in ["", "localhost", ":80", "localhost:0", "localhost:65536", "http://localhost:80", "a b:1"]
        {
            assert!(check_target(bad).unwrap_err().contains("HOST:PORT"), "{bad}");
        }
    }
}
