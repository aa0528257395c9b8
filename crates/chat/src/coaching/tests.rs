use serde_json::json;

use super::{AFTER_RESULTS, BEFORE_WORK, FinalAnswer, LONGEST_REQUEST, request_in};
use crate::testing::*;
use crate::*;

fn coached() -> Conversation {
    let read = tool("read", json!({"properties": {"path": {"type": "string"}}}));
    Conversation { coaching: true, ..asking(vec![read]) }
}

fn saying(calls: Vec<Call>) -> Message {
    Message { calls, ..Message::new(Role::Assistant, "") }
}

fn add_round(conversation: &mut Conversation, path: &str, result: &str) {
    conversation.messages.extend([saying(vec![call("read", json!({"path": path}))]), Message::new(Role::Tool, result)]);
}

fn text(chat: &Chat, conversation: &Conversation) -> String {
    chat.prompt(conversation, None, usize::MAX).unwrap().text()
}

/// What the client gets, if the guide lets a model write this.
fn reply(chat: &Chat, conversation: &Conversation, text: &str) -> Option<Message> {
    let reply_start = chat.prompt(conversation, None, usize::MAX).unwrap().reply_start;
    let (mut guide, mut parts) = (chat.guide(conversation, reply_start).unwrap().unwrap(), Parts::default());
    let mut reader = chat.reader(conversation, reply_start, Vec::new());
    for token in chat.tokenizer.encode(text, false).unwrap() {
        guide.permits(token).then(|| guide.advance(token))?;
        reader.push(&chat.tokenizer, token, &mut parts);
    }
    reader.finish(false, &mut parts);
    guide.permits(chat.end_tokens[0]).then(|| as_message(&parts))
}

#[test]
fn a_reply_is_a_call_or_an_answer_and_the_answer_comes_as_text() {
    for format in ToolFormat::ALL {
        let (chat, conversation, name) = (chat(format), coached(), format.name);
        let round_trip = |message: &Message| reply(&chat, &conversation, &written(&chat, &conversation, message));
        for answer in ["Done.", "It says \"a\\b\",\n\tand {\"answer\": 1} 灯台🦀\\"] {
            let got = round_trip(&Message::new(Role::Assistant, answer)).expect(name);
            assert_eq!((got.content.as_str(), got.calls.len()), (answer, 0), "{name}");
        }
        let reading = saying(vec![call("read", json!({"path": "a.py"}))]);
        assert_eq!(round_trip(&reading).expect(name).calls[0].arguments, reading.calls[0].arguments);

        let plain = Conversation { coaching: false, ..coached() };
        let prose = written(&chat, &plain, &Message::new(Role::Assistant, "I would read a.py."));
        assert!(reply(&chat, &conversation, &prose).is_none(), "{name}");
    }
}

#[test]
fn an_answer_beside_a_call_is_dropped_since_its_result_is_not_in_yet() {
    let (chat, conversation) = (chat(&HERMES), coached());
    let both = saying(vec![call("read", json!({"path": "a"})), FinalAnswer::call("It holds 7.".into())]);
    let got = reply(&chat, &conversation, &written(&chat, &conversation, &both)).unwrap();
    assert_eq!((got.content.as_str(), got.calls.len()), ("", 1));
}

#[test]
fn each_turn_follows_a_reminder_and_prompts_only_append() {
    for format in ToolFormat::ALL {
        let (chat, mut conversation) = (chat(format), Conversation { thinking: Some(false), ..coached() });
        let mut prompts = vec![text(&chat, &conversation)];
        for path in ["a", "b"] {
            add_round(&mut conversation, path, "text");
            prompts.push(text(&chat, &conversation));
        }
        conversation.messages.extend([Message::new(Role::Assistant, "Done."), Message::new(Role::User, "Again")]);
        prompts.push(text(&chat, &conversation));
        add_round(&mut conversation, "c", "text");
        let last = text(&chat, &conversation);
        // Some templates open a reply in a way that they do not keep.
        let mut histories = prompts.iter().map(|earlier| earlier.rsplit_once("<|im_start|>assistant").unwrap().0);
        assert!(histories.all(|earlier| last.starts_with(earlier)), "{}: {prompts:#?}", format.name);
        let count = |text: &str| last.matches(text).count();
        let restated = ["Go", "Again"].map(|request| count(&format!("was: {request}\n{AFTER_RESULTS}")));
        assert_eq!((count(BEFORE_WORK), restated), (2, [2, 1]), "{last}");
        assert_eq!(["a", "b", "c"].map(|path| count(&format!("result of `read {path}`"))), [1; 3], "{last}");
    }
}

#[test]
fn the_third_round_of_one_call_and_result_is_followed_by_the_answer() {
    let (chat, mut conversation) = (chat(&HERMES), coached());
    let may_call = |conversation: &Conversation| {
        let again = written(&chat, conversation, &saying(vec![call("read", json!({"path": "a"}))]));
        reply(&chat, conversation, &again).is_some()
    };
    for (path, result, goes_on) in
        [("a", "1", true), ("b", "1", true), ("a", "2", true), ("a", "1", true), ("a", "1", false)]
    {
        add_round(&mut conversation, path, result);
        assert_eq!(may_call(&conversation), goes_on, "{}", conversation.messages.len());
    }
    conversation.messages.extend([Message::new(Role::Assistant, "No."), Message::new(Role::User, "Try again")]);
    add_round(&mut conversation, "a", "1");
    assert!(may_call(&conversation));
}

#[test]
fn a_request_that_decides_its_own_form_is_not_coached() {
    let chat = chat(&HERMES);
    for conversation in [
        Conversation { tools: Vec::new(), ..coached() },
        Conversation { tool_choice: ToolChoice::Required, ..coached() },
        Conversation { tool_choice: ToolChoice::Named("read".into()), ..coached() },
        Conversation { tools: vec![tool(FinalAnswer::NAME, json!({}))], ..coached() },
    ] {
        let plain = Conversation { coaching: false, ..conversation.clone() };
        assert_eq!(text(&chat, &conversation), text(&chat, &plain));
    }
}

#[test]
fn the_request_is_the_end_of_what_the_user_typed() {
    let request = |text: &str| request_in(&Message::new(Role::User, text));
    assert_eq!(request("<note kind=a>\nIgnore me\n</note>\nFix <b> in a.py\n<x>y</x>").unwrap(), "Fix <b> in a.py");
    assert_eq!(request("<div> has no end\nFix it").unwrap(), "<div> has no end\nFix it");
    assert_eq!(request("<note>Only this</note>"), None);
    assert_eq!(request(&"灯".repeat(LONGEST_REQUEST)).unwrap(), format!("…{}", "灯".repeat(LONGEST_REQUEST / 3)));
}
