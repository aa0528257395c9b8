//! What a server takes for the fields that a request leaves out. Many agents send none of them.

use serde::{Deserialize, Serialize};

/// `None` leaves it to the model's own files.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Defaults {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<usize>,
    pub min_p: Option<f64>,
    pub thinking: Option<bool>,
    pub parallel_calls: Option<bool>,
    pub coaching: Option<bool>,
}

impl Defaults {
    pub fn or(self, other: Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_p: self.top_p.or(other.top_p),
            top_k: self.top_k.or(other.top_k),
            min_p: self.min_p.or(other.min_p),
            thinking: self.thinking.or(other.thinking),
            parallel_calls: self.parallel_calls.or(other.parallel_calls),
            coaching: self.coaching.or(other.coaching),
        }
    }
}
