//! Turns a sequence's tokens into the settings of its next draw, and decides when it ends.
//!
//! There are three levels. A [`ModelRules`] serves one model, and makes a [`JobRules`] for each job. That starts the
//! [`Rules`] of each choice, from no tokens or from the tokens that the choice resumes from.

mod choice;
mod edits;
mod grammar;
mod loops;
mod model_info;
mod penalties;
mod processor;
mod restrictions;
mod scoring;
mod thinking_budget;

use std::sync::Arc;

use baton_core::{Ending, Error, Generation, Job, ModelCard, Reason, Result, Rules, Task, TokenId};
use baton_text::{OutputPlan, TextModel};

pub use processor::{LogitProcessor, Logits, ProcessorFactory};

use choice::ChoiceRules;
use grammar::{Grammar, GrammarStore};
use model_info::ModelInfo;
use penalties::Penalties;

/// Raise this with every change that can turn the same logits into another token: to the noise, a penalty, a
/// grammar's masks, or the order in which block diffusion reveals tokens. It is part of a worker's fingerprint.
pub const DECODING_VERSION: u32 = 1;

/// The sampling rules of one model.
pub struct ModelRules {
    model: Arc<ModelInfo>,
    grammars: GrammarStore,
    processors: Vec<Arc<dyn ProcessorFactory>>,
}

impl ModelRules {
    /// The rules of the model with this card.
    pub fn new(text: Arc<TextModel>, card: ModelCard) -> Self {
        let model = Arc::new(ModelInfo::new(text, card));
        Self { grammars: GrammarStore::new(Arc::clone(&model)), model, processors: Vec::new() }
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

    /// An estimate of the memory of the compiled grammars that are in use. Each counts once, however many jobs share
    /// it.
    pub fn grammar_bytes(&self) -> usize {
        self.grammars.used_bytes()
    }

    /// Checks a generation, compiles its grammar and reads its prompt. That takes time, so call it, and
    /// [`JobRules::start`], off the step loop.
    pub fn plan<'a>(&'a self, job: &'a Job) -> Result<JobRules<'a>> {
        let Task::Generate(generation) = &job.task else {
            return Err(Error::invalid("only a generation has sampling rules"));
        };
        self.plan_for(&job.prompt, generation)
    }

    fn plan_for<'a>(&'a self, prompt: &'a [TokenId], generation: &Generation) -> Result<JobRules<'a>> {
        let outputs = OutputPlan::new(&self.model.text, &self.model.card, prompt, generation);
        Ok(JobRules {
            grammar: self.grammars.get(generation, outputs.phase())?,
            outputs,
            base_mask: restrictions::base_mask(&generation.sampling, self.model.vocab_size)?.into(),
            choices: generation.choices.len(),
            penalties: Penalties::new(&generation.sampling, prompt, self.model.text.tokenizer()),
            generation: Arc::new(Generation { choices: Vec::new(), ..Generation::clone(generation) }),
            model_rules: self,
            prompt,
        })
    }
}

/// The part of the sampling rules that all choices of one job share.
pub struct JobRules<'a> {
    model_rules: &'a ModelRules,
    prompt: &'a [TokenId],
    /// The job's settings, without its choices' tokens.
    generation: Arc<Generation>,
    /// The number of choices, including any that have ended.
    choices: usize,
    grammar: Option<Arc<Grammar>>,
    outputs: OutputPlan,
    /// See [`restrictions::base_mask`].
    base_mask: Arc<[u32]>,
    /// The penalties after the prompt. Each choice starts from a clone.
    penalties: Penalties,
}

/// The state of a choice after the tokens that it resumes from.
pub enum ChoiceState {
    /// It has more tokens to come.
    Running(Box<dyn Rules>),
    /// The last of the given tokens ended it.
    Ended(Ending),
}

impl JobRules<'_> {
    /// An estimate of the memory of the tables that the choices share, apart from the grammar.
    pub fn shared_bytes(&self) -> usize {
        self.outputs.bytes() + self.penalties.shared_bytes() + size_of_val(&*self.base_mask)
    }

    /// An estimate of the memory of the compiled grammar, which other jobs may share.
    pub fn grammar_bytes(&self) -> usize {
        self.grammar.as_ref().map_or(0, |grammar| grammar.bytes)
    }

    /// Starts a choice by replaying the output that it already has, which is usually none.
    ///
    /// Tokens that these rules could not have produced are a [`Reason::ResumeMismatch`].
    pub fn start(&self, choice: u32, given: &[TokenId]) -> Result<ChoiceState> {
        let mut rules = ChoiceRules::new(self, choice)?;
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
                Ok(Some(ending)) if place + 1 == given.len() => return Ok(ChoiceState::Ended(ending)),
                Ok(Some(_)) => return Err(mismatch(place + 1, "the choice had already ended")),
                Err(error) if error.reason == Reason::ResumeMismatch => {
                    return Err(mismatch(place, &error.message));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(ChoiceState::Running(Box::new(rules)))
    }
}
