//! Any file is refused, or else runs.
#![no_main]

use std::sync::LazyLock;

use dewar_chat::Chat;
use dewar_cpu::{Cpu, Kernels};
use dewar_formats::Checkpoint;
use dewar_program::{Executor, PageId, RecurrentSlot, Segment, Step};
use tempfile::NamedTempFile;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

fn attempt() -> Option<()> {
    let checkpoint = Checkpoint::open(FILE.path()).ok()?;
    let model = dewar_models::load(&checkpoint, None).ok()?;
    let segment = Segment::chain(&[0, 0], 0, &[PageId(0)], RecurrentSlot(0), 1);
    Cpu::new(&model.program, Kernels::best(), 1).ok()?.run(Step { segments: &[segment] }).ok()?;
    Chat::load(&checkpoint).ok()?.tokenizer.encode("The keeper 灯台", true).ok().map(drop)
}

/// Zeros stand in for the weights, so that inputs are small and every change lands in the header.
const LENGTH: u64 = 400_000;

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    std::fs::write(FILE.path(), header).unwrap();
    if !header.len().is_multiple_of(8) {
        FILE.as_file().set_len(LENGTH).unwrap();
    }
    attempt();
});
