//! Requeues or ends a job whose script was lost with its node. Under `--no-kill`, Slurm leaves such a job
//! running on its other nodes, with nothing to do, until its time limit.

use crate::host::os::env;
use crate::host::slurm::{self, Job};
use slurm_vllm_plan::slurm::hostlist;
use std::io::Write;
use std::time::Duration;
use tokio::task::spawn_blocking;

/// The commands that this runs, which are children of the agent but no launch's.
pub const COMMANDS: [&str; 2] = ["scontrol", "scancel"];
/// No event tells a task that Slurm has given a node up, so this asks, ever less often.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Keeps asking, also after Slurm could not be reached: it may be this node that is cut off.
pub async fn watch(job: u32) {
    loop {
        cancel_once_script_is_lost(job).await;
        tokio::time::sleep(LONGEST_PAUSE).await;
    }
}

/// Returns once the job is ending, has no script, or Slurm cannot be reached from here.
pub async fn cancel_once_script_is_lost(job: u32) {
    let mut pause = FIRST_PAUSE;
    while let Ok(Ok(shown)) = spawn_blocking(move || Job::show(&job.to_string())).await {
        let is_batch = shown.field("BatchFlag").is_some_and(|flag| flag != "0");
        let nodes = shown.field("NodeList").and_then(|list| hostlist::expand(list).ok());
        let Some((script_node, nodes)) = shown.field("BatchHost").zip(nodes) else { return };
        if shown.is_over() || !is_batch {
            return;
        }
        if !nodes.iter().any(|node| node == script_node) {
            let may_requeue = shown.may_requeue();
            let words = match may_requeue {
                true => format!(
                    "the script was lost with its node {script_node}, so the job is requeued"
                ),
                false => format!(
                    "error: the script was lost with its node {script_node}, so the job is cancelled\n  \
                     fix: see why with `sinfo -R`, and submit it again"
                ),
            };
            let output = shown.field("StdOut").map(env::path).unwrap_or_default();
            // The output's file system may be what failed, and must not hold the cancel up.
            let telling = spawn_blocking(move || {
                let mut file = std::fs::OpenOptions::new().append(true).open(output)?;
                file.write_all(crate::host::labelled(&words).as_bytes())
            });
            let _ = tokio::time::timeout(FIRST_PAUSE, telling).await;
            let cancel = move || match may_requeue {
                true => slurm::query("scontrol", &["requeue", &job.to_string()])?.answer(),
                false => slurm::query("scancel", &[&job.to_string()])?.answer(),
            };
            if let Ok(Ok(_)) = spawn_blocking(cancel).await {
                return;
            }
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 3 / 2).min(LONGEST_PAUSE);
    }
}
