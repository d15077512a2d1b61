//! A worker's own state on the wire: its model, sizes, load and cache.

use baton_core::{
    AttentionCost, Backlog, BlockDiffusion, Capacity, CopyRates, Error, Load, ModelCard, ModelDefaults,
    OtherExperts, OutputFormat, PageEvent, ReasoningFormat, Result, Role, StepCost, Tier, TierPages, TokenId,
    ToolFormat,
};

use super::encoders::image_card;
use super::groups::cache_kinds;
use super::{
    Hello, PoolScale, Update, Version, all_from_wire, all_to_wire, malformed, numbers, required, tokens, wire,
};

impl From<Hello> for wire::Hello {
    fn from(hello: Hello) -> Self {
        let scale = PoolScale::of(&hello);
        Self {
            version: hello.version.0,
            instance: hello.instance,
            card: Some(hello.card.into()),
            fingerprint: hello.fingerprint,
            device: hello.device,
            tensor_parallel: hello.tensor_parallel,
            capacity: Some(scale.capacity(hello.capacity.into())),
            load: Some(scale.load(hello.load.into())),
            draining: hello.draining,
            pages: hello.pages,
            window_pages: hello.window_pages,
            max_length: hello.max_length,
            cache_groups: all_to_wire(hello.cache_groups),
            role: wire::Role::from(hello.role).into(),
            page_bytes: hello.page_bytes,
            tier_capacity: unless_default(hello.tier_capacity),
            host_pages: hello.host_pages,
            disk_pages: hello.disk_pages,
            adapter_slots: hello.adapter_slots,
            adapters: all_to_wire(hello.adapters),
            residences: all_to_wire(hello.residences),
            started_at: hello.started_at,
            first_revision: hello.first_revision,
            switched_to: hello.switched_to.map(Into::into),
        }
    }
}

impl TryFrom<wire::Hello> for Hello {
    type Error = Error;

    fn try_from(hello: wire::Hello) -> Result<Self> {
        let capacity = hello
            .capacity
            .map(Capacity::from)
            .filter(|sizes| sizes.page_tokens > 0 && sizes.pages > 0 && sizes.slots > 0);
        let capacity = required(capacity, "capacity")?;
        Ok(Self {
            version: Version(hello.version),
            role: hello.role().into(),
            instance: hello.instance,
            card: required(hello.card, "card")?.try_into()?,
            fingerprint: hello.fingerprint,
            device: hello.device,
            tensor_parallel: hello.tensor_parallel,
            capacity,
            load: required(hello.load, "load")?.into(),
            draining: hello.draining,
            pages: hello.pages,
            window_pages: hello.window_pages,
            max_length: hello.max_length,
            cache_groups: cache_kinds(hello.cache_groups, capacity)?,
            page_bytes: hello.page_bytes,
            tier_capacity: hello.tier_capacity.unwrap_or_default().into(),
            host_pages: hello.host_pages,
            disk_pages: hello.disk_pages,
            adapter_slots: hello.adapter_slots,
            adapters: all_from_wire(hello.adapters)?,
            residences: all_from_wire(hello.residences)?,
            started_at: hello.started_at,
            first_revision: hello.first_revision,
            switched_to: hello.switched_to.map(Into::into),
        })
    }
}

impl From<Update> for wire::Update {
    fn from(update: Update) -> Self {
        let mut tiers: [wire::PageEvents; 3] = Default::default();
        for event in update.pages {
            let (PageEvent::Stored(tier, page) | PageEvent::Evicted(tier, page)) = event;
            tiers[tier as usize].pages.push(page);
            tiers[tier as usize].stored.push(matches!(event, PageEvent::Stored(..)));
        }
        let [device, host, disk] = tiers;
        Self {
            reports: all_to_wire(update.reports),
            pages: device.pages,
            stored: device.stored,
            load: Some(update.load.into()),
            draining: update.draining,
            host: unless_default(host),
            disk: unless_default(disk),
            prefetched: update.prefetched,
            adapters: all_to_wire(update.adapters),
            residences: all_to_wire(update.residences),
            answers: all_to_wire(update.answers),
        }
    }
}

impl TryFrom<wire::Update> for Update {
    type Error = Error;

    fn try_from(update: wire::Update) -> Result<Self> {
        let device = wire::PageEvents { pages: update.pages, stored: update.stored };
        let tiers = [device, update.host.unwrap_or_default(), update.disk.unwrap_or_default()];
        let mut pages = Vec::new();
        for (tier, events) in Tier::ALL.into_iter().zip(tiers) {
            if events.pages.len() != events.stored.len() {
                return Err(malformed("page events"));
            }
            pages.extend(events.pages.into_iter().zip(events.stored).map(|(page, stored)| {
                if stored { PageEvent::Stored(tier, page) } else { PageEvent::Evicted(tier, page) }
            }));
        }
        Ok(Self {
            reports: all_from_wire(update.reports)?,
            pages,
            load: required(update.load, "load")?.into(),
            draining: update.draining,
            prefetched: update.prefetched,
            adapters: all_from_wire(update.adapters)?,
            residences: all_from_wire(update.residences)?,
            answers: all_from_wire(update.answers)?,
        })
    }
}

/// Leaves out a message that has only default values, so that a worker without tiers sends no bytes for them.
fn unless_default<Core: Default + PartialEq + Into<Wire>, Wire>(value: Core) -> Option<Wire> {
    (value != Core::default()).then(|| value.into())
}

impl From<Role> for wire::Role {
    fn from(role: Role) -> Self {
        match role {
            Role::Both => Self::Unspecified,
            Role::Prefill => Self::Prefill,
            Role::Decode => Self::Decode,
        }
    }
}

impl From<wire::Role> for Role {
    fn from(role: wire::Role) -> Self {
        match role {
            wire::Role::Unspecified => Self::Both,
            wire::Role::Prefill => Self::Prefill,
            wire::Role::Decode => Self::Decode,
        }
    }
}

impl From<ModelCard> for wire::ModelCard {
    fn from(card: ModelCard) -> Self {
        let reasoning = wire::ReasoningFormat::from(card.format.reasoning);
        let tools = wire::ToolFormat::from(card.format.tools);
        let reasoning_is_later = reasoning > wire::ReasoningFormat::Harmony;
        let tools_are_later = tools > wire::ToolFormat::Harmony;
        Self {
            name: card.name,
            architecture: card.architecture,
            revision: card.revision,
            context_length: card.context_length,
            vocab_size: card.vocab_size,
            eos: numbers(&card.eos),
            defaults: Some(card.defaults.into()),
            reasoning_format: if reasoning_is_later { 0 } else { reasoning.into() },
            later_reasoning_format: if reasoning_is_later { reasoning.into() } else { 0 },
            tool_format: if tools_are_later { 0 } else { tools.into() },
            later_tool_format: if tools_are_later { tools.into() } else { 0 },
            diffusion: card.diffusion.map(Into::into),
            kind: wire::ModelKind::from(card.kind).into(),
            is_encoder: card.is_encoder,
            embedding: card.embedding.map(Into::into),
            images: card.images.map(Into::into),
        }
    }
}

impl TryFrom<wire::ModelCard> for ModelCard {
    type Error = Error;

    fn try_from(card: wire::ModelCard) -> Result<Self> {
        let reasoning: wire::ReasoningFormat =
            required(card.reasoning_format.try_into().ok(), "reasoning_format")?;
        let tools: wire::ToolFormat = required(card.tool_format.try_into().ok(), "tool_format")?;
        // At most one field of each pair is set.
        let reasoning = reasoning.max(card.later_reasoning_format());
        let tools = tools.max(card.later_tool_format());
        Ok(Self {
            kind: card.kind().into(),
            name: card.name,
            architecture: card.architecture,
            revision: card.revision,
            context_length: card.context_length,
            vocab_size: card.vocab_size,
            eos: tokens(card.eos),
            defaults: card.defaults.unwrap_or_default().into(),
            format: OutputFormat { reasoning: reasoning.into(), tools: tools.into() },
            diffusion: card.diffusion.map(Into::into),
            is_encoder: card.is_encoder,
            embedding: card.embedding.map(Into::into),
            images: card.images.and_then(image_card),
        })
    }
}

impl From<Capacity> for wire::Capacity {
    fn from(Capacity { page_tokens, pages, slots, step_tokens }: Capacity) -> Self {
        Self { page_tokens, pages, slots, step_tokens, pool_pages: None }
    }
}

impl From<wire::Capacity> for Capacity {
    fn from(wire::Capacity { page_tokens, pages, slots, step_tokens, pool_pages }: wire::Capacity) -> Self {
        Self { page_tokens, pages: pool_pages.unwrap_or(pages), slots, step_tokens }
    }
}

impl From<Load> for wire::Load {
    fn from(load: Load) -> Self {
        Self {
            classes: load.classes.map(Into::into).into(),
            used_pages: load.used_pages,
            cached_pages: load.cached_pages,
            preemptions: load.preemptions,
            cost: Some(load.cost.into()),
            step_seconds: load.step_seconds,
            pool_used_pages: None,
            pool_cached_pages: None,
            tier_pages: unless_default(load.tier_pages),
            copy_rates: unless_default(load.copy_rates),
            encoder_cost: unless_default(load.encoder_cost),
        }
    }
}

impl From<wire::Load> for Load {
    fn from(load: wire::Load) -> Self {
        Self {
            classes: std::array::from_fn(|class| load.classes.get(class).copied().unwrap_or_default().into()),
            used_pages: load.pool_used_pages.unwrap_or(load.used_pages),
            cached_pages: load.pool_cached_pages.unwrap_or(load.cached_pages),
            preemptions: load.preemptions,
            cost: load.cost.unwrap_or_default().into(),
            step_seconds: load.step_seconds,
            tier_pages: load.tier_pages.unwrap_or_default().into(),
            copy_rates: load.copy_rates.unwrap_or_default().into(),
            encoder_cost: load.encoder_cost.unwrap_or_default().into(),
        }
    }
}

impl From<StepCost> for wire::StepCost {
    fn from(cost: StepCost) -> Self {
        let StepCost { per_step, other_experts, per_row, per_token, per_output, wide, narrow } = cost;
        let AttentionCost { per_context, per_pair, window } = wide;
        Self {
            per_step,
            per_row,
            per_token,
            per_output,
            per_context,
            per_pair,
            window,
            narrow: narrow.map(Into::into),
            other_experts: other_experts.map(Into::into),
        }
    }
}

impl From<wire::StepCost> for StepCost {
    fn from(cost: wire::StepCost) -> Self {
        let wire::StepCost {
            per_step,
            per_row,
            per_token,
            per_output,
            per_context,
            per_pair,
            window,
            narrow,
            other_experts,
        } = cost;
        let wide = AttentionCost { per_context, per_pair, window };
        Self {
            per_step,
            per_row,
            per_token,
            per_output,
            wide,
            narrow: narrow.map(Into::into),
            other_experts: other_experts.map(Into::into),
        }
    }
}

/// Converts a format both ways. Its values have the same names on the wire, where `None` is unspecified.
macro_rules! mirror_format {
    ($format:ident { $($value:ident),* }) => {
        impl From<$format> for wire::$format {
            fn from(format: $format) -> Self {
                match format {
                    $format::None => Self::Unspecified,
                    $($format::$value => Self::$value,)*
                }
            }
        }

        impl From<wire::$format> for $format {
            fn from(format: wire::$format) -> Self {
                match format {
                    wire::$format::Unspecified => Self::None,
                    $(wire::$format::$value => Self::$value,)*
                }
            }
        }
    };
}

mirror_format! { ReasoningFormat { ThinkTags, Harmony, Mistral, Gemma4 } }
mirror_format! {
    ToolFormat {
        Hermes, Llama3, Mistral, Harmony, Granite, Phi4, Nemotron, Qwen3Coder, Glm, Minimax, DeepseekV3,
        DeepseekV31, DeepseekV32, DeepseekV4, Kimi, Gemma4, Olmo3, Lfm2, Pythonic
    }
}

mirror! {
    ModelDefaults, wire::ModelDefaults { temperature, top_k, top_p, min_p, repetition_penalty, max_new_tokens }
    BlockDiffusion, wire::BlockDiffusion { block_size; mask_token: mask_token.0, TokenId(mask_token) }
    Backlog, wire::Backlog { running, waiting, blocked, prefill_seconds, context_tokens }
    TierPages, wire::TierPages { host, disk }
    CopyRates, wire::CopyRates { host, disk, peer, adapter }
    OtherExperts, wire::OtherExperts { total, token_share }
    AttentionCost, wire::AttentionCost { per_context, per_pair, window }
}
