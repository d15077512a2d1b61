//! Writes the grammar of Hermes, Llama 3 and Mistral calls, whose arguments are one JSON object.

use baton_core::{Result, Tool, ToolFormat};
use baton_text::{Tag, Tokenizer};
use serde_json::{Map, json};

use super::calls::as_definition;
use super::lark;
use super::parts::{Part, json_grammar, tool_part, tool_schema};
use super::turn::{Bare, Call, Calls, Opening};

/// The grammar of one call, or of several unless `is_one`.
pub(super) fn in_format(
    format: ToolFormat,
    tools: &[&Tool],
    is_one: bool,
    tokenizer: &Tokenizer,
) -> Result<Calls> {
    let tag = |tag| lark::tag(tag, tokenizer);
    let each_tool = |call: &dyn Fn(&str, &str) -> Call| {
        tools.iter().enumerate().map(|(index, tool)| call(&tool.name, &format!("@part{index}"))).collect()
    };
    let objects = |key: &str| each_tool(&|name, schema| Call::object(name, key, schema));
    let more = |call: &str| if is_one { String::new() } else { format!("({call})*") };
    let opened_by = |opener: Tag, then: &str| Calls {
        opening: format!("{} {then}", tag(opener)),
        tagged_openings: vec![Opening { tag: opener.spelling(), then: then.into() }],
        ..Calls::default()
    };
    let calls = match format {
        ToolFormat::Mistral if Tag::ARGS.token(tokenizer).is_some() => Calls {
            options: each_tool(&|name, schema| Call {
                name: name.into(),
                start: name.into(),
                rest: format!("{} {schema}", tag(Tag::ARGS)),
            }),
            rest: more(&format!("{} call", tag(Tag::TOOL_CALLS))),
            ..opened_by(Tag::TOOL_CALLS, "")
        },
        ToolFormat::Mistral => Calls {
            options: objects("arguments"),
            rest: format!(r#"{} "]""#, more(r#"", " call"#)),
            ..opened_by(Tag::TOOL_CALLS, r#"("[" | " [")"#)
        },
        // Llama 3's templates take only one call in a message.
        ToolFormat::Llama3 => Calls {
            opening: String::new(),
            bare: Some(Bare::Object),
            options: objects("parameters"),
            ..opened_by(Tag::PYTHON_TAG, "")
        },
        _ => {
            let open = tag(Tag::TOOL_CALL);
            let close = tag(Tag::TOOL_CALL_END);
            Calls {
                options: objects("arguments"),
                rest: format!(r#""\n" {close} {}"#, more(&format!(r#""\n" {open} "\n" call "\n" {close}"#))),
                ..opened_by(Tag::TOOL_CALL, r#""\n""#)
            }
        }
    };
    Ok(Calls { parts: tools.iter().copied().map(tool_part).collect::<Result<_>>()?, ..calls })
}

/// A whole Llama 3 call as one JSON schema. A call starts as a JSON answer does, and the lexer can follow both only
/// if both are cut into the same lexemes.
pub(super) fn llama3_call(tool: &Tool) -> Result<Part> {
    let (field, schema) = tool_schema(tool)?;
    let keywords = [
        ("type", json!("object")),
        ("properties", json!({ "name": { "const": tool.name }, "parameters": { "$ref": "#/$defs/tool" } })),
        ("required", json!(["name", "parameters"])),
        ("additionalProperties", json!(false)),
        ("$defs", json!({ "tool": as_definition(schema.into()) })),
    ];
    let call_schema = Map::from_iter(keywords.map(|(keyword, value)| (keyword.to_owned(), value)));
    Ok(Part { field, grammar: json_grammar(call_schema) })
}
