//! Runs the second device on its own thread, so that a hang can time out.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use dewar_program::{SecondDevice, SplitShape, StagedBlock};

pub struct Work {
    pub shape: SplitShape,
    pub channels: usize,
    pub staged: Vec<u32>,
    pub input: Vec<f32>,
}

pub struct Worker {
    work: mpsc::Sender<Work>,
    results: mpsc::Receiver<Result<(Vec<f32>, Duration), String>>,
    patience: Duration,
    sent: Instant,
}

impl Worker {
    pub fn start(mut device: Box<dyn SecondDevice>, patience: Duration) -> std::io::Result<Self> {
        let ((work, inbox), (outbox, results)) = (mpsc::channel::<Work>(), mpsc::channel());
        std::thread::Builder::new().name("dewar-split".into()).spawn(move || {
            for Work { shape, channels, staged, input } in inbox {
                // The output starts as NaN, so that an unwritten row is detected.
                let (began, mut out) = (Instant::now(), vec![f32::NAN; input.len()]);
                let evaluate = || device.evaluate(&StagedBlock::new(shape, channels, &staged), &input, &mut out);
                let outcome = catch_unwind(AssertUnwindSafe(evaluate)).unwrap_or_else(|_| Err("it met a fault".into()));
                let _ = outbox.send(outcome.map(|()| (out, began.elapsed())));
            }
        })?;
        Ok(Self { work, results, patience, sent: Instant::now() })
    }

    pub fn send(&mut self, work: Work) {
        self.sent = Instant::now();
        // If the thread is gone, `receive` says so.
        let _ = self.work.send(work);
    }

    /// The rows, and how long they took. After an error it must not be used again.
    pub fn receive(&mut self) -> Result<(Vec<f32>, Duration), String> {
        match self.results.recv_timeout(self.patience.saturating_sub(self.sent.elapsed())) {
            Ok(Ok((rows, took))) if rows.iter().all(|value| value.is_finite()) => Ok((rows, took)),
            Ok(Ok(_)) => Err("the second device gave a value that is not finite".into()),
            Ok(Err(cause)) => Err(format!("the second device failed: {cause}")),
            Err(RecvTimeoutError::Timeout) => Err(format!("the second device took over {:?}", self.patience)),
            Err(RecvTimeoutError::Disconnected) => Err("the second device has gone".into()),
        }
    }
}
