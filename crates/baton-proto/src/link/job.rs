//! Jobs on the wire.

use baton_core::{
    Constraint, Diffusion, Dry, Error, Filters, Generation, JobSpec, PageHash, Priority, Remasking, Result,
    Sampling, Scoring, Stopping, Task, TokenId, Tool, ToolChoice, ToolUse,
};

use super::wire::diffusion::Remasking as WireRemasking;
use super::wire::generation::Constraint as WireConstraint;
use super::wire::job::Task as WireTask;
use super::{all_from_wire, all_to_wire, numbers, required, tokens, wire};

impl From<&JobSpec> for wire::Job {
    fn from(JobSpec { prompt, media, cache_root, adapter, priority, task }: &JobSpec) -> Self {
        let task = match *task {
            Task::Generate(ref generation) => WireTask::Generate(Box::new((**generation).clone().into())),
            Task::Score(scoring) => WireTask::Score(scoring.into()),
            Task::Embed(pooling) => WireTask::Embed(pooling.into()),
            Task::Rerank { second_segment } => WireTask::Rerank(wire::Reranking { second_segment }),
        };
        Self {
            prompt: numbers(prompt),
            media: all_to_wire(media.clone()),
            cache_root: cache_root.0.into(),
            adapter: adapter.clone().map(Into::into),
            priority: *priority as u32,
            task: Some(task),
        }
    }
}

impl TryFrom<wire::Job> for JobSpec {
    type Error = Error;

    fn try_from(job: wire::Job) -> Result<Self> {
        let task = match required(job.task, "task")? {
            WireTask::Generate(generation) => Task::Generate(Box::new((*generation).try_into()?)),
            WireTask::Score(scoring) => Task::Score(scoring.into()),
            WireTask::Embed(pooling) => Task::Embed(pooling.into()),
            WireTask::Rerank(wire::Reranking { second_segment }) => Task::Rerank { second_segment },
        };
        Ok(Self {
            prompt: tokens(job.prompt),
            media: all_from_wire(job.media)?,
            cache_root: PageHash(required(job.cache_root.try_into().ok(), "cache_root")?),
            adapter: job.adapter.map(TryInto::try_into).transpose()?,
            priority: *required(Priority::ALL.get(job.priority as usize), "priority")?,
            task,
        })
    }
}

impl From<Generation> for wire::Generation {
    fn from(generation: Generation) -> Self {
        let choice = |given: &Option<Vec<TokenId>>| wire::Choice {
            given: numbers(given.as_deref().unwrap_or_default()),
            ended: given.is_none(),
        };
        Self {
            choices: generation.choices.iter().map(choice).collect(),
            sampling: Some(generation.sampling.into()),
            stopping: Some(generation.stopping.into()),
            logprobs: generation.logprobs,
            processed_logprobs: generation.processed_logprobs,
            constraint: generation.constraint.map(|constraint| match constraint {
                Constraint::JsonSchema(text) => WireConstraint::JsonSchema(text),
                Constraint::Regex(text) => WireConstraint::Regex(text),
                Constraint::Lark(text) => WireConstraint::Lark(text),
            }),
            tools: generation.tools.map(Into::into),
            reasoning_open: generation.reasoning_open,
            thinking_budget: generation.thinking_budget,
            keep_special_tokens: generation.keep_special_tokens,
            diffusion: generation.diffusion.map(Into::into),
        }
    }
}

impl TryFrom<wire::Generation> for Generation {
    type Error = Error;

    fn try_from(generation: wire::Generation) -> Result<Self> {
        let choice = |choice: wire::Choice| (!choice.ended).then(|| tokens(choice.given));
        Ok(Self {
            choices: generation.choices.into_iter().map(choice).collect(),
            sampling: required(generation.sampling, "sampling")?.into(),
            stopping: required(generation.stopping, "stopping")?.into(),
            logprobs: generation.logprobs,
            processed_logprobs: generation.processed_logprobs,
            constraint: generation.constraint.map(|constraint| match constraint {
                WireConstraint::JsonSchema(text) => Constraint::JsonSchema(text),
                WireConstraint::Regex(text) => Constraint::Regex(text),
                WireConstraint::Lark(text) => Constraint::Lark(text),
            }),
            tools: generation.tools.map(Into::into),
            reasoning_open: generation.reasoning_open,
            thinking_budget: generation.thinking_budget,
            keep_special_tokens: generation.keep_special_tokens,
            diffusion: generation.diffusion.map(TryInto::try_into).transpose()?,
        })
    }
}

mirror! {
    Sampling, wire::Sampling {
        temperature, top_k, top_p, min_p, seed, repetition_penalty, frequency_penalty, presence_penalty,
        lz_penalty, adaptive;
        dry: dry.map(Into::into), dry.map(Into::into);
        logit_bias:
            logit_bias.into_iter().map(|(token, bias)| wire::Bias { token_id: token.0, bias }).collect(),
            logit_bias.into_iter().map(|entry| (TokenId(entry.token_id), entry.bias)).collect();
        banned_runs:
            banned_runs.iter().map(|run| wire::TokenRun { tokens: numbers(run) }).collect(),
            banned_runs.into_iter().map(|run| tokens(run.tokens)).collect();
        allowed_tokens: numbers(&allowed_tokens), tokens(allowed_tokens)
    }
    Scoring, wire::Scoring {
        first_position, top_logprobs, raw_logits;
        processed: processed.map(Into::into), processed.map(Into::into)
    }
    Filters, wire::Filters { temperature, top_k, top_p, min_p }
    Dry, wire::Dry { multiplier, base, allowed_length, sequence_breakers }
    Stopping, wire::Stopping {
        max_tokens, context_limit, min_tokens, strings, ignore_eos, on_repetition;
        tokens: numbers(&tokens), super::tokens(tokens)
    }
    Tool, wire::Tool { name, parameters }
}

impl From<ToolUse> for wire::ToolUse {
    fn from(ToolUse { tools, choice, single_call, strict, described }: ToolUse) -> Self {
        let required = match choice {
            ToolChoice::Auto => None,
            ToolChoice::Required => Some(String::new()),
            ToolChoice::Named(name) => Some(name),
        };
        Self { tools: tools.into_iter().map(Into::into).collect(), required, single_call, strict, described }
    }
}

impl From<wire::ToolUse> for ToolUse {
    fn from(wire::ToolUse { tools, required, single_call, strict, described }: wire::ToolUse) -> Self {
        let choice = match required {
            None => ToolChoice::Auto,
            Some(name) if name.is_empty() => ToolChoice::Required,
            Some(name) => ToolChoice::Named(name),
        };
        Self { tools: tools.into_iter().map(Into::into).collect(), choice, single_call, strict, described }
    }
}

impl From<Diffusion> for wire::Diffusion {
    fn from(
        Diffusion { block_length, denoising_steps, remasking, mask_token, unmask_steps }: Diffusion,
    ) -> Self {
        let remasking = Some(match remasking {
            Remasking::Sequential => WireRemasking::Sequential(true),
            Remasking::Static => WireRemasking::MostConfident(true),
            Remasking::Dynamic(threshold) => WireRemasking::Dynamic(threshold),
            Remasking::EntropyBounded(threshold) => WireRemasking::EntropyBounded(threshold),
            Remasking::Random => WireRemasking::Random(true),
        });
        let given = unmask_steps.into_iter().map(|steps| wire::UnmaskSteps { steps }).collect();
        Self { block_length, denoising_steps, remasking, mask_token_id: mask_token.0, given }
    }
}

impl TryFrom<wire::Diffusion> for Diffusion {
    type Error = Error;

    fn try_from(diffusion: wire::Diffusion) -> Result<Self> {
        let wire::Diffusion { block_length, denoising_steps, remasking, mask_token_id, given } = diffusion;
        let remasking = match required(remasking, "remasking")? {
            WireRemasking::Sequential(_) => Remasking::Sequential,
            WireRemasking::MostConfident(_) => Remasking::Static,
            WireRemasking::Dynamic(threshold) => Remasking::Dynamic(threshold),
            WireRemasking::EntropyBounded(threshold) => Remasking::EntropyBounded(threshold),
            WireRemasking::Random(_) => Remasking::Random,
        };
        let unmask_steps = given.into_iter().map(|choice| choice.steps).collect();
        Ok(Self {
            block_length,
            denoising_steps,
            remasking,
            mask_token: TokenId(mask_token_id),
            unmask_steps,
        })
    }
}
