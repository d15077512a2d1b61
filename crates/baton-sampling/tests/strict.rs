//! Calls that the model chooses to make, under a grammar.

use baton_core::{Constraint, Ending, ToolChoice, ToolFormat};
use serde_json::Value;

use crate::calls::{FIXTURE, forms};
use crate::grammars::{PERSON, is_valid};
use crate::support::{EOS, Request, prepare, running};

/// Every form with strict tools, a reply that calls them, and what comes before an answer.
fn cases() -> Vec<(Request, String, &'static str)> {
    let arguments = r#"{"days": 2, "port": "a"}"#;
    let object = |key: &str| format!(r#"{{"name": "tide", "{key}": {arguments}}}"#);
    let hermes = format!("<tool_call>\n{}\n</tool_call>", object("arguments"));
    let harmony = format!("<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{arguments}");
    let mut newer_mistral = Request::with_special_tokens(["[TOOL_CALLS]", "[ARGS]"]);
    newer_mistral.card.format.tools = ToolFormat::Mistral;
    let mut cases = vec![
        (Request::new("qwen"), hermes.clone(), ""),
        (Request::new("llama3"), object("parameters"), ""),
        (Request::new("mistral"), format!("[TOOL_CALLS][{}]", object("arguments")), ""),
        (Request::new("harmony"), harmony, "<|channel|>final<|message|>"),
        (Request::new("sentencepiece"), hermes, ""),
        (newer_mistral, format!("[TOOL_CALLS]tide[ARGS]{arguments}"), ""),
    ];
    cases.extend(forms().into_iter().map(|(request, reply)| (request, reply.to_owned(), "")));
    let schema = FIXTURE["schema"].to_string();
    for (index, (request, _, _)) in cases.iter_mut().enumerate() {
        *request = request.clone().with_tools(ToolChoice::Auto, &[("tide", &schema), ("now", "")]);
        let tools = request.generation.tools.as_mut().unwrap();
        (tools.strict, tools.described) = (true, index == 4);
    }
    cases
}

/// How the turn ends, or `None` if the rules do not allow it.
fn ending(request: &Request, reply: &str) -> Option<Ending> {
    let tokens = [request.tokens(reply), vec![EOS]].concat();
    request.start(&tokens).ok().and_then(|_| request.ending(&tokens))
}

#[test]
fn text_is_free_and_a_call_is_held_to_its_schema_from_where_it_begins() {
    for (request, reply, opening) in cases() {
        let format = request.card.format.tools;
        let free = format!("{opening}1 < 2 <tool [3] {{\"a\": \"é日\"}}");
        assert_eq!(ending(&request, &free), Some(Ending::EndOfSequence), "{format:?}");
        let is_bare = reply.starts_with(['{', '[']) && format != ToolFormat::Mistral;
        let lead = if format == ToolFormat::Harmony {
            ""
        } else if is_bare {
            " "
        } else {
            "I will <look>. "
        };
        for reply in [reply.clone(), format!("{lead}{reply}")] {
            assert_eq!(ending(&request, &reply), Some(Ending::ToolCalls), "{reply}");
            assert_eq!(ending(&request, &reply.replace('2', "two")), None, "{reply}");
        }
    }
}

#[test]
fn an_answer_that_only_starts_like_a_bare_call_is_text() {
    for (request, _, _) in cases().into_iter().filter(|(_, _, opening)| opening.is_empty()) {
        for text in [
            r#"{"name": "Ann"}"#,
            r#"[{"name": "Ann"}]"#,
            "[tidy(1)]",
            r#"Say {"name": "tide"} or [tide(x)]"#,
        ] {
            assert_eq!(
                ending(&request, text),
                Some(Ending::EndOfSequence),
                "{:?} {text}",
                request.card.format
            );
        }
    }
}

#[test]
fn beside_a_constraint_the_turn_is_a_call_or_an_answer_that_follows_it() {
    for (mut request, reply, opening) in cases() {
        request.generation.constraint = Some(Constraint::JsonSchema(PERSON.0.into()));
        let answer = |json: &str| ending(&request, &format!("{opening}{json}"));
        assert_eq!(ending(&request, &reply), Some(Ending::ToolCalls), "{reply}");
        assert_eq!(answer(r#"{"name": "Ann", "age": 20}"#), Some(Ending::EndOfSequence), "{reply}");
        assert_eq!([answer(r#"{"name": "Ann"}"#), answer("Hello")], [None; 2], "{reply}");
    }
}

#[test]
fn a_random_model_that_has_begun_a_call_ends_it_validly() {
    for (mut request, reply, _) in cases() {
        request.generation.tools.as_mut().unwrap().tools[0].parameters = PERSON.0.into();
        request.generation.stopping.max_tokens = Some(600);
        // As far as the reader needs to know that a call has begun.
        let tokens = request.tokens(&reply);
        let has_call =
            |end: &usize| !request.render(&tokens[..*end], Ending::MaxTokens).tool_calls.is_empty();
        let begun = &tokens[..(1..tokens.len()).find(has_call).unwrap() - 1];
        let walk = request.walk(running(request.start(begun)).as_mut(), 0);
        let all = [begun, &walk.tokens].concat();
        let output = request.render(&all, walk.ending);
        let whole = output.tool_calls.len()
            - usize::from(walk.ending == Ending::MaxTokens && !output.tool_calls.is_empty());
        for call in &output.tool_calls[..whole] {
            let is_any_object = call.name == "now" && serde_json::from_str::<Value>(&call.arguments).is_ok();
            assert!(
                is_any_object || call.name == "tide" && is_valid(&call.arguments, PERSON),
                "{reply}\n{output:?}"
            );
        }
        assert_eq!(request.ending(&all), Some(walk.ending));
    }
}

#[test]
fn free_text_and_reasoning_cost_the_parser_nothing() {
    let (request, reply, _) = cases().swap_remove(0);
    let mut rules = running(request.start(&[]));
    for token in request.tokens("\n<think>Hm.</think>\n\nPlain words, at length.") {
        prepare(rules.as_mut());
        assert_eq!(rules.accept(token), Ok(None));
        assert!(rules.is_ready() && rules.mask_task().is_none());
    }
    assert_eq!(ending(&request, &format!("<think>Hm.</think>\n\n{reply}")), Some(Ending::ToolCalls));
}
