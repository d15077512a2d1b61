//! Rewrites a template's source, where minijinja has no setting that makes it behave like Jinja.

use std::ops::Range;

/// Phi-4's template looks for tools in the system message, as JSON text, and not in `tools`.
const TOOLS_INTO_SYSTEM_MESSAGE: &str = "{% if tools %}\
    {% set system = messages[:1] | selectattr('role', 'eq', 'system') | list %}\
    {% set listed = tools | map(attribute='function') | list | tojson %}\
    {% set content = system | map(attribute='content') | join %}\
    {% set messages = [dict(role='system', content=content, tools=listed)] + messages[system | length:] %}\
    {% endif +%}";

/// Words that end an operand, since they bind more loosely than `~`.
const KEYWORDS: [&str; 8] = ["and", "elif", "else", "if", "in", "is", "not", "or"];

/// Adapts a published template for minijinja. Line numbers do not change.
pub(super) fn adapted(source: &str) -> String {
    // Jinja reads every kind of line ending as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let source = with_printed_operands(&without_generation_tags(&source));
    if source.contains("'<|tool|>' + message['tools']") {
        return format!("{TOOLS_INTO_SYSTEM_MESSAGE}{source}");
    }
    source
}

/// `{% generation %}` only labels text for training. A `with` block has the same scope and whitespace.
fn without_generation_tags(source: &str) -> String {
    let rename = |piece: &str| {
        let (tag, rest) = piece.split_once("%}")?;
        let name = tag.trim_matches(|c: char| c.is_whitespace() || c == '-' || c == '+');
        matches!(name, "generation" | "endgeneration")
            .then(|| tag.replace("generation", "with") + "%}" + rest)
    };
    source
        .split("{%")
        .map(|piece| rename(piece).unwrap_or_else(|| piece.to_owned()))
        .collect::<Vec<_>>()
        .join("{%")
}

/// Turns `a ~ b` into `(a)|string ~ (b)|string`. minijinja's `~` prints `1e-07` as `0.0000001`, and only the filter can
/// be overridden.
fn with_printed_operands(source: &str) -> String {
    let mut insertions = Vec::new();
    let mut at = 0;
    while let Some(offset) = source[at..].find('{') {
        at += offset + 1;
        let skip_to = |end: &str| source[at..].find(end).map_or(source.len(), |offset| at + offset);
        match source.as_bytes().get(at) {
            Some(b'#') => at = skip_to("#}"),
            Some(b'{' | b'%') => {
                let (tokens, end) = tokens_of_tag(source, at + 1);
                let first_word = tokens.iter().find(|token| token.kind == Kind::Word);
                let is_raw = source[at..].starts_with('%')
                    && first_word.is_some_and(|word| &source[word.bytes.clone()] == "raw");
                for operand in operands(&tokens) {
                    insertions.extend([(operand.start, "("), (operand.end, ")|string")]);
                }
                at = if is_raw { skip_to("endraw") } else { end };
            }
            _ => {}
        }
    }
    insertions.sort_unstable();

    let mut result = String::with_capacity(source.len());
    let mut copied = 0;
    for (place, text) in insertions {
        result.extend([&source[copied..place], text]);
        copied = place;
    }
    result + &source[copied..]
}

struct Token {
    kind: Kind,
    bytes: Range<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// A name or a number.
    Word,
    String,
    Open,
    Close,
    /// An operator that binds more tightly than `~`.
    Tight,
    Tilde,
    /// Any other operator or keyword. Outside brackets, it ends an operand of `~`.
    Loose,
}

/// The tokens of the tag whose contents begin at `start`, and where they end.
fn tokens_of_tag(source: &str, start: usize) -> (Vec<Token>, usize) {
    let bytes = source.as_bytes();
    let mut tokens = Vec::<Token>::new();
    let mut at = start;
    let mut depth = 0;
    while at < bytes.len() && !(depth == 0 && matches!(bytes[at..], [b'}' | b'%', b'}', ..])) {
        let (kind, length) = match bytes[at] {
            byte if byte.is_ascii_whitespace() => {
                at += 1;
                continue;
            }
            b'"' | b'\'' => (Kind::String, string_length(&bytes[at..])),
            b'(' | b'[' | b'{' => (Kind::Open, 1),
            b')' | b']' | b'}' => (Kind::Close, 1),
            b'.' | b'|' | b'*' | b'/' | b'%' => (Kind::Tight, 1),
            b'~' => (Kind::Tilde, 1),
            _ => match word_length(&bytes[at..]) {
                0 => (Kind::Loose, 1),
                length => {
                    let is_attribute = tokens.last().is_some_and(|last| last.kind == Kind::Tight);
                    let is_keyword = !is_attribute && KEYWORDS.contains(&&source[at..at + length]);
                    (if is_keyword { Kind::Loose } else { Kind::Word }, length)
                }
            },
        };
        depth += i32::from(kind == Kind::Open) - i32::from(kind == Kind::Close);
        tokens.push(Token { kind, bytes: at..at + length });
        at += length;
    }
    (tokens, at)
}

fn string_length(bytes: &[u8]) -> usize {
    let mut at = 1;
    while at < bytes.len() && bytes[at] != bytes[0] {
        at += if bytes[at] == b'\\' { 2 } else { 1 };
    }
    bytes.len().min(at + 1)
}

fn word_length(bytes: &[u8]) -> usize {
    let is_in_word = |at: usize| match bytes[at] {
        // The sign of an exponent.
        b'-' | b'+' => at > 1 && bytes[0].is_ascii_digit() && bytes[at - 1].eq_ignore_ascii_case(&b'e'),
        byte => byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii(),
    };
    (0..bytes.len()).take_while(|&at| is_in_word(at)).count()
}

/// The bytes of every operand of a `~` that is not plainly a string.
fn operands(tokens: &[Token]) -> Vec<Range<usize>> {
    let mut operands = Vec::new();
    for at in (0..tokens.len()).filter(|&at| tokens[at].kind == Kind::Tilde) {
        let left = operand_length(tokens[..at].iter().rev(), Kind::Close, Kind::Open);
        let right = operand_length(tokens[at + 1..].iter(), Kind::Open, Kind::Close);
        for operand in [&tokens[at - left..at], &tokens[at + 1..][..right]] {
            if operand.iter().any(|token| token.kind != Kind::String) {
                operands.push(operand[0].bytes.start..operand[operand.len() - 1].bytes.end);
            }
        }
    }
    // An operand between two operators was found twice.
    operands.sort_unstable_by_key(|operand| (operand.start, operand.end));
    operands.dedup();
    operands
}

/// How many of the tokens belong to the operand, going outwards from the operator.
fn operand_length<'a>(tokens: impl Iterator<Item = &'a Token>, enters: Kind, leaves: Kind) -> usize {
    let mut depth = 0;
    let belongs = |token: &&Token| {
        depth += i32::from(token.kind == enters) - i32::from(token.kind == leaves);
        depth > 0 || depth == 0 && !matches!(token.kind, Kind::Tilde | Kind::Loose)
    };
    tokens.take_while(belongs).count()
}
