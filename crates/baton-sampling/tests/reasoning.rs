use baton_core::{Constraint, Ending, ReasoningFormat, ToolChoice};

use crate::support::{Request, allowed, running};

fn constrained(family: &str, regex: &str) -> Request {
    Request::new(family).with(|generation| generation.constraint = Some(Constraint::Regex(regex.into())))
}

/// A model that has think tags, but no tokens for them.
fn spelling_its_tags() -> Request {
    let mut request = Request::new("llama3").with(|generation| generation.reasoning_open = true);
    request.card.format.reasoning = ReasoningFormat::ThinkTags;
    request
}

#[test]
fn no_call_opens_inside_reasoning_and_no_think_tag_follows_it() {
    let mut request = Request::new("qwen").with_tools(ToolChoice::Auto, &[("f", "")]);
    let allowed = |request: &Request, output| {
        ["<think>", "</think>", "<tool_call>"].map(|tag| request.allows(output, tag))
    };
    assert_eq!(allowed(&request, ""), [true, true, true]);
    assert_eq!(allowed(&request, "<think>a"), [true, true, false]);
    assert_eq!(allowed(&request, "<think>a</think>"), [false, false, true]);
    request.prompt.extend(request.tokens("<think>\n\n</think>\n\n"));
    assert_eq!(allowed(&request, ""), [false, false, true]);
    assert!(!Request::new("harmony").allows("<|channel|>analysis<|message|>", "<|call|>"));
}

#[test]
fn a_grammar_waits_for_reasoning() {
    let request = constrained("qwen", "77");
    assert_eq!(request.next(""), ["7", "<think>"]);
    assert!(request.allows("<think>", "x") && !request.allows("<think>", "<|im_end|>"));
    assert_eq!(request.next("<think>x</think>"), ["7"]);
    assert_eq!(request.next("7"), ["7"]);

    let request = constrained("harmony", "77");
    let thought = "<|channel|>analysis<|message|>x";
    assert!(request.allows(thought, "y") && !request.allows(thought, "<|return|>"));
    assert_eq!(
        request.next(&format!("{thought}<|end|><|start|>assistant<|channel|>final<|message|>")),
        ["7"]
    );
}

#[test]
fn no_token_runs_past_a_spelled_tag_into_text_that_a_grammar_should_see() {
    let free = spelling_its_tags();
    let request = free.clone().with(|generation| generation.constraint = Some(Constraint::Regex("7".into())));
    assert!(free.allows("a</think", ">{\"") && request.allows("a", ">{\""));
    assert!(request.allows("a</think", ">") && !request.allows("a</think", ">{\""));
    assert_eq!(request.next("a</think>"), ["7"]);
}

#[test]
fn a_grammar_that_writes_the_tags_itself_applies_throughout() {
    let channels = r#"start: <|channel|> "analysis" <|message|> "plan" <|end|> <|start|> "assistant" <|channel|> "final" <|message|> "done""#;
    let lark = |family, lark: &str| {
        Request::new(family).with(|job| job.constraint = Some(Constraint::Lark(lark.into())))
    };
    for request in [
        constrained("qwen", "<think>plan</think>done"),
        lark("qwen", r#"start: <think> "plan" </think> "done""#),
        lark("harmony", channels),
    ] {
        for walk in request.walks(4) {
            assert_eq!((walk.output.reasoning.as_str(), walk.output.text.as_str()), ("plan", "done"));
            assert_eq!(walk.ending, Ending::EndOfSequence);
        }
    }
}

#[test]
fn a_spent_budget_closes_reasoning_at_the_next_sentence_end_outside_a_fence() {
    let request = Request::new("qwen").with(|generation| generation.thinking_budget = Some(3));
    let is_forced = |reasoning: &str| request.next(&format!("<think>{reasoning}")) == ["</think>"];
    for reasoning in ["7.", "7 8 or", "x y 3.", "x y ```\na.\n"] {
        assert!(!is_forced(reasoning), "{reasoning}");
    }
    for reasoning in ["x y z.", "x y z\n", "x y ```\na.\n```\n", "日本語。"] {
        assert!(is_forced(reasoning), "{reasoning}");
    }
    assert!(request.next("<think>x y z.</think>Yes.").len() > 400);
    assert_eq!(request.with(|generation| generation.thinking_budget = Some(0)).next("<think>"), ["</think>"]);
}

#[test]
fn reasoning_overruns_its_budget_by_at_most_64_tokens() {
    let open = |request: Request| request.with(|generation| generation.reasoning_open = true);
    for (request, closing) in [
        (open(Request::new("qwen")), "</think>"),
        (spelling_its_tags(), "</think>"),
        (open(Request::new("harmony")), "<|end|><|start|>assistant<|channel|>final<|message|>"),
        (open(Request::new("harmony").with_tools(ToolChoice::Auto, &[("f", "")])), "<|end|>"),
        (open(constrained("harmony", "7")), "<|end|>"),
    ] {
        // A model that would write one character of four tokens for ever.
        let request = request.with(|generation| generation.thinking_budget = Some(10));
        let mut rules = running(request.start(&[]));
        let mut tokens = Vec::new();
        let text = |tokens: &[_]| request.text.tokenizer().decode(tokens, true);
        for wish in request.tokens("𐍈").into_iter().cycle().take(10 + 64) {
            let allowed = allowed(&crate::support::prepare(rules.as_mut()));
            tokens.push(if allowed.contains(&wish) { wish } else { allowed[0] });
            rules.accept(tokens[tokens.len() - 1]).unwrap();
            if text(&tokens).ends_with(closing) {
                break;
            }
        }
        assert!(tokens.len() > 64);
        assert_eq!(text(&tokens).trim_start_matches('𐍈'), closing);
    }
}
