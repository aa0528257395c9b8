//! What commands share in showing things to a person, and in reading what one has saved.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, WeakProgressBar};

/// As a shell reports Ctrl-C.
pub const INTERRUPTED: u8 = 130;

static SPINNER: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// It spins on a terminal until it is dropped.
pub fn spinner(message: String) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    *SPINNER.lock().unwrap_or_else(PoisonError::into_inner) = Some(spinner.downgrade());
    spinner
}

/// Takes the latest spinner off its line while `write` runs.
pub fn without_spinner<T>(write: impl FnOnce() -> T) -> T {
    let spinner = SPINNER.lock().unwrap_or_else(PoisonError::into_inner).as_ref().and_then(WeakProgressBar::upgrade);
    match spinner.filter(|spinner| !spinner.is_finished() && !spinner.is_hidden()) {
        Some(spinner) => spinner.suspend(write),
        None => write(),
    }
}

/// Anything but a yes is a no. `None` if there is no terminal to ask on.
pub fn confirm(question: &str) -> io::Result<Option<bool>> {
    if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
        return Ok(None);
    }
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(Some(["y", "yes"].contains(&answer.trim().to_lowercase().as_str())))
}

/// Text from outside must not drive the terminal.
pub fn harmless(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && !"\n\t".contains(letter), " ")
}

/// Without the marks that editors and systems add.
pub fn as_typed(text: &str) -> String {
    text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n")
}

/// With a capital first letter.
pub fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}
