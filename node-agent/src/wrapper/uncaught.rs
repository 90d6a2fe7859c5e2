//! Finds vLLM among the script's processes where the hooks did not catch it, which leaves GPUs
//! idle. No event tells an unprivileged process what its descendants run, so it looks every second.

use crate::host::os::processes::{self, Tree};
use crate::invocation::container::stub;
use nix::unistd::Pid;
use slurm_vllm_plan::names;
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::vllm::flags::Flags;
use std::collections::HashSet;

/// A script keeps this file open once it has made an `LLM`.
const LLM_HOOK: &str = "slurm_vllm_offline/llm.py";

#[derive(Default)]
pub struct UncaughtServers {
    /// A server runs as itself for an instant before the hook takes it, so it must be seen twice.
    seen_once: HashSet<Pid>,
    warned: HashSet<Kind>,
}

impl UncaughtServers {
    /// A warning about a server that was not caught.
    pub fn look(&mut self, script: Pid) -> Option<String> {
        let tree = Tree::now();
        let has_our_ray = processes::variable(script, names::DRIVER_IP).is_some();
        let (mut suspects, mut warning) = (HashSet::new(), None);
        for pid in tree.descendants(Pid::this()) {
            let words = processes::command_line(pid);
            let kind = uncaught(&words, has_our_ray);
            let Some(kind) = kind.filter(|_| !stub::is_stub(pid) && !is_run_by_us(pid)) else {
                continue;
            };
            suspects.insert(pid);
            let explained = kind == Kind::Offline
                && (!self.warned.is_empty() || has_our_ray || is_accounted_for(pid, &tree));
            if self.seen_once.contains(&pid) && !explained && self.warned.insert(kind) {
                warning = Some(explain(kind, pid));
            }
        }
        self.seen_once = suspects;
        warning
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Server,
    /// A server in a container runtime that the hooks do not reach.
    Docker,
    /// An engine inside some program, such as an `AsyncLLM`.
    Offline,
}

fn uncaught(words: &[String], has_our_ray: bool) -> Option<Kind> {
    let program = slurm_vllm_plan::text::base_name(words.first()?);
    if program.starts_with("VLLM::EngineCore") {
        return Some(Kind::Offline);
    }
    let has = |wanted: &str| words.iter().any(|word| word == wanted);
    if program == "docker"
        && (has("run") || has("up"))
        && words.iter().any(|it| it.contains("vllm"))
    {
        return Some(Kind::Docker);
    }
    let server = ServerCommand::of_process(words)?;
    (!has_our_ray && Flags::parse(&server.args).reason_to_pass().is_none()).then_some(Kind::Server)
}

/// Whether an engine belongs to a server that was left alone, or to an `LLM` that the hook has
/// seen, which says itself what it does.
fn is_accounted_for(engine: Pid, tree: &Tree) -> bool {
    let serves = |pid: &Pid| {
        ServerCommand::recognise(&processes::command_line(*pid))
            .is_some_and(|server| server.runner.is_empty())
            || processes::open_files(*pid).iter().any(|file| file.target.ends_with(LLM_HOOK))
    };
    tree.descendants(Pid::this())
        .into_iter()
        .filter(serves)
        .any(|server| tree.descendants(server).contains(&engine))
}

/// A supervisor runs a `run-batch` that it does not know as written, and has said so.
fn is_run_by_us(pid: Pid) -> bool {
    processes::variable(pid, names::AS_WRITTEN).is_some()
}

fn explain(kind: Kind, pid: Pid) -> String {
    let is_contained = processes::has_other_namespace(pid, "mnt");
    let (what, fix) = match kind {
        Kind::Offline => (
            "the script has made a vLLM engine in a way that cannot be scaled",
            "use LLM(…), `vllm run-batch` or `vllm serve`, and keep PYTHONPATH or LD_PRELOAD for it",
        ),
        Kind::Docker => (
            "Docker's daemon starts its containers outside the job, so a server there is not scaled",
            "run the same image with Podman, Apptainer or pyxis",
        ),
        _ if is_contained => (
            "a server was started in a container that the hooks did not reach",
            "start the container in this job with Apptainer, Podman, pyxis, Charliecloud or Shifter, and keep PYTHONPATH or LD_PRELOAD in it",
        ),
        _ if processes::variable(pid, "SLURM_JOB_ID").is_none() => (
            "a server was started with a cleared environment, and was not taken over",
            "start it with the job's environment (no `env -i`, and no env= of your own)",
        ),
        _ => (
            "a server was started without both PYTHONPATH and LD_PRELOAD, and was not taken over",
            "write `slurm-vllm serve -- vllm serve …`",
        ),
    };
    format!(
        "WARNING: {what}: it runs on this node alone, and the job's other GPUs sit idle.\n  fix: {fix}"
    )
}
