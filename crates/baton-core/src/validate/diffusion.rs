//! Checks the settings of block diffusion.

use crate::error::require;
use crate::{
    BlockDiffusion, Diffusion, Error, Generation, MAX_BLOCK_LENGTH, Remasking, Result, TokenId, ToolChoice,
};

impl Diffusion {
    pub(crate) fn check(&self, generation: &Generation, model: BlockDiffusion) -> Result<()> {
        let Self { block_length, denoising_steps, mask_token, .. } = *self;
        require!(
            MAX_BLOCK_LENGTH.is_multiple_of(block_length),
            "diffusion.block_length is {block_length}; it must divide {MAX_BLOCK_LENGTH}, the page size"
        );
        require!(denoising_steps > 0, "diffusion.denoising_steps is 0; it must be at least 1");
        require!(mask_token == model.mask_token, "the mask token is {mask_token}, which is not this model's");
        require!(
            !generation.sampling.allowed_tokens.contains(&mask_token),
            "allowed_token_ids holds the mask token {mask_token}, which is never output"
        );
        match self.remasking {
            Remasking::Dynamic(threshold) => {
                require!(
                    (0.0..=1.0).contains(&threshold),
                    "diffusion.threshold is {threshold}; as a confidence it must be from 0 to 1"
                );
            }
            Remasking::EntropyBounded(threshold) => {
                require!(
                    threshold.is_finite() && threshold >= 0.0,
                    "diffusion.threshold is {threshold}; as an entropy it must be a finite number, at least 0"
                );
            }
            Remasking::Sequential | Remasking::Static | Remasking::Random => {}
        }
        for (choice, given) in generation.running_choices() {
            self.check_given(choice, given)?;
        }
        refuse_token_by_token_settings(generation)
    }

    fn check_given(&self, choice: u32, given: &[TokenId]) -> Result<()> {
        let steps = self.given_steps(choice);
        let count = given.len();
        require!(
            steps.len() == count,
            "resume.choices[{choice}] has {count} tokens and {} unmask_steps; give the step that came with each token",
            steps.len()
        );
        require!(
            !given.contains(&self.mask_token),
            "resume.choices[{choice}] holds the mask token, which is never output"
        );
        // Every pass reveals at least one token, so the number of a token's pass is at most the number of tokens up to
        // the end of its block.
        let is_possible = |&(place, &step): &(usize, &u32)| {
            (1..=place + self.block_length as usize).contains(&(step as usize))
        };
        match steps.iter().enumerate().find(|entry| !is_possible(entry)) {
            None => Ok(()),
            Some((place, step)) => Err(Error::invalid(format!(
                "resume.choices[{choice}].unmask_steps[{place}] is {step}; give the step that came with that token"
            ))),
        }
    }
}

/// Refuses the settings that decide a token from the tokens before it, since a block's tokens are not drawn in order.
fn refuse_token_by_token_settings(generation: &Generation) -> Result<()> {
    let Generation { sampling, stopping, constraint, tools, thinking_budget, .. } = generation;
    let tool_choice = tools.as_ref().map(|tools| &tools.choice);
    let settings = [
        ("constraint", constraint.is_some()),
        ("chat.tool_choice", matches!(tool_choice, Some(ToolChoice::Required))),
        ("chat.tool_name", matches!(tool_choice, Some(ToolChoice::Named(_)))),
        ("chat.tools[].strict or chat.allowed_tools", tools.as_ref().is_some_and(|tools| tools.strict)),
        ("sampling.bad_words", !sampling.banned_runs.is_empty()),
        ("chat.thinking_budget", thinking_budget.is_some()),
        ("min_tokens", stopping.min_tokens > 0),
        ("sampling.repetition_penalty", sampling.repetition_penalty != 1.0),
        ("sampling.frequency_penalty", sampling.frequency_penalty != 0.0),
        ("sampling.presence_penalty", sampling.presence_penalty != 0.0),
        ("sampling.lz_penalty", sampling.lz_penalty != 0.0),
        ("sampling.dry", sampling.dry.as_ref().is_some_and(|dry| dry.multiplier != 0.0)),
        ("sampling.adaptive", sampling.adaptive),
    ];
    match settings.into_iter().find(|&(_, is_set)| is_set) {
        None => Ok(()),
        Some((field, _)) => Err(Error::invalid(format!(
            "{field} is set, but a block-diffusion model does not write its tokens in order; leave it out"
        ))),
    }
}
