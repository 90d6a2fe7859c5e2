//! A server that is called in a container. The hook travels in, and the supervisor stays out:
//!
//! 1. [`carry`] adds the hook to the container's start, and has the [`relay`] listen for it.
//! 2. Inside, `python/inside.py` connects and stays as the [`stub`] of the script's server.
//! 3. The supervisor and the agents run commands in containers through a [`door`].

pub mod carry;
pub mod door;
pub mod link;
pub mod relay;
pub mod stub;

use crate::host::os::env::{self, Environment};
use crate::host::os::mounts::{self, Mount};
use crate::host::slurm;
use anyhow::{Context, Result};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::runtime::{Start, pyxis};
use slurm_vllm_plan::submission::container::carriers;
use slurm_vllm_plan::{service, text};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// How a container was started on the host.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    /// Without the container's command.
    pub words: Vec<String>,
    pub env: Environment,
    pub cwd: String,
}

impl Origin {
    /// A start by this process.
    pub fn here(words: &[String], mut env: Environment) -> Self {
        env::remove_hooks(&mut env);
        let cwd = text::from_os(std::env::current_dir().unwrap_or("/".into()));
        Self { words: words.into(), env, cwd }
    }
}

#[derive(Clone)]
pub struct Container {
    pub origin: Origin,
    pub start: Start,
    /// The directory of the call, inside.
    pub cwd: PathBuf,
    mounts: Vec<Mount>,
    /// `None` in a preview, which has only the words.
    pub running: Option<Arc<Running>>,
}

/// What the stub has shown of a container that runs.
pub struct Running {
    pub stub: Pid,
    pub door: door::Door,
    /// The words that start its Python.
    pub python: Vec<String>,
    /// Its Python's packages by their paths, each with a digest or with nothing.
    pub installed: BTreeMap<String, String>,
    /// A socket of its network, if that is not the host's.
    pub private_network: Option<socket2::Socket>,
}

impl Container {
    /// As far as its words tell.
    pub fn previewed(origin: Origin, start: Start) -> Self {
        let cwd = env::path(&origin.cwd);
        let mount = |(source, target): (String, String)| Mount {
            inside: env::path(&target),
            outside: cwd.join(env::path(&source)),
        };
        let mounts = start.binds(&origin.env).into_iter().map(mount).collect();
        Self { origin, start, cwd, mounts, running: None }
    }

    pub fn host_path(&self, path: &str) -> PathBuf {
        let inside: PathBuf = self.cwd.join(env::path(path)).components().collect();
        mounts::outside(&self.mounts, &inside).unwrap_or(inside)
    }

    /// The path inside that leads to a file of the host, if one does.
    pub fn path_to(&self, file: &Path) -> Option<PathBuf> {
        let through = |mount: &Mount| {
            Some(mount.inside.join(file.strip_prefix(&mount.outside).ok()?).components().collect())
        };
        let mut paths = self.mounts.iter().filter_map(through);
        paths.find(|path: &PathBuf| self.host_path(&text::from_os(path)) == file)
    }

    /// The image, if it is a file or a folder on this node.
    pub fn image(&self) -> Option<PathBuf> {
        let path = env::path(&self.origin.cwd).join(env::path(self.start.image()?));
        path.exists().then_some(path)
    }

    pub fn for_plan(&self, step_flags: BTreeMap<u32, Vec<String>>) -> service::Container {
        let python = self.running.as_ref().map_or(vec!["python3".into()], |it| it.python.clone());
        let Origin { words, env, .. } = self.origin.clone();
        service::Container { start: words, host_env: env, python, step_flags }
    }

    pub fn has_private_network(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.private_network.is_some())
    }

    /// The host's address and port that lead to `port` of a private network.
    pub fn published(&self, port: u16) -> Option<(Option<String>, u16)> {
        self.start.runtime.published(&self.start, port).filter(|_| self.has_private_network())
    }
}

/// The words and the variables that start a container on this node. For pyxis that is a step of
/// ours, with `step_flags`. Its options travel in variables, since `pkill -f vllm` would find an
/// image's name on srun's command line.
pub fn on_this_node(
    words: Vec<String>,
    (host, cwd): (Environment, &str),
    step_flags: &[String],
) -> Result<(Vec<String>, Environment)> {
    let Some(start) = Start::read(&words).filter(pyxis::is_step) else { return Ok((words, host)) };
    let (job, node) =
        slurm::own_job().zip(slurm::own_node()).context("this is not a job's node")?;
    let (mut argv, mut environment) = (slurm::own_step_words(job)?, slurm::step_environment());
    argv.extend(
        ["--nodes=1", "--ntasks=1", "--job-name=container", "--quiet", "--nodelist", &node]
            .map(String::from),
    );
    argv.extend_from_slice(step_flags);
    for option in &start.options {
        match (&option.value, carriers(&option.name)) {
            (Some(value), [carrier, _]) => drop(environment.insert(carrier, value.clone())),
            (None, _) => argv.push(option.word()),
        }
    }
    // A relative path to an image or a mount counts from the step's directory.
    argv.push(format!("--chdir={cwd}"));
    Ok(([&argv, &words[start.command..]].concat(), environment))
}
