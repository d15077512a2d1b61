//! The HTML report of one or more benchmarks.

use anyhow::Result;

use super::results::{COLUMNS, Percentiles, Results, Run};
use crate::html::{LegendEntry, Page, Plot, Row, Sample, Section};

const NOTE: &str = "Filled points are 99th percentiles and hollow ones medians. Lower and further right is better. Times are in ms.";

/// Renders one section for each workload. Each benchmark has its own colour.
pub(super) fn render(benchmarks: &[Results]) -> Result<String> {
    let mut workloads: Vec<&str> = Vec::new();
    for run in benchmarks.iter().flat_map(|results| &results.runs) {
        if !workloads.contains(&run.workload.as_str()) {
            workloads.push(&run.workload);
        }
    }
    let legend_entry = |results: &Results| LegendEntry {
        label: results.label.clone(),
        detail: format!("{}. Goodput is requests a second with {}.", results.model, results.goal),
    };
    let page = Page {
        title: "Baton benchmark",
        legend: benchmarks.iter().map(legend_entry).collect(),
        notes: vec![NOTE.to_owned()],
        columns: &COLUMNS,
        sections: workloads.into_iter().map(|workload| section(benchmarks, workload)).collect(),
    };
    page.render()
}

fn section(benchmarks: &[Results], workload: &str) -> Section {
    let series: Vec<Vec<&Run>> = benchmarks
        .iter()
        .map(|results| results.runs.iter().filter(|run| run.workload == workload).collect())
        .collect();
    let plots = [
        plot("Time to first token", &series, |run| run.first_token_ms),
        plot("Gap between tokens", &series, |run| run.between_tokens_ms),
    ];
    let mut rows = Vec::new();
    let mut warnings = Vec::new();
    for (index, runs) in series.iter().enumerate() {
        for run in runs {
            rows.push(Row { series: index, cells: run.cells() });
            warnings.extend(run.warnings().map(|warning| format!("{}, {warning}", benchmarks[index].label)));
        }
    }
    Section { heading: workload.to_owned(), plots: plots.into_iter().flatten().collect(), rows, warnings }
}

/// Returns `None` if no run has this latency.
fn plot(title: &'static str, series: &[Vec<&Run>], latency: fn(&Run) -> Option<Percentiles>) -> Option<Plot> {
    // A workload whose answers have one token measures prefill.
    let decodes = series.iter().flatten().any(|run| run.between_tokens_ms.is_some());
    let sample = |run: &&Run| {
        let times = latency(run)?;
        let throughput = if decodes { run.output_tokens_per_second } else { run.prompt_tokens_per_second };
        Some(Sample { label: run.pace.clone(), throughput, median_ms: times.p50, tail_ms: times.p99 })
    };
    let samples: Vec<Vec<Sample>> =
        series.iter().map(|runs| runs.iter().filter_map(sample).collect()).collect();
    Plot::new(title, if decodes { "output tokens/s" } else { "prompt tokens/s" }, &samples, None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::results::Goal;

    fn results(label: &str, throughputs: &[f64]) -> Results {
        let run = |&output_tokens_per_second: &f64| {
            let times = Some(Percentiles { p50: 10.0, p99: 40.0 });
            Run {
                workload: "chat".into(),
                output_tokens_per_second,
                first_token_ms: times,
                between_tokens_ms: times,
                ..Run::default()
            }
        };
        let goal = Goal { first_token_ms: 1.0, per_token_ms: 1.0 };
        Results { label: label.into(), model: "m".into(), goal, runs: throughputs.iter().map(run).collect() }
    }

    #[test]
    fn results_share_their_workloads_plots_and_labels_are_escaped() {
        let page = render(&[results("<ours>", &[100.0, 200.0]), results("theirs", &[0.0])]).unwrap();
        // Two plots, with a median and a 99th percentile of each of three runs.
        assert_eq!((page.matches("<svg").count(), page.matches("<circle").count()), (2, 12));
        assert!(page.contains("&lt;ours&gt;") && !page.contains("<ours>") && !page.contains("NaN"));
    }
}
