//! What a worker says about a job.

use crate::{Drawn, Ending, Error, TokenLogprob};

/// One event in a job's life. A job is over once it is refused or failed, once every running choice has an ending,
/// once its last position is scored, or once it is embedded.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    /// The worker took the job, and its load counts it from now on.
    Accepted,
    /// The worker did not take the job, as it is full or draining. Another may.
    Refused,
    /// The job got its first pages.
    Began {
        /// The prompt tokens that it did not have to compute.
        cached_tokens: u32,
    },
    /// A choice's next token.
    Token {
        /// Which choice.
        choice: u32,
        /// The token, with its log-probs if the job asked for them.
        drawn: Drawn,
        /// Set on the choice's last token.
        ending: Option<Ending>,
        /// Block diffusion: the denoising pass that revealed it, from 1.
        unmask_step: Option<u32>,
    },
    /// The tokens that a choice resumed from had already ended it.
    Ended {
        /// Which choice.
        choice: u32,
        /// Why the choice ended.
        ending: Ending,
    },
    /// What the model predicted at the next position of a scored prompt.
    Scored(Scored),
    /// The embedding, or a cross-encoder's score as a vector of one.
    Embedded(Vec<f32>),
    /// The job cannot go on, on this worker or any other.
    Failed(Error),
}

/// What the model predicted at one position, from the tokens before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scored {
    /// From 1 to the prompt's length.
    pub position: u32,
    /// The prompt's own token; `None` at the last position, which lies past its end.
    pub token: Option<TokenLogprob>,
    /// The likeliest tokens, likeliest first.
    pub top: Vec<TokenLogprob>,
    /// Every logit, if the job asked for them.
    pub logits: Vec<f32>,
}
