//! The HTML report of a simulation.

use anyhow::Result;

use super::goals::Goals;
use super::results::{COLUMNS, Curve, Results, Run, Spread};
use crate::html::{LegendEntry, Page, Plot, Row, Sample, Section};

/// Plots one series for each policy, or after sizing one for each fleet.
pub(super) fn render(results: &Results, goals: Goals) -> Result<String> {
    let mut notes = vec![format!("Simulated, not measured. Each worker is {}.", results.device)];
    let curves = match &results.sizing {
        Some(sizing) => {
            notes.push(format!("{}.", sizing.answer(&results.runs[0])));
            sizing.curves.clone()
        }
        None => by_policy(&results.runs),
    };
    notes.push(format!("Filled points are the {} and hollow ones medians.", goals.percentile));

    let plot = |title, latency: fn(&Run) -> &Spread, goal_ms| {
        let sample = |run: &Run| Sample {
            label: run.point.to_string(),
            throughput: run.point.requests_per_second,
            median_ms: 1e3 * latency(run).p50,
            tail_ms: 1e3 * latency(run).at(goals.percentile),
        };
        let samples = |curve: &Curve| {
            let mut samples: Vec<_> = curve.runs.iter().map(sample).collect();
            samples.retain(|sample| sample.throughput.is_finite());
            samples
        };
        Plot::new(title, "requests/s", &curves.iter().map(samples).collect::<Vec<_>>(), goal_ms)
    };
    let plots = [
        plot("Time to first token (TTFT)", |run| &run.first_token_seconds, goals.first_token_ms),
        plot("Time per output token (TPOT)", |run| &run.seconds_per_output_token, goals.per_token_ms),
    ];
    let mut rows = Vec::new();
    for (series, curve) in curves.iter().enumerate() {
        rows.extend(curve.runs.iter().map(|run| Row { series, cells: run.cells().into() }));
    }
    let section = Section {
        heading: format!("{} requests", results.requests),
        plots: plots.into_iter().flatten().collect(),
        rows,
        warnings: results.warnings().collect(),
    };
    let legend_entry = |curve: &Curve| LegendEntry { label: curve.label.clone(), detail: String::new() };
    let page = Page {
        title: "Baton simulation",
        legend: curves.iter().map(legend_entry).collect(),
        notes,
        columns: &COLUMNS,
        sections: vec![section],
    };
    page.render()
}

fn by_policy(runs: &[Run]) -> Vec<Curve> {
    let mut curves: Vec<Curve> = Vec::new();
    for run in runs {
        let label = run.policy.to_string();
        match curves.iter_mut().find(|curve| curve.label == label) {
            Some(curve) => curve.runs.push(run.clone()),
            None => curves.push(Curve { label, runs: vec![run.clone()] }),
        }
    }
    curves
}
