//! Banned runs of tokens, and lists of allowed ones.

use baton_core::{Constraint, Reason, TokenId};

use crate::support::{EOS, Request, allowed};

#[test]
fn only_the_token_that_would_complete_a_banned_run_is_masked() {
    let plain = Request::new("qwen");
    let request = plain
        .clone()
        .with(|generation| generation.sampling.banned_runs = vec![plain.tokens("7"), plain.tokens("89")]);
    let masked = |output| {
        Vec::from_iter(plain.next(output).into_iter().filter(|token| !request.allows(output, token)))
    };
    assert_eq!(masked("1"), ["7"]);
    assert_eq!(masked("18"), ["7", "9"]);
    assert_eq!(request.start(&request.tokens("189")).err().unwrap().reason, Reason::ResumeMismatch);

    let guided = request.with(|generation| generation.constraint = Some(Constraint::Regex("8[89]9".into())));
    assert_eq!(guided.next("8"), ["8"]);
    // The grammar leaves nothing else.
    assert_eq!(guided.next("88"), ["9"]);
}

#[test]
fn a_list_allows_only_its_tokens_and_never_none() {
    let seven = Request::new("qwen").tokens("7")[0];
    let allowing = |tokens: &[TokenId]| {
        Request::new("qwen").with(|generation| {
            (generation.sampling.allowed_tokens, generation.stopping.min_tokens) = (tokens.into(), 1);
        })
    };
    let request = allowing(&[EOS, seven]);
    assert_eq!(
        [allowed(&request.draw(&[])), allowed(&request.draw(&[seven]))],
        [vec![seven], vec![EOS, seven]]
    );
    assert!(request.start(&request.tokens("8")).is_err());
    assert_eq!(allowed(&allowing(&[EOS]).draw(&[])), [EOS]);
    let error = allowing(&[TokenId(511)]).start(&[]).err().unwrap();
    assert!(error.message.starts_with("allowed_token_ids holds the token id 511"), "{error}");
}
