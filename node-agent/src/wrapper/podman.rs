//! The Podman containers that a script has left. Podman clears up after a container that ends. If
//! its own processes are ended instead, it leaves files, and a store that the next job cannot open.

use crate::host::os::processes::{self, Tree};
use nix::unistd::Pid;
use slurm_vllm_plan::text::base_name;

/// The parent of each container.
pub const MONITOR: &str = "conmon";

/// A `podman` with no arguments only holds the user namespace, for ever.
fn is_podman_at_work(pid: Pid) -> bool {
    match &processes::command_line(pid)[..] {
        [program, _, ..] => [MONITOR, "podman", "crun", "runc"].contains(&base_name(program)),
        _ => false,
    }
}

/// What runs in the containers below this process.
pub fn contained() -> Vec<Pid> {
    let tree = Tree::now();
    let mut monitors = tree.descendants(Pid::this());
    monitors.retain(|pid| processes::name(*pid) == MONITOR);
    let below = monitors.into_iter().flat_map(|monitor| tree.descendants(monitor));
    below.filter(|pid| !is_podman_at_work(*pid)).collect()
}

pub fn is_at_work() -> bool {
    Tree::now().descendants(Pid::this()).into_iter().any(is_podman_at_work)
}
