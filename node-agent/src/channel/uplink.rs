//! The agent's end of its session with the supervisor.
//!
//! When the supervisor falls silent, the agent makes a new connection and does not wait for TCP,
//! whose pauses grow with the length of a cut. It keeps the old one until the new one is accepted.
//! A broken connection proves nothing: the supervisor has ended only if it says so, or if its node
//! refuses a new one.

use super::Keys;
use super::dial::{Dialer, RETRY_EVERY, Redial, is_refusal};
use super::session::{Cause, Event, Session, Stream};
use anyhow::Result;
use slurm_vllm_control::messages::{FromAgent, HEARTBEAT, Setup, ToAgent};
use std::net::SocketAddr;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

/// The supervisor writes once in each heartbeat, so this much silence is no accident of timing.
const CUT_OFF_AFTER: Duration = Duration::from_secs(4);
/// With less, the agent would give up before it had tried a new connection.
const LEAST_LINK_TIMEOUT: Duration = Duration::from_secs(10);
/// A node that refuses connections after being away for this long has probably been rebooted.
const REBOOT_TIME: Duration = Duration::from_secs(10);
/// While the agent is cut off, it keeps no further output once this much waits to be sent.
const MAX_BACKLOG: usize = 4 << 20;

pub type Outbox = mpsc::UnboundedSender<FromAgent>;

/// What the agent knows of its supervisor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Contact {
    /// Nothing has come for this long. It is counted in ticks, and so stands still while the job
    /// is suspended.
    Silent(Duration),
    /// The supervisor has ended, or has dismissed this agent.
    Closed,
    /// Its node has not answered for the setup's `link_timeout`, or came back without it.
    Lost,
}

pub struct Uplink {
    pub setup: Setup,
    pub orders: mpsc::UnboundedReceiver<ToAgent>,
    pub outbox: Outbox,
    /// Is set at each heartbeat, and at the end.
    pub contact: watch::Receiver<Contact>,
    /// Dropping it closes the connection, which the supervisor takes for the agent's end.
    pub task: JoinSet<()>,
}

/// Joins the supervisor at the first of `addresses` that works. `None` if it does not want this
/// agent.
pub async fn open(keys: Keys, node: &str, addresses: &[SocketAddr]) -> Result<Option<Uplink>> {
    let dialer = Dialer::new(keys, node);
    let first = dialer.first(addresses).await?;
    Ok(first.map(|(address, stream, setup)| start(node, setup, stream, (dialer, address))))
}

fn start<S: Stream + Send + 'static>(
    node: &str,
    setup: Setup,
    stream: S,
    dialer: impl Redial<Stream = S> + Send + Sync + 'static,
) -> Uplink {
    let (outbox, outgoing) = mpsc::unbounded_channel();
    let (incoming, orders) = mpsc::unbounded_channel();
    let (status, contact) = watch::channel(Contact::Silent(Duration::ZERO));
    let mut state = State {
        node: node.into(),
        session: Session::new(),
        link_timeout: setup.link_timeout.max(LEAST_LINK_TIMEOUT),
        silence: Duration::ZERO,
        unreachable: Duration::ZERO,
        bytes_left_out: 0,
    };
    state.session.attach(stream, Vec::new());
    let mut task = JoinSet::new();
    task.spawn(async move {
        let last = state.run(&dialer, outgoing, incoming, &status).await;
        debug!(?last, "the session with the supervisor is over");
        status.send_replace(last);
    });
    Uplink { setup, orders, outbox, contact, task }
}

struct State<S> {
    node: String,
    session: Session<S>,
    link_timeout: Duration,
    silence: Duration,
    /// The part of `silence` in which the supervisor's kernel was not known to answer.
    unreachable: Duration,
    bytes_left_out: usize,
}

impl<S: Stream> State<S> {
    /// Passes messages both ways, and returns how the session ended.
    async fn run(
        mut self,
        dialer: &impl Redial<Stream = S>,
        mut outgoing: mpsc::UnboundedReceiver<FromAgent>,
        incoming: mpsc::UnboundedSender<ToAgent>,
        status: &watch::Sender<Contact>,
    ) -> Contact {
        let mut ticks = crate::host::ticks(Instant::now() + HEARTBEAT, HEARTBEAT);
        let (mut attempt, mut next_attempt, mut last_failure) = (None, Instant::now(), None);
        let mut batch = Vec::new();
        loop {
            if self.is_cut_off() && attempt.is_none() {
                let start = next_attempt.max(Instant::now());
                next_attempt = start + RETRY_EVERY;
                attempt = Some(Box::pin(async move {
                    sleep_until(start).await;
                    dialer.redial().await
                }));
            }
            tokio::select! {
                1.. = outgoing.recv_many(&mut batch, 256) => {
                    batch.drain(..).for_each(|message| self.send(&message));
                }
                event = self.session.next() => match event {
                    Event::Message(order) => drop(incoming.send(order)),
                    Event::End => return Contact::Closed,
                    Event::Disconnected(Cause::Unreadable) => {
                        warn!("{}", super::UNREADABLE);
                        return Contact::Closed;
                    }
                    Event::Disconnected(cause) => debug!(?cause, "lost the connection to the supervisor"),
                },
                Some(result) = async { Some(attempt.as_mut()?.await) } => {
                    attempt = None;
                    match result {
                        Ok(Some(stream)) => {
                            debug!(silence = ?self.silence, "connected to the supervisor again");
                            self.session.attach(stream, Vec::new());
                            self.hear();
                            last_failure = None;
                        }
                        Ok(None) => return Contact::Closed,
                        Err(error) if is_refusal(&error) && self.is_cut_off() => {
                            let was_away = self.unreachable >= REBOOT_TIME;
                            return if was_away { Contact::Lost } else { Contact::Closed };
                        }
                        // One line is enough for a cut of any length.
                        Err(error) => if last_failure.replace(error.kind()).is_none() {
                            debug!(%error, "cannot reach the supervisor; still trying");
                        },
                    }
                }
                _ = ticks.tick() => {
                    self.tick(dialer.is_on_hold());
                    if self.unreachable >= self.link_timeout {
                        return Contact::Lost;
                    }
                    status.send_replace(Contact::Silent(self.silence));
                }
            }
        }
    }

    fn is_cut_off(&self) -> bool {
        !self.session.is_connected() || self.silence >= CUT_OFF_AFTER
    }

    fn tick(&mut self, is_on_hold: bool) {
        if self.session.take_heard() {
            self.hear();
            self.session.acknowledge();
        }
        self.silence += HEARTBEAT;
        if !is_on_hold {
            self.unreachable += HEARTBEAT;
        }
    }

    fn hear(&mut self) {
        (self.silence, self.unreachable) = Default::default();
        if let bytes @ 1.. = std::mem::take(&mut self.bytes_left_out) {
            self.session.send(&FromAgent::Remark(format!(
                "warning: {bytes} bytes of output were left out while {} was cut off; its log has them",
                self.node
            )));
        }
    }

    fn send(&mut self, message: &FromAgent) {
        match message {
            FromAgent::Heartbeat(_) if self.is_cut_off() => {}
            FromAgent::Output { text, .. }
                if self.is_cut_off() && self.session.backlog_bytes() >= MAX_BACKLOG =>
            {
                self.bytes_left_out += text.len();
            }
            _ => self.session.send(message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::channel::testing::{Pipe, launch_id, pipe, setup};
    use std::io::{self, ErrorKind};
    use std::sync::{Arc, Mutex};

    /// What the next attempt to connect will find.
    enum Network {
        Down,
        Refusing,
        /// The kernel accepts, and the supervisor never answers.
        Stopped,
        Up(Pipe),
    }

    impl Redial for Arc<Mutex<Network>> {
        type Stream = Pipe;

        async fn redial(&self) -> io::Result<Option<Pipe>> {
            if self.is_on_hold() {
                std::future::pending::<()>().await;
            }
            match std::mem::replace(&mut *self.lock().unwrap(), Network::Down) {
                Network::Up(stream) => Ok(Some(stream)),
                Network::Refusing => Err(ErrorKind::ConnectionRefused.into()),
                _ => Err(ErrorKind::TimedOut.into()),
            }
        }

        fn is_on_hold(&self) -> bool {
            matches!(*self.lock().unwrap(), Network::Stopped)
        }
    }

    /// An uplink, and the far end of its first connection, on which nothing is sent.
    fn silent(network: Network) -> (Uplink, Arc<Mutex<Network>>, Pipe) {
        let ((near, far), network) = (pipe(4096), Arc::new(Mutex::new(network)));
        (start("n2", setup(), near, network.clone()), network, far)
    }

    /// Waits for so many seconds of silence, or for the end of the session.
    async fn after(uplink: &mut Uplink, seconds: u64) -> Contact {
        let is_due = |contact: &Contact| !matches!(contact, Contact::Silent(time) if time.as_secs() < seconds);
        *uplink.contact.wait_for(is_due).await.unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_that_stays_away_is_given_up_at_the_link_timeout() {
        let (began, (mut uplink, _, _far)) = (Instant::now(), silent(Network::Down));
        assert_eq!(after(&mut uplink, u64::MAX).await, Contact::Lost);
        assert_eq!(began.elapsed(), setup().link_timeout);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stopped_supervisor_is_waited_for_beyond_the_link_timeout() {
        let (mut uplink, _, _far) = silent(Network::Stopped);
        let long = setup().link_timeout * 3;
        assert_eq!(after(&mut uplink, long.as_secs()).await, Contact::Silent(long));
    }

    #[tokio::test(start_paused = true)]
    async fn a_dead_supervisor_ends_the_session_at_once() {
        let (began, (mut uplink, _, far)) = (Instant::now(), silent(Network::Refusing));
        drop(far);
        assert_eq!(after(&mut uplink, u64::MAX).await, Contact::Closed);
        assert!(began.elapsed() < RETRY_EVERY);
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_that_comes_back_without_the_supervisor_was_lost() {
        let (mut uplink, network, _far) = silent(Network::Down);
        after(&mut uplink, 60).await;
        *network.lock().unwrap() = Network::Refusing;
        assert_eq!(after(&mut uplink, 62).await, Contact::Lost);
    }

    #[tokio::test(start_paused = true)]
    async fn a_cut_costs_only_heartbeats_and_the_output_beyond_the_cap() {
        let (mut uplink, network, _far) = silent(Network::Down);
        after(&mut uplink, 200).await;
        let id = launch_id();
        let output = FromAgent::Output { id, is_stderr: false, text: "x".repeat(MAX_BACKLOG) };
        let notice = FromAgent::Notice { id, line: "a line".into() };
        let (beat, gone) = (FromAgent::Heartbeat(Vec::new()), FromAgent::Gone(id));
        for message in [&beat, &output, &output, &notice, &gone] {
            uplink.outbox.send(message.clone()).unwrap();
        }
        after(&mut uplink, 201).await;

        let (began, (near, far), mut supervisor) = (Instant::now(), pipe(1 << 16), Session::new());
        *network.lock().unwrap() = Network::Up(near);
        supervisor.attach(far, Vec::new());
        let remark = FromAgent::Remark(format!(
            "warning: {MAX_BACKLOG} bytes of output were left out while n2 was cut off; its log has them"
        ));
        for expected in [output, notice, gone, remark] {
            assert!(supervisor.next().await == Event::Message(expected));
        }
        assert!(began.elapsed() <= RETRY_EVERY);
    }
}
