//! A stand-in for a model. Each token is a letter that follows from its seed, choice and position,
//! so that a lost or doubled one shows.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use baton_core::{
    Drawn, Ending, Error, Filters, Generation, Job, ModelCard, Reason, Report, Scored, Scoring, Task,
    TextFiles, TokenId, TokenLogprob,
};
use baton_text::{Delta, Output, OutputPlan, TextModel};

pub(crate) const EOS: u32 = 2;
const LETTER_A: u32 = 67;

pub(crate) static FILES: LazyLock<TextFiles> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/text/qwen");
    let read = |name: &str| (name.to_owned(), std::fs::read(folder.join(name)).unwrap());
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"].map(read).into()
});
pub(crate) static TEXT: LazyLock<Arc<TextModel>> =
    LazyLock::new(|| Arc::new(TextModel::new(&FILES).unwrap()));

pub(crate) fn card() -> ModelCard {
    ModelCard {
        name: "tiny".into(),
        architecture: "qwen3".into(),
        revision: "one".into(),
        context_length: 4096,
        vocab_size: 448,
        eos: vec![TokenId(EOS)],
        format: TEXT.detected_format(),
        ..ModelCard::default()
    }
}

pub(crate) fn encode(text: &str) -> Vec<u32> {
    TEXT.tokenizer().encode(text, false).unwrap().into_iter().map(|token| token.0).collect()
}

/// A choice's first `count` tokens. With seed 0, choice 0 spells the alphabet.
pub(crate) fn letters(seed: u64, choice: u32, count: usize) -> Vec<u32> {
    (0..count).map(|position| letter(seed, choice, position)).collect()
}

fn letter(seed: u64, choice: u32, position: usize) -> u32 {
    LETTER_A + ((seed % 26 + 7 * u64::from(choice) + position as u64) % 26) as u32
}

/// The log-prob of a token at a position of the whole sequence.
pub(crate) fn logprob(token: u32, position: usize) -> f32 {
    -(((token as usize * 7919 + position * 104_729) % 1009) as f32) / 997.0
}

/// The same after the filters. A `top_k` rules out all but the letters.
pub(crate) fn processed_logprob(token: u32, position: usize, filters: Filters) -> f32 {
    if filters.top_k > 0 && !(LETTER_A..LETTER_A + 26).contains(&token) {
        return f32::NEG_INFINITY;
    }
    logprob(token, position) * filters.top_p / (filters.temperature + 1.0) - filters.min_p
}

/// The same number of them whatever the card says, as a large vocabulary's would take seconds to send.
pub(crate) fn logits(position: u32) -> impl Iterator<Item = f32> {
    (0..448).map(move |token| (token + position) as f32)
}

/// The score of a pair with this many tokens. Many tie, and some are negative.
pub(crate) fn relevance(tokens: usize) -> f32 {
    (tokens % 4) as f32 - 1.5
}

fn likeliest(count: u32) -> Vec<TokenLogprob> {
    (0..count)
        .map(|rank| TokenLogprob { token: TokenId(LETTER_A + rank), logprob: -1.0 - rank as f32 })
        .collect()
}

struct Choice {
    index: u32,
    tokens: usize,
    output: Output,
}

/// A job on a fake worker.
pub(crate) struct Running {
    pub(crate) job: Job,
    /// What every choice says before it ends its turn, in place of letters.
    script: Option<Vec<u32>>,
    choices: Vec<Choice>,
    /// The next to be scored.
    position: u32,
    pub(crate) over: bool,
}

impl Running {
    /// Replays the given tokens, and fails a job whose tokens are not those that it would have made.
    pub(crate) fn new(job: Job, card: &ModelCard, script: Option<&str>, reports: &mut Vec<Report>) -> Self {
        let mut running =
            Self { job, script: script.map(encode), choices: Vec::new(), position: 1, over: false };
        match running.job.task.clone() {
            Task::Generate(generation) => running.replay(&generation, card, reports),
            Task::Score(scoring) => running.position = scoring.first_position.max(1),
            Task::Embed(_) | Task::Rerank { .. } => {}
        }
        running
    }

    fn replay(&mut self, generation: &Generation, card: &ModelCard, reports: &mut Vec<Report>) {
        let plan = OutputPlan::new(&TEXT, card, &self.job.prompt, generation);
        for (index, given) in generation.running_choices() {
            let output = plan.start(index);
            let mut choice = Choice { index, tokens: 0, output };
            let mut ending = None;
            for &token in given {
                let (drawn, next_ending) = self.draw(generation, &mut choice);
                if drawn.token != token || std::mem::replace(&mut ending, next_ending).is_some() {
                    reports.push(Report::Failed(Error::new(Reason::Internal, "a given token is wrong")));
                    self.over = true;
                    return;
                }
            }
            match ending {
                Some(ending) => reports.push(Report::Ended { choice: index, ending }),
                None => self.choices.push(choice),
            }
        }
        self.over = self.choices.is_empty();
    }

    pub(crate) fn step(&mut self, reports: &mut Vec<Report>) {
        match self.job.task.clone() {
            Task::Generate(generation) => {
                for mut choice in std::mem::take(&mut self.choices) {
                    let (drawn, ending) = self.draw(&generation, &mut choice);
                    reports.push(Report::Token { choice: choice.index, drawn, ending, unmask_step: None });
                    self.choices.extend(ending.is_none().then_some(choice));
                }
                self.over = self.choices.is_empty();
            }
            Task::Score(scoring) => {
                let end = (self.position + 8).min(self.job.prompt.len() as u32 + 1);
                reports.extend(
                    (self.position..end).map(|position| Report::Scored(self.score(scoring, position))),
                );
                self.position = end;
                self.over = end as usize > self.job.prompt.len();
            }
            Task::Embed(pooling) => {
                reports.push(Report::Embedded(vec![self.job.prompt.len() as f32, pooling as u8 as f32]));
                self.over = true;
            }
            Task::Rerank { .. } => {
                reports.push(Report::Embedded(vec![relevance(self.job.prompt.len())]));
                self.over = true;
            }
        }
    }

    fn draw(&self, generation: &Generation, choice: &mut Choice) -> (Drawn, Option<Ending>) {
        let token = match &self.script {
            Some(script) => script.get(choice.tokens).copied().unwrap_or(EOS),
            None => letter(generation.sampling.seed, choice.index, choice.tokens),
        };
        let position = self.job.prompt.len() + choice.tokens;
        choice.tokens += 1;
        choice.output.push(TokenId(token), &mut Delta::default());
        let stopping = &generation.stopping;
        let endings = [
            (token == EOS && choice.output.calls_closed() > 0).then_some(Ending::ToolCalls),
            (token == EOS).then_some(Ending::EndOfSequence),
            stopping.tokens.contains(&TokenId(token)).then_some(Ending::StopToken(TokenId(token))),
            choice.output.stop_string().map(Ending::StopString),
            (stopping.max_tokens == Some(choice.tokens as u32)).then_some(Ending::MaxTokens),
            (position + 1 == stopping.context_limit as usize).then_some(Ending::ContextFull),
        ];
        let sampling = &generation.sampling;
        let logprob = match generation.processed_logprobs {
            true => processed_logprob(token, position, sampling.filters()) - sampling.presence_penalty,
            false => logprob(token, position),
        };
        let drawn = Drawn {
            token: TokenId(token),
            logprob: generation.logprobs.map(|_| logprob),
            top: likeliest(generation.logprobs.unwrap_or(0)),
            ..Drawn::default()
        };
        (drawn, endings.into_iter().flatten().next())
    }

    fn score(&self, scoring: Scoring, position: u32) -> Scored {
        let own = |&token: &TokenId| {
            let logprob = match scoring.processed {
                Some(filters) => processed_logprob(token.0, position as usize, filters),
                None => logprob(token.0, position as usize),
            };
            TokenLogprob { token, logprob }
        };
        Scored {
            position,
            token: self.job.prompt.get(position as usize).map(own),
            top: likeliest(scoring.top_logprobs),
            logits: logits(position).filter(|_| scoring.raw_logits).collect(),
        }
    }
}
