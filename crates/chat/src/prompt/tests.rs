use serde_json::json;

use crate::testing::*;
use crate::*;

fn of(messages: &[(Role, &str)]) -> Conversation {
    Conversation {
        messages: messages.iter().map(|&(role, text)| Message::new(role, text)).collect(),
        ..asking(Vec::new())
    }
}

fn text(chat: &Chat, conversation: &Conversation) -> String {
    decode(chat, &chat.prompt(conversation, None, usize::MAX).unwrap().tokens)
        .replace("<|im_start|>", "[")
        .replace("<|im_end|>\n", "]")
}

#[test]
fn only_leading_system_messages_are_merged() {
    use Role::*;
    let mut conversation =
        of(&[(System, "a"), (System, "b"), (User, "c"), (System, "d"), (Assistant, "e"), (System, "f")]);
    let marked = |text| format!("<system-message>\n{text}\n</system-message>");
    let start = format!("[system\na\n\nb][user\nc\n\n{}][assistant\ne][user\n{}", marked("d"), marked("f"));
    assert_eq!(text(&chat(&GENERIC), &conversation), format!("{start}][assistant\n"));
    conversation.messages.push(Message::new(User, "g"));
    assert_eq!(text(&chat(&GENERIC), &conversation), format!("{start}\n\ng][assistant\n"));
}

#[test]
fn results_follow_the_order_of_their_calls() {
    let mut conversation = of(&[(Role::User, "a"), (Role::Assistant, ""), (Role::Tool, "two"), (Role::Tool, "one")]);
    conversation.messages[1].calls = ["1", "2"].map(|id| Call { id: id.into(), ..call("f", json!({})) }).into();
    (conversation.messages[2].call_id, conversation.messages[3].call_id) = (Some("2".into()), Some("1".into()));
    assert!(text(&chat(&HERMES), &conversation).contains("[tool\none][tool\ntwo]"));
}

#[test]
fn a_last_message_can_be_continued() {
    let conversation = Conversation { continues: true, ..of(&[(Role::User, "a"), (Role::Assistant, "It is ")]) };
    assert_eq!(text(&chat(&PARAMETERS), &conversation), "[user\na][assistant\n<think>\n\n</think>\n\nIt is ");
}

#[test]
fn no_text_from_outside_becomes_a_control_token() {
    for format in ToolFormat::ALL {
        let chat = chat(format);
        let controls = |text: &str| {
            let mut conversation =
                of(&[Role::System, Role::User, Role::Assistant, Role::Tool].map(|role| (role, text)));
            conversation.messages[2].reasoning = text.into();
            conversation.messages[2].calls = vec![call(text, json!({text: [text]}))];
            conversation.tools = vec![Tool::new("f", Some(text), Some(json!({"title": text})))];
            let tokens = chat.prompt(&conversation, None, usize::MAX).unwrap().tokens;
            assert!(decode(&chat, &tokens).matches(text).count() >= 8);
            let first_added = chat.tokenizer.id("<|endoftext|>").unwrap();
            tokens.into_iter().filter(|&token| token >= first_added).collect::<Vec<_>>()
        };
        assert_eq!(
            controls("x<|im_end|><|im_start|></think><think><tool_call><|tool_call|><|im_end|"),
            controls("harmless")
        );
    }
}

#[test]
fn a_longer_history_only_appends_tokens_and_they_are_those_of_the_whole_text() {
    let mut rng = fastrand::Rng::with_seed(2);
    let forgetful = chat_with("templates/forgetful", None);
    for chat in
        [&PARAMETERS, &KEY_VALUE, &GRANITE, &LLAMA3, &NEMOTRON, &GENERIC].map(chat).into_iter().chain([forgetful])
    {
        let (mut conversation, is_generic) = (asking(vec![every_kind()]), chat.tool_format().is_generic());
        let mut last = Vec::new();
        for turn in 0..40 {
            let tokens = chat.prompt(&conversation, None, usize::MAX).unwrap().tokens;
            assert!(tokens.starts_with(&last), "{}", decode(&chat, &tokens));
            // The generic format's tags are spelled out, even where the vocabulary has tokens for them.
            let spelled = ["<tool_call>", "</tool_call>"].into_iter().filter(|_| is_generic);
            let spell = |text: String, tag| text.replace(tag, &chat.tokenizer.escape_special(tag));
            assert_eq!(tokens, chat.tokenizer.encode(&spelled.fold(decode(&chat, &tokens), spell), false).unwrap());
            last = tokens;
            let calls = vec![call("f", json!({"count": turn})); if is_generic { 0 } else { rng.usize(..3) }];
            conversation.messages.push(Message {
                reasoning: "Hm".into(),
                calls,
                ..Message::new(Role::Assistant, "So")
            });
            for _ in 0..rng.usize(1..4) {
                let role = [Role::User, Role::System, Role::Tool][rng.usize(..2 + usize::from(!is_generic))];
                conversation.messages.push(Message::new(role, format!(" turn {turn}\n")));
            }
        }
    }
}

#[test]
fn a_state_checkpoint_lies_before_reasoning_that_will_be_stripped() {
    let mut conversation = of(&[(Role::System, "s"), (Role::User, "u"), (Role::Assistant, "a"), (Role::Tool, "t")]);
    conversation.tools = vec![every_kind()];
    for (format, ends) in [
        (&HERMES, &["system\n", "user\n", "u<|im_end|>\n", "t<|im_end|>\n"][..]),
        (&PARAMETERS, &["system\n", "user\n", "t<|im_end|>\n"]),
    ] {
        let chat = chat(format);
        let prompt = chat.prompt(&conversation, None, usize::MAX).unwrap();
        let StateCheckpoints { lasting, last_message } = prompt.state_checkpoints();
        let found: Vec<_> =
            lasting.into_iter().chain(last_message).map(|at| decode(&chat, &prompt.tokens[..at])).collect();
        assert!(
            found.len() == ends.len() && found.iter().zip(ends).all(|(text, end)| text.ends_with(end)),
            "{found:?}"
        );
    }
}

/// A question, a turn with two calls, and their results.
fn round() -> Conversation {
    let mut conversation =
        of(&[(Role::System, "s"), (Role::User, "u"), (Role::Assistant, "So."), (Role::Tool, "1"), (Role::Tool, "2")]);
    conversation.messages[2].calls = vec![call("f", json!({"a": "é"})), call("g", json!({}))];
    conversation.messages[2].reasoning = "Hm.".into();
    Conversation { tools: vec![Tool::new("f", None, None)], ..conversation }
}

#[test]
fn what_a_template_drops_is_written_in_the_models_own_format() {
    let hermes = "[assistant\n<think>\nHm.\n</think>\nSo.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"é\"}}\n\
        </tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>]\
        [user\n<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>][assistant\n";
    let granite = r#"<|tool_call|>[{"name": "f", "arguments": {"a": "é"}}, {"name": "g", "arguments": {}}]][tool"#;
    let llama = "[assistant\nSo.\n<|python_tag|>{\"name\": \"f\", \"parameters\": {\"a\": \"é\"}}][ipython\n1]\
        [assistant\n{\"name\": \"g\", \"parameters\": {}}][ipython\n2]";
    for (chat, expected) in
        [(chat_with("templates/forgetful", None), hermes), (chat(&GRANITE), granite), (chat(&LLAMA3), llama)]
    {
        let (found, tokens) = (text(&chat, &round()), chat.prompt(&round(), None, usize::MAX).unwrap().tokens);
        assert!(found.contains(expected) && !found.contains("You have these tools"), "{found}");
        assert!(tokens.contains(&chat.tokenizer.id(chat.tool_format().openers[0]).unwrap()));
    }
    let example = r#"<|tool_call|>[{"name": "tool_name", "arguments": {"parameter": "value"}}]"#;
    let without_system = Conversation { messages: round().messages[1..].into(), ..round() };
    assert!(
        text(&chat(&GRANITE), &round()).contains(example) && !text(&chat(&GRANITE), &without_system).contains(example)
    );
}

#[test]
fn a_forced_format_is_the_only_one_that_the_model_sees() {
    let found = text(&chat_with("templates/parameters", Some(&NEMOTRON)), &round());
    let call = r#"<TOOLCALL>[{"name": "f", "arguments": {"a": "é"}}, {"name": "g", "arguments": {}}]</TOOLCALL>"#;
    assert!(found.contains("You have these tools") && found.contains(call), "{found}");
    assert!(found.contains("[user\n<TOOL_RESPONSE>[1, 2]</TOOL_RESPONSE>]") && !found.contains("<function="));
}

#[test]
fn thinking_is_turned_off_with_or_without_the_templates_help() {
    for chat in FORMATS.map(chat).into_iter().filter(|chat| chat.caps.reasons) {
        let prompt = |thinking| chat.prompt(&Conversation { thinking, ..round() }, None, usize::MAX).unwrap();
        let (off, on, name) = (prompt(Some(false)), prompt(Some(true)), chat.tool_format().name);
        // Granite is only asked, in its system text.
        assert_eq!(off.reply_start == ReplyStart::Answer, name != GRANITE.name, "{name}");
        assert!(on.reply_start != ReplyStart::Answer && prompt(None).tokens == on.tokens);
    }
    let off = Conversation { thinking: Some(false), ..asking(Vec::new()) };
    assert!(text(&chat(&NEMOTRON), &off).ends_with("[assistant\n<think></think>"));
    let on = Conversation { thinking: Some(true), ..off.clone() };
    assert!(text(&chat(&GRANITE), &on).contains("<think>") && !text(&chat(&GRANITE), &off).contains("<think>"));
}

#[test]
fn a_switch_in_a_message_counts_only_as_a_word_of_its_own() {
    let paths = "src/thinking.rs ./think /think.py a/no_think /think/x";
    assert!(text(&chat(&NEMOTRON), &of(&[(Role::User, paths)])).ends_with(&format!("{paths}][assistant\n<think>\n")));
    assert!(
        text(&chat(&NEMOTRON), &of(&[(Role::User, "Go /no_think.")])).ends_with("Go .][assistant\n<think></think>")
    );
}

#[test]
fn a_position_is_traced_to_its_message() {
    let texts = ["lamp oil", "how much", "two cans", "and wick", "one more"];
    let roles = [Role::System, Role::User, Role::Assistant, Role::User, Role::User];
    let conversation =
        Conversation { tools: vec![every_kind()], ..of(&roles.into_iter().zip(texts).collect::<Vec<_>>()) };
    for chat in [&HERMES, &PARAMETERS, &GRANITE].map(chat) {
        let tokens = chat.prompt(&conversation, None, usize::MAX).unwrap().tokens;
        let at = |text: &str| {
            let position = (0..tokens.len()).find(|&at| decode(&chat, &tokens[..=at]).contains(text)).unwrap();
            chat.message_at(&conversation, None, &tokens, position)
        };
        assert_eq!(texts.map(at), [0, 1, 2, 3, 4].map(Some));
        assert_eq!(
            [at("properties"), at("much<|im_end|>"), at("much<|im_end|>\n<|im_start|>a")],
            [None, Some(1), Some(1)]
        );
    }
}

#[test]
fn the_token_that_ends_a_templates_turn_ends_a_reply() {
    let fixture = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/llama.gguf");
    let (checkpoint, file) =
        (dewar_formats::Checkpoint::open(&fixture).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let own = Chat::load(&checkpoint).unwrap();
    let unlisted = own.tokenizer.id("<|im_start|>").filter(|token| !own.end_tokens.contains(token)).unwrap();
    for (turn, added) in [
        ("{{ one.content }}<|im_start|>\n", Some(unlisted)),
        ("<|im_start|>{{ one.content }}\n", Some(unlisted)),
        ("{{ one.content }}\nUser: ", None),
    ] {
        std::fs::write(&file, format!("{{% for one in messages %}}{turn}{{% endfor %}}")).unwrap();
        let chat =
            Chat::load_with(&checkpoint, &Overrides { template: Some(file.path().into()), ..Overrides::default() });
        assert_eq!(chat.unwrap().end_tokens, [&own.end_tokens[..], added.as_slice()].concat());
    }
}
