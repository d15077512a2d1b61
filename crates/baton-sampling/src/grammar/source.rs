//! Writes the grammar of a request: its constraint, or the calls that it requires.

use baton_core::{Constraint, Error, Generation, Result, Tool, ToolChoice, ToolFormat};
use baton_text::{CallForm, Phase, ReasoningTags, Tag, Tokenizer};
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Map, Value, json};

use super::calls;
use super::lark::{self, text};
use crate::Model;

/// Room for a new line and its indentation. Without a bound, greedy decoding can write whitespace for ever.
const JSON_WHITESPACE: &str = r"[\x20\t\r\n]{1,20}";

/// One of the caller's grammars, with the field that it came from.
pub(super) type Part = (String, GrammarWithLexer);

pub(super) struct Source {
    /// Lark that puts the model's own tags around the parts, which it knows as `@part0`, `@part1` and so on.
    frame: Option<String>,
    parts: Vec<Part>,
    pub(super) waits_for_reasoning: bool,
}

impl Source {
    pub(super) fn of(model: &Model, generation: &Generation, opening: Phase) -> Result<Option<Self>> {
        let format = model.card.format;
        if generation.tools.is_some() && format.tools == ToolFormat::None {
            return Err(Error::invalid(
                "chat.tools is set, but this model writes tool calls in no form that Baton knows; leave them out, \
                 or serve it with --tool-format",
            ));
        }
        let writer = Writer(model.text.tokenizer());
        let is_harmony = Tag::is_harmony(format);
        let think_tags = ReasoningTags::of(format);
        let required = generation.tools.as_ref().filter(|tools| tools.choice != ToolChoice::Auto);
        Ok(Some(match (&generation.constraint, required) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => {
                return Err(Error::invalid(
                    "constraint is set and a tool call is required, but the output can follow only one; leave one out",
                ));
            }
            (Some(constraint), None) => {
                let writes = |tag| writer.is_named_in(constraint, tag);
                let needs_frame = is_harmony && !writes(Tag::CHANNEL) && !writes(Tag::MESSAGE);
                Self {
                    frame: needs_frame.then(|| writer.harmony_answer(opening)).flatten(),
                    parts: vec![constraint_part(constraint)?],
                    waits_for_reasoning: think_tags.is_some_and(|tags| !tags.pair().into_iter().any(writes)),
                }
            }
            (None, Some(tool_use)) => {
                let tools: Vec<&Tool> = tool_use.required().collect();
                let is_one = tool_use.single_call || tool_use.choice != ToolChoice::Required;
                let whole_schemas = || tools.iter().copied().map(tool_part).collect::<Result<Vec<_>>>();
                let (frame, parts) = match CallForm::of(format.tools) {
                    _ if is_harmony => (writer.harmony_call(&tools, opening)?, whole_schemas()?),
                    Some(form) => calls::grammar(form, &tools, is_one, writer.0)?,
                    None => (writer.calls(format.tools, &tools, is_one), whole_schemas()?),
                };
                Self { frame: Some(frame), parts, waits_for_reasoning: think_tags.is_some() }
            }
        }))
    }

    pub(super) fn whole(&self) -> TopLevelGrammar {
        let parts = self.parts.iter().enumerate();
        let parts = parts.map(|(index, (_, part))| GrammarWithLexer {
            name: Some(format!("part{index}")),
            ..part.clone()
        });
        let frame = self.frame.clone().map(GrammarWithLexer::from_lark);
        TopLevelGrammar { grammars: frame.into_iter().chain(parts).collect(), max_tokens: None }
    }

    /// Each part of a framed grammar alone, with its field.
    pub(super) fn parts(&self) -> impl Iterator<Item = (&str, TopLevelGrammar)> {
        let framed = self.parts.iter().filter(|_| self.frame.is_some());
        framed.map(|(field, part)| (field.as_str(), TopLevelGrammar::from_grammar(part.clone())))
    }

    pub(super) fn part_count(&self) -> usize {
        self.parts.len()
    }

    /// The field to blame for the whole.
    pub(super) fn field(&self) -> &str {
        if let [(field, _)] = self.parts.as_slice() { field } else { "chat.tools" }
    }
}

fn constraint_part(constraint: &Constraint) -> Result<Part> {
    let grammar = match constraint {
        Constraint::JsonSchema(text) => json_grammar(parse_schema(constraint.field(), text)?),
        Constraint::Regex(regex) => GrammarWithLexer::from_regex(regex),
        Constraint::Lark(lark) => {
            GrammarWithLexer::from_lark(lark.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
        }
    };
    Ok((constraint.field().into(), grammar))
}

fn tool_part(tool: &Tool) -> Result<Part> {
    tool_schema(tool).map(|(field, schema)| (field, json_grammar(schema)))
}

/// The field to blame for a tool's schema, and that schema.
pub(super) fn tool_schema(tool: &Tool) -> Result<(String, Map<String, Value>)> {
    let field = format!("the parameters of {:?} in chat.tools", tool.name);
    let mut schema =
        if tool.parameters.trim().is_empty() { Map::new() } else { parse_schema(&field, &tool.parameters)? };
    let types = schema.insert("type".into(), "object".into()).unwrap_or_else(|| "object".into());
    if types != "object" && !types.as_array().is_some_and(|types| types.contains(&"object".into())) {
        return Err(Error::invalid(format!("{field} have the type {types}; it must be \"object\"")));
    }
    Ok((field, schema))
}

fn parse_schema(field: &str, text: &str) -> Result<Map<String, Value>> {
    match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
        Ok(Value::Object(schema)) => Ok(schema),
        Ok(Value::Bool(true)) => Ok(Map::new()),
        Ok(_) => Err(Error::invalid(format!("{field} must be a JSON object, such as {{}} for any value"))),
        Err(error) => Err(Error::invalid(format!("{field} must be JSON: {error}"))),
    }
}

pub(super) fn json_grammar(mut schema: Map<String, Value>) -> GrammarWithLexer {
    // This replaces a caller's own options, which could lift the bound or have keywords ignored.
    schema.insert("x-guidance".into(), json!({ "whitespace_pattern": JSON_WHITESPACE }));
    GrammarWithLexer::from_json_schema(schema.into())
}

/// One alternative for each tool, from its name and the reference to its schema.
fn any_of(tools: &[&Tool], call: impl Fn(&str, &str) -> String) -> String {
    let calls = tools.iter().enumerate().map(|(index, tool)| call(&tool.name, &format!("@part{index}")));
    calls.collect::<Vec<_>>().join(" | ")
}

/// Writes Lark for one tokenizer.
struct Writer<'a>(&'a Tokenizer);

impl Writer<'_> {
    fn tag(&self, tag: Tag) -> String {
        lark::tag(tag, self.0)
    }

    /// Whether the caller's grammar writes this tag itself.
    fn is_named_in(&self, constraint: &Constraint, tag: Tag) -> bool {
        let (Constraint::Regex(source) | Constraint::Lark(source)) = constraint else { return false };
        source.replace('\\', "").contains(tag.spelling())
            || tag.token(self.0).is_some_and(|token| source.contains(&format!("<[{token}]>")))
    }

    fn calls(&self, form: ToolFormat, tools: &[&Tool], is_one: bool) -> String {
        let object = |key: &str| {
            any_of(tools, |name, schema| {
                format!("{} {schema} \"}}\"", text(&format!("{{\"name\": {}, \"{key}\": ", text(name))))
            })
        };
        let more = |separator: &str| if is_one { String::new() } else { format!("({separator} call)*") };
        let (start, call) = match form {
            ToolFormat::Mistral if Tag::ARGS.token(self.0).is_some() => {
                let call =
                    any_of(tools, |name, schema| format!("{} {} {schema}", text(name), self.tag(Tag::ARGS)));
                (format!("call {}", more("")), format!("{} ({call})", self.tag(Tag::TOOL_CALLS)))
            }
            ToolFormat::Mistral => {
                let start =
                    format!(r#"{} ("[" | " [") call {} "]""#, self.tag(Tag::TOOL_CALLS), more(r#"", ""#));
                (start, object("arguments"))
            }
            // Llama 3's templates take only one call in a message.
            ToolFormat::Llama3 => ("call".into(), object("parameters")),
            _ => {
                let (open, close) = (self.tag(Tag::TOOL_CALL), self.tag(Tag::TOOL_CALL_END));
                (
                    format!("call {}", more(r#""\n""#)),
                    format!(r#"{open} "\n" ({}) "\n" {close}"#, object("arguments")),
                )
            }
        };
        format!("start: {start}\ncall: {call}\n")
    }

    /// `None` when the prompt has already opened the answer.
    fn harmony_answer(&self, opening: Phase) -> Option<String> {
        let answer = format!(r#""final" {} @part0"#, self.tag(Tag::MESSAGE));
        (opening != Phase::Text).then(|| self.harmony_turn(&answer, opening))
    }

    fn harmony_call(&self, tools: &[&Tool], opening: Phase) -> Result<String> {
        if let Some(Tool { name, .. }) = tools.iter().find(|tool| tool.name.contains(char::is_whitespace)) {
            return Err(Error::invalid(format!(
                "chat.tools holds {name:?}; this model calls no name with a space"
            )));
        }
        let before_schema = format!(r#"{} "json" {}"#, self.tag(Tag::CONSTRAIN), self.tag(Tag::MESSAGE));
        let call = any_of(tools, |name, schema| {
            format!("{} {before_schema} {schema}", text(&format!("commentary to=functions.{name} ")))
        });
        Ok(self.harmony_turn(&call, opening))
    }

    /// Free reasoning, if the model wants it, and then a message that runs from its channel's name as `last`.
    fn harmony_turn(&self, last: &str, opening: Phase) -> String {
        let [start, channel, message, end] =
            [Tag::START, Tag::CHANNEL, Tag::MESSAGE, Tag::END].map(|tag| self.tag(tag));
        let body = if Tag::END.token(self.0).is_some_and(|token| self.0.is_special(token)) {
            format!("body: /(?s:.*)/ {end}")
        } else {
            format!("body[lazy]: /(?s:.*)/ {end}")
        };
        let before = match opening {
            Phase::Header => format!(r#"({channel} "analysis" {message} body {start} "assistant")?"#),
            _ => format!(r#"body {start} "assistant""#),
        };
        format!("start: {before} {channel} ({last})\n{body}\n")
    }
}
