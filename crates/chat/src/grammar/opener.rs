//! Makes a demanded call start with its opener's own token. A model that would rather write prose can otherwise be left
//! with `<` as its likeliest choice. It then spells the tag in a way that it never learnt, and that no later prompt
//! has.

use llguidance::toktrie::TokTrie;

use crate::markup::{Markup, ReplyStart};
use crate::output::{Parser, Parts};

#[derive(Clone)]
pub struct Opener {
    /// The tokens that are a start of the opener.
    fragments: Vec<u32>,
    parser: Parser,
}

impl Opener {
    /// `None` if the opener is no single token, or if prompts spell it out, as in the generic format.
    pub fn new(vocabulary: &TokTrie, markup: Markup, reply_start: ReplyStart) -> Option<Self> {
        let (opener, thought) = (markup.tools.openers[0].as_bytes(), markup.reasoning.start.as_bytes());
        vocabulary.token_id(opener).filter(|_| !markup.tools.is_generic())?;
        let spells_thought = reply_start == ReplyStart::Either && vocabulary.token_id(thought).is_none();
        let starts = (1..opener.len()).map(|length| &opener[..length]);
        let fragments = starts
            .filter(|start| !(spells_thought && thought.starts_with(start)))
            .flat_map(|start| [&b""[..], b" ", b"\n"].map(|blank| vocabulary.token_id(&[blank, start].concat())));
        let parser = Parser::new(reply_start, markup, Default::default(), 0);
        Some(Self { fragments: fragments.flatten().collect(), parser })
    }

    pub fn refuses(&self, token: u32) -> bool {
        !self.parser.is_reasoning() && self.fragments.contains(&token)
    }

    /// Returns whether the answer has begun.
    pub fn advance(&mut self, text: &str) -> bool {
        let was_reasoning = self.parser.is_reasoning();
        self.parser.push(text, &mut Parts::default());
        !was_reasoning && self.parser.is_answering() && !text.trim().is_empty()
    }
}
