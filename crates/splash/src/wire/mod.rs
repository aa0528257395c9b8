//! Splash's native protocol, versions 11 and 14. Everything is little-endian and packed.

mod command;
mod event;

pub use command::{Command, Image, Job, Thinking, salt_digest};
pub use event::{Done, Ending, Event, Fault, MaskQuery, Ready, read_event};

pub const VERSIONS: [u16; 2] = [11, 14];
const MAGIC: &[u8; 4] = b"SPLH";

/// The most tokens in a prompt or a reply, and the most words in a mask.
pub const MOST_TOKENS: usize = 1 << 20;
pub const MOST_SCORES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    /// By the name that Splash gives it.
    #[error("it sent a frame that breaks the protocol ({0})")]
    Broken(&'static str),
    #[error("it speaks protocol {0}, and Dewar speaks 11 and 14; Splash 1.4.0 speaks 11")]
    Version(u16),
}
