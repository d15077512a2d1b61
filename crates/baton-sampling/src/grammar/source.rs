//! Writes the grammar of a request: its constraint, its calls, or a choice between them.

use baton_core::{
    Constraint, Error, Generation, OutputFormat, Result, Tool, ToolChoice, ToolFormat, ToolUse,
};
use baton_text::{CallForm, Phase, ReasoningTags, Tag, Tokenizer};
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};

use super::harmony::Harmony;
use super::parts::{Part, constraint_part, tool_part};
use super::{calls, json_calls};
use crate::model_info::ModelInfo;

/// A request's whole grammar, before it is compiled.
pub(super) struct GrammarSource {
    /// Lark that puts the model's own tags around the parts, and refers to them as `@part0`, `@part1` and so on.
    /// `None` if the only part is the whole grammar.
    frame: Option<String>,
    parts: Vec<Part>,
    pub(super) waits_for_reasoning: bool,
    /// Whether it allows any text until a call begins.
    pub(super) starts_with_free_text: bool,
}

impl GrammarSource {
    pub(super) fn of(model: &ModelInfo, generation: &Generation, opening: Phase) -> Result<Option<Self>> {
        let format = generation.format(model.card.format);
        if generation.tools.is_some() && format.tools == ToolFormat::None {
            return Err(Error::invalid(
                "chat.tools is set, but this model writes tool calls in no form that Baton knows; leave them out, \
                 or serve it with --tool-format",
            ));
        }
        let writer = SourceWriter { tokenizer: model.text.tokenizer(), format, opening };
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
        let parts = parts.map(|(index, part)| GrammarWithLexer {
            name: Some(format!("part{index}")),
            ..part.grammar.clone()
        });
        let frame = self.frame.clone().map(GrammarWithLexer::from_lark);
        TopLevelGrammar { grammars: frame.into_iter().chain(parts).collect(), max_tokens: None }
    }

    /// Each part of a framed grammar as a grammar of its own, with its field. Compiling them one by one finds the
    /// part at fault.
    pub(super) fn parts(&self) -> impl Iterator<Item = (&str, TopLevelGrammar)> {
        let framed = self.parts.iter().filter(|_| self.frame.is_some());
        framed.map(|part| (part.field.as_str(), TopLevelGrammar::from_grammar(part.grammar.clone())))
    }

    pub(super) fn part_count(&self) -> usize {
        self.parts.len()
    }

    /// The field that an error names if no single part is at fault.
    pub(super) fn field(&self) -> &str {
        if let [part] = self.parts.as_slice() { &part.field } else { "chat.tools" }
    }
}

/// Writes Lark for one model and one prompt.
struct SourceWriter<'a> {
    tokenizer: &'a Tokenizer,
    format: OutputFormat,
    /// The phase of the output at the end of the prompt.
    opening: Phase,
}

impl SourceWriter<'_> {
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

    fn answer(&self, constraint: &Constraint) -> Result<GrammarSource> {
        let writes_header =
            [Tag::CHANNEL, Tag::MESSAGE].into_iter().any(|tag| self.is_named_in(constraint, tag));
        let harmony = self.harmony().filter(|_| !writes_header && self.opening != Phase::Text);
        Ok(GrammarSource {
            frame: harmony.map(|harmony| harmony.turn(&harmony.answer("@part0"))),
            parts: vec![constraint_part(constraint)?],
            waits_for_reasoning: self.waits_for_reasoning(Some(constraint)),
            starts_with_free_text: false,
        })
    }

    /// The grammar of a turn with tool calls. If no call is required, the model may give an answer instead, which
    /// follows `constraint` if there is one.
    fn calls(&self, tool_use: &ToolUse, constraint: Option<&Constraint>) -> Result<GrammarSource> {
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
        Ok(GrammarSource {
            frame: Some(frame),
            parts,
            waits_for_reasoning: self.waits_for_reasoning(constraint),
            starts_with_free_text: !is_required && constraint.is_none() && self.harmony().is_none(),
        })
    }
}
