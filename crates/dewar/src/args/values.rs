//! Reads the options' values.

use std::ffi::OsStr;
use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use dewar_runtime::{Quota, Share};

/// `None` is `off`. Under its own name, clap would take it for a flag that was left out.
pub type OrOff<T> = Option<T>;

/// An option's words, each with its value and its help.
pub struct Words<T: 'static>(pub &'static [(&'static str, T, &'static str)]);

impl<T: Copy + PartialEq + Send + Sync> Words<T> {
    pub fn parser(&self) -> impl TypedValueParser<Value = T> + use<T> {
        let words = self.0;
        PossibleValuesParser::new(words.iter().map(|&(word, _, help)| PossibleValue::new(word).help(help)))
            .map(move |given| words.iter().find(|(word, ..)| *word == given).expect("clap has checked the word").1)
    }

    pub fn of(&self, value: T) -> &'static str {
        self.0.iter().find(|(_, known, _)| *known == value).expect("each value has a word").0
    }
}

pub fn from_one_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    parse_size::parse_size(text).map_err(|_| "must be a size such as 500MB or 8GiB")
}

pub fn size_or_off(text: &str) -> Result<OrOff<u64>, &'static str> {
    if text == "off" { Ok(None) } else { size(text).map(|size| (size > 0).then_some(size)) }
}

pub fn quota_or_off(text: &str) -> Result<OrOff<Quota>, &'static str> {
    if text == "auto" { Ok(Some(Quota::Auto)) } else { size_or_off(text).map(|size| size.map(Quota::Bytes)) }
}

pub fn count_or_all(text: &str) -> Result<usize, &'static str> {
    if text == "all" { Ok(usize::MAX) } else { text.parse().map_err(|_| "must be a number of layers, or all") }
}

pub fn duration_or_off(text: &str) -> Result<OrOff<Duration>, &'static str> {
    let seconds = || text.parse().ok().map(Duration::from_secs);
    let duration =
        || seconds().or_else(|| humantime::parse_duration(text).ok()).ok_or("must be a duration such as 90s or 10m");
    if text == "off" { Ok(None) } else { duration().map(Some) }
}

pub fn timeout(text: &str) -> Result<OrOff<Duration>, &'static str> {
    duration_or_off(text).map(|limit| limit.filter(|limit| !limit.is_zero()))
}

pub fn share_or_off(text: &str) -> Result<OrOff<Share>, &'static str> {
    match (text, text.parse()) {
        ("off", _) | (_, Ok(0.0)) => Ok(None),
        ("auto", _) => Ok(Some(Share::Auto)),
        (_, Ok(share @ 0.0..1.0)) => Ok(Some(Share::Fixed(share))),
        _ => Err("must be auto, off, or a share below 1 such as 0.3"),
    }
}

pub fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.0..=100.0).contains(value)).ok_or("must be a number from 0 to 100")
}

pub fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.01..=100.0).contains(value)).ok_or("must be a number from 0.01 to 100")
}

pub fn penalty(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (-2.0..=2.0).contains(value)).ok_or("must be a number from -2 to 2")
}

/// A `k` is 1,024 tokens, as in models' own descriptions.
pub fn tokens(text: &str) -> Result<usize, &'static str> {
    let (digits, unit) = match text.to_ascii_lowercase() {
        text if text.ends_with('k') => (text[..text.len() - 1].to_owned(), 1 << 10),
        text if text.ends_with('m') => (text[..text.len() - 1].to_owned(), 1 << 20),
        text => (text, 1),
    };
    let count = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    count.filter(|count| (1..=1 << 24).contains(count)).ok_or("must be from 1 to 16777216 tokens, such as 8192 or 32k")
}

pub fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("must be a number from 0 to 1")
}

pub fn on_or_off(text: &str) -> Result<bool, &'static str> {
    match text {
        "on" | "true" | "1" => Ok(true),
        "off" | "false" | "0" => Ok(false),
        _ => Err("must be on or off"),
    }
}

pub fn host(text: &str) -> Result<String, &'static str> {
    dewar_server::host_name(text.trim()).filter(|name| !name.contains('*')).ok_or("must be a name such as desk.local")
}

pub fn origin(text: &str) -> Result<String, &'static str> {
    dewar_server::origin_name(text.trim()).ok_or("must be a scheme and a host such as https://example.org, or *")
}

/// Without a final `/v1`, which people copy from their clients' settings.
pub fn server_url(text: &str) -> Result<String, &'static str> {
    let is_plain = |url: &ureq::http::Uri| {
        let has_host = url.authority().is_some_and(|host| !host.as_str().contains('@'));
        matches!(url.scheme_str(), Some("http" | "https")) && has_host && url.query().is_none()
    };
    let url = text
        .trim()
        .parse()
        .ok()
        .filter(is_plain)
        .ok_or("must be a URL such as http://10.0.0.5:8000, with no password")?;
    Ok(url.to_string().trim_end_matches('/').trim_end_matches("/v1").into())
}

/// Unlike clap's own parsers, it does not repeat a value that it refuses.
#[derive(Clone)]
pub struct KeyParser;

impl TypedValueParser for KeyParser {
    type Value = String;

    fn parse_ref(&self, _: &clap::Command, flag: Option<&clap::Arg>, value: &OsStr) -> Result<String, clap::Error> {
        let key = value.to_str().map(|key| key.trim_start_matches('\u{FEFF}').trim());
        let key = key.filter(|key| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()));
        let flag = flag.and_then(clap::Arg::get_long).unwrap_or("api-key");
        let message = format!("--{flag} must be one or more printable ASCII characters, with no spaces\n");
        key.map(Into::into).ok_or_else(|| clap::Error::raw(clap::error::ErrorKind::InvalidValue, message))
    }
}

pub fn host_and_port(text: &str) -> Result<String, String> {
    let address = text.parse::<ureq::http::uri::Authority>().ok().filter(|_| !text.contains('@'));
    let is_whole = address.is_some_and(|address| !address.host().is_empty() && address.port_u16().unwrap_or(0) > 0);
    if is_whole { Ok(text.into()) } else { Err("expected HOST:PORT, such as 192.168.1.20:8000".into()) }
}
