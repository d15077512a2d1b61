//! Required calls in the forms that one table describes.

use std::sync::LazyLock;

use baton_core::{Constraint, Ending, ReasoningFormat, ToolChoice, ToolFormat};
use serde_json::{Value, json};

use crate::grammars::{CHAIN, Checked, PERSON, is_valid};
use crate::support::{EOS, Request, Walk};

pub(crate) static FIXTURE: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../../tests/fixtures/text/calls.json")).unwrap());

/// Every form twice, with its tags spelled out and with special tokens for them, and a reply in that form.
pub(crate) fn forms() -> Vec<(Request, &'static str)> {
    let mut forms = Vec::new();
    for form in FIXTURE["forms"].as_array().unwrap() {
        let special = form["special_tokens"].as_array().unwrap().iter().map(|tag| tag.as_str().unwrap());
        for mut request in [Request::new("llama3"), Request::with_special_tokens(special)] {
            request.card.format.tools = serde_json::from_value(form["format"].clone()).unwrap();
            forms.push((request, form["reply"].as_str().unwrap()));
        }
    }
    forms
}

const ORDER: Checked = (
    r##"{"type": "object", "required": ["size", "at"], "additionalProperties": false, "properties": {
        "gift": {"type": "boolean"},
        "size": {"anyOf": [{"$ref": "#/$defs/size"}, {"type": "null"}]},
        "note": {"type": ["string", "null"], "maxLength": 2},
        "at": {"type": "object", "required": ["x y"], "additionalProperties": false,
               "properties": {"x y": {"const": "</parameter></arg_value><|\"|>"}}},
        "tags": {"type": "array", "items": {"enum": ["1", "b"]}}},
        "$defs": {"size": {"type": "string", "enum": ["1", "12"]}}}"##,
    |value| {
        let is_tag = |tag: &Value| tag == "1" || tag == "b";
        value.get("gift").is_none_or(Value::is_boolean)
            && value.get("size").is_some_and(|size| size.is_null() || size == "1" || size == "12")
            && (value["note"].is_null()
                || value["note"].as_str().is_some_and(|note| note.chars().count() <= 2))
            && value["at"] == json!({"x y": "</parameter></arg_value><|\"|>"})
            && value.get("tags").is_none_or(|tags| tags.as_array().unwrap().iter().all(is_tag))
    },
);

#[test]
fn random_required_calls_are_valid() {
    let schemas = [("get", PERSON), ("get_all", CHAIN), ("order.new", ORDER)];
    let tools = schemas.map(|(name, (schema, _))| (name, schema));
    for (request, _) in forms() {
        for choice in [ToolChoice::Required, ToolChoice::Named("order.new".into())] {
            let request = request.clone().with_tools(choice.clone(), &tools);
            let mut walks =
                request.clone().with(|generation| generation.stopping.max_tokens = Some(600)).walks(4);
            walks.retain(|walk| walk.ending != Ending::MaxTokens);
            assert!(!walks.is_empty(), "{:?}", request.card.format);
            for Walk { output, tokens, .. } in walks {
                let written = request.text.tokenizer().decode(&tokens, true);
                assert!(output.text.is_empty() && !output.tool_calls.is_empty(), "{written}\n{output:?}");
                for call in &output.tool_calls {
                    let (_, schema) = schemas.into_iter().find(|(name, _)| *name == call.name).unwrap();
                    assert!(is_valid(&call.arguments, schema), "{written}\n{output:?}");
                }
                if choice != ToolChoice::Required {
                    assert!(output.tool_calls.len() == 1 && output.tool_calls[0].name == "order.new");
                }
                // Another worker takes the same tokens to the same end.
                assert_eq!(request.ending(&tokens), Some(Ending::ToolCalls));
            }
        }
    }
}

#[test]
fn the_grammar_allows_what_the_model_would_write_and_no_wrong_type() {
    let schema = FIXTURE["schema"].to_string();
    for (request, reply) in forms() {
        let request = request.with_tools(ToolChoice::Required, &[("tide", &schema), ("now", "")]);
        let replay = |reply: &str| request.start(&[request.tokens(reply), vec![EOS]].concat()).map(|_| ());
        assert_eq!(replay(reply), Ok(()), "{reply}");
        assert!(replay(&reply.replace('2', "two")).is_err(), "{reply}");
    }
}

#[test]
fn a_long_string_stays_within_the_grammars_limits() {
    let long = "if a < b: print('</p>')\n".repeat(200);
    for limits in [json!({}), json!({"minLength": 10})] {
        let mut schema = json!({"properties": {"a": limits}, "required": ["a"]});
        schema["properties"]["a"]["type"] = "string".into();
        let mut request =
            Request::new("qwen").with_tools(ToolChoice::Required, &[("f", &schema.to_string())]);
        request.card.format.tools = ToolFormat::Qwen3Coder;
        (request.card.context_length, request.generation.stopping.context_limit) = (8192, 8192);
        let reply = format!(
            "<tool_call>\n<function=f>\n<parameter=a>\n{long}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_eq!(request.ending(&[request.tokens(&reply), vec![EOS]].concat()), Some(Ending::ToolCalls));
    }
}

#[test]
fn what_a_form_cannot_write_is_refused_by_name() {
    for (name, schema, words) in [
        ("a>b", "", "no name with '>'"),
        ("f", r#"{"properties": {"a>b": {}}}"#, "the key \"a>b\""),
        ("f", r#"{"anyOf": [{"required": ["a"]}]}"#, "use anyOf beside their properties"),
        ("f", r#"{"required": ["a"], "additionalProperties": false}"#, "whose schema is false"),
        ("f", r#"{"properties": {"a": {"uniqueItems": true}}}"#, "uniqueItems"),
    ] {
        let mut request = Request::new("qwen").with_tools(ToolChoice::Required, &[(name, schema)]);
        request.card.format.tools = ToolFormat::Qwen3Coder;
        let error = request.start(&[]).err().unwrap();
        assert!(error.message.contains(words) && error.message.contains("chat.tools"), "{error:?}");
    }
}

#[test]
fn grammars_and_budgets_follow_each_models_reasoning_tags() {
    for (format, open, close) in [
        (ReasoningFormat::Mistral, "[THINK]", "[/THINK]"),
        (ReasoningFormat::Gemma4, "<|channel>", "<channel|>"),
    ] {
        let mut request = Request::with_special_tokens([open, close]);
        request.card.format.reasoning = format;
        request.generation.constraint = Some(Constraint::Regex("77".into()));
        assert_eq!(request.next(""), ["7", open]);
        assert!(request.allows(&format!("{open}tho"), "x"));
        assert_eq!(request.next(&format!("{open}x{close}")), ["7"]);
        request.generation.thinking_budget = Some(0);
        assert_eq!(request.next(open), [close]);
    }
}
