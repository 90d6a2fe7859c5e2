//! The service's agents: the Slurm steps that start them, and their connections.

use super::srun::Steps;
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
use std::sync::Arc;
use std::time::Duration;

/// For dismissed agents to clear up; a step with a lost node never ends by itself.
const STEP_END_TIME: Duration = Duration::from_secs(5);
const LOST_STEP_END_TIME: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct Agents {
    links: BTreeMap<NodeId, Link>,
    /// `None` while no agent is wanted.
    steps: Option<Steps>,
    /// Where agents find the supervisor, best first.
    addresses: Vec<SocketAddr>,
    _port: Option<Lease>,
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
        let mut interfaces = os::net::interfaces();
        interfaces.retain(|interface| interface.is_routable() || interface.address.is_loopback());
        interfaces.sort_by_key(|interface| (!interface.is_routable(), interface.address.is_ipv6()));
        let addresses = interfaces.iter().map(|interface| SocketAddr::new(interface.address, port));
        (self.addresses, self._port) = (addresses.collect(), Some(lease));
        self.start(service, &service.hosts)?;

        let by_name = service.hosts.iter().map(|(id, host)| (host.name.clone(), *id));
        let (by_name, events) =
            (Arc::new(HashMap::<_, _>::from_iter(by_name)), service.events.clone());
        let tell = move |name: &str, heard| {
            let Some(&node) = by_name.get(name) else { return };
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

    pub fn start(&mut self, service: &Service, hosts: &BTreeMap<NodeId, Host>) -> Result<()> {
        self.steps = Some(Steps::start(service, hosts, &self.addresses)?);
        Ok(())
    }

    /// False between the end of one set of agents and the start of the next.
    pub fn are_wanted(&self) -> bool {
        self.steps.is_some()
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

    /// Dismisses every agent at once. The returned future waits for their steps to end.
    pub fn dismiss_all(&mut self, are_some_absent: bool) -> impl Future<Output = ()> + use<> {
        self.links.clear();
        let steps = self.steps.take();
        let patience = if are_some_absent { LOST_STEP_END_TIME } else { STEP_END_TIME };
        async move {
            if let Some(steps) = steps {
                steps.finish(patience).await;
            }
        }
    }
}
