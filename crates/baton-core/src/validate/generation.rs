//! Checks a generation's choices, endings, grammar and tools, and the settings that exclude one another.

use crate::error::require;
use crate::{
    Error, Generation, MAX_CHOICES, MAX_GRAMMAR_BYTES, ModelCard, Result, Stopping, Tool, ToolChoice, ToolUse,
};

impl Generation {
    pub(crate) fn check(&self, card: &ModelCard) -> Result<()> {
        let choices = self.choices.len();
        require!(
            (1..=MAX_CHOICES as usize).contains(&choices),
            "n or best_of is {choices}; it must be from 1 to {MAX_CHOICES}"
        );
        for (_, given) in self.running_choices() {
            card.check_tokens("resume", given.iter().copied())?;
        }
        self.sampling.check(card)?;
        if self.processed_logprobs {
            require!(
                !self.sampling.adaptive,
                "processed_logprobs does not go with adaptive sampling, which may take a token without drawing it"
            );
            require!(
                card.diffusion.is_none(),
                "processed_logprobs does not apply to a block-diffusion model, which keeps only its surest draws"
            );
        }
        self.stopping.check(card)?;
        let may_end_at_any_time = |tools: &ToolUse| tools.single_call && tools.choice == ToolChoice::Auto;
        require!(
            self.stopping.min_tokens == 0 || !self.tools.as_ref().is_some_and(may_end_at_any_time),
            "min_tokens cannot hold with chat.single_tool_call, which ends the turn at the first call; unset one"
        );
        require!(
            self.sampling.allowed_tokens.is_empty() || !self.has_grammar(),
            "allowed_token_ids cannot hold with a grammar, which a required or strict tool also has; leave one out"
        );
        match (&self.diffusion, card.diffusion) {
            (Some(diffusion), Some(model)) => diffusion.check(self, model)?,
            (None, None) => {}
            _ => {
                return Err(Error::invalid(
                    "diffusion must be set for a block-diffusion model, and for no other",
                ));
            }
        }
        if let Some(constraint) = &self.constraint {
            check_grammar_size(constraint.field(), constraint.source().len())?;
        }
        self.tools.as_ref().map_or(Ok(()), ToolUse::check)
    }
}

impl Stopping {
    fn check(&self, card: &ModelCard) -> Result<()> {
        let Self { min_tokens, context_limit, .. } = *self;
        if let Some(max_tokens) = self.max_tokens {
            require!(max_tokens > 0, "max_tokens is 0; it must be at least 1");
            require!(
                min_tokens <= max_tokens,
                "min_tokens is {min_tokens}; it must be at most max_tokens, which is {max_tokens}"
            );
        }
        require!(
            context_limit <= card.context_length,
            "the context limit is {context_limit}; the model's context is {}",
            card.context_length
        );
        require!(!self.strings.iter().any(String::is_empty), "stop holds an empty string; leave it out");
        card.check_tokens("stop_token_ids", self.tokens.iter().copied())
    }
}

impl ToolUse {
    fn check(&self) -> Result<()> {
        require!(!self.tools.is_empty(), "chat.tools is empty, so there is no tool to call");
        let mut names = std::collections::HashSet::new();
        for Tool { name, .. } in &self.tools {
            require!(!name.is_empty(), "chat.tools holds a tool with no name");
            require!(names.insert(name), "chat.tools holds two tools named {name:?}");
        }
        if let ToolChoice::Named(name) = &self.choice {
            require!(names.contains(name), "chat.tool_name is {name:?}; it must be one of chat.tools");
        }
        let bytes = self.in_grammar().map(|tool| tool.parameters.len()).sum();
        check_grammar_size("chat.tools[].parameters, where they are enforced,", bytes)
    }
}

fn check_grammar_size(field: &str, bytes: usize) -> Result<()> {
    require!(bytes <= MAX_GRAMMAR_BYTES, "{field} has {bytes} bytes; the limit is {MAX_GRAMMAR_BYTES}");
    Ok(())
}
