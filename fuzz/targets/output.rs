//! Whatever a model writes, each call has a JSON object as its arguments, and tokens' boundaries change nothing.
#![no_main]

use std::sync::LazyLock;

use dewar_chat::{Chat, Conversation, Part, Parts, ReplyStart, Tool};
use serde_json::{Map, Value, json};

static CHATS: LazyLock<[Chat; 6]> = LazyLock::new(dewar_fuzz::chats);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let (choice, reply_starts) = (usize::from(choice), [ReplyStart::Answer, ReplyStart::Reasoning, ReplyStart::Either]);
    let kinds = json!({"s": {"type": "string"}, "n": {"type": ["integer", "null"]}, "a": {"type": "array"}});
    let tools = vec![Tool::new("f", None, Some(json!({"properties": kinds})))];
    let conversation = Conversation { tools, ..Default::default() };
    let read = |size: usize| {
        let mut reader = CHATS[choice % 3 + choice / 9 % 2 * 3].reader(
            &conversation,
            reply_starts[choice / 3 % 3],
            vec!["STOP".into()],
        );
        let mut parts = Parts::default();
        bytes.chunks(size).for_each(|chunk| reader.push_bytes(chunk, &mut parts));
        reader.finish(choice >= 128, &mut parts);
        parts.0
    };
    let parts = read(usize::MAX);
    assert_eq!(read(1 + choice % 5), parts);
    for (at, _) in parts.iter().enumerate().filter(|(_, part)| matches!(part, Part::Call(_))) {
        let Part::Arguments(text) = &parts[at + 1] else { panic!("a call has no arguments") };
        serde_json::from_str::<Map<String, Value>>(text).unwrap();
    }
});
