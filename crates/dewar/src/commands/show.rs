//! `dewar show`

use std::io::{self, Write};

use anyhow::Result;
use dewar_hub::Entry;
use dewar_runtime::{Device, Draft, Home, Host, HostConfig, ModelConfig, NoDownloads};
use dewar_server::{Details, ModelCard};
use indicatif::HumanBytes;
use serde_json::json;

use crate::args::ShowArgs;
use crate::ui::progress::Terminal;
use crate::ui::{terminal, wording};

pub fn show(args: &ShowArgs) -> Result<()> {
    let host = Host::new(HostConfig { device: Device::Cpu, ..HostConfig::default() }, Home::from_environment())?;
    let no_downloads = args.private.then_some(NoDownloads::Private).or(args.offline.then_some(NoDownloads::Offline));
    // This is of the model, and not of how it fits here.
    let config =
        ModelConfig { draft: Draft::Off, wants_vision: true, max_memory: Some(1 << 48), ..ModelConfig::default() };
    let source = dewar_runtime::Planner { host: &host, observer: &Terminal }.resolve(&args.name, no_downloads);
    let plan = source.and_then(|source| dewar_runtime::plan(&host, &config, &source, None)).map_err(wording::error)?;
    let card @ ModelCard { name, context, details, system, template, .. } = &plan.card().map_err(wording::error)?;
    let Details { format, family, parameters, quantization, bytes, .. } = details;
    let (path, abilities) =
        (plan.missing_bytes.is_none().then(|| plan.source.path.to_string_lossy()), card.capability_names());
    let alias = Entry::aliased(&args.name.to_string_lossy()).or(Entry::named(name)).map(|entry| entry.alias);
    let report = if args.json {
        let report = json!({"name": name, "alias": alias, "family": family, "parameters": parameters, "format": format,
            "quantization": quantization, "bytes": bytes, "context": context, "capabilities": abilities, "path": path,
            "system": system, "template": template});
        format!("{report:#}")
    } else if args.template {
        anyhow::ensure!(!template.is_empty(), "{name} has no chat template");
        template.clone()
    } else {
        let count = match *parameters as f64 {
            count @ 1e9.. => format!("{:.1} billion", count / 1e9),
            count => format!("{:.1} million", count / 1e6),
        };
        let lines = [
            format!("Model     {name}{}", alias.map_or(String::new(), |alias| format!(", or {alias}"))),
            format!("Family    {family}, with {count} parameters"),
            format!("Weights   {quantization} in {format}, {}", HumanBytes(*bytes as u64)),
            format!("Context   {context} tokens"),
            format!("Can do    {}", abilities.join(", ")),
            format!("Path      {}", path.unwrap_or("not downloaded; `dewar pull` fetches it".into())),
        ];
        Vec::from_iter(lines.into_iter().chain(system.iter().map(|text| format!("System    {text}")))).join("\n")
    };
    Ok(writeln!(io::stdout(), "{}", terminal::harmless(&report))?)
}
