//! A plan is plain data: exactly what runs, and where.

use crate::values::{Backend, Layout};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub layout: Layout,
    pub backend: Backend,
    pub groups: Vec<Group>,
    /// How often a group that had been serving is started again.
    pub restarts: u32,
    /// Lines for the job's output.
    pub notes: Vec<String>,
    /// How many ports each node of the inventory must lease.
    pub ports_used: Vec<u16>,
}

/// Processes that start, serve and fail together, behind one vLLM API server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Group {
    pub name: String,
    /// For each instance, its GPUs by node.
    pub instances: Vec<Vec<(usize, Vec<String>)>>,
    /// How many data-parallel ranks a request can choose from.
    pub addressable_ranks: u32,
    pub seed: Option<u64>,
    pub listener: Listener,
    pub launches: Vec<Launch>,
}

/// Where a group's API server listens, on the node of its head.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Listener {
    /// On the script's own endpoint, with nothing of ours in between.
    Endpoint,
    Unix(String),
    Loopback(u16),
    /// A Ray cluster has no API server; this is its address.
    Ray(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Head,
    Headless,
    /// Up once it says that its node has joined.
    Ray,
    /// Up once it has exited with 0.
    RayCheck,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// Unique on its node; it names the log.
    pub label: String,
    pub node: usize,
    pub role: Role,
    /// It starts when all launches of earlier stages are up.
    pub stage: u32,
    /// With this it starts at once, to import beside the earlier stages, and waits for them at the
    /// named pipe with this path.
    pub gate: Option<String>,
    pub argv: Vec<String>,
    /// Changes to the script's environment; `None` removes a variable.
    pub env: BTreeMap<String, Option<String>>,
    /// The GPUs that it leases and sees.
    pub gpus: Vec<String>,
    /// Files to write into the scratch folder first.
    pub files: BTreeMap<String, String>,
    /// What an earlier run may have left in the scratch folder.
    pub stale: Vec<String>,
    pub cache: Option<Cache>,
}

/// A compile cache that one launch alone writes, seeded from the last good one with its key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cache {
    pub folder: String,
    pub key: String,
}

impl Plan {
    pub fn needs_gateway(&self) -> bool {
        self.groups
            .iter()
            .any(|group| matches!(group.listener, Listener::Unix(_) | Listener::Loopback(_)))
    }

    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.groups.iter().flat_map(|group| &group.launches)
    }
}
