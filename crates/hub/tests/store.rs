//! Downloads, from a mock hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dewar_hub::{Backoff, Client, Entry, PendingDownload, Repo, Silent, Store};
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

const PARTS: [&str; 2] = ["UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00002.gguf", "UD-Q4_K_XL/m-UD-Q4_K_XL-00002-of-00002.gguf"];
/// The listing's two pages.
const FILES: [[&str; 4]; 2] = [
    ["README.md", "config.json", "m-BF16.gguf", PARTS[0]],
    ["model.safetensors", "m-F16.gguf", "../model.safetensors", PARTS[1]],
];
const SIZE: usize = 100_000;

fn contents(name: &str) -> Vec<u8> {
    (0..SIZE).map(|index| (index % 251) as u8 ^ name.len() as u8).collect()
}

#[derive(Default)]
struct Behaviour {
    /// Hangs up at this offset of the weights.
    cut_at: Option<usize>,
    ignore_ranges: bool,
    corrupt: bool,
    /// Each request fails so often, with this status and these headers, before it is answered.
    failures: (usize, &'static str),
    /// The size that the listing gives for the weights, in place of the true one.
    claimed_size: Option<u64>,
    /// Where the link to the listing's second page leads.
    linked_host: String,
    /// The model is described by a commit that the hub does not hold.
    has_stale_description: bool,
    /// The headers of the redirect for a file on `main`.
    branch_headers: &'static str,
    requests: usize,
    /// Each file that was asked for, and the first byte. A listing is there as `tree`.
    log: Vec<(String, usize)>,
}

impl Behaviour {
    fn answer(&mut self, path: &str, range: Option<(usize, usize)>) -> Vec<u8> {
        const TREE: &str = "/api/models/owner/repo/tree/c0ffee";
        self.requests += 1;
        let (file, (failures, how)) = (path.strip_prefix("/owner/repo/resolve/c0ffee/"), self.failures);
        if !self.requests.is_multiple_of(failures + 1) {
            return format!("HTTP/1.1 {how}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n").into();
        }
        if path.starts_with("/owner/repo/resolve/main/") {
            let headers = self.branch_headers;
            return format!("HTTP/1.1 302 X\r\n{headers}Location: /cdn\r\nConnection: close\r\n\r\n").into();
        }
        assert!(file.is_none() || range.is_some(), "the hub's CDN sends a large file only in ranges");
        let logged = file.or(path.ends_with("recursive=true").then_some("tree"));
        self.log.extend(logged.map(|name| (name.into(), range.unwrap_or_default().0)));
        let page = |index: usize| {
            let describe = |name: &str| {
                let oid: String = Sha256::digest(contents(name)).iter().map(|byte| format!("{byte:02x}")).collect();
                let size = self.claimed_size.filter(|_| name == "model.safetensors").unwrap_or(SIZE as u64);
                json!({"type": "file", "path": name, "size": size, "lfs": {"oid": oid}})
            };
            json!(FILES[index].map(describe)).to_string().into_bytes()
        };
        let (range, mut link) = (range.filter(|_| !self.ignore_ranges), String::new());
        let (start, end) = range.unwrap_or((0, SIZE));
        let commit = if self.has_stale_description { "01d" } else { "c0ffee" };
        let (status, mut body) = match (path.strip_prefix(TREE), file) {
            _ if path == "/api/models/owner/repo/tree/main?recursive=true" => (200, page(0)),
            _ if path == "/api/models/owner/repo/revision/main" => (200, json!({"sha": commit}).to_string().into()),
            (Some("?recursive=true"), _) => {
                link = format!("Link: <{}{TREE}?recursive=true&cursor=2>; rel=\"next\"\r\n", self.linked_host);
                (200, page(0))
            }
            (Some("?recursive=true&cursor=2"), _) => (200, page(1)),
            (_, Some(name)) => (if range.is_some() { 206 } else { 200 }, contents(name)[start..end.min(SIZE)].into()),
            _ => (404, Vec::new()),
        };
        let header =
            format!("HTTP/1.1 {status} X\r\n{link}Connection: close\r\nContent-Length: {}\r\n\r\n", body.len());
        if path.ends_with("model.safetensors") || path.ends_with(PARTS[1]) {
            body[0] ^= u8::from(self.corrupt);
            body.truncate(self.cut_at.unwrap_or(SIZE) - start);
        }
        [header.into_bytes(), body].concat()
    }
}

fn range(line: &str) -> Option<(usize, usize)> {
    let (first, last) = line.strip_prefix("range: bytes=")?.split_once('-')?;
    Some((first.parse().ok()?, last.parse().map_or(SIZE, |last: usize| last + 1)))
}

struct Hub {
    url: String,
    behaviour: Arc<Mutex<Behaviour>>,
    home: TempDir,
    shared: TempDir,
}

fn named(id: &str, variant: Option<&str>) -> Repo {
    Repo { id: id.into(), variant: variant.map(Into::into), revision: None }
}

impl Hub {
    fn start(behaviour: Behaviour) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, behaviour) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(behaviour)));
        let shared = behaviour.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let header: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let (path, range) = (header[0].split(' ').nth(1).unwrap(), header.iter().find_map(|line| range(line)));
                let answer = shared.lock().unwrap().answer(path, range);
                let _ = stream.write_all(&answer);
            }
        });
        Self { url, behaviour, home: tempfile::tempdir().unwrap(), shared: tempfile::tempdir().unwrap() }
    }

    fn store(&self) -> Store {
        Store::new(self.home.path().into(), Some(self.shared.path().into()))
    }

    fn client(&self) -> Client {
        let backoff = Backoff { first_pause: Duration::from_millis(1) };
        Client::new(&self.url, Some("token".into()), &|_| None, backoff).unwrap()
    }

    fn prepare_download(&self, repo: &Repo) -> dewar_hub::Result<PendingDownload> {
        self.store().prepare_download(repo, &self.client())
    }

    fn fetch(&self, id: &str, variant: Option<&str>) -> Result<PathBuf, String> {
        let repo = named(id, variant);
        let download = || self.prepare_download(&repo)?.download(&mut Silent);
        self.store().find(&repo).and_then(|found| found.map_or_else(download, Ok)).map_err(|error| error.to_string())
    }

    /// Starts to behave otherwise, and returns the requests so far.
    fn switch_to(&self, behaviour: Behaviour) -> Vec<(String, usize)> {
        std::mem::replace(&mut *self.behaviour.lock().unwrap(), behaviour).log
    }

    #[track_caller]
    fn check_whole(&self) {
        let folder = self.fetch("owner/repo", None).unwrap();
        assert_eq!(folder.read_dir().unwrap().count(), 2);
        for name in ["config.json", "model.safetensors"] {
            assert!(std::fs::read(folder.join(name)).unwrap() == contents(name));
        }
    }
}

#[test]
fn a_model_is_downloaded_once_even_by_two_callers() {
    let hub = Hub::start(Behaviour::default());
    std::thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(|| hub.check_whole())));
    let log = hub.switch_to(Behaviour::default());
    assert_eq!(log.iter().filter(|(path, _)| path == "model.safetensors").count(), 1);
    hub.check_whole();
    assert_eq!(hub.switch_to(Behaviour::default()), []);
}

#[test]
fn an_interrupted_download_resumes() {
    for ignore_ranges in [false, true] {
        let hub = Hub::start(Behaviour { cut_at: Some(60_000), ..Behaviour::default() });
        assert!(hub.fetch("owner/repo", None).unwrap_err().contains("cannot reach"));
        hub.switch_to(Behaviour { ignore_ranges, ..Behaviour::default() });
        hub.check_whole();
        assert_eq!(hub.switch_to(Behaviour::default())[1..], [("model.safetensors".into(), 60_000)]);
    }
}

#[test]
fn a_hub_that_is_busy_is_asked_five_more_times_and_no_sooner_than_it_says() {
    Hub::start(Behaviour { failures: (5, "503 X"), ..Behaviour::default() }).check_whole();
    let busy = Hub::start(Behaviour { failures: (6, "503 X"), ..Behaviour::default() });
    assert!(busy.fetch("owner/repo", None).unwrap_err().contains("503"));
    for how in ["429 X\r\nRateLimit: \"api\";r=0;t=1", "503 X\r\nRetry-After: 1"] {
        let (hub, began) = (Hub::start(Behaviour { failures: (1, how), ..Behaviour::default() }), Instant::now());
        assert!(
            hub.fetch("owner/other", None).unwrap_err().contains("no such model") && began.elapsed().as_secs() >= 1
        );
    }
}

#[test]
fn a_mirror_that_describes_one_commit_and_holds_another_gives_the_one_that_its_files_name() {
    let mirror = |branch_headers| Behaviour { has_stale_description: true, branch_headers, ..Behaviour::default() };
    for headers in ["", "X-Repo-Commit: ../c0ffee\r\n"] {
        let error = Hub::start(mirror(headers)).fetch("owner/repo", None).unwrap_err();
        assert!(error.contains("tree/01d") && error.contains("404"), "{error}");
    }
    let hub = Hub::start(mirror("X-Repo-Commit: c0ffee\r\n"));
    hub.check_whole();
    assert!(!hub.store().is_outdated(&named("owner/repo", None), &hub.client()).unwrap());
}

#[test]
fn a_model_that_was_stored_before_its_repository_was_renamed_keeps_its_alias() {
    let (hub, alias) = (Hub::start(Behaviour::default()), Entry::aliased("4b").unwrap().repo());
    let repo = hub.home.path().join("nace-ai/Qwen3.5-4B-MLX-4bit-KQuant");
    std::fs::create_dir_all(repo.join("abc")).unwrap();
    std::fs::write(repo.join("abc/config.json"), "four").unwrap();
    std::fs::write(repo.join("9f7d327.json"), r#"{"version": 1, "commit": "abc", "files": {"config.json": 4}}"#)
        .unwrap();
    assert_eq!(hub.store().find(&alias).unwrap(), Some(repo.join("abc")));
    assert_eq!(Entry::named(&hub.store().list()[0].name).unwrap().alias, "4b");
    assert_eq!(hub.store().remove(&alias, &mut Silent).unwrap(), Some(4));
}

#[test]
fn a_corrupt_download_is_discarded() {
    let hub = Hub::start(Behaviour { corrupt: true, ..Behaviour::default() });
    assert!(hub.fetch("owner/repo", None).unwrap_err().contains("checksum"));
    hub.switch_to(Behaviour::default());
    hub.check_whole();
}

#[test]
fn a_variant_picks_its_own_file_or_none() {
    let hub = Hub::start(Behaviour::default());
    assert!(hub.fetch("owner/repo", Some("f16")).unwrap().ends_with("m-F16.gguf"));
    assert!(hub.fetch("owner/repo", Some("Q4_0")).unwrap_err().contains("m-BF16.gguf, m-F16.gguf, m-UD-Q4_K_XL.gguf"));
    assert!(hub.fetch("owner/other", None).unwrap_err().contains("no such model"));
}

#[test]
fn a_version_1_store_opens_and_a_later_one_is_left_alone() {
    let hub = Hub::start(Behaviour::default());
    let repo = hub.home.path().join("owner/repo");
    std::fs::create_dir_all(repo.join("abc")).unwrap();
    std::fs::write(repo.join("abc/m.gguf"), "four").unwrap();
    std::fs::write(repo.join("main+q4_0.json"), r#"{"version": 1, "commit": "abc", "files": {"m.gguf": 4}}"#).unwrap();
    std::fs::write(repo.join("main.json"), r#"{"version": 4}"#).unwrap();
    assert_eq!(hub.fetch("owner/repo", Some("Q4_0")), Ok(repo.join("abc/m.gguf")));
    assert!(hub.fetch("owner/repo", None).unwrap_err().contains("newer Dewar"));
    assert_eq!(hub.switch_to(Behaviour::default()), []);
}

#[test]
fn removing_a_name_spares_what_others_need() {
    let hub = Hub::start(Behaviour { cut_at: Some(60_000), ..Behaviour::default() });
    let (store, size) = (hub.store(), SIZE as u64);
    hub.fetch("owner/repo", None).unwrap_err();
    let files = ["F16", "m-F16", "BF16"].map(|variant| hub.fetch("owner/repo", Some(variant)).unwrap());
    let users_own = files[0].with_file_name("converted.gguf");
    std::fs::write(&users_own, "kept").unwrap();
    let listed = || store.list().into_iter().map(|one| (one.name, one.bytes, one.path.is_ok())).collect::<Vec<_>>();
    let whole = |variant| (format!("owner/repo:{variant}"), size, true);
    assert_eq!(listed(), [whole("bf16"), whole("f16"), whole("m-f16"), ("owner/repo".into(), 60_000, false)]);

    let remove = |variant| store.remove(&named("owner/repo", variant), &mut Silent);
    let freed = [Some("F16"), Some("F16"), Some("BF16"), None].map(|variant| remove(variant).unwrap());
    assert_eq!(freed, [Some(0), None, Some(size), None]);
    assert_eq!(store.remove_unfinished(&named("owner/repo", None), &mut Silent).unwrap(), 60_000);
    assert_eq!((listed(), files.each_ref().map(|file| file.exists())), (vec![whole("m-f16")], [true, true, false]));

    for unknown in [r#"{"version": 4}"#, "damaged"] {
        std::fs::write(hub.home.path().join("owner/repo/next.json"), unknown).unwrap();
        assert!(remove(Some("m-f16")).is_err() && files[0].exists() && users_own.exists());
        assert_eq!(listed(), [whole("m-f16"), ("owner/repo@next".into(), 0, false)]);
    }
}

#[test]
fn the_shared_cache_saves_a_download_if_its_file_checks_out() {
    let hub = Hub::start(Behaviour::default());
    let cached = hub.shared.path().join("models--owner--repo");
    let snapshot = cached.join("snapshots/c0ffee");
    assert_eq!(hub.store().find_offline(&named("owner/repo", None)).unwrap(), None);
    [&snapshot, &cached.join("refs")].into_iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
    std::fs::write(cached.join("refs/main"), "c0ffee").unwrap();
    std::fs::write(snapshot.join("model.safetensors"), contents("model.safetensors")).unwrap();
    std::fs::write(snapshot.join("config.json"), contents("another file")).unwrap();
    assert_eq!(hub.store().find_offline(&named("owner/repo", None)).unwrap(), Some(snapshot));

    hub.check_whole();
    assert_eq!(hub.switch_to(Behaviour::default())[1..], [("config.json".into(), 0)]);
}

#[cfg(unix)]
#[test]
fn weights_in_the_shared_cache_are_linked_and_never_written() {
    use std::os::unix::fs::{MetadataExt, symlink};
    for (held, names) in [("model.safetensors", 2), ("damaged", 1)] {
        let hub = Hub::start(Behaviour::default());
        let (blob, snapshot) =
            (hub.shared.path().join("blob"), hub.shared.path().join("models--owner--repo/snapshots/c0ffee"));
        std::fs::create_dir_all(&snapshot).and_then(|()| std::fs::write(&blob, contents(held))).unwrap();
        symlink("../../../blob", snapshot.join("model.safetensors")).unwrap();
        assert_eq!(hub.prepare_download(&named("owner/repo", None)).unwrap().missing_bytes(), 0);
        hub.check_whole();
        assert_eq!(blob.metadata().unwrap().nlink(), names);
        hub.store().remove(&named("owner/repo", None), &mut Silent).unwrap();
        assert!(std::fs::read(&blob).unwrap() == contents(held));
    }
}

#[test]
fn the_shared_cache_is_searched_by_a_short_hash_and_in_its_subfolders() {
    let hub = Hub::start(Behaviour::default());
    let snapshot = hub.shared.path().join("models--owner--repo/snapshots/c0ffee123456");
    std::fs::create_dir_all(snapshot.join("UD-Q4_K_XL")).unwrap();
    let pinned = Repo { revision: Some("c0ffee1".into()), ..named("owner/repo", Some("Q4_K_XL")) };
    for (part, expected) in [(PARTS[1], None), (PARTS[0], Some(snapshot.join(PARTS[0])))] {
        std::fs::write(snapshot.join(part), "").unwrap();
        assert_eq!(hub.store().find_offline(&pinned).unwrap(), expected);
    }
}

#[test]
fn a_split_model_in_a_subfolder_is_resumed_listed_and_removed() {
    let hub = Hub::start(Behaviour { cut_at: Some(60_000), ..Behaviour::default() });
    let (store, repo, size) = (hub.store(), hub.home.path().join("owner/repo"), SIZE as u64);
    let split = named("owner/repo", Some("Q4_K_XL"));
    let listed = || store.list().into_iter().map(|one| (one.bytes, one.path.ok())).collect::<Vec<_>>();
    hub.fetch("owner/repo", Some("Q4_K_XL")).unwrap_err();
    assert_eq!(listed(), [(size + 60_000, None)]);
    assert_eq!(hub.prepare_download(&split).unwrap().missing_bytes(), 40_000);

    hub.switch_to(Behaviour::default());
    assert_eq!(hub.fetch("owner/repo", Some("Q4_K_XL")), Ok(repo.join("c0ffee").join(PARTS[0])));
    assert_eq!(hub.switch_to(Behaviour::default())[1..], [(PARTS[1].into(), 60_000)]);
    assert_eq!(listed(), [(2 * size, Some(repo.join("c0ffee").join(PARTS[0])))]);

    // Only what the first release would misread has the new version.
    hub.fetch("owner/repo", Some("F16")).unwrap();
    for (manifest, version) in [("main+q4_k_xl.json", 2), ("main+f16.json", 1)] {
        assert!(std::fs::read_to_string(repo.join(manifest)).unwrap().contains(&format!("\"version\": {version},")));
    }
    assert_eq!(store.remove(&split, &mut Silent).unwrap(), Some(2 * size));
    assert_eq!(repo.join("c0ffee").read_dir().unwrap().count(), 1);
}

#[test]
fn a_link_to_another_host_is_not_followed() {
    let other = Hub::start(Behaviour::default());
    let hub = Hub::start(Behaviour { linked_host: other.url.clone(), ..Behaviour::default() });
    hub.check_whole();
    assert_eq!(other.behaviour.lock().unwrap().requests, 0);
    hub.switch_to(Behaviour { linked_host: hub.url.clone(), ..Behaviour::default() });
    assert!(hub.fetch("owner/repo", Some("F16")).is_ok());
}

#[test]
fn a_pending_download_reads_as_much_of_the_weights_as_is_wanted_and_leaves_nothing() {
    for ignore_ranges in [false, true] {
        let hub = Hub::start(Behaviour { ignore_ranges, ..Behaviour::default() });
        let (pending, whole) =
            (hub.prepare_download(&named("owner/repo", None)).unwrap(), contents("model.safetensors"));
        assert!(std::fs::read(pending.path().join("config.json")).unwrap() == contents("config.json"));
        let first_header = |is_enough| {
            let mut headers = Vec::new();
            pending.add_headers(&mut headers, is_enough).map(|()| headers.remove(0).bytes).unwrap()
        };
        assert!(first_header(|_| true) == whole[..1 << 16]);
        assert!(first_header(|header| header.bytes.len() > 70_000) == whole);
    }
}

#[test]
fn a_model_that_the_disk_has_no_room_for_is_known_beforehand() {
    let hub = Hub::start(Behaviour::default());
    let check = || hub.prepare_download(&named("owner/repo", None)).unwrap().check_space();
    check().unwrap();
    hub.switch_to(Behaviour { claimed_size: Some(1 << 60), ..Behaviour::default() });
    assert!(check().unwrap_err().to_string().contains("needs 1099511627776 MiB"));
}
