//! Gathers the facts for the policy in `control::ending`, and puts its decisions into words.

use super::activity::Observer;
use super::knocks::Knocks;
use crate::host::os::{self, sockets};
use crate::host::record;
use crate::host::say;
use nix::unistd::Pid;
use slurm_vllm_control::ending::{
    Address, DEFAULT_LIMIT, Decision, Look, Outcome, Policy, Reason, ServiceId,
};
use slurm_vllm_control::record::Record;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::values::NEVER;
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A longer gap between two readings of the clock means that the job was suspended.
const LONGEST_TICK: Duration = Duration::from_secs(3);

pub struct Ending {
    pub policy: Policy,
    pub knocks: Knocks,
    observer: Observer,
    /// The job's time limit, in seconds since 1970.
    pub time_limit: Option<u64>,
    /// The services in other steps, by their names and starts.
    in_steps: HashMap<(String, u64), ServiceId>,
    clock: (Duration, Instant),
    option: String,
}

impl Ending {
    pub fn new(options: &Options) -> Self {
        let by_default =
            options.timeout.map_or(DEFAULT_LIMIT, |timeout| timeout.min(DEFAULT_LIMIT));
        let limit = options.script_timeout.unwrap_or(by_default);
        Self {
            policy: Policy::new(Some(limit).filter(|limit| *limit != NEVER)),
            knocks: Knocks::default(),
            observer: Observer::default(),
            time_limit: None,
            in_steps: HashMap::new(),
            clock: (Duration::ZERO, Instant::now()),
            option: options.flag("script-timeout"),
        }
    }

    pub fn set_script(&mut self, text: String) {
        self.observer.script = text;
    }

    pub fn now(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.clock.1, Instant::now());
        self.clock.0 += (self.clock.1 - before).min(LONGEST_TICK);
        self.clock.0
    }

    pub fn started(&mut self, address: Address, is_ray: bool, script: &[Pid]) -> ServiceId {
        self.knocks.listen(&[]);
        self.knocks.note_logs(script);
        self.policy.services.started(address, is_ray)
    }

    pub fn ended(&mut self, service: ServiceId, outcome: Outcome, script: &[Pid]) {
        let now = self.now();
        if self.policy.services.ended(service, outcome, now) {
            self.knocks.note_logs(script);
            self.knocks.watch_logs();
        }
    }

    pub fn follow_steps(&mut self, records: &[Record], script: impl Fn() -> Vec<Pid>) {
        for record in records.iter().filter(|record| record.step.is_some()) {
            let key = (record.name.clone(), record.started);
            let id = self.in_steps.get(&key).copied().unwrap_or_else(|| {
                let address = match record.port {
                    _ if record.host != os::host_name() => Address::OtherNode,
                    Some(port) => Address::Port(port),
                    None => Address::Unknown,
                };
                self.started(address, false, &script())
            });
            self.in_steps.insert(key, id);
            if let Some(outcome) = record.outcome.filter(|_| self.policy.services.is_live(id)) {
                self.ended(id, outcome, &script());
            }
        }
    }

    /// Why the script must end now, if it must. `script` has all of its processes, parents first.
    pub fn verdict(&mut self, script: &[Pid], supervisors: &[Pid]) -> Option<String> {
        let knock = self.knocks.knock(script);
        let look = Look {
            processes: self.observer.look(script, supervisors, &self.knocks.logs),
            refusals: sockets::failed_connections(),
            knock,
            time_left: self
                .time_limit
                .map(|end| Duration::from_secs(end.saturating_sub(record::now()))),
        };
        let now = self.now();
        let decision = self.policy.decide(now, &look);
        self.knocks.listen(if let Decision::Listen(addresses) = &decision {
            addresses
        } else {
            &[]
        });
        let why = match decision {
            Decision::Leave | Decision::Listen(_) => return None,
            Decision::Warn => {
                say(
                    "warning: the service has ended, so its GPUs sit idle. The script goes on, as it may have other work; if it has none, `scancel` the job",
                );
                return None;
            }
            Decision::End(Reason::EndpointTaken) => {
                "another server answers on its port, and it would take those answers for its own"
            }
            Decision::End(Reason::Asleep { .. }) => "it has only waited since its service ended",
            Decision::End(Reason::Knocking) => {
                "it has only waited, and kept asking for a service that has ended"
            }
            Decision::End(Reason::Idle) => "it has been as idle as its service",
        };
        Some(format!("ending the script, as {why} ({}=off would leave it)", self.option))
    }
}
