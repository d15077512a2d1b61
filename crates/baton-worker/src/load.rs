//! Brings a model up: its files, its tokenizer, its devices and its engine.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use baton_core::{ModelCard, OutputFormat, Role, TextFiles};
use baton_engine::{Engine, EngineConfig};
use baton_model::{Checkpoint, ModelExecutor};
use baton_proto::link::Hello;
use baton_sampling::{ProcessorFactory, Rulebook};
use baton_text::TextModel;

use crate::masks::MaskThreads;
use crate::memory::CallerMemory;
use crate::pages::{LowerTiers, TierMetrics};
use crate::watchdog::warm_up;
use crate::{WorkerConfig, device, draft, identity};

/// A custom logit processor, with the name that stands for it in the model's revision.
pub(crate) type NamedProcessor = (String, Arc<dyn ProcessorFactory>);

/// What links need of the model. It never changes.
pub(crate) struct Model {
    pub(crate) card: ModelCard,
    pub(crate) text_files: TextFiles,
    pub(crate) rulebook: Rulebook,
}

pub(crate) struct Loaded {
    pub(crate) model: Model,
    pub(crate) engine: Engine<ModelExecutor>,
    pub(crate) memory: Arc<CallerMemory>,
    pub(crate) tiers: Arc<LowerTiers>,
    /// The fields of a hello that never change.
    pub(crate) hello: Hello,
}

/// Blocks for as long as the download and the loading take.
pub(crate) fn load(
    config: &WorkerConfig,
    processors: Vec<NamedProcessor>,
    metrics: TierMetrics,
) -> Result<Loaded> {
    let checkpoint = Checkpoint::open(&config.model_options())?;
    let (max_length, context) = (config.max_model_len.map(usize::from), checkpoint.program().context);
    if let Some(length) = max_length.filter(|&length| length > context) {
        bail!("max-model-len is {length}; it must be at most the model's context, which is {context}");
    }
    // First, so that a pool which takes all free memory leaves it its share.
    let draft = draft::start(config, &checkpoint)?;
    let (text, devices) = std::thread::scope(|scope| {
        let text = scope.spawn(|| TextModel::new(checkpoint.text_files()));
        let devices = device::start(config, &checkpoint, config.tensor_parallel.get());
        (text.join(), devices)
    });
    let text = text.map_err(|_| anyhow!("the tokenizer of {} cannot be read", config.model))??;
    let device::Started { mut executor, description, numerics, caller_bytes, tier_sizes } = devices?;
    let buffers = tier_sizes.allocate(&mut executor)?;

    let card = card(config, &checkpoint, &text, &processors)?;
    let memory = CallerMemory::new(caller_bytes);
    let engine_config = EngineConfig {
        step_ahead: config.step_ahead,
        prefill_tokens: config.prefill_tokens,
        short_steps: config.role == Role::Decode,
        speculate: config.speculate != "off",
        running_bytes: memory.running_bytes(),
    };
    let mut engine =
        warm_up(config.stuck_seconds, executor.aborter(), || Engine::new(executor, engine_config))?
            .with_mask_runner(MaskThreads::new());
    if let Some((executor, limits)) = draft {
        engine =
            warm_up(config.stuck_seconds, executor.aborter(), || engine.with_draft_model(executor, limits))?;
    }
    let fingerprint =
        numerics.map(|numerics| identity::fingerprint(&card.revision, config.kv_encoding(), &numerics));
    let hello = Hello {
        instance: rand::random(),
        card: card.clone(),
        fingerprint: fingerprint.unwrap_or_default(),
        device: description,
        tensor_parallel: config.tensor_parallel.get() as u32,
        capacity: engine.capacity(),
        window_pages: engine.window_pages(),
        max_length: max_length.map(|length| length as u32),
        cache_groups: engine.cache_kinds(),
        role: config.role,
        ..Hello::default()
    };
    let tiers = Arc::new(LowerTiers::open(config, &hello, &tier_sizes, buffers, metrics)?);
    if !tiers.is_empty() {
        engine = engine.with_tiers(Arc::clone(&tiers));
    }
    let rulebook = Rulebook::new(Arc::new(text), card.clone());
    let rulebook = processors.into_iter().fold(rulebook, |book, (_, factory)| book.with_processor(factory));
    Ok(Loaded {
        model: Model { card, text_files: checkpoint.text_files().clone(), rulebook },
        engine,
        memory,
        tiers,
        hello,
    })
}

fn card(
    config: &WorkerConfig,
    checkpoint: &Checkpoint,
    text: &TextModel,
    processors: &[NamedProcessor],
) -> Result<ModelCard> {
    let program = checkpoint.program();
    let mut eos: Vec<_> = checkpoint.eos().iter().copied().chain(text.tokenizer().eos()).collect();
    eos.retain(|token| token.index() < program.vocab);
    eos.sort();
    eos.dedup();
    let detected = text.detected_format();
    let format = OutputFormat {
        reasoning: config.reasoning_format.unwrap_or(detected.reasoning),
        tools: config.tool_format.unwrap_or(detected.tools),
    };

    // Overrides and processors change the tokens, so a generation must not move to a worker without them.
    let mut revision = checkpoint.revision()?.to_owned();
    if format != detected || !identity::is_original(format) || !processors.is_empty() {
        let names: Vec<&str> = processors.iter().map(|(name, _)| name.as_str()).collect();
        revision = identity::customized_revision(&revision, format, &names);
    }
    Ok(ModelCard {
        name: config.served_name(),
        architecture: checkpoint.architecture().into(),
        revision,
        context_length: program.context as u32,
        vocab_size: program.vocab as u32,
        eos,
        defaults: checkpoint.defaults(),
        diffusion: checkpoint.diffusion(),
        format,
    })
}
