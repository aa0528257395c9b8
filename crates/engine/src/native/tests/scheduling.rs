use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dewar_program::Program;

use super::rig::*;
use crate::native::IdleRelease;
use crate::native::batch::MAX_NUM_SEQS;
use crate::native::scheduler::STARVATION_LIMIT;
use crate::{Priority, Request};

fn job(seed: u64, prompt: usize, reply: usize, priority: Priority) -> Request {
    Request { priority, ..request(&[&text(seed, prompt)], reply) }
}

#[test]
fn replies_and_prompts_share_steps() {
    let mut rig = Setup::new(false).start();
    let replies = [1, 2, 3].map(|seed| rig.submit(job(seed, 5, 40, Priority::Normal)));
    rig.ticks(1);
    let long = rig.submit(job(4, 3000, 1, Priority::Normal));
    rig.ticks(10);
    assert!(rig.world().steps[1..].iter().all(|step| *step == [1, 1, 1, 48]));
    assert!(replies.iter().all(|client| client.reply().len() == 11));

    // A short prompt passes the long one, which still moves.
    let short = rig.submit(job(5, 30, 1, Priority::Normal));
    rig.ticks(1);
    assert!(short.is_done() && rig.world().steps[11] == [1, 1, 1, 18, 30]);
    replies.iter().chain([&long]).for_each(|client| rig.finish(client));
}

#[test]
fn steps_shrink_to_half_a_second() {
    let mut rig = Setup::new(false).start();
    rig.world().time_per_row = Duration::from_millis(5);
    rig.ask(job(1, 400, 1, Priority::Normal));
    assert_eq!(rig.world().steps.concat(), [64, 100, 100, 100, 36]);
}

#[test]
fn priority_orders_prompts_and_protects_replies() {
    let mut rig = Setup::new(false).start();
    let priorities = [Priority::Background, Priority::Normal, Priority::Foreground];
    let clients = priorities.map(|priority| rig.submit(job(priority as u64, 1000, 200, priority)));
    let mut order = Vec::new();
    while order.len() < 3 {
        rig.ticks(1);
        let started = clients.iter().filter(|client| !client.reply().is_empty()).map(|client| client.request.priority);
        order.extend(started.filter(|priority| !order.contains(priority)).collect::<Vec<_>>());
    }
    assert_eq!(order, [Priority::Foreground, Priority::Normal, Priority::Background]);
    assert!(rig.world().steps[10].iter().sum::<usize>() == 1 + 12);
}

#[test]
fn a_higher_priority_preempts_and_nothing_is_prefilled_twice() {
    for recurrent in [false, true] {
        let mut rig = Setup::new(recurrent).start();
        let busy: Vec<_> =
            (0..MAX_NUM_SEQS).map(|seed| rig.submit(job(seed as u64, 3, 50, Priority::Background))).collect();
        rig.ticks(5);
        let [equal, urgent] = [Priority::Background, Priority::Normal]
            .map(|priority| rig.submit(job(40 + priority as u64, 3, 2, priority)));
        rig.ticks(3);
        assert!(urgent.is_done() && equal.reply().is_empty());
        busy.iter().chain([&equal]).for_each(|client| rig.finish(client));
        assert_eq!(rig.rows_run(), MAX_NUM_SEQS * 52 + 2 * 4);
    }
}

#[test]
fn the_batch_is_shared_among_groups() {
    for recurrent in [false, true] {
        let mut rig = Setup::new(recurrent).start();
        let member = |group, seed: usize| Request { group: Some(group), ..job(seed as u64, 3, 40, Priority::Normal) };
        let first: Vec<_> = (0..2 * MAX_NUM_SEQS).map(|seed| rig.submit(member(1, seed))).collect();
        rig.ticks(3);
        rig.world().elapsed += STARVATION_LIMIT;
        let lone = rig.submit(job(60, 3, 4, Priority::Normal));
        rig.ticks(5);
        assert!(lone.is_done());
        let second: Vec<_> = (0..MAX_NUM_SEQS).map(|seed| rig.submit(member(2, 2 * MAX_NUM_SEQS + seed))).collect();
        rig.ticks(5);
        assert_eq!(second.iter().filter(|client| client.reply().len() >= 4).count(), MAX_NUM_SEQS / 2);
        first.iter().chain(&second).for_each(|client| rig.finish(client));
        assert_eq!(rig.rows_run(), 3 * MAX_NUM_SEQS * 42 + 6);
    }
}

#[test]
fn a_request_that_memory_refuses_is_not_starved() {
    for (priority, wait) in [(Priority::Normal, Duration::ZERO), (Priority::Foreground, STARVATION_LIMIT)] {
        let mut rig = Setup { budget: 10 * PAGE, ..Setup::new(false) }.start();
        rig.world().time_per_row = Duration::from_millis(20);
        let mut small = vec![rig.submit(job(0, 40, 20, priority))];
        rig.ticks(1);
        let large = rig.submit(job(63, 280, 30, Priority::Normal));
        // Small requests overlap without end, so memory would never be free by chance.
        while !large.is_done() {
            small.push(rig.submit(job(small.len() as u64 % 60, 40, 20, priority)));
            rig.ticks(10);
            assert!(rig.world().elapsed < wait + Duration::from_secs(15));
        }
        rig.finish(&large);
        assert!(rig.world().elapsed > wait);
    }
}

#[test]
fn an_overdue_request_does_not_keep_a_higher_priority_from_preempting() {
    let mut rig = Setup::new(false).start();
    let busy: Vec<_> =
        (0..MAX_NUM_SEQS + 1).map(|seed| rig.submit(job(seed as u64, 3, 60, Priority::Background))).collect();
    rig.ticks(3);
    rig.world().elapsed += STARVATION_LIMIT;
    let urgent = rig.submit(job(40, 3, 2, Priority::Foreground));
    rig.ticks(2);
    assert!(urgent.is_done());
    // Its place in the batch goes to the request that has waited longest.
    rig.ticks(1);
    assert_eq!(busy[MAX_NUM_SEQS].reply().len(), 1);
}

#[test]
fn a_client_that_leaves_is_retired_in_one_tick() {
    let mut rig = Setup { budget: 4 * PAGE, ..Setup::new(false) }.start();
    let [running, queued, last] = [1, 2, 3].map(|seed| rig.submit(job(seed, 100, 10, Priority::Normal)));
    rig.ticks(3);
    drop((running, queued));
    let before = rig.rows_run();
    rig.ticks(1);
    assert!(rig.rows_run() == before + 100 && last.reply().len() == 1);
}

#[test]
fn non_finite_logits_fail_that_request_alone() {
    for recurrent in [false, true] {
        let mut rig = Setup::new(recurrent).start();
        let good = rig.submit(request(&[&text(1, 20)], 10));
        let bad = rig.submit(request(&[&text(1, 20), &[POISON, 1]], 10));
        rig.finish(&good);
        assert!(bad.failure().unwrap().contains("non-finite") && bad.reply().is_empty());
        rig.ask(request(&[&text(1, 20), &[2, 3]], 5));
    }
}

#[test]
fn idle_weights_are_released_and_come_back() {
    let (after, gone) = (Duration::from_secs(60), Arc::new(AtomicBool::new(false)));
    let flag = gone.clone();
    let reload =
        Box::new(move || if flag.load(Ordering::Relaxed) { Err("it is gone".into()) } else { Ok(Program::default()) });
    let mut rig = Setup { idle_release: Some(IdleRelease { after, reload }), ..Setup::new(false) }.start();
    let first = rig.ask(request(&[&text(1, 50)], 5));
    rig.world().elapsed += after / 4;
    assert!(rig.scheduler.tick() == after * 3 / 4 && !rig.world().released);
    rig.world().elapsed += after;
    rig.ticks(1);
    assert!(rig.scheduler.tick() == Duration::MAX && rig.world().released);

    gone.store(true, Ordering::Relaxed);
    let refused = rig.submit(request(&[&text(2, 5)], 5));
    rig.ticks(1);
    assert!(refused.failure().unwrap().contains("it is gone"));
    gone.store(false, Ordering::Relaxed);
    assert_eq!(rig.ask(request(&[&first.history()], 5)).cached(), 54);
}

#[test]
fn a_panic_fails_the_running_requests_and_the_others_are_answered() {
    for recurrent in [false, true] {
        let mut rig = Setup::new(recurrent).start();
        let clients: Vec<_> =
            (0..=MAX_NUM_SEQS as u64).map(|seed| rig.submit(request(&[&text(seed, 40)], 30))).collect();
        rig.ticks(8);
        rig.world().has_fault = true;
        rig.scheduler.tick_or_restart();
        assert!(clients[..MAX_NUM_SEQS].iter().all(|client| client.is_done()) && rig.world().memory.is_empty());
        let stats = rig.scheduler.stats();
        assert_eq!((stats.running, stats.waiting, stats.cache_bytes, stats.restarts), (0, 1, 0, 1));
        rig.finish(&clients[MAX_NUM_SEQS]);
        assert_eq!(rig.ask(request(&[&text(0, 40)], 30)).cached(), 0);
    }
}

#[test]
fn a_smaller_cache_budget_preempts_and_changes_no_reply() {
    for recurrent in [false, true] {
        let setup = Setup::new(recurrent);
        let least = crate::MemoryPlan::cache_for(setup.footprint(), 400);
        let mut rig = setup.start();
        let clients = [1, 2, 3].map(|seed| rig.submit(job(seed, 300, 60, Priority::Normal)));
        rig.ticks(30);
        assert!(rig.scheduler.stats().cache_bytes > least);
        rig.scheduler.limit_cache(least);
        let stats = rig.scheduler.stats();
        assert!(stats.cache_bytes <= least && (stats.cache_limit, stats.running) == (least, 1), "{stats:?}");
        clients.iter().for_each(|client| rig.finish(client));
    }
}
