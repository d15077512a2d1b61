//! What the engine asks of a choice's sampling rules.

use crate::{Draw, Ending, Result, TokenId};

/// The sampling rules of one choice: how to draw its next token, and when it ends. Their state is a function of the
/// job and the tokens so far.
///
/// The engine calls `prepare`, then `accept`, for each token. `prepare` may come again with no
/// `accept` between, as after a preemption, and must then give the same draw.
pub trait Rules: Send {
    /// Whether `prepare` needs the raw logits, which makes the host wait for the device.
    fn needs_logits(&self) -> bool {
        false
    }

    /// Returns the task that computes the next token's grammar mask, so that another thread can run it. Each task is
    /// returned only once.
    fn mask_task(&mut self) -> Option<MaskTask> {
        None
    }

    /// Whether the next token's mask is known. If it is not, `prepare` computes the mask or waits for its task.
    fn is_ready(&self) -> bool {
        true
    }

    /// Fills in `draw`, which holds the default, for the next token.
    fn prepare(&mut self, draw: &mut Draw, logits: Option<&[f32]>) -> Result<()>;

    /// Adds the tokens that are likely to come next because a grammar leaves no other text. They
    /// serve as drafts, so they change no result.
    fn forced(&mut self, _tokens: &mut Vec<TokenId>) {}

    /// Takes the next token, and says whether it is the last.
    fn accept(&mut self, token: TokenId) -> Result<Option<Ending>>;

    /// The host memory that the choice takes while it runs, beyond what it shares with other choices.
    /// It stays the same while the choice is suspended, since running again takes as much.
    fn running_bytes(&self) -> usize {
        0
    }

    /// Frees the memory that [`Self::running_bytes`] counts, because the choice must wait. The next mask task
    /// rebuilds it from the tokens.
    fn suspend(&mut self) {}
}

/// The work of computing one grammar mask. When and where it runs changes no result.
pub struct MaskTask {
    /// A guess at its cost, from the choice's earlier masks. A unit is about a nanosecond.
    pub expected_work: u64,
    /// Computes the mask. It does nothing if the rules have since been dropped or suspended.
    pub run: Box<dyn FnOnce() + Send>,
}
