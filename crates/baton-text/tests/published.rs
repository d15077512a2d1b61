//! Baton beside transformers, on published templates. `fixtures/published.py` writes the cases and runs this.

use baton_core::ReasoningFormat;
use serde_json::{Value, json};

use crate::calls::{calling, calls};
use crate::support::{Request, with_file};
use crate::templates::chat_of;

/// How one template differs, and how many of its results were compared.
fn compare(template: &Value) -> (Vec<String>, usize) {
    let model = match with_file("qwen", "chat_template.jinja", template["source"].as_str().unwrap()) {
        Ok(model) => model,
        Err(error) => return (vec![error.message], 0),
    };
    let format = model.detected_format();
    let cases = template["cases"].as_array().unwrap();
    let mut differences = Vec::new();
    for case in cases {
        let name = &case["name"];
        match (model.chat(&chat_of(case), format), case["text"].as_str()) {
            (Ok(prompt), Some(text)) if prompt.text != text => {
                let same =
                    prompt.text.chars().zip(text.chars()).take_while(|(ours, theirs)| ours == theirs).count();
                let around =
                    |text: &str| text.chars().skip(same.saturating_sub(40)).take(100).collect::<String>();
                differences.push(format!("{name}: {:?}, not {:?}", around(&prompt.text), around(text)));
            }
            (Err(error), Some(_)) => differences.push(format!("{name}: {}", error.message)),
            // For a template that has no place for tools, Baton describes them itself and rewrites their turns.
            (Ok(prompt), None) if prompt.describes_tools => {}
            (Err(error), None) if case["error"] == "the template ignores the tools" => {
                differences.push(format!("{name}: {}, not described tools", error.message));
            }
            (Ok(_), None) => differences.push(format!("{name}: no error, not {}", case["error"])),
            _ => {}
        }
    }

    let Some(expected) = template.get("formats") else { return (differences, cases.len()) };
    let detected = json!([format.reasoning, format.tools]);
    if detected != *expected {
        differences.push(format!("the formats are {detected}, not {expected}"));
    }
    if let Some(reply) = template["reply"].as_str() {
        let mut request = calling(Request::new("llama3"), format.tools, &template["schema"]);
        request.format.reasoning = ReasoningFormat::None;
        let read = calls(&request.run(&request.bytewise(reply)));
        if read != template["calls"] {
            differences.push(format!("the calls of {reply:?} are read as {read}"));
        }
    }
    (differences, cases.len())
}

#[test]
#[ignore = "needs the cases that fixtures/published.py writes"]
fn published_templates_agree_with_transformers() {
    let path = std::env::var("BATON_PUBLISHED_CASES").unwrap();
    let mut templates = 0;
    let mut compared = 0;
    let mut different = 0;
    for line in std::fs::read_to_string(path).unwrap().lines() {
        let template: Value = serde_json::from_str(line).unwrap();
        let (differences, count) = compare(&template);
        differences.iter().for_each(|difference| println!("{}, {difference}", template["name"]));
        templates += 1;
        compared += count;
        different += differences.len();
    }
    println!("{templates} templates, {compared} results compared, {different} differences");
    assert!(compared > 0 && different == 0);
}
