//! A pyxis step has no wrapper of its own. Where its one task runs on the script's node, it counts
//! as a part of the script, so that a wait for a dead service is seen there too.

use crate::host::os::processes::{self, Tree};
use nix::unistd::Pid;
use slurm_vllm_plan::names;

fn relay_of_srun(pid: Pid) -> Option<String> {
    (processes::name(pid) == "srun").then(|| processes::variable(pid, names::RELAY))?
}

/// Returns the script's `srun`s whose task is here, and the processes of those tasks, parents first.
pub fn find(script: &[Pid], tree: &Tree) -> (Vec<Pid>, Vec<Pid>) {
    let sruns = Vec::from_iter(script.iter().filter_map(|pid| Some((*pid, relay_of_srun(*pid)?))));
    let (mut seen, mut inside) = (Vec::new(), Vec::new());
    for pid in processes::all().take_while(|_| !sruns.is_empty()) {
        let variables = processes::environment(pid);
        let relay = variables.get(names::RELAY).filter(|_| variables.contains_key(names::INSIDE));
        let is_task = variables.get("SLURM_TASK_PID") == Some(&pid.to_string());
        let own = sruns.iter().filter(|(_, its)| is_task && Some(its) == relay);
        let own = Vec::from_iter(own.map(|(srun, _)| *srun));
        if !own.is_empty() {
            seen.extend(own);
            inside.extend([pid].into_iter().chain(tree.descendants(pid)));
        }
    }
    (seen, inside)
}
