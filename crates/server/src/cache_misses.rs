//! Explains prefix cache misses. It compares a prompt with the latest conversations, and says where it diverged.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dewar_chat::{Chat, Conversation, Message, Role};
use dewar_engine::Request;
use serde::Serialize;

use crate::warn;

const CONVERSATIONS: usize = 16;
/// A miss of fewer tokens is too cheap to report.
const NOTICED_TOKENS: usize = 32;

/// One turn of a conversation.
#[derive(Clone)]
struct Seen {
    /// Hashes: of the salt, of the tools, and of each message that is not the system's.
    salt: u64,
    tools: u64,
    messages: HashSet<u64>,
    /// The prompt, and then the reply.
    tokens: Vec<u32>,
}

/// The report of one miss. It holds no text of the conversation.
#[derive(Clone, Serialize)]
pub struct Miss {
    /// Where the prompts parted, counted from 1. `None` if that was before the messages, or they did not part.
    message: Option<usize>,
    role: Option<Role>,
    messages: usize,
    cached_tokens: usize,
    prompt_tokens: usize,
    explanation: String,
}

#[derive(Default)]
pub struct CacheMisses {
    hasher: RandomState,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    turns: VecDeque<Arc<Seen>>,
    count: usize,
    last: Option<Miss>,
}

/// A turn that is about to run, beside the closest of those before it.
#[derive(Clone)]
pub struct Comparison {
    seen: Seen,
    /// The earlier turn, if this one only adds to its prompt and so takes its place.
    replaces: Option<Arc<Seen>>,
    /// What to report unless about this many tokens turn out to be cached.
    miss: Option<(usize, Miss)>,
}

impl CacheMisses {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many there have been, and the last.
    pub fn report(&self) -> (usize, Option<Miss>) {
        let state = self.state();
        (state.count, state.last.clone())
    }

    /// `knows_cache` says that the engine reports its cache, so that a prefix which it has lost can be told too.
    pub fn compare(
        &self,
        chat: &Chat,
        conversation: &Conversation,
        request: &Request,
        knows_cache: bool,
    ) -> Comparison {
        let (Conversation { messages, tools, .. }, prompt) = (conversation, &request.prompt);
        let hash = |Message { role, content, calls, .. }: &Message| {
            self.hasher.hash_one((*role as u8, content, Vec::from_iter(calls.iter().map(|call| &call.id))))
        };
        let shown = tools.iter().filter(|tool| !tool.deferred).map(|tool| tool.definition().to_string());
        let seen = Seen {
            salt: self.hasher.hash_one(&request.cache_salt),
            tools: self.hasher.hash_one(Vec::from_iter(shown)),
            messages: messages.iter().filter(|message| message.role != Role::System).map(hash).collect(),
            tokens: prompt.clone(),
        };
        let shared_with = |other: &Seen| prompt.iter().zip(&other.tokens).take_while(|(a, b)| a == b).count();
        let in_common = |other: &Seen| seen.messages.intersection(&other.messages).count();
        let turns = self.state().turns.clone();
        let related = turns.into_iter().filter(|other| other.salt == seen.salt && in_common(other) > 0);
        let Some(earlier) = related.max_by_key(|other| (in_common(other), shared_with(other))) else {
            return Comparison { seen, replaces: None, miss: None };
        };

        let (shared, hoped) = (shared_with(&earlier), prompt.len().min(earlier.tokens.len()));
        let has_parted = shared + NOTICED_TOKENS <= hoped;
        let index = has_parted.then(|| chat.message_at(conversation, request.cache_salt.as_deref(), prompt, shared));
        // Templates put the tools before, in or just after the first message.
        let has_new_tools = seen.tools != earlier.tools;
        let place =
            index.flatten().filter(|&index| index > 0 || !has_new_tools).map(|index| (index + 1, messages[index].role));
        let explanation = match place {
            _ if !has_parted => "the prompt went on from an earlier one, which was no longer cached".into(),
            Some((number, role)) => {
                format!("the prompt parted from the cached one in message {number} of {} ({role})", messages.len())
            }
            None if has_new_tools => "the prompt parted from the cached one in its tools".into(),
            None => {
                "the prompt parted from the cached one before its first message, as when thinking is switched".into()
            }
        };
        let (message, role) = place.unzip();
        let miss = Miss {
            message,
            role,
            messages: messages.len(),
            cached_tokens: 0,
            prompt_tokens: prompt.len(),
            explanation,
        };
        let is_continued = in_common(&earlier) == earlier.messages.len();
        Comparison {
            seen,
            replaces: is_continued.then_some(earlier),
            miss: (has_parted || knows_cache).then_some((hoped, miss)),
        }
    }

    /// Reports the miss, if there was one, once the engine has said how much of the prompt was cached.
    pub fn settle(&self, comparison: &mut Comparison, cached_tokens: usize) {
        let Some((_, miss)) = comparison.miss.take().filter(|(hoped, _)| cached_tokens + NOTICED_TOKENS <= *hoped)
        else {
            return;
        };
        warn::warn(&format!(
            "cache miss: {}; {cached_tokens} of its {} tokens were reused",
            miss.explanation, miss.prompt_tokens
        ));
        let mut state = self.state();
        (state.count, state.last) = (state.count + 1, Some(Miss { cached_tokens, ..miss }));
    }

    pub fn remember(&self, Comparison { seen, replaces, .. }: Comparison) {
        let turns = &mut self.state().turns;
        turns.retain(|turn| replaces.as_ref().is_none_or(|replaced| !Arc::ptr_eq(turn, replaced)));
        turns.push_back(Arc::new(seen));
        turns.drain(..turns.len().saturating_sub(CONVERSATIONS));
    }
}

impl Comparison {
    pub fn add_to_reply(&mut self, token: u32) {
        self.seen.tokens.push(token);
    }
}
