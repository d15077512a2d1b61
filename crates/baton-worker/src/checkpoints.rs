//! Reads the checkpoints that a worker may switch to while it serves, and loads one once it is idle.

use std::sync::Arc;

use anyhow::{Context, ensure};
use baton_core::{Error, Priority, Result};
use baton_engine::{DeviceError, Engine};
use baton_model::{Checkpoint, ModelExecutor};
use baton_text::TextModel;

use crate::images::DeviceEncoder;
use crate::model::{Model, ModelSettings};
use crate::pool::Pool;
use crate::sources::{AllowedSources, bad_source, without_panic};
use crate::watchdog::Pulse;
use crate::{WorkerConfig, draft};

/// Each read takes all the disk or the network, so more at once would not be quicker. One may be stuck, though.
const READS: usize = 2;

/// A checkpoint that can replace the one being served.
#[derive(Clone)]
pub(crate) struct Candidate {
    /// An absolute path, or a hub id with its commit.
    pub(crate) source: String,
    pub(crate) model: Arc<Model>,
}

pub(crate) struct CheckpointReader {
    settings: Arc<ModelSettings>,
    allowed: Arc<AllowedSources>,
    /// Each read is an owner of its own.
    pool: Pool<u64>,
    reads: u64,
}

impl CheckpointReader {
    pub(crate) fn new(settings: ModelSettings, allowed: Arc<AllowedSources>) -> Self {
        Self { settings: Arc::new(settings), allowed, pool: Pool::new("checkpoints", READS), reads: 0 }
    }

    pub(crate) fn config(&self) -> &WorkerConfig {
        &self.settings.config
    }

    /// Downloads and checks what a source holds now, and calls `on_done` on another thread.
    pub(crate) fn read(
        &mut self,
        source: String,
        served: Arc<Model>,
        on_done: impl FnOnce(Result<Candidate>) + Send + 'static,
    ) {
        let (settings, allowed) = (Arc::clone(&self.settings), Arc::clone(&self.allowed));
        let read = move || {
            let source = allowed.check(&source)?.at_newest_commit().map_err(bad_source)?;
            let checkpoint = Checkpoint::open(&source.in_options(settings.config.model_options()));
            let model = check(checkpoint.map_err(bad_source)?, &served, &settings);
            let model = model.map_err(|error| bad_source(format!("{error:#}")))?;
            Ok(Candidate { source: source.to_string(), model: Arc::new(model) })
        };
        self.reads += 1;
        self.pool.spawn(Priority::Standard, self.reads, 1, move || on_done(without_panic(read)));
    }
}

fn check(checkpoint: Checkpoint, served: &Model, settings: &ModelSettings) -> anyhow::Result<Model> {
    let checkpoint = checkpoint.with_adapter_slots(served.checkpoint.program().adapter_slots);
    let text = TextModel::new(checkpoint.text_files())?;
    if let Some(name) = settings.config.draft_model() {
        // The draft model has the tokenizer of the checkpoint that is being served.
        draft::check_tokenizer(name, &text, &served.text)?;
    }
    // The digest comes first, so that it vouches for the weights which are then checked.
    if checkpoint.revision()? != served.checkpoint.revision()? {
        checkpoint.check_replaces(&served.checkpoint)?;
    }
    Model::new(settings, checkpoint, text)
}

/// How [`replace_weights`] ended, with a device that still works.
pub(crate) enum Replaced {
    New,
    /// The old weights are in place, for this reason.
    Old(Error),
}

/// Puts the weights of `new` in place of those of `old`, in an idle engine. It blocks.
pub(crate) fn replace_weights(
    engine: &mut Engine<ModelExecutor>,
    old: &Checkpoint,
    new: &Checkpoint,
    pulse: &Pulse,
) -> Result<Replaced, DeviceError> {
    let refusal =
        |error: anyhow::Error| Replaced::Old(bad_source(format!("the new checkpoint is refused: {error:#}")));
    if let Err(error) = require_unchanged(new) {
        return Ok(refusal(error));
    }
    let Err(error) = load(engine, new, pulse) else { return Ok(Replaced::New) };
    let restored = load(engine, old, pulse);
    match restored
        .with_context(|| format!("the new weights failed ({error:#}), and so did loading the old ones again"))
    {
        Ok(()) => Ok(refusal(error)),
        Err(fatal) => Err(DeviceError(format!("{fatal:#}"))),
    }
}

fn load(engine: &mut Engine<ModelExecutor>, checkpoint: &Checkpoint, pulse: &Pulse) -> anyhow::Result<()> {
    engine.executor_mut().reload(checkpoint)?;
    if let Some(encoder) = engine.image_encoder_mut::<DeviceEncoder>() {
        encoder.reload(checkpoint)?;
    }
    require_unchanged(checkpoint)?;
    let results = if checkpoint.program().has_logits() { "logits" } else { "hidden states" };
    ensure!(pulse.during(|| engine.gives_finite_results())?, "its {results} are not finite");
    Ok(())
}

fn require_unchanged(checkpoint: &Checkpoint) -> anyhow::Result<()> {
    ensure!(
        checkpoint.is_unchanged()?,
        "its files were overwritten after they had been checked; save each checkpoint in a folder of its own"
    );
    Ok(())
}
