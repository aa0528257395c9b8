//! Ends a text at a stop string, and never shows only a part of one.

#[derive(Clone, Default)]
pub struct Stops {
    stops: Vec<String>,
    /// Text that may be the start of one.
    held: String,
    pub met: Option<String>,
    /// The text ends after the stop string, and not before.
    pub is_shown: bool,
    /// No stop string counts for now.
    pub is_paused: bool,
}

impl Stops {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, ..Self::default() }
    }

    /// The text that is now safe to show.
    pub fn push(&mut self, text: &str) -> String {
        if self.is_paused {
            return text.into();
        }
        self.held += text;
        // The stop string that ends first wins, so the result does not depend on where tokens end.
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at))).min();
        if let Some((end, at)) = found {
            self.met = Some(self.held[at..end].to_owned());
            self.held.truncate(if self.is_shown { end } else { at });
            return self.release();
        }
        let may_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }

    pub fn release(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
