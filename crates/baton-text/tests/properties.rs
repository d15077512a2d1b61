use baton_core::{Ending, TokenId};
use baton_text::Delta;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::support::{EOS, FAMILIES, Request};

pub(crate) fn seeded() -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    ProptestConfig { cases: 400, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// Pieces of every format, so that a random output often gets well into a call.
fn pieces() -> impl Strategy<Value = Vec<&'static str>> {
    const PIECES: &str = r#"<think>~</think>~</th~<~<tool_call>~</tool_call>~<|python_tag|>~[TOOL_CALLS]~[ARGS]~[~]~{~}~"~\~,~ ~a~b~é~日本~add~{"name": "add"~{"name": "now"}~, "arguments": {~"a": 1}~<|channel|>analysis~<|channel|>final~ to=functions.add~<|message|>~<|end|>~<|start|>~<|call|>"#;
    prop::collection::vec(select(PIECES.split('~').collect::<Vec<_>>()), 0..24)
}

fn stops() -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec("[ab<é{ ]{1,3}", 0..3)
}

/// Adds a delta to those before it, as a caller would.
pub(crate) fn join(whole: &mut Delta, delta: Delta) {
    whole.text += &delta.text;
    whole.reasoning += &delta.reasoning;
    for piece in delta.tool_calls {
        match whole.tool_calls.get_mut(piece.index as usize) {
            Some(call) if piece.id.is_empty() && piece.name.is_empty() => call.arguments += &piece.arguments,
            None if !piece.id.is_empty() && !piece.name.is_empty() => whole.tool_calls.push(piece),
            _ => panic!("only a call's first piece has an id and a name: {piece:?}"),
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_tokens_give_the_same_output_however_they_are_cut_and_resumed(
        family in select(&FAMILIES[..]),
        pieces in pieces(),
        strays in prop::collection::vec((any::<Index>(), 0..520u32), 0..3),
        stops in stops(),
        cuts in prop::collection::vec(any::<Index>(), 0..5),
        keep_special_tokens: bool,
    ) {
        let mut request = Request::new(family).stopping_at(&stops);
        request.generation.keep_special_tokens = keep_special_tokens;
        let mut tokens = request.tokens(&pieces.concat());
        strays.iter().for_each(|(at, id)| tokens.insert(at.index(tokens.len() + 1), TokenId(*id)));
        let mut cuts: Vec<usize> = cuts.iter().map(|at| at.index(tokens.len() + 1)).chain([0]).collect();
        cuts.sort_unstable();

        let mut joined = Delta::default();
        for (at, &start) in cuts.iter().enumerate() {
            let mut output = request.output(0);
            let mut delta = Delta::default();
            tokens[..start].iter().for_each(|&token| output.push(token, &mut Delta::default()));
            let end = cuts.get(at + 1);
            tokens[start..*end.unwrap_or(&tokens.len())].iter().for_each(|&token| output.push(token, &mut delta));
            if end.is_none() {
                output.push_last(EOS, Ending::EndOfSequence, &mut delta);
            }
            join(&mut joined, delta);
        }
        prop_assert!(!stops.iter().any(|stop| joined.text.contains(stop)));
        prop_assert_eq!(joined, request.run(&tokens));
    }

    #[test]
    fn the_output_does_not_depend_on_how_its_text_was_tokenized(family in select(&FAMILIES[..]), pieces in pieces()) {
        let request = Request::new(family);
        let text = pieces.concat();
        prop_assert_eq!(request.run(&request.bytewise(&text)), request.run(&request.tokens(&text)));
    }

    #[test]
    fn stop_strings_cut_where_a_plain_search_does(text in "[ab<é{ ]{0,24}", stops in stops()) {
        let request = Request { format: Default::default(), ..Request::new("qwen") }.stopping_at(&stops);
        let first_match = |end| stops.iter().filter_map(|stop| text.get(..end)?.find(stop)).min();
        let cut = (0..=text.len()).find_map(first_match).unwrap_or(text.len());
        prop_assert_eq!(request.run(&request.bytewise(&text)).text, &text[..cut]);
    }
}
