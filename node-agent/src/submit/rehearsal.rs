//! What `sbatch` with our options would make of a script, with nothing submitted.

use super::request::Request;
use super::submission::working_directory;
use super::{sbatch, script};
use crate::host::os::env;
use crate::host::site::Site;
use anyhow::{Result, anyhow, ensure};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::sizing::{Ask, Foreseen, Sized};
use slurm_vllm_plan::slurm::records::NodeRecord;
use slurm_vllm_plan::submission::command_line::{self, Boundary};
use slurm_vllm_plan::submission::{Client, step};
use std::path::PathBuf;

pub struct Rehearsal {
    /// Whether the job has any of our options, and those with the site's defaults.
    pub has_options: bool,
    pub options: Options,
    pub servers: Vec<Foreseen>,
    pub folder: PathBuf,
    /// `None` if the job was not to be sized.
    pub grown: Option<Grown>,
}

pub struct Grown {
    pub sized: Sized,
    pub nodes: u32,
    pub gpus_a_node: u32,
}

pub fn is_script(name: &str) -> bool {
    script::starts_like_a_script(name)
        || [".sh", ".sbatch", ".slurm"].iter().any(|end| name.ends_with(end))
}

/// `words` are sbatch's. Only with `is_sized` is Slurm asked for its partitions.
pub fn rehearse(words: &[String], site: &Site, is_sized: bool) -> Result<Rehearsal> {
    let line = command_line::scan(Client::Sbatch, words, Boundary::Earliest);
    let mut environment = env::current();
    step::leave_job(&mut environment);
    let text = script::read_first(&line, words)?;
    let request = Request::new(Client::Sbatch, words, line, text, &environment)?;
    sbatch::check(&request)?;
    ensure!(
        !request.script.contains("\r\n"),
        "the script has DOS line breaks, which Slurm refuses; convert it with dos2unix"
    );
    let (submission, has_options) = (request.submission(site), !request.typed.is_empty());
    let (hints, mut grown) = (submission.hints(), None);
    if has_options {
        submission.refuse_unsupported()?;
    }
    if has_options && is_sized {
        let partitions = submission.partitions()?.map_err(|cause| {
            anyhow!("the cluster's nodes are not known ({cause}); describe the job's with --cluster, such as --cluster 2x8")
        })?;
        let gpus_of = |node: &NodeRecord| node.gpus.iter().map(|gpus| gpus.count).sum();
        let all_gpus = partitions.iter().flat_map(|it| &it.nodes).map(gpus_of).max().unwrap_or(0);
        let sized = submission.size(&hints, &Ok(partitions))?;
        let added = command_line::scan(Client::Sbatch, &sized.flags, Boundary::Earliest).typed;
        let mut after = request.slurm_options.clone();
        after.extend(added.into_iter().map(|(name, value)| (name.into(), value)));
        let (nodes, gpus_a_node) = Ask::new(&after, &request.line.typed)?.size(all_gpus);
        grown = Some(Grown { sized, nodes, gpus_a_node });
    }
    let (_, script_gpus) = Ask::new(&request.slurm_options, &request.line.typed)?.size(0);
    Ok(Rehearsal {
        has_options,
        servers: hints.foresee(Some(script_gpus).filter(|gpus| *gpus > 0)),
        folder: working_directory(&request.slurm_options),
        options: submission.options,
        grown,
    })
}
