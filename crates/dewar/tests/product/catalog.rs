//! The catalog's drafters, and the choice of a model when none is given. Fixtures stand in for the entries.

use dewar_hub::{CATALOG, Entry};
use serde_json::json;

use crate::mock_hub::Hub;
use crate::support::*;

const RUN: [&str; 4] = ["run", "hi", "--max-tokens", "1"];

fn entry(alias: &str) -> &'static Entry {
    CATALOG.iter().find(|entry| entry.alias == alias).unwrap()
}

fn hub_with(models: &[(&str, &str)]) -> Hub {
    let hub = Hub::start();
    models.iter().for_each(|(alias, model)| hub.serve(entry(alias).name, &fixture(model)));
    hub
}

fn said(hub: &Hub, flags: &[&str]) -> String {
    hub.run(&[&RUN, flags].concat()).1
}

#[test]
fn an_entrys_drafter_is_used_when_it_can_be_had_and_fits() {
    let (hub, Entry { name, drafter, .. }) = (hub_with(&[("4b", "qwen3_5-mtp")]), entry("4b"));
    let (drafter, head) = (drafter.unwrap(), format!("the MTP head of {name}"));
    let drafters = || hub.report(&["doctor", "--threads", "1", "--model", "4b"])["model"]["drafters"].take();
    for flags in [&["--model", "4b"][..], &["--model", "4b", "--offline"]] {
        let said = said(&hub, flags);
        assert!(said.matches("warning").count() == 1 && said.contains(drafter), "{said}");
    }
    assert_eq!(drafters(), json!(["lookup", head]));

    let unfit = copy_of("dflash");
    edit_json(&unfit.path().join("config.json"), |config| config["hidden_size"] = json!(128));
    hub.serve(drafter, unfit.path());
    assert!(said(&hub, &["--model", "4b"]).contains("z-lab/Qwen3.5-4B-DFlash/config.json: the drafter's width"));

    hub.serve(drafter, &fixture("dflash"));
    let tight = ["--model", "4b", "--context", "4096", "--max-memory"];
    let refusal = failure(hub.dewar(&RUN).args(tight).arg("1MiB"), 1);
    let cramped = said(&hub, &[&tight[..], &[refusal.split_whitespace().last().unwrap()]].concat());
    assert!(cramped.contains(&format!("{drafter} is left out, since there is no memory")), "{cramped}");
    said(&hub, &["--model", "4b", "--draft", "lookup"]);
    hub.run(&["pull", "4b", "--no-drafter"]);
    assert_eq!(hub.stored(), [*name]);

    assert!(!said(&hub, &["--model", "4b"]).contains("warning"));
    assert_eq!((hub.stored(), drafters()), (vec![name.to_string(), drafter.into()], json!(["lookup", drafter])));
    hub.run(&["rm", drafter]);
    hub.run(&["pull", "4b"]);
    assert!(hub.run(&["list"]).0.contains("the drafter of 4b"));
}

#[test]
fn the_default_is_the_best_entry_that_fits_and_a_launcher_agrees() {
    let hub = hub_with(&[("smol:360m", "llama"), ("smol:135m", "qwen3")]);
    for (memory, alias, size) in [("1.5GiB", "smol:360m", "692.37 MiB"), ("700MiB", "smol:135m", "258.45 MiB")] {
        let rows = hub.report(&["list", "--catalog", "--max-memory", memory])["catalog"].take();
        let defaults: Vec<_> = rows.as_array().unwrap().iter().filter(|row| row["default"] == true).collect();
        assert!(defaults.len() == 1 && defaults[0]["alias"] == alias && defaults[0]["stored"] == false);

        // The port is ours, and nothing listens on it.
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let port = socket.local_addr().unwrap().port().to_string();
        let (printed, _) = hub.run(&["claude", "--print", "--port", &port, "--max-memory", memory]);
        assert!(printed.contains(entry(alias).name.split_once('/').unwrap().1));
        assert!(!hub.stored().iter().any(|name| name == entry(alias).name));

        let said = said(&hub, &["--max-memory", memory]);
        assert!([entry(alias).name, size, "dewar list --catalog"].iter().all(|part| said.contains(part)), "{said}");
        assert!(hub.stored().iter().any(|name| name == entry(alias).name));
    }
}

#[test]
fn without_the_best_entry_a_stored_one_runs() {
    let hub = hub_with(&[("smol:135m", "llama"), ("nano-4b:bf16", "qwen3")]);
    let small = ["--max-memory", "1.5GiB"];
    assert!(failure(hub.dewar(&RUN).args(small).arg("--offline"), 1).contains("`dewar pull smol:360m`"));
    for alias in ["smol:135m", "nano-4b:bf16"] {
        hub.run(&["pull", alias]);
        let (requests, named) = (hub.requests(), format!("{alias} ({}), the best stored", entry(alias).name));
        assert!(["--offline", "--private"].iter().all(|flag| said(&hub, &[flag]).contains(&named)));
        assert_eq!(hub.requests(), requests);
        let said = said(&hub, &small);
        assert!(said.contains("warning: smol:360m cannot be used: cannot download") && said.contains(&named), "{said}");
    }
}

#[test]
fn with_nothing_stored_the_last_resort_is_smol() {
    let hub = hub_with(&[("smol", "llama"), ("smol:360m", "llama"), ("smol:135m", "llama")]);
    let said = said(&hub, &[]);
    // A small machine chooses smol at once.
    assert!(said.contains("Going on with smol") || said.contains("so this is smol"), "{said}");
    assert!(matches!(&hub.stored()[..], [name] if name.contains("SmolLM2")));
}
