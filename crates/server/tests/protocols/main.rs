//! The three protocols, over HTTP, with a scripted engine.

mod agents;
mod all;
mod foreign;
mod messages;
mod ollama;
mod responses;
mod scripted;
mod support;
