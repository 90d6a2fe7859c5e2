//! The service's agents: the Slurm steps that start them, and their connections.

use super::srun::{StepShape, Steps};
use super::{Input, Service};
use crate::channel::agents::{self, Heard, Link};
use crate::host::lease::Lease;
use crate::host::os;
use anyhow::Result;
use slurm_vllm_control::messages::ToAgent;
use slurm_vllm_control::service::{Event, Route};
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::service::Host;
use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tokio::task::JoinSet;

/// For dismissed agents to clear up; a step with a lost node never ends by itself.
const STEP_END_TIME: Duration = Duration::from_secs(5);
const LOST_STEP_END_TIME: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct Agents {
    links: BTreeMap<NodeId, Link>,
    /// By job. Empty while no agent is wanted.
    steps: BTreeMap<u32, Steps>,
    /// By the job and the name that an agent gives.
    nodes: Arc<Mutex<HashMap<(u32, String), NodeId>>>,
    /// Where agents find the supervisor.
    addresses: String,
    _port: Option<Lease>,
}

/// This host's addresses with `port`, best first, as [`crate::channel::SUPERVISOR`] has them.
pub fn own_addresses(port: u16) -> String {
    let mut interfaces = os::net::interfaces();
    interfaces.retain(|interface| interface.is_routable() || interface.address.is_loopback());
    interfaces.sort_by_key(|interface| (!interface.is_routable(), interface.address.is_ipv6()));
    Vec::from_iter(interfaces.iter().map(|it| SocketAddr::new(it.address, port).to_string()))
        .join(",")
}

impl Agents {
    /// Accepts agents for as long as the service lives, and starts one on each node.
    pub fn open(&mut self, service: &Service) -> Result<()> {
        let (listener, port, lease) = service.owner.listen(service.site.ports())?;
        if os::net::ephemeral_ports().contains(&port) {
            service.console.say(&format!(
            "warning: all of the ports {:?} lie in this node's ephemeral range, so any connection may take one from vLLM; ask an administrator to set `ports` in the site settings",
            service.site.ports()
        ));
        }
        (self.addresses, self._port) = (own_addresses(port), Some(lease));
        self.start(service, (service.job, &service.step_shape), &service.hosts)?;

        let (nodes, home, events) = (self.nodes.clone(), service.job, service.events.clone());
        let tell = move |job: Option<u32>, name: &str, heard| {
            let known = nodes.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(&node) = known.get(&(job.unwrap_or(home), name.into())) else { return };
            match heard {
                Heard::Joined(link) => events.bring(Input::Joined(node, link)),
                Heard::Message(message) => events.send(Event::Agent(node, message)),
                Heard::Ended(why) => events.send(Event::Lost(node, why)),
            }
        };
        tokio::spawn(agents::accept(
            listener,
            service.keys.clone(),
            Arc::new(service.setup()),
            tell,
        ));
        Ok(())
    }

    /// Starts agents on those of `hosts` that are the job's.
    pub fn start(
        &mut self,
        service: &Service,
        (job, shape): (u32, &StepShape),
        hosts: &BTreeMap<NodeId, Host>,
    ) -> Result<()> {
        let mut hosts = hosts.clone();
        hosts.retain(|id, _| id.job == job);
        let names = hosts.iter().map(|(id, host)| ((job, host.name.clone()), *id));
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner).extend(names);
        self.steps.insert(job, Steps::start(service, (job, shape), &hosts, &self.addresses)?);
        Ok(())
    }

    /// False between the end of one set of agents and the start of the next.
    pub fn are_wanted(&self) -> bool {
        !self.steps.is_empty()
    }

    pub fn add(&mut self, node: NodeId, link: Link) -> Event {
        let route = Route { agent: link.agent_address, supervisor: link.our_address };
        self.links.insert(node, link);
        Event::Joined(node, route)
    }

    pub fn link(&self, node: NodeId) -> Option<&Link> {
        self.links.get(&node)
    }

    pub fn send(&self, node: NodeId, order: ToAgent) {
        if let Some(link) = self.link(node) {
            link.send(order);
        }
    }

    pub fn send_to_all(&self, order: &ToAgent) {
        self.links.values().for_each(|link| link.send(order.clone()));
    }

    pub fn dismiss(&mut self, node: NodeId) {
        self.links.remove(&node);
    }

    /// Waits for the steps of a job whose agents have been dismissed.
    pub fn finish(&mut self, job: u32) -> impl Future<Output = ()> + use<> {
        let steps = self.steps.remove(&job);
        async move {
            if let Some(steps) = steps {
                steps.finish(STEP_END_TIME).await;
            }
        }
    }

    /// Dismisses every agent at once. The returned future waits for their steps to end.
    pub fn dismiss_all(&mut self, are_some_absent: bool) -> impl Future<Output = ()> + use<> {
        self.links.clear();
        let steps = std::mem::take(&mut self.steps).into_values();
        let patience = if are_some_absent { LOST_STEP_END_TIME } else { STEP_END_TIME };
        async move {
            JoinSet::from_iter(steps.map(|steps| steps.finish(patience))).join_all().await;
        }
    }
}
