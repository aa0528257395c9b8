//! Frames from the engine. The rules are checked in Splash's order, since that decides which is named.

use std::io::Read;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{MAGIC, MOST_TOKENS, VERSIONS, WireError};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ready {
    pub max_num_seqs: usize,
    pub context: usize,
    pub has_vision: bool,
    /// Version 11 announces neither of these.
    pub vocab_size: Option<usize>,
    pub stop_tokens: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MaskQuery {
    pub query: u64,
    pub words: usize,
    /// The draft tree: each token, with the index of its parent.
    pub draft_tokens: Vec<(u32, Option<usize>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Stop,
    Length,
    /// By memory or by the disk's quota, before the length that was asked for.
    Bounded,
    Cancelled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Done {
    pub ending: Ending,
    pub prompt_tokens: usize,
    pub reply_tokens: usize,
    pub prefill_time: Duration,
    pub decode_time: Duration,
    pub drafted: usize,
    pub accepted: usize,
    pub logits: Vec<f32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub is_retryable: bool,
    pub code: String,
    pub message: String,
}

/// The number that comes first is a request's id.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Warming {
        done: u32,
        steps: u32,
    },
    StartFailed(String),
    Ready(Ready),
    Start(u64, usize),
    Progress(u64, usize, Duration),
    /// With the count of those before.
    Tokens(u64, usize, Vec<u32>),
    Mask(u64, MaskQuery),
    Done(u64, Done),
    Failed(u64, Fault),
    /// The engine can serve no more.
    Fatal(Fault),
    Status(Vec<u8>),
}

type Result<T> = std::result::Result<T, WireError>;

const BAD_LENGTH: &str = "invalid_payload_length";
const BAD_ID: &str = "invalid_request_id";
const BAD_COUNT: &str = "invalid_count";
const BAD_VALUE: &str = "invalid_enum_value";
const OVER_LIMIT: &str = "limit_exceeded";

fn require(holds: bool, rule: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(WireError::Broken(rule)) }
}

struct Payload<'a>(&'a [u8]);

impl<'a> Payload<'a> {
    fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(WireError::Broken(BAD_LENGTH))
    }

    fn number(&mut self, size: usize) -> Result<u64> {
        Ok(self.bytes(size)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn count(&mut self) -> Result<usize> {
        Ok(self.number(4)? as usize)
    }

    fn time(&mut self) -> Result<Duration> {
        Ok(Duration::from_micros(self.number(8)?))
    }

    /// The rest, which must be exactly this many.
    fn words(&mut self, count: usize) -> Result<Vec<u32>> {
        require(self.0.len() as u64 == 4 * count as u64, BAD_LENGTH)?;
        Ok(self.0.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
    }

    fn text(&mut self, len: usize) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes(len)?).into_owned())
    }
}

type Reader = fn(&mut Payload, bool) -> Result<Event>;

/// A kind's sizes, and what reads it when told whether it is of version 14.
fn kind_of(code: u64, is_14: bool) -> Option<(RangeInclusive<u64>, Reader)> {
    Some(match code {
        0x100 => (if is_14 { 21..=21 + 4096 } else { 9..=9 }, ready),
        0x101 => (16..=16, start),
        0x102 => (16..=16_400, tokens),
        0x103 => (24..=if is_14 { 280 } else { 152 }, mask),
        0x104 => (62..=1082, done),
        0x105 => (22..=2_097_174, error),
        0x107 => (8..=33_554_440, status),
        0x108 => (20..=20, progress),
        0x109 if is_14 => (26..=26 + (1 << 20), start_failed),
        0x10A if is_14 => {
            (8..=8, |payload, _| Ok(Event::Warming { done: payload.count()? as u32, steps: payload.count()? as u32 }))
        }
        _ => return None,
    })
}

/// The next event and its version, or `None` if the stream ends between frames.
pub fn read_event(stream: &mut impl Read) -> Result<Option<(u16, Event)>> {
    // A payload grows as it arrives, so a header alone allocates nothing. A pipe's error is as good as its end.
    let mut take = |len: u64| {
        let mut bytes = Vec::new();
        let _ = stream.take(len).read_to_end(&mut bytes);
        bytes
    };
    let header = take(16);
    if header.is_empty() {
        return Ok(None);
    }
    require(header.len() == 16, "truncated_frame")?;
    require(header.starts_with(MAGIC), "bad_magic")?;
    let mut header = Payload(&header[MAGIC.len()..]);
    let (version, code, len) = (header.number(2)? as u16, header.number(2)?, header.number(8)?);
    if !VERSIONS.contains(&version) {
        return Err(WireError::Version(version));
    }
    let (sizes, read) = kind_of(code, version == 14).ok_or(WireError::Broken("unknown_frame_type"))?;
    require(len <= *sizes.end(), "frame_too_large")?;
    require(len >= *sizes.start(), BAD_LENGTH)?;
    let payload = take(len);
    require(payload.len() as u64 == len, "truncated_frame")?;
    read(&mut Payload(&payload), version == 14).map(|event| Some((version, event)))
}

fn ready(payload: &mut Payload, is_14: bool) -> Result<Event> {
    let (max_num_seqs, context, vision) = (payload.count()?, payload.count()?, payload.number(1)?);
    let (mut vocab_size, mut stop_tokens) = (None, Vec::new());
    if is_14 {
        let (size, _mask_rows, count) = (payload.count()?, payload.count()?, payload.count()?);
        (vocab_size, stop_tokens) = (Some(size), payload.words(count)?);
    }
    require(vision <= 1, BAD_VALUE)?;
    require(max_num_seqs > 0 && context > 0 && vocab_size != Some(0), BAD_COUNT)?;
    Ok(Event::Ready(Ready { max_num_seqs, context, has_vision: vision == 1, vocab_size, stop_tokens }))
}

fn start_failed(payload: &mut Payload, _: bool) -> Result<Event> {
    // The message says what its kind, bound and sizes do.
    payload.bytes(22)?;
    let len = payload.count()?;
    require(payload.0.len() == len, BAD_LENGTH)?;
    payload.text(len).map(Event::StartFailed)
}

fn start(payload: &mut Payload, _: bool) -> Result<Event> {
    let (id, _lane, cached) = (payload.number(8)?, payload.count()?, payload.count()?);
    require(id != 0, BAD_ID).map(|()| Event::Start(id, cached))
}

fn progress(payload: &mut Payload, _: bool) -> Result<Event> {
    let (id, read, elapsed) = (payload.number(8)?, payload.count()?, payload.time()?);
    require(id != 0 && read <= MOST_TOKENS, BAD_COUNT).map(|()| Event::Progress(id, read, elapsed))
}

fn tokens(payload: &mut Payload, _: bool) -> Result<Event> {
    let (id, before, count) = (payload.number(8)?, payload.count()?, payload.count()?);
    let tokens = payload.words(count)?;
    require(id != 0, BAD_ID)?;
    require(count > 0, OVER_LIMIT)?;
    require(before as u64 + count as u64 <= u32::MAX.into(), "integer_overflow")?;
    Ok(Event::Tokens(id, before, tokens))
}

fn mask(payload: &mut Payload, is_14: bool) -> Result<Event> {
    let (id, query, words, count) = (payload.number(8)?, payload.number(8)?, payload.count()?, payload.count()?);
    let all = payload.words(count.saturating_mul(1 + usize::from(is_14)))?;
    require(id != 0 && query != 0, BAD_ID)?;
    require(words > 0, BAD_COUNT)?;
    require(words.saturating_mul(count + 1) <= MOST_TOKENS, OVER_LIMIT)?;
    // In version 11 they are a chain.
    let parent = |index: usize| match all.get(count + index) {
        Some(&parent) => (parent != u32::MAX).then_some(parent as usize),
        None => index.checked_sub(1),
    };
    require((0..count).all(|index| parent(index).is_none_or(|parent| parent < index)), BAD_COUNT)?;
    Ok(Event::Mask(
        id,
        MaskQuery { query, words, draft_tokens: (0..count).map(|index| (all[index], parent(index))).collect() },
    ))
}

fn done(payload: &mut Payload, _: bool) -> Result<Event> {
    let (id, reason, bounded) = (payload.number(8)?, payload.number(1)?, payload.number(1)?);
    let (prompt_tokens, reply_tokens) = (payload.count()?, payload.count()?);
    let (prefill_time, decode_time, _wall, _shared) =
        (payload.time()?, payload.time()?, payload.time()?, payload.count()?);
    let (drafted, accepted, cycles, count) = (payload.count()?, payload.count()?, payload.count()?, payload.count()?);
    let logits: Vec<f32> = payload.words(count)?.into_iter().map(f32::from_bits).collect();
    require(reason <= 2, BAD_VALUE)?;
    require(id != 0, BAD_ID)?;
    require(bounded == 0 || (bounded, reason) == (1, 1), BAD_VALUE)?;
    require(accepted <= drafted && cycles <= drafted && (drafted == 0 || cycles > 0), BAD_COUNT)?;
    let only_scored = reason == 0 && reply_tokens + drafted == 0 && decode_time.is_zero();
    require(count == 0 || count >= 2 && only_scored && logits.iter().all(|logit| logit.is_finite()), BAD_COUNT)?;
    let ending =
        if bounded == 1 { Ending::Bounded } else { [Ending::Stop, Ending::Length, Ending::Cancelled][reason as usize] };
    Ok(Event::Done(
        id,
        Done { ending, prompt_tokens, reply_tokens, prefill_time, decode_time, drafted, accepted, logits },
    ))
}

fn error(payload: &mut Payload, _: bool) -> Result<Event> {
    const BAD_CLASS: &str = "invalid_error_classification";
    let (class, retryable, wait, id) = (payload.number(1)?, payload.number(1)?, payload.count()?, payload.number(8)?);
    let (code, message) = (payload.count()?, payload.count()?);
    require(retryable <= 1 && code as u64 + message as u64 == payload.0.len() as u64, BAD_LENGTH)?;
    require((1..=3).contains(&class) && (class == 1) == (id != 0), BAD_CLASS)?;
    require(code > 0 && code.max(message) <= 1 << 20, OVER_LIMIT)?;
    require(wait == 0 || retryable == 1, BAD_CLASS)?;
    let fault = Fault { is_retryable: retryable == 1, code: payload.text(code)?, message: payload.text(message)? };
    Ok(if class == 1 { Event::Failed(id, fault) } else { Event::Fatal(fault) })
}

fn status(payload: &mut Payload, _: bool) -> Result<Event> {
    payload.bytes(8)?;
    require(!payload.0.is_empty(), OVER_LIMIT).map(|()| Event::Status(payload.0.to_vec()))
}
