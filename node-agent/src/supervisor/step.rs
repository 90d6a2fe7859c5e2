//! The Slurm steps that start one agent on each node.

use super::{Event, Events};
use crate::os::{self, raw};
use crate::slurm;
use crate::wire::{self, auth::Secret};
use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinHandle;

/// A constant line, so that srun's own has no "vllm" in it: `pkill -f vllm` would match, and a
/// signal to srun kills every agent before it can clear up.
const START_AGENT: [&str; 3] = ["/bin/sh", "-c", "exec \"$SLURM_VLLM_PROGRAM\" agent"];
const END_TIME: Duration = Duration::from_secs(2);

/// A node of the job, with the job's share of it.
#[derive(Debug, Clone)]
pub struct Host {
    pub name: String,
    pub gpus: u32,
    pub memory_mb: u64,
}

pub struct Steps(Vec<(Pid, JoinHandle<()>)>);

/// The nodes and the GPU flag of each step. A step copies the job's request and not its
/// allocation, so the count is named. Before 23.11, `--gres` is refused above the job's smallest
/// count, and `--gpus` gives the right number to one node only.
fn divide(
    hosts: &[Host],
    smallest: u32,
    release: impl Fn() -> Result<(u32, u32)>,
) -> Result<Vec<(Vec<&str>, String)>> {
    let mut by_count: BTreeMap<u32, Vec<&str>> = BTreeMap::new();
    for host in hosts {
        by_count.entry(host.gpus).or_default().push(&host.name);
    }
    let one_by_one = hosts.iter().any(|host| host.gpus > smallest) && release()? < (23, 11);
    let mut steps = Vec::new();
    for (gpus, names) in by_count {
        match gpus {
            0 => steps.push((names, "--gres=none".into())),
            _ if one_by_one && gpus > smallest => {
                steps.extend(names.into_iter().map(|name| (vec![name], format!("--gpus={gpus}"))))
            }
            _ => steps.push((names, format!("--gres=gpu:{gpus}"))),
        }
    }
    Ok(steps)
}

impl Steps {
    /// `smallest` is the fewest GPUs that the job has on any of its nodes.
    pub fn start(
        job: u32,
        hosts: &[Host],
        smallest: u32,
        supervisor: &[SocketAddr],
        secret: &Secret,
        events: &Events,
    ) -> Result<Self> {
        let addresses: Vec<String> = supervisor.iter().map(SocketAddr::to_string).collect();
        let mut steps = Vec::new();
        for (nodes, gpus) in divide(hosts, smallest, slurm::release)? {
            let mut srun = slurm::own_step(job)?;
            srun.args([
                format!("--nodes={}", nodes.len()),
                format!("--ntasks={}", nodes.len()),
                format!("--nodelist={}", nodes.join(",")),
                gpus,
            ]);
            srun.args(["--job-name=engines", "--kill-on-bad-exit=0", "--wait=0", "--no-kill"])
                .args(START_AGENT);
            srun.env(names::PROGRAM, os::own_path()?)
                .env(wire::SECRET, secret.expose())
                .env(wire::SUPERVISOR, addresses.join(","));
            // It must hold none of the script's pipes, nor get its terminal's or its group's signals.
            raw::start_in_new_session(srun.stdout(Stdio::null()).stderr(Stdio::piped()));
            let mut child =
                tokio::process::Command::from(srun).spawn().context("cannot run srun")?;
            let pid = Pid::from_raw(child.id().context("srun has no id")? as i32);
            let mut lines =
                BufReader::new(child.stderr.take().context("srun has no pipe")?).split(b'\n');
            let (events, nodes) = (events.clone(), nodes.into_iter().map(String::from).collect());
            let following = tokio::spawn(async move {
                while let Ok(Some(line)) = lines.next_segment().await {
                    let _ = events.send(Event::StepSaid(text::from_bytes(&line)));
                }
                let _ = child.wait().await;
                let _ = events.send(Event::StepEnded(nodes));
            });
            steps.push((pid, following));
        }
        Ok(Self(steps))
    }

    /// Waits for the steps, whose agents have been dismissed; one that lingers is cancelled.
    pub async fn finish(mut self, patience: Duration) {
        let rounds = [
            (Duration::ZERO, Signal::SIGCONT),
            (patience, Signal::SIGTERM),
            (END_TIME, Signal::SIGKILL),
        ];
        for (wait, signal) in rounds {
            let deadline = tokio::time::Instant::now() + wait;
            for (pid, following) in
                self.0.iter_mut().filter(|(_, following)| !following.is_finished())
            {
                if tokio::time::timeout_at(deadline, following).await.is_err() {
                    let _ = kill(*pid, signal);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(counts: &[u32], release: (u32, u32)) -> Vec<String> {
        let host =
            |(at, gpus): (usize, &u32)| Host { name: format!("n{at}"), gpus: *gpus, memory_mb: 0 };
        let hosts: Vec<Host> = counts.iter().enumerate().map(host).collect();
        let steps = divide(&hosts, *counts.iter().min().unwrap(), || Ok(release)).unwrap();
        steps.into_iter().map(|(nodes, flag)| format!("{} {flag}", nodes.join(","))).collect()
    }

    #[test]
    fn nodes_with_the_same_count_share_a_step_where_slurm_allows() {
        assert_eq!(steps(&[4, 4], (22, 5)), ["n0,n1 --gres=gpu:4"]);
        assert_eq!(steps(&[5, 1, 5], (24, 11)), ["n1 --gres=gpu:1", "n0,n2 --gres=gpu:5"]);
        assert_eq!(steps(&[5, 1, 5], (22, 5)), ["n1 --gres=gpu:1", "n0 --gpus=5", "n2 --gpus=5"]);
    }
}
