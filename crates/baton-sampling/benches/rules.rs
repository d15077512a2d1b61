//! The host's cost for each token of a choice: `prepare` and `accept` together.
//!
//! `TOKENIZER` names the `tokenizer.json` to use. The default is a tiny one from the tests.

use std::error::Error;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_core::{
    Constraint, Draw, Dry, Generation, Job, JobSpec, ModelCard, PageHash, Priority, Sampling, Stopping, Task,
    TokenId,
};
use baton_sampling::{ChoiceState, JobRules, ModelRules};
use baton_text::TextModel;
use rand::{Rng, SeedableRng};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TINY_TOKENIZER: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/text/qwen/tokenizer.json");
const CONTEXT: u32 = 1 << 16;
const ROUNDS: usize = 15;

const SCHEMA: &str = r#"{"type": "array", "items": {"type": "object", "required": ["name", "age", "about"],
    "additionalProperties": false, "properties": {"name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0}, "about": {"type": "string"}}}}"#;
const PERSON: &str =
    r#"{"name": "Some Name", "age": 41, "about": "Lives by the sea, and reads about old ships."}"#;

fn main() -> Result<()> {
    let path = std::env::var("TOKENIZER").unwrap_or_else(|_| TINY_TOKENIZER.into());
    let text = Arc::new(TextModel::new(&[("tokenizer.json".into(), std::fs::read(path)?)].into())?);
    let vocab_size = text.tokenizer().vocab_size() as u32;
    let card =
        ModelCard { context_length: CONTEXT, vocab_size, eos: vec![TokenId(2)], ..ModelCard::default() };
    let output = text.tokenizer().encode(&format!("[{}]", [PERSON; 8].join(", ")), false)?;
    let model_rules = ModelRules::new(text, card.clone());

    let plain = Sampling::default;
    let counting = Sampling { repetition_penalty: 1.1, frequency_penalty: 0.2, ..plain() };
    let dry = Sampling { dry: Some(Dry { multiplier: 0.8, ..Dry::default() }), ..plain() };
    let cases = [
        ("plain", plain(), None),
        ("repetition and frequency", counting, None),
        ("DRY", dry, None),
        ("LZ", Sampling { lz_penalty: 0.5, ..plain() }, None),
        ("JSON Schema", plain(), Some(Constraint::JsonSchema(SCHEMA.into()))),
    ];
    println!("{vocab_size} tokens in the vocabulary, {} in the output; median of {ROUNDS}", output.len());
    for (name, sampling, constraint) in cases {
        for prompt_length in [1_000, 32_000] {
            let generation = Generation {
                choices: vec![Some(Vec::new())],
                sampling: sampling.clone(),
                stopping: Stopping { context_limit: CONTEXT, ..Stopping::default() },
                constraint: constraint.clone(),
                ..Generation::default()
            };
            let prompt = prompt(prompt_length, vocab_size);
            let task = Task::Generate(generation.into());
            let job = Job::new(
                JobSpec {
                    prompt,
                    media: Vec::new(),
                    cache_root: PageHash::root("", ""),
                    adapter: None,
                    priority: Priority::Standard,
                    task,
                },
                &card,
            )?;

            let start = Instant::now();
            let plan = model_rules.plan(&job)?;
            let planning = start.elapsed();
            let mut times =
                (0..ROUNDS).map(|_| time_per_token(&plan, &output)).collect::<Result<Vec<_>>>()?;
            times.sort_unstable();
            println!(
                "{name:<24} prompt {prompt_length:>6}   plan {planning:>9.1?}   token {:>9.1?}",
                times[ROUNDS / 2]
            );
        }
    }
    Ok(())
}

/// Tokens whose frequency falls with their id, as words do with their rank.
fn prompt(length: usize, vocab_size: u32) -> Vec<TokenId> {
    let mut rng = rand::rngs::StdRng::seed_from_u64(0);
    (0..length).map(|_| TokenId(f64::from(vocab_size).powf(rng.random()) as u32 - 1)).collect()
}

fn time_per_token(plan: &JobRules, output: &[TokenId]) -> Result<Duration> {
    let ChoiceState::Running(mut rules) = plan.start(0, &[])? else {
        return Err("the choice ended at once".into());
    };
    let mut draw = Draw::default();
    let start = Instant::now();
    for &token in output {
        draw.reset();
        rules.prepare(black_box(&mut draw), None)?;
        rules.accept(token)?;
    }
    Ok(start.elapsed() / output.len() as u32)
}
