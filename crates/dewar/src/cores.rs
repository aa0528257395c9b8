//! How many threads to compute with. A step waits for its slowest thread, and a core's second thread adds no bandwidth.

/// One for each performance core that this process may use, within its CPU quota.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    performance_cores().filter(|&cores| cores > 0).map_or(allowed, |cores| cores.min(allowed))
}

#[cfg(target_os = "macos")]
fn performance_cores() -> Option<usize> {
    [c"hw.perflevel0.physicalcpu", c"hw.physicalcpu"].into_iter().find_map(|name| {
        let (mut count, mut size) = (0i32, size_of::<i32>());
        // SAFETY: the name ends in a NUL, and the call writes at most `size` bytes to `count`.
        let status =
            unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut count).cast(), &mut size, std::ptr::null_mut(), 0) };
        usize::try_from(count).ok().filter(|_| status == 0)
    })
}

#[cfg(not(target_os = "macos"))]
fn performance_cores() -> Option<usize> {
    count_in(&|path| std::fs::read_to_string(path).ok())
}

/// From what Linux says in the files that `read` opens.
#[cfg(not(target_os = "macos"))]
fn count_in(read: &dyn Fn(&str) -> Option<String>) -> Option<usize> {
    let list = |text: &str| -> Option<Vec<usize>> {
        let run = |run: &str| Some(run.split('-').next()?.parse().ok()?..=run.rsplit('-').next()?.parse().ok()?);
        Some(text.trim().split(',').map(run).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    };
    let mut cpus = list(read("/proc/self/status")?.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    let about = |cpu: usize, what: &str| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{what}"));
    // Intel lists its large cores. Arm rates each, and its middle ones come within a third of its best.
    let large = read("/sys/devices/cpu_core/cpus").and_then(|text| list(&text)).unwrap_or_default();
    if cpus.iter().any(|cpu| large.contains(cpu)) {
        cpus.retain(|cpu| large.contains(cpu));
    }
    let capacity =
        |&cpu: &usize| about(cpu, "cpu_capacity").and_then(|text| text.trim().parse().ok()).unwrap_or(0usize);
    let best = cpus.iter().map(capacity).max()?;
    let cores = cpus.iter().filter(|cpu| 3 * capacity(cpu) >= 2 * best);
    // CPUs that are offline have no topology.
    Some(
        cores
            .filter_map(|&cpu| about(cpu, "topology/thread_siblings_list"))
            .collect::<std::collections::HashSet<_>>()
            .len(),
    )
}

#[cfg(all(test, not(target_os = "macos")))]
mod tests {
    use super::*;

    /// The first `paired` CPUs are two to a core.
    fn count(allowed: &str, paired: usize, large: Option<&str>, capacities: &[usize]) -> Option<usize> {
        count_in(&|path| {
            let Some((cpu, what)) =
                path.strip_prefix("/sys/devices/system/cpu/cpu").and_then(|rest| rest.split_once('/'))
            else {
                return if path.ends_with("status") {
                    Some(format!("Name:\tx\nCpus_allowed_list:\t{allowed}\n"))
                } else {
                    large.map(Into::into)
                };
            };
            match (cpu.parse::<usize>().unwrap(), what) {
                (cpu, "cpu_capacity") => capacities.get(cpu).map(|capacity| format!("{capacity}\n")),
                (cpu, _) if cpu < paired => Some(format!("{}-{}\n", cpu & !1, cpu | 1)),
                (cpu, _) => Some(format!("{cpu}\n")),
            }
        })
    }

    #[test]
    fn second_threads_and_small_cores_do_not_count() {
        assert_eq!(count("0-15", 16, None, &[]), Some(8));
        assert_eq!(count("0,2,5-6", 0, None, &[]), Some(4));
        assert_eq!(count("0-19", 12, Some("0-11\n"), &[]), Some(6));
        assert_eq!(count("12-15", 12, Some("0-11\n"), &[]), Some(4));
        assert_eq!(count("0-7", 0, None, &[400, 400, 400, 400, 870, 870, 870, 1024]), Some(4));
        assert_eq!(count("nonsense", 0, None, &[]), None);
    }
}
