//! Frames for the engine.

use dewar_engine::{Priority, Sampling};

use super::MAGIC;

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub id: u64,
    pub priority: Priority,
    pub is_masked: bool,
    /// In microseconds: by the wall clock, and from now.
    pub deadlines: [u64; 2],
    /// Zero only when there are `scored` tokens.
    pub most_tokens: u32,
    pub sampling: Sampling,
    /// The prompt's last tokens, which only open the assistant's turn.
    pub opening_tokens: u32,
    pub ignores_end: bool,
    pub reports_progress: bool,
    pub salt: [u8; 16],
    pub thinking: Option<Thinking>,
    pub prompt: Vec<u32>,
    pub images: Vec<Image>,
    pub scored: Vec<u32>,
}

/// After `budget` tokens the engine forces the `ending`.
#[derive(Clone, Debug)]
pub struct Thinking {
    pub budget: u32,
    pub ending: Vec<u32>,
    pub also_ends: u32,
}

#[derive(Clone, Debug)]
pub struct Image {
    /// Of its first placeholder in the prompt.
    pub offset: u32,
    /// Its height and width, in patches of 16 pixels.
    pub grid: [u32; 2],
    pub digest: [u8; 16],
    pub rgb: Vec<u8>,
}

#[derive(Clone, Debug)]
pub enum Command {
    Request(Box<Job>),
    Cancel(u64),
    Mask {
        id: u64,
        query: u64,
        words: Vec<u32>,
    },
    Status(u64),
    Release(u64),
    /// As `Cancel`, in version 14, for a reply that is complete.
    Stop(u64),
}

/// As Splash's own server hashes a `cache_salt`.
pub fn salt_digest(salt: &str) -> [u8; 16] {
    let hash = blake2b_simd::Params::new().hash_length(16).personal(b"splash-salt").hash(salt.as_bytes());
    hash.as_bytes().try_into().expect("that length was asked for")
}

fn words(out: &mut Vec<u8>, words: impl IntoIterator<Item = u32>) {
    out.extend(words.into_iter().flat_map(u32::to_le_bytes));
}

impl Job {
    fn write(&self, out: &mut Vec<u8>) {
        let (Self { sampling, prompt, images, scored, .. }, thinking) = (self, self.thinking.as_ref());
        let ending = thinking.map_or(&[][..], |thinking| &thinking.ending);
        out.extend(self.id.to_le_bytes());
        out.extend([self.priority as u8, self.is_masked.into()]);
        out.extend(self.deadlines.into_iter().flat_map(u64::to_le_bytes));
        words(out, [self.most_tokens, prompt.len() as u32, images.len() as u32]);
        words(
            out,
            [sampling.temperature.to_bits(), sampling.top_p.to_bits(), sampling.top_k.try_into().unwrap_or(u32::MAX)],
        );
        let penalties = [sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty];
        words(out, penalties.into_iter().chain([sampling.min_p]).map(f32::to_bits));
        out.extend(sampling.seed.to_le_bytes());
        let flags = u32::from(self.ignores_end) | u32::from(self.reports_progress) << 1;
        words(out, [scored.len() as u32, self.opening_tokens, flags]);
        out.extend(self.salt);
        words(
            out,
            thinking.map_or([u32::MAX, 0, 0], |thinking| [thinking.budget, ending.len() as u32, thinking.also_ends]),
        );

        words(out, prompt.iter().copied());
        for &Image { offset, grid: [height, width], digest, .. } in images {
            words(out, [offset, height / 2 * (width / 2), height, width]);
            out.extend(digest);
        }
        out.extend(images.iter().flat_map(|image| &image.rgb));
        words(out, scored.iter().chain(ending).copied());
    }
}

impl Command {
    pub fn encode(&self, version: u16) -> Vec<u8> {
        let mut payload = Vec::new();
        let (kind, id): (u16, _) = match self {
            Self::Request(job) => {
                job.write(&mut payload);
                (1, None)
            }
            Self::Cancel(id) => (2, Some(id)),
            Self::Mask { id, query, words: mask } => {
                payload.extend([id, query].into_iter().flat_map(|number| number.to_le_bytes()));
                words(&mut payload, [mask.len() as u32].into_iter().chain(mask.iter().copied()));
                (3, None)
            }
            Self::Status(id) => (4, Some(id)),
            Self::Release(id) => (5, Some(id)),
            Self::Stop(id) => (6, Some(id)),
        };
        payload.extend(id.into_iter().flat_map(|id| id.to_le_bytes()));
        [&MAGIC[..], &version.to_le_bytes(), &kind.to_le_bytes(), &(payload.len() as u64).to_le_bytes(), &payload]
            .concat()
    }
}
