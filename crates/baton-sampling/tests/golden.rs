//! The tokens that `tests/fixtures/golden/decoding.txt` records for each rule of decoding.
//!
//! The logits are seeded numbers rather than a model's, so a change to the kernels does not show here.

use baton_check::{GoldenCases, GoldenFile, SeededRng, digest_bits, plain_draw};
use baton_core::{Constraint, Dry, Generation, TokenId, ToolChoice};
use baton_sampling::DECODING_VERSION;

use crate::support::{EOS, FAMILIES, Request, VOCAB_SIZE, edited, prepare, running};

const SCHEMA: &str = r#"{"type": "object", "required": ["n", "tags"], "additionalProperties": false,
    "properties": {"n": {"type": "integer"}, "tags": {"type": "array", "items": {"enum": ["a", "bc"]}}}}"#;

/// Generates a choice, and gives its tokens and a digest of the edited logits that they were drawn from.
fn generate(request: Request) -> String {
    let request = request.with(|job| (job.sampling.seed, job.stopping.max_tokens) = (14, Some(32)));
    let mut rules = running(request.start(&[]));
    let mut rng = SeededRng::new(1);
    let mut tokens = Vec::new();
    let mut all_edited = Vec::new();
    loop {
        let mut logits = rng.floats(VOCAB_SIZE as usize, 3.0);
        // A few likely tokens make the text repeat itself, which the penalties need.
        logits[70..73].iter_mut().for_each(|logit| *logit += 8.0);
        let draw = prepare(rules.as_mut());
        all_edited.extend(edited(&draw, &logits));
        all_edited.push(draw.temperature);
        let token = plain_draw(&logits, &draw).unwrap().token;
        tokens.push(token.to_string());
        if rules.accept(token).unwrap().is_some() {
            return format!("edits {}, tokens {}", digest_bits(&all_edited), tokens.join(" "));
        }
    }
}

#[test]
fn sampled_and_constrained_tokens_are_the_golden_ones() {
    type Setting = fn(&mut Generation);
    let settings: [(&str, Setting); _] = [
        ("plain", |_| ()),
        ("greedy", |job| job.sampling.temperature = 0.0),
        ("temperature", |job| job.sampling.temperature = 2.5),
        ("top-k", |job| (job.sampling.temperature, job.sampling.top_k) = (2.5, 20)),
        ("top-p", |job| job.sampling.top_p = 0.8),
        ("min-p", |job| job.sampling.min_p = 0.2),
        ("repetition penalty", |job| job.sampling.repetition_penalty = 1.3),
        ("frequency penalty", |job| job.sampling.frequency_penalty = 0.4),
        ("presence penalty", |job| job.sampling.presence_penalty = 1.5),
        ("lz penalty", |job| job.sampling.lz_penalty = 1.5),
        ("dry", |job| job.sampling.dry = Some(Dry { multiplier: 0.8, ..Dry::default() })),
        ("adaptive", |job| {
            (job.sampling.adaptive, job.sampling.logit_bias) = (true, vec![(TokenId(70), 9.0)])
        }),
        ("min tokens", |job| (job.stopping.min_tokens, job.sampling.logit_bias) = (9, vec![(EOS, 12.0)])),
        ("thinking budget", |job| (job.reasoning_open, job.thinking_budget) = (true, Some(5))),
        ("json schema", |job| job.constraint = Some(Constraint::JsonSchema(SCHEMA.into()))),
        ("regex", |job| job.constraint = Some(Constraint::Regex("[a-z]{3,9} is [0-9]{2}é+".into()))),
        ("lark", |job| {
            job.constraint = Some(Constraint::Lark("start: \"(\" start start \")\" | /[a-z]/ \"!\"".into()))
        }),
    ];
    let mut found = GoldenCases::new();
    for (name, setting) in settings {
        found.insert(name.into(), generate(Request::new("qwen").with(setting)));
    }
    for family in FAMILIES {
        let request = Request::new(family).with_tools(ToolChoice::Required, &[("f", SCHEMA), ("g", "")]);
        found.insert(format!("required call, {family}"), generate(request));
    }
    let idle = found.iter().find(|(name, result)| *name != "plain" && **result == found["plain"]);
    assert_eq!(idle, None, "this case does not exercise its setting");
    if let Err(error) = GoldenFile::new("decoding", DECODING_VERSION).check(&found) {
        panic!("{error}");
    }
}
