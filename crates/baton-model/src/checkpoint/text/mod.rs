//! The tokenizer and template files, which this crate finds and passes on.

mod added_tokens;
pub(super) mod byte_level;
#[cfg(test)]
mod tests;
mod tiktoken;

use std::path::Path;

use baton_core::TextFiles;
use serde_json::{Map, Value, json};

use crate::keys::ConfigKeys;
use crate::{ModelError, ModelOptions, files};

const PLACEHOLDER_TEMPLATE: &str = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n\
    {% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";

pub(crate) fn read(folder: &Path, options: &ModelOptions, vocab: usize) -> Result<TextFiles, ModelError> {
    if files::tokenizer(|name| files::is_listed(&folder.join(name))).is_some() {
        read_published(folder, vocab)
    } else if options.random_weights {
        placeholder(vocab)
    } else {
        let problem = "is missing; download it, or write it with transformers' AutoTokenizer.save_pretrained";
        Err(ModelError::file(&folder.join(files::TOKENIZER), problem))
    }
}

/// Uses the processor's chat template, unless there is a chat_template.jinja. It is preferred to the one in the
/// tokenizer's config, because it handles images.
pub(super) fn add_processor_template(text: &mut TextFiles, folder: &Path) -> Result<(), ModelError> {
    let path = folder.join(files::PROCESSOR_TEMPLATE);
    if !text.contains_key(files::CHAT_TEMPLATE)
        && let Some(json) = files::read_optional_text(&path)?
    {
        let template: String = ConfigKeys::parse(&path, &json)?.require("chat_template")?;
        text.insert(files::CHAT_TEMPLATE.to_owned(), template.into_bytes());
    }
    Ok(())
}

/// Replaces all of the model's templates with the one at `path`.
pub(super) fn replace_template(text: &mut TextFiles, path: &Path) -> Result<(), ModelError> {
    text.insert(files::CHAT_TEMPLATE.to_owned(), read_own_template(path)?.into_bytes());
    text.remove(files::TOOL_TEMPLATE);
    Ok(())
}

fn read_own_template(path: &Path) -> Result<String, ModelError> {
    if !path.is_file() {
        return Err(ModelError::file(
            path,
            "is not a file; --chat-template takes the path of a Jinja template",
        ));
    }
    let template = files::read_text(path)?;
    match template.trim_end() {
        "" => Err(ModelError::file(path, "is empty; --chat-template takes a Jinja template")),
        // Blank lines that an editor left after the last tag would end every prompt.
        trimmed if trimmed.ends_with("%}") => Ok(trimmed.to_owned()),
        _ => Ok(template),
    }
}

fn read_published(folder: &Path, vocab: usize) -> Result<TextFiles, ModelError> {
    let mut text = TextFiles::new();
    let mut config = Map::new();
    for name in [files::SPECIAL_TOKENS, files::TOKENIZER_CONFIG, files::CHAT_TEMPLATE, files::TOOL_TEMPLATE] {
        let path = folder.join(name);
        let Some(contents) = files::read_optional_text(&path)? else { continue };
        if name.ends_with(".json") {
            let keys: Map<String, Value> = files::parse_json(&path, &contents)?;
            // As in transformers, a config that lists its added tokens takes the older file's place.
            if keys.contains_key("added_tokens_decoder") {
                config.clear();
            }
            config.extend(keys.into_iter().filter(|(_, value)| !value.is_null()));
        }
        text.insert(name.to_owned(), contents.into_bytes());
    }

    let path = folder.join(files::TOKENIZER);
    let published = if files::is_listed(&path) {
        files::read_text(&path)?
    } else {
        tiktoken::convert(folder, &config, vocab)?
    };
    let merged = added_tokens::merge(&published, &config).or_else(|error| {
        // If tokenizer.json parses, the fault is in the config.
        files::parse_json::<added_tokens::Tokenizer>(&path, &published)?;
        let problem = format!("has an added_tokens_decoder that is not valid ({error}); correct it");
        Err(ModelError::file(&folder.join(files::TOKENIZER_CONFIG), problem))
    })?;
    text.insert(files::TOKENIZER.to_owned(), merged.unwrap_or(published).into_bytes());
    Ok(text)
}

/// An entry of `added_tokens` in a tokenizer.json. The tokenizer matches these before it splits the text.
pub(super) fn added_token(id: usize, content: &str, is_special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": is_special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// A byte-level tokenizer with no merges, in which every id from 256 on decodes to ` t<id>`.
pub(super) fn placeholder(vocab: usize) -> Result<TextFiles, ModelError> {
    if vocab < 256 {
        return Err(ModelError::Unsupported(format!(
            "vocab_size is {vocab}; without a tokenizer.json it must be at least 256, one token for each byte"
        )));
    }
    let bytes = byte_level::alphabet().into_iter().map(String::from);
    let words = (256..vocab).map(|id| format!("Ġt{id}"));
    let ids: Map<_, _> = bytes.chain(words).enumerate().map(|(id, token)| (token, id.into())).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level::WordSplitter::Gpt2.pre_tokenizer(),
        "decoder": byte_level::decoder(),
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    });
    Ok(TextFiles::from([
        (files::TOKENIZER.to_owned(), tokenizer.to_string().into_bytes()),
        (files::CHAT_TEMPLATE.to_owned(), PLACEHOLDER_TEMPLATE.into()),
    ]))
}
