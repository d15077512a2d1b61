//! Writes the grammar of a request: its constraint, its calls, or a choice between them.

use baton_core::{
    Constraint, Error, Generation, OutputFormat, Result, Tool, ToolChoice, ToolFormat, ToolUse,
};
use baton_text::{CallForm, Phase, ReasoningTags, Tag, Tokenizer};
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Map, Value, json};

use super::harmony::Harmony;
use super::{calls, json_calls};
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
    /// Whether it allows any text until a call begins.
    pub(super) starts_with_free_text: bool,
}

impl Source {
    pub(super) fn of(model: &Model, generation: &Generation, opening: Phase) -> Result<Option<Self>> {
        let format = generation.format(model.card.format);
        if generation.tools.is_some() && format.tools == ToolFormat::None {
            return Err(Error::invalid(
                "chat.tools is set, but this model writes tool calls in no form that Baton knows; leave them out, \
                 or serve it with --tool-format",
            ));
        }
        let writer = Writer { tokenizer: model.text.tokenizer(), format, opening };
        let constraint = generation.constraint.as_ref();
        // A prompt that has opened Harmony's answer leaves no room for a call.
        let is_answering = Tag::is_harmony(format) && opening == Phase::Text;
        match &generation.tools {
            Some(tool_use) if tool_use.choice != ToolChoice::Auto => writer.calls(tool_use, None).map(Some),
            Some(tool_use) if tool_use.strict && !is_answering => {
                writer.calls(tool_use, constraint).map(Some)
            }
            _ => constraint.map(|constraint| writer.answer(constraint)).transpose(),
        }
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

pub(super) fn tool_part(tool: &Tool) -> Result<Part> {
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

/// Writes Lark for one model and one prompt.
struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    format: OutputFormat,
    /// Where the prompt leaves off.
    opening: Phase,
}

impl Writer<'_> {
    fn harmony(&self) -> Option<Harmony<'_>> {
        Tag::is_harmony(self.format).then_some(Harmony { tokenizer: self.tokenizer, opening: self.opening })
    }

    /// Whether the caller's grammar writes this tag itself.
    fn is_named_in(&self, constraint: &Constraint, tag: Tag) -> bool {
        let (Constraint::Regex(source) | Constraint::Lark(source)) = constraint else { return false };
        source.replace('\\', "").contains(tag.spelling())
            || tag.token(self.tokenizer).is_some_and(|token| source.contains(&format!("<[{token}]>")))
    }

    /// Whether the model may reason in tags before the grammar begins.
    fn waits_for_reasoning(&self, constraint: Option<&Constraint>) -> bool {
        let is_named = |tag| constraint.is_some_and(|constraint| self.is_named_in(constraint, tag));
        ReasoningTags::of(self.format).is_some_and(|tags| !tags.pair().into_iter().any(is_named))
    }

    fn answer(&self, constraint: &Constraint) -> Result<Source> {
        let writes_header =
            [Tag::CHANNEL, Tag::MESSAGE].into_iter().any(|tag| self.is_named_in(constraint, tag));
        let harmony = self.harmony().filter(|_| !writes_header && self.opening != Phase::Text);
        Ok(Source {
            frame: harmony.map(|harmony| harmony.turn(&harmony.answer("@part0"))),
            parts: vec![constraint_part(constraint)?],
            waits_for_reasoning: self.waits_for_reasoning(Some(constraint)),
            starts_with_free_text: false,
        })
    }

    /// Where the model decides, it may instead give an answer, which follows `constraint` if there is one.
    fn calls(&self, tool_use: &ToolUse, constraint: Option<&Constraint>) -> Result<Source> {
        let tools: Vec<&Tool> = tool_use.in_grammar().collect();
        let is_required = tool_use.choice != ToolChoice::Auto;
        let is_one = tool_use.single_call || matches!(tool_use.choice, ToolChoice::Named(_));
        // The constraint is the part after those of the calls.
        let answer = |parts: &[Part]| format!("@part{}", parts.len());

        let (frame, mut parts) = if let Some(harmony) = self.harmony() {
            let parts = tools.iter().copied().map(tool_part).collect::<Result<Vec<_>>>()?;
            let call = harmony.call(&tools)?;
            let frame = match constraint {
                Some(_) => harmony.turn(&format!("{call} | {}", harmony.answer(&answer(&parts)))),
                None if is_required => harmony.turn(&call),
                None => harmony.text_or_call(&call),
            };
            (frame, parts)
        } else if self.format.tools == ToolFormat::Llama3 && constraint.is_some() {
            let parts = tools.iter().copied().map(json_calls::llama3_call).collect::<Result<Vec<_>>>()?;
            let options: Vec<_> = (0..=parts.len()).map(|index| format!("@part{index}")).collect();
            (format!("start: {}\n", options.join(" | ")), parts)
        } else {
            let calls = match CallForm::of(self.format.tools) {
                Some(form) => calls::in_form(form, &tools, is_one, self.tokenizer)?,
                None => json_calls::in_format(self.format.tools, &tools, is_one, self.tokenizer)?,
            };
            let frame = match constraint {
                Some(_) => calls.or_answer(&answer(&calls.parts)),
                None if is_required => calls.required(),
                None => calls.after_text(self.tokenizer),
            };
            (frame, calls.parts)
        };
        parts.extend(constraint.map(constraint_part).transpose()?);
        Ok(Source {
            frame: Some(frame),
            parts,
            waits_for_reasoning: self.waits_for_reasoning(constraint),
            starts_with_free_text: !is_required && constraint.is_none() && self.harmony().is_none(),
        })
    }
}
