//! The copy of the script's container in which a node's launches run.

use super::builder::Builder;
use super::environment::python_path;
use crate::ids::NodeId;
use crate::runtime::{Environment, Start, pyxis};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The container that the server was called in.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Container {
    /// The words that started it, without its command, and the host's variables at that moment.
    pub start: Vec<String>,
    pub host_env: Environment,
    /// The words that start its Python.
    pub python: Vec<String>,
    /// For a runtime that starts a step: what gives that all of a node's GPUs, by their number.
    pub step_flags: BTreeMap<u32, Vec<String>>,
}

/// How a node starts its copy. All launches with the same one share a container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerCopy {
    /// The agent adds the path of the socket on which it waits for the copy.
    pub argv: Vec<String>,
    /// Changes to the host's variables.
    pub env: Environment,
    pub step_flags: Vec<String>,
}

/// The first process of a copy, which agents write.
pub fn copy_program(scratch: &str) -> String {
    format!("{}/inside.py", python_path(scratch))
}

impl Builder<'_> {
    pub(super) fn container_copy(&self, node: NodeId) -> Option<ContainerCopy> {
        let (setting, moved) = (self.setting, &self.setting.moved);
        let container = setting.container.as_ref()?;
        let spare = |path: &str| moved.spare.get(&node)?.get(path);
        let other = |path: &str| moved.host_paths.get(path).or_else(|| spare(path));
        let (mut start, mut env) = Start::read(&container.start)?.moved(&container.host_env, other);
        let temporary = container.host_env.get("TMPDIR").and_then(|own| spare(own));
        env.extend(temporary.map(|folder| ("TMPDIR".into(), folder.clone())));
        if Some(node) != setting.script_node {
            pyxis::unname(&mut start);
        }
        let folders = Vec::from_iter([&setting.scratch].into_iter().chain(&moved.root).cloned());
        let program = ["-I".into(), "-S".into(), copy_program(&setting.scratch)];
        let argv =
            start.runtime.copy(&start, &folders, &[&container.python[..], &program].concat());
        let step_flags = container.step_flags.get(&self.pool[&node].host.gpus).cloned();
        Some(ContainerCopy { argv, env, step_flags: step_flags.unwrap_or_default() })
    }
}
