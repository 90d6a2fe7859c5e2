//! What the wrapper, the parent of a job's script, decides: which signals the script gets, when it
//! is ended, and with what status its job ends.

mod policy;
mod services;
mod signals;
mod snapshot;
mod wrapper;

pub use policy::{DEFAULT_LIMIT, Decision, Policy, Reason};
pub use services::{Address, Outcome, ServiceId, ServiceKind, Services};
pub use signals::{Delivery, Group, Sent, WitnessReports};
pub use snapshot::{Activity, Attempt, Process, Snapshot, is_last_command, with_stirring_as_busy};
pub use wrapper::{Action, ConnectionId, Event, Notice, StepService, Wrapper};

/// How a process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Status(i32),
    Signal(i32),
}
