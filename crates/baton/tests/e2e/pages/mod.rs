//! KV pages that leave their worker's pool. Wherever they come back from, no token or log-prob bit changes.

mod fleet;
mod peers;
mod tiers;

pub(crate) use self::peers::peers_are_equivalent;
use crate::equivalence::Workers;
use crate::process::Server;
use crate::telemetry::total;

/// A worker that serves its metrics.
async fn start(workers: Workers<'_>, flags: &[&str]) -> Server {
    Server::start(workers(flags).arg("--http-listen=127.0.0.1:0")).await
}

impl Server {
    /// The worker's metric `baton_worker_tier_{name}` for one tier.
    pub(crate) async fn tier_metric(&mut self, name: &str, tier: &str) -> f64 {
        let metrics = self.metrics().await;
        let of_tier: Vec<_> =
            metrics.lines().filter(|line| line.contains(&format!("tier=\"{tier}\""))).collect();
        total(&of_tier.join("\n"), &format!("baton_worker_tier_{name}"))
    }
}
