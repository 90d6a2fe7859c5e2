//! Counts the processes of this agent's step that the kernel has killed for lack of memory.
//!
//! The node's own count includes other jobs' processes, so without a cgroup nothing is counted.

use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";

pub fn kills() -> u64 {
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    kills_in(Path::new(ROOT), &cgroups)
}

fn kills_in(root: &Path, cgroups: &str) -> u64 {
    let count = |file: PathBuf| {
        let counters = std::fs::read_to_string(file).ok()?;
        counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    let in_hierarchy = |line: &str| {
        let (controllers, own) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => (root.to_owned(), "memory.events"),
            "memory" => (root.join("memory"), "memory.oom_control"),
            _ => return None,
        };
        // A task's own cgroup may have no memory controller, and then its parent counts for it.
        let is_in_step = |path: &&Path| path.to_string_lossy().contains("/step_");
        let mut paths = Path::new(own).ancestors().take_while(is_in_step);
        paths.find_map(|path| count(root.join(path).join(file)))
    };
    cgroups.lines().find_map(in_hierarchy).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kills_in_our_own_step_are_counted() {
        let root = tempfile::tempdir().unwrap();
        for (file, kills) in [
            ("slurm/memory.events", 9),
            ("slurm/job_1/step_0/user/memory.events", 2),
            ("slurm/job_2/step_0/user/memory.events", 0),
            ("slurm/job_3/memory.events", 7),
            ("memory/slurm/job_4/step_1/task_0/memory.oom_control", 3),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("oom_kill_disable 0\noom_kill {kills}\n")).unwrap();
        }
        for (cgroups, expected) in [
            ("0::/slurm/job_1/step_0/user/task_0", 2),
            ("0::/slurm/job_2/step_0/user/task_0", 0),
            ("0::/slurm/job_3/step_0/user/task_0", 0),
            ("5:cpu:/\n4:memory:/slurm/job_4/step_1/task_0\n0::/slurm", 3),
            ("0::/slurm", 0),
        ] {
            assert_eq!(kills_in(root.path(), cgroups), expected, "{cgroups}");
        }
    }
}
