use dewar_program::PAGE_TOKENS;

use super::rig::*;
use crate::disk::{self, DiskOptions};
use crate::{MemoryPlan, Request};

const WINDOW: usize = 128;

fn setup(disk: Option<DiskOptions>) -> Setup {
    Setup { window: WINDOW, rows: 64, disk, ..Setup::new(false) }
}

/// With a system text of 300 tokens, and four that open the reply.
fn chat(parts: &[&[u32]]) -> Request {
    let prompt = request(&[&parts.concat(), &text(3, 4)], 200);
    Request { state_checkpoints: vec![300], last_message: Some(prompt.prompt.len() - 4), ..prompt }
}

/// A prompt that has only so many tokens of a history.
fn parting(history: &[u32], shared: usize) -> Request {
    request(&[&history[..shared], &[(history[shared] + 1) % POISON, 0]], 1)
}

#[test]
fn a_long_sequence_leaves_only_the_windows_before_its_resume_points() {
    let folder = tempfile::tempdir().unwrap();
    let mut rig = setup(Some(disk_options(folder.path()))).start();
    rig.ask(request(&[&text(1, 6000)], 1));
    rig.ticks(1);
    // Those before 2,048 and 4,096, and from a window before the last 256 tokens to the end.
    let (pages, window_pages) = (6000usize.div_ceil(PAGE_TOKENS), 4 + 4 + 13);
    let bytes = pages * PAGE + window_pages * WINDOW_PAGE;
    assert_eq!(rig.scheduler.cache.usage().0, bytes);
    assert!(rig.world().peak_bytes <= bytes + 4 * WINDOW_PAGE);
    rig.stop();
    let stored = disk::list(&folder.path().join("cache")).unwrap().remove(0).path.read_dir().unwrap().count();
    assert_eq!(stored, 1 + pages + window_pages);
}

#[test]
fn follow_ups_and_shared_prefixes_are_hits_in_memory_and_after_a_restart() {
    for restarts in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let start = || setup(restarts.then(|| disk_options(folder.path()))).start();
        let (mut rig, system, question) = (Some(start()), text(1, 300), text(2, 2700));
        let mut ask = |request: Request| {
            let client = rig.get_or_insert_with(start).ask(request);
            rig.take_if(|_| restarts).into_iter().for_each(Rig::stop);
            client
        };
        // The disk has no way to find a page that only partly matches.
        let near = |position: usize| if restarts { position / PAGE_TOKENS * PAGE_TOKENS } else { position };
        let history = ask(chat(&[&system, &question])).history();
        assert_eq!(ask(chat(&[&history, &text(4, 20)])).cached(), 3203, "the end of the reply");
        assert_eq!(ask(chat(&[&system, &question, &text(5, 40)])).cached(), near(3000), "the last message");
        assert_eq!(ask(parting(&history, 2750)).cached(), near(2750), "another question");
        assert_eq!(ask(chat(&[&system, &text(6, 400)])).cached(), near(300), "the system text");
        assert_eq!(ask(request(&[&history[..2400], &text(7, 600)], 1)).cached(), 2048, "an interval");
        assert_eq!(ask(request(&[&history[..2400], &text(8, 600)], 1)).cached(), near(2400), "where two parted");
    }
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let (mut rig, shared) = (setup(None).start(), text(1, 1000));
    let clients = [2, 3, 4].map(|seed| rig.submit(request(&[&shared, &text(seed, 500)], 1)));
    clients.iter().for_each(|client| rig.finish(client));
    assert_eq!(rig.rows_run(), 1000 + 3 * 500);
}

#[test]
fn the_least_cache_serves_every_turn_of_a_conversation_from_its_end() {
    let setup = setup(None);
    let mut rig = Setup { budget: MemoryPlan::cache_for(setup.footprint(), 4000), ..setup }.start();
    let mut history = text(1, 1000);
    for turn in 0..10 {
        let client = rig.ask(request(&[&history, &text(turn, 200)], 100));
        assert_eq!(client.cached(), if turn == 0 { 0 } else { history.len() - 1 });
        history = client.history();
    }
}
