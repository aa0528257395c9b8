//! How many threads to compute with. A step waits for its slowest thread, and a core's second thread adds no bandwidth.

/// One for each performance core that this process may use, within its CPU quota.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    performance_cores().filter(|&cores| cores > 0).map_or(allowed, |cores| cores.min(allowed))
}

#[cfg(target_os = "macos")]
fn performance_cores() -> Option<usize> {
    count_on_mac(&|name| {
        let (name, mut value, mut size) = (std::ffi::CString::new(name).ok()?, [0u8; 64], 64);
        // SAFETY: the name ends in a NUL, and the call writes at most `size` bytes to `value`.
        let status =
            unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut size, std::ptr::null_mut(), 0) };
        (status == 0).then(|| value[..size].to_vec())
    })
}

/// From the bytes of each sysctl. The first level is the fastest. The second is the slow one up to the M4, but an M5
/// Pro has "Super" and "Performance" cores, so a level's name decides.
#[cfg(any(target_os = "macos", test))]
fn count_on_mac(read: &dyn Fn(&str) -> Option<Vec<u8>>) -> Option<usize> {
    let number = |name: &str| usize::try_from(i32::from_ne_bytes(*read(name)?.first_chunk()?)).ok();
    let is_fast = |&level: &usize| {
        level == 0 || read(&format!("hw.perflevel{level}.name")).is_some_and(|name| !name.starts_with(b"Efficiency"))
    };
    let levels = (0..number("hw.nperflevels").unwrap_or(1)).filter(is_fast);
    let cores: Option<usize> = levels.map(|level| number(&format!("hw.perflevel{level}.physicalcpu"))).sum();
    cores.or_else(|| number("hw.physicalcpu"))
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
    fn on_a_mac_every_level_counts_but_the_efficiency_cores() {
        let count = |levels: &[(&str, i32)]| {
            count_on_mac(&|name| {
                let number = |number: i32| Some(number.to_ne_bytes().to_vec());
                match name.strip_prefix("hw.perflevel").and_then(|rest| rest.split_once('.')) {
                    Some((level, "name")) => Some(format!("{}\0", levels.get(level.parse::<usize>().ok()?)?.0).into()),
                    Some((level, _)) => number(levels.get(level.parse::<usize>().ok()?)?.1),
                    None if name == "hw.physicalcpu" => number(8),
                    None => number(levels.len() as i32).filter(|_| !levels.is_empty()),
                }
            })
        };
        assert_eq!(count(&[("Performance", 10), ("Efficiency", 4)]), Some(10));
        assert_eq!(count(&[("Super", 6), ("Performance", 12)]), Some(18));
        assert_eq!(count(&[("Super", 4), ("Efficiency", 6)]), Some(4));
        assert_eq!(count(&[]), Some(8));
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
