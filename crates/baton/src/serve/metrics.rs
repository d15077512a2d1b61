//! Adds the workers' metrics to the router's `/metrics`, so that `baton serve` is one target for Prometheus.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use reqwest::Client;

use super::supervisor::WorkerAddresses;

/// A frozen worker delays a scrape by this much, which is well within Prometheus' default timeout of 10 s.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(2);

/// Makes every scrape of this process scrape `workers` too. A worker that does not answer is left out.
pub(super) fn include_workers(workers: Vec<WorkerAddresses>) -> Result<()> {
    let client =
        Client::builder().no_proxy().tls_built_in_root_certs(false).timeout(SCRAPE_TIMEOUT).build()?;
    let workers: Arc<[WorkerAddresses]> = workers.into();
    baton_edge::include_child_metrics(move || scrape_all(client.clone(), Arc::clone(&workers)));
    Ok(())
}

async fn scrape_all(client: Client, workers: Arc<[WorkerAddresses]>) -> String {
    let pages = join_all(workers.iter().map(|worker| scrape(&client, worker.http))).await;
    let mut merged = MergedMetrics::default();
    for (worker, page) in workers.iter().zip(pages) {
        match page {
            Ok(page) => merged.add(worker.link, &page),
            Err(error) => tracing::debug!("no metrics from the worker at {}: {error}", worker.link),
        }
    }
    merged.into_text()
}

async fn scrape(client: &Client, address: SocketAddr) -> reqwest::Result<String> {
    client.get(format!("http://{address}/metrics")).send().await?.error_for_status()?.text().await
}

/// The metrics of several workers. Prometheus' text format describes each metric once, and wants all its samples
/// together, so the workers' pages cannot simply be joined.
#[derive(Default)]
struct MergedMetrics {
    by_name: BTreeMap<String, MetricLines>,
}

#[derive(Default)]
struct MetricLines {
    /// The `# HELP` and `# TYPE` lines.
    comments: Vec<String>,
    samples: Vec<String>,
}

impl MergedMetrics {
    /// Adds one worker's page, with the label `worker` on every sample.
    fn add(&mut self, worker: SocketAddr, page: &str) {
        // A sample belongs to the metric that the comments above it name, as in `# TYPE name gauge`.
        let mut name = "";
        for line in page.lines().filter(|line| !line.is_empty()) {
            let is_comment = line.starts_with('#');
            if is_comment {
                name = line.split(' ').nth(2).unwrap_or(name);
            }
            let metric = self.by_name.entry(name.into()).or_default();
            if !is_comment {
                metric.samples.push(with_worker_label(line, worker));
            } else if !metric.comments.iter().any(|comment| comment == line) {
                metric.comments.push(line.into());
            }
        }
    }

    fn into_text(self) -> String {
        let lines =
            self.by_name.into_values().flat_map(|metric| metric.comments.into_iter().chain(metric.samples));
        lines.map(|line| line + "\n").collect()
    }
}

/// Every sample of a worker has the label `model`, so there is always a list of labels to add to.
fn with_worker_label(sample: &str, worker: SocketAddr) -> String {
    sample.replacen('{', &format!("{{worker=\"{worker}\","), 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_metric_is_described_once_above_the_samples_of_all_workers() {
        let page = "# HELP a One.\n# TYPE a gauge\na{model=\"{x} y\"} 1\n\
                    # TYPE b histogram\nb_sum{model=\"m\"} 2\n";
        let mut merged = MergedMetrics::default();
        merged.add("127.0.0.1:1".parse().unwrap(), page);
        merged.add("[::1]:2".parse().unwrap(), page);
        assert_eq!(
            merged.into_text().lines().collect::<Vec<_>>(),
            [
                "# HELP a One.",
                "# TYPE a gauge",
                r#"a{worker="127.0.0.1:1",model="{x} y"} 1"#,
                r#"a{worker="[::1]:2",model="{x} y"} 1"#,
                "# TYPE b histogram",
                r#"b_sum{worker="127.0.0.1:1",model="m"} 2"#,
                r#"b_sum{worker="[::1]:2",model="m"} 2"#,
            ]
        );
    }
}
