//! The ways in which models set their reasoning apart.

mod granite;
mod think;

pub use granite::GRANITE;
pub use think::THINK;

pub struct ReasoningFormat {
    pub name: &'static str,
    /// Whether a template's source speaks of it.
    pub is_in: fn(&str) -> bool,
    pub start: &'static str,
    pub end: &'static str,
    /// Tags around the answer, which are left out of it.
    pub around_answer: &'static [&'static str],
    /// The template's variable that turns thinking on or off.
    pub switch: &'static str,
}

impl ReasoningFormat {
    pub fn of(template: &str) -> Option<&'static Self> {
        [&GRANITE, &THINK].into_iter().find(|format| (format.is_in)(template))
    }

    pub fn tags(&self) -> impl Iterator<Item = &'static str> {
        [self.start, self.end].into_iter().chain(self.around_answer.iter().copied())
    }
}
