//! `<think>REASONING</think><response>ANSWER</response>`: Granite 3.3.

use super::{ReasoningFormat, THINK};

pub const GRANITE: ReasoningFormat = ReasoningFormat {
    name: "granite",
    is_in: |template| template.contains("</think>") && template.contains("<response></response>"),
    around_answer: &["<response>", "</response>"],
    switch: "thinking",
    ..THINK
};
