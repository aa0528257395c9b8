//! The processes that a benchmark has started, which must not outlive it.

use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// Each child's process and folder. A folder may hold gigabytes, so Ctrl-C removes it.
static RUNNING: LazyLock<Mutex<Vec<(u32, PathBuf)>>> = LazyLock::new(|| {
    #[cfg(unix)]
    if let Ok(mut signals) = signal_hook::iterator::Signals::new([signal_hook::consts::SIGINT]) {
        std::thread::spawn(move || {
            signals.forever().next();
            let running = running();
            for (process, folder) in running.iter() {
                // SAFETY: no call touches memory. A child leaves the list before it is told to stop and waited for. If
                // it leads no group, no group has its id.
                unsafe {
                    libc::kill(-(*process as libc::pid_t), libc::SIGKILL);
                    libc::kill(*process as libc::pid_t, libc::SIGKILL);
                    libc::waitpid(*process as libc::pid_t, std::ptr::null_mut(), 0);
                }
                let _ = std::fs::remove_dir_all(folder);
            }
            std::process::exit(128 + signal_hook::consts::SIGINT);
        });
    }
    Mutex::default()
});

pub fn running() -> MutexGuard<'static, Vec<(u32, PathBuf)>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}
