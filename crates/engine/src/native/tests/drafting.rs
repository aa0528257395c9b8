use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dewar_program::DraftStyle;

use super::rig::*;
use crate::draft::{DRAFT_ROWS, Drafting, ForcedText, Neural};
use crate::{Guidance, Guide, Priority, Request};

fn scripted(recurrent: bool, accuracy: f64, claimed: Option<f64>) -> Drafting {
    Drafting::new(vec![Box::new(Scripted { recurrent, accuracy, claimed, rng: fastrand::Rng::with_seed(1) })])
}

#[test]
fn right_draft_tokens_save_steps_and_wrong_ones_change_nothing() {
    for recurrent in [false, true] {
        // At best: the prompt, five full trees, and the first few probes of the cost model.
        for (accuracy, steps) in [(1.0, 6..10), (0.7, 15..70), (0.0, 100..101)] {
            let mut rig =
                Setup { drafting: scripted(recurrent, accuracy, Some(0.99)), ..Setup::new(recurrent) }.start();
            rig.world().time_per_step = Duration::from_millis(20);
            let client = rig.ask(request(&[&text(1, 20)], 100));
            let (taken, drafts) = (rig.world().steps.len() - usize::from(recurrent), client.drafts());
            assert!(steps.contains(&taken), "{accuracy}: {taken}");
            assert_eq!((drafts.accepted, drafts.checked), (100 - taken, rig.rows_run() - 20 - (taken - 1)));
            // What was accepted is cached like any other token.
            assert_eq!(rig.ask(request(&[&client.history()], 1)).cached(), 119);
        }
    }
}

#[test]
fn an_end_token_among_the_draft_tokens_ends_the_reply_there() {
    let mut rig = Setup { drafting: scripted(true, 1.0, Some(0.99)), ..Setup::new(true) }.start();
    let plain = plain_reply(&text(1, 20), 30, true);
    let end = (5..).find(|&at| !plain[..at].contains(&plain[at])).unwrap();
    let client = rig.submit(Request { end_tokens: vec![plain[end]], ..request(&[&text(1, 20)], 30) });
    rig.ticks(4);
    assert!(client.is_done() && client.reply() == plain[..=end]);
    assert_eq!(rig.ask(request(&[&client.history(), &[1]], 5)).cached(), 20 + end);
}

/// Forces a reply, and knows its next five tokens.
#[derive(Clone)]
struct Dictation(Vec<u32>);

impl Guide for Dictation {
    fn permits(&mut self, token: u32) -> bool {
        token == self.0[0]
    }
    fn permitted(&mut self) -> Vec<u32> {
        vec![self.0[0]]
    }
    fn advance(&mut self, _: u32) {
        self.0.remove(0);
    }
    fn forced_tokens(&mut self) -> Vec<u32> {
        self.0.iter().copied().take(5).collect()
    }
    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}

#[test]
fn text_that_a_grammar_forces_is_drafted() {
    let mut rig = Setup { drafting: Drafting::new(vec![Box::<ForcedText>::default()]), ..Setup::new(true) }.start();
    rig.world().time_per_step = Duration::from_millis(20);
    let guidance = Some(Guidance(Arc::new(|| Box::new(Dictation(text(2, 100))))));
    let client = rig.submit(Request { guidance, ..request(&[&text(1, 20)], 100) });
    rig.ticks(30);
    assert!(client.is_done() && client.reply() == text(2, 100));
    assert!(client.drafts().accepted > 70 && client.drafts().accepted == client.drafts().checked);
}

#[test]
fn the_rows_follow_what_they_cost() {
    let mean_rows = |step_ms, row_ms, streams: u64, always| {
        let drafting = scripted(false, 0.6, None);
        let mut rig =
            Setup { drafting: if always { drafting.always() } else { drafting }, ..Setup::new(false) }.start();
        rig.world().time_per_step = Duration::from_millis(step_ms);
        rig.world().time_per_row = Duration::from_millis(row_ms);
        let clients: Vec<_> = (0..streams).map(|seed| rig.submit(request(&[&text(seed, 2)], 200))).collect();
        clients.iter().for_each(|client| rig.finish(client));
        let world = rig.world();
        assert!(world.steps.iter().all(|step| step.iter().sum::<usize>() <= step.len() + DRAFT_ROWS));
        let later = world.steps[world.steps.len() / 2..].concat();
        later.iter().sum::<usize>() as f64 / later.len() as f64
    };
    let [free, dear, named, crowded, alone] =
        [(30, 0, 1, false), (0, 30, 1, false), (0, 30, 1, true), (30, 3, 8, false), (30, 3, 1, false)]
            .map(|(step_ms, row_ms, streams, always)| mean_rows(step_ms, row_ms, streams, always));
    assert!(free > 5.0 && dear < 1.3 && named > 1.9 && crowded < alone, "{:?}", [free, dear, named, crowded, alone]);
}

#[test]
fn a_reply_does_not_draft_beside_a_more_urgent_one() {
    let mut rig = Setup { drafting: scripted(false, 1.0, Some(0.99)), ..Setup::new(false) }.start();
    let [urgent, other] = [Priority::Normal, Priority::Background]
        .map(|priority| rig.submit(Request { priority, ..request(&[&text(priority as u64, 5)], 60) }));
    rig.finish(&urgent);
    assert!(urgent.drafts().accepted > 40 && other.drafts().checked == 0);
    rig.finish(&other);
    assert!(other.drafts().accepted > 30);
}

/// The passes, the accepted draft tokens and the warnings in a reply of 400 tokens, when a step takes 100 ms.
fn with_head(pass_factor: f32, pass_ms: u64, always: bool) -> [usize; 3] {
    let warnings = Arc::new(AtomicUsize::new(0));
    let counter = warnings.clone();
    let warn = Box::new(move || _ = counter.fetch_add(1, Ordering::Relaxed));
    let drafting = Drafting::new(vec![Box::new(Neural::new(DraftStyle::Chain { vocab_size: VOCAB }, warn))]);
    let mut rig = Setup { drafting: if always { drafting.always() } else { drafting }, ..Setup::new(true) }.start();
    rig.world().pass_factor = pass_factor;
    (rig.world().time_per_step, rig.world().time_per_row) = (Duration::from_millis(95), Duration::from_millis(5));
    rig.world().time_per_pass = Duration::from_millis(pass_ms);
    let accepted = rig.ask(request(&[&text(1, 20)], 400)).drafts().accepted;
    [rig.world().passes, accepted, warnings.load(Ordering::Relaxed)]
}

#[test]
fn a_head_is_set_aside_when_it_is_wrong_or_dear_unless_it_was_named() {
    let [right, wrong, dear, named] =
        [(1.0, 10, false), (-1.0, 10, false), (1.0, 150, false), (-1.0, 10, true)].map(|(a, b, c)| with_head(a, b, c));
    assert!(right[1] > 270 && wrong[0] < 90 && dear[0] < 30 && named[0] >= 398, "{:?}", [right, wrong, dear, named]);
}

#[test]
fn a_head_that_gives_no_numbers_is_reported_once() {
    assert_eq!(with_head(f32::NAN, 10, false), [1, 0, 1]);
}
