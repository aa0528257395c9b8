//! Times each launch of a step by the device's own clock.

use dewar_program::{Step, StepError};

use crate::Gpu;
use crate::plan::Work;
use crate::submits::Piece;

pub struct LaunchTime {
    pub kernel: &'static str,
    pub seconds: f64,
    pub work: Work,
}

impl Gpu {
    /// Runs a step, one launch at a time. `None` if the device has no timestamps.
    pub fn profile(&mut self, step: Step) -> Result<Option<Vec<LaunchTime>>, StepError> {
        let counts = self.upload(0, step, &[], 0)?;
        let (loaded, list) = (self.loaded(), self.loaded().list(0, false));
        let pieces: Vec<_> = loaded.cut(list, &counts).into_iter().flatten().collect();
        let calls: Vec<_> = pieces.iter().map(|piece| list[piece.dispatch].call(&*loaded.stream, piece)).collect();
        let time = |(piece, seconds): (&Piece, f64)| LaunchTime {
            kernel: list[piece.dispatch].dispatch.launches[piece.launch].kernel.name(),
            seconds,
            work: piece.work,
        };
        Ok(loaded.stream.time(&calls)?.map(|seconds| pieces.iter().zip(seconds).map(time).collect()))
    }
}
