//! The share of recent prompts' tokens that were cached.

/// Each new prompt multiplies the weight of the earlier ones by this, so the rate covers the last few hundred.
const DECAY: f64 = 1.0 - 1.0 / 256.0;

#[derive(Debug, Default)]
pub(crate) struct HitRate {
    cached_tokens: f64,
    prompt_tokens: f64,
}

impl HitRate {
    pub(crate) fn count(&mut self, cached_tokens: u32, prompt_tokens: u32) {
        self.cached_tokens = DECAY * self.cached_tokens + f64::from(cached_tokens);
        self.prompt_tokens = DECAY * self.prompt_tokens + f64::from(prompt_tokens);
    }

    pub(crate) fn get(&self) -> f64 {
        self.cached_tokens / self.prompt_tokens.max(1.0)
    }
}
