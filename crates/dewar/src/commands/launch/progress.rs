//! Shows how far the server is through a long prompt, without writing across an agent's screen.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::estimate::{roughly, work};
use super::link::Link;

const ASK_EVERY: Duration = Duration::from_secs(1);
/// A prompt that is read sooner needs no word.
const SILENCE: Duration = Duration::from_secs(2);
const LINE_EVERY: Duration = Duration::from_secs(15);

/// Shows progress until it is dropped.
pub struct Progress(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// One line that is written over.
    Line,
    /// The window's title, while the agent draws the screen.
    Title,
    /// A new line now and then, for a file or a pipe.
    Log,
}

struct Display<W> {
    out: W,
    shown: Option<(Place, Instant)>,
}

impl Progress {
    /// `out` is the standard error as the user sees it, and `is_drawn_on` says whether an agent has taken it over.
    pub fn start<W: Write + IsTerminal + Send + 'static>(
        link: Link,
        out: W,
        is_drawn_on: fn(&W) -> bool,
    ) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let follow = move || {
            let (mut display, mut began) = (Display { out, shown: None }, None);
            while stopped.recv_timeout(ASK_EVERY) == Err(RecvTimeoutError::Timeout) {
                let status = link.status();
                let prefill = &status["queue"]["prefill"];
                let Some((done, total)) = prefill["done"].as_u64().zip(prefill["total"].as_u64()) else {
                    began = None;
                    display.clear();
                    continue;
                };
                began = began.filter(|&(_, first, known)| known == total && first <= done);
                let &mut (since, first, _) = began.get_or_insert((Instant::now(), done, total));
                if since.elapsed() >= SILENCE && done > first {
                    let [at_first, at_done, at_end] = [first, done, total].map(|tokens| work(&status, tokens));
                    let left = roughly(since.elapsed().mul_f64((at_end - at_done) / (at_done - at_first)));
                    let place = match display.out.is_terminal() {
                        true if is_drawn_on(&display.out) => Place::Title,
                        true => Place::Line,
                        false => Place::Log,
                    };
                    display.show(place, &format!("Reading the prompt: {done} of {total} tokens, about {left} left"));
                }
            }
            display.clear();
        };
        Ok(Self(Some((stop, std::thread::Builder::new().name("dewar-progress".into()).spawn(follow)?))))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl<W: Write> Display<W> {
    fn show(&mut self, place: Place, text: &str) {
        if self.shown.is_some_and(|(last, _)| last != place) {
            self.clear();
        }
        let written = match (place, self.shown) {
            (Place::Log, Some((_, when))) if when.elapsed() < LINE_EVERY => return,
            (Place::Log, _) => format!("{text}\n"),
            // The cursor goes back, so whatever the agent prints starts its own line.
            (Place::Line, _) => format!("\r{text}\x1B[K\r"),
            // The first code saves the agent's own title.
            (Place::Title, shown) => format!("{}\x1B]2;{text}\x07", if shown.is_none() { "\x1B[22;2t" } else { "" }),
        };
        let _ = self.out.write_all(written.as_bytes());
        self.shown = Some((place, Instant::now()));
    }

    fn clear(&mut self) {
        let _ = self.out.write_all(match self.shown.take() {
            Some((Place::Line, _)) => b"\x1B[K",
            Some((Place::Title, _)) => b"\x1B]2;\x07\x1B[23;2t",
            Some((Place::Log, _)) | None => b"",
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_leaves_nothing_behind_and_a_log_gets_few_lines() {
        let written = |place| {
            let mut display = Display { out: Vec::new(), shown: None };
            ["a", "b"].into_iter().for_each(|text| display.show(place, text));
            display.clear();
            String::from_utf8(display.out).unwrap().replace('\x1B', "^")
        };
        assert_eq!(written(Place::Log), "a\n");
        assert_eq!(written(Place::Line), "\ra^[K\r\rb^[K\r^[K");
        assert_eq!(written(Place::Title), "^[22;2t^]2;a\x07^]2;b\x07^]2;\x07^[23;2t");
    }
}
