//! What the targets share.

use std::path::Path;

use dewar_chat::Chat;
use dewar_formats::Checkpoint;

/// A small tokenizer, with a template for each call syntax.
pub fn chats() -> [Chat; 6] {
    let (fixtures, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures"), tempfile::tempdir().unwrap());
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(fixtures.join("llama").join(name), folder.path().join(name)).unwrap();
    }
    ["json", "parameters", "key_value", "granite", "llama3", "nemotron"].map(|name| {
        std::fs::copy(fixtures.join(format!("templates/{name}.jinja")), folder.path().join("chat_template.jinja"))
            .unwrap();
        Chat::load(&Checkpoint::open(folder.path()).unwrap()).unwrap()
    })
}
