use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use baton_core::{Ending, Generation, ModelCard, OutputFormat, TextFiles, TokenId, Tool, ToolUse};
use baton_text::{Chat, Delta, Message, Output, OutputPlan, TextModel};

pub(crate) const FAMILIES: [&str; 5] = ["qwen", "llama3", "mistral", "harmony", "sentencepiece"];
pub(crate) const EOS: TokenId = TokenId(2);

pub(crate) fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path)
}

/// The tokenizer's files of a tiny checkpoint.
pub(crate) fn checkpoint_files(model: &str) -> TextFiles {
    let read = |name: &str| (name.into(), std::fs::read(fixture("models").join(model).join(name)).unwrap());
    ["tokenizer.json", "tokenizer_config.json"].map(read).into()
}

pub(crate) fn files(family: &str) -> TextFiles {
    let folder = fixture("text").join(family);
    let read = |entry: std::fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())
    };
    folder.read_dir().unwrap().map(|entry| read(entry.unwrap())).collect()
}

pub(crate) fn model(family: &str) -> &'static Arc<TextModel> {
    static MODELS: LazyLock<HashMap<&str, Arc<TextModel>>> = LazyLock::new(|| {
        FAMILIES.map(|family| (family, TextModel::new(&files(family)).unwrap().into())).into()
    });
    &MODELS[family]
}

pub(crate) fn with_file(
    family: &str,
    name: &str,
    content: impl Into<Vec<u8>>,
) -> baton_core::Result<TextModel> {
    let mut files = files(family);
    files.insert(name.into(), content.into());
    TextModel::new(&files)
}

pub(crate) fn with_template(family: &str, template: &str) -> TextModel {
    with_file(family, "chat_template.jinja", template).unwrap()
}

pub(crate) fn say(role: &str, content: &str) -> Message {
    Message { role: role.into(), content: Some(content.into()), ..Message::default() }
}

pub(crate) fn ask(content: &str) -> Chat {
    Chat { messages: vec![say("user", content)], ..Chat::default() }
}

/// A request to one model, from which outputs start.
#[derive(Clone)]
pub(crate) struct Request {
    pub(crate) model: &'static Arc<TextModel>,
    pub(crate) format: OutputFormat,
    pub(crate) prompt: Vec<TokenId>,
    pub(crate) generation: Generation,
}

impl Request {
    /// A question, with the tools `add` and `now`.
    pub(crate) fn new(family: &str) -> Self {
        let model = model(family);
        let format = model.detected_format();
        let tools = ["add", "now"].map(|name| Tool { name: name.into(), ..Tool::default() }).into();
        let generation =
            Generation { tools: Some(ToolUse { tools, ..ToolUse::default() }), ..Generation::default() };
        Self { model, format, prompt: model.chat(&ask("Hi"), format).unwrap().tokens, generation }
    }

    pub(crate) fn stopping_at(mut self, strings: &[impl ToString]) -> Self {
        self.generation.stopping.strings = strings.iter().map(ToString::to_string).collect();
        self
    }

    pub(crate) fn output(&self, choice: u32) -> Output {
        let card = ModelCard { eos: vec![EOS], format: self.format, ..ModelCard::default() };
        OutputPlan::new(self.model, &card, &self.prompt, &self.generation).start(choice)
    }

    /// The tokens of this text, without the space that SentencePiece would put first.
    pub(crate) fn tokens(&self, text: &str) -> Vec<TokenId> {
        let tokenizer = self.model.tokenizer();
        tokenizer.encode(&(tokenizer.token_text(EOS) + text), false).unwrap().split_off(1)
    }

    /// The same text with one token for each byte, but for special tokens.
    pub(crate) fn bytewise(&self, text: &str) -> Vec<TokenId> {
        let tokenizer = self.model.tokenizer();
        let ids = || (0..tokenizer.vocab_size() as u32).map(TokenId);
        let of_byte = |byte: &u8| ids().find(|&id| tokenizer.token_bytes(id) == [*byte]).unwrap();
        let split = |token| match tokenizer.is_special(token) {
            true => vec![token],
            false => tokenizer.token_bytes(token).iter().map(of_byte).collect(),
        };
        self.tokens(text).into_iter().flat_map(split).collect()
    }

    /// All that these tokens, and then an end-of-sequence token, release.
    pub(crate) fn run(&self, tokens: &[TokenId]) -> Delta {
        let mut output = self.output(0);
        let mut delta = Delta::default();
        tokens.iter().for_each(|&token| output.push(token, &mut delta));
        output.push_last(EOS, Ending::EndOfSequence, &mut delta);
        delta
    }
}
