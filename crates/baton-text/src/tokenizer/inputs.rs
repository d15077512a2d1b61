//! Tokenizes the inputs of models that embed or rerank, with all the special tokens that they were trained on.

use std::borrow::Cow;

use baton_core::{EmbeddingCard, Error, Reason, Result, TokenId};
use tokenizers::{Encoding, Token};

use super::{QUICK_TO_TOKENIZE, Tokenizer, failed};

/// An upper bound on the tokens that cutting a text short can change at its end. WordPiece reads words of up to 100
/// characters.
const CUT_SLACK: usize = 128;
/// The bytes that are tokenized at first, for each token wanted.
const USUAL_BYTES_PER_TOKEN: usize = 6;
/// The most bytes that are tokenized for each token wanted. White space may give no tokens at all, and must not cost
/// seconds.
const MOST_BYTES_PER_TOKEN: usize = 64;

/// How a text becomes an input.
#[derive(Clone, Copy, Debug)]
pub struct InputOptions<'a> {
    /// The model's embedding card, if it has one. It sets a prefix, lower-casing and a limit on tokens.
    pub card: Option<&'a EmbeddingCard>,
    /// The most tokens, special ones included. The card's limit applies if it is lower.
    pub max_tokens: usize,
    /// Cuts the end off a longer text, instead of refusing it. The special tokens stay.
    pub truncate: bool,
}

impl InputOptions<'_> {
    fn limit(&self) -> usize {
        self.card.map_or(self.max_tokens, |card| self.max_tokens.min(card.max_tokens as usize))
    }

    fn prefix(&self) -> &str {
        self.card.map_or("", |card| &card.prefix)
    }

    /// The tokens that are left for text.
    fn room(&self, special_tokens: usize) -> Result<usize> {
        self.limit().checked_sub(special_tokens).ok_or_else(|| {
            Error::invalid(format!(
                "an input may have {} tokens, but this model's special tokens alone are {special_tokens}",
                self.limit()
            ))
        })
    }

    /// Refuses texts that together exceed the limit, unless truncation is on. `what` starts the error's sentence.
    fn check(&self, what: &str, heads: &[&TextStart], special_tokens: usize) -> Result<()> {
        let tokens = special_tokens + heads.iter().map(|head| head.tokens.len()).sum::<usize>();
        let is_whole = heads.iter().all(|head| head.is_whole);
        if self.truncate || is_whole && tokens <= self.limit() {
            return Ok(());
        }
        let size = match is_whole {
            true => format!("{tokens} tokens"),
            false => format!("{} bytes", heads.iter().map(|head| head.text_bytes).sum::<usize>()),
        };
        let message = format!(
            "{what} {size}, which is too long for an input of at most {} tokens; send less text, or ask to \
             truncate it",
            self.limit()
        );
        Err(Error::new(Reason::ContextTooLong, message))
    }
}

/// A cross-encoder's input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pair {
    /// The query and the document, with their special tokens.
    pub tokens: Vec<TokenId>,
    /// The position at which the second token type starts, if the tokenizer has one.
    pub second_segment: Option<u32>,
}

/// A query, tokenized once for all its documents.
pub struct Query<'a> {
    tokenizer: &'a Tokenizer,
    options: InputOptions<'a>,
    frame: SpecialTokenFrame,
    head: TextStart,
}

/// The tokens of a text, or of as much of its start as an input could need.
struct TextStart {
    tokens: Vec<TokenId>,
    /// Whether the tokens are those of all the text.
    is_whole: bool,
    text_bytes: usize,
}

impl TextStart {
    fn first(&self, count: usize) -> &[TokenId] {
        &self.tokens[..count.min(self.tokens.len())]
    }
}

/// The special tokens that a tokenizer puts around one text, or around a pair.
pub(super) struct SpecialTokenFrame {
    before: Vec<TokenId>,
    between: Vec<TokenId>,
    after: Vec<TokenId>,
    /// How many tokens of `between` still have the first token type. `None` if both texts have the same type.
    first_type_between: Option<usize>,
}

impl SpecialTokenFrame {
    /// Finds the special tokens by post-processing `texts` dummy texts of one token each. If none comes first, `bos`
    /// does.
    pub(super) fn of(
        inner: &tokenizers::Tokenizer,
        texts: usize,
        bos: Option<TokenId>,
    ) -> tokenizers::Result<Self> {
        const STAND_IN: u32 = u32::MAX;
        let text = |type_id| Encoding::from_tokens(vec![Token::new(STAND_IN, "a".into(), (0, 1))], type_id);
        let framed = inner.post_process(text(0), (texts == 2).then(|| text(1)), true)?;
        let runs = framed.get_ids().split(|&id| id == STAND_IN);
        let mut runs = runs.map(|run| run.iter().copied().map(TokenId).collect::<Vec<_>>());
        let mut before = runs.next().unwrap_or_default();
        let after = runs.next_back().unwrap_or_default();
        let between = runs.next().unwrap_or_default();
        let second_type = framed.get_type_ids().iter().skip(before.len() + 1).position(|&kind| kind == 1);
        if before.is_empty() {
            before.extend(bos);
        }
        Ok(Self { before, between, after, first_type_between: second_type })
    }

    fn len(&self) -> usize {
        self.before.len() + self.between.len() + self.after.len()
    }
}

impl Tokenizer {
    /// Tokenizes a text to embed, as sentence-transformers does. Special tokens may be spelled out in it.
    pub fn encode_input(&self, text: &str, options: InputOptions) -> Result<Vec<TokenId>> {
        let frame = &self.frame;
        let room = options.room(frame.len())?;
        let head = self.head(options.prefix(), text, options)?;
        options.check("the input has", &[&head], frame.len())?;
        Ok([&frame.before, head.first(room), &frame.after].concat())
    }

    /// The special tokens that end an input to embed.
    pub fn closing_tokens(&self) -> &[TokenId] {
        &self.frame.after
    }

    /// Tokenizes a query, to pair it with documents.
    pub fn encode_query<'a>(&'a self, query: &str, options: InputOptions<'a>) -> Result<Query<'a>> {
        let frame = SpecialTokenFrame::of(&self.inner, 2, self.added_bos).map_err(failed)?;
        Ok(Query { tokenizer: self, options, frame, head: self.head(options.prefix(), query, options)? })
    }

    fn head(&self, prefix: &str, text: &str, options: InputOptions) -> Result<TextStart> {
        let wanted = options.limit().saturating_add(CUT_SLACK);
        let most_bytes = wanted.saturating_mul(MOST_BYTES_PER_TOKEN).max(QUICK_TO_TOKENIZE);
        let mut bytes = wanted.saturating_mul(USUAL_BYTES_PER_TOKEN);
        loop {
            let read = &text[..text.floor_char_boundary(bytes)];
            let mut input = if prefix.is_empty() { Cow::from(read) } else { [prefix, read].concat().into() };
            if options.card.is_some_and(|card| card.lowercases) {
                // Lower-casing each character alone matches the tokenizer's own normalizer, which has no rule for a
                // final sigma.
                input = input.chars().flat_map(char::to_lowercase).collect();
            }
            let head = TextStart {
                tokens: self.encode(&input, false)?,
                is_whole: read.len() == text.len(),
                text_bytes: text.len(),
            };
            if head.is_whole || head.tokens.len() >= wanted || bytes >= most_bytes {
                return Ok(head);
            }
            bytes = most_bytes.min(2 * bytes);
        }
    }
}

impl Query<'_> {
    /// The input that scores a document. To truncate it, the longer text is cut first, as in transformers.
    pub fn pair_with(&self, document: &str) -> Result<Pair> {
        self.pair_with_start_of(document, usize::MAX)
    }

    /// [`Self::pair_with`] for only the first `tokens` tokens of a document.
    pub fn pair_with_start_of(&self, document: &str, tokens: usize) -> Result<Pair> {
        let frame = &self.frame;
        let room = self.options.room(frame.len())?;
        let mut document = self.tokenizer.head("", document, self.options)?;
        if document.tokens.len() >= tokens {
            document.tokens.truncate(tokens);
            document.is_whole = true;
        }
        let query = &self.head;
        let document = &document;
        self.options.check("the query and the document have", &[query, document], frame.len())?;

        // The shorter text keeps up to half the room, and the longer one gets the rest. The tokenizers library stops
        // reading at the limit, so two texts that both reach it count as equally long.
        let limit = self.options.limit();
        let is_query_longer = query.first(limit).len() > document.first(limit).len();
        let query_room = if is_query_longer { room - document.first(room / 2).len() } else { room / 2 };
        let query = query.first(query_room);
        let document = document.first(room - query.len());
        let query_end = frame.before.len() + query.len();
        Ok(Pair {
            tokens: [&frame.before, query, &frame.between, document, &frame.after].concat(),
            second_segment: frame.first_type_between.map(|count| (query_end + count) as u32),
        })
    }
}
