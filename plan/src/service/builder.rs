//! What the launches of one group are made from.

use super::{Group, Node, Pool, Setting, Workload};
use crate::ids::NodeId;
use crate::network::NcclView;
use std::collections::BTreeMap;

/// The nodes' leased ports, which plans take in order.
#[derive(Debug, Default)]
pub struct Ports {
    leased: BTreeMap<NodeId, Vec<u16>>,
    taken: BTreeMap<NodeId, u16>,
}

impl Ports {
    pub fn set_leased(&mut self, node: NodeId, ports: Vec<u16>) {
        self.leased.insert(node, ports);
    }

    pub fn taken(&self, node: NodeId) -> u16 {
        self.taken.get(&node).copied().unwrap_or(0)
    }

    /// Without leases the numbers only stand in for real ones. So plan once to learn how many are
    /// [taken](Self::taken), lease that many, and plan again.
    pub(super) fn take(&mut self, node: NodeId) -> u16 {
        const STAND_IN: u16 = 20_000;
        let taken = self.taken(node);
        self.taken.insert(node, taken + 1);
        let leased = self.leased.get(&node).and_then(|ports| ports.get(usize::from(taken)));
        leased.copied().unwrap_or(STAND_IN + taken)
    }
}

/// What depends on the addresses of all of a group's nodes. It is worked out once, since doing so
/// for each node takes too long for hundreds of them.
pub(super) struct GroupNetwork {
    /// Whether the user's own choice of interfaces stays.
    pub keeps_gloo: bool,
    pub keeps_nccl: bool,
    pub nccl: NcclView,
    pub no_proxy: Vec<(String, String)>,
}

pub(super) struct Builder<'a> {
    pub workload: &'a Workload,
    pub setting: &'a Setting,
    pub pool: &'a Pool,
    pub ports: &'a mut Ports,
    pub group: &'a Group,
    /// The group's nodes.
    pub members: Vec<&'a Node>,
    pub network: GroupNetwork,
    /// Whether the group runs on a Ray cluster that the script has started.
    pub own_ray: bool,
}

impl Builder<'_> {
    /// A launch's label, which starts with `replica3-` in a replica.
    pub fn label(&self, role: &str) -> String {
        match self.group.is_replica() {
            true => format!("replica{}-{role}", self.group.id),
            false => role.into(),
        }
    }
}
