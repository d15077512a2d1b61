//! The rules of one choice.

use std::sync::Arc;

use baton_core::{
    Draw, Ending, Error, Generation, LogitEdit, MaskTask, NoiseKey, Reason, Result, Rules, Sampling, TokenId,
};
use baton_text::{Delta, Output, Phase, ReasoningTags, Tag};

use crate::grammar::{Guide, Mask};
use crate::model_info::ModelInfo;
use crate::penalties::Penalties;
use crate::processor::Processors;
use crate::thinking_budget::ThinkingBudget;
use crate::{JobRules, Logits, loops, restrictions};

/// How many copies of a draw exist at once on its way to the device.
const DRAW_COPIES: usize = 3;
/// Adaptive sampling uses at most this temperature inside a tool call.
const TOOL_CALL_TEMPERATURE: f32 = 0.3;
/// Adaptive sampling multiplies the temperature by this under a grammar.
const GRAMMAR_TEMPERATURE_FACTOR: f32 = 0.6;
/// Adaptive sampling takes the likeliest token if it has at least this probability.
const GREEDY_PROBABILITY: f32 = 0.9;

pub(crate) struct ChoiceRules {
    model: Arc<ModelInfo>,
    generation: Arc<Generation>,
    index: u32,
    prompt_length: usize,
    /// The output so far.
    tokens: Vec<TokenId>,
    output: Output,
    /// The text that the newest token released.
    delta: Delta,
    penalties: Penalties,
    processors: Processors,
    guide: Option<Guide>,
    /// See [`restrictions::base_mask`].
    base_mask: Arc<[u32]>,
    budget: Option<ThinkingBudget>,
    /// The token that opens a tool call, which is masked inside reasoning.
    call_token: Option<TokenId>,
    /// The tokens that open and close reasoning, which are masked once it has ended.
    think_tokens: Vec<TokenId>,
}

impl ChoiceRules {
    pub(crate) fn new(plan: &JobRules, index: u32) -> Result<Self> {
        let JobRules { model_rules, prompt, generation, .. } = plan;
        let ModelInfo { text, card, vocab_size, .. } = &*model_rules.model;
        let token = |tag: Tag| tag.token(text.tokenizer()).filter(|token| token.0 < *vocab_size);
        let format = generation.format(card.format);
        let is_harmony = Tag::is_harmony(format);
        let think_tags = ReasoningTags::of(format).into_iter().flat_map(ReasoningTags::pair);
        let closing =
            || ThinkingBudget::closing(format, generation.tools.is_none() && plan.grammar.is_none());
        Ok(Self {
            model: Arc::clone(&model_rules.model),
            generation: Arc::clone(generation),
            index,
            prompt_length: prompt.len(),
            tokens: Vec::new(),
            output: plan.outputs.start(index),
            delta: Delta::default(),
            penalties: plan.penalties.clone(),
            processors: Processors::start(&model_rules.processors, prompt, index)?,
            guide: plan.grammar.as_ref().map(|grammar| Guide::new(grammar, plan.choices)),
            base_mask: Arc::clone(&plan.base_mask),
            budget: generation
                .thinking_budget
                .map(|limit| ThinkingBudget::new(limit, &closing(), text.tokenizer())),
            call_token: if is_harmony { Some(Tag::CALL) } else { Tag::opening_call(format.tools) }
                .and_then(token),
            think_tokens: think_tags.filter_map(token).collect(),
        })
    }

    pub(crate) fn has_processors(&self) -> bool {
        !self.processors.is_empty()
    }

    fn is_below_minimum(&self) -> bool {
        self.tokens.len() < self.generation.stopping.min_tokens as usize
    }

    fn is_guided(&self) -> bool {
        self.guide.as_ref().is_some_and(|guide| guide.applies(&self.output))
    }

    fn forced_token(&self) -> Option<TokenId> {
        self.budget.as_ref()?.forced(&self.output)
    }

    /// The tokens that may not come next, whatever a grammar says.
    fn forbidden_tokens(&self) -> impl Iterator<Item = TokenId> {
        fn when(condition: bool, tokens: &[TokenId]) -> impl Iterator<Item = TokenId> {
            if condition { tokens } else { &[] }.iter().copied()
        }
        let stopping = &self.generation.stopping;
        // Set if there is a grammar, but it does not apply until reasoning has ended.
        let waiting_guide = self.guide.as_ref().filter(|_| !self.is_guided());
        let must_go_on = self.is_below_minimum() || waiting_guide.is_some_and(Guide::needs_answer);
        when(must_go_on && !stopping.ignore_eos, &self.model.end_tokens)
            .chain(when(self.is_below_minimum(), &stopping.tokens))
            .chain(when(self.output.phase() == Phase::Reasoning, self.call_token.as_slice()))
            .chain(when(self.output.has_closed_reasoning(), &self.think_tokens))
            .chain(waiting_guide.into_iter().flat_map(|guide| guide.tokens_past_reasoning(&self.output)))
            .chain(restrictions::banned_next(&self.generation.sampling, &self.tokens))
            // Block diffusion draws a whole block before any of it is accepted, so none of these rules can hold.
            .filter(|_| self.generation.diffusion.is_none())
    }

    /// Fills `words` with the bitmask of the tokens that may come next, while a grammar applies.
    fn guided_mask(&mut self, words: &mut Vec<u32>) -> Result<()> {
        let Some(guide) = &mut self.guide else { return Ok(()) };
        let mut mask = Mask(words);
        let can_end = guide.fill(&mut mask, &self.output)?;
        let must_end = mask.is_empty();
        if must_end || can_end && !self.generation.stopping.ignore_eos {
            for &token in &self.model.end_tokens {
                mask.allow(token);
            }
        }
        if let Some(token) = self.forced_token().filter(|&token| mask.allows(token)) {
            mask.allow_only(token);
        } else if !must_end {
            mask.forbid_unless_last(self.forbidden_tokens());
        }
        Ok(())
    }

    /// Fills `words` with the bitmask of the tokens that may come next, for a request that bans or allows tokens
    /// while no grammar applies.
    fn restricted_mask(&self, words: &mut Vec<u32>) {
        self.base_mask[..].clone_into(words);
        Mask(words).forbid_unless_last(self.forbidden_tokens());
    }

    /// Checks that the masks allow a token, and advances the grammar by it. Returns whether the token ends the turn.
    fn check_and_advance(&mut self, token: TokenId) -> Result<bool> {
        let is_end = self.model.end_tokens.contains(&token);
        let is_guided = self.is_guided();
        let is_allowed = if token.0 >= self.model.vocab_size {
            false
        } else if is_guided && is_end {
            let mut words = Vec::new();
            self.guided_mask(&mut words)?;
            Mask(&mut words).allows(token)
        } else if let Some(guide) = self.guide.as_mut().filter(|_| is_guided) {
            guide.accept(token, &self.output)?
        } else if let Some(forced) = self.forced_token() {
            token == forced
        } else if self.generation.sampling.is_restricted() {
            let mut words = Vec::new();
            self.restricted_mask(&mut words);
            Mask(&mut words).allows(token)
        } else {
            !self.forbidden_tokens().any(|forbidden| forbidden == token)
        };
        if !is_allowed {
            let message = format!("the request's rules do not allow the token {token} here");
            return Err(Error::new(Reason::ResumeMismatch, message));
        }
        Ok(is_end && (is_guided || !self.generation.stopping.ignore_eos))
    }

    fn end_of_turn(&self) -> Ending {
        if self.output.calls_opened() > 0 { Ending::ToolCalls } else { Ending::EndOfSequence }
    }

    /// The ending, if any, after a token that is neither an end-of-sequence nor a stop token.
    fn ending(&mut self) -> Result<Option<Ending>> {
        let Generation { stopping, tools, .. } = &*self.generation;
        let has_made_its_call =
            tools.as_ref().is_some_and(|tools| tools.single_call) && self.output.calls_closed() > 0;
        // With no end-of-sequence token to draw, a finished grammar ends the choice itself.
        let is_finished = match &mut self.guide {
            Some(guide) if self.model.end_tokens.is_empty() => guide.must_end(&self.output)?,
            _ => false,
        };
        let length = self.tokens.len();
        let checks_for_loops = stopping.on_repetition && length > stopping.min_tokens as usize;
        let ending = if let Some(index) = self.output.stop_string() {
            Ending::StopString(index)
        } else if has_made_its_call || is_finished {
            self.end_of_turn()
        } else if checks_for_loops && self.output.phase() == Phase::Text && loops::is_stuck(&self.tokens) {
            Ending::Repetition
        } else if stopping.max_tokens.is_some_and(|most| length >= most as usize) {
            Ending::MaxTokens
        } else if self.prompt_length + length >= stopping.context_limit as usize {
            Ending::ContextFull
        } else {
            return Ok(None);
        };
        // What was held back as half a tag or half a character can still complete a stop string.
        self.output.flush(&mut self.delta);
        Ok(Some(self.output.stop_string().map_or(ending, Ending::StopString)))
    }

    fn temperature(&self) -> f32 {
        let Sampling { temperature, adaptive, .. } = self.generation.sampling;
        let is_free = self.guide.as_ref().is_some_and(|guide| guide.is_in_free_text(&self.output));
        let temperature = match self.output.phase() {
            _ if !adaptive || temperature < Sampling::GREEDY_BELOW => temperature,
            Phase::ToolCall => temperature.min(TOOL_CALL_TEMPERATURE),
            Phase::Text | Phase::Header if self.is_guided() && !is_free => {
                GRAMMAR_TEMPERATURE_FACTOR * temperature
            }
            _ => (temperature * loops::temperature_factor(&self.tokens)).min(f32::MAX),
        };
        if temperature < Sampling::GREEDY_BELOW { 0.0 } else { temperature }
    }
}

impl Rules for ChoiceRules {
    fn needs_logits(&self) -> bool {
        self.processors.needs_logits()
    }

    fn mask_task(&mut self) -> Option<MaskTask> {
        self.guide.as_mut()?.task()
    }

    fn is_ready(&self) -> bool {
        self.guide.as_ref().is_none_or(Guide::is_ready)
    }

    fn running_bytes(&self) -> usize {
        let edits = DRAW_COPIES * self.penalties.persistent_edits() * size_of::<LogitEdit>();
        let mask = DRAW_COPIES * size_of_val(&*self.base_mask);
        edits + mask + self.guide.as_ref().map_or(0, Guide::running_bytes)
    }

    fn suspend(&mut self) {
        if let Some(guide) = &mut self.guide {
            guide.suspend();
        }
    }

    fn prepare(&mut self, draw: &mut Draw, logits: Option<&[f32]>) -> Result<()> {
        let ModelInfo { vocab_size, ref card, .. } = *self.model;
        let Generation { sampling, logprobs, processed_logprobs, .. } = &*self.generation;
        draw.temperature = self.temperature();
        draw.top_k = sampling.top_k;
        draw.top_p = sampling.top_p;
        draw.min_p = sampling.min_p;
        draw.greedy_above = (sampling.adaptive && draw.temperature > 0.0).then_some(GREEDY_PROBABILITY);
        draw.noise =
            NoiseKey::new(sampling.seed, self.index, (self.prompt_length + self.tokens.len()) as u32);
        draw.logprobs = *logprobs;
        draw.processed_logprobs = *processed_logprobs && logprobs.is_some();
        draw.edits.first_masked = (vocab_size < card.vocab_size).then_some(TokenId(vocab_size));

        let mut edits = self.penalties.edits(&mut draw.edits.sparse);
        if !self.processors.is_empty() {
            let values = logits.filter(|_| self.needs_logits()).map(|logits| edits.applied_to(logits));
            let mut logits = Logits { edits: &mut edits, values, output: &self.tokens, vocab_size };
            self.processors.process(&mut logits)?;
        }

        if self.is_guided() {
            self.guided_mask(&mut draw.edits.allowed)?;
        } else if let Some(token) = self.forced_token() {
            draw.edits.sparse.clear();
            Mask(&mut draw.edits.allowed).allow_only(token);
        } else if self.generation.sampling.is_restricted() {
            self.restricted_mask(&mut draw.edits.allowed);
        } else {
            for token in self.forbidden_tokens() {
                edits.of(token).penalty = f32::INFINITY;
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: TokenId) -> Result<Option<Ending>> {
        if self.check_and_advance(token)? {
            return Ok(Some(self.end_of_turn()));
        }
        if !self.is_below_minimum() && self.generation.stopping.tokens.contains(&token) {
            return Ok(Some(Ending::StopToken(token)));
        }
        let was_forced = self.forced_token() == Some(token);
        self.tokens.push(token);
        self.delta.clear();
        self.output.push(token, &mut self.delta);
        if let Some(guide) = &mut self.guide {
            guide.follow(&self.output);
        }
        if let Some(budget) = &mut self.budget {
            budget.accept(was_forced, &self.delta.reasoning);
        }
        self.penalties.accept(token, self.model.text.tokenizer());
        self.processors.accept(token)?;
        self.ending()
    }

    fn forced(&mut self, tokens: &mut Vec<TokenId>) {
        if let Some(guide) = self.guide.as_mut().filter(|guide| guide.applies(&self.output)) {
            guide.forced(tokens);
        }
    }
}
