use baton_text::{Chat, ChatPrompt, Message};

use crate::support::{FAMILIES, model, say};

const WINDOW: usize = 600;

fn prompt(family: &str, messages: &[Message], truncate_to: Option<usize>) -> ChatPrompt {
    let chat = Chat { messages: messages.into(), truncate_to, ..Chat::default() };
    model(family).chat(&chat, model(family).detected_format()).unwrap()
}

#[test]
fn the_cut_moves_only_when_it_must_and_then_to_half_the_window() {
    for family in FAMILIES {
        let mut messages = vec![say("system", "Be brief.")];
        let mut dropped = 0;
        let mut moves = 0;
        for turn in 0..40 {
            messages.push(say("user", &format!("Question {turn} <s>: {}", "why ".repeat(turn * 7 % 11))));
            let without =
                |count: usize| prompt(family, &[&messages[..1], &messages[1 + count..]].concat(), None);
            let truncated = prompt(family, &messages, Some(WINDOW));
            assert_eq!(truncated.tokens, without(truncated.dropped_messages).tokens);
            assert_eq!(messages[1 + truncated.dropped_messages].role, "user");

            if without(dropped).tokens.len() <= WINDOW {
                assert_eq!(truncated.dropped_messages, dropped, "{family}, turn {turn}");
            } else {
                (dropped, moves) = (truncated.dropped_messages, moves + 1);
                assert!(truncated.tokens.len() <= WINDOW / 2, "{family}, turn {turn}");
                assert!(without(dropped - 2).tokens.len() > WINDOW / 2, "{family}, turn {turn}");
            }
            messages.push(say("assistant", "The answer is here."));
        }
        assert!(moves >= 3, "{family} moved {moves} times");
    }
}

#[test]
fn the_newest_turn_stays_whole_even_if_it_does_not_fit() {
    let long = "x".repeat(WINDOW);
    let messages = [
        say("user", "a"),
        say("assistant", "b"),
        say("user", &long),
        say("assistant", "c"),
        say("tool", "d"),
    ];
    let truncated = prompt("qwen", &messages, Some(WINDOW));
    assert_eq!(
        (truncated.dropped_messages, truncated.tokens),
        (2, prompt("qwen", &messages[2..], None).tokens)
    );
    assert_eq!(prompt("qwen", &[say("system", &long)], Some(0)).dropped_messages, 0);
}

#[test]
fn the_quick_count_of_huge_text_changes_no_prompt_that_fits() {
    let huge = "so many words ".repeat(6_000);
    for family in FAMILIES {
        let messages = [say("user", &huge), say("assistant", "b"), say("user", "c")];
        let chat = Chat { messages: messages.clone().into(), context: Some(WINDOW), ..Chat::default() };
        let render = |chat: Chat| model(family).chat(&chat, model(family).detected_format());
        assert_eq!(render(chat.clone()).unwrap_err().reason, baton_core::Reason::ContextTooLong);
        let truncated = render(Chat { truncate_to: Some(WINDOW), ..chat }).unwrap();
        assert_eq!(truncated.tokens, prompt(family, &messages[2..], None).tokens);
    }
}
