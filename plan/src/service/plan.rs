//! A plan is plain data: exactly what runs, and where.

use super::container::ContainerCopy;
use crate::ids::{GroupId, NodeId};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Instances that start, serve and fail together, behind one vLLM API server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Group {
    pub id: GroupId,
    pub name: String,
    /// Each instance with its part on each of its nodes. A Ray cluster counts as one instance.
    pub instances: Vec<Vec<Part>>,
    /// How many data-parallel ranks a request can choose from.
    pub addressable_ranks: u32,
    /// Only a replica among several has a seed of its own.
    pub seed: Option<u64>,
}

/// The GPUs that one instance has on one node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Part {
    pub node: NodeId,
    pub gpus: Vec<String>,
}

impl Group {
    /// The node of its API server, or of its Ray cluster's head.
    pub fn head(&self) -> NodeId {
        self.instances[0][0].node
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.instances.iter().flatten()
    }

    pub fn nodes(&self) -> BTreeSet<NodeId> {
        self.parts().map(|part| part.node).collect()
    }

    pub fn is_replica(&self) -> bool {
        self.seed.is_some()
    }
}

/// What runs for one group.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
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
    /// The head is the script's own `LLM`, which no agent starts.
    Script,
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
    pub node: NodeId,
    pub role: Role,
    /// It starts when all launches of earlier stages are up.
    pub stage: u32,
    pub argv: Vec<String>,
    pub container: Option<ContainerCopy>,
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
