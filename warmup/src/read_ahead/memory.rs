//! How much page cache a job can hold.

use std::fs;
use std::path::Path;

#[derive(Debug, PartialEq)]
pub struct Memory {
    /// Free or reclaimable on the machine.
    machine: u64,
    /// The same within the job's limits.
    job: u64,
}

impl Memory {
    /// How much to read ahead. The rest is for engines that have yet to grow.
    pub fn budget(&self) -> u64 {
        self.job / 4 * 3
    }

    /// vLLM prefetches what fits 90% of the machine's available memory.
    pub fn is_overrun_by_prefetch(&self, checkpoint_bytes: u64) -> bool {
        checkpoint_bytes > self.job && checkpoint_bytes <= self.machine / 10 * 9
    }
}

struct Hierarchy {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    reclaimable: [&'static str; 2],
}

const V1: Hierarchy = Hierarchy {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_active_file", "total_inactive_file"],
};
const V2: Hierarchy = Hierarchy {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: ["active_file", "inactive_file"],
};

/// Page cache counts as room, so the answer does not shrink as the read-ahead fills it.
pub fn measure(root: &Path, job_bytes: u64) -> Memory {
    let kib = field(&text(&root.join("proc/meminfo")), "MemAvailable:");
    let machine = kib.map_or(job_bytes, |kib| kib.saturating_mul(1024));
    let mut job = if job_bytes == 0 { machine } else { machine.min(job_bytes) };
    for line in text(&root.join("proc/self/cgroup")).lines() {
        let (hierarchy, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (V2, group),
            [_, names, group] if names.split(',').any(|name| name == "memory") => (V1, group),
            _ => continue,
        };
        // Slurm limits the job and the step, which are above the task's own group.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(hierarchy.mount).join(group);
            job = job.min(room(&folder, &hierarchy).unwrap_or(u64::MAX));
        }
    }
    Memory { machine, job }
}

fn room(group: &Path, hierarchy: &Hierarchy) -> Option<u64> {
    let number = |name: &str| text(&group.join(name)).trim().parse::<u64>().ok();
    let limit = hierarchy.limits.iter().filter_map(|name| number(name)).min()?;
    let stat = text(&group.join("memory.stat"));
    let cache = hierarchy.reclaimable.iter().filter_map(|name| field(&stat, name)).sum();
    Some(limit.saturating_sub(number(hierarchy.usage).unwrap_or(0).saturating_sub(cache)))
}

fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::write;

    fn machine(cgroup: &str) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "proc/meminfo", "MemFree: 1 kB\nMemAvailable:   100 kB\n");
        write(root.path(), "proc/self/cgroup", cgroup);
        root
    }

    #[test]
    fn takes_the_lesser_of_the_machine_and_the_job() {
        let root = machine("0::/\n");
        let jobs = [0, 500, 1 << 30].map(|bytes| measure(root.path(), bytes).job);
        assert_eq!(jobs, [102_400, 500, 102_400]);
    }

    #[test]
    fn finds_the_limit_above_the_task_and_counts_cache_as_room() {
        let root = machine("0::/job/step\n");
        let group = root.path().join("sys/fs/cgroup/job");
        write(&group, "step/memory.max", "max\n");
        write(&group, "memory.max", "9000\n");
        write(&group, "memory.current", "5000\n");
        write(&group, "memory.stat", "anon 2000\ninactive_file 2500\nactive_file 500\n");
        assert_eq!(measure(root.path(), 0).job, 7000);
    }

    #[test]
    fn reads_cgroup_v1() {
        let root = machine("5:cpu:/other\n4:memory:/job\n0::/\n");
        let group = root.path().join("sys/fs/cgroup/memory/job");
        write(&group, "memory.limit_in_bytes", "9000\n");
        write(&group, "memory.usage_in_bytes", "5000\n");
        write(&group, "memory.stat", "total_inactive_file 1000\n");
        assert_eq!(measure(root.path(), 0).job, 5000);
    }

    #[test]
    fn prefetch_overruns_only_what_fits_the_machine_and_not_the_job() {
        let memory = Memory { machine: 1000, job: 400 };
        let overrun = [400, 401, 900, 901].map(|bytes| memory.is_overrun_by_prefetch(bytes));
        assert_eq!(overrun, [false, true, true, false]);
    }
}
