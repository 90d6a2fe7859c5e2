//! The job's GPUs that no service holds: what is left for a trainer.

use super::services::Found;
use crate::host::slurm::{Config, Job};
use anyhow::Result;
use slurm_vllm_control::record::{NodeGpus, Record};
use slurm_vllm_plan::slurm::{hostlist, records};

/// By the names that a step with all of the job's GPUs on that node would see.
pub fn gpus(job: &Job, found: &[Found]) -> Result<Vec<NodeGpus>> {
    let live = || found.iter().map(|found| &found.record).filter(|record| !record.state.is_over());
    let mut renumbered = None;
    let mut free = Vec::new();
    for line in job.allocation_lines() {
        for node in hostlist::expand(records::field(line, "Nodes").unwrap_or(""))? {
            let reported = found
                .iter()
                .flat_map(|found| &found.record.job_gpus)
                .find(|known| known.node == node);
            let mut gpus = match reported {
                Some(known) => known.gpus.clone(),
                None => {
                    if renumbered.is_none() {
                        renumbered = Some(constrains_devices()?);
                    }
                    names(line, renumbered == Some(true))
                }
            };
            for place in live().flat_map(Record::home_places) {
                gpus.retain(|gpu| place.node != node || !place.gpus.contains(gpu));
            }
            free.extend((!gpus.is_empty()).then_some(NodeGpus { node, gpus }));
        }
    }
    Ok(free)
}

fn constrains_devices() -> Result<bool> {
    Ok(Config::read(Config::ask()?)?.get("ConstrainDevices") == Some("yes"))
}

/// Reads `GRES=gpu:3(IDX:0-1,4)`. With device cgroups a step counts its GPUs from 0.
fn names(line: &str, renumbered: bool) -> Vec<String> {
    let entries = slurm_vllm_plan::slurm::gres::entries(records::field(line, "GRES").unwrap_or(""));
    let ranges = entries
        .filter(|entry| entry.starts_with("gpu"))
        .filter_map(|entry| entry.split_once("(IDX:")?.1.strip_suffix(')'));
    let indexes =
        ranges.flat_map(|ranges| hostlist::expand(&format!("[{ranges}]")).unwrap_or_default());
    indexes
        .enumerate()
        .map(|(position, index)| if renumbered { position.to_string() } else { index })
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn gpus_have_the_names_that_a_step_sees() {
        let line = "Nodes=n1 CPU_IDs=0-3 Mem=9 GRES=gpu:h100:3(IDX:2-3,6),nic:1(IDX:0)";
        assert_eq!(super::names(line, false), ["2", "3", "6"]);
        assert_eq!(super::names(line, true), ["0", "1", "2"]);
    }
}
