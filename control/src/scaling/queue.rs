//! What Slurm says of extra jobs, in the words of `squeue` and `sbatch`.

use slurm_vllm_plan::slurm::hostlist;
use slurm_vllm_plan::values;
use std::time::Duration;

/// For `squeue --Format`.
pub const LISTING_FORMAT: &str = "JobID:|,State:|,TimeLeft:|,exit_code:|,NodeList:|,Reason:|";
/// What the script of an extra job exits with if it cannot reach its home.
pub const NO_HOME: i32 = 3;
/// What its shell exits with if the program is missing.
const NO_PROGRAM: i32 = 127;
/// `squeue` gives a job that has no limit a year from its start.
const UNLIMITED: Duration = Duration::from_secs(180 * 86_400);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Listed {
    pub job: u32,
    pub state: String,
    pub time_left: Option<Duration>,
    pub status: i32,
    pub nodes: Vec<String>,
    pub reason: String,
}

impl Listed {
    pub fn parse(line: &str) -> Option<Self> {
        let fields = Vec::from_iter(line.splitn(6, '|').map(str::trim));
        let [job, state, time_left, status, nodes, reason] = fields[..] else { return None };
        Some(Self {
            job: job.parse().ok()?,
            state: state.into(),
            time_left: values::duration(time_left).ok().filter(|left| *left < UNLIMITED),
            // As `wait` gives it.
            status: status.parse().map_or(0, |status: i32| status >> 8),
            nodes: hostlist::expand(nodes).unwrap_or_default(),
            reason: reason.trim_end_matches('|').into(),
        })
    }

    pub fn is_live(&self) -> bool {
        ["PENDING", "CONFIGURING", "RUNNING", "SUSPENDED"].contains(&self.state.as_str())
    }

    /// Whether it waits for nodes that its partition does not have.
    pub fn fits_nowhere(&self) -> bool {
        ["BadConstraints", "PartitionConfig", "PartitionNodeLimit"].contains(&self.reason.as_str())
    }

    /// How Slurm has ended it, unless it runs or its own script has failed.
    pub fn taken(&self) -> Option<&'static str> {
        match self.state.as_str() {
            "PREEMPTED" | "SUSPENDED" => Some("it was pre-empted"),
            "CANCELLED" => Some("it was cancelled"),
            "TIMEOUT" | "DEADLINE" => Some("it reached its time limit"),
            "NODE_FAIL" | "BOOT_FAIL" => Some("its node failed"),
            "COMPLETING" => Some("Slurm has ended it"),
            _ => None,
        }
    }

    /// Why it has ended without a word to its home.
    pub fn failure(&self) -> String {
        let nodes = self.nodes.join(", ");
        match self.status {
            NO_HOME => format!(
                "{nodes} cannot reach the service's host; nodes must be able to open TCP connections to it"
            ),
            NO_PROGRAM => format!("{nodes} has no slurm-vllm at the path that this host has it at"),
            status => format!("Slurm lists it as {} on {nodes}, with status {status}", self.state),
        }
    }
}

/// Why `sbatch` took no job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// The user has as many jobs as the site allows.
    Limit,
    /// The controller is away or busy. It may have taken the job all the same.
    Passing,
    Other,
}

impl Refusal {
    /// Of one that the controller itself has made.
    pub fn of(said: &str) -> Self {
        let has = |signs: &[&str]| signs.iter().any(|sign| said.contains(sign));
        match () {
            _ if has(&["SubmitJob", "MaxJobCount"]) => Self::Limit,
            _ if has(&["nodes are busy", "down, drained or reserved", "inactive or drain"]) => {
                Self::Passing
            }
            _ => Self::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_gives_the_time_the_status_and_a_reason_with_any_text() {
        let running = Listed::parse("12|RUNNING|1-03:59:07|0|n[1-2]|None|").unwrap();
        assert_eq!((running.time_left.unwrap().as_secs(), running.nodes.len()), (100_747, 2));
        assert_eq!(
            Listed::parse("12|RUNNING|4:10|0|n1|None|").unwrap().time_left.unwrap().as_secs(),
            250
        );
        let pending = Listed::parse("13|PENDING|UNLIMITED|0||ReqNodeNotAvail, a|b|").unwrap();
        assert_eq!((pending.time_left, pending.reason.as_str()), (None, "ReqNodeNotAvail, a|b"));
        assert_eq!(Listed::parse("12|RUNNING|364-23:59:58|0|n1|None|").unwrap().time_left, None);
        let failed = Listed::parse("14|FAILED|5:00|32512|n3|NonZeroExitCode|").unwrap();
        assert!(failed.taken().is_none() && failed.failure().starts_with("n3 has no slurm-vllm"));
        assert_eq!(Listed::parse("squeue: error: something"), None);
    }

    #[test]
    fn only_a_limit_on_submitted_jobs_is_one_to_wait_for() {
        let policy =
            "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)";
        let of = |reason| Refusal::of(&format!("sbatch: error: {reason}\n{policy}"));
        assert_eq!(of("QOSMaxSubmitJobPerUserLimit"), Refusal::Limit);
        assert_eq!(of("AssocMaxSubmitJobLimit"), Refusal::Limit);
        assert_eq!(of("QOSMaxWallDurationPerJobLimit"), Refusal::Other);
    }
}
