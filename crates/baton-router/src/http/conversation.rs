//! What the routes that take a conversation share.

use baton_proto::v1;
use serde_json::{Map, Value};

use super::fields::Fields;
use crate::protocol::http::Result;

/// The arguments of an earlier tool call, as text. Some clients send them as an object.
pub(super) fn arguments(value: Option<Value>) -> String {
    match value {
        Some(Value::String(text)) => text,
        other => other.map(|json| json.to_string()).unwrap_or_default(),
    }
}

/// Reads a tool, whose schema is in the field named `schema`.
pub(super) fn tool(mut fields: Fields, schema: &str) -> Result<v1::Tool> {
    let name = fields.require("name")?;
    let description: Option<String> = fields.take("description")?;
    let parameters = match fields.take_value(schema) {
        None => String::new(),
        Some(object @ Value::Object(_)) => object.to_string(),
        Some(_) => return Err(fields.error_at(schema, "must be an object")),
    };
    Ok(v1::Tool {
        name,
        keep_empty_description: description.as_deref() == Some(""),
        description: description.unwrap_or_default(),
        parameters,
        strict: fields.take_or_default("strict")?,
    })
}

/// Reads `tool_choice` and `parallel_tool_calls` of OpenAI's routes into otherwise default options. Chat
/// nests a choice's details under the name of its type, and Responses does not; `details` returns the object
/// that holds them.
pub(super) fn openai_tool_choice(
    fields: &mut Fields,
    details: fn(Fields, &str) -> Result<Fields>,
) -> Result<v1::ChatOptions> {
    let single_tool_call = fields.take("parallel_tool_calls")? == Some(false);
    let mut options = v1::ChatOptions { single_tool_call, ..Default::default() };
    let mode = if fields.peek("tool_choice").is_object() {
        let mut choice = fields.object("tool_choice")?;
        if choice.one_of("type", &["function", "allowed_tools"])? != Some("allowed_tools") {
            options.tool_name = details(choice, "function")?.require("name")?;
            return Ok(options);
        }
        let mut allowed = details(choice, "allowed_tools")?;
        let name = |mut tool: Fields| {
            tool.expect_type("function").and_then(|()| details(tool, "function")?.require("name"))
        };
        options.allowed_tools = allowed.each("tools", name)?;
        match allowed.one_of("mode", &["auto", "required"])? {
            Some("required") if options.allowed_tools.is_empty() => {
                return Err(allowed.error_at("tools", "is empty, but a call is required"));
            }
            _ if options.allowed_tools.is_empty() => Some("none"),
            mode => mode,
        }
    } else {
        fields.one_of("tool_choice", &["none", "auto", "required"])?
    };
    options.set_tool_choice(match mode {
        Some("none") => v1::ToolChoice::None,
        Some("required") => v1::ToolChoice::Required,
        _ => v1::ToolChoice::Unspecified,
    });
    Ok(options)
}

/// The fields of an API that are passed to the chat template as variables.
#[derive(Default)]
pub(super) struct TemplateHints {
    pub(super) thinks: Option<bool>,
    pub(super) effort: Option<String>,
    pub(super) verbosity: Option<&'static str>,
}

impl TemplateHints {
    /// Reads `verbosity` from `fields`. `effort` is a reasoning effort in OpenAI's terms, where "none" turns
    /// thinking off.
    pub(super) fn openai(effort: Option<String>, fields: &mut Fields) -> Result<Self> {
        let verbosity = fields.one_of("verbosity", &["low", "medium", "high"])?;
        Ok(Self { thinks: effort.as_ref().map(|effort| effort != "none"), effort, verbosity })
    }

    /// Merges these hints with the request's `chat_template_kwargs`, as JSON text.
    pub(super) fn template_variables(self, fields: &mut Fields) -> Result<String> {
        let mut variables: Map<String, Value> = fields.take_or_default("chat_template_kwargs")?;
        if let Some(thinks) = self.thinks {
            variables.entry("enable_thinking").or_insert(thinks.into());
        }
        variables.extend(self.effort.map(|effort| ("reasoning_effort".to_owned(), effort.into())));
        variables.extend(self.verbosity.map(|verbosity| ("verbosity".to_owned(), verbosity.into())));
        Ok(if variables.is_empty() { String::new() } else { Value::from(variables).to_string() })
    }
}
