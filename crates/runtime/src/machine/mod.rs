//! What the system says about the machine and its processes.

mod cgroup;
mod cores;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

pub use cores::default_threads;

pub fn cpu_name() -> String {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    system.cpus().first().map_or("unknown CPU", |cpu| cpu.brand().trim()).to_owned()
}

fn installed_memory() -> usize {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    // Zero means that the system would not say.
    if system.total_memory() == 0 { usize::MAX / 2 } else { system.total_memory() as usize }
}

fn cgroup_limit() -> Option<usize> {
    cgroup::memory_limit(&|path| std::fs::read_to_string(path).ok())
}

/// All the memory that this process may use. What others hold just now does not count, since that passes.
pub fn memory() -> usize {
    cgroup_limit().unwrap_or(usize::MAX).min(installed_memory())
}

/// How much of `memory` a model takes that could use it all. The system and the agent need some too, and that lies
/// outside a cgroup's limit.
pub fn memory_to_fill(memory: usize) -> usize {
    let is_cgroups = cgroup_limit() == Some(memory);
    if is_cgroups { (installed_memory() / 4 * 3).min(memory / 16 * 15) } else { memory / 4 * 3 }
}

pub fn resident_memory(process: u32) -> Option<u64> {
    let (mut system, pid) = (System::new(), Pid::from_u32(process));
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    system.process(pid).map(|process| process.memory())
}

pub fn own_memory() -> Option<usize> {
    resident_memory(std::process::id()).map(|bytes| bytes as usize)
}

/// glibc keeps what each thread has freed, which after some models' tokenizers comes to more than the plan allows.
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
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
