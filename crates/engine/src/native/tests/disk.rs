use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::rig::*;
use crate::Request;
use crate::disk::{self, DiskOptions, MAX_AGE, MIN_TOKENS};

fn start(options: DiskOptions, recurrent: bool) -> Rig {
    Setup { disk: Some(options), ..Setup::new(recurrent) }.start()
}

/// Starts, asks and stops. Returns the tokens that were reused, and the history.
fn visit(options: &DiskOptions, recurrent: bool, prompt: &[u32]) -> (usize, Vec<u32>) {
    let mut rig = start(options.clone(), recurrent);
    let client = rig.ask(request(&[prompt], 10));
    rig.stop();
    (client.cached(), client.history())
}

fn entries(options: &DiskOptions) -> Vec<PathBuf> {
    let namespaces = disk::list(&options.folder).unwrap();
    let files =
        namespaces.iter().flat_map(|namespace| namespace.path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let mut files: Vec<_> = files.filter(|path| !path.ends_with("about.json")).collect();
    files.sort();
    files
}

fn age(path: &Path, by: Duration) {
    fs::File::options().write(true).open(path).unwrap().set_modified(SystemTime::now() - by).unwrap();
}

#[test]
fn long_prompts_outlive_a_restart_and_short_ones_leave_nothing() {
    for recurrent in [false, true] {
        let home = tempfile::tempdir().unwrap();
        let options = disk_options(home.path());
        visit(&options, recurrent, &text(1, MIN_TOKENS - 11));
        assert!(!options.folder.exists());
        let (_, history) = visit(&options, recurrent, &text(2, MIN_TOKENS));
        assert_eq!(visit(&options, recurrent, &[history, text(3, 5)].concat()).0, MIN_TOKENS + 9);
        #[cfg(unix)]
        for path in entries(&options) {
            let mode = |path: &Path| std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777;
            assert_eq!(path.ancestors().take(3).map(mode).collect::<Vec<_>>(), [0o600, 0o700, 0o700]);
        }
    }
}

#[test]
fn stopping_keeps_a_prefill_in_progress() {
    let home = tempfile::tempdir().unwrap();
    let mut rig = Setup { rows: 50, disk: Some(disk_options(home.path())), ..Setup::new(true) }.start();
    let client = rig.submit(request(&[&text(1, 900)], 10));
    rig.ticks(7);
    rig.stop();
    assert!(client.failure().is_some());
    assert_eq!(visit(&disk_options(home.path()), true, &text(1, 900)).0, 350);
}

#[test]
fn a_damaged_cut_or_foreign_file_is_a_miss_and_is_replaced() {
    type Damage = fn(&mut Vec<u8>, &[u8]);
    let damages: [Damage; 5] = [
        |bytes, _| bytes[100] ^= 1,
        |bytes, _| bytes[8] = 2,
        |bytes, _| bytes.truncate(bytes.len() - 1),
        |bytes, _| bytes.clear(),
        |bytes, other| *bytes = other.to_vec(),
    ];
    for recurrent in [false, true] {
        let (home, prompt) = (tempfile::tempdir().unwrap(), text(1, 513));
        let options = disk_options(home.path());
        visit(&options, recurrent, &prompt);
        let (files, mut misses) = (entries(&options), 0);
        for (index, path) in files.iter().enumerate() {
            let mut bytes = fs::read(path).unwrap();
            damages[index % damages.len()](&mut bytes, &fs::read(&files[(index + 1) % files.len()]).unwrap());
            fs::write(path, bytes).unwrap();
            misses += usize::from(visit(&options, recurrent, &prompt).0 < 512);
            assert_eq!(visit(&options, recurrent, &prompt).0, 512);
        }
        assert_eq!(misses, 16 + usize::from(recurrent));
    }
}

#[test]
fn other_weights_or_arithmetic_miss_but_are_listed_and_cleared() {
    let (home, prompt) = (tempfile::tempdir().unwrap(), text(1, 600));
    let options = disk_options(home.path());
    let others = [
        DiskOptions { fingerprint: [8; 32], ..options.clone() },
        DiskOptions { numerics_version: "test 2".into(), ..options.clone() },
    ];
    assert!(others.iter().chain([&options]).all(|options| visit(options, false, &prompt).0 == 0));
    let stranger = options.folder.join("notes.txt");
    fs::write(&stranger, "not ours").unwrap();
    let namespaces = disk::clear(&options.folder).unwrap();
    assert_eq!(
        namespaces.iter().map(|namespace| namespace.numerics_version.as_deref().unwrap()).collect::<Vec<_>>(),
        ["test 1", "test 2", "test 1"]
    );
    assert!(namespaces.iter().all(|namespace| (namespace.files, namespace.bytes) == (20, 20 * (PAGE as u64 + 44))));
    assert!(entries(&options).is_empty() && stranger.exists());
}

#[test]
fn the_quota_drops_the_ends_of_the_oldest_conversations() {
    let home = tempfile::tempdir().unwrap();
    let options = DiskOptions { quota: 1024 + 50 * (PAGE as u64 + 44), ..disk_options(home.path()) };
    for seed in [1, 2, 1, 3] {
        visit(&options, false, &text(seed, 600));
        assert!(entries(&options).len() <= 50);
    }
    assert_eq!([1, 3].map(|seed| visit(&options, false, &text(seed, 600)).0), [576; 2]);
    assert!((6 * 32..=10 * 32).contains(&visit(&options, false, &text(2, 600)).0));
    // A conversation larger than the quota keeps its beginning.
    visit(&options, false, &text(4, 3000));
    assert_eq!(visit(&options, false, &text(4, 3000)).0, 50 * 32);
}

#[test]
fn old_files_and_abandoned_temporary_files_go() {
    let home = tempfile::tempdir().unwrap();
    let options = disk_options(home.path());
    visit(&options, false, &text(1, 600));
    let draft = entries(&options)[0].with_extension("1234.draft");
    fs::write(&draft, "half").unwrap();
    entries(&options).iter().for_each(|path| age(path, MAX_AGE - Duration::from_secs(60)));
    assert_eq!(visit(&options, false, &text(1, 600)).0, 576);
    assert!(
        !draft.exists()
            && entries(&options)
                .iter()
                .all(|path| path.metadata().unwrap().modified().unwrap().elapsed().unwrap() < MAX_AGE / 2)
    );

    let old = entries(&options);
    old.iter().for_each(|path| age(path, MAX_AGE + Duration::from_secs(60)));
    visit(&options, false, &text(2, 600));
    assert!(old.iter().all(|path| !path.exists()));
}

#[test]
fn a_folder_that_cannot_be_written_is_reported_once() {
    let home = tempfile::tempdir().unwrap();
    let (options, log) = (disk_options(home.path()), home.path().join("log"));
    // The writer has a thread of its own, so the subscriber must be the whole process's.
    tracing_subscriber::fmt().with_writer(fs::File::create(&log).unwrap()).init();
    // Permissions would not stop root, but a file in the folder's place does.
    fs::write(&options.folder, "").unwrap();
    visit(&options, true, &text(1, 600));
    let warning = format!("cannot write to the disk cache in {}", options.folder.display());
    assert_eq!(fs::read_to_string(log).unwrap().matches(&warning).count(), 1);
}

#[test]
fn two_servers_share_a_folder_that_may_be_cleared_under_them() {
    let home = tempfile::tempdir().unwrap();
    let options = disk_options(home.path());
    let [mut first, mut second] = [0, 1].map(|_| start(options.clone(), true));
    let flush = |rig: &mut Rig| {
        rig.ticks(1);
        while !rig.scheduler.cache.is_flushed() {}
    };
    let history = first.ask(request(&[&text(1, 600)], 10)).history();
    flush(&mut first);
    let client = second.ask(request(&[&history], 10));
    assert_eq!(client.cached(), 609);
    flush(&mut second);

    disk::clear(&options.folder).unwrap();
    let history = first.ask(request(&[&client.history()], 10)).history();
    first.stop();
    assert_eq!(second.ask(request(&[&history], 10)).cached(), 629);
    second.stop();
}

/// Writes a file by the manual's description of version 1, which later releases must go on reading.
#[test]
fn a_version_1_file_is_read() {
    let (home, prompt) = (tempfile::tempdir().unwrap(), text(1, 40));
    let options = disk_options(home.path());
    let mut source = Setup::new(false).start();
    source.ask(request(&[&prompt], 1));
    let page = source.world().memory[&dewar_program::StateId::Page(dewar_program::PageId(0))].clone();

    let tokens: Vec<u8> = prompt[..32].iter().flat_map(|token| token.to_le_bytes()).collect();
    let key = blake3::keyed_hash(blake3::hash(b"").as_bytes(), &tokens);
    let identity = blake3::keyed_hash(&[7; 32], b"test 1");
    let seal = blake3::keyed_hash(identity.as_bytes(), &[key.as_bytes(), &b"page"[..]].concat());
    let namespace = options.folder.join(&identity.to_hex()[..32]);
    fs::create_dir_all(&namespace).unwrap();
    let contents = [&b"DEWARKV\n\x01\0\0\0"[..], blake3::keyed_hash(seal.as_bytes(), &page).as_bytes(), &page].concat();
    fs::write(namespace.join(format!("{}.page", &seal.to_hex()[..32])), contents).unwrap();
    assert_eq!(visit(&options, false, &prompt).0, 32);
}

#[test]
fn a_long_conversation_under_a_tight_quota_keeps_its_system_text() {
    let home = tempfile::tempdir().unwrap();
    let options =
        DiskOptions { quota: 1024 + (45 * (PAGE + 44) + 8 * (SLOT + 44)) as u64, ..disk_options(home.path()) };
    let chat =
        |history: &[u32], seed| Request { state_checkpoints: vec![600], ..request(&[history, &text(seed, 6)], 4) };
    let mut history = text(1, 600);
    for _restart in 0..4 {
        let mut rig = start(options.clone(), true);
        for turn in 0..6 {
            let client = rig.ask(chat(&history, turn));
            assert!(history.len() == 600 || client.cached() == history.len() - 1);
            history = client.history();
            rig.ticks(1);
            while !rig.scheduler.cache.is_flushed() {}
        }
        rig.stop();
    }
    assert_eq!(start(options, true).ask(chat(&history[..600], 50)).cached(), 600);
}

#[test]
fn listing_removes_what_has_expired() {
    let home = tempfile::tempdir().unwrap();
    let options = disk_options(home.path());
    visit(&options, false, &text(1, 600));
    let files = entries(&options);
    age(&files[0], MAX_AGE + Duration::from_secs(60));
    assert!(disk::list(&options.folder).unwrap()[0].files == files.len() - 1 && !files[0].exists());
}
