//! The manual and the architecture say what is so.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::support::dewar;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(root().join(path)).unwrap()
}

fn pages() -> Vec<PathBuf> {
    let files = [root(), root().join("docs")].into_iter().flat_map(|folder| folder.read_dir().unwrap().flatten());
    files.map(|file| file.path()).filter(|path| path.extension().is_some_and(|end| end == "md")).collect()
}

#[test]
fn each_crate_uses_just_the_crates_that_the_architecture_allows() {
    let quoted = |cell: &str| cell.split('`').skip(1).step_by(2).map(String::from).collect::<BTreeSet<_>>();
    let architecture = read("ARCHITECTURE.md");
    let rows = architecture
        .lines()
        .skip_while(|line| !line.starts_with("| Crate"))
        .skip(2)
        .take_while(|line| !line.is_empty());
    let mut allowed = BTreeMap::new();
    for cells in rows.map(|row| row.split('|').collect::<Vec<_>>()) {
        let uses = quoted(cells[3]);
        assert!(uses.iter().all(|name| allowed.contains_key(name)), "{} comes after what it uses", cells[1]);
        allowed.insert(quoted(cells[1]).pop_first().unwrap(), uses);
    }
    let folders =
        root().join("crates").read_dir().unwrap().flatten().map(|entry| entry.file_name().into_string().unwrap());
    let used = |name: String| {
        let manifest = read(format!("crates/{name}/Cargo.toml"));
        assert!(manifest.contains("\nversion.workspace = true"), "the version is written once");
        let lines = manifest.lines().take_while(|line| *line != "[dev-dependencies]");
        let uses = lines.filter_map(|line| line.strip_prefix("dewar-")?.split(['.', ' ']).next().map(String::from));
        // It wires the rest together.
        (name.clone(), uses.filter(|_| name != "dewar").collect())
    };
    assert_eq!(folders.map(used).collect::<BTreeMap<_, BTreeSet<_>>>(), allowed);
}

/// The help of each command, by its words.
fn helps(command: String, all: &mut BTreeMap<String, String>) {
    let output = dewar(&tempfile::tempdir().unwrap()).args(command.split(' ').skip(1)).arg("--help").output().unwrap();
    let help = String::from_utf8(output.stdout).unwrap();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    for name in listed.filter_map(|line| line[2..].split(' ').next()).filter(|name| !["", "help"].contains(name)) {
        helps(format!("{command} {name}"), all);
    }
    all.insert(command, help);
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"-_".contains(letter))
}

#[test]
fn each_command_flag_and_variable_in_the_manual_exists() {
    let mut all = BTreeMap::new();
    helps("dewar".into(), &mut all);
    let scripts =
        ["install.sh", "tests/suites/conftest.py", "crates/hub/tests/catalog.rs", "crates/splash/tests/frames.rs"]
            .map(read);
    let everything = all.values().chain(&scripts).cloned().collect::<String>();
    let is_option =
        |word: &&str| word.len() > 6 && word.starts_with("DEWAR_") || word.len() > 2 && word.starts_with("--");
    let mut checked = 0;
    for page in pages() {
        let text = read(&page);
        let blocks = text.lines().filter(|line| line.starts_with("    ")).map(|line| line.split(" # ").next().unwrap());
        for code in text.split('`').skip(1).step_by(2).chain(blocks) {
            let code = code.rsplit("$ ").next().unwrap().split(" -- ").next().unwrap().trim();
            let help = match code.split_whitespace().collect::<Vec<_>>()[..] {
                ["dewar", command, ref rest @ ..] if command.starts_with(char::is_lowercase) => {
                    let nested = rest.first().and_then(|action| all.get(&format!("dewar {command} {action}")));
                    nested.or(all.get(&format!("dewar {command}"))).unwrap_or_else(|| panic!("{page:?}: {code}"))
                }
                // What follows is Splash's.
                ["--splash-arg", ..] => continue,
                [first, ..] if first.starts_with("--") || first.starts_with("DEWAR_") && !code.contains(' ') => {
                    &everything
                }
                _ => continue,
            };
            for option in words(code).filter(is_option) {
                assert!(words(help).any(|word| word == option), "{page:?}: {option} in {code}");
                checked += 1;
            }
        }
    }
    assert!(checked > 150, "{checked}");
}

#[test]
fn each_link_in_the_manual_leads_somewhere() {
    let anchor =
        |line: &str| line.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-").replace([',', '\''], "");
    for page in pages() {
        let text = read(&page);
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0))
            .filter(|link| !link.contains("://"))
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || read(&target).lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{page:?}: {link}");
        }
    }
}
