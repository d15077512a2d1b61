//! The state machine from tokens to text, reasoning and tool calls.
//!
//! The stages are: tokens become characters; the [`Lexer`] finds the tags that mean something at this point; a
//! [`Reader`] sorts the rest into text, reasoning and calls; and the text is checked for stop strings. Each stage holds
//! back only what it cannot decide yet.

mod call_run;
mod harmony;
mod json_call;
mod lexer;
mod literal;
mod pairs;
mod stops;
mod tagged;
mod writer;

use std::sync::Arc;

use baton_core::{Ending, Generation, ModelCard, TokenId};

use crate::utf8::Utf8Stream;
use crate::{CallForm, Tag, TextModel, end_tokens};
use call_run::Tools;
use harmony::HarmonyReader;
use lexer::Lexer;
use stops::StopMatcher;
use tagged::TaggedReader;
use writer::{CallCounter, CallIds, DeltaWriter};
pub use writer::{Delta, ToolCallDelta};

/// The part of its output that the model is writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// In the answer.
    Text,
    /// In reasoning.
    Reasoning,
    /// In a tool call.
    ToolCall,
    /// Before the body of a Harmony message.
    Header,
}

/// The parser of one output format. It sorts characters and tags into text, reasoning and calls.
trait Reader: Send + Sync {
    fn boxed_clone(&self) -> Box<dyn Reader>;

    fn phase(&self) -> Phase;

    /// Every tag that can ever mean something in this format.
    fn tags(&self) -> Vec<Tag>;

    /// Whether `tag` means something at this point. Otherwise it is ordinary text.
    fn recognizes(&self, tag: Tag) -> bool;

    /// Takes a tag that [`Self::recognizes`] accepts. `shown` is the text to release if the tag turns out to open nothing.
    fn tag(&mut self, tag: Tag, shown: &str, out: &mut DeltaWriter);

    /// Takes a character. Returns false if it only changed state, and must be given the same character again.
    fn character(&mut self, c: char, out: &mut DeltaWriter) -> bool;

    /// Releases everything that is held back, because the output has ended.
    fn flush(&mut self, out: &mut DeltaWriter);

    fn has_closed_reasoning(&self) -> bool;

    /// Whether the answer has had anything but whitespace.
    fn has_text(&self) -> bool;

    /// Whether the output is inside a call, or among the tags around calls.
    fn is_among_calls(&self) -> bool {
        self.phase() == Phase::ToolCall
    }
}

/// The output of one choice. Its state is a function of the request and the tokens so far.
///
/// To resume, push the tokens that were received and discard what they release.
pub struct Output {
    model: Arc<TextModel>,
    end_tokens: Vec<TokenId>,
    keep_special_tokens: bool,
    min_tokens: u32,
    utf8: Utf8Stream,
    lexer: Lexer,
    stops: StopMatcher,
    calls: CallCounter,
    tokens: u32,
    reasoning_tokens: u32,
    /// The current token's characters. A field only so that its buffer is reused.
    characters: String,
    /// The answer's text that has yet to be checked for stop strings.
    text: String,
}

/// What all choices of one generation share: the tables of its stop strings, its tools, and the reader's state after
/// the prompt. Make one for each generation.
pub struct OutputPlan {
    model: Arc<TextModel>,
    end_tokens: Vec<TokenId>,
    keep_special_tokens: bool,
    min_tokens: u32,
    /// The reader as it is after the prompt. Each choice starts with a copy.
    reader: Box<dyn Reader>,
    stops: StopMatcher,
    call_ids: CallIds,
    tool_bytes: usize,
}

impl OutputPlan {
    /// Reads the prompt and the generation's settings.
    pub fn new(
        model: &Arc<TextModel>,
        card: &ModelCard,
        prompt: &[TokenId],
        generation: &Generation,
    ) -> Self {
        let format = generation.format(card.format);
        let form = CallForm::of(format.tools);
        let tools = generation.tools.as_ref().map(|tool_use| Tools::new(tool_use, form)).unwrap_or_default();
        let tool_bytes = tools.bytes();
        let reader: Box<dyn Reader> = if Tag::is_harmony(format) {
            Box::new(HarmonyReader::new(model.last_harmony_message(prompt), generation))
        } else {
            let has_closed_reasoning = model.has_closed_reasoning(prompt, format);
            Box::new(TaggedReader::new(format, generation, tools, has_closed_reasoning))
        };
        Self {
            model: Arc::clone(model),
            end_tokens: end_tokens(model.tokenizer(), card),
            keep_special_tokens: generation.keep_special_tokens,
            min_tokens: generation.stopping.min_tokens,
            reader,
            stops: StopMatcher::new(&generation.stopping.strings),
            call_ids: CallIds::new(prompt, generation),
            tool_bytes,
        }
    }

    /// About how much memory the plan takes. Nearly all of it is the stop strings' tables and the tools' types.
    pub fn bytes(&self) -> usize {
        self.stops.shared_bytes() + self.tool_bytes
    }

    /// The phase that every output starts in.
    pub fn phase(&self) -> Phase {
        self.reader.phase()
    }

    /// The output of choice number `choice`, before its first token. It takes about a kilobyte.
    pub fn start(&self, choice: u32) -> Output {
        let tokenizer = self.model.tokenizer();
        Output {
            model: Arc::clone(&self.model),
            end_tokens: self.end_tokens.clone(),
            keep_special_tokens: self.keep_special_tokens,
            min_tokens: self.min_tokens,
            utf8: tokenizer.utf8_stream(),
            lexer: Lexer::new(self.reader.boxed_clone(), tokenizer),
            stops: self.stops.clone(),
            calls: self.call_ids.start(choice),
            tokens: 0,
            reasoning_tokens: 0,
            characters: String::new(),
            text: String::new(),
        }
    }
}

impl Output {
    /// Takes a token that is not known to be the last, and adds what it releases to `delta`.
    /// After a stop string, tokens release nothing.
    pub fn push(&mut self, token: TokenId, delta: &mut Delta) {
        self.tokens += 1;
        if self.stop_string().is_some() {
            return;
        }
        let was_reasoning = self.phase() == Phase::Reasoning;
        let tokenizer = self.model.tokenizer();
        let mut out = DeltaWriter { text: &mut self.text, calls: &mut self.calls, delta };
        self.characters.clear();

        if let Some(tag) = self.lexer.recognized_special(token) {
            self.utf8.flush(&mut self.characters);
            self.lexer.push(&self.characters, &mut out);
            self.lexer.push_special(tag, self.keep_special_tokens, &mut out);
        } else if !tokenizer.is_special(token)
            || self.lexer.continues_tag(tokenizer.token_bytes(token))
            || self.keep_special_tokens && self.lexer.reader().phase() != Phase::ToolCall
        {
            self.utf8.push(tokenizer.token_bytes(token), &mut self.characters);
            self.lexer.push(&self.characters, &mut out);
        }
        self.reasoning_tokens += u32::from(was_reasoning && self.phase() == Phase::Reasoning);
        self.check_stop_strings(delta);
    }

    /// Takes the last token and releases all that is held. An end-of-sequence or stop token has no text.
    pub fn push_last(&mut self, token: TokenId, ending: Ending, delta: &mut Delta) {
        match ending {
            Ending::StopToken(_) => {}
            Ending::EndOfSequence | Ending::ToolCalls if self.end_tokens.contains(&token) => {}
            _ => self.push(token, delta),
        }
        self.flush(delta);
    }

    /// Releases all that is held, for a choice that ends with no further token, as when it is cancelled.
    pub fn flush(&mut self, delta: &mut Delta) {
        if self.stop_string().is_some() {
            return;
        }
        let mut out = DeltaWriter { text: &mut self.text, calls: &mut self.calls, delta };
        self.characters.clear();
        self.utf8.flush(&mut self.characters);
        self.lexer.push(&self.characters, &mut out);
        self.lexer.flush(&mut out);
        self.check_stop_strings(delta);
        self.stops.flush(&mut delta.text);
    }

    fn check_stop_strings(&mut self, delta: &mut Delta) {
        self.stops.push(&self.text, self.tokens > self.min_tokens, &mut delta.text);
        self.text.clear();
    }

    /// The part of its output that the model is writing.
    pub fn phase(&self) -> Phase {
        self.lexer.reader().phase()
    }

    /// The index of the stop string that the text has reached, if any.
    pub fn stop_string(&self) -> Option<u32> {
        self.stops.matched()
    }

    /// The number of reasoning tokens, without those that opened and closed the reasoning.
    pub fn reasoning_tokens(&self) -> u32 {
        self.reasoning_tokens
    }

    /// Whether reasoning has been closed, by the output or at the very end of the prompt.
    pub fn has_closed_reasoning(&self) -> bool {
        self.lexer.reader().has_closed_reasoning()
    }

    /// Whether the answer has had anything but whitespace. After that, only a tag can open a call.
    pub fn has_text(&self) -> bool {
        self.lexer.reader().has_text()
    }

    /// Whether a call has begun, if only by its opening tag.
    pub fn has_begun_calls(&self) -> bool {
        self.calls.opened > 0 || self.lexer.reader().is_among_calls()
    }

    /// How many tool calls have been given a name.
    pub fn calls_opened(&self) -> u32 {
        self.calls.opened
    }

    /// How many tool calls have reached their end.
    pub fn calls_closed(&self) -> u32 {
        self.calls.closed
    }

    /// The start of a tag that the next tokens may complete.
    pub fn partial_tag(&self) -> &str {
        self.lexer.held()
    }

    /// Whether the last token ended part of the way through a character.
    pub fn is_inside_character(&self) -> bool {
        self.utf8.is_inside_character()
    }
}
