//! Follows the job's state files, which tell a batch script's wrapper of services in other steps,
//! and of GPUs that were added and that nothing uses. Shared storage sends no events and may hang,
//! so a thread looks again and again.

use crate::host::os::processes::{self, Tree};
use crate::host::os::{self, env};
use crate::host::record;
use crate::host::say;
use crate::host::slurm;
use nix::unistd::Pid;
use slurm_vllm_control::ending::{Address, StepService};
use slurm_vllm_control::record::Record;
use slurm_vllm_plan::slurm::{hostlist, records};
use slurm_vllm_plan::text::count;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// For the script to start its first server, or a further one.
const SETTLING: Duration = Duration::from_secs(8);
/// A script's `LLM` comes only after its import of vLLM, which may take this long.
const IMPORT_TIME: Duration = Duration::from_secs(120);
const LAST_LOOK_TIME: Duration = Duration::from_secs(2);

/// What sizing added on one node.
pub struct Added {
    pub node: String,
    pub gpus: u32,
    /// The GPUs that the script asked for there.
    pub own: u32,
}

pub struct StateFiles {
    records: mpsc::Receiver<Vec<Record>>,
    stop: Option<mpsc::Sender<()>>,
}

impl StateFiles {
    pub fn follow(job: u32, folder: PathBuf, mut added: Vec<Added>) -> Self {
        let ((found, records), (stop, stopped)) = (mpsc::channel(), mpsc::channel::<()>());
        std::thread::spawn(move || {
            let began = Instant::now();
            let (mut used, mut settled_at) = (Vec::new(), Some(began + SETTLING));
            loop {
                let is_last =
                    stopped.recv_timeout(LOOK_EVERY) != Err(mpsc::RecvTimeoutError::Timeout);
                let mut all: Vec<Record> = record::paths(job, &folder)
                    .filter_map(|path| record::read(&path).ok())
                    .collect();
                all.retain(|record| record.requeues == slurm::requeues());
                all.sort_by_key(|record| record.started);
                let live: Vec<&Record> =
                    all.iter().filter(|record| !record.state.is_over()).collect();
                let now_used = gpus_in_use(&live, &added);
                // A service that is not yet placed may still take the GPUs. One that has ended gets
                // a warning of its own.
                let is_open = live.iter().any(|record| record.ranks.is_empty())
                    || (live.is_empty() && !all.is_empty());
                let is_due = settled_at.is_some_and(|at| Instant::now() >= at);
                let is_early = is_due && all.is_empty() && began.elapsed() < IMPORT_TIME;
                let is_open = is_open || is_early && imports_vllm();
                if is_open || (std::mem::replace(&mut used, now_used) != used && !live.is_empty()) {
                    settled_at = Some(Instant::now() + SETTLING);
                } else if !is_last && settled_at.take_if(|at| Instant::now() >= *at).is_some() {
                    let stepped_on = nodes_with_steps(job, &added);
                    let idle = added
                        .iter()
                        .zip(&used)
                        .filter(|(added, _)| !stepped_on.contains(&added.node))
                        .filter(|(added, _)| !is_missed(&live, &added.node));
                    if let Some(line) = name_idle(idle, !live.is_empty()) {
                        say(&line);
                        // Once is enough for a script that serves one model after another.
                        added.retain(|_| live.is_empty());
                    }
                }
                if found.send(all).is_err() || is_last {
                    return;
                }
            }
        });
        Self { records, stop: Some(stop) }
    }

    /// The services in other steps, if the files have been read since the last call.
    pub fn latest(&self) -> Vec<StepService> {
        in_steps(self.records.try_iter().last().unwrap_or_default())
    }

    /// Those services as they are now, if the storage answers.
    pub fn finish(&mut self) -> Vec<StepService> {
        self.stop = None;
        let last = std::iter::from_fn(|| self.records.recv_timeout(LAST_LOOK_TIME).ok()).last();
        in_steps(last.unwrap_or_default())
    }
}

/// The Python hook opens this file when a program begins to import vLLM.
fn imports_vllm() -> bool {
    let mut files =
        Tree::now().descendants(Pid::this()).into_iter().flat_map(processes::open_files);
    files.any(|file| file.target.ends_with("slurm_vllm_offline/__init__.py"))
}

fn in_steps(records: Vec<Record>) -> Vec<StepService> {
    let service = |record: Record| StepService {
        address: match record.port {
            _ if record.host != os::host_name() => Address::OtherNode,
            Some(port) => Address::Port(port),
            None => Address::Unknown,
        },
        name: record.name,
        started: record.started,
        outcome: record.outcome,
    };
    records.into_iter().filter(|record| record.step.is_some()).map(service).collect()
}

fn gpus_in_use(live: &[&Record], added: &[Added]) -> Vec<u32> {
    let on = |node: &str| {
        let places = live.iter().flat_map(|record| record.home_places());
        let gpus = places.filter(|place| place.node == node).flat_map(|place| &place.gpus);
        gpus.collect::<std::collections::BTreeSet<_>>().len() as u32
    };
    added.iter().map(|added| on(&added.node)).collect()
}

/// Whether a service has instances for the node, and holds none of its GPUs yet. The node is then
/// late or lost, which the service reports by itself.
fn is_missed(live: &[&Record], node: &str) -> bool {
    let mut places = live.iter().flat_map(|record| record.home_places());
    places.any(|place| place.node == node && place.gpus.is_empty())
}

/// The nodes on which the script runs steps of its own, which may be using the GPUs there.
fn nodes_with_steps(job: u32, added: &[Added]) -> Vec<String> {
    if added.is_empty() {
        return Vec::new();
    }
    let shown = slurm::query("scontrol", &["--oneliner", "show", "step", &job.to_string()])
        .map(slurm::Query::output);
    let is_the_scripts = |step: &&str| {
        !["batch", "extern", slurm::AGENTS_STEP]
            .contains(&records::field(step, "Name").unwrap_or(""))
    };
    let own = env::get("SLURMD_NODENAME");
    let shown = shown.unwrap_or_default();
    let lists =
        shown.lines().filter(is_the_scripts).filter_map(|step| records::field(step, "NodeList"));
    // On the script's node, its steps see only the GPUs that it asked for.
    let is_narrowed = |node: &String| {
        Some(node) == own.as_ref() && added.iter().any(|added| added.node == *node && added.own > 0)
    };
    lists
        .flat_map(|list| hostlist::expand(list).unwrap_or_default())
        .filter(|node| !is_narrowed(node))
        .collect()
}

fn name_idle<'a>(
    nodes: impl Iterator<Item = (&'a Added, &'a u32)>,
    has_service: bool,
) -> Option<String> {
    let idle = nodes.map(|(added, used)| {
        (&added.node, added.gpus.saturating_sub(used.saturating_sub(added.own)))
    });
    let idle: Vec<_> = idle.filter(|(_, gpus)| *gpus > 0).collect();
    let total: u32 = idle.iter().map(|(_, gpus)| gpus).sum();
    let places: Vec<String> =
        idle.iter().take(8).map(|(node, gpus)| format!("{gpus} on {node}")).collect();
    let why = match has_service {
        true => "no service uses them; check the options' sizes, and that `only` names the server",
        false => {
            "no server, run-batch or LLM() has been taken over yet; one that places its own ranks, or starts in a step of several tasks, is not"
        }
    };
    let more = if idle.len() > places.len() { ", …" } else { "" };
    (total > 0).then(|| {
        format!(
            "warning: {} added for the --vllm options sit idle ({}{more}), as {why}",
            count(total, "GPU"),
            places.join(", ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use slurm_vllm_control::record::{Place, Rank};

    #[test]
    fn a_service_uses_the_scripts_own_gpus_before_the_added_ones() {
        let added = [
            Added { node: "n1".into(), gpus: 6, own: 2 },
            Added { node: "n2".into(), gpus: 8, own: 0 },
        ];
        assert_eq!(name_idle(added.iter().zip(&[8, 8]), true), None);
        let line = name_idle(added.iter().zip(&[3, 0]), true).unwrap();
        assert!(line.contains("13 GPUs") && line.contains("(5 on n1, 8 on n2)"), "{line}");
    }

    #[test]
    fn a_node_that_a_service_waits_for_is_not_one_that_it_leaves_unused() {
        let rank = |node: &str, gpus: Vec<String>| Rank {
            nodes: vec![Place { node: node.into(), gpus, logs: Vec::new() }],
            ..Rank::default()
        };
        let ranks = vec![rank("n1", vec!["0".into()]), rank("n2", Vec::new())];
        let record = Record { ranks, ..Record::default() };
        assert_eq!(
            ["n1", "n2", "n3"].map(|node| is_missed(&[&record], node)),
            [false, true, false]
        );
    }
}
