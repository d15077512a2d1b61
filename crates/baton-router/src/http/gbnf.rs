//! Translates GBNF, the grammar notation of llama.cpp and vLLM, into Lark.
//!
//! The two differ mostly in spelling, so this goes symbol by symbol and leaves the syntax to Lark's parser.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::iter::Peekable;
use std::str::Chars;

use baton_core::{MAX_GRAMMAR_BYTES, without_bom};
use serde_json::Value;

enum Symbol {
    Name(String),
    /// The `::=` between a rule's name and its body.
    Defines,
    /// Anything else, already in Lark.
    Lark(String),
}

struct Rule<'a> {
    name: &'a str,
    body: &'a [Symbol],
}

/// Whether the first rule is written `name ::=`.
pub(super) fn is_gbnf(source: &str) -> bool {
    let mut lines = source.lines().map(|line| without_bom(line).trim_start());
    let first = lines.find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
    first.trim_start_matches(is_in_name).trim_start().starts_with("::=")
}

pub(super) fn to_lark(source: &str) -> Result<String, String> {
    if source.len() > MAX_GRAMMAR_BYTES {
        return Err(format!("it has {} bytes, and the limit is {MAX_GRAMMAR_BYTES}", source.len()));
    }
    let symbols = symbols(source)?;
    let rules = rules(&symbols)?;
    let mut numbers = HashMap::new();
    for (number, rule) in rules.iter().enumerate() {
        if numbers.insert(rule.name, number).is_some() {
            return Err(format!("the rule {:.100} is defined twice", rule.name));
        }
    }
    let number_of =
        |name: &str| numbers.get(name).copied().ok_or_else(|| format!("the rule {name:.100} is not defined"));
    let uses = |rule: &Rule| {
        let names = rule
            .body
            .iter()
            .filter_map(|symbol| if let Symbol::Name(name) = symbol { Some(name) } else { None });
        names.map(|name| number_of(name)).collect()
    };
    let is_terminal = free_of_recursion(&rules.iter().map(uses).collect::<Result<Vec<_>, _>>()?);
    let lark_name = |number: usize| format!("{}{number}", if is_terminal[number] { "RULE" } else { "rule" });

    let mut lark = format!("start: {}\n", lark_name(number_of("root")?));
    for (number, rule) in rules.iter().enumerate() {
        let _ = write!(lark, "{}:", lark_name(number));
        let mut is_option_empty = true;
        for symbol in rule.body {
            let text = match symbol {
                Symbol::Name(name) => &lark_name(number_of(name)?),
                Symbol::Lark(text) => text,
                Symbol::Defines => return Err("a rule has no name before its ::=".into()),
            };
            // Lark needs an explicit empty string for an empty alternative.
            let filler = if is_option_empty && matches!(text.as_str(), "|" | ")") { r#" """# } else { "" };
            let _ = write!(lark, "{filler} {text}");
            is_option_empty = matches!(text.as_str(), "|" | "(");
        }
        lark.push_str(if is_option_empty { " \"\"\n" } else { "\n" });
    }
    Ok(lark)
}

/// Whether each rule is free of recursion, given the rules that each one uses. Such a rule becomes a
/// terminal, which llguidance matches much faster, as a regular expression.
fn free_of_recursion(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        for &rule in used {
            users[rule].push(user);
        }
    }
    let mut unknown: Vec<usize> = uses.iter().map(Vec::len).collect();
    let mut free: Vec<usize> = (0..uses.len()).filter(|&rule| unknown[rule] == 0).collect();
    while let Some(rule) = free.pop() {
        for &user in &users[rule] {
            unknown[user] -= 1;
            free.extend((unknown[user] == 0).then_some(user));
        }
    }
    unknown.into_iter().map(|count| count == 0).collect()
}

fn rules(mut symbols: &[Symbol]) -> Result<Vec<Rule<'_>>, String> {
    let mut rules = Vec::new();
    while !symbols.is_empty() {
        let [Symbol::Name(name), Symbol::Defines, rest @ ..] = symbols else {
            return Err("a rule must start with `name ::=`".into());
        };
        let next = rest.windows(2).position(|pair| matches!(pair, [Symbol::Name(_), Symbol::Defines]));
        let body;
        (body, symbols) = rest.split_at(next.unwrap_or(rest.len()));
        rules.push(Rule { name, body });
    }
    Ok(rules)
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}

fn symbols(source: &str) -> Result<Vec<Symbol>, String> {
    let mut chars = without_bom(source).chars().peekable();
    let mut symbols = Vec::new();
    while let Some(c) = chars.next() {
        let mut take_while =
            |holds: fn(char) -> bool| std::iter::from_fn(|| chars.next_if(|&c| holds(c))).collect::<String>();
        symbols.push(match c {
            '#' => {
                take_while(|c| c != '\n');
                continue;
            }
            _ if c.is_whitespace() => continue,
            _ if is_in_name(c) => Symbol::Name(format!("{c}{}", take_while(is_in_name))),
            ':' if take_while(|c| c == ':' || c == '=') == ":=" => Symbol::Defines,
            '{' => Symbol::Lark(format!(
                "{{{}",
                take_while(|c| c.is_ascii_digit() || c == ',' || c == ' ').replace(' ', "")
            )),
            '(' | ')' | '|' | '*' | '+' | '?' | '}' => Symbol::Lark(c.into()),
            '.' => Symbol::Lark("/(?s:.)/".into()),
            '"' => Symbol::Lark(string(&mut chars)?),
            '[' => Symbol::Lark(class(&mut chars)?),
            _ => return Err(format!("{c:?} has no meaning outside a string or a class")),
        });
    }
    Ok(symbols)
}

/// Translates a string whose opening quote has been read.
fn string(chars: &mut Peekable<Chars>) -> Result<String, String> {
    let mut text = String::new();
    while chars.next_if_eq(&'"').is_none() {
        text.push(character(chars)?);
    }
    Ok(Value::from(text).to_string())
}

/// Translates a character class whose opening bracket has been read.
fn class(chars: &mut Peekable<Chars>) -> Result<String, String> {
    let mut regex = String::from(if chars.next_if_eq(&'^').is_some() { "/[^" } else { "/[" });
    let mut may_start_range = false;
    while chars.next_if_eq(&']').is_none() {
        let is_range = may_start_range && chars.peek() == Some(&'-') && chars.clone().nth(1) != Some(']');
        if is_range {
            regex.extend(chars.next());
        }
        // Written as a number, a character has no special meaning in the regular expression.
        let _ = write!(regex, "\\x{{{:x}}}", u32::from(character(chars)?));
        may_start_range = !is_range;
    }
    Ok(regex + "]/")
}

/// One character of a string or a class, which may be escaped.
fn character(chars: &mut Peekable<Chars>) -> Result<char, String> {
    let mut next = || chars.next().ok_or("a string or a class is not closed");
    let digits = match next()? {
        '\\' => match next()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            c if c.is_ascii_punctuation() => return Ok(c),
            c => return Err(format!("\\{c} is not an escape")),
        },
        c => return Ok(c),
    };
    let digits: String = chars.take(digits).collect();
    let number = u32::from_str_radix(&digits, 16).ok();
    number.and_then(char::from_u32).ok_or_else(|| format!("{digits:?} is not the number of a character"))
}
