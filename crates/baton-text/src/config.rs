//! What `tokenizer_config.json`, `special_tokens_map.json` and the template files say.

use std::borrow::Cow;

use baton_core::{Result, TextFiles, decode_text};
use serde_json::{Map, Value};

use crate::model_fault;

pub(crate) struct Config {
    /// Each named special token, such as `bos_token`, with its spelling. Templates see these as variables.
    pub(crate) named_tokens: Vec<(String, String)>,
    pub(crate) add_bos_token: bool,
    pub(crate) default_template: Option<String>,
    /// Replaces the default template when a request has tools.
    pub(crate) tool_template: Option<String>,
}

impl Config {
    pub(crate) fn read(files: &TextFiles) -> Result<Self> {
        let mut settings = json_object(files, "special_tokens_map.json")?;
        settings
            .extend(json_object(files, "tokenizer_config.json")?.into_iter().filter(|(_, v)| !v.is_null()));

        let named_tokens = settings
            .iter()
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| {
                let spelling = token.get("content").unwrap_or(token).as_str()?;
                Some((name.clone(), spelling.to_owned()))
            })
            .collect();

        let template_file = text_file(files, "chat_template.jinja")?;
        let (default_template, tool_template) = match (template_file, settings.get("chat_template")) {
            (Some(source), _) => (Some(source.into_owned()), None),
            (None, Some(Value::String(source))) => (Some(source.clone()), None),
            (None, Some(Value::Array(list))) => (named(list, "default"), named(list, "tool_use")),
            (None, None) => (None, None),
            (None, Some(_)) => {
                return Err(model_fault(
                    "chat_template in tokenizer_config.json must be a string or a list of named templates",
                ));
            }
        };
        let tool_file = text_file(files, "additional_chat_templates/tool_use.jinja")?;
        let tool_template = tool_file.map(Cow::into_owned).or(tool_template);
        let add_bos_token = settings.get("add_bos_token") == Some(&Value::Bool(true));
        Ok(Self { named_tokens, add_bos_token, default_template, tool_template })
    }

    pub(crate) fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.iter().find(|(key, _)| key == name).map(|(_, spelling)| spelling.as_str())
    }

    /// The sources of all templates, joined, for searching.
    pub(crate) fn template_sources(&self) -> String {
        self.default_template.iter().chain(&self.tool_template).map(String::as_str).collect()
    }
}

fn named(templates: &[Value], name: &str) -> Option<String> {
    let entry = templates.iter().find(|entry| entry["name"] == name)?;
    entry["template"].as_str().map(str::to_owned)
}

/// The text of the file `name`, if the model has it.
pub(crate) fn text_file<'a>(files: &'a TextFiles, name: &str) -> Result<Option<Cow<'a, str>>> {
    let Some(bytes) = files.get(name) else { return Ok(None) };
    match decode_text(bytes) {
        Ok(text) if !text.contains('\0') => Ok(Some(text)),
        _ => Err(model_fault(format!("{name} is not UTF-8 text; save it as UTF-8"))),
    }
}

fn json_object(files: &TextFiles, name: &str) -> Result<Map<String, Value>> {
    let Some(text) = text_file(files, name)? else { return Ok(Map::new()) };
    serde_json::from_str(&text).map_err(|error| model_fault(format!("{name} is not a JSON object: {error}")))
}
