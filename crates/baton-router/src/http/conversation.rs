//! What the routes that take a conversation share.

use baton_proto::v1;
use serde_json::{Map, Value};

use super::failure::Result;
use super::fields::Fields;

/// The arguments of an earlier call, which some clients send as an object and not as its text.
pub(super) fn arguments(value: Option<Value>) -> String {
    match value {
        Some(Value::String(text)) => text,
        other => other.map(|json| json.to_string()).unwrap_or_default(),
    }
}

/// A tool whose schema is in the field `schema`.
pub(super) fn tool(mut fields: Fields, schema: &str) -> Result<v1::Tool> {
    let name = fields.require("name")?;
    let description: Option<String> = fields.take("description")?;
    let parameters = match fields.take_value(schema) {
        None => String::new(),
        Some(object @ Value::Object(_)) => object.to_string(),
        Some(_) => return Err(fields.fault(schema, "must be an object")),
    };
    Ok(v1::Tool {
        name,
        keep_empty_description: description.as_deref() == Some(""),
        description: description.unwrap_or_default(),
        parameters,
        strict: fields.take_or_default("strict")?,
    })
}

/// Options with only the `tool_choice` and `parallel_tool_calls` of OpenAI's routes. Chat puts the details of a
/// choice one object deeper than Responses does, so `details` takes them out from under their type's name.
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
                return Err(allowed.fault("tools", "is empty, but a call is required"));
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

/// What an API's own fields say to the chat template.
#[derive(Default)]
pub(super) struct Hints {
    pub(super) thinks: Option<bool>,
    pub(super) effort: Option<String>,
    pub(super) verbosity: Option<&'static str>,
}

impl Hints {
    /// The `verbosity` of `fields`, and an `effort` as OpenAI names them.
    pub(super) fn openai(effort: Option<String>, fields: &mut Fields) -> Result<Self> {
        let verbosity = fields.one_of("verbosity", &["low", "medium", "high"])?;
        Ok(Self { thinks: effort.as_ref().map(|effort| effort != "none"), effort, verbosity })
    }

    /// These and the request's `chat_template_kwargs`, as JSON text.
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
