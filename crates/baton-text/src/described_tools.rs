//! Tells a model of its tools when its chat template does not, and asks for calls in Hermes' form.
//!
//! Such a template ignores calls and results too, so those become the text of ordinary messages. Resume tokens hold a
//! digest of the prompt, so the wording that the model sees must not change.

use serde_json::{Value, json};

use crate::parts;

/// Where the description of the tools goes.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// After the system message's own text, or in a new one.
    SystemMessage,
    /// Before the newest question, for a template that refuses system messages.
    LastQuestion,
}

/// Rewrites `messages` to describe `tools`, and to spell out calls and results. Every message keeps its index, so a
/// result that is merged into the one before it becomes null. Returns a system message to put first, if one is needed.
pub(crate) fn rewrite(messages: &mut [Value], tools: &[Value], place: Place) -> Option<Value> {
    let description = description(tools);
    let mut introduction = None;
    match place {
        Place::SystemMessage => match messages.first_mut().filter(|first| first["role"] == "system") {
            Some(system) => append(system, "\n\n", description),
            None => introduction = Some(json!({ "role": "system", "content": description })),
        },
        Place::LastQuestion => {
            if let Some(question) = messages.iter_mut().rfind(|message| message["role"] == "user") {
                let mut content = Value::from(description + "\n\n");
                parts::extend(&mut content, question["content"].take());
                question["content"] = content;
            }
        }
    }

    let mut first_result = None;
    for index in 0..messages.len() {
        if messages[index]["role"] != "tool" {
            first_result = None;
            spell_calls(&mut messages[index]);
            continue;
        }
        let mut result = Value::from("<tool_response>\n");
        parts::extend(&mut result, messages[index].take()["content"].take());
        parts::extend(&mut result, "\n</tool_response>");
        match first_result {
            Some(first) => append(&mut messages[first], "\n", result),
            None => {
                messages[index] = json!({ "role": "user", "content": result });
                first_result = Some(index);
            }
        }
    }
    introduction
}

fn description(tools: &[Value]) -> String {
    let tools: Vec<String> = tools.iter().map(|tool| tool["function"].to_string()).collect();
    format!(
        "You can call these tools:\n{}\n\nTo call one, write its name and arguments as JSON between tags:\n\
         <tool_call>\n{{\"name\": NAME, \"arguments\": ARGUMENTS}}\n</tool_call>\n\
         Its result then comes between <tool_response> tags.",
        tools.join("\n")
    )
}

fn spell_calls(message: &mut Value) {
    let calls =
        message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls")).unwrap_or_default();
    for call in calls.as_array().into_iter().flatten() {
        let name = &call["function"]["name"];
        let arguments = &call["function"]["arguments"];
        let call = format!("<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>");
        append(message, "\n", call);
    }
}

fn append(message: &mut Value, separator: &str, more: impl Into<Value>) {
    let content = &mut message["content"];
    if !content.is_null() && *content != "" {
        parts::extend(content, separator);
    }
    parts::extend(content, more);
}
