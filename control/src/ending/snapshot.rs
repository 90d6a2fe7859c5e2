//! What a script's processes are doing, at one moment.

use std::collections::BTreeSet;
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// It waits for a child or reads a pipe, and so does only what others make it do.
    Relaying,
    /// A supervisor, or a daemon that only serves the script, such as those of its own Ray.
    Daemon,
    /// It has read a server's log to the end, and waits for more.
    FollowingLog,
    /// It sleeps for at least `left` more, and fell asleep at most `since` ago.
    Asleep { left: Duration, since: Duration },
    /// Only a signal can wake it.
    Paused,
    /// Anything else, including whatever cannot be seen.
    Busy,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Process {
    pub id: i32,
    pub parent: i32,
    pub activity: Activity,
    /// Its own CPU time, and that of the children that it has waited for.
    pub cpu: Duration,
    pub children_cpu: Duration,
    /// Grows with each child that it has waited for, however brief.
    pub children_faults: u64,
    /// How often it has gone to sleep.
    pub sleeps: u64,
    /// Whether it is the script's last command, so that nothing would follow its end.
    pub is_last_command: bool,
}

/// A sign that somebody still tries to reach a dead service.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Attempt {
    /// This process of the script is connecting to its endpoint.
    By(i32),
    /// Some process read its log again. Or it ran on another node, and some process of this node
    /// was refused a connection.
    Anonymous,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// Parents come before their children.
    pub processes: Vec<Process>,
    /// How many connections this node has been refused since it booted.
    pub refusals: u64,
    pub attempt: Option<Attempt>,
    /// Until the job's time limit, if it has one.
    pub time_left: Option<Duration>,
}

impl Snapshot {
    /// The ids of a process and of its ancestors.
    pub(super) fn lineage(&self, id: i32) -> BTreeSet<i32> {
        let mut lineage = BTreeSet::new();
        let mut next = id;
        while let Some(process) = self.processes.iter().find(|process| process.id == next) {
            if !lineage.insert(next) {
                break;
            }
            next = process.parent;
        }
        lineage
    }

    /// Those that will do something by themselves within `horizon`.
    pub(super) fn active(&self, horizon: Duration) -> Vec<&Process> {
        let is_active = |process: &&Process| match process.activity {
            Activity::Busy => true,
            Activity::Asleep { left, .. } => left < horizon,
            _ => false,
        };
        self.processes.iter().filter(is_active).collect()
    }

    pub(super) fn own_cpu(&self, ids: &BTreeSet<i32>) -> Duration {
        let chosen = self.processes.iter().filter(|process| ids.contains(&process.id));
        chosen.map(|process| process.cpu).sum()
    }

    pub(super) fn all_cpu(&self) -> Duration {
        let own = self.processes.iter().filter(|process| process.activity != Activity::Daemon);
        own.map(|process| process.cpu + process.children_cpu).sum()
    }
}

/// The second of two looks in a row. A shell that has run a command between them is busy, even if
/// each look found it waiting.
pub fn with_stirring_as_busy(first: &[Process], mut second: Vec<Process>) -> Vec<Process> {
    for process in second.iter_mut().filter(|process| process.activity == Activity::Relaying) {
        let before = first.iter().find(|before| before.id == process.id);
        if before.is_none_or(|before| before.children_faults != process.children_faults) {
            process.activity = Activity::Busy;
        }
    }
    second
}

/// Whether the command `words` is the last line of `script`, and no other line.
pub fn is_last_command(script: &str, words: &[String]) -> bool {
    let is_it = |line: &Vec<String>| line.strip_prefix(&["exec".into()]).unwrap_or(line) == words;
    let lines = script.lines().map(|line| shell_words::split(line).unwrap_or(vec![line.into()]));
    let mut commands = lines.filter(|line| !line.is_empty()).skip_while(|line| !is_it(line));
    commands.next().is_some()
        && commands.next().is_none()
        && script.matches(&words.join(" ")).count() == 1
}
