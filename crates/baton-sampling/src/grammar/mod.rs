//! Compiles grammars with llguidance, and follows them.

mod cache;
mod calls;
mod cursor;
mod guide;
mod harmony;
mod json_calls;
mod lark;
mod mask;
mod parser;
mod parts;
mod quota;
mod source;
mod turn;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use baton_core::{Error, Generation, MAX_CHOICES, Reason, Result, TokenId};
use baton_text::{Phase, ReasoningTags, Tag};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

pub(crate) use guide::Guide;
pub(crate) use mask::Mask;

use crate::model_info::ModelInfo;
use cache::GrammarCache;
use parser::{AllowedTokens, Parser};
use quota::GrammarQuota;
use source::GrammarSource;

/// The stack of the thread that compiles a grammar. llguidance recurses once for each link in a chain of definitions.
/// Untouched stack costs no memory.
const COMPILER_STACK_BYTES: usize = 512 << 20;
/// llguidance does not report the size of its compiled rules. These two constants estimate it from the number of
/// schemas and the length of the source.
const BYTES_PER_PART: usize = 10 << 10;
const BYTES_PER_SOURCE_BYTE: usize = 16;

pub(crate) struct GrammarStore {
    model: Arc<ModelInfo>,
    /// Built for the first grammar, since it takes time and memory that most workers never need.
    compiler: OnceLock<Result<Arc<Compiler>>>,
    cache: Mutex<GrammarCache>,
}

/// A compiled grammar. It never changes, so every choice of every job that has it shares it.
pub(crate) struct Grammar {
    compiler: Arc<Compiler>,
    /// The parser before the first token. A choice copies it once it needs a mask that is not in `first_masks`.
    parser: Parser,
    /// The first mask, then the mask after each forced token.
    first_masks: Vec<Arc<AllowedTokens>>,
    waits_for_reasoning: bool,
    /// Set for a grammar that allows any text until a call begins.
    free_text: Option<FreeText>,
    /// An estimate of the grammar's memory.
    pub(crate) bytes: usize,
    /// An estimate of the memory of a copy of `parser`.
    copy_bytes: usize,
}

/// A shortcut through free text. Any text without the start of a call leaves the grammar in the same state, so the
/// parser is given one letter in its place.
struct FreeText {
    letter: TokenId,
    /// The mask after that letter.
    allowed: Arc<AllowedTokens>,
}

struct Compiler {
    model: Arc<ModelInfo>,
    factory: ParserFactory,
    /// The tokens that have more bytes after a `>` or `]`, and so can run past the end of a tag.
    straddling: Vec<TokenId>,
    /// A token that starts no tag and no call. See [`FreeText`].
    letter: Option<TokenId>,
}

impl GrammarStore {
    pub(crate) fn new(model: Arc<ModelInfo>) -> Self {
        Self { model, compiler: OnceLock::new(), cache: Mutex::default() }
    }

    fn cache(&self) -> MutexGuard<'_, GrammarCache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn must_compile(&self, generation: &Generation) -> bool {
        generation.has_grammar() && !self.cache().has_source_of(generation)
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.cache().used_bytes()
    }

    /// The grammar of a generation, if it needs one. Its output starts in the phase `opening`.
    pub(crate) fn get(&self, generation: &Generation, opening: Phase) -> Result<Option<Arc<Grammar>>> {
        if generation.has_grammar()
            && let Some(known) = self.cache().get(generation, opening)
        {
            return Ok(Some(known));
        }
        let Some(source) = GrammarSource::of(&self.model, generation, opening)? else { return Ok(None) };
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.model).map(Arc::new)).clone()?;
        let (parser, first) = compiler.compile(source.whole()).map_err(|why| {
            // The whole grammar's error does not say which tool's schema caused it.
            let alone = |(field, part)| Some((field, compiler.compile(part).err()?));
            let (field, why) = source.parts().find_map(alone).unwrap_or((source.field(), why));
            Error::invalid(format!("{field} cannot be compiled: {why}{}", advice(field, &why)))
        })?;
        // These masks are shared by all requests, so they must fit the smallest quota that any choice can have.
        let least_quota = GrammarQuota { choices: MAX_CHOICES as usize };
        let first_masks = parser.look_ahead(first, least_quota);
        let letter = compiler.letter.filter(|_| source.starts_with_free_text);
        let free_text = letter.and_then(|letter| {
            Some(FreeText { letter, allowed: parser.copy().advance(letter, least_quota).ok()?.into() })
        });
        let mask_bytes: usize = first_masks.iter().map(|allowed| size_of_val(&allowed.words[..])).sum();
        let rule_bytes =
            BYTES_PER_PART * source.part_count() + BYTES_PER_SOURCE_BYTE * generation.grammar_bytes();
        let grammar = Grammar {
            bytes: rule_bytes + 2 * parser.copy_bytes() + mask_bytes,
            copy_bytes: parser.copy_bytes(),
            waits_for_reasoning: source.waits_for_reasoning,
            free_text,
            compiler,
            parser,
            first_masks,
        };
        Ok(Some(self.cache().insert(generation, opening, grammar)))
    }
}

impl Compiler {
    fn new(model: &Arc<ModelInfo>) -> Result<Self> {
        let tokenizer = model.text.tokenizer();
        let tokens = || (0..model.vocab_size).map(TokenId);
        let tags = ReasoningTags::of(model.card.format);
        let think_tokens =
            tags.map_or([Tag::THINK, Tag::THINK_END], ReasoningTags::pair).map(|tag| tag.token(tokenizer));
        let mut table: Vec<Vec<u8>> = tokens()
            .map(|token| {
                // A grammar takes these only where it names them, never as the text that they spell.
                let is_control = tokenizer.is_special(token)
                    || model.end_tokens.contains(&token)
                    || think_tokens.contains(&Some(token));
                let marker = is_control.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
                [marker.as_slice(), tokenizer.token_bytes(token)].concat()
            })
            .collect();
        // llguidance needs an end token, but the request decides which tokens end a turn, and when. So it gets one
        // that no model has.
        table.push(b"\xff<end of grammar>".into());

        let trie = TokTrie::from(&TokRxInfo::new(model.vocab_size + 1, model.vocab_size), &table);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| {
            Error::new(Reason::Internal, format!("this model's tokenizer cannot follow grammars: {error}"))
        })?;
        factory.quiet().limits_mut().verbose_errors = false;

        let straddles = |token: &TokenId| {
            tokenizer.token_bytes(*token).iter().rev().skip(1).any(|byte| b">]".contains(byte))
        };
        Ok(Self {
            model: Arc::clone(model),
            factory,
            straddling: tokens().filter(straddles).collect(),
            letter: tokens().find(|&token| tokenizer.token_bytes(token) == b"a"),
        })
    }

    /// Returns a parser, and its first mask.
    fn compile(&self, grammar: TopLevelGrammar) -> Result<(Parser, AllowedTokens), String> {
        let work = || {
            let parser = self.factory.create_parser(grammar).map_err(|error| explain(&error.to_string()))?;
            Parser::new(&self.model, parser)
        };
        std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, work);
            thread
                .map_err(|error| error.to_string())?
                .join()
                .map_err(|_| "llguidance failed on it".to_owned())?
        })
    }
}

/// Rewords llguidance's error for a caller, and cuts it to a length that fits a status message.
fn explain(error: &str) -> String {
    const MAX_CHARACTERS: usize = 600;
    const WORDING: [(&str, &str); 4] = [
        ("Unimplemented keys", "unsupported keywords"),
        ("NoExtensionBias", "no text can match it"),
        ("oneOf constraints are not supported.", "oneOf needs options that plainly exclude one another;"),
        ("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "use anyOf"),
    ];
    let error = WORDING.iter().fold(error.to_owned(), |error, (theirs, ours)| error.replace(theirs, ours));
    error.trim().chars().take(MAX_CHARACTERS).collect()
}

/// What a caller can do about a schema that is valid, but says something that no grammar can enforce.
fn advice(field: &str, why: &str) -> &'static str {
    let is_schema = field.ends_with("json_schema") || field.ends_with("chat.tools");
    let signs = ["unsupported keywords", "oneOf", "maxProperties only", "not supported"];
    match is_schema && signs.iter().any(|sign| why.contains(sign)) {
        true => "; to go on without enforcing that, set lenient_schemas",
        false => "",
    }
}
