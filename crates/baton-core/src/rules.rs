//! What the engine asks of a choice's sampling rules.

use crate::{Draw, Ending, Result, TokenId};

/// The rules of one choice. Their state is a function of the job and the tokens so far.
///
/// The engine calls `prepare`, then `accept`, for each token. `prepare` may come again with no
/// `accept` between, as after a preemption, and must then give the same draw.
pub trait Rules: Send {
    /// Whether `prepare` needs the raw logits, which makes the host wait for the device.
    fn needs_logits(&self) -> bool {
        false
    }

    /// Hands out the work on the next token's grammar mask, once, so that another thread can do it.
    fn mask_task(&mut self) -> Option<MaskTask> {
        None
    }

    /// False until that work is done. `prepare` would then do it, or wait for it.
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

    /// Frees that memory, as the choice must wait. Its next mask task rebuilds it from the tokens.
    fn suspend(&mut self) {}
}

/// The computing of one grammar mask. When and where it runs changes no result.
pub struct MaskTask {
    /// A guess at its cost, from the choice's earlier masks. A unit is about a nanosecond.
    pub expected_work: u64,
    /// Makes the rules ready. It does nothing if they have been dropped or suspended since.
    pub run: Box<dyn FnOnce() + Send>,
}
