//! The messages, in the order of a service's life.

use crate::files::{FileAnswer, FileRequest};
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::service::gpus::Portion;
use slurm_vllm_plan::service::{Launch, Listener, NodeReport};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

/// Raised whenever a message changes, since a package can be upgraded node by node.
pub const PROTOCOL: u32 = 6;

/// How often an agent shows that it runs.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// How often an agent measures what a starting launch has read. That takes a look at every process
/// on the node, so it is only as often as the limit on a start without progress needs.
pub fn measuring_period(patience: Duration) -> Duration {
    (patience / 60).clamp(HEARTBEAT, 10 * HEARTBEAT)
}

pub type Environment = BTreeMap<String, String>;

/// One launch of one run of a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaunchId {
    pub group: GroupId,
    /// Its place in the group's plan.
    pub index: usize,
    pub run: u32,
}

/// The first message to an agent.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub job: u32,
    pub service: String,
    /// The script's environment and directory at the call.
    pub env: Environment,
    pub cwd: String,
    /// With this, `env` is the one inside, and `cwd` is where the container was started.
    pub container: Option<ContainerSetup>,
    /// What `srun` was given for the agents, beside which an agent sees what its step added.
    pub step_env: Environment,
    /// The variables that the script has set, changed or removed, which a step must not undo.
    pub own_variables: Vec<String>,
    pub portion: Portion,
    /// Whether the launches are offline workers.
    pub is_offline: bool,
    /// How long an agent that cannot reach the supervisor's node keeps its engines, and keeps trying.
    pub link_timeout: Duration,
    /// See [`measuring_period`].
    pub measuring_period: Duration,
    pub log_mode: u32,
    pub scratch: String,
    pub log_dir: String,
    /// The user's folder for what later jobs reuse.
    pub cache_dir: Option<String>,
    pub ports: RangeInclusive<u16>,
    /// Values to blank out of all output.
    pub secrets: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ContainerSetup {
    /// The host's variables when the script started its container.
    pub host_env: Environment,
    /// The directory of the call, inside.
    pub cwd: String,
    /// The paths that a copy must have too, each with a digest or with nothing.
    pub expected: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    /// Lets go of any claim, and asks for a [`NodeReport`].
    Survey,
    Claim(Box<Claim>),
    /// Checks that these agents' ports can be reached.
    Reach(Vec<SocketAddr>),
    Files {
        request: FileRequest,
        patience: Duration,
    },
    Warm(Box<Warm>),
    /// Where the server of a group listens, for the tunnels to it.
    Tunnel(GroupId, Listener),
    Start {
        id: LaunchId,
        launch: Box<Launch>,
        pin_cpus: bool,
    },
    /// The launch serves: its start need no longer be watched.
    Serving(LaunchId),
    Stop {
        id: LaunchId,
        grace: Duration,
    },
    /// The service is ending: the next one should wait for its leases.
    Stopping,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FromAgent {
    Report(Box<NodeReport>),
    /// `spare` has an empty folder for each of [`Claim::folders`] that the node lacks.
    Claimed {
        ports: Vec<u16>,
        /// Where the agent listens, if the claim asked for that.
        agent_port: Option<u16>,
        spare: BTreeMap<String, String>,
    },
    Reached,
    Files(Result<FileAnswer, String>),
    /// `contested`: another service took something since the report, so a new plan may work.
    Refused {
        reason: String,
        contested: bool,
    },
    /// A head's output, in whole lines.
    Output {
        id: LaunchId,
        is_stderr: bool,
        text: String,
    },
    /// A line of any launch that has a meaning.
    Notice {
        id: LaunchId,
        line: String,
    },
    /// The launch's own process has ended; `last_line` is the last that it printed.
    Exited {
        id: LaunchId,
        end: End,
        last_line: String,
        /// Whether it had been told to stop by then.
        was_asked: bool,
    },
    /// Nothing of the launch is left.
    Gone(LaunchId),
    /// With the launches that have printed or read something since the last one.
    Heartbeat(Vec<LaunchId>),
    /// A line for the job's output.
    Remark(String),
    /// The agent got TERM, which by itself ends nothing.
    Signalled,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Status(i32),
    Signal(i32),
    /// The kernel killed something on the node for lack of memory meanwhile.
    OutOfMemory,
    NotStarted(String),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub gpus: Vec<String>,
    pub ports: u16,
    /// The script's own host and port, where vLLM will listen on them here.
    pub endpoint: Option<(Option<String>, u16)>,
    /// Whether the gateway or other agents will connect to this one.
    pub needs_agent_port: bool,
    /// What makes up the script's Python environment, which has to be the same here.
    pub software: Vec<String>,
    /// The script's folders that a launch needs, though they may be empty.
    pub folders: Vec<String>,
}

/// Weights to read while Python is still importing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Warm {
    pub files: Vec<(String, u64)>,
    pub stages: std::ops::Range<u32>,
    pub pp: u32,
    pub memory_bytes: u64,
    pub vllm_prefetches: bool,
}
