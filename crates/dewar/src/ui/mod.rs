//! What a person sees in the terminal.

pub mod banner;
pub mod layout;
pub mod progress;
pub mod stderr;
pub mod terminal;
pub mod wording;
