//! The draws with which a Score job repeats the processed log-probs of a generation.

use std::collections::BTreeMap;

use baton_core::{
    Draw, Error, Filters, Generation, Job, NoiseKey, Result, Rules, Sampling, Scoring, Stopping, Task,
    TokenId,
};
use baton_text::ReasoningTags;

use crate::ModelRules;
use crate::choice::ChoiceRules;

impl ModelRules {
    /// For a Score job with processed log-probs, the draws that a generation with the same filters would make. Each
    /// applies from its position until the next. Other jobs get none. The time that this takes grows with the prompt,
    /// so call it off the step loop.
    ///
    /// Even a generation with only filters masks some tokens, and which ones depends on its reasoning. So its rules
    /// are run over the scored tokens, and start afresh wherever a turn ends.
    pub fn score_draws(&self, job: &Job) -> Result<BTreeMap<usize, Draw>> {
        let mut draws = BTreeMap::new();
        let Task::Score(Scoring { first_position, processed: Some(filters), .. }) = job.task else {
            return Ok(draws);
        };
        let tokens = &job.prompt;
        let first = first_position.max(1) as usize;
        let start = self.end_of_reasoning(&tokens[..first]).unwrap_or(first);
        let mut rules = self.plain_rules(&tokens[..start], filters)?;
        let mut draw = Draw::default();
        for position in start..=tokens.len() {
            draw.reset();
            rules.prepare(&mut draw, None)?;
            draw.noise = NoiseKey::default();
            if draws.last_key_value().is_none_or(|(_, last)| *last != draw) {
                draws.insert(position, draw.clone());
            }
            if let Some(&token) = tokens.get(position)
                && !matches!(rules.accept(token), Ok(None))
            {
                rules = self.plain_rules(&[token], filters)?;
            }
        }
        Ok(draws)
    }

    /// The position after the tag that closed the last turn's reasoning, if it has one. A long text is scored in
    /// windows, and rules that started in the middle of an answer would not know of that reasoning.
    fn end_of_reasoning(&self, tokens: &[TokenId]) -> Option<usize> {
        let [_, close] = ReasoningTags::of(self.model.card.format)?.pair();
        let close = close.token(self.model.text.tokenizer())?;
        let last =
            tokens.iter().rposition(|token| *token == close || self.model.end_tokens.contains(token))?;
        (tokens[last] == close).then_some(last + 1)
    }

    fn plain_rules(&self, prompt: &[TokenId], filters: Filters) -> Result<ChoiceRules> {
        let Filters { temperature, top_k, top_p, min_p } = filters;
        let generation = Generation {
            sampling: Sampling { temperature, top_k, top_p, min_p, ..Sampling::default() },
            stopping: Stopping { context_limit: u32::MAX, ..Stopping::default() },
            logprobs: Some(0),
            processed_logprobs: true,
            reasoning_open: self.model.text.leaves_reasoning_open(prompt, self.model.card.format),
            ..Generation::default()
        };
        let rules = ChoiceRules::new(&self.plan_for(prompt, &generation)?, 0)?;
        if rules.has_processors() {
            return Err(Error::invalid(
                "Score has no processed_logprobs on a worker with a custom logit processor; take them from Generate",
            ));
        }
        Ok(rules)
    }
}
