//! Whether a choice meets a limit follows from its request and its tokens, and choices share what they can.

use baton_core::{Constraint, Draw, Error, Reason, Rules, TokenId, ToolChoice};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Map, json};

use crate::support::{Request, allowed, prepare, run_mask_task, running};

fn with_choices(request: Request, choices: usize) -> Request {
    request.with(|job| job.choices = vec![Some(Vec::new()); choices])
}

fn constrained(constraint: Constraint, choices: usize) -> Request {
    let request = Request::new("llama3").with(|job| job.constraint = Some(constraint));
    with_choices(request, choices).with(|job| job.stopping.ignore_eos = true)
}

/// The tokens of a walk that only a limit ends, and its error. `disturb` comes before each draw.
fn walk_to_limit(
    rules: &mut dyn Rules,
    given: &[TokenId],
    mut disturb: impl FnMut(&mut dyn Rules),
) -> (Vec<TokenId>, Error) {
    let mut tokens = given.to_vec();
    loop {
        disturb(rules);
        let mut draw = Draw::default();
        if let Err(error) = rules.prepare(&mut draw, None) {
            return (tokens, error);
        }
        let token = *allowed(&draw).choose(&mut StdRng::seed_from_u64(tokens.len() as u64)).unwrap();
        assert_eq!(rules.accept(token), Ok(None));
        tokens.push(token);
    }
}

#[test]
fn a_costly_grammar_fails_at_one_token_whatever_else_has_happened() {
    let growing = "[a-z ]*[a-m][a-z ]{24}";
    for (constraint, cost) in [
        (Constraint::Regex(growing.into()), "memory"),
        (Constraint::Regex(format!("The quick brown fox {growing}")), "memory"),
        (Constraint::Lark("start: s\ns: s s | s s s | s s s s | /./".into()), "work"),
    ] {
        let request = constrained(constraint, 128);
        let model_rules = request.model_rules();
        let job = request.job();
        let plan = model_rules.plan(&job).unwrap();
        let quiet = walk_to_limit(running(plan.start(0, &[])).as_mut(), &[], |_| ());
        let (tokens, error) = &quiet;
        assert!(error.reason == Reason::InvalidRequest && tokens.len() > 2, "{error}");
        assert!(error.message.contains(cost) && error.message.contains("lower n"), "{error}");

        // On the same worker, after a sibling, with drafts and preemptions.
        let mut rng = StdRng::seed_from_u64(0);
        let disturb = |rules: &mut dyn Rules| {
            rules.forced(&mut Vec::new());
            if rng.random_bool(0.1) {
                drop(rules.mask_task());
                rules.suspend();
            }
            rules.mask_task().into_iter().for_each(|task| (task.run)());
        };
        assert_eq!(walk_to_limit(running(plan.start(1, &[])).as_mut(), &[], disturb), quiet);

        // On another worker, after the other choices have ended.
        let moved = request.clone().with(|job| job.choices[1..].fill(None));
        for given in [&tokens[..tokens.len() / 2], tokens] {
            assert_eq!(walk_to_limit(running(moved.start(given)).as_mut(), given, |_| ()), quiet);
        }
        assert_eq!(moved.start(&[tokens, &tokens[..1]].concat()).err().as_ref(), Some(error));

        // One choice has the whole budget.
        prepare(running(with_choices(request, 1).start(tokens)).as_mut());
    }
}

#[test]
fn large_ordinary_grammars_fit_the_share_of_128_choices() {
    let property = |index: usize| {
        let kinds = [
            json!({"type": "string", "maxLength": 2000}),
            json!({"type": "integer", "minimum": index, "maximum": 977 * index}),
            json!({"type": "string", "format": "date-time"}),
        ];
        (format!("field_{index}"), kinds[index % 3].clone())
    };
    let properties: Map<_, _> = (0..300).map(property).collect();
    let schema = json!({"type": "object", "properties": properties, "required": ["field_150"]}).to_string();
    let names: Vec<String> = (0..512).map(|index| format!("tool_{index}")).collect();
    let tools: Vec<_> = names.iter().map(|name| (name.as_str(), "")).collect();
    for request in [
        constrained(Constraint::JsonSchema(schema), 128),
        with_choices(Request::new("qwen").with_tools(ToolChoice::Required, &tools), 128),
    ] {
        let walks = request.with(|job| job.stopping.max_tokens = Some(200)).walks(3);
        assert!(walks.iter().any(|walk| walk.tokens.len() > 30));
    }
}

#[test]
fn a_grammar_is_compiled_and_counted_once_for_all_that_use_it() {
    let request = constrained(Constraint::JsonSchema("{}".into()), 2);
    let model_rules = request.model_rules();
    let job = request.job();
    assert!(model_rules.must_compile(&request.generation));
    let first = running(model_rules.plan(&job).unwrap().start(0, &[]));
    let once = model_rules.grammar_bytes();
    let second = running(model_rules.plan(&job).unwrap().start(1, &[]));
    assert!(once > 0 && model_rules.grammar_bytes() == once);
    drop((first, second));
    assert!(model_rules.grammar_bytes() == 0 && !model_rules.must_compile(&request.generation));
}

#[test]
fn a_task_whose_choice_is_suspended_does_nothing() {
    let request = constrained(Constraint::JsonSchema("{}".into()), 1);
    let mut rules = running(request.start(&request.tokens("[1")));
    let stale = rules.mask_task().unwrap();
    let bytes = rules.running_bytes();
    rules.suspend();
    (stale.run)();
    assert!(!rules.is_ready() && rules.running_bytes() == bytes);
    run_mask_task(rules.as_mut());
    assert_eq!(prepare(rules.as_mut()), request.draw(&request.tokens("[1")));
}
