//! The instances that take offline work: their connections, their tasks and their counters.

use super::frame::{self, Frame};
use crate::host::record;
use crate::service::Events;
use slurm_vllm_control::feed::{Feed, Gauges};
use slurm_vllm_control::service::{Counters, Event, Finding, Work};
use slurm_vllm_plan::ids::GroupId;
use std::collections::{BTreeMap, BTreeSet};
use tokio::sync::mpsc::UnboundedSender;

/// One run of an instance.
#[derive(Default)]
struct Run {
    number: u32,
    answers: u64,
    gauges: Gauges,
}

pub struct Instances {
    pub feed: Feed,
    pub events: Events,
    pub senders: BTreeMap<GroupId, UnboundedSender<Frame>>,
    /// Those that take tasks now.
    pub ready: BTreeSet<GroupId>,
    /// Those that are on their first start.
    pub awaited: BTreeSet<GroupId>,
    runs: BTreeMap<GroupId, Run>,
    /// Prompt and generated tokens, over all runs.
    pub tokens: (u64, u64),
}

impl Instances {
    pub fn new(events: Events) -> Self {
        let (feed, senders, ready, awaited, runs, tokens) = Default::default();
        Self { feed, events, senders, ready, awaited, runs, tokens }
    }

    pub fn send(&self, group: GroupId, frame: Frame) {
        // The feeder hears of a connection's end by itself.
        let _ = self.senders.get(&group).map(|sender| sender.send(frame));
    }

    /// Forgets the counters of an earlier run.
    pub fn hear_of(&mut self, group: GroupId, number: u32) {
        let run = self.runs.entry(group).or_default();
        if run.number != number {
            *run = Run { number, ..Run::default() };
        }
    }

    pub fn tell(&self, group: GroupId, finding: Finding) {
        let run = self.runs.get(&group).map_or(0, |run| run.number);
        self.events.send(Event::Watched { group, run, finding });
    }

    /// Has the service stop a worker.
    pub fn reject(&mut self, group: GroupId, reason: String, may_restart: bool) {
        self.awaited.remove(&group);
        self.tell(
            group,
            match may_restart {
                true => Finding::Broken { reason, may_restart, rank: None },
                false => Finding::Unfit(reason),
            },
        );
    }

    pub fn admit(&mut self, group: GroupId, batch: u64) {
        self.feed.join(group, batch);
        self.ready.insert(group);
        self.awaited.remove(&group);
        // The service heeds the one that fits: after a start, or after a node's silence.
        self.tell(group, Finding::Ready { counters: vec![Counters::default()], unverified: None });
        self.tell(group, Finding::Resumed);
    }

    pub fn measure(&mut self, group: GroupId, gauges: Gauges) {
        let before = std::mem::replace(&mut self.runs.entry(group).or_default().gauges, gauges);
        self.tokens.0 += gauges.prompt_tokens.saturating_sub(before.prompt_tokens);
        self.tokens.1 += gauges.generated_tokens.saturating_sub(before.generated_tokens);
        self.feed.measure(group, gauges);
    }

    /// False if the task is no longer this instance's.
    pub fn finish(&mut self, group: GroupId, frame: &Frame) -> bool {
        self.runs.entry(group).or_default().answers += u64::from(frame.kind != frame::REFUSAL);
        self.feed.finish(group, frame.id)
    }

    pub fn report_work(&self) {
        let in_flight =
            self.ready.iter().map(|group| (*group, self.feed.held_by(*group))).collect();
        let (at, queued) = (record::steady_now(), self.feed.queued());
        self.events.send(Event::Work(Work { at, queued, in_flight, ..Work::default() }));
    }

    /// `finding` says whether these are the last.
    pub fn report_counters(
        &self,
        groups: &BTreeSet<GroupId>,
        finding: fn(Vec<Counters>) -> Finding,
    ) {
        for (group, run) in self.runs.iter().filter(|(group, _)| groups.contains(group)) {
            let Gauges { prompt_tokens, generated_tokens, .. } = run.gauges;
            let (running, requests) = (self.feed.held_by(*group), run.answers);
            let counters =
                Counters { running, waiting: 0, requests, prompt_tokens, generated_tokens };
            self.tell(*group, finding(vec![counters]));
        }
    }
}
