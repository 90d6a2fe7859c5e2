//! All that a plan depends on, other than the workload and the nodes.

use super::container::Container;
use super::paths::Moved;
use crate::ids::NodeId;
use crate::values::Layout;
use crate::vllm::version::{Build, NEWEST, Version};
use std::collections::BTreeMap;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Setting {
    /// The node that the script runs on, if the service may use it.
    pub script_node: Option<NodeId>,
    pub software: Software,
    /// The script's environment at the call.
    pub env: BTreeMap<String, String>,
    pub container: Option<Container>,
    /// The site's variables for engines; the script's own beat them.
    pub site_env: BTreeMap<String, String>,
    /// The site's layout for several instances that each fit a node.
    pub site_layout: Option<Layout>,
    /// A private folder with the same short path on every node.
    pub scratch: String,
    /// Whether that folder is on a `noexec` mount, from which compiled code cannot be loaded.
    pub scratch_is_noexec: bool,
    pub moved: Moved,
    /// Whether every group compiles in a folder of its own, as replicas always do.
    pub own_caches: bool,
    /// Whether the script has a Ray cluster of its own.
    pub own_ray: bool,
    /// What the user's `ray_non_carry_over_env_vars.json` lists.
    pub kept_from_ray_workers: Vec<String>,
    /// What offline workers need beyond their flags, as JSON.
    pub worker_job: String,
}

impl Setting {
    /// One with no variables and no site settings yet.
    pub fn new(software: Software, scratch: String) -> Self {
        Self {
            script_node: None,
            software,
            env: BTreeMap::new(),
            container: None,
            site_env: BTreeMap::new(),
            site_layout: None,
            scratch,
            scratch_is_noexec: false,
            moved: Moved::default(),
            own_caches: false,
            own_ray: false,
            kept_from_ray_workers: Vec::new(),
            worker_job: String::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Software {
    pub vllm: Build,
    /// Whose GPUs its PyTorch was built for.
    pub vendor: Option<Vendor>,
    /// The command that runs the environment's Python, after the server's runner.
    pub python: Vec<String>,
    /// The same for Ray's command line, if Ray is installed.
    pub ray: Option<Vec<String>>,
    /// Ray opens a client port only when gRPC for Python is installed.
    pub ray_client: bool,
    /// With PyTorch, importing vLLM takes long enough to be worth a hook.
    pub has_torch: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

impl Software {
    /// For an environment that cannot be looked at.
    pub fn assumed(vllm: Option<Version>, python: Vec<String>) -> Self {
        Self {
            vllm: Build::release(vllm.unwrap_or(NEWEST)),
            vendor: None,
            python,
            ray: Some(vec!["ray".into()]),
            ray_client: false,
            has_torch: false,
        }
    }
}
