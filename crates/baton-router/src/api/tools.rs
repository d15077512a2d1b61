//! The tools that a generation may call, and the schemas that its grammar is to enforce.

use baton_core::{
    Constraint, Error, Generation, MAX_GRAMMAR_BYTES, Result, Tool, ToolChoice, ToolFormat, ToolUse,
};
use baton_proto::link::Version;
use baton_proto::v1;
use baton_text::{CallForm, Simplifier};

use super::known_value;
use crate::fleet::ServedModel;
use crate::limits;

/// The tools that the model may call, if any.
pub(super) fn tool_use(chat: &v1::ChatOptions) -> Result<Option<ToolUse>> {
    limits::TOOLS.check("chat.tools", chat.tools.len())?;
    limits::TOOLS.check("chat.allowed_tools", chat.allowed_tools.len())?;
    let schema_bytes = chat.tools.iter().map(|tool| tool.parameters.len()).sum();
    limits::TOOL_SCHEMA_BYTES.check("chat.tools[].parameters", schema_bytes)?;
    let longest_name = chat.tools.iter().map(|tool| tool.name.len()).max().unwrap_or(0);
    limits::NAME_BYTES.check("chat.tools[].name", longest_name)?;
    limits::NAME_BYTES.check("chat.tool_name", chat.tool_name.len())?;
    for name in &chat.allowed_tools {
        limits::NAME_BYTES.check("chat.allowed_tools[]", name.len())?;
        if !chat.tools.iter().any(|tool| tool.name == *name) {
            return Err(Error::invalid(format!(
                "chat.allowed_tools holds {name:?}; it must be one of chat.tools"
            )));
        }
    }

    let choice = match (known_value("chat.tool_choice", chat.tool_choice)?, chat.tool_name.as_str()) {
        (v1::ToolChoice::None, "") => return Ok(None),
        (v1::ToolChoice::None, name) => {
            let message = format!("chat.tool_name is {name:?}, but chat.tool_choice is NONE; set only one");
            return Err(Error::invalid(message));
        }
        (v1::ToolChoice::Unspecified, "") if chat.tools.is_empty() => return Ok(None),
        (v1::ToolChoice::Unspecified, "") => ToolChoice::Auto,
        (v1::ToolChoice::Required, "") => ToolChoice::Required,
        (_, name) => ToolChoice::Named(name.to_owned()),
    };
    let is_allowed =
        |tool: &&v1::Tool| chat.allowed_tools.is_empty() || chat.allowed_tools.contains(&tool.name);
    let allowed: Vec<_> = chat.tools.iter().filter(is_allowed).collect();
    // The prompt lists every tool, so only a grammar can keep the model from calling one that is not allowed.
    let needs_grammar = allowed.len() < chat.tools.len() || allowed.iter().any(|tool| tool.strict);
    let tool = |tool: &v1::Tool| Tool { name: tool.name.clone(), parameters: tool.parameters.clone() };
    Ok(Some(ToolUse {
        tools: allowed.into_iter().map(tool).collect(),
        strict: needs_grammar && choice == ToolChoice::Auto,
        choice,
        single_call: chat.single_tool_call,
        described: false,
    }))
}

/// Decides what the generation's grammar enforces, and simplifies the schemas for it. The prompt has already
/// been rendered with the caller's original schemas.
pub(super) fn prepare_grammar(
    generation: &mut Generation,
    request: &v1::GenerateRequest,
    model: &ServedModel,
) -> Result<()> {
    let format = generation.format(model.card.format);
    let lenient = request.lenient_schemas;
    if let Some(tool_use) = &mut generation.tools {
        if format.tools == ToolFormat::None {
            return Err(Error::invalid(
                "chat.tools is set, but this model has no known way to call tools; leave them out, or serve it \
                 with --tool-format",
            ));
        }
        if tool_use.choice == ToolChoice::Auto {
            // Unless the tools are part of the grammar, the constraint would forbid every call.
            tool_use.strict |= generation.constraint.is_some();
            // Workers of the first release serve strict tools without enforcing them. Such requests must keep
            // working during an upgrade.
            let lists_allowed = request.chat.as_ref().is_some_and(|chat| !chat.allowed_tools.is_empty());
            tool_use.strict &= lists_allowed || model.link_version >= Version::RESTRICTIONS;
        } else {
            generation.constraint = None;
        }
        if tool_use.has_grammar() {
            let one_by_one = CallForm::of(format.tools).is_some_and(CallForm::has_separate_arguments);
            let asked = request.chat.as_ref().map_or(&[][..], |chat| &chat.tools);
            prepare_tool_schemas(tool_use, asked, Simplifier { lenient, one_by_one });
        }
    }
    if let Some(Constraint::JsonSchema(schema)) = &mut generation.constraint {
        simplify(schema, Simplifier { lenient, one_by_one: false });
    }
    Ok(())
}

fn prepare_tool_schemas(tool_use: &mut ToolUse, asked: &[v1::Tool], simplifier: Simplifier) {
    for Tool { name, parameters } in &mut tool_use.tools {
        let is_strict = asked.iter().any(|tool| tool.strict && tool.name == *name);
        if is_strict || tool_use.choice != ToolChoice::Auto {
            simplify(parameters, simplifier);
        } else if simplifier.one_by_one && parameters.len() <= MAX_GRAMMAR_BYTES {
            *parameters = baton_text::outline(parameters);
        } else {
            parameters.clear();
        }
    }
}

/// Simplifies a schema in place. One that is too large for a grammar is left unparsed, and the job refuses it
/// later.
fn simplify(schema: &mut String, simplifier: Simplifier) {
    if schema.len() <= MAX_GRAMMAR_BYTES {
        simplifier.apply(schema);
    }
}
