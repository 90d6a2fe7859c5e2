//! Other processes, as `/proc` shows them.

use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use slurm_vllm_plan::text;
use std::collections::{HashMap, HashSet};
use std::os::unix::fs::DirEntryExt;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

fn read(pid: Pid, file: &str) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

/// A process, and the inode of its folder in `/proc`, which changes when its id is used again.
type Entry = (Pid, u64);

fn entries() -> impl Iterator<Item = Entry> {
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        Some((Pid::from_raw(entry.file_name().to_str()?.parse().ok()?), entry.ino()))
    })
}

pub fn all() -> impl Iterator<Item = Pid> {
    entries().map(|(pid, _)| pid)
}

/// The line in `/proc/PID/stat`.
struct StatLine(String);

impl StatLine {
    fn of(pid: Pid) -> Self {
        Self(text::from_bytes(&read(pid, "stat")))
    }

    /// By its number in proc(5), from 3 on. The name before those may hold spaces and parentheses.
    fn field<T: std::str::FromStr>(&self, number: usize) -> Option<T> {
        self.0.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
    }

    fn parent(&self) -> Option<Pid> {
        self.field(4).map(Pid::from_raw)
    }

    /// In ticks since the boot.
    fn start(&self) -> Option<u64> {
        self.field(22)
    }
}

fn stat_field<T: std::str::FromStr>(pid: Pid, number: usize) -> Option<T> {
    StatLine::of(pid).field(number)
}

/// Which process is whose child, below this step's [`task`].
pub struct Tree {
    children: HashMap<Pid, Vec<Pid>>,
}

impl Tree {
    pub fn now() -> Self {
        static SCANNER: LazyLock<Mutex<Scanner>> =
            LazyLock::new(|| Mutex::new(Scanner::below(task())));
        SCANNER.lock().unwrap_or_else(PoisonError::into_inner).scan()
    }

    pub fn children(&self, parent: Pid) -> Vec<Pid> {
        self.children.get(&parent).cloned().unwrap_or_default()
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

/// Reads each process's parent, since not every kernel lists a process's children. A large node has
/// thousands of processes, but most are older than the root and so can never be below it. Each of
/// those is read only once.
struct Scanner {
    root_start: u64,
    older: HashSet<Entry>,
}

impl Scanner {
    fn below(root: Pid) -> Self {
        Self { root_start: StatLine::of(root).start().unwrap_or(0), older: HashSet::new() }
    }

    fn scan(&mut self) -> Tree {
        let known = std::mem::take(&mut self.older);
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
        for entry @ (pid, _) in entries() {
            if known.contains(&entry) {
                self.older.insert(entry);
                continue;
            }
            let stat = StatLine::of(pid);
            let Some((start, parent)) = stat.start().zip(stat.parent()) else { continue };
            if start < self.root_start {
                self.older.insert(entry);
            } else {
                children.entry(parent).or_default().push(pid);
            }
        }
        Tree { children }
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

pub fn is_runnable(pid: Pid) -> bool {
    stat_field(pid, 3) == Some('R')
}

pub fn has_terminal(pid: Pid) -> bool {
    stat_field(pid, 7) != Some(0)
}

pub fn catches(pid: Pid, signal: Signal) -> bool {
    stat_field::<u64>(pid, 34).is_some_and(|caught| caught >> (signal as i32 - 1) & 1 == 1)
}

pub struct Stat {
    pub parent: Pid,
    pub age: Duration,
    pub cpu: Duration,
    /// That of the children that it has waited for.
    pub children_cpu: Duration,
    /// Their page faults, of which even the briefest has some.
    pub children_faults: u64,
}

impl Stat {
    /// Nothing for a process that has ended.
    pub fn of(pid: Pid) -> Option<Self> {
        let stat = StatLine::of(pid);
        // Linux counts these in hundredths of a second.
        let time = |field| stat.field(field).map(|ticks: u64| Duration::from_millis(ticks * 10));
        let since_boot: Duration = clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?.into();
        stat.field(3).filter(|state: &char| *state != 'Z')?;
        Some(Self {
            parent: stat.parent()?,
            age: since_boot.saturating_sub(time(22)?),
            cpu: time(14)? + time(15)?,
            children_cpu: time(16)? + time(17)?,
            children_faults: stat.field(11)?,
        })
    }
}

/// The number after `name` in a file of such lines.
fn counter(pid: Pid, file: &str, name: &str) -> Option<u64> {
    let lines = text::from_bytes(&read(pid, file));
    lines.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
}

/// How often its first thread has gone to sleep.
pub fn sleeps(pid: Pid) -> u64 {
    counter(pid, "status", "voluntary_ctxt_switches:").unwrap_or(0)
}

pub fn bytes_written(pid: Pid) -> u64 {
    counter(pid, "io", "wchar:").unwrap_or(0)
}

pub struct OpenFile {
    pub target: PathBuf,
    pub is_written: bool,
    pub position: u64,
}

impl OpenFile {
    /// Its inode, if it is a socket.
    pub fn socket(&self) -> Option<u64> {
        self.target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    }
}

pub fn open_files(pid: Pid) -> Vec<OpenFile> {
    let open = |entry: std::fs::DirEntry| {
        Some(OpenFile {
            target: std::fs::read_link(entry.path()).ok()?,
            // The link's own permissions say how the file was opened.
            is_written: !entry.metadata().ok()?.permissions().readonly(),
            position: counter(pid, &format!("fdinfo/{}", entry.file_name().display()), "pos:")?,
        })
    };
    std::fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(open)
        .collect()
}

pub fn command_line(pid: Pid) -> Vec<String> {
    words(pid, "cmdline")
}

pub fn name(pid: Pid) -> String {
    text::from_bytes(read(pid, "comm").trim_ascii_end())
}

/// The environment as it was when the process started.
pub fn environment(pid: Pid) -> super::env::Environment {
    let pair =
        |entry: String| entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
    words(pid, "environ").into_iter().filter_map(pair).collect()
}

/// The process with which Slurm started this step: the first of this one's ancestors in it.
pub fn task() -> Pid {
    let step = |pid| {
        let variables = environment(pid);
        ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| variables.get(name).cloned())
    };
    let own = step(Pid::this());
    let parent = |pid: &Pid| {
        stat_field(*pid, 4)
            .map(Pid::from_raw)
            .filter(|parent| own[0].is_some() && step(*parent) == own)
    };
    std::iter::successors(Some(Pid::this()), parent).last().unwrap_or(Pid::this())
}

/// Whether its namespace of that kind, such as `net`, is known to differ from this process's.
pub fn has_other_namespace(pid: Pid, kind: &str) -> bool {
    let namespace = |pid| std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).ok();
    namespace(pid).is_some_and(|its| Some(its) != namespace(Pid::this()))
}

pub fn variable(pid: Pid, name: &str) -> Option<String> {
    environment(pid).remove(name)
}

/// Grows while the process reads, through calls or through mapped files.
pub fn bytes_read(pid: Pid) -> u64 {
    let counter = |name| counter(pid, "io", name);
    let major_faults: u64 = stat_field(pid, 12).unwrap_or(0);
    // Pages that the kernel read ahead count as minor faults, and so only in the resident size.
    let resident_pages: u64 = stat_field(pid, 24).unwrap_or(0);
    counter("rchar:").unwrap_or(0)
        + counter("read_bytes:").unwrap_or(0)
        + (major_faults + resident_pages / 16) * 4096
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    #[test]
    fn each_scan_finds_a_child_and_its_child_and_leaves_older_processes_out() {
        let mut shell = Command::new("sh")
            .args(["-c", "sh -c 'echo $$; read _'; :"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let inner = BufReader::new(shell.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let family = [shell.id() as i32, inner.parse().unwrap()].map(Pid::from_raw);
        for _ in 0..2 {
            let mut found = Tree::now().descendants(Pid::this());
            found.retain(|pid| family.contains(pid));
            assert_eq!(found, family);
        }

        let mut scanner = Scanner::below(family[0]);
        assert_eq!(scanner.scan().descendants(family[0]), [family[1]]);
        let init = entries().find(|(pid, _)| pid.as_raw() == 1).unwrap();
        assert!(scanner.older.contains(&init));
        // An id that an older process once had does not hide its present owner.
        scanner.older.insert((family[1], u64::MAX));
        assert_eq!(scanner.scan().descendants(family[0]), [family[1]]);
        shell.wait().unwrap();
    }
}
