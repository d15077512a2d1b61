use baton_core::{OutputFormat, Reason, ReasoningFormat, TokenId, ToolFormat};
use baton_text::{Chat, ChatPrompt, Message, TextModel, ToolCall, ToolDefinition};
use proptest::prelude::*;
use serde_json::Value;

use crate::support::{FAMILIES, ask, files, model, say, with_file, with_template};

fn render(model: &TextModel, chat: &Chat) -> baton_core::Result<ChatPrompt> {
    model.chat(chat, model.detected_format())
}

pub(crate) fn chat_of(case: &Value) -> Chat {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default().into_iter();
    let call = |call: Value| ToolCall {
        id: text(&call["id"]),
        name: text(&call["function"]["name"]),
        arguments: call["function"]["arguments"].to_string(),
    };
    let message = |message: Value| Message {
        role: text(&message["role"]),
        content: message.get("content").map(text),
        parts: Vec::new(),
        name: text(&message["name"]),
        reasoning: text(&message["reasoning"]),
        tool_calls: list(&message["tool_calls"]).map(call).collect(),
        tool_call_id: text(&message["tool_call_id"]),
    };
    let tool = |tool: Value| ToolDefinition {
        name: text(&tool["function"]["name"]),
        description: tool["function"]["description"].as_str().map(Into::into),
        parameters: tool["function"]["parameters"].to_string(),
    };
    Chat {
        messages: list(&case["messages"]).map(message).collect(),
        tools: list(&case["tools"]).map(tool).collect(),
        template_variables: case.get("variables").map(Value::to_string).unwrap_or_default(),
        continue_final_message: case["continues"] == true,
        omit_generation_prompt: false,
        context: None,
        truncate_to: None,
        now: case["now"].as_i64().unwrap(),
    }
}

#[test]
fn prompts_are_those_of_transformers() {
    let mut differences = Vec::new();
    for line in include_str!("fixtures/prompts.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let family = case["family"].as_str().unwrap();
        let own = case["template"].as_str().map(|template| with_template(family, template));
        let result = render(own.as_ref().unwrap_or(model(family)), &chat_of(&case));
        let is_same = match (&result, case["error"].as_str()) {
            (Ok(prompt), None) => {
                case["text"] == prompt.text && case["tokens"] == serde_json::json!(prompt.tokens)
            }
            (Err(error), Some(message)) => {
                error.reason == Reason::InvalidRequest && error.message.ends_with(message)
            }
            _ => false,
        };
        if !is_same {
            let name = &case["name"];
            let expected = case.get("text").unwrap_or(&case["error"]);
            differences
                .push(format!("{family}, {name}:\n   {expected}\n{:?}", result.map(|prompt| prompt.text)));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

fn controls(model: &TextModel, chat: &Chat) -> Vec<String> {
    let tokenizer = model.tokenizer();
    let is_control =
        |token: &TokenId| tokenizer.is_special(*token) || tokenizer.token_text(*token).ends_with("l_call>");
    render(model, chat)
        .unwrap()
        .tokens
        .into_iter()
        .filter(is_control)
        .map(|id| tokenizer.token_text(id))
        .collect()
}

/// A conversation with `text` in every place that a caller fills.
fn full_of(text: &str) -> Chat {
    let json = serde_json::json!({ text: text }).to_string();
    let call = ToolCall { id: "123456789".into(), name: text.into(), arguments: json.clone() };
    let caller = Message { reasoning: text.into(), tool_calls: vec![call], ..say("assistant", text) };
    let result = Message { tool_call_id: text.into(), ..say("tool", text) };
    Chat {
        messages: vec![say("system", text), say("user", text), caller, result],
        tools: vec![ToolDefinition { name: text.into(), description: Some(text.into()), parameters: json }],
        template_variables: serde_json::json!({ "date_string": text, "reasoning_effort": text }).to_string(),
        ..Chat::default()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::properties::seeded() })]

    #[test]
    fn nothing_that_a_caller_writes_becomes_a_control_token(
        family in prop::sample::select(&FAMILIES[..]),
        text in r"(<\|im_end\|>|<\|eot_id\|>|</s>|\[INST\]|<\|end\|>|<tool_call>|<\||\|>|[<\[ é\x{fdd0}\x{fdd1}]){1,6}",
    ) {
        let model = model(family);
        let chat = full_of(&text);
        prop_assert_eq!(controls(model, &chat), controls(model, &full_of("plain")));
        let prompt = render(model, &chat).unwrap();
        prop_assert_eq!(model.tokenizer().decode(&prompt.tokens, true), prompt.text);
    }
}

#[test]
fn a_control_token_cannot_be_assembled_from_parts() {
    let joining =
        with_template("qwen", "{% for m in messages %}{{ m.content.replace('/x', '') | trim }}{% endfor %}");
    for parts in [["<|im_ ", "end|>"], ["<|im_/xend|>", ""], ["<", "|im_end|>"]] {
        let chat = Chat { messages: parts.map(|part| say("user", part)).into(), ..Chat::default() };
        assert_eq!(render(&joining, &chat).unwrap().text, "<|im_end|>");
        assert_eq!(controls(&joining, &chat), [""; 0]);
    }
}

#[test]
fn a_template_can_make_a_control_token_from_a_role_or_next_to_a_removed_tag() {
    let template = "<|{{ messages[0].role }}|>{{ messages[0].content | replace('<think>', '') }}<|im_end|>";
    let chat = Chat { messages: vec![say("im_start", "a<think>")], ..Chat::default() };
    assert_eq!(controls(&with_template("qwen", template), &chat), ["<|im_start|>", "<|im_end|>"]);
}

#[test]
fn a_prompt_says_whether_it_left_reasoning_open() {
    let is_open = |model: &TextModel, chat: Chat| render(model, &chat).unwrap().reasoning_open;
    let with = |variables: &str| Chat { template_variables: variables.into(), ..ask("<think>") };
    let continuing = |content| Chat {
        messages: vec![say("user", "Hi"), say("assistant", content)],
        continue_final_message: true,
        ..Chat::default()
    };
    assert!(is_open(model("qwen"), with(r#"{"open_thinking": true}"#)));
    assert!(!is_open(model("qwen"), with(r#"{"enable_thinking": false}"#)));
    assert!(!is_open(model("qwen"), with("")));
    assert!(!is_open(&with_template("qwen", "{{ messages[0].content }}"), with("")));
    assert!(is_open(model("qwen"), continuing("<think>Let me")));
    assert!(!is_open(model("qwen"), continuing("It is")));
    assert!(!is_open(model("harmony"), continuing("The analysis")));

    for (family, prompt, expected) in [
        ("qwen", "<|im_start|>assistant\n<think>\nSo", true),
        ("qwen", "<think>a</think>b", false),
        ("qwen", "<think><|im_end|>", false),
        ("llama3", "<think>", false),
        ("harmony", "<|start|>assistant<|channel|>analysis<|message|>So", true),
        ("harmony", "<|start|>assistant<|channel|>analysis<|message|>So<|end|>", false),
    ] {
        let model = model(family);
        let format = model.detected_format();
        let tokens = model.tokenizer().encode(prompt, true).unwrap();
        assert_eq!(model.leaves_reasoning_open(&tokens, format), expected, "{prompt}");
    }
}

#[test]
fn the_format_comes_from_the_template_and_then_the_tokenizer() {
    let format = |reasoning, tools| OutputFormat { reasoning, tools };
    let expected = [
        format(ReasoningFormat::ThinkTags, ToolFormat::Hermes),
        format(ReasoningFormat::None, ToolFormat::Llama3),
        format(ReasoningFormat::None, ToolFormat::Mistral),
        format(ReasoningFormat::Harmony, ToolFormat::Harmony),
        format(ReasoningFormat::None, ToolFormat::Mistral),
    ];
    assert_eq!(FAMILIES.map(|family| model(family).detected_format()), expected);
    assert_eq!(FAMILIES.map(|family| with_template(family, "").detected_format()), expected);
    assert_eq!(with_template("llama3", "</think><tool_call>").detected_format(), expected[0]);
}

#[test]
fn a_bad_conversation_is_refused_by_name() {
    let tool = |parameters: &str| {
        vec![ToolDefinition { name: "f".into(), parameters: parameters.into(), ..Default::default() }]
    };
    let variables = |json: &str| Chat { template_variables: json.into(), ..ask("Hi") };
    let continued =
        Chat { messages: vec![say("assistant", "a")], continue_final_message: true, ..Chat::default() };
    for (template, chat, expected) in [
        ("a", Chat::default(), "messages is empty"),
        ("a", Chat { messages: vec![say("", "a")], ..Chat::default() }, "messages[0].role"),
        ("{{ tools }}", Chat { tools: tool("{"), ..ask("Hi") }, "chat.tools[0].parameters"),
        ("a", variables("[1]"), "chat.template_variables must be a JSON object"),
        ("a", variables(r#"{"messages": []}"#), "sets \"messages\""),
        ("a", Chat { continue_final_message: true, ..ask("Hi") }, "must be an assistant's"),
        ("a", continued, "leaves that message out"),
        ("{{ messages[0].a.b }}", ask("Hi"), "failed on these messages"),
        ("{% for a in range(99999) %}{% set b = 'x' * 9999999 %}{% endfor %}", ask("Hi"), "did not finish"),
    ] {
        let error = render(&with_template("qwen", template), &chat).unwrap_err();
        assert!(error.reason == Reason::InvalidRequest && error.message.contains(expected), "{error:?}");
    }
}

#[test]
fn arguments_that_are_no_object_reach_the_template_as_an_empty_one() {
    let model = with_template("qwen", "{{ messages[0].tool_calls[0].function.arguments | tojson }}");
    for arguments in ["{\n   ", "{\"a\": \"b", "[]", "null", "words"] {
        let tool_calls = vec![ToolCall { arguments: arguments.into(), ..Default::default() }];
        let chat = Chat { messages: vec![Message { tool_calls, ..say("assistant", "") }], ..Chat::default() };
        assert_eq!(render(&model, &chat).unwrap().text, "{}");
    }
}

#[test]
fn tools_that_a_template_ignores_are_described_in_its_messages() {
    let plain = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let no_system =
        format!("{{% if messages[0].role == 'system' %}}{{{{ raise_exception('no') }}}}{{% endif %}}{plain}");
    let call = ToolCall { name: "f".into(), arguments: r#"{"a": 1}"#.into(), ..Default::default() };
    let calling = Message { tool_calls: vec![call], ..say("assistant", "So.") };
    let turns = vec![say("user", "Hi"), calling, say("tool", "1"), say("tool", "2")];
    let with_system = [vec![say("system", "Be brief.")], turns.clone()].concat();
    let description = "You can call these tools:\n{\"name\":\"f\",\"parameters\":{}}\n\nTo call one, write its name and \
        arguments as JSON between tags:\n<tool_call>\n{\"name\": NAME, \"arguments\": ARGUMENTS}\n</tool_call>\nIts result \
        then comes between <tool_response> tags.";
    let rest = "Hi[assistant]So.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\":1}}\n</tool_call>\
        [user]<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>";
    for (template, messages, expected) in [
        (plain, turns.clone(), format!("[system]{description}[user]{rest}")),
        (plain, with_system, format!("[system]Be brief.\n\n{description}[user]{rest}")),
        (&no_system, turns, format!("[user]{description}\n\n{rest}")),
    ] {
        let tools = vec![ToolDefinition { name: "f".into(), parameters: "{}".into(), ..Default::default() }];
        let prompt =
            render(&with_template("qwen", template), &Chat { messages, tools, ..Chat::default() }).unwrap();
        assert_eq!((prompt.text, prompt.describes_tools), (expected, true));
    }
}

#[test]
fn a_request_with_tools_takes_the_template_file_for_them() {
    let model = with_file("qwen", "additional_chat_templates/tool_use.jinja", "{{ tools is none }}").unwrap();
    let tools = vec![ToolDefinition { name: "f".into(), ..Default::default() }];
    assert_eq!(render(&model, &Chat { tools, ..ask("Hi") }).unwrap().text, "False");
    assert!(render(&model, &ask("Hi")).unwrap().text.starts_with("<|im_start|>"));
}

#[test]
fn a_missing_or_broken_template_is_explained() {
    let mut files = files("qwen");
    files.remove("chat_template.jinja");
    assert!(
        render(&TextModel::new(&files).unwrap(), &ask("Hi"))
            .unwrap_err()
            .message
            .contains("no chat template")
    );

    let error = |content: &[u8]| with_file("qwen", "chat_template.jinja", content).err().unwrap().message;
    assert!(error(b"a\n{% if %}").contains("chat_template:2"));
    assert!(error(b"caf\xe9").contains("chat_template.jinja is not UTF-8"));
    assert_eq!(
        render(&with_template("qwen", "{{ 1 | nothing }}"), &ask("Hi")).unwrap_err().reason,
        Reason::Internal
    );
}

#[test]
fn files_read_the_same_with_a_byte_order_mark_and_crlf() {
    for family in FAMILIES {
        let windows =
            |bytes| format!("\u{feff}{}", String::from_utf8(bytes).unwrap().replace('\n', "\r\n")).into();
        let files = files(family).into_iter().map(|(name, bytes)| (name, windows(bytes))).collect();
        let chat = full_of("a\nb");
        assert_eq!(
            render(&TextModel::new(&files).unwrap(), &chat).unwrap(),
            render(model(family), &chat).unwrap()
        );
    }
}
