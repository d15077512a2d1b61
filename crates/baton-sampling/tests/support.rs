use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use baton_core::{
    Draw, Ending, Generation, Job, JobSpec, ModelCard, PageHash, Priority, Result, Rules, Stopping, Task,
    TextFiles, TokenId, Tool, ToolChoice, ToolUse,
};
use baton_sampling::{ChoiceState, ModelRules};
use baton_text::{Chat, Delta, Message, OutputPlan, TextModel};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

pub(crate) const FAMILIES: [&str; 5] = ["qwen", "llama3", "mistral", "harmony", "sentencepiece"];
pub(crate) const EOS: TokenId = TokenId(2);
/// More than any of the tokenizers has.
pub(crate) const VOCAB_SIZE: u32 = 512;

fn files(family: &str) -> TextFiles {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/text").join(family);
    let names = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];
    let files =
        names.into_iter().filter_map(|name| Some((name.into(), std::fs::read(folder.join(name)).ok()?)));
    files.collect()
}

fn load(family: &str) -> Arc<TextModel> {
    TextModel::new(&files(family)).unwrap().into()
}

/// A model and a request to it.
#[derive(Clone)]
pub(crate) struct Request {
    pub(crate) text: Arc<TextModel>,
    pub(crate) card: ModelCard,
    pub(crate) prompt: Vec<TokenId>,
    pub(crate) generation: Generation,
}

impl Request {
    pub(crate) fn new(family: &str) -> Self {
        static MODELS: LazyLock<HashMap<&str, Arc<TextModel>>> =
            LazyLock::new(|| FAMILIES.map(|family| (family, load(family))).into());
        let text = Arc::clone(&MODELS[family]);
        let format = text.detected_format();
        let question = Message { role: "user".into(), content: Some("Hi".into()), ..Message::default() };
        let stopping = Stopping { context_limit: 4096, ..Stopping::default() };
        Self {
            prompt: text.chat(&Chat { messages: vec![question], ..Chat::default() }, format).unwrap().tokens,
            card: ModelCard {
                context_length: 4096,
                vocab_size: VOCAB_SIZE,
                eos: vec![EOS],
                format,
                ..Default::default()
            },
            generation: Generation { choices: vec![Some(Vec::new())], stopping, ..Generation::default() },
            text,
        }
    }

    /// A request to the `llama3` model, whose tokenizer has gained these special tokens.
    pub(crate) fn with_special_tokens<'a>(spellings: impl IntoIterator<Item = &'a str>) -> Self {
        let mut files = files("llama3");
        let mut tokenizer: serde_json::Value = serde_json::from_slice(&files["tokenizer.json"]).unwrap();
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        for spelling in spellings {
            let mut token = added[0].clone();
            token["content"] = spelling.into();
            added.push(token);
        }
        files.insert("tokenizer.json".into(), tokenizer.to_string().into());
        Self { text: TextModel::new(&files).unwrap().into(), ..Self::new("llama3") }
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Generation)) -> Self {
        change(&mut self.generation);
        self
    }

    pub(crate) fn with_tools(self, choice: ToolChoice, tools: &[(&str, &str)]) -> Self {
        let tools = tools
            .iter()
            .map(|&(name, schema)| Tool { name: name.into(), parameters: schema.into() })
            .collect();
        self.with(|generation| generation.tools = Some(ToolUse { tools, choice, ..ToolUse::default() }))
    }

    pub(crate) fn job(&self) -> Job {
        let task = Task::Generate(self.generation.clone().into());
        let spec = JobSpec {
            prompt: self.prompt.clone(),
            media: Vec::new(),
            cache_root: PageHash::root("", ""),
            adapter: None,
            priority: Priority::Standard,
            task,
        };
        Job::new(spec, &self.card).unwrap()
    }

    pub(crate) fn model_rules(&self) -> ModelRules {
        ModelRules::new(Arc::clone(&self.text), self.card.clone())
    }

    pub(crate) fn start(&self, given: &[TokenId]) -> Result<ChoiceState> {
        self.model_rules().plan(&self.job())?.start(0, given)
    }

    /// How the last of these tokens ends the choice, if it does.
    #[track_caller]
    pub(crate) fn ending(&self, given: &[TokenId]) -> Option<Ending> {
        match self.start(given).unwrap() {
            ChoiceState::Running(_) => None,
            ChoiceState::Ended(ending) => Some(ending),
        }
    }

    #[track_caller]
    pub(crate) fn draw(&self, given: &[TokenId]) -> Draw {
        prepare(running(self.start(given)).as_mut())
    }

    /// The tokens that may follow this output, as text.
    #[track_caller]
    pub(crate) fn next(&self, output: &str) -> Vec<String> {
        let tokens = allowed(&self.draw(&self.tokens(output)));
        tokens.into_iter().map(|token| self.text.tokenizer().token_text(token)).collect()
    }

    #[track_caller]
    pub(crate) fn allows(&self, output: &str, next: &str) -> bool {
        self.next(output).iter().any(|token| token == next)
    }

    /// The tokens of this text, without the space that SentencePiece would put first.
    pub(crate) fn tokens(&self, text: &str) -> Vec<TokenId> {
        let tokenizer = self.text.tokenizer();
        tokenizer.encode(&(tokenizer.token_text(EOS) + text), false).unwrap().split_off(1)
    }

    /// Plays a model that picks allowed tokens at random, with a liking for those that close things.
    pub(crate) fn walk(&self, rules: &mut dyn Rules, seed: u64) -> Walk {
        let tokenizer = self.text.tokenizer();
        let mut rng = StdRng::seed_from_u64(seed);
        let mut tokens = Vec::new();
        let mut draws = Vec::new();
        loop {
            let draw = prepare(rules);
            let allowed = allowed(&draw);
            let closes = |token: &&TokenId| {
                tokenizer.is_special(**token)
                    || matches!(tokenizer.token_bytes(**token), [.., b'"' | b'}' | b']' | b'>' | b','])
            };
            let closers: Vec<_> = allowed.iter().filter(closes).copied().collect();
            let pool = if !closers.is_empty() && rng.random_bool(0.25) { closers } else { allowed };
            tokens.push(*pool.choose(&mut rng).unwrap());
            draws.push(draw);
            if let Some(ending) = rules.accept(tokens[tokens.len() - 1]).unwrap() {
                return Walk { output: self.render(&tokens, ending), tokens, draws, ending };
            }
        }
    }

    /// Walks for the seeds from 0, from one plan.
    pub(crate) fn walks(&self, count: u64) -> Vec<Walk> {
        let model_rules = self.model_rules();
        let job = self.job();
        let plan = model_rules.plan(&job).unwrap();
        (0..count).map(|seed| self.walk(running(plan.start(0, &[])).as_mut(), seed)).collect()
    }

    /// What a router makes of these tokens.
    pub(crate) fn render(&self, tokens: &[TokenId], ending: Ending) -> Delta {
        let mut output = OutputPlan::new(&self.text, &self.card, &self.prompt, &self.generation).start(0);
        let mut delta = Delta::default();
        let (&last, rest) = tokens.split_last().unwrap();
        rest.iter().for_each(|&token| output.push(token, &mut delta));
        output.push_last(last, ending, &mut delta);
        delta
    }
}

pub(crate) struct Walk {
    pub(crate) tokens: Vec<TokenId>,
    /// The draw of each token.
    pub(crate) draws: Vec<Draw>,
    pub(crate) ending: Ending,
    pub(crate) output: Delta,
}

#[track_caller]
pub(crate) fn running(start: Result<ChoiceState>) -> Box<dyn Rules> {
    match start.unwrap() {
        ChoiceState::Running(rules) => rules,
        ChoiceState::Ended(ending) => panic!("the choice ended: {ending:?}"),
    }
}

/// Computes the next mask as the worker does, on another thread.
pub(crate) fn run_mask_task(rules: &mut dyn Rules) {
    if let Some(task) = rules.mask_task() {
        assert!(!rules.is_ready() && rules.mask_task().is_none());
        std::thread::spawn(task.run).join().unwrap();
    }
    assert!(rules.is_ready());
}

pub(crate) fn prepare(rules: &mut dyn Rules) -> Draw {
    let mut draw = Draw::default();
    rules.prepare(&mut draw, None).unwrap();
    draw
}

/// The logits as a device has them after a draw's edits.
pub(crate) fn edited(draw: &Draw, logits: &[f32]) -> Vec<f32> {
    let mut logits = logits.to_vec();
    let mut seen = std::collections::HashSet::new();
    for edit in &draw.edits.sparse {
        assert!(seen.insert(edit.token), "token {} has two edits", edit.token);
        logits[edit.token.index()] = edit.apply(logits[edit.token.index()]);
    }
    let words = &draw.edits.allowed;
    let first_masked = draw.edits.first_masked.map_or(usize::MAX, TokenId::index);
    for (id, logit) in logits.iter_mut().enumerate() {
        if id >= first_masked
            || !words.is_empty() && words.get(id / 32).is_none_or(|word| word >> (id % 32) & 1 == 0)
        {
            *logit = f32::NEG_INFINITY;
        }
    }
    logits
}

pub(crate) fn allowed(draw: &Draw) -> Vec<TokenId> {
    let logits = edited(draw, &[0.0; VOCAB_SIZE as usize]);
    (0..VOCAB_SIZE).map(TokenId).filter(|token| logits[token.index()].is_finite()).collect()
}

pub(crate) fn ids(ids: impl IntoIterator<Item = u32>) -> Vec<TokenId> {
    ids.into_iter().map(TokenId).collect()
}
