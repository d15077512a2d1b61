//! A worker's own state on the wire: its model, sizes, load and cache.

use baton_core::{
    Backlog, BlockDiffusion, Capacity, Error, Load, ModelCard, ModelDefaults, OutputFormat, PageEvent,
    ReasoningFormat, Result, StepCost, TokenId, ToolFormat,
};

use super::{Hello, Update, Version, malformed, numbers, required, tokens, wire};

impl From<Hello> for wire::Hello {
    fn from(hello: Hello) -> Self {
        Self {
            version: hello.version.0,
            instance: hello.instance,
            card: Some(hello.card.into()),
            fingerprint: hello.fingerprint,
            device: hello.device,
            tensor_parallel: hello.tensor_parallel,
            capacity: Some(hello.capacity.into()),
            load: Some(hello.load.into()),
            draining: hello.draining,
            pages: hello.pages,
            window_pages: hello.window_pages,
        }
    }
}

impl TryFrom<wire::Hello> for Hello {
    type Error = Error;

    fn try_from(hello: wire::Hello) -> Result<Self> {
        let capacity =
            hello.capacity.filter(|sizes| sizes.page_tokens > 0 && sizes.pages > 0 && sizes.slots > 0);
        Ok(Self {
            version: Version(hello.version),
            instance: hello.instance,
            card: required(hello.card, "card")?.try_into()?,
            fingerprint: hello.fingerprint,
            device: hello.device,
            tensor_parallel: hello.tensor_parallel,
            capacity: required(capacity, "capacity")?.into(),
            load: required(hello.load, "load")?.into(),
            draining: hello.draining,
            pages: hello.pages,
            window_pages: hello.window_pages,
        })
    }
}

impl From<Update> for wire::Update {
    fn from(update: Update) -> Self {
        let (pages, stored) = update
            .pages
            .into_iter()
            .map(|event| match event {
                PageEvent::Stored(page) => (page, true),
                PageEvent::Evicted(page) => (page, false),
            })
            .unzip();
        let reports = update.reports.into_iter().map(Into::into).collect();
        Self { reports, pages, stored, load: Some(update.load.into()), draining: update.draining }
    }
}

impl TryFrom<wire::Update> for Update {
    type Error = Error;

    fn try_from(update: wire::Update) -> Result<Self> {
        if update.pages.len() != update.stored.len() {
            return Err(malformed("page events"));
        }
        let event = |(page, stored)| if stored { PageEvent::Stored(page) } else { PageEvent::Evicted(page) };
        Ok(Self {
            reports: update.reports.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
            pages: update.pages.into_iter().zip(update.stored).map(event).collect(),
            load: required(update.load, "load")?.into(),
            draining: update.draining,
        })
    }
}

impl From<ModelCard> for wire::ModelCard {
    fn from(card: ModelCard) -> Self {
        let reasoning = match card.format.reasoning {
            ReasoningFormat::None => wire::ReasoningFormat::Unspecified,
            ReasoningFormat::ThinkTags => wire::ReasoningFormat::ThinkTags,
            ReasoningFormat::Harmony => wire::ReasoningFormat::Harmony,
        };
        let tools = match card.format.tools {
            ToolFormat::None => wire::ToolFormat::Unspecified,
            ToolFormat::Hermes => wire::ToolFormat::Hermes,
            ToolFormat::Llama3 => wire::ToolFormat::Llama3,
            ToolFormat::Mistral => wire::ToolFormat::Mistral,
            ToolFormat::Harmony => wire::ToolFormat::Harmony,
        };
        Self {
            name: card.name,
            architecture: card.architecture,
            revision: card.revision,
            context_length: card.context_length,
            vocab_size: card.vocab_size,
            eos: numbers(&card.eos),
            defaults: Some(card.defaults.into()),
            reasoning_format: reasoning.into(),
            tool_format: tools.into(),
            diffusion: card.diffusion.map(Into::into),
        }
    }
}

impl TryFrom<wire::ModelCard> for ModelCard {
    type Error = Error;

    fn try_from(card: wire::ModelCard) -> Result<Self> {
        let reasoning = match required(card.reasoning_format.try_into().ok(), "reasoning_format")? {
            wire::ReasoningFormat::Unspecified => ReasoningFormat::None,
            wire::ReasoningFormat::ThinkTags => ReasoningFormat::ThinkTags,
            wire::ReasoningFormat::Harmony => ReasoningFormat::Harmony,
        };
        let tools = match required(card.tool_format.try_into().ok(), "tool_format")? {
            wire::ToolFormat::Unspecified => ToolFormat::None,
            wire::ToolFormat::Hermes => ToolFormat::Hermes,
            wire::ToolFormat::Llama3 => ToolFormat::Llama3,
            wire::ToolFormat::Mistral => ToolFormat::Mistral,
            wire::ToolFormat::Harmony => ToolFormat::Harmony,
        };
        Ok(Self {
            name: card.name,
            architecture: card.architecture,
            revision: card.revision,
            context_length: card.context_length,
            vocab_size: card.vocab_size,
            eos: tokens(card.eos),
            defaults: card.defaults.unwrap_or_default().into(),
            format: OutputFormat { reasoning, tools },
            diffusion: card.diffusion.map(Into::into),
        })
    }
}

mirror! {
    ModelDefaults, wire::ModelDefaults { temperature, top_k, top_p, min_p, repetition_penalty, max_new_tokens }
    BlockDiffusion, wire::BlockDiffusion { block_size; mask_token: mask_token.0, TokenId(mask_token) }
    Capacity, wire::Capacity { page_tokens, pages, slots, step_tokens }
    Backlog, wire::Backlog { running, waiting, blocked, prefill_seconds, context_tokens }
    StepCost, wire::StepCost { per_step, per_token, per_output, per_context, per_pair, window }
    Load, wire::Load {
        used_pages, cached_pages, preemptions, step_seconds;
        classes:
            classes.map(Into::into).into(),
            std::array::from_fn(|class| classes.get(class).copied().unwrap_or_default().into());
        cost: Some(cost.into()), cost.unwrap_or_default().into()
    }
}
