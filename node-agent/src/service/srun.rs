//! The Slurm steps that start one agent on each node.

use super::console::Console;
use super::{Events, Service};
use crate::channel;
use crate::host::briefing::Briefing;
use crate::host::os::{self, raw};
use crate::host::slurm::{self, Config, Job};
use crate::invocation::call::Call;
use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slurm_vllm_control::service::Event;
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::runtime::pyxis;
use slurm_vllm_plan::service::Host;
use slurm_vllm_plan::slurm::{hostlist, records};
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// Constant lines, so that srun's own has no "vllm" in it: `pkill -f vllm` would match, and a
/// signal to srun kills every agent before it can clear up.
const START_AGENT: &str = "exec \"$SLURM_VLLM_PROGRAM\" agent";
const START_ANCHOR: &str = "exec \"$SLURM_VLLM_PROGRAM\" anchor";
const OUR_LABEL: &str = "slurm-vllm: ";
const OUR_ERROR: &str = "slurm-vllm: error: ";
const END_TIME: Duration = Duration::from_secs(2);

/// What the job and the site mean for a step of ours.
#[derive(Debug, Clone, Default)]
pub struct StepShape {
    /// The fewest GPUs that the job has on any node.
    pub fewest_gpus: u32,
    /// A step that names its GPUs gets nothing else of the job's, unless it names that too.
    other_gres: Vec<String>,
    /// Whether Slurm signals all of a step's descendants; see `agent/anchor.rs`.
    needs_anchor: bool,
}

impl StepShape {
    pub fn of(job: &Job, config: &Config) -> Result<Self> {
        Ok(Self {
            fewest_gpus: job.holdings()?.iter().map(|holding| holding.gpus).min().unwrap_or(0),
            other_gres: job.other_gres(),
            needs_anchor: config
                .get("ProctrackType")
                .is_some_and(|tracker| tracker.ends_with("linuxproc") || tracker.ends_with("pgid")),
        })
    }

    /// Nothing, unless the server's container is a step; then as [`Self::flags_by_gpus`].
    pub fn flags_for_container(
        &self,
        call: &Call,
        hosts: &[Host],
    ) -> Result<BTreeMap<u32, Vec<String>>> {
        match call.container.as_ref().is_some_and(|it| pyxis::is_step(&it.start)) {
            true => self.flags_by_gpus(hosts),
            false => Ok(BTreeMap::new()),
        }
    }

    /// The GRES flags that give a step on one of `hosts` all of its GPUs, by their number.
    fn flags_by_gpus(&self, hosts: &[Host]) -> Result<BTreeMap<u32, Vec<String>>> {
        let gpus = BTreeMap::from_iter(hosts.iter().map(|host| (&host.name, host.gpus)));
        let steps = self.divide(hosts, slurm::release)?;
        Ok(steps.into_iter().map(|(nodes, flags)| (gpus[&nodes[0]], flags)).collect())
    }

    /// The nodes and the GRES flags of each step. A step copies the job's request and not its
    /// allocation, so the count is named. Before 23.11, `--gres` is refused above the job's smallest
    /// count, and `--gpus` gives the right number to one node only.
    fn divide(
        &self,
        hosts: &[Host],
        release: impl Fn() -> Result<(u32, u32)>,
    ) -> Result<Vec<(Vec<String>, Vec<String>)>> {
        let mut by_count: BTreeMap<u32, Vec<String>> = BTreeMap::new();
        for host in hosts {
            by_count.entry(host.gpus).or_default().push(host.name.clone());
        }
        let one_by_one =
            hosts.iter().any(|host| host.gpus > self.fewest_gpus) && release()? < (23, 11);
        let gres = |gpus: Option<u32>| {
            let gpus =
                gpus.filter(|gpus| *gpus > 0 && !records::is_part_of_a_gpu(&self.other_gres));
            let entries: Vec<String> = gpus
                .map(|gpus| format!("gpu:{gpus}"))
                .into_iter()
                .chain(self.other_gres.clone())
                .collect();
            (!entries.is_empty()).then(|| format!("--gres={}", entries.join(",")))
        };
        let mut steps = Vec::new();
        for (gpus, names) in by_count {
            if one_by_one && gpus > self.fewest_gpus {
                let flags: Vec<String> =
                    [format!("--gpus={gpus}")].into_iter().chain(gres(None)).collect();
                steps.extend(names.into_iter().map(|name| (vec![name], flags.clone())));
            } else {
                steps.push((names, vec![gres(Some(gpus)).unwrap_or("--gres=none".into())]));
            }
        }
        Ok(steps)
    }
}

/// The GRES flags that give a step on this node all of the job's GPUs here.
pub fn own_step_flags() -> Result<Vec<String>> {
    let (id, name) = slurm::own_job().zip(slurm::own_node()).context("this is not a job's node")?;
    let Briefing { job, config, .. } =
        Briefing::from_wrapper(id).map_or_else(|| Briefing::ask(id), Ok)?;
    let holdings = job.holdings()?;
    let held = records::by_node(&holdings)?.into_iter().find(|(node, _)| *node == name);
    let host = Host { name, gpus: held.map_or(0, |(_, held)| held.gpus), memory_mb: 0 };
    Ok(StepShape::of(&job, &config)?.flags_by_gpus(&[host])?.into_values().flatten().collect())
}

/// Each step's `srun`, while one runs, and the task that follows it.
pub struct Steps(Vec<(watch::Receiver<Option<Pid>>, JoinHandle<()>)>);

impl Steps {
    pub fn start(
        service: &Service,
        (job, shape): (u32, &StepShape),
        hosts: &BTreeMap<NodeId, Host>,
        supervisor: &str,
    ) -> Result<Self> {
        let mut steps = Vec::new();
        let ids = BTreeMap::from_iter(hosts.iter().map(|(id, host)| (&host.name, *id)));
        for (nodes, gres) in
            shape.divide(&Vec::from_iter(hosts.values().cloned()), slurm::release)?
        {
            let mut srun = slurm::own_step(job)?;
            srun.args([
                format!("--nodes={}", nodes.len()),
                format!("--ntasks={}", nodes.len()),
                format!("--nodelist={}", nodes.join(",")),
                format!("--job-name={}", slurm::AGENTS_STEP),
            ]);
            srun.args(gres).args([
                "--kill-on-bad-exit=0",
                "--wait=0",
                "--no-kill",
                "/bin/sh",
                "-c",
            ]);
            srun.arg(if shape.needs_anchor { START_ANCHOR } else { START_AGENT });
            srun.env(names::PROGRAM, os::own_path()?)
                .env(channel::SECRET, service.secret.expose())
                .env(channel::SUPERVISOR, supervisor);
            // It must hold none of the script's pipes, nor get its terminal's or its group's signals.
            raw::start_in_new_session(srun.stdout(Stdio::null()).stderr(Stdio::piped()));
            let (pid, watched) = watch::channel(None);
            let nodes = nodes.iter().map(|name| (name.clone(), ids[name])).collect();
            steps.push((
                watched,
                tokio::spawn(follow(
                    srun.into(),
                    job,
                    nodes,
                    pid,
                    service.events.clone(),
                    service.console.clone(),
                )),
            ));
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
                let Some(pid) = *pid.borrow() else {
                    following.abort();
                    continue;
                };
                if tokio::time::timeout_at(deadline, following).await.is_err() {
                    let _ = kill(pid, signal);
                }
            }
        }
    }
}

/// Runs `srun`, and again for as long as it cannot reach the controller. The start's own time-out
/// ends that.
async fn follow(
    mut srun: Command,
    job: u32,
    nodes: BTreeMap<String, NodeId>,
    pid: watch::Sender<Option<Pid>>,
    events: Events,
    console: Console,
) {
    let mut pause = slurm::FIRST_PAUSE;
    loop {
        let mut child = match srun.spawn() {
            Ok(child) => child,
            Err(error) => {
                let line = format!("cannot run srun: {error}");
                break events.send(Event::SrunSaid { job, line, failed: Vec::new() });
            }
        };
        pid.send_replace(child.id().map(|id| Pid::from_raw(id as i32)));
        let mut never_began = false;
        if let Some(errors) = child.stderr.take() {
            let mut lines = BufReader::new(errors).split(b'\n');
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = text::from_bytes(&line);
                // The agents' log is for the user. An agent's last error explains why it is missing.
                if line.starts_with(OUR_LABEL) && !line.starts_with(OUR_ERROR) {
                    console.forward(true, &(line + "\n"));
                    continue;
                }
                let is_at_start = ["Unable to confirm allocation", "Unable to create step"]
                    .iter()
                    .any(|what| line.contains(what));
                // Our step asks for no memory. A restarted controller says this until the nodes
                // have registered.
                let is_too_soon = line.contains("Memory required by task is not available");
                never_began |= is_at_start && (slurm::is_passing(&line) || is_too_soon);
                let failed =
                    failed_hosts(&line).into_iter().filter_map(|it| nodes.get(&it).copied());
                let (failed, line) = (failed.collect(), line.replacen(OUR_ERROR, "", 1));
                events.send(Event::SrunSaid { job, line, failed });
            }
        }
        let _ = child.wait().await;
        pid.send_replace(None);
        if !never_began {
            break;
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 3 / 2).min(slurm::LONGEST_PAUSE);
    }
    events.send(Event::SrunEnded(nodes.into_values().collect()));
}

/// The hosts on which, by a line of srun's, a task has failed or could not start.
fn failed_hosts(line: &str) -> Vec<String> {
    let named = line.strip_prefix("srun: error: ").and_then(|error| {
        let after = |words| Some(error.split_once(words)?.1.split(':').next()?.trim());
        let exited = error.split_once(": task").map(|(hosts, _)| hosts);
        after("failed on node ").or(after("Node failure on ")).or(exited)
    });
    named.and_then(|hosts| hostlist::expand(hosts).ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(counts: &[u32], other_gres: &[&str], release: (u32, u32)) -> Vec<String> {
        let host =
            |(at, gpus): (usize, &u32)| Host { name: format!("n{at}"), gpus: *gpus, memory_mb: 0 };
        let hosts: Vec<Host> = counts.iter().enumerate().map(host).collect();
        let other_gres = other_gres.iter().map(|entry| entry.to_string()).collect();
        let shape = StepShape {
            fewest_gpus: *counts.iter().min().unwrap(),
            other_gres,
            needs_anchor: false,
        };
        let steps = shape.divide(&hosts, || Ok(release)).unwrap();
        steps
            .into_iter()
            .map(|(nodes, flags)| format!("{} {}", nodes.join(","), flags.join(" ")))
            .collect()
    }

    #[test]
    fn nodes_with_the_same_count_share_a_step_where_slurm_allows() {
        assert_eq!(steps(&[4, 4], &[], (22, 5)), ["n0,n1 --gres=gpu:4"]);
        assert_eq!(steps(&[5, 1, 5], &[], (24, 11)), ["n1 --gres=gpu:1", "n0,n2 --gres=gpu:5"]);
        assert_eq!(
            steps(&[5, 1, 5], &[], (22, 5)),
            ["n1 --gres=gpu:1", "n0 --gpus=5", "n2 --gpus=5"]
        );
    }

    #[test]
    fn sruns_errors_name_the_nodes_without_an_agent() {
        for (line, expected) in [
            ("srun: error: n2: task 1: Exited with exit code 127", "n2"),
            ("srun: error: n[2-3]: tasks 1-2: Killed", "n2 n3"),
            ("srun: error: Task launch for StepId=7.0 failed on node n4: Connection refused", "n4"),
            ("srun: error: Node failure on n5", "n5"),
            ("srun: error: Unable to create step for job 7: Requested nodes are busy", ""),
            ("/bin/sh: n2: task not found", ""),
        ] {
            assert_eq!(failed_hosts(line).join(" "), expected, "{line}");
        }
    }

    #[test]
    fn a_step_keeps_the_jobs_other_resources() {
        assert_eq!(
            steps(&[2, 1], &["nic:1"], (22, 5)),
            ["n1 --gres=gpu:1,nic:1", "n0 --gpus=2 --gres=nic:1"]
        );
        assert_eq!(steps(&[1], &["shard:4"], (22, 5)), ["n0 --gres=shard:4"]);
    }
}
