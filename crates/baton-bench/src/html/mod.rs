//! A report with plots in one HTML file, which has no script and fetches nothing.

mod plot;

use anyhow::Result;
use minijinja::Environment;
use minijinja::value::Serde;
use serde::Serialize;

pub(crate) use self::plot::{Plot, Sample};

/// A *series* is one set of results. It has one colour throughout the page, and is an index into `legend`.
#[derive(Serialize)]
pub(crate) struct Page {
    pub(crate) title: &'static str,
    pub(crate) legend: Vec<LegendEntry>,
    /// Paragraphs above the plots.
    pub(crate) notes: Vec<String>,
    /// The header of every section's table.
    pub(crate) columns: &'static [&'static str],
    pub(crate) sections: Vec<Section>,
}

#[derive(Serialize)]
pub(crate) struct LegendEntry {
    pub(crate) label: String,
    pub(crate) detail: String,
}

#[derive(Serialize)]
pub(crate) struct Section {
    pub(crate) heading: String,
    pub(crate) plots: Vec<Plot>,
    pub(crate) rows: Vec<Row>,
    pub(crate) warnings: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) series: usize,
    pub(crate) cells: Vec<String>,
}

impl Page {
    pub(crate) fn render(&self) -> Result<String> {
        // minijinja escapes values because the template's name ends in `.html`.
        Ok(Environment::new().render_named_str("report.html", include_str!("report.html"), Serde(self))?)
    }
}
