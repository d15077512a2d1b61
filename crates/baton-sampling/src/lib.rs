//! From a sequence's tokens to its logit edits and its ending.
//!
//! A [`Rulebook`] serves one model. It makes a [`Plan`] for each job, and the plan starts the
//! [`Rules`] of each choice, from no tokens or from those that the choice already has.

mod budget;
mod choice;
mod edits;
mod grammar;
mod loops;
mod penalties;
mod processor;
mod restrictions;
mod scoring;

use std::sync::Arc;

use baton_core::{Ending, Error, Generation, Job, ModelCard, Reason, Result, Rules, Task, TokenId};
use baton_text::{OutputPlan, TextModel};

pub use processor::{LogitProcessor, Logits, ProcessorFactory};

use choice::Choice;
use grammar::{Grammar, Grammars};
use penalties::Penalties;

/// Rises with every change that can turn the same logits into another token: to the noise, a penalty, a
/// grammar's masks or the order in which block diffusion reveals tokens. A worker's fingerprint names it.
pub const DECODING_VERSION: u32 = 1;

/// The sampling rules of one model.
pub struct Rulebook {
    model: Arc<Model>,
    grammars: Grammars,
    processors: Vec<Arc<dyn ProcessorFactory>>,
}

/// What all the jobs of a model share.
struct Model {
    text: Arc<TextModel>,
    card: ModelCard,
    /// The ids below this are both the tokenizer's and the model's.
    vocab_size: u32,
    end_tokens: Vec<TokenId>,
}

impl Rulebook {
    /// The rules of the model with this card.
    pub fn new(text: Arc<TextModel>, card: ModelCard) -> Self {
        let vocab_size = card.vocab_size.min(text.tokenizer().vocab_size() as u32);
        let mut end_tokens = baton_text::end_tokens(text.tokenizer(), &card);
        end_tokens.retain(|token| token.0 < vocab_size);
        let model = Arc::new(Model { text, card, vocab_size, end_tokens });
        Self { grammars: Grammars::new(Arc::clone(&model)), model, processors: Vec::new() }
    }

    /// Adds a custom logit processor. Processors run in the order that they were added.
    #[must_use]
    pub fn with_processor(mut self, factory: Arc<dyn ProcessorFactory>) -> Self {
        self.processors.push(factory);
        self
    }

    /// Whether [`Self::plan`] is likely to compile a grammar, which can take seconds.
    pub fn must_compile(&self, generation: &Generation) -> bool {
        self.grammars.must_compile(generation)
    }

    /// About the memory of the compiled grammars that are in use. Each counts once, however many share it.
    pub fn grammar_bytes(&self) -> usize {
        self.grammars.used_bytes()
    }

    /// Checks a generation, compiles its grammar and reads its prompt. That takes time, so call it, and
    /// [`Plan::start`], off the step loop.
    pub fn plan<'a>(&'a self, job: &'a Job) -> Result<Plan<'a>> {
        let Task::Generate(generation) = &job.task else {
            return Err(Error::invalid("only a generation has sampling rules"));
        };
        self.plan_for(&job.prompt, generation)
    }

    fn plan_for<'a>(&'a self, prompt: &'a [TokenId], generation: &Generation) -> Result<Plan<'a>> {
        let outputs = OutputPlan::new(&self.model.text, &self.model.card, prompt, generation);
        Ok(Plan {
            grammar: self.grammars.get(generation, outputs.phase())?,
            outputs,
            allowed_words: restrictions::allowed_words(&generation.sampling, self.model.vocab_size)?.into(),
            choices: generation.choices.len(),
            penalties: Penalties::new(&generation.sampling, prompt, self.model.text.tokenizer()),
            generation: Arc::new(Generation { choices: Vec::new(), ..Generation::clone(generation) }),
            rulebook: self,
            prompt,
        })
    }
}

/// What the choices of one job share.
pub struct Plan<'a> {
    rulebook: &'a Rulebook,
    prompt: &'a [TokenId],
    /// Without its choices' tokens.
    generation: Arc<Generation>,
    choices: usize,
    grammar: Option<Arc<Grammar>>,
    outputs: OutputPlan,
    /// See [`restrictions::allowed_words`].
    allowed_words: Arc<[u32]>,
    /// As they stand after the prompt.
    penalties: Penalties,
}

/// A choice, after the tokens that it was given.
pub enum Start {
    /// It has more tokens to come.
    Running(Box<dyn Rules>),
    /// The last of the given tokens ended it.
    Ended(Ending),
}

impl Plan<'_> {
    /// About the memory of the tables that the choices share, but for the grammar.
    pub fn shared_bytes(&self) -> usize {
        self.outputs.bytes() + self.penalties.shared_bytes() + size_of_val(&*self.allowed_words)
    }

    /// About the memory of the compiled grammar, which other jobs may share.
    pub fn grammar_bytes(&self) -> usize {
        self.grammar.as_ref().map_or(0, |grammar| grammar.bytes)
    }

    /// Starts a choice by replaying the output that it already has, which is usually none.
    ///
    /// Tokens that these rules could not have produced are a [`Reason::ResumeMismatch`].
    pub fn start(&self, choice: u32, given: &[TokenId]) -> Result<Start> {
        let mut rules = Choice::new(self, choice)?;
        if self.generation.diffusion.is_some() && rules.has_processors() {
            return Err(Error::invalid("a custom logit processor cannot run on a block-diffusion model"));
        }
        let mismatch = |place: usize, why: &str| {
            let message =
                format!("resume does not match this request at token {place} of choice {choice}: {why}");
            Error::new(Reason::ResumeMismatch, message)
        };
        for (place, &token) in given.iter().enumerate() {
            match rules.accept(token) {
                Ok(None) => {}
                Ok(Some(ending)) if place + 1 == given.len() => return Ok(Start::Ended(ending)),
                Ok(Some(_)) => return Err(mismatch(place + 1, "the choice had already ended")),
                Err(error) if error.reason == Reason::ResumeMismatch => {
                    return Err(mismatch(place, &error.message));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Start::Running(Box::new(rules)))
    }
}
