//! The forms of tool call that one table describes, and reasoning in other tags than `<think>`.

use std::sync::{Arc, LazyLock};

use baton_core::{OutputFormat, ReasoningFormat, Tool, ToolFormat};
use baton_text::{Chat, Delta, ToolDefinition};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};
use tokenizers::AddedToken;

use crate::support::{Request, ask, files, say, with_file, with_template};

static FIXTURE: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../../tests/fixtures/text/calls.json")).unwrap());

/// A reply that calls `tide` and then `now`.
struct Sample {
    request: Request,
    reply: &'static str,
}

/// Every form twice: with its tags spelled out, and with special tokens for them.
static SAMPLES: LazyLock<Vec<Sample>> = LazyLock::new(|| {
    let mut samples = Vec::new();
    for form in FIXTURE["forms"].as_array().unwrap() {
        let special: Vec<String> = serde_json::from_value(form["special_tokens"].clone()).unwrap();
        for request in [Request::new("llama3"), with_special_tokens(&special)] {
            let format = serde_json::from_value(form["format"].clone()).unwrap();
            let request = calling(request, format, &FIXTURE["schema"]);
            samples.push(Sample { request, reply: form["reply"].as_str().unwrap() });
        }
    }
    samples
});

fn with_special_tokens(spellings: &[impl ToString]) -> Request {
    let mut library = tokenizers::Tokenizer::from_bytes(&files("llama3")["tokenizer.json"]).unwrap();
    library.add_special_tokens(spellings.iter().map(|tag| AddedToken::from(tag.to_string(), true))).unwrap();
    let model = with_file("llama3", "tokenizer.json", library.to_string(false).unwrap()).unwrap();
    Request { model: Box::leak(Box::new(Arc::new(model))), ..Request::new("llama3") }
}

/// A request with the tools `tide`, which has this schema, and `now`.
pub(crate) fn calling(mut request: Request, format: ToolFormat, schema: &Value) -> Request {
    request.format.tools = format;
    let tide = Tool { name: "tide".into(), parameters: schema.to_string() };
    request.generation.tools.as_mut().unwrap().tools[0] = tide;
    request
}

pub(crate) fn calls(delta: &Delta) -> Value {
    let arguments = |json: &str| serde_json::from_str(json).unwrap_or_else(|_| json!({ "not JSON": json }));
    delta.tool_calls.iter().map(|call| json!([call.name, arguments(&call.arguments)])).collect()
}

/// What an output is read as, both in its usual tokens and byte by byte.
#[track_caller]
fn read(request: &Request, output: &str) -> Delta {
    let delta = request.run(&request.tokens(output));
    assert_eq!(request.run(&request.bytewise(output)), delta);
    delta
}

#[test]
fn every_form_is_read_alone_and_among_text_and_reasoning() {
    let expected = json!([["tide", FIXTURE["arguments"]], ["now", {}]]);
    for Sample { request, reply } in &*SAMPLES {
        let delta = read(request, reply);
        assert_eq!((delta.text.as_str(), calls(&delta)), ("", expected.clone()), "{reply}");

        let format = OutputFormat { reasoning: ReasoningFormat::ThinkTags, ..request.format };
        let request = Request { format, ..request.clone() };
        let before = if format.tools == ToolFormat::Pythonic { "" } else { "Let me see." };
        let delta = read(&request, &format!("<think>Hm.</think>{before}{reply}\n[Done]"));
        assert_eq!((delta.reasoning.as_str(), &delta.text), ("Hm.", &format!("{before}[Done]")), "{reply}");
        assert_eq!(calls(&delta), expected, "{reply}");
    }
}

#[test]
fn a_string_streams_before_it_ends() {
    for Sample { request, reply } in &*SAMPLES {
        let mut output = request.output(0);
        let mut delta = Delta::default();
        let start = &reply[..reply.find("b>").unwrap() + 1];
        request.tokens(start).into_iter().for_each(|token| output.push(token, &mut delta));
        assert_eq!(delta.tool_calls[0].arguments, r#"{"days": 2, "exact": true, "port": "a <b"#, "{reply}");
    }
}

#[test]
fn every_form_is_detected_from_a_template_that_writes_it() {
    for form in FIXTURE["forms"].as_array().unwrap() {
        let template = format!("{{# {} {} #}}", form["reply"], form["template_also_has"]);
        assert_eq!(json!(with_template("qwen", &template).detected_format().tools), form["format"]);
    }
    let reasoning = |template| with_template("qwen", template).detected_format().reasoning;
    assert_eq!(["[THINK]", "<|channel>"].map(reasoning), [ReasoningFormat::Mistral, ReasoningFormat::Gemma4]);
    let distilled = with_template("qwen", "<｜tool▁calls▁begin｜>```json");
    assert_eq!(distilled.detected_format().tools, ToolFormat::Hermes);
}

#[test]
fn tagged_values_take_their_types_from_the_schema() {
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, written, expected) in [
        (json!({"type": "string"}), "007", json!("007")),
        (json!({"type": "string"}), "null", json!("null")),
        (json!({"type": "string"}), "\n {\"a\": 1}</param\n", json!("\n {\"a\": 1}</param\n")),
        (json!({"type": "string"}), "", json!("")),
        (json!({"type": "number"}), " -.5 ", json!(-0.5)),
        (json!({"type": "integer"}), "1,000", json!("1,000")),
        (json!({"type": "object"}), "{'k': [True, None, 'it\\'s'],}", json!({"k": [true, null, "it's"]})),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"enum": [1, 2]}), "1", json!(1)),
        (json!({"$ref": "#/$defs/text"}), "true", json!("true")),
        (json!({"allOf": [{"$ref": "#/$defs/text"}]}), "1", json!("1")),
        (json!({"$ref": "#/properties/a"}), "1", json!(1)),
        (optional.clone(), "None", json!(null)),
        (optional.clone(), "12", json!("12")),
        (optional, "nullable", json!("nullable")),
        (json!({"type": ["string", "integer"]}), "12", json!(12)),
        (json!({"type": ["string", "integer"]}), "true", json!("true")),
        (json!({}), "[1]", json!([1])),
        (json!({}), "[a] \"b", json!("[a] \"b")),
    ] {
        let root = json!({"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}});
        let request = calling(Request::new("qwen"), ToolFormat::Qwen3Coder, &root);
        let output = format!("<function=tide>\n<parameter=a>\n{written}\n</parameter>\n</function>");
        assert_eq!(calls(&read(&request, &output)), json!([["tide", {"a": expected}]]), "{root}");
    }
}

/// The expected values are those of Python's `ast.literal_eval`.
#[test]
fn python_literals_become_json() {
    let request = calling(Request::new("llama3"), ToolFormat::Pythonic, &json!({}));
    for (written, expected) in [
        (r"'\x41\u00e9\U0001F600\d\'\n'", json!("Aé😀\\d'\n")),
        ("''", json!("")),
        ("\"\"\"a \"\" ')]\n\"\"\"", json!("a \"\" ')]\n")),
        ("( 1., +2, 1e3, ), ", json!([1, 2, 1000.0])),
        ("{'k': {}, \"l\": [[], None]}", json!({"k": {}, "l": [[], null]})),
    ] {
        assert_eq!(
            calls(&read(&request, &format!("[tide( a = {written})]"))),
            json!([["tide", {"a": expected}]])
        );
    }
}

#[test]
fn what_never_becomes_a_call_is_text() {
    for (format, output) in [
        (ToolFormat::Qwen3Coder, "<tool_call>\nNo.</tool_call> <function=>"),
        (ToolFormat::Glm, "<tool_call>I will not</tool_call>"),
        (ToolFormat::Minimax, "<minimax:tool_call>\n<invoke name=\"ti"),
        (ToolFormat::Granite, r#"[{"name": "Ada"}, {"name": "now"}]"#),
        (ToolFormat::Granite, "[]"),
        (ToolFormat::Pythonic, "[print(1)] or [now()]"),
        (ToolFormat::Pythonic, "[now](link)"),
        (ToolFormat::Olmo3, "<function_calls></function_calls>"),
    ] {
        let delta = read(&calling(Request::new("llama3"), format, &json!({})), output);
        assert_eq!(delta, Delta { text: output.into(), ..Delta::default() });
    }
}

#[test]
fn a_call_that_is_cut_off_is_not_made_to_look_whole() {
    let request = calling(Request::new("qwen"), ToolFormat::Glm, &FIXTURE["schema"]);
    let delta = read(&request, "<tool_call>tide<arg_key>port</arg_key><arg_value>Dov");
    assert_eq!(delta.tool_calls[0].arguments, r#"{"port": "Dov"#);
}

#[test]
fn kimis_calls_keep_the_ids_that_it_gives_them() {
    let Sample { request, reply } =
        SAMPLES.iter().find(|one| one.request.format.tools == ToolFormat::Kimi).unwrap();
    let ids: Vec<String> = read(request, reply).tool_calls.into_iter().map(|call| call.id).collect();
    assert_eq!(ids, ["functions.tide:0", "functions.now:1"]);
}

#[test]
fn mistrals_and_gemmas_reasoning() {
    for (reasoning, open, label, close) in [
        (ReasoningFormat::Mistral, "[THINK]", "", "[/THINK]"),
        (ReasoningFormat::Gemma4, "<|channel>", "thought\n", "<channel|>"),
    ] {
        for mut request in [Request::new("llama3"), with_special_tokens(&[open, close])] {
            request.format.reasoning = reasoning;
            let delta = read(&request, &format!("{open}{label}though <think>{close}So."));
            assert_eq!([delta.reasoning, delta.text], ["though <think>", "So."]);

            let opened = request.tokens(&format!("{open}{label}"));
            assert!(request.model.leaves_reasoning_open(&opened, request.format));
            request.prompt.extend(request.tokens(&format!("{open}{label}{close}")));
            assert!(!request.model.leaves_reasoning_open(&request.prompt, request.format));
            assert!(request.output(0).has_closed_reasoning());
        }
        let model = with_template("llama3", &format!("{{{{ {:?} }}}}", format!("{open}{label}")));
        assert!(model.chat(&ask("Hi"), model.detected_format()).unwrap().reasoning_open);
    }
}

#[test]
fn a_template_that_looks_for_tools_in_the_system_message_finds_them() {
    let template = "{% for message in messages %}{{ message.role }}:{{ message.content }}\
        {{ '<|tool|>' + message['tools'] + '<|/tool|>' if 'tools' in message }};{% endfor %}";
    let model = with_template("qwen", template);
    let tools =
        vec![ToolDefinition { name: "f".into(), description: Some("F".into()), parameters: "{}".into() }];
    let listed = r#"<|tool|>[{"name": "f", "description": "F", "parameters": {}}]<|/tool|>"#;
    for (messages, system) in
        [(vec![say("user", "Hi")], ""), (vec![say("system", "S"), say("user", "Hi")], "S")]
    {
        let chat = Chat { messages, tools: tools.clone(), ..Chat::default() };
        let prompt = model.chat(&chat, model.detected_format()).unwrap();
        assert_eq!(prompt.text, format!("system:{system}{listed};user:Hi;"));
    }
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    #[test]
    fn a_damaged_reply_reads_the_same_in_any_tokens_and_after_a_hand_off(
        sample in select((0..SAMPLES.len()).collect::<Vec<_>>()),
        cuts in prop::collection::vec((any::<Index>(), any::<Index>()), 1..4),
        hand_off: Index,
    ) {
        let Sample { request, reply } = &SAMPLES[sample];
        let characters: Vec<char> = reply.chars().collect();
        let piece = |(from, to): &(Index, Index)| {
            let [from, to] = [from, to].map(|at| at.index(characters.len() + 1));
            characters[..from].iter().chain(&characters[to..]).collect::<String>()
        };
        let text: String = cuts.iter().map(piece).collect();
        let whole = read(request, &text);

        let tokens = request.bytewise(&text);
        let (before, after) = tokens.split_at(hand_off.index(tokens.len() + 1));
        let (mut first, mut second) = (request.output(0), request.output(0));
        let mut joined = Delta::default();
        let mut rest = Delta::default();
        for &token in before {
            first.push(token, &mut joined);
            second.push(token, &mut Delta::default());
        }
        after.iter().for_each(|&token| second.push(token, &mut rest));
        second.flush(&mut rest);
        crate::properties::join(&mut joined, rest);
        prop_assert_eq!(joined, whole);
    }
}
