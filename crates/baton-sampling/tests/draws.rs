use std::collections::HashSet;
use std::sync::Arc;

use baton_core::{Constraint, Draw, NoiseKey, TokenId, ToolChoice};
use baton_sampling::{LogitProcessor, Logits, ProcessorFactory};

use crate::support::{Request, allowed, edited, ids, prepare, running};

#[test]
fn a_plain_request_has_no_edits_and_passes_each_filter_on_alone() {
    let mut request = Request::new("llama3").with(|generation| {
        (generation.sampling.min_p, generation.sampling.seed, generation.logprobs) = (0.1, 9, Some(3));
    });
    request.card.vocab_size = request.text.tokenizer().vocab_size() as u32;
    let noise = NoiseKey::new(9, 0, request.prompt.len() as u32 + 2);
    let expected = Draw { temperature: 1.0, min_p: 0.1, noise, logprobs: Some(3), ..Draw::default() };
    assert_eq!(request.draw(&ids([20, 21])), expected);
}

#[test]
fn ids_beyond_the_tokenizer_are_masked() {
    let request = Request::new("qwen");
    assert_eq!(allowed(&request.draw(&[])), ids(0..request.text.tokenizer().vocab_size() as u32));
}

#[test]
fn every_choice_and_position_has_its_own_noise() {
    let request = Request::new("llama3");
    let model_rules = request.model_rules();
    let job = request.job();
    let plan = model_rules.plan(&job).unwrap();
    let noise =
        |index: u32| prepare(running(plan.start(index % 4, &ids(20..20 + index / 4))).as_mut()).noise.0;
    assert_eq!((0..16).map(noise).collect::<HashSet<_>>().len(), 16);
}

#[test]
fn only_a_temperature_under_the_threshold_is_greedy() {
    for (temperature, expected) in [(0.0, 0.0), (9e-6, 0.0), (1e-5, 1e-5), (1e-4, 1e-4)] {
        let request = Request::new("llama3").with(|generation| generation.sampling.temperature = temperature);
        assert_eq!(request.draw(&[]).temperature, expected);
    }
}

#[test]
fn adaptive_sampling_cools_calls_and_grammars_and_warms_loops() {
    let adaptive = Request::new("qwen").with(|generation| generation.sampling.adaptive = true);
    let temperature = |request: &Request, output: &str| request.draw(&request.tokens(output)).temperature;
    assert_eq!(adaptive.draw(&[]).greedy_above, Some(0.9));
    assert_eq!(temperature(&adaptive.clone().with_tools(ToolChoice::Auto, &[("f", "")]), "<tool_call>"), 0.3);
    let constrained =
        adaptive.clone().with(|generation| generation.constraint = Some(Constraint::Regex("a+".into())));
    assert_eq!(["", "<think>"].map(|output| temperature(&constrained, output)), [0.6, 1.0]);

    // The last 128 tokens have 126 3-grams, of which a loop has as many distinct ones as its period.
    for (period, expected) in [(45, 1.0), (44, 1.2), (32, 1.2), (31, 1.4), (19, 1.4), (18, 1.8)] {
        let output = ids((100..200).chain((0..128).map(|at| 20 + at % period)));
        assert_eq!(adaptive.draw(&output).temperature, expected, "period {period}");
    }
}

/// Forbids the likeliest token, and favours the one after the newest.
struct Contrary(Option<TokenId>);

impl ProcessorFactory for Contrary {
    fn start(&self, _: &[TokenId], choice: u32) -> Option<Box<dyn LogitProcessor>> {
        (choice == 0).then(|| Box::new(Self(None)) as _)
    }
}

impl LogitProcessor for Contrary {
    fn needs_logits(&self) -> bool {
        true
    }

    fn process(&self, logits: &mut Logits) -> Result<(), String> {
        assert_eq!(logits.output().last(), self.0.as_ref());
        let likeliest = (0..).zip(logits.values().unwrap()).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0;
        logits.mask(TokenId(likeliest));
        logits.add(TokenId(self.0.unwrap().0 + 1), 0.25);
        logits.add(TokenId(u32::MAX), 1.0);
        Ok(())
    }

    fn accept(&mut self, token: TokenId) {
        self.0 = Some(token);
    }
}

#[test]
fn processors_see_the_penalised_logits_and_each_others_changes() {
    let request =
        Request::new("llama3").with(|generation| generation.sampling.logit_bias = vec![(TokenId(0), 9.0)]);
    let factory = Arc::new(Contrary(None));
    let model_rules = request.model_rules().with_processor(factory.clone()).with_processor(factory);
    let job = request.job();
    let plan = model_rules.plan(&job).unwrap();
    assert!(!running(plan.start(1, &[])).needs_logits());

    let mut rules = running(plan.start(0, &ids([7, 1])));
    let mut draw = Draw::default();
    assert!(rules.needs_logits());
    let logits = [0.0, 1.0, 2.0, 3.0];
    rules.prepare(&mut draw, Some(&logits)).unwrap();
    assert_eq!(edited(&draw, &logits), [f32::NEG_INFINITY, 1.0, 2.5, f32::NEG_INFINITY]);
}
