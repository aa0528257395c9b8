//! Tells the client and the log what a grammar does not enforce.

use axum::http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::warn::warn_once;

pub const HEADER: &str = "x-dewar-relaxed-schema";
const MOST_NAMED: usize = 16;
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b',').add(b'"').add(b'%');

#[derive(Clone, Default)]
pub struct Relaxed(Option<HeaderValue>);

impl Relaxed {
    pub fn report(places: &[String]) -> Self {
        if places.is_empty() {
            return Self::default();
        }
        let name = |place: &String| format!("{:.200}", utf8_percent_encode(place, ESCAPED).to_string());
        let more = (places.len() > MOST_NAMED).then(|| format!("and {} more", places.len() - MOST_NAMED));
        let list = Vec::from_iter(places.iter().take(MOST_NAMED).map(name).chain(more)).join(", ");
        warn_once(&format!("these parts of a schema are not enforced: {list}"));
        Self(list.try_into().ok())
    }

    pub fn headers(&self) -> HeaderMap {
        self.0.iter().map(|list| (axum::http::HeaderName::from_static(HEADER), list.clone())).collect()
    }
}
