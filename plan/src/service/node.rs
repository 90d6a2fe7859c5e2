//! The nodes that there are to plan with.

use super::gpus::Portion;
use crate::Result;
use crate::ids::NodeId;
use crate::network::{self, Iface, Interface};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

/// A node as Slurm describes it, with the job's share of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    pub gpus: u32,
    pub memory_mb: u64,
}

/// A node as its agent sees it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub interfaces: Vec<Interface>,
    pub gpus: Vec<String>,
    /// The same GPUs by their node-wide numbers.
    pub gpus_wide: Vec<String>,
    /// Who holds which of them.
    pub holders: BTreeMap<String, Vec<(String, Portion)>>,
    /// The Slingshot networks of the agent's step. Steps that share none cannot reach each other.
    pub step_networks: Option<String>,
    /// What the vendor's tool says, where there is one.
    pub devices: Option<Vec<Device>>,
    pub cpus: u32,
    pub shared_memory_mb: u64,
    pub open_files: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub index: String,
    pub uuid: String,
    pub memory_mb: u64,
    /// The processes on it, as "pid 12 (python, 70000 MiB)".
    pub users: Vec<String>,
}

impl NodeReport {
    /// What a host would report if nothing of it were taken.
    pub fn of_free(host: &Host) -> Self {
        let gpus = Vec::from_iter((0..host.gpus).map(|gpu| gpu.to_string()));
        Self { gpus_wide: gpus.clone(), gpus, ..Self::default() }
    }

    pub fn device(&self, gpu: &str) -> Option<&Device> {
        self.devices.iter().flatten().find(|device| device.index == gpu || device.uuid == gpu)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    pub host: Host,
    pub report: NodeReport,
    /// The one by which the service's processes talk to other nodes.
    pub interface: Interface,
}

/// In the order in which nodes are filled, so the script's own comes first.
pub type Pool = BTreeMap<NodeId, Node>;

impl Node {
    /// `in_use` is the address by which the node has already talked to another.
    pub fn new(
        host: Host,
        report: NodeReport,
        iface: Option<&Iface>,
        in_use: Option<IpAddr>,
    ) -> Result<Self> {
        let interface = network::choose(&host.name, &report.interfaces, iface, in_use)?.clone();
        Ok(Self { host, report, interface })
    }

    /// Stands in for a node that has not reported yet, so that it keeps its share of the groups.
    pub fn assumed(host: Host) -> Self {
        let interface = Interface { name: String::new(), address: Ipv4Addr::UNSPECIFIED.into() };
        Self { report: NodeReport::of_free(&host), host, interface }
    }

    pub fn address(&self) -> IpAddr {
        self.interface.address
    }
}
