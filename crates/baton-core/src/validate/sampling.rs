//! Checks the ranges of the sampling settings.

use crate::error::require;
use crate::{Dry, Filters, ModelCard, Result, Sampling};

impl Sampling {
    pub(crate) fn check(&self, card: &ModelCard) -> Result<()> {
        let Self { repetition_penalty, lz_penalty, .. } = *self;
        self.filters().check()?;
        check_number("repetition_penalty", repetition_penalty, repetition_penalty > 0.0, "above 0")?;
        check_number("lz_penalty", lz_penalty, lz_penalty >= 0.0, "at least 0")?;
        for (field, value) in
            [("frequency_penalty", self.frequency_penalty), ("presence_penalty", self.presence_penalty)]
        {
            check_number(field, value, value.abs() <= 2.0, "from -2 to 2")?;
        }
        if let Some(Dry { multiplier, base, allowed_length, .. }) = self.dry {
            check_number("dry.multiplier", multiplier, multiplier >= 0.0, "at least 0")?;
            check_number("dry.base", base, base >= 1.0, "at least 1")?;
            require!(allowed_length >= 1, "dry.allowed_length is 0; it must be at least 1");
        }
        card.check_tokens("bad_words", self.banned_runs.iter().flatten().copied())?;
        card.check_tokens("allowed_token_ids", self.allowed_tokens.iter().copied())?;
        card.check_tokens("logit_bias", self.logit_bias.iter().map(|&(token, _)| token))?;
        for &(token, bias) in &self.logit_bias {
            require!(
                bias.abs() <= 100.0,
                "logit_bias of token {token} is {bias}; it must be from -100 to 100"
            );
        }
        require!(
            self.logit_bias.is_sorted_by(|a, b| a.0 < b.0),
            "logit_bias must name each token once, in rising order"
        );
        Ok(())
    }
}

impl Filters {
    pub(crate) fn check(self) -> Result<()> {
        let Self { temperature, top_p, min_p, .. } = self;
        check_number("temperature", temperature, temperature >= 0.0, "at least 0")?;
        check_number("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "from 0 to 1")?;
        check_number("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")
    }
}

fn check_number(field: &str, value: f32, in_range: bool, range: &str) -> Result<()> {
    require!(value.is_finite(), "{field} is {value}; it must be a finite number, {range}");
    require!(in_range, "{field} is {value}; it must be {range}");
    Ok(())
}
