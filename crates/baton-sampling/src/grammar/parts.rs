//! The caller's own grammars and schemas, each of which becomes one *part* of a request's grammar.

use baton_core::{Constraint, Error, Result, Tool, without_bom};
use llguidance::api::GrammarWithLexer;
use serde_json::{Map, Value, json};

/// Room for a new line and its indentation. Without a bound, greedy decoding can write whitespace for ever.
const JSON_WHITESPACE: &str = r"[\x20\t\r\n]{1,20}";

/// One of the caller's grammars.
pub(super) struct Part {
    /// The field of the request that it came from, for error messages.
    pub(super) field: String,
    pub(super) grammar: GrammarWithLexer,
}

pub(super) fn constraint_part(constraint: &Constraint) -> Result<Part> {
    let grammar = match constraint {
        Constraint::JsonSchema(text) => json_grammar(parse_schema(constraint.field(), text)?),
        Constraint::Regex(regex) => GrammarWithLexer::from_regex(regex),
        Constraint::Lark(lark) => GrammarWithLexer::from_lark(without_bom(lark).replace("\r\n", "\n")),
    };
    Ok(Part { field: constraint.field().into(), grammar })
}

pub(super) fn tool_part(tool: &Tool) -> Result<Part> {
    tool_schema(tool).map(|(field, schema)| Part { field, grammar: json_grammar(schema) })
}

/// Parses a tool's schema. It also returns the name by which errors refer to that schema.
pub(super) fn tool_schema(tool: &Tool) -> Result<(String, Map<String, Value>)> {
    let field = format!("the parameters of {:?} in chat.tools", tool.name);
    let mut schema =
        if tool.parameters.trim().is_empty() { Map::new() } else { parse_schema(&field, &tool.parameters)? };
    let types = schema.insert("type".into(), "object".into()).unwrap_or_else(|| "object".into());
    if types != "object" && !types.as_array().is_some_and(|types| types.contains(&"object".into())) {
        return Err(Error::invalid(format!("{field} have the type {types}; it must be \"object\"")));
    }
    Ok((field, schema))
}

fn parse_schema(field: &str, text: &str) -> Result<Map<String, Value>> {
    match serde_json::from_str(without_bom(text)) {
        Ok(Value::Object(schema)) => Ok(schema),
        Ok(Value::Bool(true)) => Ok(Map::new()),
        Ok(_) => Err(Error::invalid(format!("{field} must be a JSON object, such as {{}} for any value"))),
        Err(error) => Err(Error::invalid(format!("{field} must be JSON: {error}"))),
    }
}

pub(super) fn json_grammar(mut schema: Map<String, Value>) -> GrammarWithLexer {
    // This replaces a caller's own options, which could lift the bound or have keywords ignored.
    schema.insert("x-guidance".into(), json!({ "whitespace_pattern": JSON_WHITESPACE }));
    GrammarWithLexer::from_json_schema(schema.into())
}
