//! `--engine upstream`: from the options to a service.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use dewar_chat::Chat;
use dewar_formats::ModelMetadata;
use dewar_server::{DeviceInfo, ModelInfo, Service};
use dewar_upstream::{Options, Upstream};
use ureq::http::Uri;

use crate::cli::{EngineArgs, ModelArgs};
use crate::engines::Started;
use crate::files::Files;
use crate::vision;

/// Without looking any name up, which would itself leave the machine.
pub fn is_loopback(url: &str) -> bool {
    let is_local = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    url.parse::<Uri>().is_ok_and(|url| url.host().is_some_and(is_local))
}

/// Where requests run, in plain words.
pub fn whereabouts(engine: &EngineArgs, args: &ModelArgs) -> Result<String> {
    ensure!(!engine.upstream.is_empty(), "--engine upstream needs --upstream URL");
    let distant: Vec<_> = engine.upstream.iter().filter(|url| !is_loopback(url)).collect();
    if let Some(url) = distant.first().filter(|_| args.private) {
        anyhow::bail!("--private keeps requests on this machine, and --upstream {url} is not a loopback address");
    }
    let how = match (distant.is_empty(), distant.iter().all(|url| url.starts_with("https:"))) {
        (true, _) => "on this machine",
        (false, true) => "so prompts and replies leave this machine",
        (false, false) => "so prompts and replies leave this machine, unencrypted",
    };
    Ok(format!("At {}, {how}. What is kept there is up to that server.", engine.upstream.join(" or ")))
}

/// Words from all over the vocabulary, and the tokens that end a turn. Only the ids matter, since no text is sent, so
/// nothing here is what two builds of one tokenizer might split differently.
fn sample(chat: &Chat, vocabulary: &[Vec<u8>]) -> String {
    let is_word =
        |bytes: &&Vec<u8>| bytes.len() > 2 && bytes[0] == b' ' && bytes[1..].iter().all(u8::is_ascii_lowercase);
    let words: Vec<_> = vocabulary.iter().filter(is_word).collect();
    let ends = chat.end_tokens.iter().filter_map(|&id| vocabulary.get(id as usize));
    let pieces = words.iter().copied().step_by(words.len() / 100 + 1).chain(ends);
    pieces.fold("Hello".into(), |text, bytes| text + &*String::from_utf8_lossy(bytes))
}

pub fn start(engine: &EngineArgs, args: &ModelArgs) -> Result<Started> {
    whereabouts(engine, args)?;
    let model = args.model.as_deref().context("--engine upstream needs --model, for the tokenizer and the template")?;
    let files = Files::locate(model, args.flag_against_downloads())?;
    let overrides = args.template.overrides();
    let chat = match files.path.is_dir() {
        true => {
            Chat::from_folder(&files.path, &ModelMetadata::read_optional(&files.path.join("config.json"))?, &overrides)?
        }
        false => Chat::load_with(&files.open()?, &overrides)?,
    };
    let vocabulary: Vec<_> = (0..chat.tokenizer.id_limit()).map(|id| chat.tokenizer.bytes(id)).collect();
    let text = sample(&chat, &vocabulary);
    let options = Options {
        urls: engine.upstream.clone(),
        key: engine.upstream_key.clone(),
        context: args.context,
        sample: (text.clone(), chat.tokenizer.encode(&text, false)?),
        vocabulary,
    };
    let upstream = Upstream::connect(options).map_err(anyhow::Error::msg)?;
    let whereabouts = || DeviceInfo { engine: "upstream", device: "upstream", ..DeviceInfo::default() };
    let about = ModelInfo { device: Box::new(whereabouts), ..ModelInfo::default() };
    Ok(Started {
        service: Service::new(files.name, chat, Box::new(upstream)).with(vision::media(None)),
        about,
        place: "its upstream".into(),
    })
}
