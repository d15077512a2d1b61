//! Loads the draft model that `speculate` names.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use baton_core::{ModelKind, TokenId};
use baton_engine::DraftLimits;
use baton_model::{Checkpoint, ModelExecutor, ModelOptions};
use baton_text::TextModel;

use crate::{WorkerConfig, device};

/// Drafts pay only while few sequences run, so the draft model's pool stays small.
const MOST_KV_TOKENS: usize = 32 << 10;

/// Starts the draft model on one rank, if the settings name one.
pub(crate) fn start(
    config: &WorkerConfig,
    target: &Checkpoint,
) -> Result<Option<(ModelExecutor, DraftLimits)>> {
    let Some(name) = config.draft_model() else { return Ok(None) };
    ensure!(
        target.diffusion().is_none(),
        "speculate is {name:?}, but a block-diffusion model takes no drafts; leave it out"
    );
    ensure!(
        target.kind() == ModelKind::Generator,
        "speculate is {name:?}, but the model does not generate, so it takes no drafts; leave it out"
    );
    // It sees only the placeholder tokens of images.
    let options = ModelOptions {
        random_weights: config.random_weights,
        max_image_tokens: Some(0),
        ..ModelOptions::new(name)
    };
    let draft = Checkpoint::open(&options).with_context(|| {
        format!("speculate is {name:?}, which is not off or ngram, and no draft model opens under that name")
    })?;
    ensure!(
        draft.diffusion().is_none(),
        "the draft model {name} is a block-diffusion model, which cannot draft"
    );
    ensure!(
        draft.kind() == ModelKind::Generator,
        "the draft model {name} does not generate, so it cannot draft"
    );
    check_tokenizer(name, &TextModel::new(target.text_files())?, &TextModel::new(draft.text_files())?)?;

    let kv_tokens = config.kv_tokens.map_or(MOST_KV_TOKENS, |tokens| tokens.get().min(MOST_KV_TOKENS));
    let config =
        WorkerConfig { kv_tokens: NonZeroUsize::new(kv_tokens), kv_host_tokens: Some(0), ..config.clone() };
    let limits = DraftLimits {
        vocab: draft.program().vocab.min(target.program().vocab) as u32,
        context: draft.program().context,
    };
    Ok(Some((device::start(&config, &draft, 1, 0)?.executor, limits)))
}

/// Checks that the draft model called `name` has the tokens of the model that it drafts for.
pub(crate) fn check_tokenizer(name: &str, target: &TextModel, draft: &TextModel) -> Result<()> {
    let (ours, theirs) = (target.tokenizer(), draft.tokenizer());
    let mut ids = (0..ours.vocab_size().max(theirs.vocab_size()) as u32).map(TokenId);
    if let Some(id) = ids.find(|&id| ours.token_bytes(id) != theirs.token_bytes(id)) {
        anyhow::bail!(
            "the draft model {name} has another tokenizer: its token {id} is {:?}, not {:?}; choose one of the same family",
            theirs.token_text(id),
            ours.token_text(id)
        );
    }
    Ok(())
}
