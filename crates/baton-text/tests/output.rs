use baton_core::{Constraint, Ending, ReasoningFormat, ToolFormat};
use baton_text::Delta;

use crate::support::{EOS, Request};

/// Checks what a model's output is read as, both in its usual tokens and byte by byte.
#[track_caller]
fn check(request: &Request, output: &str, text: &str, reasoning: &str, calls: &[(&str, &str)]) {
    for tokens in [request.tokens(output), request.bytewise(output)] {
        let delta = request.run(&tokens);
        let made: Vec<_> =
            delta.tool_calls.iter().map(|call| (call.name.as_str(), call.arguments.as_str())).collect();
        assert_eq!(
            (delta.text.as_str(), delta.reasoning.as_str(), made.as_slice()),
            (text, reasoning, calls)
        );
    }
}

#[track_caller]
fn check_is_text(request: &Request, output: &str) {
    check(request, output, output, "", &[]);
}

/// What each byte's token releases.
fn stream(request: &Request, output: &str) -> Vec<Delta> {
    let mut machine = request.output(0);
    let push = |token| {
        let mut delta = Delta::default();
        machine.push(token, &mut delta);
        delta
    };
    request.bytewise(output).into_iter().map(push).collect()
}

const ADD: (&str, &str) = ("add", r#"{"a": [1, {"b": "}\"</tool_call>"}]}"#);
const NOW: (&str, &str) = ("now", "{}");

#[test]
fn think_tags_go_to_reasoning() {
    let mut request = Request::new("qwen");
    check(&request, "<think>\na < b\n</think>\n\nSo.", "\n\nSo.", "\na < b\n", &[]);
    check(&request, "<<think>never </closed</thi", "<", "never </closed</thi", &[]);
    check(&request, "<think>a</think>b<think>c</think>", "b<think>c</think>", "a", &[]);
    check(&request, r#"<think><tool_call>{"name": "now"}"#, "", r#"<tool_call>{"name": "now"}"#, &[]);
    check_is_text(&request, "</think> <thin");

    request.generation.reasoning_open = true;
    check(&request, "a</think>b", "b", "a", &[]);
    check_is_text(&Request::new("llama3"), "<think>a</think>");
}

#[test]
fn reasoning_does_not_open_after_the_prompt_closed_it() {
    let mut request = Request::new("qwen");
    request.prompt.extend(request.tokens("<think>\n\n</think>\n\n"));
    check_is_text(&request, "<think>a</think>");
}

#[test]
fn reasoning_tokens_are_those_between_the_tags() {
    let request = Request::new("qwen");
    let mut output = request.output(0);
    request
        .tokens("<think>7 8</think>9")
        .into_iter()
        .for_each(|token| output.push(token, &mut Delta::default()));
    assert_eq!(output.reasoning_tokens() as usize, request.tokens("7 8").len());
}

#[test]
fn a_tag_inside_a_json_answer_is_text() {
    let mut request = Request::new("qwen");
    request.generation.constraint = Some(Constraint::JsonSchema("{}".into()));
    let answer = r#"["<think>", "<tool_call>{\"name\""]"#;
    check(&request, &format!("<think>a</think>{answer}"), answer, "a", &[]);
    check_is_text(&request, answer);
}

#[test]
fn hermes_calls() {
    let mut request = Request::new("qwen");
    let call = |inside: &str| format!("<tool_call>\n{inside}\n</tool_call>");
    let add = call(&format!(r#"{{"name": "add", "arguments": {}}}"#, ADD.1));
    check(
        &request,
        &format!("<think>a</think>b\n{add}\n{}\n", call(r#"{"name":"now"}"#)),
        "b\n",
        "a",
        &[ADD, NOW],
    );
    check(&request, &format!("{add} Done."), "Done.", "", &[ADD]);
    check(
        &request,
        &call(&format!(r#"{{"n": 1, "arguments": {}, "name": "a\u0064d"}}"#, ADD.1)),
        "",
        "",
        &[ADD],
    );
    check(
        &request,
        &call(r#"{"name": "add", "arguments": "{\"a\": 1}"}"#),
        "",
        "",
        &[("add", r#"{"a": 1}"#)],
    );
    check(&request, &call(r#"{"name": "now", "arguments": null}"#), "", "", &[NOW]);
    check(&request, &call(r#"{"name": "other", "arguments": {"a": 1"#), "", "", &[("other", "{\"a\": 1\n")]);
    check(&request, r#"<tool_call>{"name": "add", "arguments": {"a"#, "", "", &[("add", r#"{"a"#)]);
    for no_call in [&call("oops"), &call("{}"), &call(r#"{"name": 1}"#), r#"<tool_call>{"name": "ad"#] {
        check_is_text(&request, no_call);
    }
    request.generation.tools = None;
    check_is_text(&request, &add);
}

#[test]
fn llama3_calls() {
    let request = Request::new("llama3");
    let add = format!(r#"{{"name": "add", "parameters": {}}}"#, ADD.1);
    check(&request, &add, "", "", &[ADD]);
    check(
        &request,
        &format!(r#"<|python_tag|>{add}; {{"type": "function", "name": "now"}}"#),
        "",
        "",
        &[ADD, NOW],
    );
    check(&request, &format!("Sure.<|python_tag|>{add}"), "Sure.", "", &[ADD]);
    check(&request, "<|python_tag|>print(1)", "print(1)", "", &[]);
    for no_call in
        [r#"{"name": "Ada", "age": 3}"#, r#"{"a": {"name": "add"}}"#, "{{", &format!("Write {add}")]
    {
        check_is_text(&request, no_call);
    }
}

#[test]
fn mistral_calls() {
    for request in ["mistral", "sentencepiece"].map(Request::new) {
        let list = format!(r#"[{{"name": "add", "arguments": {}, "id": "x"}}, {{"name": "now"}}]"#, ADD.1);
        check(&request, &format!("Sure.[TOOL_CALLS] {list}"), "Sure.", "", &[ADD, NOW]);
        let named =
            format!("[TOOL_CALLS]add[ARGS]{}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{{}}[TOOL_CALLS]now{{}}", ADD.1);
        check(&request, &named, "", "", &[ADD, NOW, NOW]);
        check(&request, "[TOOL_CALLS][1] or [TOOL_CALLS]no call", "[1] or no call", "", &[]);
        check_is_text(&request, &list);
    }
}

#[test]
fn harmony_channels() {
    let mut request = Request::new("harmony");
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    check(&request, &format!("{thought}<|channel|>final<|message|>So."), "So.", "Hm.", &[]);
    let add = format!("<|channel|>commentary to=functions.add <|constrain|>json<|message|>{}<|call|>", ADD.1);
    let preamble = "<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant";
    check(&request, &format!("{thought}{preamble}{add}"), "Adding.", "Hm.", &[ADD]);
    check(&request, " to=functions.now<|channel|>commentary json<|message|>", "", "", &[NOW]);
    check(&request, "<|channel|>analysis<|message|>cut", "", "cut", &[]);
    check(&request, "<|channel|>fin", "", "", &[]);
    check_is_text(&request, "today it skips the header");

    request.generation.tools = None;
    check(&request, &add, ADD.1, "", &[]);
    request.prompt.extend(request.tokens("<|channel|>analysis"));
    check(&request, "<|message|>Hm.", "", "Hm.", &[]);
}

#[test]
fn a_format_works_with_a_tokenizer_that_lacks_its_tokens() {
    let mut request = Request::new("llama3");
    (request.format.reasoning, request.format.tools) = (ReasoningFormat::ThinkTags, ToolFormat::Mistral);
    check(&request, "<think>a</think>[TOOL_CALLS]now[ARGS]{}", "", "a", &[NOW]);
    request.format.reasoning = ReasoningFormat::Harmony;
    check(&request, "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|message|>b", "b", "a", &[]);
}

#[test]
fn a_special_tag_that_is_only_spelled_is_text() {
    let request = Request::new("mistral");
    let tokens = [request.tokens("[TOOL_"), request.tokens("CALLS]now{}")].concat();
    assert_eq!(request.run(&tokens).text, "[TOOL_CALLS]now{}");
}

#[test]
fn a_call_streams_its_name_once_and_then_its_arguments() {
    let deltas = stream(&Request::new("qwen"), r#"<tool_call>{"name": "add", "arguments": {"a":1}}"#);
    let pieces: Vec<_> = deltas.iter().flat_map(|delta| &delta.tool_calls).collect();
    assert_eq!((pieces[0].name.as_str(), pieces[0].id.len()), ("add", 9));
    assert!(pieces[1..].iter().all(|piece| piece.name.is_empty() && piece.id.is_empty() && piece.index == 0));
    let arguments: Vec<_> = pieces[1..].iter().map(|piece| piece.arguments.as_str()).collect();
    assert_eq!(arguments, ["{", "\"", "a", "\"", ":", "1", "}"]);
}

#[test]
fn a_json_answer_streams_once_it_cannot_be_a_llama3_call() {
    let deltas = stream(&Request::new("llama3"), r#"{"a":1"#);
    assert_eq!(deltas.iter().map(|delta| &delta.text).collect::<Vec<_>>(), ["", "", "", r#"{"a""#, ":", "1"]);
}

#[test]
fn call_ids_follow_from_the_request() {
    let ids = |seed, choice, more_prompt| {
        let mut request = Request::new("llama3");
        request.generation.sampling.seed = seed;
        request.prompt.extend(request.tokens(more_prompt));
        let mut output = request.output(choice);
        let mut delta = Delta::default();
        request
            .tokens(r#"{"name": "now"}{"name": "now"}"#)
            .into_iter()
            .for_each(|id| output.push(id, &mut delta));
        delta.tool_calls.into_iter().map(|call| call.id).collect::<Vec<_>>()
    };
    assert_eq!(ids(1, 0, ""), ids(1, 0, ""));
    let all = [ids(1, 0, ""), ids(2, 0, ""), ids(1, 1, ""), ids(1, 0, "a")].concat();
    assert!(all.iter().all(|id| id.len() == 9 && id.chars().all(|c| c.is_ascii_alphanumeric())));
    assert_eq!(all.iter().collect::<std::collections::HashSet<_>>().len(), 8);
}

#[test]
fn text_is_cut_at_the_earliest_stop_string() {
    let stopping = |strings: &[&str]| Request::new("qwen").stopping_at(strings);
    check(&stopping(&["ck br"]), "The quick brown", "The qui", "", &[]);
    check(&stopping(&["aab"]), "aaaab!", "aa", "", &[]);
    check(&stopping(&["日本"]), "日曜 日本語", "日曜 ", "", &[]);
    check(&stopping(&["b"]), "<think>b</think>ab", "a", "b", &[]);
    check(&stopping(&["<th"]), "a<thi", "a", "", &[]);
    check(&stopping(&["quickly"]), "The quick", "The quick", "", &[]);

    let request = stopping(&["ui", "quick", "k"]);
    let mut output = request.output(0);
    let mut delta = Delta::default();
    let [token] = request.tokens(" quick")[..] else { panic!("the word is not one token") };
    output.push(token, &mut delta);
    assert_eq!((delta.text.as_str(), output.stop_string()), (" ", Some(1)));
}

#[test]
fn held_text_is_released_as_soon_as_it_cannot_be_a_stop() {
    let deltas = stream(&Request::new("qwen").stopping_at(&["abc"]), "xabab!");
    assert_eq!(deltas.iter().map(|delta| &delta.text).collect::<Vec<_>>(), ["x", "", "", "ab", "", "ab!"]);
}

#[test]
fn a_stop_string_counts_only_if_it_ends_after_min_tokens() {
    for (min_tokens, expected) in [(1, ""), (2, "ab "), (4, "ab "), (5, "ab ab ")] {
        let mut request = Request::new("qwen").stopping_at(&["ab"]);
        request.generation.stopping.min_tokens = min_tokens;
        assert_eq!(request.run(&request.bytewise("ab ab ab")).text, expected);
    }
}

#[test]
fn the_last_token_has_text_unless_it_is_what_ended_the_choice() {
    let mut request = Request::new("qwen").stopping_at(&["ax"]);
    request.generation.keep_special_tokens = true;
    let [a, b] = request.bytewise("ab")[..] else { panic!("two bytes are two tokens") };
    for (token, ending, expected) in [
        (b, Ending::MaxTokens, "ab"),
        (b, Ending::StopToken(b), "a"),
        (b, Ending::EndOfSequence, "ab"),
        (EOS, Ending::EndOfSequence, "a"),
        (EOS, Ending::MaxTokens, "a<|im_end|>"),
    ] {
        let mut output = request.output(0);
        let mut delta = Delta::default();
        output.push(a, &mut delta);
        output.push_last(token, ending, &mut delta);
        assert_eq!(delta.text, expected);
    }
}
