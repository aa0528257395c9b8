//! The memory limit of this process's cgroup. sysinfo reads only the root's, which is a container's but not a service's.

use std::path::Path;

/// The lowest limit from the process's cgroup up, in either version, from the files that `read` opens.
pub fn memory_limit(read: &dyn Fn(&Path) -> Option<String>) -> Option<usize> {
    let of_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit = |group: &Path| read(&Path::new(root).join(group).join(file))?.trim().parse().ok();
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(limit).min()
    };
    read(Path::new("/proc/self/cgroup"))?.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_on_the_way_to_the_root_counts() {
        let limit = |own: &str| {
            let files = [
                ("/proc/self/cgroup", own),
                ("/sys/fs/cgroup/user/app/memory.max", "max\n"),
                ("/sys/fs/cgroup/user/memory.max", "900\n"),
                ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n"),
                ("/sys/fs/cgroup/memory/job/memory.limit_in_bytes", "500\n"),
            ];
            memory_limit(&|path| files.iter().find(|(name, _)| path == Path::new(name)).map(|(_, text)| (*text).into()))
        };
        let groups =
            ["0::/user/app\n", "0::/other\n", "5:cpu:/user\n4:memory:/job\n0::/\n", "4:memory:/docker/unseen\n"];
        assert_eq!(groups.map(limit), [Some(900), None, Some(500), Some(700)]);
    }
}
