//! What a service's state is told, and what it asks for in return.

use super::Counters;
use crate::ending::Outcome;
use crate::messages::{FromAgent, ToAgent};
use crate::scaling::News;
use nix::sys::signal::Signal;
use slurm_vllm_plan::ids::{GroupId, NodeId};
use slurm_vllm_plan::service::paths::Moved;
use slurm_vllm_plan::service::{Host, Launch, Planner};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

pub enum Event {
    /// A node's agent has connected for the first time.
    Joined(NodeId, Route),
    Agent(NodeId, FromAgent),
    /// A node's agent is gone for good, for this reason.
    Lost(NodeId, String),
    /// `srun` has printed a line, which may say that some nodes have no agent.
    SrunSaid {
        job: u32,
        line: String,
        failed: Vec<NodeId>,
    },
    SrunEnded(Vec<NodeId>),
    Inspected(Box<Inspection>),
    /// The answer to [`Action::CopyFiles`], in one or more parts.
    Files {
        ticket: u32,
        nodes: Vec<NodeId>,
        outcome: Copied,
    },
    /// The answer to [`Action::OpenEndpoint`].
    EndpointOpened,
    /// Something that the whole service needs has failed, for this reason.
    Failed(String),
    Watched {
        group: GroupId,
        run: u32,
        finding: Finding,
    },
    /// How many requests the gateway has sent to each group in all, and whether it holds any now.
    Traffic {
        sent: Vec<u64>,
        is_busy: bool,
    },
    /// For a service with a range: its work, an extra job's start, and all else that bears on it.
    Work(Work),
    JobStarted(Started),
    Scaling(News),
    Stop(Stop),
    /// [`TICK`](super::TICK) has passed. There is no other clock, so a suspended job or a starved
    /// supervisor does not take its own pause for a node's silence.
    Tick,
}

/// The requests or the tasks that a service has at one moment.
#[derive(Debug, Clone, Default)]
pub struct Work {
    /// By the clock of [`crate::scaling`].
    pub at: Duration,
    /// Those that wait for a replica.
    pub queued: u64,
    pub in_flight: BTreeMap<GroupId, u64>,
    /// The longest that has ended since the last time.
    pub longest: Duration,
}

#[derive(Debug, Clone, Default)]
pub struct Started {
    pub job: u32,
    pub hosts: Vec<Host>,
    pub time_left: Option<Duration>,
    /// See [`slurm_vllm_plan::service::Container::step_flags`].
    pub step_flags: BTreeMap<u32, Vec<String>>,
}

/// The two ends of an agent's connection.
#[derive(Debug, Clone, Copy)]
pub struct Route {
    pub agent: IpAddr,
    pub supervisor: IpAddr,
}

/// What has been found out on the script's node while the agents started.
pub struct Inspection {
    pub planner: Planner,
    /// What makes up the script's Python environment, which has to be the same on every node.
    pub software: Vec<String>,
    /// The script's folders that a launch needs, though they may be empty.
    pub folders: Vec<String>,
    /// The files of weights that vLLM will read in the ordinary way, with their sizes.
    pub weights: Vec<(String, u64)>,
    /// A line for the job's output.
    pub note: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Copied {
    /// The nodes have all that they need, and the copies are at these paths.
    Done(Moved),
    /// The nodes were much slower than the others, which did not wait for them.
    LeftBehind,
    Failed(String),
}

/// What the watch over a group's server has found.
#[derive(Debug, Clone, PartialEq)]
pub enum Finding {
    /// With the counters at that moment, and why no token could be asked for, if so.
    Ready {
        counters: Vec<Counters>,
        unverified: Option<String>,
    },
    /// The server is back after its node's silence, and has caught up with the others.
    Resumed,
    Counters(Vec<Counters>),
    /// The counters of a server that is about to be stopped.
    LastCounters(Vec<Counters>),
    /// Each rank is about to get a request of ours.
    Probing,
    /// The server was put to sleep or paused, or no longer is. Each run begins awake.
    Sleeping(bool),
    /// It has loaded, but waits until it can be given what the others serve.
    Held(String),
    /// It has loaded, and waits for the script's own engine.
    Waiting,
    /// What the user should know of it, as the end of a sentence that starts with its name.
    Remark(String),
    /// It cannot be given the weights that the service has, and no other new replica could.
    Unfit(String),
    Broken {
        reason: String,
        may_restart: bool,
        /// The data-parallel rank at fault, where that is known.
        rank: Option<u32>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// One that vLLM stops for. Its sender may have signalled the engines too.
    Signal(Signal),
    Dismissed,
    ScriptEnded,
    /// Its offline work is done.
    Finished,
}

impl Stop {
    pub fn outcome(self) -> Outcome {
        if self == Self::Dismissed { Outcome::Stopped } else { Outcome::Signalled }
    }

    pub fn status_before_ready(self) -> i32 {
        128 + if let Self::Signal(signal) = self { signal } else { Signal::SIGTERM } as i32
    }
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(NodeId, ToAgent),
    /// Let the script start its own `LLM`, with this launch's flags and variables.
    StartInScript(Box<Launch>),
    /// Close the node's connection, which ends its agent and all that it runs.
    Dismiss(NodeId),
    /// Dismiss every agent, and start new ones in one Slurm step on the hosts as
    /// [`State::facts`](super::State::facts) now has them.
    RestartAgents,
    /// Submit an extra job, which is to keep off these nodes.
    Submit(Vec<String>),
    ListJobs,
    /// Start agents on an extra job's hosts, as [`State::facts`](super::State::facts) has them.
    StartAgents(u32),
    /// End an extra job, or take it out of the queue.
    Release(u32),
    /// Give it no new work, and blame its end on none of the work that it has.
    Drain(GroupId),
    /// Let the script's other services plan.
    EndTurn,
    /// Give the nodes the script's files that they cannot see. With `may_leave`, do not hold most
    /// of them up for a slow one.
    CopyFiles {
        ticket: u32,
        nodes: Vec<NodeId>,
        may_leave: bool,
    },
    /// Keep the other nodes' copies up to date without waiting for this one.
    LeaveBehind(NodeId),
    OpenEndpoint,
    /// Probe the group's server, let it take requests, and then watch it.
    Watch {
        group: GroupId,
        run: u32,
    },
    /// The same for a server that served before its node went silent.
    Resume {
        group: GroupId,
        run: u32,
    },
    /// Its server may be about to listen.
    Wake(GroupId),
    Unwatch(GroupId),
    /// Stop watching it, and send its requests elsewhere until it is resumed.
    Suspend(GroupId),
    /// Stop watching it, and take it out of the gateway.
    Withdraw(GroupId),
    /// It will not run again, so nothing should wait for it.
    Retire(GroupId),
    Say(String),
    Output {
        is_stderr: bool,
        text: String,
    },
    /// The first group serves.
    Opened,
}
