//! From a server's command line and the job's nodes to the processes that make the service.

mod engine;
mod environment;
pub mod gpus;
mod inventory;
mod layout;
pub mod paths;
mod plan;
mod ray;
mod request;

pub use crate::layout::Experts;
pub use environment::python_path;
pub use inventory::{Inventory, Node, Software, Vendor};
pub use plan::{Cache, Group, Launch, Listener, Plan, Role};
pub use ray::token_path;
pub use request::{Endpoint, Request};

use crate::Result;
use crate::layout::Arrangement;
use crate::placement::Instance;
use crate::values::Layout;
use crate::vllm::version::Feature;
use std::collections::BTreeSet;

/// What every launch is made from. It hands out each node's ports in order.
struct Planner<'a> {
    request: &'a Request,
    inventory: &'a Inventory,
    ports_used: Vec<u16>,
    /// The nodes of the group that is being planned.
    members: Vec<&'a Node>,
}

impl<'a> Planner<'a> {
    fn new(request: &'a Request, inventory: &'a Inventory) -> Self {
        Self { request, inventory, ports_used: vec![0; inventory.nodes.len()], members: Vec::new() }
    }

    fn begin_group(&mut self, nodes: impl Iterator<Item = usize>) {
        let nodes: BTreeSet<usize> = nodes.collect();
        self.members = nodes.into_iter().map(|node| &self.inventory.nodes[node]).collect();
    }

    /// The node's next leased port. Without leases the numbers only stand in for real ones: plan
    /// once to learn [`Plan::ports_used`], lease that many, and plan again.
    fn port(&mut self, node: usize) -> u16 {
        const STAND_IN: u16 = 20_000;
        let used = self.ports_used[node];
        self.ports_used[node] += 1;
        self.inventory.nodes[node].ports.get(usize::from(used)).copied().unwrap_or(STAND_IN + used)
    }
}

pub fn plan(request: &Request, inventory: &Inventory) -> Result<Plan> {
    let Arrangement { layout, backend, instances, mut notes } =
        layout::arrange(request, inventory)?;
    let members: Vec<&[Instance]> = match layout {
        Layout::Dp => vec![&instances],
        Layout::Replicas => instances.chunks(1).collect(),
    };
    let mut planner = Planner::new(request, inventory);
    let head = instances[0][0].node;
    // Only a gateway sees the calls before which the other nodes' files have to be refreshed.
    let may_refresh =
        planner.weights_can_change() && instances.iter().flatten().any(|share| share.node != head);
    let direct = members.len() == 1
        && inventory.script_node == Some(head)
        && !request.managed
        && !may_refresh;
    let mut groups = Vec::new();
    for (index, instances) in members.iter().enumerate() {
        let replica = (members.len() > 1).then_some(index);
        groups.push(planner.group(instances, backend, replica, direct));
    }
    if let [Some(first), .., Some(last)] =
        groups.iter().map(|group| group.seed).collect::<Vec<_>>()[..]
    {
        notes.push(format!(
            "the replicas use seeds {first} to {last}, so that their samples differ"
        ));
    }
    if request.managed && matches!(groups[0].listener, Listener::Loopback(_)) {
        notes.push(format!(
            "warning: vLLM {} cannot listen on a private socket, so other users of its nodes can reach its routes outside /v1; upgrade to {} or use --exclusive",
            inventory.software.vllm,
            Feature::UnixSocket.since()
        ));
    }
    let restarts =
        request.options.restarts.unwrap_or(if layout == Layout::Replicas { 3 } else { 0 });
    Ok(Plan { layout, backend, groups, restarts, notes, ports_used: planner.ports_used })
}

/// Whether the server takes calls that load weights or adapters while it runs.
pub fn weights_can_change(request: &Request, inventory: &Inventory) -> bool {
    Planner::new(request, inventory).weights_can_change()
}

/// A Ray cluster on every node of `inventory`, with no server.
pub fn plan_ray(request: &Request, inventory: &Inventory) -> Plan {
    let mut planner = Planner::new(request, inventory);
    let group = planner.ray_only();
    Plan {
        layout: Layout::Dp,
        backend: crate::values::Backend::Ray,
        groups: vec![group],
        restarts: 0,
        notes: Vec::new(),
        ports_used: planner.ports_used,
    }
}
