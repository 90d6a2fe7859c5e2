//! Leaves a job that has lost a node to Slurm, which requeues it only if it is still running when
//! the node is marked down.

use crate::host::os::raw;
use crate::host::slurm::{self, Config, Job};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use slurm_vllm_plan::slurm::hostlist;
use slurm_vllm_plan::values::show_duration;
use std::io::Read;
use std::os::fd::AsFd;
use std::process::Stdio;
use std::time::{Duration, Instant};

/// No event tells a task that a node answers again, so this asks.
const ASK_EVERY: Duration = Duration::from_secs(10);

/// Returns once Slurm has decided, has had the time to, or can be seen to reach the node.
pub fn wait_for_slurm(job: u32, node: &str, say: impl Fn(&str)) {
    let is_undecided = || {
        Job::show(&job.to_string()).is_ok_and(|shown| {
            let nodes = shown.field("NodeList").and_then(|list| hostlist::expand(list).ok());
            shown.may_requeue()
                && shown.field("JobState") == Some("RUNNING")
                && nodes.is_some_and(|nodes| nodes.iter().any(|other| other == node))
        })
    };
    let Some(timeout) = Config::ask()
        .and_then(Config::read)
        .ok()
        .and_then(|config| config.seconds("SlurmdTimeout"))
    else {
        return;
    };
    // Slurm looks at its nodes three times in each time-out.
    let (longest, began) = (timeout * 3 / 2 + ASK_EVERY, Instant::now());
    let mut has_said = false;
    while began.elapsed() < longest && is_undecided() {
        let next = Instant::now() + ASK_EVERY;
        if is_reached(job, node) {
            return;
        }
        if !std::mem::replace(&mut has_said, true) {
            say(&format!(
                "waiting up to {} for Slurm to give {node} up and requeue the job; with --no-requeue it would fail at once",
                show_duration(longest)
            ));
        }
        std::thread::sleep(next.saturating_duration_since(Instant::now()));
    }
}

fn is_reached(job: u32, node: &str) -> bool {
    let Ok(mut step) = slurm::step_on(job, node) else { return false };
    raw::start_tied_to_caller(
        step.args(["/bin/echo"]).stdout(Stdio::piped()).stderr(Stdio::null()),
    );
    let began = Instant::now();
    let Ok(mut srun) = step.spawn() else { return false };
    let Some(mut output) = srun.stdout.take() else { return false };
    let mut watched = [PollFd::new(output.as_fd(), PollFlags::POLLIN)];
    let has_spoken =
        poll(&mut watched, PollTimeout::try_from(ASK_EVERY).unwrap_or(PollTimeout::MAX)) == Ok(1);
    let is_reached = has_spoken && output.read_exact(&mut [0]).is_ok();
    if !is_reached {
        let _ = srun.kill();
    }
    if let Ok(status) = srun.wait() {
        slurm::log_exit(&format!("srun --nodelist {node} /bin/echo"), status, began);
    }
    is_reached
}
