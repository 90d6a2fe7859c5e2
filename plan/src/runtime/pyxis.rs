//! pyxis, the Slurm plugin that runs a step's tasks in an Enroot container. Its start is written
//! as `srun` with pyxis's options alone; whoever runs that adds the step's own.

use super::{Carried, Environment, Grammar, Hook, Image, Runtime, Start};

pub struct Pyxis;

pub const PROGRAM: &str = "srun";
pub const WITH_VALUE: &str = "container-env container-image container-mounts container-name \
    container-save container-unshare container-workdir";
pub const SWITCHES: &str = "container-entrypoint container-entrypoint-log container-mount-home \
    container-readonly container-remap-root container-writable no-container-entrypoint \
    no-container-mount-home no-container-remap-root";

const GRAMMAR: Grammar = Grammar {
    name: "pyxis",
    programs: PROGRAM,
    verbs: &[],
    with_value: WITH_VALUE,
    switches: SWITCHES,
    image: Image::InOption("container-image"),
    binds: "container-mounts",
    bind_variables: "",
    bind_separator: ',',
};

pub fn options() -> impl Iterator<Item = &'static str> {
    WITH_VALUE.split(' ').chain(SWITCHES.split(' '))
}

pub fn is_step(start: &Start) -> bool {
    start.name() == GRAMMAR.name
}

/// The container's name, without the flags that may follow it.
pub fn name(start: &Start) -> Option<&str> {
    start.values("container-name").last()?.split(':').next()
}

/// A named container outlives its step, and the script would not remove one on a node that we
/// added. So there, a copy has no name, if it can do without.
pub fn unname(start: &mut Start) {
    if start.has("container-image") {
        start.options.retain(|it| it.name != "container-name");
    }
}

/// Only the last `--container-mounts` reaches the node, so it has to list them all.
pub fn mounts(start: &Start, more: impl IntoIterator<Item = String>) -> Option<String> {
    let own = start.values("container-mounts").last().map(String::from);
    let all = Vec::from_iter(own.into_iter().chain(more));
    (!all.is_empty()).then(|| format!("--container-mounts={}", all.join(",")))
}

impl Runtime for Pyxis {
    fn grammar(&self) -> &'static Grammar {
        &GRAMMAR
    }

    /// For a step on this very node. One on any other cannot mount this node's folder.
    fn carry_in(&self, start: &Start, hook: &Hook, _: &Environment) -> Carried {
        let folder = &hook.folder;
        // pyxis itself needs `sh` in the image.
        let code = format!("{}exec \"$@\"", hook.exports(folder));
        Carried {
            options: Vec::from_iter(mounts(start, [format!("{folder}:{folder}:ro")])),
            prefix: ["sh", "-c", &code, "sh"].map(String::from).into(),
            ..Carried::default()
        }
    }

    fn copy(&self, start: &Start, folders: &[String], command: &[String]) -> Vec<String> {
        let own = "container-mounts container-name container-save container-workdir";
        let mut words = [start.program.clone(), start.options_without(own)].concat();
        // Without `no_exec` it would join the running container, and get no mounts.
        words.extend(name(start).map(|name| format!("--container-name={name}:no_exec")));
        words.extend(mounts(start, folders.iter().map(|folder| format!("{folder}:{folder}"))));
        [&words, command].concat()
    }

    fn network_fix(&self) -> &'static str {
        "drop `net` from --container-unshare"
    }
}
