//! What commands share in showing things to a person, and in reading what one has saved.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish};

/// As a shell reports Ctrl-C.
pub const INTERRUPTED: u8 = 130;

/// Turns on a terminal until it is dropped.
pub fn spinner(message: String) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// Text from outside must not drive the terminal.
pub fn harmless(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && !"\n\t".contains(letter), " ")
}

/// Without the marks that editors and systems add.
pub fn as_typed(text: &str) -> String {
    text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n")
}
