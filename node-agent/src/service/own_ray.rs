//! What the script has to do with Ray before we come.

use crate::host::os::{self, env, processes};
use crate::invocation::call::Call;
use slurm_vllm_plan::names;
use slurm_vllm_plan::text::base_name;
use std::path::PathBuf;

/// Marks the processes that our agents start.
pub const LAUNCH_MARK: &str = "SLURM_VLLM_SERVICE";

/// Whether the script has a Ray cluster: it runs one on this node, or has named one itself. An
/// address that the job merely inherited belongs to some other job.
pub fn exists(job: u32, call: &Call) -> bool {
    let address = call.variable("RAY_ADDRESS");
    let has_wrapper = env::get(names::HOOKS).is_some();
    if has_wrapper && address.is_some() && address != env::get(names::OUTSIDE_RAY).as_deref() {
        return true;
    }
    let job = job.to_string();
    processes::all().any(|pid| {
        let name = processes::name(pid);
        let may_be_ray =
            ["raylet", "gcs_server", "ray"].contains(&name.as_str()) || name.starts_with("python");
        let is_ray = || {
            let words = processes::command_line(pid);
            words
                .first()
                .is_some_and(|program| ["raylet", "gcs_server"].contains(&base_name(program)))
                || words.windows(2).any(|pair| base_name(&pair[0]) == "ray" && pair[1] == "start")
        };
        may_be_ray
            && is_ray()
            && processes::variable(pid, "SLURM_JOB_ID").as_ref() == Some(&job)
            && processes::variable(pid, LAUNCH_MARK).is_none()
    })
}

/// vLLM's configuration folder, for which a server on Ray is given one of ours.
fn config_root(call: &Call) -> Option<PathBuf> {
    let under = |name, tail| call.variable(name).map(|root| call.host_path(root).join(tail));
    under("VLLM_CONFIG_ROOT", "")
        .or_else(|| under("XDG_CONFIG_HOME", "vllm"))
        .or_else(|| under("HOME", ".config/vllm"))
}

pub fn kept_from_workers(call: &Call) -> Vec<String> {
    let read = || {
        serde_json::from_slice(
            &os::read_limited(
                &config_root(call)?.join("ray_non_carry_over_env_vars.json"),
                1 << 20,
            )
            .ok()?,
        )
        .ok()
    };
    read().unwrap_or_default()
}

/// Whether that folder holds the user's refusal of usage statistics, which has to carry over.
pub fn refuses_statistics(call: &Call) -> bool {
    config_root(call).is_some_and(|root| root.join("do_not_track").exists())
}
