//! Chunked prefill: splits a step's token budget between decoding sequences and chunks of prompts.

use std::time::Duration;

use crate::Priority;
use crate::draft::DRAFT_ROWS;

/// The most sequences that run at once.
pub const MAX_NUM_SEQS: usize = 16;
pub const PREFILL_ROWS: usize = 256;
/// The most prompt rows in a step that need logits, for prompt logprobs.
const SCORED_ROWS: usize = 32;
/// The most rows of a step that are not a prompt's.
pub const REPLY_ROWS: usize = MAX_NUM_SEQS + DRAFT_ROWS;
/// The most rows with the usual chunk size, and the most rows with logits, in a step.
pub const STEP_ROWS: usize = PREFILL_ROWS + REPLY_ROWS;
pub const STEP_OUTPUTS: usize = SCORED_ROWS + REPLY_ROWS;

/// The most prefill rows in a step that also decodes at the same priority, and at a higher one. A step of a few rows
/// costs little more than reading the weights, so these slow decoding by about the same factor for any model.
const ROWS_BESIDE_EQUALS: usize = 48;
const ROWS_BESIDE_BETTERS: usize = 12;

/// Arrivals and cancellations wait for the step in progress, so it should take about this long at most.
const STEP_TIME: Duration = Duration::from_millis(500);
const UNTIMED_ROWS: usize = 64;

/// What one sequence asks of the next step.
#[derive(Clone, Copy)]
pub struct TokenDemand {
    /// The tokens that it has yet to run, and how many of them come before its next checkpoint or unencoded image.
    pub remaining: usize,
    pub unbroken: usize,
    /// It can take no fewer than these.
    pub indivisible: usize,
    pub scoring: bool,
    pub priority: Priority,
    pub arrival: u64,
}

pub struct Batcher {
    least_rows: usize,
    most_rows: usize,
    /// The prompt rows that fit in `STEP_TIME`.
    timely_rows: usize,
}

impl Batcher {
    pub fn new([least_rows, most_rows]: [usize; 2]) -> Self {
        Self { least_rows, most_rows, timely_rows: UNTIMED_ROWS }
    }

    pub fn observe(&mut self, rows: usize, elapsed: Duration) {
        if rows >= ROWS_BESIDE_BETTERS {
            self.timely_rows = ((rows as f64 * STEP_TIME.div_duration_f64(elapsed)) as usize).max(ROWS_BESIDE_BETTERS);
        }
    }

    pub fn timely_rows(&self) -> usize {
        self.timely_rows
    }

    /// Resets the chunk size to a cautious one, since rows deep in a context cost more than those last timed.
    pub fn distrust_timing(&mut self) {
        self.timely_rows = self.timely_rows.min(UNTIMED_ROWS);
    }

    /// Returns each sequence's rows for the step. Every decoding sequence gets one. Prompts go by priority and then
    /// shortest first, but the oldest gets a quarter of the budget first, so that none starves.
    pub fn allot(&self, demands: &[TokenDemand]) -> Vec<usize> {
        let mut rows: Vec<usize> = demands.iter().map(|demand| usize::from(demand.remaining == 1)).collect();
        let mut prompts: Vec<usize> = (0..demands.len()).filter(|&index| demands[index].remaining > 1).collect();
        prompts.sort_by_key(|&index| (demands[index].priority, demands[index].remaining, demands[index].arrival));
        let Some(&oldest) = prompts.iter().min_by_key(|&&index| demands[index].arrival) else { return rows };

        let (best_prompt, replies) =
            (demands[prompts[0]].priority, demands.iter().filter(|demand| demand.remaining == 1));
        let beside = match replies.map(|demand| demand.priority).min() {
            Some(best_reply) if best_reply < best_prompt => ROWS_BESIDE_BETTERS,
            Some(best_reply) if best_reply == best_prompt => ROWS_BESIDE_EQUALS,
            _ => usize::MAX,
        };
        let (mut left, mut scored_left) =
            (self.most_rows.min(self.timely_rows.max(self.least_rows)).min(beside), SCORED_ROWS);
        let (first, mut is_first) = (if demands[prompts[0]].indivisible > 1 { prompts[0] } else { oldest }, true);
        for (index, most) in
            [(first, left.div_ceil(4))].into_iter().chain(prompts.into_iter().map(|index| (index, usize::MAX)))
        {
            let mut more = most.min(left).min(demands[index].unbroken - rows[index]);
            if demands[index].scoring {
                more = more.min(scored_left);
                scored_left -= more;
            }
            // An image goes whole, beyond the usual budget, but only ahead of all other prompts.
            if demands[index].indivisible > 1 {
                more = if is_first { demands[index].indivisible } else { 0 };
            }
            rows[index] += more;
            (left, is_first) = (left.saturating_sub(more), is_first && more == 0);
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_steps_shrink_a_prompts_rows_only_to_the_least() {
        let demand = TokenDemand {
            remaining: 1000,
            unbroken: 1000,
            indivisible: 1,
            scoring: false,
            priority: Priority::Normal,
            arrival: 0,
        };
        for (least, expected) in [(0, 25), (128, 128), (400, 256)] {
            let mut batcher = Batcher::new([least, 256]);
            batcher.observe(100, 4 * STEP_TIME);
            assert_eq!(batcher.allot(&[demand]), [expected]);
        }
    }

    #[test]
    fn an_image_goes_whole_or_not_at_all() {
        let text = TokenDemand {
            remaining: 1000,
            unbroken: 1000,
            indivisible: 1,
            scoring: false,
            priority: Priority::Normal,
            arrival: 1,
        };
        let image = |remaining, arrival| TokenDemand { remaining, unbroken: 280, indivisible: 280, arrival, ..text };
        let (batcher, reply) = (Batcher::new([0, 280]), TokenDemand { remaining: 1, unbroken: 1, ..text });
        assert_eq!(batcher.allot(&[reply, text, image(300, 2), image(400, 3)]), [1, 0, 280, 0]);
        assert_eq!(batcher.allot(&[text, image(2000, 2)]), [UNTIMED_ROWS, 0]);
        assert_eq!(batcher.allot(&[text, image(2000, 0)]), [0, 280]);
    }
}
