//! Reads the checkpoints that a worker may switch to while it serves, and loads one once it is idle.

use std::sync::Arc;

use anyhow::{Context, ensure};
use baton_core::{Error, Priority, Result};
use baton_engine::{DeviceError, Engine};
use baton_model::{Checkpoint, ModelExecutor};
use baton_text::TextModel;

use crate::images::DeviceEncoder;
use crate::model::{ModelSettings, ServedModel};
use crate::sources::{AllowedSources, bad_source, guard_read};
use crate::thread_pool::FairThreadPool;
use crate::watchdog::StepWatchdog;
use crate::{WorkerConfig, draft};

/// One read already saturates the disk or the network. A second thread keeps a stuck read from blocking all others.
const READ_THREADS: usize = 2;

/// A checkpoint that can replace the one being served.
#[derive(Clone)]
pub(crate) struct Candidate {
    /// An absolute path, a bucket's URL, or a hub id with its commit.
    pub(crate) source: String,
    pub(crate) model: Arc<ServedModel>,
}

pub(crate) struct CheckpointReader {
    settings: Arc<ModelSettings>,
    allowed: Arc<AllowedSources>,
    /// Each read has an owner of its own, its serial number, so the limit on one owner's threads never applies.
    pool: FairThreadPool<u64>,
    reads: u64,
}

impl CheckpointReader {
    pub(crate) fn new(settings: ModelSettings, allowed: Arc<AllowedSources>) -> Self {
        Self {
            settings: Arc::new(settings),
            allowed,
            pool: FairThreadPool::new("checkpoints", READ_THREADS),
            reads: 0,
        }
    }

    pub(crate) fn config(&self) -> &WorkerConfig {
        &self.settings.config
    }

    /// Downloads and checks what a source holds now, and calls `on_done` on another thread.
    pub(crate) fn read(
        &mut self,
        source: String,
        served: Arc<ServedModel>,
        on_done: impl FnOnce(Result<Candidate>) + Send + 'static,
    ) {
        let settings = Arc::clone(&self.settings);
        let allowed = Arc::clone(&self.allowed);
        let read = move || {
            let source = allowed.check(&source)?.at_newest_commit().map_err(bad_source)?;
            let checkpoint = Checkpoint::open(&source.in_options(settings.config.model_options()));
            let model = check(checkpoint.map_err(bad_source)?, &served, &settings);
            let model = model.map_err(|error| bad_source(format!("{error:#}")))?;
            Ok(Candidate { source: source.to_string(), model: Arc::new(model) })
        };
        self.reads += 1;
        self.pool.spawn(Priority::Standard, self.reads, 1, move || on_done(guard_read(read)));
    }
}

fn check(
    checkpoint: Checkpoint,
    served: &ServedModel,
    settings: &ModelSettings,
) -> anyhow::Result<ServedModel> {
    let checkpoint = checkpoint.with_adapter_slots(served.checkpoint.program().adapter_slots);
    let text = TextModel::new(checkpoint.text_files())?;
    if let Some(name) = settings.config.draft_model() {
        // At start-up the draft model's tokenizer was found equal to the served one, which can thus stand in for it.
        draft::check_tokenizer(name, &text, &served.text)?;
    }
    // The weights are hashed before they are checked, so that any later change to the files shows in the digest.
    if checkpoint.revision()? != served.checkpoint.revision()? {
        checkpoint.check_replaces(&served.checkpoint)?;
    }
    ServedModel::new(settings, checkpoint, text)
}

/// How [`replace_weights`] ended, if the device still works.
pub(crate) enum Replacement {
    Done,
    /// The old weights are still in place, for this reason.
    Refused(Error),
}

/// Puts the weights of `new` in place of those of `old`, in an idle engine. It blocks.
pub(crate) fn replace_weights(
    engine: &mut Engine<ModelExecutor>,
    old: &Checkpoint,
    new: &Checkpoint,
    watchdog: &StepWatchdog,
) -> Result<Replacement, DeviceError> {
    let refusal = |error: anyhow::Error| {
        Replacement::Refused(bad_source(format!("the new checkpoint is refused: {error:#}")))
    };
    if let Err(error) = require_unchanged(new) {
        return Ok(refusal(error));
    }
    let Err(error) = load(engine, new, watchdog) else { return Ok(Replacement::Done) };
    let restored = load(engine, old, watchdog);
    match restored
        .with_context(|| format!("the new weights failed ({error:#}), and so did loading the old ones again"))
    {
        Ok(()) => Ok(refusal(error)),
        Err(fatal) => Err(DeviceError(format!("{fatal:#}"))),
    }
}

fn load(
    engine: &mut Engine<ModelExecutor>,
    checkpoint: &Checkpoint,
    watchdog: &StepWatchdog,
) -> anyhow::Result<()> {
    engine.executor_mut().reload(checkpoint)?;
    if let Some(encoder) = engine.image_encoder_mut::<DeviceEncoder>() {
        encoder.reload(checkpoint)?;
    }
    require_unchanged(checkpoint)?;
    let results = if checkpoint.program().has_logits() { "logits" } else { "hidden states" };
    ensure!(watchdog.during(|| engine.gives_finite_results())?, "its {results} are not finite");
    Ok(())
}

fn require_unchanged(checkpoint: &Checkpoint) -> anyhow::Result<()> {
    ensure!(
        checkpoint.is_unchanged()?,
        "its files were overwritten after they had been checked; save each checkpoint in a folder of its own"
    );
    Ok(())
}
