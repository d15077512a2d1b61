//! One revision of the worker's model, as its links and its jobs see it.

use std::sync::Arc;

use anyhow::{Context, Result};
use baton_core::{ModelCard, OutputFormat};
use baton_media::ImagePreprocessor;
use baton_model::Checkpoint;
use baton_sampling::{ModelRules, ProcessorFactory};
use baton_text::TextModel;

use crate::{WorkerConfig, identity};

/// A custom logit processor, with the name that stands for it in the model's revision.
pub(crate) type NamedProcessor = (String, Arc<dyn ProcessorFactory>);

/// Everything that the worker derives from one checkpoint. A switch of weights replaces it whole.
pub(crate) struct ServedModel {
    pub(crate) card: ModelCard,
    /// Empty if the device cannot promise batch invariance.
    pub(crate) fingerprint: String,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) text: Arc<TextModel>,
    pub(crate) model_rules: ModelRules,
    /// `None` unless the model takes images.
    pub(crate) preprocessor: Option<ImagePreprocessor>,
}

/// What a worker applies alike to each checkpoint that it serves.
pub(crate) struct ModelSettings {
    pub(crate) config: WorkerConfig,
    /// The served name. It is worked out once, since it may come from a folder that is later deleted.
    pub(crate) name: String,
    pub(crate) processors: Vec<NamedProcessor>,
    /// See [`StartedDevice::numerics`](crate::device::StartedDevice::numerics).
    pub(crate) numerics: Option<String>,
}

impl ServedModel {
    /// Hashes the weights, unless the checkpoint's revision is known.
    pub(crate) fn new(settings: &ModelSettings, checkpoint: Checkpoint, text: TextModel) -> Result<Self> {
        let card = card(settings, &checkpoint, &text)?;
        let text = Arc::new(text);
        let fingerprint = match &settings.numerics {
            Some(numerics) => identity::fingerprint(&card.revision, settings.config.kv_encoding(), numerics),
            None => String::new(),
        };
        let mut model_rules = ModelRules::new(Arc::clone(&text), card.clone());
        for (_, factory) in &settings.processors {
            model_rules = model_rules.with_processor(Arc::clone(factory));
        }
        let preprocessor = card.images.map(|images| ImagePreprocessor::new(&images, checkpoint.text_files()));
        let preprocessor = preprocessor
            .transpose()
            .context("its images cannot be served; --max-image-tokens 0 serves only text")?;
        Ok(Self { card, fingerprint, checkpoint, text, model_rules, preprocessor })
    }
}

fn card(settings: &ModelSettings, checkpoint: &Checkpoint, text: &TextModel) -> Result<ModelCard> {
    let ModelSettings { config, name, processors, .. } = settings;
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
    if format != detected || !identity::is_known_to_first_release(format) || !processors.is_empty() {
        let names: Vec<&str> = processors.iter().map(|(name, _)| name.as_str()).collect();
        revision = identity::customized_revision(&revision, format, &names);
    }
    Ok(ModelCard {
        name: name.clone(),
        architecture: checkpoint.architecture().into(),
        revision,
        context_length: program.context as u32,
        vocab_size: program.vocab as u32,
        eos,
        defaults: checkpoint.defaults(),
        diffusion: checkpoint.diffusion(),
        format,
        kind: checkpoint.kind(),
        is_encoder: checkpoint.is_encoder(),
        embedding: checkpoint.embedding().cloned(),
        images: checkpoint.images(),
    })
}
