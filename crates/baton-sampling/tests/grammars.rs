use baton_core::{Constraint, Ending, Reason, ReasoningFormat, ToolChoice, ToolFormat};
use serde_json::Value;

use crate::support::{FAMILIES, Request, Walk, prepare, run_mask_task, running};

/// Schemas, each with a check of a value that is written out by hand.
pub(crate) type Checked = (&'static str, fn(&Value) -> bool);

pub(crate) const PERSON: Checked = (
    r#"{"type": "object", "required": ["name", "age"], "additionalProperties": false, "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 4},
        "age": {"type": "integer", "minimum": 18, "exclusiveMaximum": 100},
        "pet": {"enum": ["cat", "<think>", "日本", null]}}}"#,
    |value| {
        let pets = serde_json::json!(["cat", "<think>", "日本", null]);
        (1..=4).contains(&value["name"].as_str().unwrap().chars().count())
            && (18..100).contains(&value["age"].as_i64().unwrap())
            && pets.as_array().unwrap().contains(&value["pet"])
            && value.as_object().unwrap().keys().all(|key| ["name", "age", "pet"].contains(&key.as_str()))
    },
);

pub(crate) const CHAIN: Checked = (
    r##"{"properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}, "code": {"$ref": "#/$defs/code"}},
        "required": ["next", "code"], "additionalProperties": false, "type": "object",
        "$defs": {"code": {"type": "string", "pattern": "^[A-C]{2}$"}}}"##,
    |value| {
        let is_code = |code: &str| code.len() == 2 && code.chars().all(|c| "ABC".contains(c));
        let mut links =
            std::iter::successors(Some(value), |link| Some(&link["next"]).filter(|next| !next.is_null()));
        links.all(|link| is_code(link["code"].as_str().unwrap()))
    },
);

const FLAGS: Checked =
    (r#"{"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}"#, |value| {
        value
            .as_array()
            .is_some_and(|items| (2..=3).contains(&items.len()) && items.iter().all(Value::is_boolean))
    });

const ANYTHING: Checked = ("{}", |_| true);
const ANY_OBJECT: Checked = ("", Value::is_object);

fn constrained(family: &str, constraint: Constraint) -> Request {
    Request::new(family).with(|generation| generation.constraint = Some(constraint))
}

/// The walks that ended before `max_tokens`, which must be at least half of them.
fn finished(request: &Request, count: u64, ending: Ending) -> Vec<Walk> {
    let mut walks =
        request.clone().with(|generation| generation.stopping.max_tokens = Some(400)).walks(count);
    walks.retain(|walk| walk.ending != Ending::MaxTokens);
    let endings: Vec<_> = walks.iter().map(|walk| walk.ending).collect();
    assert_eq!(endings, vec![ending; walks.len().max(count as usize / 2)], "{:?}", request.card.format);
    walks
}

pub(crate) fn is_valid(json: &str, (_, check): Checked) -> bool {
    match serde_json::from_str(json) {
        Ok(value) => check(&value),
        Err(error) => error.to_string().starts_with("number out of range"),
    }
}

#[test]
fn random_walks_under_a_schema_validate() {
    for family in FAMILIES {
        for schema in [PERSON, CHAIN, FLAGS, ANYTHING] {
            let request = constrained(family, Constraint::JsonSchema(schema.0.into()));
            for Walk { output, .. } in finished(&request, 8, Ending::EndOfSequence) {
                assert!(is_valid(&output.text, schema), "{family}: {output:?}");
            }
        }
    }
}

#[test]
fn random_walks_under_a_regex_or_lark_match() {
    for family in FAMILIES {
        let request = constrained(family, Constraint::Regex(r"[0-9]{3}/(é|日本)".into()));
        for Walk { output, .. } in finished(&request, 6, Ending::EndOfSequence) {
            let (number, word) = output.text.split_once('/').unwrap();
            assert!(number.len() == 3 && number.parse::<u32>().is_ok() && ["é", "日本"].contains(&word));
        }
        let lark = "\u{feff}start: nest\r\n\r\nnest: \"[\" nest \"]\" | \"x\"\r\n";
        for Walk { output, .. } in
            finished(&constrained(family, Constraint::Lark(lark.into())), 6, Ending::EndOfSequence)
        {
            let depth = output.text.len() / 2;
            assert_eq!(output.text, "[".repeat(depth) + "x" + &"]".repeat(depth));
        }
    }
}

#[test]
fn required_calls_are_valid_in_every_form() {
    let schemas = [("get", PERSON), ("get_all", CHAIN), ("any.thing", ANY_OBJECT)];
    let mut requests = Vec::from(FAMILIES.map(Request::new));
    // Each form again, with a tokenizer that has no token for any of its tags.
    for form in [ToolFormat::Hermes, ToolFormat::Mistral, ToolFormat::Harmony] {
        let mut request = Request::new("llama3");
        request.card.format.tools = form;
        if form == ToolFormat::Harmony {
            request.card.format.reasoning = ReasoningFormat::Harmony;
            request.generation.thinking_budget = Some(0);
            request.prompt.extend(request.tokens("<|start|>assistant"));
        }
        requests.push(request);
    }

    let mut most_calls = 0;
    for request in requests {
        for choice in [ToolChoice::Required, ToolChoice::Named("get_all".into())] {
            let request = request
                .clone()
                .with_tools(choice.clone(), &schemas.map(|(name, (schema, _))| (name, schema)));
            for Walk { output, .. } in finished(&request, 8, Ending::ToolCalls) {
                assert!(output.text.is_empty(), "{output:?}");
                for call in &output.tool_calls {
                    let (_, schema) = schemas.into_iter().find(|(name, _)| *name == call.name).unwrap();
                    assert!(is_valid(&call.arguments, schema), "{output:?}");
                }
                if choice != ToolChoice::Required {
                    assert!(output.tool_calls.len() == 1 && output.tool_calls[0].name == "get_all");
                }
                most_calls = most_calls.max(output.tool_calls.len());
            }
        }
    }
    assert!(most_calls > 1);
}

#[test]
fn eos_is_held_until_the_grammar_can_stop_and_a_finished_grammar_wins() {
    let request = constrained("llama3", Constraint::Regex("7{2,3}".into()));
    let steps = |request: &Request| ["7", "77", "777"].map(|output| request.next(output).join(" "));
    assert_eq!(steps(&request), ["7", "<|eot_id|> 7", "<|eot_id|>"]);
    for request in [
        request.clone().with(|generation| generation.stopping.min_tokens = 9),
        request.clone().with(|generation| generation.stopping.ignore_eos = true),
    ] {
        assert_eq!(steps(&request), ["7", "7", "<|eot_id|>"]);
        assert_eq!(request.ending(&request.tokens("777<|eot_id|>")), Some(Ending::EndOfSequence));
    }

    let mut without_eos = request;
    without_eos.card.eos.clear();
    assert_eq!(
        ["77", "777"].map(|output| without_eos.ending(&without_eos.tokens(output))),
        [None, Some(Ending::EndOfSequence)]
    );
}

#[test]
fn json_whitespace_is_bounded() {
    let schema = r#"{"type": "array", "x-guidance": {"whitespace_pattern": " +"}}"#;
    let request = constrained("llama3", Constraint::JsonSchema(schema.into()));
    assert_eq!(
        [19, 20].map(|spaces| request.allows(&format!("[{}", " ".repeat(spaces)), " ")),
        [true, false]
    );
}

#[test]
fn forced_tokens_spell_what_must_come_and_change_no_draw() {
    let call = Request::new("mistral").with_tools(ToolChoice::Named("f".into()), &[("f", PERSON.0)]);
    let regex = |regex: &str| constrained("mistral", Constraint::Regex(regex.into()));
    for (request, output, expected) in [
        (&call, "", "[TOOL_CALLS]"),
        (&call, "[TOOL_CALLS][", r#"{"name": "f", "arguments": {"name":"#),
        (&regex("The quick (fox|dog)"), "", "The quick "),
        (&regex("7+"), "7", ""),
        (&regex("((7{1000}){1000}){1000}"), "", "7777777777777777"),
    ] {
        let mut rules = running(request.start(&[]));
        let mut forced = Vec::new();
        rules.forced(&mut forced);
        for token in request.tokens(output) {
            rules.accept(token).unwrap();
            forced.clear();
            rules.forced(&mut Vec::new());
            run_mask_task(rules.as_mut());
            rules.forced(&mut forced);
        }
        assert_eq!(request.text.tokenizer().decode(&forced, true), expected);
        assert_eq!(prepare(rules.as_mut()), request.draw(&request.tokens(output)));
    }
}

#[test]
fn a_cached_grammar_starts_afresh() {
    let request = constrained("qwen", Constraint::JsonSchema(PERSON.0.into()));
    let model_rules = request.model_rules();
    let job = request.job();
    let walk = || request.walk(running(model_rules.plan(&job).unwrap().start(0, &[])).as_mut(), 1).draws;
    assert_eq!(walk(), walk());
}

#[test]
fn a_bad_grammar_is_refused_by_name() {
    let schema = |text: &str| constrained("qwen", Constraint::JsonSchema(text.into()));
    let lark = |text: &str| constrained("harmony", Constraint::Lark(text.into()));
    let requiring =
        |schema| Request::new("qwen").with_tools(ToolChoice::Required, &[("f", ""), ("g", schema)]);
    let mut formless = Request::new("qwen").with_tools(ToolChoice::Auto, &[("f", "")]);
    formless.card.format.tools = ToolFormat::None;
    for (request, expected) in [
        (schema(r#"{"items": {"uniqueItems": true}}"#), ["constraint.json_schema", "uniqueItems"]),
        (schema(r#"{"not": {}, "x-guidance": {"lenient": true}}"#), ["unsupported keywords", "not"]),
        (schema(r#"{"type": "string", "format": "zip"}"#), ["constraint.json_schema", "zip"]),
        (schema(r#"{"type": "integer", "minimum": 2, "maximum": 1}"#), ["constraint.json_schema", "minimum"]),
        (schema(r##"{"$ref": "#/$defs/gone"}"##), ["constraint.json_schema", "gone"]),
        (schema(r#"{"oneOf": [{"type": "integer"}, {"type": "number"}]}"#), ["oneOf needs", "use anyOf"]),
        (schema("{"), ["constraint.json_schema", "must be JSON"]),
        (schema("[]"), ["constraint.json_schema", "must be a JSON object"]),
        (constrained("qwen", Constraint::Regex("(".into())), ["constraint.regex", "unclosed group"]),
        (lark("start: missing"), ["constraint.lark", "missing"]),
        (
            constrained("qwen", Constraint::Lark("start: start".into())),
            ["constraint.lark", "no text can match it"],
        ),
        (requiring(r#"{"if": {}}"#), ["\"g\" in chat.tools", "if"]),
        (requiring(r#"{"type": "array"}"#), ["\"g\" in chat.tools", "must be \"object\""]),
        (schema(r#"{"type": "string", "pattern": "(?!a)"}"#), ["look-around", "set lenient_schemas"]),
        (requiring(r#"{"propertyNames": {"minLength": 1}}"#), ["propertyNames", "set lenient_schemas"]),
        (Request::new("harmony").with_tools(ToolChoice::Required, &[("a b", "")]), ["chat.tools", "a b"]),
        (formless, ["chat.tools", "--tool-format"]),
    ] {
        let error = request.start(&[]).err().unwrap_or_else(|| panic!("{expected:?} was not refused"));
        assert!(
            error.reason == Reason::InvalidRequest
                && expected.iter().all(|part| error.message.contains(part)),
            "{error}"
        );
    }
}

#[test]
fn a_long_chain_of_definitions_does_not_overflow_the_stack() {
    let links = 4000;
    let terminals: String = (0..links).map(|at| format!("T{at}: \"a\" T{}?\n", at + 1)).collect();
    let rules: String = (0..links).map(|at| format!("r{at}: \"a\" r{}?\n", at + 1)).collect();
    let references: String =
        (0..links).map(|at| format!(r##""{at}":{{"$ref":"#/$defs/{}"}},"##, at + 1)).collect();
    for constraint in [
        Constraint::Lark(format!("start: T0\n{terminals}T{links}: \"b\"")),
        Constraint::Lark(format!("start: r0\n{rules}r{links}: \"b\"")),
        Constraint::JsonSchema(format!(
            r##"{{"$ref":"#/$defs/0","$defs":{{{references}"{links}":{{"const":1}}}}}}"##
        )),
    ] {
        let request =
            constrained("llama3", constraint).with(|generation| generation.stopping.max_tokens = Some(4));
        match request.start(&[]) {
            Ok(start) => assert!(!request.walk(running(Ok(start)).as_mut(), 0).output.text.is_empty()),
            Err(error) => assert_eq!(error.reason, Reason::InvalidRequest),
        }
    }
}
