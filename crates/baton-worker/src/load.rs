//! Brings a model up: its files, its tokenizer, its adapters, its devices and its engine.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow, bail, ensure};
use baton_core::{ModelKind, Role};
use baton_engine::{DeviceError, Engine, EngineConfig};
use baton_model::{Checkpoint, ModelExecutor};
use baton_proto::link::Hello;
use baton_text::TextModel;

use crate::adapters::{AdapterSettings, AdapterSetup};
use crate::caller_memory::CallerMemory;
use crate::checkpoints::CheckpointReader;
use crate::images::{self, DeviceEncoder, StartedEncoder};
use crate::masks::MaskThreads;
use crate::metrics::TierMetrics;
use crate::model::{ModelSettings, NamedProcessor, ServedModel};
use crate::pages::LowerTiers;
use crate::watchdog::{Abort, warm_up};
use crate::{WorkerConfig, device, draft};

/// The parts of a worker that has loaded its model, from which the driver is made.
pub(crate) struct LoadedWorker {
    pub(crate) model: ServedModel,
    pub(crate) engine: Engine<ModelExecutor>,
    pub(crate) abort: Abort,
    pub(crate) memory: Arc<CallerMemory>,
    pub(crate) tiers: Arc<LowerTiers>,
    pub(crate) adapters: AdapterSetup,
    pub(crate) checkpoints: CheckpointReader,
    /// The fields of a hello that only a switch of weights changes.
    pub(crate) hello: Hello,
}

/// Blocks for as long as the download and the loading take.
pub(crate) fn load(
    config: &WorkerConfig,
    processors: Vec<NamedProcessor>,
    metrics: TierMetrics,
) -> Result<LoadedWorker> {
    let started_at = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let name = config.served_name();
    let ranks = config.tensor_parallel.get();
    let adapter_settings = AdapterSettings::new(config)?;
    let checkpoint = Checkpoint::open(&config.model_options())?;
    let max_length = config.max_model_len.map(usize::from);
    let context = checkpoint.program().context;
    if let Some(length) = max_length.filter(|&length| length > context) {
        bail!("max-model-len is {length}; it must be at most the model's context, which is {context}");
    }
    ensure!(
        config.role == Role::Both || checkpoint.kind() == ModelKind::Generator,
        "role is set, but the model does not generate, so its requests have no prefill and \
         decode to split; leave it out"
    );
    let adapters = adapter_settings.read(&checkpoint, ranks)?;
    let checkpoint = checkpoint.with_adapter_slots(adapters.slots);
    // The draft model and the image encoder load first, because the served model's KV pool may take all free memory.
    let draft = draft::start(config, &checkpoint)?;
    let image_encoder = DeviceEncoder::start(config, &checkpoint)?;
    let image_bytes = image_encoder.as_ref().map_or(0, |started| started.cpu_bytes);
    let other_bytes = adapter_settings.host_bytes.saturating_add(image_bytes);
    let (text, devices) = std::thread::scope(|scope| {
        let text = scope.spawn(|| TextModel::new(checkpoint.text_files()));
        let devices = device::start(config, &checkpoint, other_bytes);
        (text.join(), devices)
    });
    let text = text.map_err(|_| anyhow!("the tokenizer of {} cannot be read", config.model))??;
    let device::StartedDevice { mut executor, description, numerics, caller_bytes, tier_sizes } = devices?;
    let buffers = tier_sizes.allocate(&mut executor)?;

    let numerics = match &image_encoder {
        Some(started) => numerics
            .zip(started.numerics.as_ref())
            .map(|(model, encoder)| format!("{model} images {encoder}")),
        None => numerics,
    };
    let abort = abort_all(&executor, image_encoder.as_ref().map(|started| &started.encoder));
    let settings = ModelSettings { config: config.clone(), name, processors, numerics };
    let model = ServedModel::new(&settings, checkpoint, text)?;
    let memory = CallerMemory::new(caller_bytes, image_encoder.is_some());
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
    if let Some(StartedEncoder { encoder, .. }) = image_encoder {
        let limits = images::limits(config, &memory);
        engine =
            warm_up(config.stuck_seconds, encoder.aborter(), || engine.with_image_encoder(encoder, limits))?;
    }
    let hello = Hello {
        instance: rand::random(),
        card: model.card.clone(),
        fingerprint: model.fingerprint.clone(),
        device: description,
        tensor_parallel: ranks as u32,
        capacity: engine.capacity(),
        window_pages: engine.window_pages(),
        max_length: max_length.map(|length| length as u32),
        cache_groups: engine.cache_kinds(),
        role: config.role,
        adapter_slots: adapters.slots.count as u32,
        started_at: started_at.as_micros() as u64,
        first_revision: model.card.revision.clone(),
        ..Hello::default()
    };
    let tiers = Arc::new(LowerTiers::open(config, &hello, tier_sizes, buffers, metrics)?);
    if !tiers.is_empty() {
        engine = engine.with_tiers(Arc::clone(&tiers));
    }
    let checkpoints = CheckpointReader::new(settings, adapter_settings.allowed);
    Ok(LoadedWorker { model, engine, abort, memory, tiers, adapters, checkpoints, hello })
}

fn abort_all(executor: &ModelExecutor, image_encoder: Option<&DeviceEncoder>) -> Abort {
    let abort_model = executor.aborter();
    let abort_encoder = image_encoder.map(DeviceEncoder::aborter);
    Arc::new(move |cause: DeviceError| {
        if let Some(abort) = &abort_encoder {
            abort(cause.clone());
        }
        abort_model(cause);
    })
}
