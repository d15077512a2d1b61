//! Jinja, set up as transformers sets it up.

mod json;
mod printing;
mod python;
mod source;

use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use crate::guards::{ControlTokens, unguard};
use crate::{model_fault, parts};

/// Instructions that one rendering may run. Published templates take a few hundred for each message.
const FUEL: u64 = 20_000_000;

/// The deepest value that is printed. It is deeper than any JSON that a caller can send, and stops a namespace that
/// contains itself.
const MAX_DEPTH: usize = 200;
const MAX_INDENT: usize = 64;

const NAME: &str = "chat_template";
const PROBE_TEXT: &str = "Hello.";

/// A compiled chat template.
pub(crate) struct Template {
    environment: Environment<'static>,
    /// Whether the template reads a message's content only as a list of parts, as some image models' templates do.
    pub(crate) needs_parts: bool,
}

/// The source of an error from `raise_exception`, which tells it from the template's other failures.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct Raised;

impl Template {
    pub(crate) fn compile(
        source: &str,
        controls: &Arc<ControlTokens>,
        named_tokens: &[(String, String)],
    ) -> baton_core::Result<Self> {
        let broken = |error: Error| {
            model_fault(format!(
                "the chat template cannot be compiled: {error}; correct it, or give another with --chat-template"
            ))
        };
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(broken)?,
        );
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        environment.set_fuel(Some(FUEL));
        environment.add_filter("tojson", json::tojson);
        environment.add_function("raise_exception", |message: Value| -> Result<(), Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message.to_string()).with_source(Raised))
        });
        python::install(&mut environment, controls);

        environment.add_template_owned(NAME, source::adapted(source)).map_err(broken)?;
        let mut template = Self { environment, needs_parts: false };
        template.needs_parts =
            !template.shows_text(named_tokens, false) && template.shows_text(named_tokens, true);
        Ok(template)
    }

    /// Whether a user's text reaches the prompt when it is given as a list of parts (`as_parts`), or else as a string.
    fn shows_text(&self, named_tokens: &[(String, String)], as_parts: bool) -> bool {
        let messages: Value = [probe_message("user", as_parts)].into_iter().collect();
        let named = named_tokens.iter().map(|(name, spelling)| (name.as_str(), spelling.as_str().into()));
        let own = [("messages", messages), ("strftime_now", clock(0))];
        self.render(Value::from_pairs(named.chain(own))).is_ok_and(|text| text.contains(PROBE_TEXT))
    }

    /// Renders the template. Guards in the variables' strings stay in the result.
    pub(crate) fn render(&self, variables: Value) -> baton_core::Result<String> {
        self.environment
            .get_template(NAME)
            .and_then(|template| template.render(variables))
            .map_err(|error| explain(&error))
    }
}

/// A short message for finding out how a template behaves.
pub(crate) fn probe_message(role: &str, as_parts: bool) -> Value {
    let mut message = serde_json::json!({ "role": role, "content": PROBE_TEXT });
    if as_parts {
        parts::make_list(&mut message["content"]);
    }
    minijinja::value::Serde(&message).into()
}

fn explain(error: &Error) -> baton_core::Error {
    let mut cause = error;
    while let Some(source) = std::error::Error::source(cause) {
        if source.is::<Raised>() {
            let message = unguard(cause.detail().unwrap_or_default());
            return baton_core::Error::invalid(format!(
                "the chat template refuses these messages: {message}"
            ));
        }
        let Some(inner) = source.downcast_ref() else { break };
        cause = inner;
    }
    let message = unguard(&cause.to_string());
    match cause.kind() {
        ErrorKind::OutOfFuel => baton_core::Error::invalid(format!(
            "the chat template did not finish within {FUEL} steps; send fewer messages or tools"
        )),
        ErrorKind::UnknownFilter | ErrorKind::UnknownTest | ErrorKind::UnknownFunction => {
            model_fault(format!(
                "the chat template uses something that Baton lacks: {message}; give another with --chat-template"
            ))
        }
        _ => baton_core::Error::invalid(format!("the chat template failed on these messages: {message}")),
    }
}

/// The template's `strftime_now`, which always shows this Unix time, in UTC.
pub(crate) fn clock(unix_seconds: i64) -> Value {
    Value::from_function(move |format: &str| {
        jiff::Timestamp::from_second(unix_seconds)
            .and_then(|time| jiff::fmt::strtime::format(format, time))
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    })
}
