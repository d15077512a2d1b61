//! The host's time for one decode step, by batch size, against an executor that answers at once.
//!
//! `cargo bench -p baton-engine --bench scheduling`

use std::time::{Duration, Instant};

use baton_core::*;
use baton_engine::*;

const PROMPT_TOKENS: u32 = 512;
const STEPS: u32 = 256;

struct Immediate {
    picks: usize,
}

impl Executor for Immediate {
    fn capacity(&self) -> Capacity {
        Capacity { page_tokens: 16, pages: 1 << 20, slots: 2048, step_tokens: 1 << 21 }
    }

    fn model_size(&self) -> ModelSize {
        ModelSize { weight_bytes: 1e9, other_experts: None, flops_per_token: 1e9, flops_per_output: 1.0 }
    }

    fn cache_groups(&self) -> &[CacheGroup] {
        &[CacheGroup { kind: CacheKind::Full, bytes_per_entry: 1.0, flops_per_entry: 1.0 }]
    }

    fn forward(&mut self, step: &Step) -> Result<(), DeviceError> {
        std::hint::black_box(step);
        Ok(())
    }

    fn transfer(&mut self, _: &[Transfer]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn read_logits(&mut self, _: u32, _: &mut Vec<f32>) -> Result<(), DeviceError> {
        Err(DeviceError("this benchmark has no logits".into()))
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<(), DeviceError> {
        self.picks = picks.len();
        Ok(())
    }

    fn wait(&mut self, readback: &mut Readback) -> Result<(), DeviceError> {
        readback.drawn.clear();
        readback.drawn.resize(self.picks, Some(Drawn::default()));
        readback.busy = Duration::from_millis(1);
        Ok(())
    }
}

struct Endless;

impl Rules for Endless {
    fn prepare(&mut self, _: &mut Draw, _: Option<&[f32]>) -> Result<()> {
        Ok(())
    }

    fn accept(&mut self, _: TokenId) -> Result<Option<Ending>> {
        Ok(None)
    }
}

fn step_time(sequences: u32) -> Result<Duration, Box<dyn std::error::Error>> {
    let card = ModelCard { context_length: 4096, vocab_size: 1 << 16, ..ModelCard::default() };
    let config = EngineConfig { prefill_tokens: Some((1 << 21).try_into()?), ..EngineConfig::default() };
    let mut engine = Engine::new(Immediate { picks: 0 }, config)?;
    for id in 0..sequences {
        let stopping = Stopping { context_limit: card.context_length, ..Stopping::default() };
        let task = Task::Generate(Box::new(Generation {
            choices: vec![Some(vec![])],
            stopping,
            ..Generation::default()
        }));
        let prompt = (id..id + PROMPT_TOKENS).map(TokenId).collect();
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
        engine.add(JobKey { link: 0, id: id.into() }, &job, [(0, Box::new(Endless) as Box<dyn Rules>)]);
    }
    let mut run = |steps| {
        let began = Instant::now();
        for _ in 0..steps {
            engine.step()?;
            std::hint::black_box((engine.take_output(), engine.load()));
        }
        Ok(began.elapsed() / steps)
    };
    run(4).and_then(|_| run(STEPS))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for sequences in [32, 256, 2048] {
        let best = step_time(sequences)?.min(step_time(sequences)?).min(step_time(sequences)?);
        println!("{sequences:5} sequences: {best:9.1?} a step, {:?} a sequence", best / sequences);
    }
    Ok(())
}
