//! Other processes, as `/proc` shows them.

use nix::unistd::Pid;
use slurm_vllm_plan::text;
use std::collections::HashMap;

fn read(pid: Pid, file: &str) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

pub fn all() -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
}

/// The fields of `stat` after the name, which may itself hold spaces and parentheses.
fn stat_field<T: std::str::FromStr>(pid: Pid, field: usize) -> Option<T> {
    let stat = text::from_bytes(&read(pid, "stat"));
    stat.rsplit_once(") ")?.1.split(' ').nth(field - 3)?.parse().ok()
}

/// Which process is whose child. It reads all of `/proc`, which on a large node has thousands of
/// entries, only where the kernel does not list a process's children.
pub enum Tree {
    Listed,
    Scanned(HashMap<Pid, Vec<Pid>>),
}

impl Tree {
    pub fn now() -> Self {
        match std::fs::exists("/proc/thread-self/children") {
            Ok(true) => Self::Listed,
            _ => Self::scan(),
        }
    }

    fn scan() -> Self {
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
        for pid in all() {
            if let Some(parent) = stat_field::<i32>(pid, 4) {
                children.entry(Pid::from_raw(parent)).or_default().push(pid);
            }
        }
        Self::Scanned(children)
    }

    pub fn children(&self, parent: Pid) -> Vec<Pid> {
        if let Self::Scanned(children) = self {
            return children.get(&parent).cloned().unwrap_or_default();
        }
        let mut found = Vec::new();
        for thread in
            std::fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten()
        {
            let list = std::fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            found.extend(list.split(' ').filter_map(|pid| pid.parse().ok()).map(Pid::from_raw));
        }
        found
    }

    /// Parents come before their children.
    pub fn descendants(&self, root: Pid) -> Vec<Pid> {
        let mut found = self.children(root);
        let mut next = 0;
        while let Some(&pid) = found.get(next).filter(|pid| **pid != root) {
            found.extend(self.children(pid));
            next += 1;
        }
        found
    }
}

fn words(pid: Pid, file: &str) -> Vec<String> {
    read(pid, file)
        .split(|byte| *byte == 0)
        .filter(|word| !word.is_empty())
        .map(text::from_bytes)
        .collect()
}

/// Whether a signal has stopped the process.
pub fn is_stopped(pid: Pid) -> bool {
    stat_field(pid, 3) == Some('T')
}

pub fn command_line(pid: Pid) -> Vec<String> {
    words(pid, "cmdline")
}

pub fn name(pid: Pid) -> String {
    text::from_bytes(read(pid, "comm").trim_ascii_end())
}

/// A variable as it was when the process started.
pub fn variable(pid: Pid, name: &str) -> Option<String> {
    words(pid, "environ")
        .iter()
        .find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

/// Grows while the process reads, through calls or through mapped files.
pub fn bytes_read(pid: Pid) -> u64 {
    let io = text::from_bytes(&read(pid, "io"));
    let counter = |name: &str| {
        io.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
    };
    let major_faults: u64 = stat_field(pid, 12).unwrap_or(0);
    // Pages that the kernel read ahead count as minor faults, and so only in the resident size.
    let resident_pages: u64 = stat_field(pid, 24).unwrap_or(0);
    counter("rchar:").unwrap_or(0)
        + counter("read_bytes:").unwrap_or(0)
        + (major_faults + resident_pages / 16) * 4096
}

/// How many processes the kernel has killed on this node for lack of memory.
pub fn oom_kills() -> u64 {
    let counters = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    #[test]
    fn both_ways_find_a_child_and_its_child() {
        let mut shell = Command::new("sh")
            .args(["-c", "sh -c 'echo $$; read _'; :"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let inner = BufReader::new(shell.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let family = [shell.id() as i32, inner.parse().unwrap()].map(Pid::from_raw);
        for tree in [Tree::now(), Tree::scan()] {
            let mut found = tree.descendants(Pid::this());
            found.retain(|pid| family.contains(pid));
            assert_eq!(found, family);
        }
        shell.wait().unwrap();
    }
}
