use fastrand::Rng;

use super::rig::*;
use crate::draft::Drafting;
use crate::native::sequence::CHECKPOINT_EVERY;
use crate::{MemoryPlan, Priority, Request};

#[test]
fn a_plain_model_reuses_every_shared_token() {
    let mut rig = Setup::new(false).start();
    let history = rig.ask(request(&[&text(1, 100)], 20)).history();
    for shared in [0, 1, 31, 32, 33, 96, 110, 119] {
        assert_eq!(rig.ask(request(&[&history[..shared], &[(history[shared] + 1) % POISON]], 3)).cached(), shared);
    }
    // The last token of a prompt is always run, and that of a reply never was.
    assert_eq!(rig.ask(request(&[&history[..100]], 1)).cached(), 99);
    assert_eq!(rig.ask(request(&[&history, &text(2, 9)], 1)).cached(), 119);
}

#[test]
fn a_recurrent_model_resumes_at_its_checkpoints() {
    let mut rig = Setup::new(true).start();
    let (system, question, opening) = (text(1, 300), text(2, 50), text(3, 4));
    let chat = |parts: &[&[u32]]| {
        let prompt = request(&[&parts.concat(), &opening], 10);
        Request { state_checkpoints: vec![300], last_message: Some(prompt.prompt.len() - 4), ..prompt }
    };
    let history = rig.ask(chat(&[&system, &question])).history();
    assert_eq!(rig.ask(chat(&[&history, &text(4, 20)])).cached(), 363, "the end of the reply");
    assert_eq!(rig.ask(chat(&[&system, &question, &text(5, 40)])).cached(), 350, "the end of the last message");
    assert_eq!(rig.ask(chat(&[&system, &text(6, 40)])).cached(), 300, "the end of the system text");

    let long = text(7, CHECKPOINT_EVERY + 500);
    let parting =
        |seed| request(&[&long[..CHECKPOINT_EVERY + 200], &[(long[CHECKPOINT_EVERY + 200] + seed) % POISON, 0]], 1);
    rig.ask(request(&[&long], 1));
    assert_eq!(rig.ask(request(&[&long], 1)).cached(), long.len() - 1, "a repeat");
    assert_eq!(rig.ask(parting(1)).cached(), CHECKPOINT_EVERY, "an interval");
    assert_eq!(rig.ask(parting(2)).cached(), CHECKPOINT_EVERY + 200, "where two prompts parted");
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    for recurrent in [false, true] {
        let mut rig = Setup::new(recurrent).start();
        let shared = text(1, 1000);
        let priorities = [Priority::Background, Priority::Normal, Priority::Normal, Priority::Foreground];
        let mut clients = Vec::new();
        for (seed, priority) in (2..).zip(priorities) {
            clients.push(rig.submit(Request { priority, ..request(&[&shared, &text(seed, 50)], 1) }));
            rig.ticks(1);
        }
        clients.iter().for_each(|client| rig.finish(client));
        assert_eq!(rig.rows_run(), 1000 + 4 * 50);
    }
}

#[test]
fn a_cancelled_request_keeps_its_prefill_for_those_that_waited() {
    for recurrent in [false, true] {
        let mut rig = Setup { rows: 50, ..Setup::new(recurrent) }.start();
        let [leader, follower] = [0, 1].map(|_| rig.submit(request(&[&text(1, 500)], 1)));
        rig.ticks(3);
        drop(leader);
        rig.finish(&follower);
        assert_eq!((follower.cached(), rig.rows_run()), (150, 500));
    }
}

#[test]
fn salts_share_nothing_in_memory_or_on_disk() {
    for recurrent in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let start = || Setup { disk: Some(disk_options(folder.path())), ..Setup::new(recurrent) }.start();
        let salted = |salt: Option<&str>| Request { cache_salt: salt.map(Into::into), ..request(&[&text(1, 600)], 1) };
        let mut rig = start();
        let clients = [None, Some(""), Some("a")].map(|salt| rig.submit(salted(salt)));
        clients.iter().for_each(|client| rig.finish(client));
        assert_eq!(rig.rows_run(), 3 * 600);
        rig.stop();
        let mut rig = start();
        assert_eq!(rig.ask(salted(Some("b"))).cached(), 0);
        assert!(rig.ask(salted(Some("a"))).cached() >= 576);
        rig.stop();
    }
}

#[test]
fn memory_alone_limits_how_many_conversations_stay_warm() {
    let mut rig = Setup { budget: 100 * PAGE, ..Setup::new(false) }.start();
    let conversation = |seed| request(&[&text(seed, 64)], 1);
    (0..60).for_each(|seed| _ = rig.ask(conversation(seed)));
    assert!((12..60).rev().all(|seed| rig.ask(conversation(seed)).cached() == 63));
    assert_eq!(rig.ask(conversation(0)).cached(), 0);
}

#[test]
fn a_long_conversation_does_not_push_out_the_others() {
    let mut rig = Setup { budget: 40 * PAGE + 10 * SLOT, ..Setup::new(true) }.start();
    let other = rig.ask(request(&[&text(1, 100)], 5)).history();
    let mut history = text(2, 40);
    for turn in 0..30 {
        let client = rig.ask(request(&[&history, &text(turn, 5)], 5));
        assert_eq!(client.cached(), if turn == 0 { 0 } else { history.len() - 1 });
        history = client.history();
    }
    assert_eq!(rig.ask(request(&[&other], 1)).cached(), 104);
}

#[test]
fn a_thousand_turns_leave_memory_flat() {
    for recurrent in [false, true] {
        let mut rig = Setup { budget: 60 * PAGE, ..Setup::new(recurrent) }.start();
        for turn in 0..1000 {
            let prompt = request(&[&text(1, 100), &text(turn, 20)], 3);
            assert!(rig.ask(Request { state_checkpoints: vec![100], ..prompt }).cached() >= 100 || turn == 0);
        }
        assert!(rig.world().peak_bytes <= 60 * PAGE);
    }
}

/// Random traffic over little memory, with drafting, cancellations and restarts. Every reply must be the plain one.
#[test]
fn no_history_changes_a_reply_or_passes_the_budget() {
    const CONTEXT: usize = 768;
    let mut reused = 0;
    for seed in 0..80 {
        let (mut rng, folder) = (Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let (recurrent, mut known) = (rng.bool(), vec![text(seed, 600)]);
        let window = if seed < 40 { 0 } else { rng.usize(1..200) };
        for _restart in 0..3 {
            let setup = Setup { window, rows: rng.usize(5..300), ..Setup::new(recurrent) };
            let budget = MemoryPlan::cache_for(setup.footprint(), CONTEXT) + rng.usize(..3) * rng.usize(..40 * PAGE);
            let disk = (rng.u8(..4) > 0).then(|| disk_options(folder.path()));
            let drafter = Scripted { recurrent, accuracy: 0.8, claimed: None, rng: rng.fork() };
            let drafting = if rng.u8(..3) == 0 { Drafting::new(vec![Box::new(drafter)]) } else { Drafting::default() };
            let mut rig = Setup { budget, drafting, disk, ..setup }.start();
            let mut clients = Vec::new();
            for _ in 0..25 {
                let base = &known[rng.usize(..known.len())];
                let kept = [base.len(), rng.usize(..=base.len())][rng.usize(..2)].min(CONTEXT - 100);
                let more = text(rng.u64(..), rng.usize(usize::from(kept == 0)..50));
                let scoring = rng.u8(..10) == 0;
                clients.push(rig.submit(Request {
                    priority: [Priority::Foreground, Priority::Normal, Priority::Background][rng.usize(..3)],
                    state_checkpoints: Vec::from_iter(rng.bool().then(|| rng.usize(..=kept))),
                    last_message: rng.bool().then(|| rng.usize(..=kept)),
                    logprobs: scoring.then_some(0),
                    score_prompt: scoring,
                    ..request(&[&base[..kept], &more], rng.usize(..50))
                }));
                rig.ticks(rng.usize(..30));
                known.push(clients[rng.usize(..clients.len())].history());
                if rng.u8(..6) == 0 {
                    clients.swap_remove(rng.usize(..clients.len()));
                }
            }
            for client in &clients {
                rig.finish(client);
                assert_eq!(
                    client.scored(),
                    usize::from(client.request.score_prompt) * (client.request.prompt.len() - 1)
                );
                reused += client.cached();
            }
            // Nothing leaked, or a whole context would no longer fit.
            rig.ask(request(&[&text(63, CONTEXT - 1)], 1));
            assert!(rig.world().peak_bytes <= budget, "seed {seed}");
            rig.stop();
        }
    }
    assert!(reused > 200_000, "{reused}");
}
