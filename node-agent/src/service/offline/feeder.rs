//! The thread that hands tasks to instances, and their answers to the work's owner. It may block
//! on shared storage, which the service's other tasks must not.

use super::frame::{self, Frame, Ready};
use super::instances::Instances;
use anyhow::Result;
use slurm_vllm_control::feed::TaskId;
use slurm_vllm_control::service::{Event, Finding, Stop};
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::service::Launch;
use slurm_vllm_plan::text;
use slurm_vllm_plan::values::show_duration;
use std::collections::BTreeSet;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::UnboundedSender;

pub const TICK: Duration = Duration::from_millis(500);

pub enum Message {
    /// The groups that are about to start.
    Expect(Vec<GroupId>),
    Connected {
        group: GroupId,
        sender: UnboundedSender<Frame>,
    },
    Worker {
        group: GroupId,
        run: u32,
        frame: Frame,
    },
    Drain(GroupId),
    Left {
        group: GroupId,
        has_died: bool,
    },
    /// It will not run again.
    Retired(GroupId),
    Script(ToScript),
    Close,
}

/// What only a script's `LLM` is told.
pub enum ToScript {
    Start { launch: Box<Launch>, instances: usize, spans_nodes: bool },
    Said(Frame),
    Reply(Frame),
    Gone,
}

#[derive(Clone)]
pub struct Mailbox(pub mpsc::Sender<Message>);

impl Mailbox {
    /// Nobody listens once the work is over.
    pub fn send(&self, message: Message) {
        let _ = self.0.send(message);
    }
}

/// Where tasks come from, and where their answers go.
pub trait Work: Send {
    fn begin(&mut self, instances: &mut Instances) -> Result<()>;
    /// An instance has loaded. This admits or rejects it.
    fn greet(&mut self, instances: &mut Instances, group: GroupId, ready: Ready) -> Result<()>;
    fn hand_out(&mut self, instances: &Instances, group: GroupId, task: TaskId) -> Result<()>;
    /// An answer, a failure or a refusal.
    fn take(&mut self, group: GroupId, frame: Frame) -> Result<()>;
    /// Engines keep dying under this task.
    fn give_up(&mut self, task: TaskId) -> Result<()>;
    /// Called after each round of messages. True once nothing is left to do.
    fn settle(&mut self, instances: &mut Instances) -> Result<bool>;
    fn tick(&mut self, _: &Instances) {}
    /// Whether the instance owes something that is no task.
    fn is_waiting_for(&self, _: GroupId) -> bool {
        false
    }
    /// Whether we are to end the instance if it hangs.
    fn watches(&self, _: GroupId) -> bool {
        true
    }
    /// A worker's frame that is about no task.
    fn hear(&mut self, _: GroupId, _: &Frame) {}
    fn hear_of_script(&mut self, _: &mut Instances, _: ToScript) -> Result<Option<Frame>> {
        Ok(None)
    }
    fn retire(&mut self, _: GroupId) {}
}

pub struct Feeder {
    pub work: Box<dyn Work>,
    pub instances: Instances,
    /// How long an instance may show no progress, at first and later.
    pub limits: (Duration, Duration),
}

impl Feeder {
    pub fn run(mut self, inbox: &mpsc::Receiver<Message>) {
        let event = match self.feed(inbox) {
            Ok(false) => return,
            Ok(true) => Event::Stop(Stop::Finished),
            Err(error) => Event::Failed(format!("{error:#}")),
        };
        self.instances.report_counters(&self.instances.ready, Finding::LastCounters);
        self.instances.events.send(event);
    }

    /// False if the service has ended first.
    fn feed(&mut self, inbox: &mpsc::Receiver<Message>) -> Result<bool> {
        self.work.begin(&mut self.instances)?;
        let mut ticked_at = Instant::now();
        while !self.work.settle(&mut self.instances)? {
            let first = inbox.recv_timeout(TICK.saturating_sub(ticked_at.elapsed())).ok();
            // Not too many, so that instances are fed between them.
            for message in first.into_iter().chain(inbox.try_iter().take(256)) {
                match message {
                    Message::Close => return Ok(false),
                    message => self.take(message)?,
                }
            }
            if ticked_at.elapsed() >= TICK {
                ticked_at = Instant::now();
                self.tick()?;
            }
            while let Some((group, task)) = self.instances.feed.deal() {
                self.work.hand_out(&self.instances, group, task)?;
            }
        }
        Ok(true)
    }

    fn take(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Expect(groups) => self.instances.awaited.extend(groups),
            Message::Connected { group, sender } => {
                drop(self.instances.senders.insert(group, sender))
            }
            Message::Worker { group, run, frame } => {
                self.instances.hear_of(group, run);
                self.hear(group, frame)?
            }
            Message::Drain(group) => self.instances.feed.drain(group),
            Message::Left { group, has_died } => self.leave(group, has_died)?,
            Message::Retired(group) => {
                self.instances.awaited.remove(&group);
                self.leave(group, false)?;
                self.work.retire(group);
            }
            Message::Script(message) => {
                // What is left is what the script says as the first instance.
                if let Some(frame) = self.work.hear_of_script(&mut self.instances, message)? {
                    self.hear(GroupId::FIRST, frame)?;
                }
            }
            Message::Close => {}
        }
        Ok(())
    }

    fn hear(&mut self, group: GroupId, frame: Frame) -> Result<()> {
        let instances = &mut self.instances;
        match frame.kind {
            // Its connection has been dropped since.
            frame::READY if self.work.watches(group) && !instances.senders.contains_key(&group) => {
            }
            frame::READY => {
                self.work.greet(instances, group, serde_json::from_slice(&frame.payload)?)?
            }
            frame::GAUGES => instances.measure(group, frame.gauges()),
            frame::ANSWER | frame::FAILURE | frame::REFUSAL => {
                if instances.finish(group, &frame) {
                    self.work.take(group, frame)?;
                }
            }
            frame::UNFIT => {
                self.work.hear(group, &frame);
                instances.reject(group, text::from_bytes(&frame.payload), false);
            }
            _ => self.work.hear(group, &frame),
        }
        Ok(())
    }

    fn leave(&mut self, group: GroupId, has_died: bool) -> Result<()> {
        // The script's own instance goes only with the script.
        if !self.work.watches(group) {
            return Ok(());
        }
        self.instances.senders.remove(&group);
        if self.instances.ready.remove(&group) && has_died {
            self.instances.report_counters(&BTreeSet::from([group]), Finding::LastCounters);
        }
        let guilty = self.instances.feed.leave(group, has_died);
        guilty.map_or(Ok(()), |task| self.work.give_up(task))
    }

    /// Counting ticks keeps the time that a job spends suspended out of the verdict.
    fn tick(&mut self) -> Result<()> {
        self.instances.report_counters(&self.instances.ready, Finding::Counters);
        self.instances.report_work();
        self.work.tick(&self.instances);
        let mut hung =
            self.instances.feed.tick(TICK, self.limits, |it| self.work.is_waiting_for(it));
        hung.retain(|(group, _)| self.work.watches(*group));
        for (group, limit) in hung {
            let reason = format!("it has had work but made no token for {}", show_duration(limit));
            self.instances.reject(group, reason, true);
            self.leave(group, true)?;
        }
        Ok(())
    }
}
