//! The services that a script has started, and how each ended.

use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Failed,
    /// It failed, and another server has its endpoint.
    EndpointTaken,
    /// By `slurm-vllm stop`.
    Stopped,
    /// By `idle-timeout`.
    Idle,
    /// As the script wanted: by a signal, which is how it stops a server, or with its work done.
    Signalled,
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::EndpointTaken)
    }
}

/// Where a service's clients connect, as the script's node sees it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Address {
    Port(u16),
    Socket(String),
    OtherNode,
    /// It failed before that was known, or it is a Ray cluster.
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServiceId(usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServiceKind {
    Server,
    /// A Ray cluster, which the script's servers and programs run on. It answers no requests.
    Ray,
}

#[derive(Debug)]
struct Service {
    address: Address,
    kind: ServiceKind,
    end: Option<(Outcome, Duration)>,
}

/// In the order of their starts.
#[derive(Debug, Default)]
pub struct Services {
    all: Vec<Service>,
    last_ended: Option<usize>,
}

impl Services {
    pub fn started(&mut self, address: Address, kind: ServiceKind) -> ServiceId {
        self.all.push(Service { address, kind, end: None });
        ServiceId(self.all.len() - 1)
    }

    pub fn moved(&mut self, id: ServiceId, address: Address) {
        self.all[id.0].address = address;
    }

    pub fn is_live(&self, id: ServiceId) -> bool {
        self.all[id.0].end.is_none()
    }

    /// Only the first report of a service's end counts. Returns false for a later one.
    pub fn ended(&mut self, id: ServiceId, outcome: Outcome, now: Duration) -> bool {
        let was_live = self.is_live(id);
        let service = &mut self.all[id.0];
        service.end.get_or_insert((outcome, now));
        if was_live && (service.kind == ServiceKind::Server || outcome != Outcome::Signalled) {
            self.last_ended = Some(id.0);
        }
        was_live
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn any_serves(&self) -> bool {
        self.all.iter().any(|service| service.end.is_none() && service.kind == ServiceKind::Server)
    }

    pub(super) fn last_end(&self) -> Option<(Outcome, Duration)> {
        self.all[self.last_ended?].end
    }

    /// Whether the last service to start, or the last to end, failed.
    pub fn last_has_failed(&self) -> bool {
        let last_started = self.all.last().and_then(|service| service.end);
        [last_started, self.last_end()].iter().flatten().any(|(outcome, _)| outcome.is_failure())
    }

    /// Those that a script may be waiting for: none has taken their place, and the script has not
    /// stopped them itself and gone on to another.
    pub(super) fn dead(&self) -> impl Iterator<Item = (&Address, Outcome, Duration)> {
        self.all.iter().enumerate().filter_map(|(index, service)| {
            let ((outcome, at), later) = (service.end?, &self.all[index + 1..]);
            let is_replaced = |other: &Service| {
                other.address == service.address
                    || service.address == Address::Unknown
                    || outcome == Outcome::Signalled
            };
            (!later.iter().any(is_replaced)).then_some((&service.address, outcome, at))
        })
    }
}
