//! The private variables through which the plugin, the wrapper and the supervisor talk.
//!
//! All start with `SLURM_`, which Slurm passes on even under `--export=NONE`.
//!
//! A job can wait in the queue, or run, while slurm-vllm is upgraded. So a release must read what
//! the one before it wrote into a job, or refuse the job and say why. `tests/handoff.rs` keeps a
//! sample of each such value.

/// The options in force, as [`crate::options::Options::encode`] writes them.
pub const OPTIONS: &str = "SLURM_VLLM_OPTIONS";
/// A [`crate::tasks::Table`].
pub const TABLE: &str = "SLURM_VLLM_TABLE";
/// The process id of a Slurm command that runs again after sizing.
pub const SIZED: &str = "SLURM_VLLM_SIZED";
/// A [`crate::script_shape::ScriptShape`].
pub const SCRIPT_SHAPE: &str = "SLURM_VLLM_SCRIPT_SHAPE";
/// How many GPUs a node the script's own programs see, until a step asks for more.
pub const OWN_GPUS: &str = "SLURM_VLLM_OWN_GPUS";
/// A [`crate::handoff::StepFacts`].
pub const STEP: &str = "SLURM_VLLM_STEP";
/// The `--cpus-per-task` that sizing filled in for a job that had none.
pub const FILLED_CPUS: &str = "SLURM_VLLM_FILLED_CPUS";
/// The nodes that sizing added, as a host list.
pub const ADDED_NODES: &str = "SLURM_VLLM_ADDED_NODES";
/// The `VLLM_HOST_IP` that the wrapper set for a script on Ray; it is wrong on other nodes.
pub const DRIVER_IP: &str = "SLURM_VLLM_DRIVER_IP";
/// The `RAY_ADDRESS` that the job started with, which names no cluster of this job.
pub const OUTSIDE_RAY: &str = "SLURM_VLLM_OUTSIDE_RAY";
/// The folder of Slurm's commands, for scripts that take it off `PATH`.
pub const SLURM_BIN: &str = "SLURM_VLLM_SLURM_BIN";
/// The path of the site's settings.
pub const CONFIG: &str = "SLURM_VLLM_CONFIG";
/// `PID:PROGRAM`: the task's real command, which the plugin swapped for the wrapper.
pub const WRAPPED: &str = "SLURM_VLLM_WRAPPED";
/// Set for the one wrapper on whose own command the options were given.
pub const OUTERMOST: &str = "SLURM_VLLM_OUTERMOST";
/// The node-local folder with the hooks that catch a server.
pub const HOOKS: &str = "SLURM_VLLM_HOOKS";
/// The path of `slurm-vllm`, for the hooks.
pub const PROGRAM: &str = "SLURM_VLLM_PROGRAM";
/// `PID:WORDS`: the process id and the length of a command that the hooks must let pass.
pub const PASS: &str = "SLURM_VLLM_PASS";
/// The job's log folder, as an absolute path.
pub const LOG_DIR: &str = "SLURM_VLLM_LOG_DIR";
/// Set in a job that came through `slurm-vllm sbatch`, `srun` or `salloc`. No plugin acts there,
/// so the hooks catch Slurm's commands too.
pub const FRONT_END: &str = "SLURM_VLLM_FRONT_END";
/// In such a job, the shell code that starts `slurm-vllm` in each task of a step.
pub const START: &str = "SLURM_VLLM_START";
/// What `slurm-vllm srun` tells those tasks.
pub const HANDOFF: &str = "SLURM_VLLM_HANDOFF";
/// What Slurm's record of such a job has in front of the script's real path.
pub const SCRIPT_PREFIX: &str = "SLURM_VLLM_SCRIPT_PREFIX";
/// In a container, the folder with the hooks.
pub const INSIDE: &str = "SLURM_VLLM_INSIDE";
/// There, which of the job's containers it is.
pub const CONTAINER: &str = "SLURM_VLLM_CONTAINER";
/// In a pyxis step, the shell code that puts the hooks there.
pub const ENTER: &str = "SLURM_VLLM_ENTER";
/// More of that code, for the Python package of offline work.
pub const ENTER_OFFLINE: &str = "SLURM_VLLM_ENTER_OFFLINE";
/// There, `TOKEN PORT ADDRESS…` of the relay beside the step's `srun`.
pub const RELAY: &str = "SLURM_VLLM_RELAY";
/// The process id of an `srun` that runs again with those two.
pub const ENTERED: &str = "SLURM_VLLM_ENTERED";
/// For a batch script's wrapper, the pyxis container to run the script in, as words in JSON.
pub const BATCH_CONTAINER: &str = "SLURM_VLLM_BATCH_CONTAINER";
/// Set for a `run-batch` that its supervisor has left as it is.
pub const AS_WRITTEN: &str = "SLURM_VLLM_AS_WRITTEN";
/// For an offline worker, how often its group has been started again.
pub const RUN: &str = "SLURM_VLLM_RUN";

/// Every variable that tasks get.
pub const TASK_VARIABLES: [&str; 13] = [
    "HEAD_NODE_IP",
    "RAY_HEAD_NODE_IP",
    "DP_SIZE",
    "DP_SIZE_LOCAL",
    "DP_START_RANK",
    "DP_RANK",
    "DP_RANK_LOCAL",
    "SLURM_VLLM_TP",
    "SLURM_VLLM_PP",
    "SLURM_VLLM_ROLE",
    "SLURM_VLLM_RPC_PORT",
    "SLURM_VLLM_GPUS",
    "SLURM_VLLM_NODES",
];

/// Those of them that differ between the tasks of a step.
pub const PER_TASK: [&str; 6] = [
    "DP_SIZE_LOCAL",
    "DP_START_RANK",
    "DP_RANK",
    "DP_RANK_LOCAL",
    "SLURM_VLLM_ROLE",
    "SLURM_VLLM_GPUS",
];

/// Whether a variable describes one job, so that a job submitted from it must not inherit it.
pub fn belongs_to_one_job(name: &str) -> bool {
    let private = [
        OPTIONS,
        TABLE,
        SIZED,
        SCRIPT_SHAPE,
        OWN_GPUS,
        STEP,
        FILLED_CPUS,
        ADDED_NODES,
        DRIVER_IP,
        OUTSIDE_RAY,
        WRAPPED,
        OUTERMOST,
        HOOKS,
        PROGRAM,
        PASS,
        LOG_DIR,
        FRONT_END,
        START,
        HANDOFF,
        SCRIPT_PREFIX,
        INSIDE,
        CONTAINER,
        ENTER,
        ENTER_OFFLINE,
        RELAY,
        ENTERED,
        BATCH_CONTAINER,
    ];
    private.contains(&name) || TASK_VARIABLES.contains(&name) || is_option_carrier(name)
}

/// Whether a variable's value must stay out of command lines and of what is printed.
pub fn is_secret(name: &str) -> bool {
    ["KEY", "TOKEN", "SECRET", "PASSWORD"].iter().any(|word| name.ends_with(word))
}

/// The variable in which Slurm carries an option, and its copy.
pub fn option_carriers(option: &str) -> [String; 2] {
    let first = format!("_SLURM_SPANK_OPTION_vllm_vllm_{}", option.replace('-', "_"));
    [format!("SLURM_SPANK_{first}"), first]
}

pub fn is_option_carrier(name: &str) -> bool {
    name.strip_prefix("SLURM_SPANK_").unwrap_or(name).starts_with("_SLURM_SPANK_OPTION_vllm_")
}

/// Put into a job's environment at submission and taken out by the plugin on the node. Where the
/// plugin is missing, bash stops at the first and the loader complains of the second, so that the
/// job cannot run as one plain server in silence. Each is a variable and a prefix for its value.
/// bash expands `BASH_ENV`, but goes on after an error in it: only a signal stops it.
pub const TRIPWIRES: [(&str, &str); 2] = [
    (
        "BASH_ENV",
        "$(echo 'slurm-vllm: error: the plugin is not loaded on this node, so the --vllm options would be ignored; ask an administrator to run slurm-vllm doctor' >&2; kill -KILL $$)",
    ),
    (
        "LD_PRELOAD",
        "/slurm-vllm/plugin-is-not-loaded-on-this-node/so-the-vllm-options-are-ignored:",
    ),
];

/// The same, as an entry of an `--export` list, which leaves the two above behind. Slurm then loads
/// the login environment, whose own `BASH_ENV` and `LD_PRELOAD` must stay, so this is a third.
pub const EXPORT_TRIPWIRE: &str =
    "LD_AUDIT=/slurm-vllm/plugin-is-not-loaded-on-this-node/so-the-vllm-options-are-ignored";

/// Where the program may be, best first, if `agent=` does not say: beside the plugin, or in `bin`
/// of a folder above it.
pub fn program_places(plugin: &std::path::Path) -> Vec<std::path::PathBuf> {
    let in_prefix = plugin.ancestors().skip(1).map(|folder| folder.join("bin/slurm-vllm"));
    [plugin.with_file_name("slurm-vllm")].into_iter().chain(in_prefix).collect()
}

/// The search paths that the hooks are added to.
const HOOK_PATHS: [&str; 3] = ["PYTHONPATH", "LD_PRELOAD", "PATH"];

/// Takes the hooks off their search paths, so that nothing started from here is caught.
pub fn remove_hooks(environment: &mut std::collections::BTreeMap<String, String>) {
    for hooks in [environment.get(HOOKS).cloned(), environment.remove(INSIDE)].iter().flatten() {
        for name in HOOK_PATHS {
            let rest = environment.remove(name).and_then(|value| without_hooks(&value, hooks));
            environment.extend(rest.map(|rest| (name.into(), rest)));
        }
    }
}

/// A search path without the entries inside `hooks`; `None` if nothing else was on it.
pub fn without_hooks(path: &str, hooks: &str) -> Option<String> {
    let mut kept = String::new();
    let mut ends_with_hook = false;
    // LD_PRELOAD also takes spaces as separators.
    for entry in path.split_inclusive([':', ' ']) {
        ends_with_hook = entry.starts_with(hooks) && !entry.ends_with([':', ' ']);
        if !entry.starts_with(hooks) {
            kept.push_str(entry);
        }
    }
    if ends_with_hook {
        kept.pop();
    }
    (!kept.is_empty()).then_some(kept)
}

#[cfg(test)]
mod tests {
    use super::without_hooks;

    #[test]
    fn only_the_hooks_leave_a_search_path() {
        let strip = |path| without_hooks(path, "/tmp/h");
        assert_eq!(strip("/tmp/h"), None);
        assert_eq!(strip("/tmp/h:/a b::/c").unwrap(), "/a b::/c");
        assert_eq!(strip("/a:/tmp/h/catch.so").unwrap(), "/a");
        assert_eq!(strip("/a.so /tmp/h/catch.so /b.so").unwrap(), "/a.so /b.so");
    }
}
