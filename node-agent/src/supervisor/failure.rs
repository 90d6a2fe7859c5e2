//! Says which process failed first, why, and what to do about it.

use crate::wire::End;
use nix::sys::signal::Signal;
use slurm_vllm_plan::vllm::log::{Weight, without_prefix};
use std::time::Duration;

/// An error older than this, in a group that went on serving, is not what ended it.
const RECENT: Duration = Duration::from_secs(60);
const MAX_CLUES: usize = 64;

/// What made the supervisor give up on a group.
#[derive(Debug, Clone, PartialEq)]
pub enum Trigger {
    Exit { launch: usize, end: End, last_line: String },
    NodeLost { launch: usize, reason: String },
    NoProgress { launch: usize, reason: String },
    NoTokens { launch: usize, reason: String },
}

#[derive(Debug, Clone)]
struct Clue {
    launch: usize,
    at: Duration,
    weight: Weight,
    line: String,
    fix: Option<&'static str>,
}

/// The error lines of one run of a group, in the order in which they came.
#[derive(Debug, Default)]
pub struct Clues(Vec<Clue>);

#[derive(Debug, PartialEq)]
pub struct Diagnosis {
    pub launch: usize,
    pub what: String,
    pub error: Option<String>,
    pub fix: Option<&'static str>,
    /// The status for the service to exit with.
    pub status: i32,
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
        self.0.retain(|clue| at - clue.at <= RECENT);
        if self.0.len() < MAX_CLUES
            || weight == Weight::Cause && self.0.iter().all(|clue| clue.weight < weight)
        {
            self.0.push(Clue { launch, at, weight, line: without_prefix(line).trim().into(), fix });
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
            Trigger::NodeLost { launch, reason } => {
                let fix = "see why with `sinfo -R`; with layout=replicas, a lost node costs only its share";
                return Diagnosis {
                    launch: *launch,
                    what: format!("was lost with its node: {reason}"),
                    error: None,
                    fix: Some(fix),
                    status: 1,
                };
            }
            Trigger::NoProgress { launch, reason } => (
                *launch,
                reason.clone(),
                Some(
                    "if it waits for other nodes, name their network with the iface option; if it is only slow, raise the timeout option",
                ),
            ),
            Trigger::NoTokens { launch, reason } => {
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
                    "ended, and the kernel killed a process on its node for lack of memory".into(),
                    Some("ask for more memory with --mem"),
                ),
                End::NotStarted(reason) => (*launch, format!("could not start: {reason}"), None),
            },
        };
        let status = match trigger {
            Trigger::Exit { end: End::Status(status @ 1..), .. } => *status,
            _ => 1,
        };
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
                what: "failed first".into(),
                error: Some(clue.line.clone()),
                fix: clue.fix,
                status,
            },
            Some(clue) if !is_own_cause || clue.weight == Weight::Cause => Diagnosis {
                launch,
                what,
                error: Some(clue.line.clone()),
                fix: clue.fix.or(fix),
                status,
            },
            _ => {
                let last_line = match trigger {
                    Trigger::Exit { last_line, .. } if !last_line.is_empty() && !is_own_cause => {
                        Some(without_prefix(last_line).to_owned())
                    }
                    _ => None,
                };
                Diagnosis { launch, what, error: last_line, fix, status }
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
