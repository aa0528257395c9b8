//! `<think>REASONING</think>ANSWER`: Qwen, SmolLM3, Nemotron and Flint.

use super::ReasoningFormat;

pub const THINK: ReasoningFormat = ReasoningFormat {
    name: "think",
    is_in: |template| template.contains("</think>"),
    start: "<think>",
    end: "</think>",
    around_answer: &[],
    switch: "enable_thinking",
};
