//! Which instance gets which task of offline work: a prompt of `LLM`, or a row of `run-batch`.
//!
//! Tasks wait here until an instance has room, so a slow or late one takes less. A task runs on one
//! instance at a time: racing two copies would favour the shorter sample.

mod progress;
mod room;
mod speed;

pub use progress::{Pace, Progress};
pub use room::Gauges;

use room::Room;
use slurm_vllm_plan::ids::GroupId;
use speed::Speed;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Lower ones go first.
pub type TaskId = u64;

/// One death may be chance. After this many, a task runs with no other such task beside it.
const SUSPECT_AFTER: u8 = 2;

struct Instance {
    /// With the answers that there had been when each was dealt.
    held: BTreeMap<TaskId, u64>,
    speed: Speed,
    suspect: Option<TaskId>,
    room: Room,
    /// For how long it has had work and shown no progress.
    quiet: Duration,
    has_worked: bool,
    is_draining: bool,
}

#[derive(Default)]
pub struct Feed {
    waiting: BTreeSet<TaskId>,
    suspects: BTreeSet<TaskId>,
    /// How many instances have died under each task.
    deaths: BTreeMap<TaskId, u8>,
    instances: BTreeMap<GroupId, Instance>,
    answers: u64,
}

impl Feed {
    pub fn add(&mut self, task: TaskId) {
        match self.deaths.get(&task) >= Some(&SUSPECT_AFTER) {
            true => self.suspects.insert(task),
            false => self.waiting.insert(task),
        };
    }

    /// Returns the instance that has to drop it.
    pub fn cancel(&mut self, task: TaskId) -> Option<GroupId> {
        self.waiting.remove(&task);
        self.suspects.remove(&task);
        self.deaths.remove(&task);
        let (group, instance) =
            self.instances.iter_mut().find(|it| it.1.held.contains_key(&task))?;
        instance.release(task);
        Some(*group)
    }

    /// `batch` is the most sequences that it runs at once.
    pub fn join(&mut self, group: GroupId, batch: u64) {
        self.leave(group, false);
        let (held, room) = (BTreeMap::new(), Room::new(batch));
        let instance = Instance {
            held,
            speed: Speed::default(),
            suspect: None,
            room,
            quiet: Duration::ZERO,
            has_worked: false,
            is_draining: false,
        };
        self.instances.insert(group, instance);
    }

    /// It gets no more tasks, and its end is no fault of those that it has.
    pub fn drain(&mut self, group: GroupId) {
        self.instances.entry(group).and_modify(|instance| instance.is_draining = true);
    }

    /// Its tasks go to the others. Returns the suspect that it died with, which is given up.
    pub fn leave(&mut self, group: GroupId, has_died: bool) -> Option<TaskId> {
        let mut instance = self.instances.remove(&group)?;
        let has_died = has_died && !instance.is_draining;
        let guilty = instance.suspect.filter(|_| has_died);
        if let Some(task) = guilty {
            instance.held.remove(&task);
            self.deaths.remove(&task);
        }
        for task in instance.held.into_keys() {
            if has_died {
                *self.deaths.entry(task).or_default() += 1;
            }
            self.add(task);
        }
        guilty
    }

    /// False if the task is no longer this instance's, so that its answer does not count.
    pub fn finish(&mut self, group: GroupId, task: TaskId) -> bool {
        let instance = self.instances.get_mut(&group).filter(|it| it.held.contains_key(&task));
        let Some(instance) = instance else { return false };
        self.answers += 1;
        instance.speed.note(self.answers - instance.held[&task]);
        instance.release(task);
        instance.room.count_answer();
        (instance.quiet, instance.has_worked) = (Duration::ZERO, true);
        self.deaths.remove(&task);
        // The script's next call measures anew, so an instance that was slow once is not left out.
        if self.queued() == 0 && self.instances.values().all(|it| it.held.is_empty()) {
            self.instances.values_mut().for_each(|it| it.speed = Speed::default());
        }
        true
    }

    /// The instance's engine has made a step.
    pub fn measure(&mut self, group: GroupId, gauges: Gauges) {
        if let Some(instance) = self.instances.get_mut(&group) {
            instance.room.measure(gauges, instance.held.len() as u64);
            (instance.quiet, instance.has_worked) = (Duration::ZERO, true);
        }
    }

    /// The next task that can start, with the least busy instance that has room for it.
    pub fn deal(&mut self) -> Option<(GroupId, TaskId)> {
        let means =
            self.instances.values().filter(|it| !it.is_draining).filter_map(|it| it.speed.mean());
        let (fastest, queued) = (means.fold(f64::INFINITY, f64::min), self.queued());
        [true, false].into_iter().find_map(|is_suspect| {
            let queue = if is_suspect { &mut self.suspects } else { &mut self.waiting };
            let task = *queue.first()?;
            let open = self.instances.iter_mut().filter(|(_, it)| {
                let has_room = (it.held.len() as u64) < it.room.size && !it.is_draining;
                has_room
                    && !it.speed.is_too_late(fastest, queued)
                    && !(is_suspect && it.suspect.is_some())
            });
            let (group, instance) = open.min_by_key(|(_, it)| it.held.len())?;
            queue.remove(&task);
            instance.held.insert(task, self.answers);
            instance.suspect = instance.suspect.or(is_suspect.then_some(task));
            Some((*group, task))
        })
    }

    /// Lets time pass, and returns the instances that have hung, each with its limit. The `first`
    /// task may compile kernels. `is_called` says who has other work than tasks.
    pub fn tick(
        &mut self,
        time: Duration,
        (first, later): (Duration, Duration),
        is_called: impl Fn(GroupId) -> bool,
    ) -> Vec<(GroupId, Duration)> {
        let has_hung = |(group, instance): (&GroupId, &mut Instance)| {
            let has_work = !instance.held.is_empty() || is_called(*group);
            instance.quiet = if has_work { instance.quiet + time } else { Duration::ZERO };
            let limit = if instance.has_worked { later } else { first };
            (instance.quiet > limit).then_some((*group, limit))
        };
        self.instances.iter_mut().filter_map(has_hung).collect()
    }

    /// The tasks that no instance has.
    pub fn queued(&self) -> u64 {
        (self.waiting.len() + self.suspects.len()) as u64
    }

    pub fn held_by(&self, group: GroupId) -> u64 {
        self.instances.get(&group).map_or(0, |instance| instance.held.len() as u64)
    }
}

impl Instance {
    fn release(&mut self, task: TaskId) {
        self.held.remove(&task);
        self.suspect.take_if(|suspect| *suspect == task);
    }
}
