//! The connections to the agents, and the waiting for their answers before anything runs.

use super::console::Console;
use super::step::Host;
use super::{Event, Events};
use crate::channel::Keys;
use crate::channel::agents::{self, Heard, Link};
use anyhow::{Result, bail};
use slurm_vllm_control::messages::{FromAgent, Setup, ToAgent};
use slurm_vllm_plan::values::show_duration;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior};

pub const TICK: Duration = Duration::from_millis(250);
/// When to say which nodes a start is waiting for.
const REMARK_AFTER: Duration = Duration::from_secs(10);

pub struct Links {
    pub hosts: Vec<Host>,
    links: Vec<Option<Link>>,
    heard: Vec<Duration>,
    /// Counted in ticks, so that a suspended job or a starved supervisor does not take its own
    /// pause for the agents' silence.
    clock: Duration,
    silence_limit: Duration,
    ticks: Interval,
    events: mpsc::UnboundedReceiver<Event>,
    /// What srun has printed, for when it fails.
    step_lines: Vec<String>,
    joined: usize,
    /// A node whose agent went away unasked.
    pub lost: Option<String>,
}

/// Accepts agents for as long as the service lives.
pub async fn accept(
    listener: TcpListener,
    keys: Keys,
    hosts: Vec<Host>,
    setup: Arc<Setup>,
    events: Events,
) {
    let positions: Arc<HashMap<String, usize>> =
        Arc::new(hosts.into_iter().map(|host| host.name).zip(0..).collect());
    let tell = move |name: &str, heard| {
        let Some(&node) = positions.get(name) else { return };
        let _ = events.send(match heard {
            Heard::Joined(link) => Event::Joined(node, link),
            Heard::Message(message) => Event::Agent(node, message),
            Heard::Ended(why) => Event::Lost(node, why),
        });
    };
    agents::accept(listener, keys, setup, tell).await
}

impl Links {
    pub fn new(
        hosts: Vec<Host>,
        silence_limit: Duration,
        events: mpsc::UnboundedReceiver<Event>,
    ) -> Self {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            links: hosts.iter().map(|_| None).collect(),
            heard: vec![Duration::ZERO; hosts.len()],
            clock: Duration::ZERO,
            step_lines: Vec::new(),
            joined: 0,
            lost: None,
            silence_limit,
            hosts,
            ticks,
            events,
        }
    }

    pub fn all_came(&self) -> bool {
        self.joined >= self.hosts.len()
    }

    pub fn get(&self, node: usize) -> Option<&Link> {
        self.links[node].as_ref()
    }

    pub fn send(&self, node: usize, order: ToAgent) {
        if let Some(link) = self.get(node) {
            link.send(order);
        }
    }

    pub fn send_to_all(&self, order: &ToAgent) {
        (0..self.links.len()).for_each(|node| self.send(node, order.clone()));
    }

    /// Closing its connection is what ends an agent.
    pub fn dismiss(&mut self, node: usize) {
        self.links[node] = None;
    }

    /// Dismisses every agent, and gives the events back.
    pub fn close(self) -> mpsc::UnboundedReceiver<Event> {
        self.events
    }

    /// Forgets the agents, which have ended, so that new ones can come.
    pub fn start_afresh(&mut self) -> Result<()> {
        while let Ok(event) = self.events.try_recv() {
            self.screen(event, |_| false)?;
        }
        self.step_lines.clear();
        self.joined = 0;
        Ok(())
    }

    /// Runs `work`, which may hang on storage, while still minding signals and the agents.
    pub async fn beside<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        self.meanwhile(async { Ok(tokio::task::spawn_blocking(work).await?) }).await
    }

    /// The next event. A silent agent becomes [`Event::Lost`], and one that was dismissed or lost
    /// is heard no more.
    pub async fn next(&mut self) -> Event {
        loop {
            let event = tokio::select! {
                Some(event) = self.events.recv() => event,
                _ = self.ticks.tick() => {
                    let is_silent = |node: &usize| self.links[*node].is_some() && self.clock - self.heard[*node] > self.silence_limit;
                    match (0..self.links.len()).find(is_silent) {
                        Some(node) => {
                            // Others may have gone silent with it.
                            self.ticks.reset_immediately();
                            Event::Lost(node, format!("it has been silent for {}", show_duration(self.silence_limit)))
                        }
                        None => {
                            self.clock += TICK;
                            Event::Tick
                        }
                    }
                }
            };
            match event {
                Event::Joined(node, link) => {
                    self.heard[node] = self.clock;
                    self.links[node] = Some(link);
                    self.joined += 1;
                    return Event::Agent(node, FromAgent::Heartbeat(Vec::new()));
                }
                Event::Agent(node, _) if self.links[node].is_none() => {}
                Event::Agent(node, message) => {
                    self.heard[node] = self.clock;
                    return Event::Agent(node, message);
                }
                Event::Lost(node, reason) => {
                    if self.links[node].take().is_some() {
                        self.lost.get_or_insert(self.hosts[node].name.clone());
                    }
                    return Event::Lost(node, reason);
                }
                event => return event,
            }
        }
    }

    /// Waits for one answer from each of `nodes`, for `patience` at most.
    pub async fn gather<T>(
        &mut self,
        nodes: impl IntoIterator<Item = usize>,
        patience: Duration,
        console: &Console,
        answer: impl Fn(FromAgent) -> Option<T>,
    ) -> Result<BTreeMap<usize, T>> {
        let mut waiting: BTreeSet<usize> = nodes.into_iter().collect();
        let mut answers = BTreeMap::new();
        let began = self.clock;
        while !waiting.is_empty() {
            let event = self.next().await;
            let names = || {
                waiting
                    .iter()
                    .take(8)
                    .map(|node| self.hosts[*node].name.as_str())
                    .collect::<Vec<_>>()
                    .join(", ")
            };
            match event {
                Event::Tick if self.clock - began > patience => {
                    bail!(
                        "{} did not answer within {}; check those nodes, or raise the timeout option{}",
                        names(),
                        show_duration(patience),
                        self.step_output()
                    )
                }
                Event::Tick if self.clock - began == REMARK_AFTER => {
                    console.say(&format!("waiting for {}{}", names(), self.step_output()))
                }
                event => {
                    if let Some((node, message)) = self.screen(event, |node| {
                        waiting.contains(&node) || answers.contains_key(&node)
                    })? && waiting.contains(&node)
                        && let Some(answer) = answer(message)
                    {
                        waiting.remove(&node);
                        answers.insert(node, answer);
                    }
                }
            }
        }
        Ok(answers)
    }

    /// Runs `work` while still minding signals and the agents. Their answers must not be due.
    pub async fn meanwhile<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        let live: Vec<bool> = self.links.iter().map(Option::is_some).collect();
        loop {
            tokio::select! {
                result = &mut work => return result,
                event = self.next() => drop(self.screen(event, |node| live[node])?),
            }
        }
    }

    /// Fails on whatever ends a start, and passes on an agent's message.
    fn screen(
        &mut self,
        event: Event,
        matters: impl Fn(usize) -> bool,
    ) -> Result<Option<(usize, FromAgent)>> {
        match event {
            Event::Stop(stop) => bail!(stop),
            Event::Agent(node, FromAgent::Refused { reason, contested: false }) => {
                bail!("{}: {reason}", self.hosts[node].name)
            }
            Event::Agent(node, message) => return Ok(Some((node, message))),
            Event::Lost(node, reason) if matters(node) => {
                bail!("lost {}: {reason}{}", self.hosts[node].name, self.step_output())
            }
            Event::StepSaid(line) => {
                let task_failed = line.starts_with("srun: error:")
                    && (line.contains(": task") || line.contains("Task launch"));
                if self.step_lines.len() < 8 {
                    self.step_lines.push(line.trim_start_matches("slurm-vllm: error: ").into());
                }
                if task_failed {
                    bail!(
                        "an agent could not start; slurm-vllm must be at the same path on every node{}",
                        self.step_output()
                    );
                }
            }
            Event::StepEnded(nodes)
                if (0..self.hosts.len())
                    .any(|node| matters(node) && nodes.contains(&self.hosts[node].name)) =>
            {
                bail!("Slurm did not run the agents on {}{}", nodes.join(","), self.step_output())
            }
            _ => {}
        }
        Ok(None)
    }

    fn step_output(&self) -> String {
        self.step_lines.iter().map(|line| format!("\n  {line}")).collect()
    }
}
