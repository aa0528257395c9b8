//! Earlier replies, tool calls included, for prompt lookup to copy from. They are kept in memory alone, by salt.

use std::collections::VecDeque;
use std::sync::Arc;

use super::ngram_index::NgramIndex;

/// One salt's replies are appended to an index until it has this many tokens. Whole indexes are forgotten.
const INDEX_TOKENS: usize = 8192;
/// The most tokens of one reply, and the most tokens and indexes over all salts.
const REPLY_TOKENS: usize = 4096;
const KEPT_TOKENS: usize = 65_536;
const KEPT_INDEXES: usize = 32;

/// The index that was last added to comes first.
#[derive(Default)]
pub struct History(VecDeque<([u8; 32], Arc<NgramIndex>)>);

impl History {
    pub fn of(&self, salt: [u8; 32]) -> Vec<Arc<NgramIndex>> {
        self.0.iter().filter(|(own, _)| *own == salt).map(|(_, index)| index.clone()).collect()
    }

    pub fn add(&mut self, salt: [u8; 32], reply: &[u32]) {
        let open = self.0.iter().position(|(own, index)| *own == salt && index.tokens().len() < INDEX_TOKENS);
        let (_, mut index) = open.and_then(|open| self.0.remove(open)).unwrap_or_default();
        // Replies that are searching it keep the copy that they began with.
        Arc::make_mut(&mut index).extend(&reply[..reply.len().min(REPLY_TOKENS)]);
        self.0.push_front((salt, index));
        let mut total = 0;
        self.0.truncate(KEPT_INDEXES);
        self.0.retain(|(_, index)| {
            total += index.tokens().len();
            total <= KEPT_TOKENS
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_replies_go_when_the_tokens_or_the_salts_are_too_many() {
        let mut history = History::default();
        (0..1000).for_each(|reply| history.add([0; 32], &[reply; 100]));
        let kept: Vec<u32> = history.of([0; 32]).iter().flat_map(|index| index.tokens().to_vec()).collect();
        assert!((KEPT_TOKENS - INDEX_TOKENS - 100..=KEPT_TOKENS).contains(&kept.len()));
        assert!(kept.contains(&999) && kept.contains(&450) && !kept.contains(&300));
        (1..=32).for_each(|salt| history.add([salt; 32], &[1]));
        assert_eq!([0, 1].map(|salt| history.of([salt; 32]).len()), [0, 1]);
    }
}
