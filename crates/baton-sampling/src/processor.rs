//! Logit processors, for programs that embed the engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use baton_core::{Error, Reason, TokenId};

use crate::edits::{Edits, MAX_PENALTY};

/// Makes the [`LogitProcessor`] of each choice.
pub trait ProcessorFactory: Send + Sync {
    /// A processor that has seen no output yet, or `None` to leave this choice alone.
    fn start(&self, prompt: &[TokenId], choice: u32) -> Option<Box<dyn LogitProcessor>>;
}

/// Changes the logits of one choice, after the penalties and before the masks.
///
/// Its state must follow from the prompt and the tokens, since a choice that moves to another worker gets a new
/// processor, which is told the tokens so far and sees none of their logits.
///
/// A panic in a processor, or in its factory, fails that request alone.
pub trait LogitProcessor: Send {
    /// Whether [`Logits::values`] is wanted. The host then waits for the device, which slows the whole batch.
    fn needs_logits(&self) -> bool {
        false
    }

    /// Changes the next token's logits. It may be called twice for one token. An error fails the request
    /// with that message.
    fn process(&self, logits: &mut Logits) -> Result<(), String>;

    /// Takes the next token of the output.
    fn accept(&mut self, _token: TokenId) {}
}

/// The processors of one choice. Every call into them turns a panic into that request's error.
pub(crate) struct Processors {
    list: Vec<Box<dyn LogitProcessor>>,
    /// Whether any processor needs logits. It is asked again after each token, where a panic can still be reported.
    needs_logits: bool,
}

impl Processors {
    pub(crate) fn start(
        factories: &[Arc<dyn ProcessorFactory>],
        prompt: &[TokenId],
        choice: u32,
    ) -> Result<Self, Error> {
        let mut processors = Self { list: Vec::new(), needs_logits: false };
        for factory in factories {
            processors.list.extend(catch_panic(|| factory.start(prompt, choice))?);
        }
        processors.ask_needs()?;
        Ok(processors)
    }

    fn ask_needs(&mut self) -> Result<(), Error> {
        self.needs_logits = catch_panic(|| self.list.iter().any(|processor| processor.needs_logits()))?;
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub(crate) fn needs_logits(&self) -> bool {
        self.needs_logits
    }

    pub(crate) fn process(&self, logits: &mut Logits) -> Result<(), Error> {
        catch_panic(|| self.list.iter().try_for_each(|processor| processor.process(logits)))?
            .map_err(Error::invalid)
    }

    pub(crate) fn accept(&mut self, token: TokenId) -> Result<(), Error> {
        for processor in &mut self.list {
            catch_panic(|| processor.accept(token))?;
        }
        self.ask_needs()
    }
}

impl Drop for Processors {
    fn drop(&mut self) {
        for processor in self.list.drain(..) {
            // The choice is over, so there is nothing left to fail. The panic hook has logged it.
            catch_panic(|| drop(processor)).ok();
        }
    }
}

fn catch_panic<T>(call: impl FnOnce() -> T) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let message = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it gave no message");
        Error::new(Reason::Internal, format!("a custom logit processor panicked: {message}"))
    })
}

/// The logits of one token, as a [`LogitProcessor`] sees them.
pub struct Logits<'a, 'b> {
    pub(crate) edits: &'a mut Edits<'b>,
    pub(crate) values: Option<Vec<f32>>,
    pub(crate) output: &'a [TokenId],
    pub(crate) vocab_size: u32,
}

impl<'a> Logits<'a, '_> {
    /// The choice's tokens so far, without the prompt.
    pub fn output(&self) -> &'a [TokenId] {
        self.output
    }

    /// Every logit, with the changes so far. `None` unless a processor needs logits.
    pub fn values(&self) -> Option<&[f32]> {
        self.values.as_deref()
    }

    /// Adds to a token's logit. Minus infinity masks it. A NaN, or an id beyond the vocabulary, does nothing.
    pub fn add(&mut self, token: TokenId, amount: f32) {
        if token.0 >= self.vocab_size || amount.is_nan() {
            return;
        }
        let amount =
            if amount == f32::NEG_INFINITY { amount } else { amount.clamp(-MAX_PENALTY, MAX_PENALTY) };
        self.edits.of(token).penalty -= amount;
        if let Some(value) = self.values.as_mut().and_then(|values| values.get_mut(token.index())) {
            *value += amount;
        }
    }

    /// Forbids a token.
    pub fn mask(&mut self, token: TokenId) {
        self.add(token, f32::NEG_INFINITY);
    }
}
