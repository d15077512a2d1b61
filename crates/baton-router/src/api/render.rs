//! Renders a generation's tokens as Delta, Finished and Summary events.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use baton_core::{Drawn, Ending, Generation, Report, TokenId, TokenLogprob};
use baton_proto::v1::finished::Matched;
use baton_proto::v1::generate_response::Event;
use baton_proto::v1::{self, FinishReason};
use baton_text::{Delta, Output, OutputPlan, TextModel, Tokenizer, ToolCallDelta};
use tokio::time::Instant;

use crate::fleet::{JobOutcome, ServedModel, TokenTimes};
use crate::time::wire_duration;

struct Choice {
    output: Output,
    /// The last token that a resumed choice had received. It is replayed late, since its text depends on
    /// whether it ended the choice.
    last_received: Option<TokenId>,
    /// This field and the next three collect the next Delta.
    tokens: Vec<u32>,
    logprobs: Vec<v1::TokenLogprob>,
    unmask_steps: Vec<u32>,
    released: Delta,
    /// The sum of the log-probs so far, if the generation has them.
    logprob: Option<f64>,
    finished: Option<FinishReason>,
}

impl Choice {
    fn replay_last(&mut self, ending: Option<Ending>) {
        match (self.last_received.take(), ending) {
            (Some(token), Some(ending)) => self.output.push_last(token, ending, &mut Delta::default()),
            (Some(token), None) => self.output.push(token, &mut Delta::default()),
            (None, _) => {}
        }
    }

    fn delta(&mut self, choice: u32) -> Option<Event> {
        if self.tokens.is_empty() && self.released == Delta::default() {
            return None;
        }
        let Delta { text, reasoning, tool_calls } = take(&mut self.released);
        let call =
            |ToolCallDelta { index, id, name, arguments }| v1::ToolCallDelta { index, id, name, arguments };
        Some(Event::Delta(v1::Delta {
            choice,
            token_ids: take(&mut self.tokens),
            text,
            reasoning,
            tool_calls: tool_calls.into_iter().map(call).collect(),
            logprobs: take(&mut self.logprobs),
            unmask_steps: take(&mut self.unmask_steps),
        }))
    }
}

/// The optional parts of the output that a caller has asked for.
#[derive(Clone, Copy)]
pub(super) struct OutputOptions {
    logprobs: bool,
    /// Whether the text ends with the stop string or stop token that ended the choice.
    stop: bool,
    special_tokens: bool,
    pub(super) prompt_tokens: bool,
}

impl OutputOptions {
    pub(super) fn of(request: &v1::GenerateRequest) -> Self {
        Self {
            logprobs: request.logprobs || request.top_logprobs > 0 || request.processed_logprobs,
            stop: request.include_stop,
            special_tokens: request.keep_special_tokens,
            prompt_tokens: request.return_prompt_token_ids,
        }
    }
}

pub(super) struct Renderer {
    text: Arc<TextModel>,
    choices: Vec<Choice>,
    /// The choices that have had a token since the last Deltas.
    touched: Vec<u32>,
    stop_strings: Vec<String>,
    options: OutputOptions,
    /// The prompt, if the caller asked for it. Emptied when Started is sent.
    prompt_token_ids: Vec<u32>,
    prompt_tokens: u32,
    resumed_tokens: u32,
    new_tokens: u32,
    dropped_messages: u32,
}

impl Renderer {
    /// For a resumed generation, this replays the received tokens, in time proportional to their number.
    pub(super) fn new(
        model: &ServedModel,
        prompt: &[TokenId],
        generation: &Generation,
        options: OutputOptions,
        dropped_messages: usize,
    ) -> Self {
        let plan = OutputPlan::new(&model.text, &model.card, prompt, generation);
        let choice = |(index, received): (u32, &[TokenId])| {
            let mut output = plan.start(index);
            let mut sent = Delta::default();
            for &token in &received[..received.len().saturating_sub(1)] {
                output.push(token, &mut sent);
            }
            Choice {
                output,
                last_received: received.last().copied(),
                tokens: Vec::new(),
                logprobs: Vec::new(),
                unmask_steps: Vec::new(),
                released: Delta::default(),
                logprob: generation.logprobs.map(|_| 0.0),
                finished: None,
            }
        };
        Self {
            text: Arc::clone(&model.text),
            choices: generation.running_choices().map(choice).collect(),
            touched: Vec::new(),
            stop_strings: generation.stopping.strings.clone(),
            options,
            prompt_token_ids: prompt.iter().filter(|_| options.prompt_tokens).map(|token| token.0).collect(),
            prompt_tokens: prompt.len() as u32,
            resumed_tokens: generation.running_choices().map(|(_, received)| received.len() as u32).sum(),
            new_tokens: 0,
            dropped_messages: dropped_messages as u32,
        }
    }

    /// The fields of Started that describe the prompt.
    pub(super) fn started(&mut self) -> v1::Started {
        let prompt_token_ids = take(&mut self.prompt_token_ids);
        v1::Started { prompt_tokens: self.prompt_tokens, prompt_token_ids, ..v1::Started::default() }
    }

    pub(super) fn add_logprob(&mut self, choice: usize, logprob: f32) {
        if let Some(sum) = &mut self.choices[choice].logprob {
            *sum += f64::from(logprob);
        }
    }

    /// Leaves the sum of log-probs out of the choice's Finished, because a part of the sum cannot be known.
    pub(super) fn forget_logprob(&mut self, choice: usize) {
        self.choices[choice].logprob = None;
    }

    /// Renders reports that arrived together, as one Delta for each choice. The fleet has checked that each
    /// report is about a running choice.
    pub(super) fn render(&mut self, reports: impl Iterator<Item = Report>, events: &mut VecDeque<Event>) {
        for report in reports {
            match report {
                Report::Token { choice, drawn, ending, unmask_step } => {
                    self.choices[choice as usize].unmask_steps.extend(unmask_step);
                    self.push(choice, drawn, ending);
                    if ending.is_some() {
                        self.finish(choice, ending, events);
                    }
                }
                Report::Ended { choice, ending } => {
                    self.choices[choice as usize].replay_last(Some(ending));
                    self.finish(choice, Some(ending), events);
                }
                _ => {}
            }
        }
        events.extend(self.touched.drain(..).filter_map(|index| self.choices[index as usize].delta(index)));
    }

    fn push(&mut self, index: u32, drawn: Drawn, ending: Option<Ending>) {
        let Drawn { token, logprob, top, .. } = drawn;
        self.new_tokens += 1;
        self.add_logprob(index as usize, logprob.unwrap_or_default());
        let choice = &mut self.choices[index as usize];
        if choice.tokens.is_empty() {
            self.touched.push(index);
        }
        choice.tokens.push(token.0);
        choice.replay_last(None);
        match ending {
            Some(ending) => choice.output.push_last(token, ending, &mut choice.released),
            None => choice.output.push(token, &mut choice.released),
        }
        let tokenizer = self.text.tokenizer();
        match ending.filter(|_| self.options.stop) {
            Some(Ending::StopString(place)) => {
                choice.released.text.extend(self.stop_strings.get(place as usize).map(String::as_str));
            }
            Some(Ending::StopToken(token)) if self.options.special_tokens || !tokenizer.is_special(token) => {
                choice.released.text += &tokenizer.token_text(token);
            }
            _ => {}
        }
        if let Some(logprob) = logprob.filter(|_| self.options.logprobs) {
            let top = top.into_iter().map(|other| public_logprob(tokenizer, other)).collect();
            choice
                .logprobs
                .push(v1::TokenLogprob { top, ..public_logprob(tokenizer, TokenLogprob { token, logprob }) });
        }
    }

    /// Emits a choice's last Delta and its Finished. An `ending` of `None` means that the choice was
    /// cancelled.
    fn finish(&mut self, index: u32, ending: Option<Ending>, events: &mut VecDeque<Event>) {
        let (reason, matched) = match ending {
            Some(Ending::EndOfSequence) => (FinishReason::EndOfSequence, None),
            Some(Ending::StopString(place)) => {
                (FinishReason::Stop, self.stop_strings.get(place as usize).cloned().map(Matched::Stop))
            }
            Some(Ending::StopToken(token)) => (FinishReason::Stop, Some(Matched::StopTokenId(token.0))),
            Some(Ending::MaxTokens) => (FinishReason::MaxTokens, None),
            Some(Ending::ContextFull) => (FinishReason::ContextFull, None),
            Some(Ending::ToolCalls) => (FinishReason::ToolCalls, None),
            Some(Ending::Repetition) => (FinishReason::Repetition, None),
            None => (FinishReason::Cancelled, None),
        };
        let choice = &mut self.choices[index as usize];
        choice.finished = Some(reason);
        events.extend(choice.delta(index));
        let finished =
            v1::Finished { choice: index, reason: reason.into(), matched, logprob: choice.logprob };
        events.push_back(Event::Finished(finished));
    }

    /// Ends the choices that are still open as cancelled, and emits the Summary of a call that came at
    /// `arrived`.
    pub(super) fn close(&mut self, outcome: JobOutcome, arrived: Instant, events: &mut VecDeque<Event>) {
        for index in 0..self.choices.len() {
            let choice = &mut self.choices[index];
            if choice.finished.is_none() {
                choice.replay_last(None);
                choice.output.flush(&mut choice.released);
                self.finish(index as u32, None, events);
            }
        }
        events.push_back(Event::Summary(self.summary(outcome, arrived)));
    }

    pub(super) fn finish_reasons(&self) -> impl Iterator<Item = FinishReason> {
        self.choices.iter().filter_map(|choice| choice.finished)
    }

    fn summary(&self, outcome: JobOutcome, arrived: Instant) -> v1::Summary {
        let now = Instant::now();
        let cached_tokens = outcome.cached_tokens.unwrap_or(0).min(self.prompt_tokens);
        let placed = outcome.placed.unwrap_or(now);
        let rate = |tokens: u32, time: Duration| {
            if time.is_zero() { 0.0 } else { tokens as f32 / time.as_secs_f32() }
        };
        let (prefill_tokens_per_second, decode_tokens_per_second) =
            outcome.tokens.map_or((0.0, 0.0), |TokenTimes { first, latest }| {
                let prefilled = self.prompt_tokens - cached_tokens + self.resumed_tokens;
                // Each choice's first token comes from the prefill.
                let decoded = self.new_tokens.saturating_sub(self.choices.len() as u32);
                (rate(prefilled, first - placed), rate(decoded, latest - first))
            });
        v1::Summary {
            prompt_tokens: self.prompt_tokens,
            cached_tokens,
            completion_tokens: self.resumed_tokens + self.new_tokens,
            reasoning_tokens: self.choices.iter().map(|choice| choice.output.reasoning_tokens()).sum(),
            queue_time: wire_duration(placed - outcome.submitted),
            time_to_first_token: outcome.tokens.and_then(|times| wire_duration(times.first - arrived)),
            total_time: wire_duration(now - arrived),
            prefill_tokens_per_second,
            decode_tokens_per_second,
            handoffs: outcome.handoffs,
            fingerprint: outcome.fingerprint.unwrap_or_default(),
            dropped_messages: self.dropped_messages,
        }
    }
}

/// A log-prob as callers see it.
pub(super) fn public_logprob(
    tokenizer: &Tokenizer,
    TokenLogprob { token, logprob }: TokenLogprob,
) -> v1::TokenLogprob {
    let text = tokenizer.token_text(token);
    let bytes = tokenizer.token_bytes(token).to_vec();
    v1::TokenLogprob { token_id: token.0, logprob, token: text, bytes, top: Vec::new() }
}
