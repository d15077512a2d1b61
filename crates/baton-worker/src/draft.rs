//! Loads the draft model that `speculate` names.

use anyhow::{Context, Result, ensure};
use baton_core::{ModelKind, TokenId};
use baton_engine::DraftLimits;
use baton_model::{Checkpoint, ModelExecutor, ModelOptions};
use baton_text::TextModel;

use crate::{WorkerConfig, device};

/// Drafts save time only while few sequences run, so the draft model's KV pool stays small.
const MAX_KV_TOKENS: usize = 32 << 10;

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
    // A draft model needs no image encoder, since it sees only the placeholder tokens of images.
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

    let kv_tokens = config.kv_tokens.map_or(MAX_KV_TOKENS, |tokens| tokens.get().min(MAX_KV_TOKENS));
    let limits = DraftLimits {
        vocab: draft.program().vocab.min(target.program().vocab) as u32,
        context: draft.program().context,
    };
    Ok(Some((device::start_auxiliary(config, &draft, kv_tokens)?.executor, limits)))
}

/// Checks that the draft model called `name` has the tokens of the model that it drafts for.
pub(crate) fn check_tokenizer(name: &str, target: &TextModel, draft: &TextModel) -> Result<()> {
    let target = target.tokenizer();
    let draft = draft.tokenizer();
    let mut ids = (0..target.vocab_size().max(draft.vocab_size()) as u32).map(TokenId);
    if let Some(id) = ids.find(|&id| target.token_bytes(id) != draft.token_bytes(id)) {
        anyhow::bail!(
            "the draft model {name} has another tokenizer: its token {id} is {:?}, not {:?}; choose one of the same family",
            draft.token_text(id),
            target.token_text(id)
        );
    }
    Ok(())
}
