//! The Responses API's store, for `previous_response_id`. It keeps the latest responses, in memory only.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dewar_chat::{Images, Message};
use serde_json::{Map, Value, json};

const MOST_RESPONSES: usize = 256;
/// The most bytes of text, histories included.
const MOST_BYTES: usize = 64 << 20;
/// Histories share their images, so each counts once.
const MOST_IMAGE_BYTES: usize = 512 << 20;

pub const NOT_STORED: &str = "no stored response has this id; only the latest are kept, until the server stops";

/// What came before a response.
#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    /// The same, as they are listed.
    pub items: Vec<Arc<Value>>,
    pub images: Images,
}

pub struct Stored {
    pub history: History,
    pub response: Value,
    bytes: usize,
}

impl Stored {
    pub fn output(&self) -> impl Iterator<Item = &Map<String, Value>> {
        self.response["output"].as_array().into_iter().flatten().filter_map(Value::as_object)
    }
}

fn image_bytes(all: &VecDeque<Arc<Stored>>) -> usize {
    let images = all.iter().flat_map(|stored| stored.history.images.iter());
    images.map(|image| (Arc::as_ptr(image), image.rgb.len())).collect::<HashMap<_, _>>().values().sum()
}

/// Oldest first.
#[derive(Default)]
pub struct Store(Mutex<VecDeque<Arc<Stored>>>);

impl Store {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Stored>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn keep(&self, history: History, response: Value) {
        let size = |message: &Message| {
            let calls: usize = message.calls.iter().map(|call| json!(call.arguments).to_string().len()).sum();
            size_of::<Message>() + message.content.len() + message.reasoning.len() + calls
        };
        let items = history.items.iter().map(|item| item.to_string().len());
        let bytes = history.messages.iter().map(size).chain(items).sum::<usize>() + response.to_string().len();
        // A response this large would evict all the others, and then itself.
        if bytes > MOST_BYTES || history.images.iter().map(|image| image.rgb.len()).sum::<usize>() > MOST_IMAGE_BYTES {
            return;
        }
        let mut all = self.lock();
        all.push_back(Arc::new(Stored { history, response, bytes }));
        while all.len() > MOST_RESPONSES
            || all.iter().map(|stored| stored.bytes).sum::<usize>() > MOST_BYTES
            || image_bytes(&all) > MOST_IMAGE_BYTES
        {
            all.pop_front();
        }
    }

    pub fn find(&self, id: &str) -> Option<Arc<Stored>> {
        self.lock().iter().find(|stored| stored.response["id"] == id).cloned()
    }

    pub fn find_item(&self, id: &str) -> Option<Map<String, Value>> {
        self.lock().iter().flat_map(|stored| stored.output()).find(|item| item["id"] == id).cloned()
    }

    /// Whether it was there.
    pub fn remove(&self, id: &str) -> bool {
        let mut all = self.lock();
        all.iter().position(|stored| stored.response["id"] == id).and_then(|index| all.remove(index)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use dewar_chat::Role;

    use super::*;

    #[test]
    fn the_oldest_go_when_there_are_too_many_or_too_much() {
        let store = Store::default();
        let has = |id: usize| store.find(&id.to_string()).is_some();
        (0..=MOST_RESPONSES).for_each(|id| store.keep(History::default(), json!({"id": id.to_string()})));
        assert_eq!([0, 1, MOST_RESPONSES].map(has), [false, true, true]);
        let half =
            || History { messages: vec![Message::new(Role::User, " ".repeat(MOST_BYTES / 2))], ..History::default() };
        ["1000", "1001"].into_iter().for_each(|id| store.keep(half(), json!({"id": id})));
        assert_eq!([MOST_RESPONSES, 1000, 1001].map(has), [false, false, true]);
    }
}
