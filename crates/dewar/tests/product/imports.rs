//! No crate has an import cycle among its top-level modules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// For each top-level module, those that it uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// The source of each file under `folder`, by its path from there. Comments and tests are left out.
fn sources(folder: &Path, prefix: &str, all: &mut BTreeMap<String, String>) {
    for entry in folder.read_dir().unwrap().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if ["tests", "tests.rs", "testing.rs"].contains(&name.as_str()) {
            continue;
        } else if entry.path().is_dir() {
            sources(&entry.path(), &format!("{prefix}{name}/"), all);
        } else if let Some(stem) = name.strip_suffix(".rs") {
            let text = std::fs::read_to_string(entry.path()).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
            all.insert(format!("{prefix}{stem}"), lines.collect::<Vec<_>>().join("\n"));
        }
    }
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The first name of a path, or of each path in a group such as `{a::{b, c}, d}`.
fn first_names(path: &str) -> Vec<&str> {
    let (mut starts, mut depth) = (vec![0], 0);
    for (at, letter) in path.char_indices().take_while(|_| path.starts_with('{')) {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        match (letter, depth) {
            (_, 0) => break,
            ('{' | ',', 1) => starts.push(at + 1),
            _ => {}
        }
    }
    let names = starts.into_iter().filter_map(|at| path[at..].trim_start().split(|letter| !is_in_name(letter)).next());
    names.filter(|name| !name.is_empty()).collect()
}

fn graph(files: &BTreeMap<String, String>) -> Graph {
    let module_of = |file: &str| file.split('/').next().unwrap().to_owned();
    let (roots, files): (Vec<_>, Vec<_>) = files.iter().partition(|(file, _)| ["lib", "main"].contains(&file.as_str()));
    let mut owners: BTreeMap<_, _> = files.iter().map(|(file, _)| (module_of(file), module_of(file))).collect();
    // A name that the root imports or exports still belongs to its module.
    for import in roots.iter().flat_map(|(_, code)| code.split("use ").skip(1)) {
        let Some((module, names)) = import.trim_start_matches("crate::").split_once("::") else { continue };
        if owners.get(module).is_some_and(|owner| owner == module) {
            let names = names.split(';').next().unwrap().split(|letter| !is_in_name(letter));
            names.for_each(|name| _ = owners.entry(name.into()).or_insert(module.into()));
        }
    }
    let mut graph = Graph::new();
    for (file, code) in files {
        let to_root = "super::".repeat(file.trim_end_matches("/mod").split('/').count());
        let paths = ["crate::", &to_root].into_iter().flat_map(|prefix| code.split(prefix).skip(1));
        let used = paths.flat_map(first_names).filter_map(|name| owners.get(name));
        let own = module_of(file);
        graph.entry(own.clone()).or_default().extend(used.filter(|used| **used != own).cloned());
    }
    graph
}

/// The shortest way from a module back to itself.
fn cycle_through<'a>(graph: &'a Graph, start: &'a str) -> Option<String> {
    let (mut paths, mut seen) = (std::collections::VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(path) = paths.pop_front() {
        for next in &graph[path[path.len() - 1]] {
            if next == start {
                return Some(format!("{} -> {start}", path.join(" -> ")));
            } else if seen.insert(next) {
                paths.push_back([&path[..], &[next]].concat());
            }
        }
    }
    None
}

fn cycles(files: &BTreeMap<String, String>) -> Vec<String> {
    let graph = graph(files);
    graph.keys().filter_map(|module| cycle_through(&graph, module)).collect()
}

#[test]
fn no_crate_has_an_import_cycle() {
    let mut found = Vec::new();
    for folder in Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().read_dir().unwrap().flatten() {
        let mut files = BTreeMap::new();
        sources(&folder.path().join("src"), "", &mut files);
        assert!(files.len() > 2, "{folder:?}");
        found.extend(cycles(&files).into_iter().map(|cycle| format!("{}: {cycle}", folder.file_name().display())));
    }
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    for (file, back, is_cycle) in [
        ("b", "use crate::a::A;", true),
        ("b", "use crate::{c::{x, y}, A};", true),
        ("b", "fn f() { super::a::g() }", true),
        ("b/inner", "use super::super::A;", true),
        ("b/inner", "use super::a;", false),
        ("b", "use crate::{c::{x, a}, Root};", false),
    ] {
        let files = [("lib", "pub use a::A; pub struct Root;"), ("a", "use crate::b::B;"), ("c", ""), (file, back)];
        let found = cycles(&files.into_iter().map(|(file, code)| (file.into(), code.into())).collect());
        assert_eq!(found.first().map(String::as_str), is_cycle.then_some("a -> b -> a"), "{back}");
    }
}
