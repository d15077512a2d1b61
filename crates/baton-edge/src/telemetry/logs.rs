//! One line on stderr for each event, as text or as JSON.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{EnvFilter, FilterExt, filter_fn};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::context::RequestIds;
use super::{is_ours, is_traced};
use crate::{Error, Result};

/// The form of a log line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LogFormat {
    /// For people.
    #[default]
    Text,
    /// One flat object a line.
    Json,
}

pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(format: LogFormat) -> Result<impl Layer<S>> {
    let directives = std::env::var("RUST_LOG").ok().filter(|directives| !directives.is_empty());
    let wanted = EnvFilter::try_new(directives.as_deref().unwrap_or("warn,baton=info"))
        .map_err(|error| Error(format!("RUST_LOG is wrong: {error}; try RUST_LOG=debug")))?;
    // Libraries' debug and trace lines are never logged, as they can show headers and the text of prompts.
    let safe = filter_fn(|metadata| is_ours(metadata) || *metadata.level() <= Level::INFO);
    // A request's spans pass at any level, because the log lines inside them take their ids from them.
    let holds_ids = filter_fn(|metadata| metadata.is_span() && is_traced(metadata));
    Ok(tracing_subscriber::fmt::layer()
        .with_ansi(false)
        // Reporting a closed stderr on stderr would panic.
        .log_internal_errors(false)
        .event_format(LineFormatter(format))
        .with_writer(std::io::stderr)
        .with_filter(wanted.and(safe).or(holds_ids)))
}

/// Writes an event, and the ids of the request that it belongs to, as one line.
struct LineFormatter(LogFormat);

impl<S, N> FormatEvent<S, N> for LineFormatter
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<S, N>, mut line: Writer, event: &Event) -> fmt::Result {
        let mut time = String::new();
        SystemTime.format_time(&mut Writer::new(&mut time))?;
        let level = event.metadata().level();
        let mut fields = Fields::default();
        if self.0 == LogFormat::Json {
            fields.put("timestamp", time.as_str());
            fields.put("level", level.as_str());
            fields.put("target", event.metadata().target());
        }
        event.record(&mut fields);
        for span in context.event_scope().into_iter().flatten() {
            if let Some(ids) = span.extensions().get::<RequestIds>() {
                fields.put("request_id", ids.request.as_str());
                fields.put("trace_id", ids.trace.to_string());
                break;
            }
        }
        if self.0 == LogFormat::Json {
            return writeln!(line, "{}", Value::Object(fields.0));
        }
        let message = fields.0.shift_remove("message").unwrap_or_default();
        // Text from outside must not be able to forge a line or steer a terminal.
        let message = message.as_str().unwrap_or_default().replace(char::is_control, " ");
        write!(line, "{time} {level:>5} {message}")?;
        for (name, value) in &fields.0 {
            write!(line, " {name}={value}")?;
        }
        writeln!(line)
    }
}

/// An event's fields, in the order in which they were recorded.
#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn put(&mut self, name: &str, value: impl Into<Value>) {
        // The bridge from the `log` crate adds the file and the line under this prefix.
        if !name.starts_with("log.") {
            self.0.insert(name.to_owned(), value.into());
        }
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.put(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.put(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.put(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.put(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.put(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.put(field.name(), value);
    }
}
