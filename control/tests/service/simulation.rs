//! Seeded schedules of joins, cuts, losses, signals and exits, in any order.
//!
//! The world itself checks that no launch starts beside its last run or on GPUs that are not its
//! own, and that no server with stale files takes requests.

use crate::world::{Life, PATIENCE, SILENCE_LIMIT, Task, World, id};
use fastrand::Rng;
use nix::sys::signal::Signal;
use slurm_vllm_control::messages::{End, FromAgent, ToAgent};
use slurm_vllm_control::record::Condition;
use slurm_vllm_control::service::{Copied, Event, Finding, Stop};
use slurm_vllm_plan::ids::GroupId;
use std::collections::BTreeMap;
use std::time::Duration;

const SCHEDULES: u64 = 10_000;
const SERVICES: [(&[u32], &str); 9] = [
    (&[1], "tp=1"),
    (&[1, 1], "tp=2"),
    (&[2, 1], "instances=3 layout=dp"),
    (&[1, 1], "instances=2 layout=dp backend=ray restarts=1"),
    (&[1, 1], "ray="),
    (&[1, 1], "instances=2 layout=replicas"),
    (&[2, 1, 2], "instances=4 layout=replicas restarts=1"),
    (&[1, 1, 1, 1], "tp=2 instances=2 layout=replicas"),
    (&[1, 1, 1], "instances=2 layout=replicas backend=ray"),
];
const STOPS: [Stop; 5] = [
    Stop::Signal(Signal::SIGTERM),
    Stop::Signal(Signal::SIGINT),
    Stop::Signal(Signal::SIGHUP),
    Stop::Dismissed,
    Stop::ScriptEnded,
];

struct Schedule {
    world: World,
    rng: Rng,
    /// Whether anything has happened that may cost a group its run.
    is_harmed: bool,
    /// The first stop, and whether the service had served by then.
    stop: Option<(Stop, bool)>,
}

impl Schedule {
    fn harm(&mut self, node: usize) {
        let world = &mut self.world;
        self.is_harmed = true;
        let launch = self.rng.choice(world.agents[node].running.keys().copied());
        match (self.rng.u8(..10), launch) {
            (0..4, Some(launch)) => {
                let lines = ["", "CUDA out of memory", "ZMQError: Address already in use"];
                let ends = [End::Status(0), End::Status(3), End::Signal(9), End::OutOfMemory];
                world.print(launch, self.rng.choice(lines).unwrap());
                world.exit(launch, self.rng.choice(ends).unwrap());
            }
            (4, Some(launch)) if world.admitted.contains(&launch.group) => {
                let (reason, may_restart) = ("no token".into(), self.rng.bool());
                let finding = Finding::Broken { reason, may_restart, rank: None };
                world.feed(Event::Watched { group: launch.group, run: launch.run, finding });
            }
            (5, _) => world.agents[node].is_stuck = true,
            (6, None) => world.agents[node].contests = Some("0".into()),
            (7, _) => {
                let copy = world.tasks.iter().position(|task| matches!(task, Task::Copy(..)));
                if let Some(Task::Copy(ticket, nodes)) = copy.map(|at| world.tasks.remove(at)) {
                    let outcome = Copied::Failed("the disk is full".into());
                    world.feed(Event::Files { ticket, nodes, outcome });
                }
            }
            (8, _) if world.agents[node].cut_at.is_none() => {
                world.feed(Event::Agent(id(node), FromAgent::Signalled))
            }
            _ => world.kill_agent(node),
        }
    }

    fn ask_to_stop(&mut self) {
        let stop = self.rng.choice(STOPS).unwrap();
        if self.world.state.ending().is_none() {
            self.stop = Some((stop, self.world.has_opened));
        }
        self.world.feed(Event::Stop(stop));
    }

    fn tick(&mut self) {
        let world = &mut self.world;
        world.tick();
        if world.state.is_over() {
            return;
        }
        let now = world.state.clock();
        let is_cut_for = |at: Option<Duration>, time| at.is_some_and(|at| now - at > time);
        let has_others = world.state.groups().len() > 1 && world.state.ending().is_none();
        for group in world.admitted.iter().filter(|_| has_others) {
            let mut cuts = world.nodes_of(*group).map(|agent| agent.cut_at);
            assert!(
                !cuts.any(|at| is_cut_for(at, Duration::from_secs(15))),
                "{group} gets requests"
            );
        }
    }

    /// Anything, in any order. `faults` is how many in a thousand steps do harm.
    fn chaos(&mut self, faults: u32) {
        for _ in 0..self.rng.u32(..300) {
            if self.world.state.is_over() {
                return;
            }
            let node = self.rng.usize(..self.world.agents.len());
            match self.rng.u32(..1000) {
                roll if roll < faults => self.harm(node),
                100..103 => self.ask_to_stop(),
                200..210 => self.world.cut(node),
                300..340 => self.world.mend(node),
                400..405 => self.world.agents[node].is_slow = true,
                500..530 => self.world.agents[node].is_slow = false,
                600..610 => (0..self.rng.u32(..70)).for_each(|_| self.tick()),
                700..750 => self.tick(),
                _ => match self.rng.choice(Vec::from_iter(self.world.moves())) {
                    Some(next) => self.world.play(next),
                    None => self.tick(),
                },
            }
        }
    }

    /// Lets all happen that can, until `is_done` or for `seconds` at most.
    fn calm(&mut self, seconds: u64, is_done: impl Fn(&World) -> bool) {
        let end = self.world.state.clock() + Duration::from_secs(seconds);
        self.world.settle();
        while !self.world.state.is_over() && !is_done(&self.world) {
            assert!(self.world.state.clock() < end, "it never settles: {:?}", self.world.record());
            self.tick();
            self.world.settle();
        }
    }

    fn run(&mut self) {
        let faults = self.rng.choice([0, 0, 5, 30]).unwrap();
        self.chaos(faults);
        // Before these limits, no cut and no slowness can have cost a node.
        self.is_harmed |=
            self.world.state.clock() + Duration::from_secs(2) > SILENCE_LIMIT.min(PATIENCE);
        for agent in &mut self.world.agents {
            agent.is_slow = false;
            let stays_cut = agent.cut_at.is_some() && self.rng.u8(..4) == 0;
            agent.cut_at = agent.cut_at.filter(|_| stays_cut);
            self.is_harmed |= stays_cut;
        }
        self.calm(300, |world| {
            let ranks = world.ranks();
            !ranks.is_empty()
                && world.state.ending().is_none()
                && ranks.iter().all(|rank| matches!(rank, Condition::Serving | Condition::Failed))
        });
        if !self.is_harmed && self.stop.is_none() {
            assert!(self.world.ranks().iter().all(|rank| *rank == Condition::Serving));
            assert!(self.world.starts.iter().all(|(launch, _)| launch.run == 0), "it loaded anew");
        }
        self.ask_to_stop();
        self.calm(20, |_| false);
    }

    /// Whatever still runs has been told to stop, or that order is on its way.
    fn check_nothing_is_left(&self) {
        for agent in self.world.agents.iter().filter(|agent| agent.life == Life::Running) {
            let running = agent.running.iter().filter(|(_, process)| !process.is_told_to_stop);
            let mut left = Vec::from_iter(running.map(|(id, _)| *id));
            for order in &agent.orders {
                match order {
                    ToAgent::Start { id, .. } => left.push(*id),
                    ToAgent::Stop { id, .. } => left.retain(|other| other != id),
                    _ => {}
                }
            }
            assert!(left.is_empty(), "{left:?} run on");
        }
        let groups = self.world.state.groups().map(|group| group.id);
        assert_eq!(Vec::from_iter(groups), Vec::<GroupId>::from_iter(self.world.retired.clone()));
    }

    /// Returns what kind of end it was.
    fn check_status(&self) -> &'static str {
        let (status, record) = (self.world.state.exit_status(), self.world.record());
        assert!(record.state.is_over() && record.ranks.iter().all(|rank| rank.state.is_over()));
        assert_eq!(record.state == Condition::Failed, record.failure.is_some());
        let have_all_failed =
            !record.ranks.is_empty() && record.ranks.iter().all(|it| it.state == Condition::Failed);
        if record.failure.is_some() {
            assert!(self.is_harmed && status != 0, "{record:?}");
            assert!(self.stop.is_none() || have_all_failed, "{record:?}");
            return "failed";
        }
        assert!(!have_all_failed, "{record:?}");
        let (expected, kind) = match self.stop.unwrap() {
            (Stop::Signal(Signal::SIGHUP), _) => (129, "hung up"),
            (Stop::Signal(Signal::SIGINT), false) => (130, "stopped early"),
            (_, false) => (143, "stopped early"),
            (_, true) => (0, "served"),
        };
        assert_eq!(status, expected);
        kind
    }
}

#[test]
fn every_schedule_ends_with_nothing_running_and_a_true_status() {
    let mut seen: BTreeMap<&str, u64> = BTreeMap::new();
    for seed in 0..SCHEDULES {
        let (gpus, options) = SERVICES[seed as usize % SERVICES.len()];
        let (world, rng) = (World::new(gpus, options), Rng::with_seed(seed));
        let mut schedule = Schedule { world, rng, is_harmed: false, stop: None };
        let kind = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            schedule.run();
            schedule.check_nothing_is_left();
            schedule.check_status()
        }));
        let kind =
            kind.unwrap_or_else(|_| panic!("seed {seed}, {options}: {:#?}", schedule.world.said));
        let events = ["is back after", "restarting", "going on with", "waiting for"];
        let events = events.into_iter().filter(|words| schedule.world.has_said(words));
        events.chain([kind]).for_each(|what| *seen.entry(what).or_default() += 1);
    }
    // Schedules that never came to a case would say nothing about it.
    assert!(seen.len() == 8 && seen.values().all(|count| *count >= SCHEDULES / 100), "{seen:?}");
}
