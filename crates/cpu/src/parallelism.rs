//! How well a plan divides a token's work among threads. It is counted, so it needs no machine with that many cores.

use std::collections::BTreeMap;

use crate::plan::Plan;

#[derive(Debug, Default)]
pub struct Parallelism {
    /// The loops that the threads share, each of which ends in a barrier. A loop of one task needs none.
    pub barriers: usize,
    /// The kinds of loop with fewer tasks than threads, and the fewest that each has.
    pub narrow_loops: BTreeMap<&'static str, usize>,
}

impl Parallelism {
    pub(crate) fn of(plan: &Plan, keys: usize, threads: usize) -> Self {
        let mut found = Self::default();
        for (name, tasks) in plan.stages.iter().flat_map(|stage| stage.loops(keys, threads)) {
            found.barriers += usize::from(tasks > 1 && threads > 1);
            if tasks < threads {
                found.narrow_loops.entry(name).and_modify(|fewest| *fewest = tasks.min(*fewest)).or_insert(tasks);
            }
        }
        found
    }
}
