//! The catalog, and its table in the manual.

use std::path::Path;

use dewar_hub::{CATALOG, Entry, Source};

const START: &str = "<!-- Generated: DEWAR_TEST_REWRITE=1 cargo test -p dewar-hub --test catalog -->\n";
const END: &str = "<!-- End of the generated table -->";

fn row(Entry { alias, name, drafter, needs, was_run, bits, .. }: &Entry) -> String {
    let drafter = drafter.map_or("none".into(), |drafter| format!("`{drafter}`"));
    let size = needs.map_or("unknown".into(), |needs| format!("{:.1} GiB", needs.download as f64 / f64::from(1 << 30)));
    let bits = bits.map_or(String::new(), |bits| format!(", with `--quant {bits}bit`"));
    format!("| `{alias}` | `{name}`{bits} | {drafter} | {size} | {} |\n", if *was_run { "yes" } else { "no" })
}

#[test]
fn the_manual_has_the_catalog() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/models.md");
    let manual = std::fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let (before, rest) = manual.split_once(START).unwrap();
    let (found, after) = rest.split_once(END).unwrap();
    let rows: String = CATALOG.iter().map(row).collect();
    let table =
        format!("\n| Alias | Weights | Drafter | Download | Real weights run |\n|---|---|---|---|---|\n{rows}\n");
    if std::env::var_os("DEWAR_TEST_REWRITE").is_some() {
        return std::fs::write(path, [before, START, &table, END, after].concat()).unwrap();
    }
    assert!(found == table, "the table in docs/models.md is out of date; see {START}");
}

#[test]
fn every_name_is_one_that_a_user_could_give() {
    let parse = |name: &str| Source::parse(Path::new(name)).unwrap();
    for entry in CATALOG {
        assert_eq!([parse(entry.alias), parse(entry.name)], [(); 2].map(|()| Source::Hub(entry.repo())));
        assert_eq!(entry.drafter.map(parse), entry.drafter_repo().map(Source::Hub));
        // A repository of GGUF files has many models.
        assert!(!entry.name.contains("GGUF") || entry.repo().variant.is_some(), "{}", entry.alias);
        // Entries that share weights differ in how they are quantized on loading.
        let first = Entry::named(&entry.repo().to_string()).unwrap();
        assert!(first.alias == entry.alias || first.bits != entry.bits);
    }
}
