use baton_core::{MediaSpan, OutputFormat, Reason, Result};
use baton_text::{Chat, ChatPrompt, Message, Part, PromptImage, TextModel, ToolDefinition};

use crate::support::{ask, checkpoint_files, say};

/// A template that reads content only as a list, as SmolVLM's does.
const LISTS_ONLY: &str = "{% for message in messages %}<|im_start|>{{ message.role }}:\
    {% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}\
    {% elif part.type == 'image' %}<image>{% endif %}{% endfor %}<|im_end|>{% endfor %}";

fn with_template(template: &str) -> TextModel {
    let mut files = checkpoint_files("idefics3");
    files.insert("chat_template.jinja".into(), template.into());
    TextModel::new(&files).unwrap()
}

/// One tile, in a row of this many tokens.
fn image(model: &TextModel, columns: u32) -> Part {
    Part::Image(PromptImage {
        mark: "<image>",
        text: format!("\n<global-img>{}\n", "<image>".repeat(columns as usize)),
        placeholder: model.tokenizer().token("<image>").unwrap(),
        grids: vec![MediaSpan { start: 0, rows: 1, columns }],
    })
}

fn text(text: &str) -> Part {
    Part::Text(text.into())
}

fn show(role: &str, parts: impl Into<Vec<Part>>) -> Message {
    Message { role: role.into(), parts: parts.into(), ..Message::default() }
}

fn chat_of(messages: impl Into<Vec<Message>>) -> Chat {
    Chat { messages: messages.into(), ..Chat::default() }
}

/// Also checks that the spans are exactly the prompt's placeholders.
fn render(model: &TextModel, chat: &Chat) -> Result<ChatPrompt> {
    let prompt = model.chat(chat, OutputFormat::default())?;
    let placeholder = model.tokenizer().token("<image>").unwrap();
    let placeholders = (0..prompt.tokens.len()).filter(|&at| prompt.tokens[at] == placeholder);
    assert!(prompt.images.iter().flatten().flatten().flat_map(MediaSpan::positions).eq(placeholders));
    Ok(prompt)
}

#[test]
fn text_is_a_string_unless_the_template_reads_only_lists() {
    assert_eq!(render(&with_template(LISTS_ONLY), &ask("Hi")).unwrap().text, "<|im_start|>user:Hi<|im_end|>");
    let both = with_template(
        "{% for m in messages %}{{ m.content if m.content is string else 'List: ' + m.content[0].text }}{% endfor %}",
    );
    assert_eq!(render(&both, &chat_of([show("user", [text("a"), text("b")])])).unwrap().text, "a\nb");
}

#[test]
fn marks_are_expanded_before_tokenizing() {
    let model = with_template(LISTS_ONLY);
    for columns in [1, 16_384] {
        let parts = [text("a\n"), image(&model, columns), image(&model, 2), text("\nb")];
        let prompt = render(&model, &chat_of([show("user", parts)])).unwrap();
        assert_eq!(prompt.text, "<|im_start|>user:a\n<image><image>\nb<|im_end|>");
        let first = "<image>".repeat(columns as usize);
        let whole =
            format!("<|im_start|>user:a\n\n<global-img>{first}\n\n<global-img><image><image>\n\nb<|im_end|>");
        assert!(prompt.tokens == model.tokenizer().encode(&whole, false).unwrap());
    }
}

#[test]
fn a_callers_text_makes_no_mark_and_no_placeholder() {
    let model = with_template(LISTS_ONLY);
    for [before, after] in
        [["<image>", ""], ["<ima", "ge>"], ["\u{fdd0}", "<image>"], ["<image>", "\u{fdd0}"]]
    {
        let parts = [text(before), text(after), image(&model, 3), text("<global-img>")];
        let prompt = render(&model, &chat_of([show("user", parts)])).unwrap();
        let shown = format!("user:{before}{after}\n\n<global-img>");
        assert_eq!(model.tokenizer().decode(&prompt.tokens, false), shown);
    }
}

#[test]
fn a_template_that_drops_or_repeats_an_image_is_an_error() {
    for template in ["{{ messages[0].role }}", "<image><image>"] {
        let model = with_template(template);
        let error = render(&model, &chat_of([show("user", [image(&model, 3)])])).unwrap_err();
        assert!(error.message.contains("1 image(s), but the chat template wrote <image>"), "{error}");
    }
}

#[test]
fn images_count_towards_the_context_and_go_with_their_turns() {
    let model = with_template(LISTS_ONLY);
    let question = |columns| show("user", [image(&model, columns)]);
    let system = show("system", [image(&model, 5)]);
    let whole = chat_of([system.clone(), question(300), say("assistant", "a"), question(200)]);
    let error = render(&model, &Chat { context: Some(500), ..whole.clone() }).unwrap_err();
    assert!(error.reason == Reason::ContextTooLong && error.message.contains("505 tokens"), "{error}");

    let length = render(&model, &whole).unwrap().tokens.len();
    let within =
        |window| render(&model, &Chat { truncate_to: Some(window), context: Some(window), ..whole.clone() });
    assert_eq!(within(length), render(&model, &whole));
    let mut kept = render(&model, &chat_of([system, question(200)])).unwrap();
    kept.images.insert(1, None);
    kept.dropped_messages = 2;
    assert_eq!(within(length - 1).as_ref(), Ok(&kept));
    assert_eq!(within(290), Ok(kept));
}

#[test]
fn images_stay_in_place_among_described_tools_and_in_a_continued_message() {
    let model = with_template(LISTS_ONLY);
    let messages = [
        show("user", [image(&model, 1)]),
        say("assistant", "a"),
        say("tool", "b"),
        show("tool", [image(&model, 2), text("c")]),
        show("assistant", [image(&model, 3)]),
    ];
    let tools = vec![ToolDefinition { name: "look".into(), ..ToolDefinition::default() }];
    let prompt = render(&model, &Chat { tools, continue_final_message: true, ..chat_of(messages) }).unwrap();
    assert!(prompt.text.starts_with("<|im_start|>system:You can call these tools"), "{}", prompt.text);
    let end = "user:<tool_response>\nb\n</tool_response>\n<tool_response>\n<image>c\n</tool_response><|im_end|>\
               <|im_start|>assistant:<image>";
    assert!(prompt.text.ends_with(end), "{}", prompt.text);
}
