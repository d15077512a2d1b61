//! Latency against throughput, laid out in the coordinates that the template draws in.

use serde::Serialize;

use crate::figure;

/// The axes, within the template's view box of 480 by 300.
const X_SPAN: Span = Span { start: 60.0, end: 460.0 };
const Y_SPAN: Span = Span { start: 255.0, end: 15.0 };
/// A plot with a goal ends at this multiple of it, so that an overloaded run does not flatten all others.
const HEIGHT_IN_GOALS: f64 = 3.0;

/// The throughput and latency of one run.
pub(crate) struct Sample {
    /// Names the run in its points' tooltips.
    pub(crate) label: String,
    pub(crate) throughput: f64,
    pub(crate) median_ms: f64,
    /// A high percentile, which the page's notes name.
    pub(crate) tail_ms: f64,
}

#[derive(Serialize)]
pub(crate) struct Plot {
    title: &'static str,
    x_name: &'static str,
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
    lines: Vec<Line>,
    /// The y coordinate of the latency goal, if there is one.
    goal: Option<f64>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Tick {
    at: f64,
    text: String,
}

#[derive(Serialize)]
struct Line {
    series: usize,
    /// The CSS class: `median` or `tail`.
    kind: &'static str,
    points: Vec<Point>,
}

#[derive(Serialize)]
struct Point {
    x: f64,
    y: f64,
    text: String,
}

impl Plot {
    /// Draws two lines for each series. It returns `None` if there is no sample.
    pub(crate) fn new(
        title: &'static str,
        x_name: &'static str,
        series: &[Vec<Sample>],
        goal_ms: Option<f64>,
    ) -> Option<Self> {
        let samples = || series.iter().flatten();
        let slowest = samples().map(|sample| sample.tail_ms).reduce(f64::max)?;
        let highest = goal_ms.map_or(slowest, |goal| slowest.clamp(goal, HEIGHT_IN_GOALS * goal));
        let x_axis = Axis::up_to(samples().map(|sample| sample.throughput).reduce(f64::max)?, X_SPAN);
        let y_axis = Axis::up_to(highest, Y_SPAN);
        let line = |index: usize, kind: &'static str, latency: fn(&Sample) -> f64| {
            let point = |sample: &Sample| Point {
                x: x_axis.place(sample.throughput),
                y: y_axis.place(latency(sample)),
                text: format!(
                    "{}: {} {x_name}, {kind} {} ms",
                    sample.label,
                    figure(sample.throughput),
                    figure(latency(sample))
                ),
            };
            Line { series: index, kind, points: series[index].iter().map(point).collect() }
        };
        let lines = (0..series.len()).flat_map(|index| {
            [line(index, "median", |sample| sample.median_ms), line(index, "tail", |sample| sample.tail_ms)]
        });
        Some(Self {
            title,
            x_name,
            x_ticks: x_axis.ticks(),
            y_ticks: y_axis.ticks(),
            lines: lines.collect(),
            goal: goal_ms.map(|goal| y_axis.place(goal)),
        })
    }
}

/// The coordinates of an axis's zero and of its last tick.
#[derive(Clone, Copy)]
struct Span {
    start: f64,
    end: f64,
}

/// An axis that runs from 0 in at most six round steps.
struct Axis {
    step: f64,
    steps: u32,
    span: Span,
}

impl Axis {
    fn up_to(most: f64, span: Span) -> Self {
        let most = most.max(0.1);
        let unit = 10f64.powf((most / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * unit).find(|step| 6.0 * step >= most);
        let step = step.unwrap_or(10.0 * unit);
        Self { step, steps: (most / step).ceil() as u32, span }
    }

    fn place(&self, value: f64) -> f64 {
        let Span { start, end } = self.span;
        (start + (end - start) * value / self.step / f64::from(self.steps)).round()
    }

    fn ticks(&self) -> Vec<Tick> {
        let decimals = -self.step.log10().floor() as usize;
        let values = (0..=self.steps).map(|index| f64::from(index) * self.step);
        values.map(|value| Tick { at: self.place(value), text: format!("{value:.decimals$}") }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_covers_its_values_in_round_steps() {
        let texts =
            |most| Axis::up_to(most, X_SPAN).ticks().into_iter().map(|tick| tick.text).collect::<Vec<_>>();
        assert_eq!(texts(1730.0), ["0", "500", "1000", "1500", "2000"]);
        assert_eq!(texts(0.7), ["0.0", "0.2", "0.4", "0.6", "0.8"]);
        assert_eq!(
            [0.0, 1000.0, 2000.0].map(|value| Axis::up_to(1730.0, Y_SPAN).place(value)),
            [255.0, 135.0, 15.0]
        );
    }
}
