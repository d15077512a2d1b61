//! A request's budget for following its grammar, and one choice's share of it.
//!
//! Budget and usage are counts, never times, and a choice is charged only for its own parser. So a choice meets its
//! limit at the same token on every worker, whatever else runs there.

use baton_core::{Error, Result};

/// How much the parsers of a request's choices may grow in all. If a worker cannot hold that much at once, the
/// choices take turns, so only [`MOST_CHOICE_BYTES`] must fit.
const REQUEST_BYTES: usize = 512 << 20;
const MOST_CHOICE_BYTES: usize = 64 << 20;
/// The work that those parsers may do in all, in units of about a nanosecond.
const REQUEST_WORK: u64 = 1 << 30;
/// Each token raises its choice's limits by these amounts, so that an ordinary grammar allows long output.
const BYTES_PER_TOKEN: usize = 16 << 10;
const WORK_PER_TOKEN: u64 = 1 << 20;

/// What one choice's parser has used since the start of its output.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    pub(super) tokens: usize,
    pub(super) bytes: usize,
    pub(super) work: u64,
    /// The work of the newest mask.
    pub(super) last_work: u64,
}

/// One choice's share.
#[derive(Clone, Copy)]
pub(super) struct GrammarQuota {
    /// The number of the request's choices. It includes those that have ended, so that a hand-off changes no share.
    pub(super) choices: usize,
}

impl GrammarQuota {
    pub(super) fn check(self, usage: Usage) -> Result<()> {
        let most_bytes = MOST_CHOICE_BYTES.min(REQUEST_BYTES / self.choices + BYTES_PER_TOKEN * usage.tokens);
        let most_work = REQUEST_WORK / self.choices as u64 + WORK_PER_TOKEN * usage.tokens as u64;
        let excess = if usage.bytes > most_bytes {
            format!("{} KiB of memory, and a choice may use {} KiB", usage.bytes >> 10, most_bytes >> 10)
        } else if usage.work > most_work {
            format!("{} units of work, and a choice may use {most_work}", usage.work)
        } else {
            return Ok(());
        };
        let advice = match self.choices {
            1 => "simplify it".to_owned(),
            choices => format!("simplify it, or lower n: its {choices} choices share one budget"),
        };
        let tokens = usage.tokens;
        Err(Error::invalid(format!(
            "the grammar is too costly: after {tokens} tokens it needs {excess}; {advice}"
        )))
    }
}
