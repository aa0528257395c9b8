//! `dewar list --catalog`

use std::io::{self, Write};

use anyhow::Result;
use dewar_hub::{CATALOG, Entry};
use dewar_runtime::{Home, Host, HostConfig, MemoryBudget, ModelConfig, store};
use indicatif::HumanBytes;
use serde::Serialize;

use crate::args::ListArgs;

#[derive(Serialize)]
pub struct Row {
    alias: &'static str,
    name: &'static str,
    drafter: Option<&'static str>,
    download_bytes: Option<u64>,
    fits: Option<bool>,
    default: bool,
    stored: bool,
    real_weights_run: bool,
}

pub fn rows(args: &ListArgs) -> Result<Vec<Row>> {
    let host = Host::new(HostConfig { device: args.device, ..HostConfig::default() }, Home::from_environment())?;
    let store = store(&host.home)?;
    let config = ModelConfig {
        max_memory: args.memory.limit(),
        packed_disk: args.disk.packed_quota(),
        ..ModelConfig::default()
    };
    let budget = MemoryBudget::new(&host, &config);
    let default = budget.default_entry(&host);
    let row = |entry: &Entry| Row {
        alias: entry.alias,
        name: entry.name,
        drafter: entry.drafter,
        download_bytes: entry.needs.map(|needs| needs.download),
        fits: budget.fits(entry),
        default: entry.alias == default.alias,
        stored: matches!(store.find(&entry.repo()), Ok(Some(_))),
        real_weights_run: entry.was_run,
    };
    Ok(CATALOG.iter().map(row).collect())
}

pub fn print(rows: &[Row], out: &mut impl Write) -> io::Result<()> {
    let width = rows.iter().map(|row| row.name.len()).max().unwrap_or(0);
    for Row { alias, name, download_bytes, fits, default, stored, .. } in rows {
        let size = download_bytes.map_or("?".into(), |bytes| HumanBytes(bytes).to_string());
        let remarks = [(*default, "default"), (*stored, "stored"), (*fits == Some(false), "too large")];
        let remarks: Vec<_> = remarks.iter().filter(|(holds, _)| *holds).map(|&(_, remark)| remark).collect();
        writeln!(out, "{}", format!("{alias:12}  {size:>10}  {name:width$}  {}", remarks.join(", ")).trim_end())?;
    }
    writeln!(
        out,
        "\nAn entry is too large if, by its rough size, it leaves no room for an agent's context, even with its experts on the disk."
    )?;
    writeln!(out, "`dewar doctor --model ALIAS` checks an entry without downloading its weights.")
}
