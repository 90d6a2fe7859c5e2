//! Says which process failed first, why, and what to do about it.

use crate::messages::End;
use nix::sys::signal::Signal;
use slurm_vllm_plan::vllm::log::{Weight, without_prefix};
use std::time::Duration;

/// An error older than this, in a group that went on serving, is not what ended it.
const RECENT: Duration = Duration::from_secs(60);
const MAX_CLUES: usize = 64;
const ENDPOINT_FIX: &str = "another program has the port; choose another with --port";
const INTERNAL_PORT_FIX: &str = "another program takes a port that the ranks use among themselves; unset VLLM_PORT, make any port in vLLM's other flags the job's own, or ask for --exclusive nodes";

/// What made the supervisor give up on a group.
#[derive(Debug, Clone, PartialEq)]
pub enum Trigger {
    Exit { launch: usize, end: End, last_line: String },
    NodeLost { launch: usize },
    NoProgress { launch: usize, reason: String },
    NoTokens { launch: usize, rank: Option<usize>, reason: String },
}

/// Whom a report names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Culprit {
    Launch,
    /// One of the group's instances.
    Rank(usize),
    /// The group as a whole, since nothing tells which of its ranks is at fault.
    Server,
    Node,
}

#[derive(Debug, Clone)]
struct Clue {
    launch: usize,
    at: Duration,
    weight: Weight,
    line: String,
    fix: Option<&'static str>,
    is_port_race: bool,
}

/// The error lines of one run of a group, in the order in which they came.
#[derive(Debug, Default)]
pub struct Clues(Vec<Clue>);

#[derive(Debug, Clone, PartialEq)]
pub struct Diagnosis {
    pub launch: usize,
    pub culprit: Culprit,
    pub what: String,
    pub error: Option<String>,
    pub fix: Option<&'static str>,
    /// The status for the service to exit with.
    pub status: i32,
    /// Whether it lost an internal port to another process, so that a new try may work.
    pub is_port_race: bool,
}

impl Diagnosis {
    /// Whether a report of it would only repeat that of `other`.
    pub fn repeats(&self, other: &Self) -> bool {
        let words =
            |found: &Self| found.error.as_ref().map(|line| line.replace(char::is_numeric, ""));
        self.what == other.what && self.fix == other.fix && words(self) == words(other)
    }
}

impl Clues {
    pub fn add(
        &mut self,
        launch: usize,
        at: Duration,
        weight: Weight,
        line: &str,
        fix: Option<&'static str>,
    ) {
        self.push(Clue { launch, at, weight, line: line.into(), fix, is_port_race: false });
    }

    pub fn add_taken_port(&mut self, launch: usize, at: Duration, line: &str, is_endpoint: bool) {
        let fix = Some(if is_endpoint { ENDPOINT_FIX } else { INTERNAL_PORT_FIX });
        let (weight, line) = (Weight::Cause, line.into());
        self.push(Clue { launch, at, weight, line, fix, is_port_race: !is_endpoint });
    }

    /// A run that serves has all the ports that it needs, whatever it said on the way.
    pub fn forget_port_races(&mut self) {
        self.0.retain(|clue| !clue.is_port_race);
    }

    fn push(&mut self, new: Clue) {
        let Clue { at, weight, .. } = new;
        self.0.retain(|clue| at - clue.at <= RECENT);
        if self.0.len() < MAX_CLUES
            || weight == Weight::Cause && self.0.iter().all(|clue| clue.weight < weight)
        {
            self.0.push(Clue { line: without_prefix(&new.line).trim().into(), ..new });
        }
    }

    /// The first of the best lines, among those that pass `filter`.
    fn best(&self, failed_at: Duration, filter: impl Fn(&Clue) -> bool) -> Option<&Clue> {
        let recent = self
            .0
            .iter()
            .filter(|clue| failed_at.saturating_sub(clue.at) <= RECENT && filter(clue));
        recent.min_by_key(|clue| std::cmp::Reverse(clue.weight))
    }

    pub fn any(&self, now: Duration) -> bool {
        self.best(now, |_| true).is_some()
    }

    /// How well the launch's own lines explain a failure.
    pub fn weight(&self, launch: usize, failed_at: Duration) -> Option<Weight> {
        self.best(failed_at, |clue| clue.launch == launch).map(|clue| clue.weight)
    }

    pub fn diagnose(&self, trigger: &Trigger, failed_at: Duration) -> Diagnosis {
        let (launch, what, fix) = match trigger {
            Trigger::NodeLost { launch } => (*launch, "was lost with its node".into(), None),
            Trigger::NoProgress { launch, reason } => (
                *launch,
                reason.clone(),
                Some(
                    "if it waits for other nodes, name their network with the iface option; if it is only slow, raise the timeout option",
                ),
            ),
            Trigger::NoTokens { launch, reason, .. } => {
                (*launch, format!("does not serve: {reason}"), None)
            }
            Trigger::Exit { launch, end, .. } => match end {
                End::Status(status) => (*launch, format!("exited with status {status}"), None),
                End::Signal(number) => {
                    let name = Signal::try_from(*number).map_or("a signal", Signal::as_str);
                    (*launch, format!("was killed by {name}"), None)
                }
                End::OutOfMemory => (
                    *launch,
                    "ended, and the kernel killed one of the service's processes on its node for lack of memory".into(),
                    Some("ask for more memory with --mem"),
                ),
                End::NotStarted(reason) => (*launch, format!("could not start: {reason}"), None),
            },
        };
        let status = match trigger {
            Trigger::Exit { end: End::Status(status @ 1..), .. } => *status,
            _ => 1,
        };
        let culprit = match trigger {
            Trigger::NodeLost { .. } => Culprit::Node,
            Trigger::NoTokens { rank, .. } => rank.map_or(Culprit::Server, Culprit::Rank),
            Trigger::Exit { .. } | Trigger::NoProgress { .. } => Culprit::Launch,
        };
        let plain =
            Diagnosis { launch, culprit, what, error: None, fix, status, is_port_race: false };
        if culprit == Culprit::Node {
            return plain;
        }
        // A killed process is its own cause. Otherwise a rank that has printed a real error came
        // before one that only noticed, even if that one was quicker to exit.
        let is_own_cause = matches!(
            trigger,
            Trigger::Exit { end: End::Signal(_) | End::OutOfMemory | End::NotStarted(_), .. }
        );
        let own = self.best(failed_at, |clue| clue.launch == launch);
        let other = self.best(failed_at, |clue| {
            !is_own_cause
                && clue.weight >= Weight::Unknown
                && (clue.at <= failed_at || clue.weight == Weight::Cause)
        });
        match other.filter(|other| other.launch != launch).or(own) {
            Some(clue) if clue.launch != launch => Diagnosis {
                launch: clue.launch,
                culprit: Culprit::Launch,
                what: "failed first".into(),
                error: Some(clue.line.clone()),
                fix: clue.fix,
                is_port_race: clue.is_port_race,
                status,
            },
            Some(clue) if !is_own_cause || clue.weight == Weight::Cause => Diagnosis {
                error: Some(clue.line.clone()),
                fix: clue.fix.or(fix),
                is_port_race: clue.is_port_race,
                ..plain
            },
            _ => {
                let last_line = match trigger {
                    Trigger::Exit { last_line, .. } if !last_line.is_empty() && !is_own_cause => {
                        Some(without_prefix(last_line).to_owned())
                    }
                    _ => None,
                };
                Diagnosis { error: last_line, ..plain }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn exit(launch: usize, end: End) -> Trigger {
        Trigger::Exit { launch, end, last_line: "bye".into() }
    }

    #[test]
    fn a_rank_with_a_real_error_is_blamed_before_one_that_exited_sooner() {
        let mut clues = Clues::default();
        clues.add(0, at(5), Weight::Link, "Connection closed by peer", None);
        clues.add(1, at(6), Weight::Cause, "CUDA out of memory", Some("raise tp"));
        let found = clues.diagnose(&exit(0, End::Status(1)), at(5));
        assert_eq!(
            (found.launch, found.error.unwrap().as_str(), found.fix),
            (1, "CUDA out of memory", Some("raise tp"))
        );
    }

    #[test]
    fn old_errors_and_the_complaints_of_survivors_are_not_the_cause() {
        let mut clues = Clues::default();
        clues.add(0, at(5), Weight::Unknown, "ValueError: a bad request", None);
        assert_eq!(clues.diagnose(&exit(1, End::Status(0)), at(500)).error.unwrap(), "bye");
        clues.add(0, at(500), Weight::Unknown, "RuntimeError: peer gone", None);
        let killed = clues.diagnose(&exit(1, End::Signal(9)), at(500));
        assert_eq!(
            (killed.launch, killed.what.as_str(), killed.error),
            (1, "was killed by SIGKILL", None)
        );
    }

    #[test]
    fn the_kernels_kill_is_named_with_its_fix() {
        let found = Clues::default().diagnose(&exit(0, End::OutOfMemory), at(1));
        assert!(found.what.contains("lack of memory") && found.fix.unwrap().contains("--mem"));
    }
}
