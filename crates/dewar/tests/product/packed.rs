//! The store of packed weights, and all that can befall it.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::streaming::{MODEL, cramped};
use crate::support::*;

fn body() -> Value {
    json!({"prompt": "The keeper of the light", "temperature": 0, "logprobs": 2, "cache_salt": fastrand::u64(..).to_string()})
}

fn answer(server: &Server) -> Value {
    server.post("/v1/completions", &body())["choices"].take()
}

fn cache(home: &TempDir, words: &[&str]) -> Value {
    serde_json::from_slice(&dewar(home).args(["cache", "--json"]).args(words).output().unwrap().stdout).unwrap()
}

fn files(home: &TempDir) -> Vec<PathBuf> {
    each(&cache(home, &[])["packed"]["models"], "/file").into_iter().map(Into::into).collect()
}

fn open(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

/// As a failing disk would, with no trace in the file's size or time.
fn rot(path: &Path) {
    let (file, found) = (open(path), path.metadata().unwrap());
    let start = found.len() / 2;
    file.write_all_at(&vec![0x3C; (found.len() - start - 4096) as usize], start).unwrap();
    file.set_modified(found.modified().unwrap()).unwrap();
}

const HARMS: [fn(&Path); 5] = [
    |path| open(path).set_len(5000).unwrap(),
    |path| open(path).write_all_at(&[0x3C; 64], 9000).unwrap(),
    |path| open(path).write_all_at(&[0x3C; 64], path.metadata().unwrap().len() - 8192).unwrap(),
    |path| fs::remove_file(path).unwrap(),
    rot,
];

/// Mapped, and streamed.
fn each_way(check: impl Fn(&dyn Fn() -> Server, &TempDir, &Value)) {
    let (expected, cramped) = (answer(&Server::start(&fixture(MODEL), &["--packed-disk", "off"])), cramped());
    for flags in [&[][..], &cramped.each_ref().map(String::as_str)] {
        let home = tempfile::tempdir().unwrap();
        check(&|| Server::start_in(&home, &fixture(MODEL), flags), &home, &expected);
    }
}

/// The request that finds damage may fail, but clearly, and the next one must not.
fn recovers(server: &Server, expected: &Value) {
    let (status, text) = server.send("/v1/completions", Some(&body().to_string()));
    match status {
        200 => assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["choices"], *expected),
        _ => assert!(status >= 500 && text.contains("made again for the next request"), "{status} {text}"),
    }
    assert_eq!(answer(server), *expected);
}

#[test]
fn a_second_start_uses_the_same_file_and_a_damaged_one_is_made_again() {
    each_way(|start, home, expected| {
        let written =
            || files(home).iter().map(|file| file.metadata().unwrap()).map(|it| (it.ino(), it.ctime_nsec())).collect();
        assert_eq!(answer(&start()), *expected);
        let first: Vec<_> = written();
        assert!(answer(&start()) == *expected && first.len() == 1 && written() == first);
        let (whole, [harms @ .., rot]) = (fs::read(&files(home)[0]).unwrap(), HARMS);
        for harm in harms {
            harm(&files(home)[0]);
            assert!(answer(&start()) == *expected && fs::read(&files(home)[0]).unwrap() == whole);
        }
        rot(&files(home)[0]);
        recovers(&start(), expected);
        assert!(fs::read(&files(home)[0]).unwrap() == whole);
    });
}

#[test]
fn harm_under_a_running_server_costs_at_most_one_request() {
    each_way(|start, home, expected| {
        for harm in HARMS {
            let server = start();
            assert_eq!(answer(&server), *expected);
            harm(&files(home)[0]);
            recovers(&server, expected);
        }
    });
}

#[test]
fn a_full_disk_or_a_kill_while_packing_leaves_nothing_that_is_used() {
    let (home, model) = (tempfile::tempdir().unwrap(), fixture(MODEL));
    let expected = answer(&Server::start(&model, &["--packed-disk", "off"]));
    // Beyond this size a write fails, or kills the process unless it ignores the signal.
    let limited = |signal: libc::sighandler_t| {
        let (mut command, limit) = (dewar(&home), libc::rlimit { rlim_cur: 20_000, rlim_max: 20_000 });
        let set = move || {
            // SAFETY: both are bare system calls, and the pointer is to a live value.
            unsafe { (libc::signal(libc::SIGXFSZ, signal), libc::setrlimit(libc::RLIMIT_FSIZE, &limit)) };
            Ok(())
        };
        // SAFETY: it allocates nothing and takes no lock.
        unsafe { command.pre_exec(set) };
        command
    };
    let full = Server::start_with(limited(libc::SIG_IGN), &model, &[]);
    assert!(
        answer(&full) == expected && full.banner.contains("are not kept") && files(&home).is_empty(),
        "{}",
        full.banner
    );
    let message = failure(limited(libc::SIG_IGN).args(["run", "Hi", "-m"]).arg(&model).args(cramped()), 1);
    assert!(message.contains("experts must be read from the disk, but they cannot be kept"), "{message}");

    let (killed, draft) = (
        limited(libc::SIG_DFL).args(["run", "Hi", "-m"]).arg(&model).output().unwrap(),
        home.path().join("packed/draft"),
    );
    assert!(killed.status.code().is_none() && draft.exists());
    assert!(answer(&Server::start_in(&home, &model, &[])) == expected && !draft.exists() && files(&home).len() == 1);
}

#[test]
fn the_quota_evicts_what_is_not_in_use_and_a_changed_model_is_packed_anew() {
    let (home, models) = (tempfile::tempdir().unwrap(), [(); 3].map(|()| copy_of("llama")));
    let start = |index: usize, flags: &[&str]| Server::start_in(&home, models[index].path(), flags);
    let names = || Vec::from_iter(each(&cache(&home, &[])["packed"]["models"], "/model").into_iter().map(String::from));
    let name = |index: usize| models[index].path().file_name().unwrap().to_str().unwrap().to_owned();
    let running = start(0, &[]);
    let quota = format!("--packed-disk={}", 2 * cache(&home, &[])["packed"]["bytes"].as_u64().unwrap());
    [1, 2].into_iter().for_each(|index| drop(start(index, &[&quota])));
    assert_eq!(names(), [name(2), name(0)]);
    let before = answer(&running);

    // The same size and time, as a careless copy would leave.
    let weights = models[2].path().join("model.safetensors");
    let (file, found) = (open(&weights), weights.metadata().unwrap());
    file.write_all_at(&[0x3C; 4096], found.len() / 4 * 2)
        .and_then(|()| file.set_modified(found.modified().unwrap()))
        .unwrap();
    let changed = answer(&start(2, &[]));
    assert!(changed != before && changed == answer(&start(2, &["--packed-disk", "off"])) && names().len() == 2);

    assert_eq!(cache(&home, &["clear", "prompts"])["packed"]["removed_bytes"], 0);
    assert!(cache(&home, &["clear"])["packed"]["removed_bytes"].as_u64().unwrap() > 0 && names().is_empty());
    assert_eq!(answer(&running), before);
    drop(start(1, &["--cache-disk", "off"]));
    assert!(names().is_empty());
}
