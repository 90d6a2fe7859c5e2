//! The supervisor's end of its sessions with the agents.
//!
//! A session outlives a network cut: the agent connects again, and the supervisor sees only silence
//! and then messages. See [`super::uplink`] for the other end.

use super::greeting::{Hello, Release, Reply};
use super::session::{Cause, Event, Session};
use super::tls::{HANDSHAKE_TIME, Incoming, Purpose};
use super::{Keys, encode, receive};
use serde::Deserialize;
use slurm_vllm_control::files::{FileAnswer, FileRequest};
use slurm_vllm_control::messages::{FromAgent, HEARTBEAT, PROTOCOL, Setup, ToAgent};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, PoisonError};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;
use tracing::debug;

/// A reset may come from a firewall, or be meant for a connection that the agent has given up. An
/// agent that lives is back within this many heartbeats.
const BEATS_AFTER_RESET: u32 = 5;

/// What the supervisor learns about the agent of one node.
#[derive(Debug)]
pub enum Heard {
    /// Comes once for each agent process.
    Joined(Link),
    Message(FromAgent),
    /// The agent is gone for good, for this reason. An agent of another release ends without
    /// having joined.
    Ended(String),
}

/// The supervisor's hold on one agent. Dropping it dismisses the agent, which is heard no more.
#[derive(Debug)]
pub struct Link {
    /// The addresses of the two ends of its first connection.
    pub agent_address: IpAddr,
    pub our_address: IpAddr,
    pub files: FileLine,
    orders: mpsc::UnboundedSender<ToAgent>,
}

impl Link {
    pub fn send(&self, order: ToAgent) {
        let _ = self.orders.send(order);
    }
}

/// Asks an agent about files from any task, and does not keep the agent from being dismissed.
#[derive(Debug, Clone)]
pub struct FileLine {
    orders: mpsc::WeakUnboundedSender<ToAgent>,
    answers: Arc<Mutex<mpsc::UnboundedReceiver<Result<FileAnswer, String>>>>,
}

impl FileLine {
    /// `None` if the agent is lost. If the caller stops waiting, the answer is thrown away.
    pub async fn ask(
        &self,
        request: FileRequest,
        patience: Duration,
    ) -> Option<Result<FileAnswer, String>> {
        let mut answers = self.answers.clone().lock_owned().await;
        self.orders.upgrade()?.send(ToAgent::Files { request, patience }).ok()?;
        // The task outlives a cancelled caller, so the next one never gets this answer.
        tokio::spawn(async move { answers.recv().await }).await.ok()?
    }
}

/// Where to hand the later connections of each agent process. An entry stays when its session has
/// ended, so that the agent cannot join a second time.
type Sessions = std::sync::Mutex<HashMap<u64, mpsc::UnboundedSender<(Hello, Incoming)>>>;

/// Accepts agents for ever, and calls `tell` with a job, a node's name and what was heard there.
pub async fn accept(
    listener: TcpListener,
    keys: Keys,
    setup: Arc<Setup>,
    tell: impl Fn(Option<u32>, &str, Heard) + Clone + Send + Sync + 'static,
) {
    let sessions = Arc::new(Sessions::default());
    let handle = move |stream| async move { greet(stream, &sessions, &setup, tell).await };
    keys.listen(Purpose::Agent, listener, handle).await
}

/// Hands a connection to its agent's session. If it is the agent's first, runs that session.
async fn greet(
    mut stream: Incoming,
    sessions: &Sessions,
    setup: &Setup,
    tell: impl Fn(Option<u32>, &str, Heard),
) -> io::Result<()> {
    let hello: serde_json::Value = timeout(HANDSHAKE_TIME, receive(&mut stream))
        .await??
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    let Release { protocol, node, job } = Release::deserialize(&hello)?;
    let tell = move |node: &str, heard| tell(job, node, heard);
    if protocol != PROTOCOL {
        let why = "it has another release of slurm-vllm; install the same on every node";
        tell(&node, Heard::Ended(why.into()));
        return dismiss(stream).await;
    }
    let hello = Hello::deserialize(hello)?;
    let tcp = stream.get_ref().0;
    let (agent_address, our_address) =
        (tcp.peer_addr()?.ip().to_canonical(), tcp.local_addr()?.ip().to_canonical());
    let (handover, connections) =
        match sessions.lock().unwrap_or_else(PoisonError::into_inner).entry(hello.agent) {
            Entry::Occupied(known) => (known.get().clone(), None),
            Entry::Vacant(new) => {
                let (handover, connections) = mpsc::unbounded_channel();
                (new.insert(handover).clone(), Some(connections))
            }
        };
    if let Err(mpsc::error::SendError((_, stream))) = handover.send((hello, stream)) {
        debug!(node, "a dismissed agent came back");
        return dismiss(stream).await;
    }
    let Some(connections) = connections else { return Ok(()) };

    debug!(node, %agent_address, "an agent joined");
    let (orders, outgoing) = mpsc::unbounded_channel();
    let (answers, answered) = mpsc::unbounded_channel();
    let files = FileLine { orders: orders.downgrade(), answers: Arc::new(Mutex::new(answered)) };
    tell(&node, Heard::Joined(Link { agent_address, our_address, files, orders }));
    let mut session = Session::new();
    let agent = Agent { node: &node, setup, connections, orders: outgoing, answers };
    if agent.converse(&mut session, tell).await.is_none() {
        debug!(node, "dismissing its agent");
        session.end();
        // Closing first could reset the connection, and so discard the last orders.
        while session.is_connected() {
            session.next::<serde::de::IgnoredAny>().await;
        }
    }
    Ok(())
}

async fn dismiss(mut stream: Incoming) -> io::Result<()> {
    stream.write_all(&encode(&Reply::<()>::Dismissed)).await?;
    stream.shutdown().await
}

/// The queues of one agent's session. They close when it is over.
struct Agent<'a> {
    node: &'a str,
    setup: &'a Setup,
    connections: mpsc::UnboundedReceiver<(Hello, Incoming)>,
    orders: mpsc::UnboundedReceiver<ToAgent>,
    answers: mpsc::UnboundedSender<Result<FileAnswer, String>>,
}

impl Agent<'_> {
    /// Passes messages both ways. Returns why the agent is gone, or `None` once it is dismissed.
    async fn converse(
        mut self,
        session: &mut Session<Incoming>,
        tell: impl Fn(&str, Heard),
    ) -> Option<&'static str> {
        let node = self.node;
        let mut beats = crate::host::ticks(tokio::time::Instant::now(), HEARTBEAT);
        let (mut latest_attempt, mut beats_since_reset) = (0, None);
        let why = loop {
            tokio::select! {
                // A newer connection counts before the end of the one that it replaces.
                biased;
                Some((hello, stream)) = self.connections.recv() => {
                    if hello.attempt > latest_attempt {
                        debug!(node, hello.attempt, "its agent connected");
                        let welcome = Reply::Welcome(hello.needs_setup.then_some(self.setup));
                        session.attach(stream, encode(&welcome));
                        (latest_attempt, beats_since_reset) = (hello.attempt, None);
                    }
                }
                order = self.orders.recv() => session.send(&order?),
                _ = beats.tick() => {
                    session.acknowledge();
                    beats_since_reset = beats_since_reset.map(|beats| beats + 1);
                    if beats_since_reset > Some(BEATS_AFTER_RESET) {
                        break "the connection to its agent was reset, and the agent has not come back";
                    }
                }
                event = session.next() => match event {
                    Event::Message(_) if self.orders.is_closed() => {}
                    Event::Message(FromAgent::Files(answer)) => drop(self.answers.send(answer)),
                    Event::Message(message) => tell(node, Heard::Message(message)),
                    // An agent that lives closes a connection only after we have taken its next.
                    Event::End | Event::Disconnected(Cause::Closed) => break "its agent has ended",
                    Event::Disconnected(Cause::Unreadable) => break super::UNREADABLE,
                    Event::Disconnected(cause) => {
                        debug!(node, ?cause, "lost the connection to its agent");
                        beats_since_reset = (cause == Cause::Reset).then_some(0);
                    }
                },
            }
        };
        debug!(node, why, "its agent is gone");
        if !self.orders.is_closed() {
            tell(node, Heard::Ended(why.into()));
        }
        Some(why)
    }
}
