//! A model's packed weights: in memory of their own, mapped from the store, or with their experts streamed from it.

mod direct;
mod expert_cache;
mod expert_table;
mod file;
mod packer;
mod store;
mod unit;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use dewar_formats::Bytes;
use dewar_program::StepError;

pub use expert_cache::{ExpertCache, ExpertCounts};
pub use packer::{PackedExpert, Packer};
pub use store::{Quota, Store, StoredWeights};
pub use unit::{Packed, Unit};

use crate::memory::Memory;
use file::Expected;
use store::Claim;

/// Where an executor's weights are kept on disk.
#[derive(Clone)]
pub struct Storage {
    pub store: Store,
    /// For the entry's label.
    pub model: String,
    pub streaming: Option<Streaming>,
}

#[derive(Clone)]
pub struct Streaming {
    /// The bytes that pages, slots and activations may take. Experts get whatever of them is not in use just now.
    pub room: usize,
    pub counts: Arc<ExpertCounts>,
}

impl Storage {
    /// An entry that `open` rejects is packed again.
    fn open<T>(&self, packer: &Packer, open: impl Fn(&Expected, &Claim) -> io::Result<T>) -> io::Result<(T, Claim)> {
        let expected = &Expected::of(packer);
        if let Some(claim) = self.store.claim(expected) {
            match open(expected, &claim) {
                Ok(opened) => return Ok((opened, claim)),
                Err(cause) => tracing::warn!("{} is packed again: {cause}", claim.path.display()),
            }
            store::remove(&claim.path)?;
        }
        let claim = self.store.add(expected, &self.model, &packer.sources(), self.streaming.is_some())?;
        open(expected, &claim).map(|opened| (opened, claim))
    }
}

pub enum Weights {
    Own(Memory, Vec<Range<usize>>),
    Mapped {
        arena: Bytes,
        slabs: Vec<Range<usize>>,
        _claim: Claim,
    },
    /// The shared weights have memory of their own, which the system cannot drop as it could a mapped file's.
    Streamed(Memory, ExpertCache, Claim),
}

/// Where a step finds the slabs.
#[derive(Clone, Copy)]
pub enum Slabs<'a> {
    /// These ranges of the arena.
    Resident(&'a [Range<usize>]),
    Streamed(&'a ExpertCache),
}

/// The bytes of a packer's slabs, and the fewest that must be in memory.
pub fn expert_bytes(packer: &Packer) -> [usize; 2] {
    let sizes = Vec::from_iter(packer.slabs().iter().map(Range::len));
    [sizes.iter().sum(), expert_table::least_bytes(&sizes, packer.top_k())]
}

impl Weights {
    pub fn load(packer: &Packer, storage: Option<&Storage>) -> Result<Self, StepError> {
        let own = || Ok(Self::Own(packer.pack()?, packer.slabs()));
        let Some(storage @ Storage { store, model, streaming }) = storage else { return own() };
        let folder = store.folder.display();
        let Some(Streaming { counts, .. }) = streaming else {
            let mapped = storage.open(packer, |expected, claim| expected.map(&claim.path));
            return mapped.map(|(arena, _claim)| Self::Mapped { arena, slabs: packer.slabs(), _claim }).or_else(
                |cause| {
                    tracing::info!("The packed weights of {model} are not kept in {folder}: {cause}.");
                    own()
                },
            );
        };
        let stream = |expected: &Expected, claim: &Claim| {
            let file = direct::open(&claim.path, File::options().read(true))?;
            let (shared, slabs) = expected.read_shared(&file)?;
            Ok((shared, ExpertCache::new(file, slabs, packer.top_k(), counts.clone())?))
        };
        let failed = |cause| StepError::CannotStream(format!("they cannot be kept in {folder}: {cause}"));
        let ((shared, experts), claim) = storage.open(packer, stream).map_err(failed)?;
        Ok(Self::Streamed(shared, experts, claim))
    }

    pub fn for_step(&mut self) -> (&[u8], Slabs<'_>) {
        match self {
            Self::Own(arena, slabs) => (arena.all(), Slabs::Resident(slabs)),
            Self::Mapped { arena, slabs, .. } => (arena, Slabs::Resident(slabs)),
            Self::Streamed(shared, experts, _) => (shared.all(), Slabs::Streamed(experts)),
        }
    }

    pub fn check(&self) -> Result<(), StepError> {
        let fault = match self {
            Self::Own(..) => None,
            Self::Mapped { arena, .. } => {
                arena.source().and_then(|file| file.check().err()).map(|cause| cause.to_string())
            }
            Self::Streamed(_, experts, claim) => {
                experts.fault().map(|cause| format!("{}: {cause}", claim.path.display()))
            }
        };
        fault.map_or(Ok(()), |fault| Err(StepError::Packed(fault)))
    }
}

/// A streamed file is not checked whole when it is opened, so a damaged one would be taken again.
impl Drop for Weights {
    fn drop(&mut self) {
        if let Self::Streamed(_, experts, claim) = self
            && experts.fault().is_some()
        {
            let _ = store::remove(&claim.path);
        }
    }
}
