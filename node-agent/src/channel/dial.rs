//! How an agent makes a connection to its supervisor.

use super::greeting::{Hello, Release, Reply};
use super::tls::{HANDSHAKE_TIME, Outgoing, Purpose};
use super::{Keys, encode, receive};
use crate::host::{os, slurm};
use anyhow::{Result, bail};
use slurm_vllm_control::messages::{PROTOCOL, Setup};
use socket2::{SockRef, TcpKeepalive};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{debug, warn};

/// The least time from the start of one attempt to the start of the next.
pub const RETRY_EVERY: Duration = Duration::from_millis(250);
/// TCP repeats its first packet ever more slowly, so a new attempt finds the network sooner.
pub const CONNECT_TIME: Duration = Duration::from_millis(2500);
/// How long the supervisor's kernel may be silent while a connection is being greeted.
const GREETING_SILENCE: Duration = Duration::from_secs(4);
/// How long a new agent keeps trying. A firewall looks just like a cut, and has to be reported.
const FIRST_CONNECTION_TIME: Duration = Duration::from_secs(60);

/// Makes further connections to a supervisor that has been reached before.
pub trait Redial {
    type Stream;

    /// `None` if the agent has been dismissed. A call must not be abandoned while the agent lives:
    /// the supervisor takes a closed connection for the agent's end.
    fn redial(&self) -> impl Future<Output = io::Result<Option<Self::Stream>>> + Send;

    /// Whether the supervisor's kernel holds a connection that the supervisor has yet to answer.
    fn is_on_hold(&self) -> bool;
}

/// Whether a failed attempt shows that the supervisor does not listen at that address.
pub fn is_refusal(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidData)
}

pub struct Dialer {
    keys: Keys,
    node: String,
    agent: u64,
    attempts: AtomicU64,
    is_on_hold: AtomicBool,
}

impl Dialer {
    pub fn new(keys: Keys, node: &str) -> Self {
        let agent = u64::from_le_bytes(os::random());
        Self { keys, node: node.into(), agent, attempts: 0.into(), is_on_hold: false.into() }
    }

    /// Tries `addresses` in order, again and again, until one works or all refuse. `None` if the
    /// supervisor does not want this agent.
    pub async fn first(
        &self,
        addresses: &[SocketAddr],
    ) -> Result<Option<(SocketAddr, Outgoing, Setup)>> {
        let (began, mut has_warned) = (Instant::now(), false);
        loop {
            let (round, mut failures, mut all_refuse) = (Instant::now(), Vec::new(), true);
            for &address in addresses {
                match self.dial(address, true).await {
                    Ok((stream, Reply::Welcome(Some(setup)))) => {
                        debug!(%address, "connected to the supervisor");
                        return Ok(Some((address, stream, setup)));
                    }
                    Ok(_) => return Ok(None),
                    Err(error) => {
                        all_refuse &= is_refusal(&error);
                        failures.push(format!("{address}: {error}"));
                    }
                }
            }
            let failures = failures.join("; ");
            if all_refuse || began.elapsed() >= FIRST_CONNECTION_TIME {
                bail!(
                    "cannot reach the script's node ({failures}); nodes must be able to open TCP connections to each other"
                );
            }
            if !std::mem::replace(&mut has_warned, true) {
                warn!("cannot reach the script's node yet ({failures})");
            }
            sleep_until(round + RETRY_EVERY).await;
        }
    }

    async fn dial(
        &self,
        address: SocketAddr,
        is_first: bool,
    ) -> io::Result<(Outgoing, Reply<Setup>)> {
        let tcp = timeout(CONNECT_TIME, TcpStream::connect(address))
            .await
            .unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))?;
        // With nothing listening, a port of this node can be connected to itself.
        if tcp.local_addr()? == address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        self.is_on_hold.store(true, Relaxed);
        let greeted = self.greet(tcp, is_first).await;
        self.is_on_hold.store(false, Relaxed);
        greeted
    }

    /// Waits for as long as the supervisor's kernel answers, since a stopped supervisor may go on.
    async fn greet(&self, tcp: TcpStream, is_first: bool) -> io::Result<(Outgoing, Reply<Setup>)> {
        let second = Duration::from_secs(1);
        let socket = SockRef::from(&tcp);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second))?;
        socket.set_tcp_user_timeout(Some(GREETING_SILENCE))?;
        let handshake = self.keys.connect(Purpose::Agent, tcp);
        // An address that has never worked may be a stranger's, who never answers.
        let stream =
            if is_first { timeout(HANDSHAKE_TIME, handshake).await? } else { handshake.await };
        let mut stream = stream.map_err(|error| match error.kind() {
            ErrorKind::InvalidData => io::Error::new(
                error.kind(),
                "what listens there is not this service, or has another release of slurm-vllm",
            ),
            _ => error,
        })?;
        let hello = Hello {
            release: Release { protocol: PROTOCOL, node: self.node.clone(), job: slurm::own_job() },
            agent: self.agent,
            attempt: self.attempts.fetch_add(1, Relaxed) + 1,
            needs_setup: is_first,
        };
        stream.write_all(&encode(&hello)).await?;
        stream.flush().await?;
        let reply = receive(&mut stream).await?.ok_or(ErrorKind::UnexpectedEof)?;
        // From here on the connection must outlast a cut, until another has replaced it.
        let socket = SockRef::from(stream.get_ref().0);
        socket.set_keepalive(false)?;
        socket.set_tcp_user_timeout(None)?;
        Ok((stream, reply))
    }
}

impl Redial for (Dialer, SocketAddr) {
    type Stream = Outgoing;

    async fn redial(&self) -> io::Result<Option<Outgoing>> {
        let (stream, reply) = self.0.dial(self.1, false).await?;
        Ok(matches!(reply, Reply::Welcome(_)).then_some(stream))
    }

    fn is_on_hold(&self) -> bool {
        self.0.is_on_hold.load(Relaxed)
    }
}
