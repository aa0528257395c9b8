//! What the system says about the CPU and this process.

use sysinfo::{CpuRefreshKind, RefreshKind, System};

pub fn cpu_name() -> String {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    system.cpus().first().map_or("unknown CPU", |cpu| cpu.brand().trim()).to_owned()
}

/// The most bytes that were ever resident, loading included.
#[cfg(unix)]
pub fn peak_memory() -> Option<usize> {
    // SAFETY: all zeros are a valid `rusage`, and the call only fills it in.
    let (status, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_SELF, &mut usage), usage)
    };
    let unit = if cfg!(target_os = "macos") { 1 } else { 1024 };
    (status == 0).then_some(usage.ru_maxrss as usize * unit)
}

#[cfg(not(unix))]
pub fn peak_memory() -> Option<usize> {
    None
}
