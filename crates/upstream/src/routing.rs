//! Cache-aware routing: a request goes to the server that has its conversation's prefix, or else to the least busy.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

const BLOCK: usize = 8;
/// A prompt's last tokens open the assistant's turn, which the next prompt may spell otherwise.
const UNSETTLED: usize = 8;
const REMEMBERED: usize = 1 << 14;
/// A server that failed is tried last for this long.
const REST: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
struct State {
    busy: usize,
    given: usize,
    failed: Option<Instant>,
}

pub struct Router {
    servers: Vec<State>,
    /// By the hash of a whole earlier prompt, so that conversations with one system text still spread out.
    homes: HashMap<u64, usize>,
    order: VecDeque<u64>,
}

/// The hash of each prefix of whole blocks, shortest first.
pub fn prefix_hashes(prompt: &[u32], salt: Option<&str>) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    salt.hash(&mut hasher);
    let blocks = prompt[..prompt.len().saturating_sub(UNSETTLED)].chunks_exact(BLOCK);
    blocks.map(|block| (block.hash(&mut hasher), hasher.finish()).1).collect()
}

impl Router {
    pub fn new(servers: usize) -> Self {
        Self { servers: vec![State::default(); servers], homes: HashMap::new(), order: VecDeque::new() }
    }

    /// `None` once all have been `tried`. The server counts as busy until it is released.
    pub fn take(&mut self, prefixes: &[u64], tried: &[usize], now: Instant) -> Option<usize> {
        let home = prefixes.iter().rev().find_map(|hash| self.homes.get(hash)).copied();
        let rank = |&index: &usize| {
            let State { busy, given, failed } = self.servers[index];
            (failed.is_some_and(|when| now - when < REST), home != Some(index), busy, given)
        };
        let chosen = (0..self.servers.len()).filter(|index| !tried.contains(index)).min_by_key(rank)?;
        self.servers[chosen].busy += 1;
        self.servers[chosen].given += usize::from(home != Some(chosen));
        if let Some(&whole) = prefixes.last()
            && self.homes.insert(whole, chosen).is_none()
        {
            self.order.push_back(whole);
            self.order.drain(..self.order.len().saturating_sub(REMEMBERED)).for_each(|old| _ = self.homes.remove(&old));
        }
        Some(chosen)
    }

    /// Says whether it has only now been found to fail.
    pub fn release(&mut self, index: usize, failed: Option<Instant>) -> bool {
        self.servers[index].busy -= 1;
        std::mem::replace(&mut self.servers[index].failed, failed).is_none() && failed.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversations_spread_out_stay_put_and_move_for_good_when_their_server_fails() {
        let (mut router, began) = (Router::new(2), Instant::now());
        let mut ask = |who: u32, turns: usize, seconds: u64, fails: bool| {
            let (prompt, now) = ([vec![0; 100], vec![who; 30 * turns]].concat(), began + Duration::from_secs(seconds));
            let chosen = router.take(&prefix_hashes(&prompt, None), &[], now).unwrap();
            router.release(chosen, fails.then_some(now));
            chosen
        };
        assert_eq!([ask(1, 1, 0, false), ask(2, 1, 0, false), ask(2, 2, 0, false), ask(1, 2, 0, true)], [0, 1, 1, 0]);
        assert_eq!([ask(1, 3, 5, false), ask(1, 4, 60, false), ask(3, 1, 60, false)], [1, 1, 0]);
        assert_eq!(router.take(&[], &[0, 1], began), None);
    }
}
