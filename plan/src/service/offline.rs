//! How the launches of offline work differ from a server's.
//!
//! An instance is a worker of ours around vLLM's own `run-batch` or `LLM`, which takes the planned
//! flags. The first instance of an `LLM` is the script's own.

use super::builder::Builder;
use super::environment::{CACHE_ROOT, Env, GPU_LISTS, python_path};
use super::{Request, Role};
use crate::ids::GroupId;
use crate::tasks::visible_gpus;
use std::collections::BTreeMap;

/// In the engines' Python folder, which agents write.
pub const WORKER_PROGRAM: &str = "slurm_worker.py";
/// The supervisor reads and writes these.
pub const BATCH_FILES: [&str; 3] = ["input-file", "output-file", "output-tmp-dir"];
/// These would outlast the engine's start in the script's process, or are of no use there.
const NOT_FOR_THE_SCRIPT: [&str; 5] =
    ["HF_HUB_OFFLINE", "PYTHONPATH", "PYTHONPYCACHEPREFIX", "PYTHONUNBUFFERED", CACHE_ROOT];

impl Builder<'_> {
    /// Only one worker can have the port for metrics.
    pub(super) fn withheld_from_worker(&self, role: Role) -> impl Iterator<Item = &'static str> {
        let is_first = self.group.id == GroupId::FIRST && role == Role::Head;
        BATCH_FILES.into_iter().chain((!is_first).then_some("enable-metrics"))
    }

    /// The words before a worker's flags. `files` gets its job.
    pub(super) fn worker_command(
        &self,
        request: &Request,
        files: &mut BTreeMap<String, String>,
    ) -> Vec<String> {
        let (server, folder) = (&request.server, python_path(&self.setting.scratch));
        files.insert(format!("{folder}/job.json"), self.setting.worker_job.clone());
        let mut words = self.setting.software.python.clone();
        words.push(format!("{folder}/{WORKER_PROGRAM}"));
        // With `-m`, the working directory is on Python's path.
        words.extend(server.entry.first().filter(|word| *word == "-m").cloned());
        words.push(server.verb.word().into());
        words
    }

    /// Leaves the variables that the script's own engine needs while it starts.
    pub(super) fn fit_to_script(&self, env: &mut Env, gpus: &[String]) {
        let visible = visible_gpus(|name| self.script_variable(name).map(String::from));
        // vLLM takes the first GPUs that it sees, and the script may have plans for the others.
        let takes_them_anyway = self.members.len() == 1
            && !gpus.is_empty()
            && visible.is_some_and(|visible| visible.starts_with(gpus));
        env.retain(|name, _| {
            let is_for_gpus = GPU_LISTS.contains(&name.as_str()) || name == "CUDA_DEVICE_ORDER";
            !(NOT_FOR_THE_SCRIPT.contains(&name.as_str()) || is_for_gpus && takes_them_anyway)
        });
        // These are without the hooks, which vLLM would hand to Ray's workers on other nodes.
        if self.members.len() > 1 {
            let own = |name: &str| (name.into(), self.setting.env.get(name).cloned());
            env.extend(["LD_PRELOAD", "PYTHONPATH"].map(own));
        }
    }
}
