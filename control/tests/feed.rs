//! Offline work on simulated engines: each task is answered once, and no engine waits for us.

mod seeded;

use proptest::prelude::*;
use slurm_vllm_control::feed::{Feed, Gauges, Pace, Progress, TaskId};
use slurm_vllm_plan::ids::GroupId;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Engine {
    /// How many sequences its cache holds, and how many ticks a step takes.
    fits: usize,
    pace: u64,
    /// What was sent during a step is seen only after it.
    arriving: Vec<TaskId>,
    waiting: VecDeque<TaskId>,
    running: BTreeMap<TaskId, u64>,
}

impl Engine {
    fn step(&mut self, lengths: &[u64]) -> (Gauges, Vec<TaskId>) {
        while self.running.len() < self.fits
            && let Some(task) = self.waiting.pop_front()
        {
            self.running.insert(task, lengths[task as usize]);
        }
        self.running.values_mut().for_each(|left| *left -= 1);
        let ended = Vec::from_iter(self.running.iter().filter(|it| *it.1 == 0).map(|it| *it.0));
        self.running.retain(|_, left| *left > 0);
        self.waiting.extend(self.arriving.drain(..));
        let (running, waiting) = (self.running.len() as u64, self.waiting.len() as u64);
        (Gauges { running, waiting, ..Gauges::default() }, ended)
    }
}

/// The ticks that it takes, and the most tasks that ever waited inside an engine.
fn simulate(batch: u64, fits: usize, paces: &[u64], lengths: &[u64]) -> (u64, usize) {
    let (mut feed, mut left, mut most_waiting) = (Feed::default(), lengths.len(), 0);
    let mut engines =
        Vec::from_iter(paces.iter().map(|&pace| Engine { fits, pace, ..Engine::default() }));
    (0..paces.len() as u32).for_each(|group| feed.join(GroupId(group), batch));
    (0..lengths.len() as u64).for_each(|task| feed.add(task));
    for tick in 0.. {
        while let Some((group, task)) = feed.deal() {
            engines[group.index()].arriving.push(task);
        }
        for (group, engine) in (0..).map(GroupId).zip(&mut engines) {
            if tick % engine.pace == 0 {
                let (gauges, ended) = engine.step(lengths);
                feed.measure(group, gauges);
                left -= ended.into_iter().filter(|task| feed.finish(group, *task)).count();
                most_waiting = most_waiting.max(engine.waiting.len());
            }
        }
        if left == 0 {
            return (tick, most_waiting);
        }
    }
    unreachable!()
}

#[test]
fn engines_stay_full_whatever_the_length_of_a_task_and_the_size_of_the_cache() {
    for (batch, fits, length) in [(256, 256, 100), (256, 256, 1), (1024, 40, 100), (1, 1, 10)] {
        let lengths = vec![length; 2 * fits * (2000 / length as usize)];
        let (ticks, most_waiting) = simulate(batch, fits, &[1, 1], &lengths);
        assert!(ticks <= 2000 + length + 20, "{ticks} for {batch} {fits} {length}");
        assert!(most_waiting <= 5 * fits + 8, "{most_waiting} for {batch} {fits} {length}");
    }
}

#[test]
fn a_slow_engine_takes_less() {
    let lengths = Vec::from_iter((0..20_000u64).map(|task| 1 << (task * 7919 % 13 * 2 / 3)));
    let best = lengths.iter().sum::<u64>() as f64 / (16.0 * (7.0 + 1.0 / 3.0));
    let (ticks, _) = simulate(16, 16, &[1, 1, 1, 1, 1, 1, 1, 3], &lengths);
    assert!((ticks as f64) < 1.1 * best, "{ticks} of {best}");
}

#[test]
fn only_the_task_that_kills_engines_is_given_up() {
    let (mut feed, group, mut deaths) = (Feed::default(), GroupId(0), 0);
    (0..6).for_each(|task| feed.add(task));
    let mut answered = BTreeSet::new();
    let guilty = loop {
        feed.join(group, 8);
        let mut held = Vec::from_iter(std::iter::from_fn(|| feed.deal()).map(|it| it.1));
        while !held.contains(&4) {
            answered.extend(held.drain(..).filter(|task| feed.finish(group, *task)));
            held.extend(std::iter::from_fn(|| feed.deal()).map(|it| it.1));
        }
        deaths += 1;
        if let Some(guilty) = feed.leave(group, true) {
            break guilty;
        }
    };
    assert_eq!((guilty, deaths, answered.len()), (4, 3, 4));
    feed.join(group, 8);
    assert_eq!([feed.deal(), feed.deal()], [Some((group, 5)), None]);
}

#[test]
fn an_engine_has_hung_only_if_it_has_work_and_makes_no_step() {
    let (mut feed, group) = (Feed::default(), GroupId(0));
    let quiet = |feed: &mut Feed, seconds, is_called| {
        let limits = (20 * SECOND, 5 * SECOND);
        (0..seconds).any(|_| !feed.tick(SECOND, limits, |_| is_called).is_empty())
    };
    feed.join(group, 8);
    assert!(!quiet(&mut feed, 100, false));
    feed.add(1);
    feed.deal();
    assert!(!quiet(&mut feed, 20, false));
    feed.measure(group, Gauges::default());
    assert!(!quiet(&mut feed, 5, false) && quiet(&mut feed, 1, false));
    feed.finish(group, 1);
    assert!(!quiet(&mut feed, 100, false) && quiet(&mut feed, 6, true));
}

#[test]
fn the_time_left_follows_the_last_minute_and_leaves_earlier_runs_out() {
    let (mut pace, mut progress) = (Pace::default(), Progress { rows: 9000, ..Default::default() });
    for second in 0..=200u64 {
        progress.done = 5000 + second + 9 * second.saturating_sub(100);
        pace.update(SECOND * second as u32, 30 * progress.done, &mut progress);
        assert_eq!(progress.seconds_left.is_none(), second == 0);
    }
    assert_eq!((progress.tokens_per_second, progress.seconds_left), (300.0, Some(290)));
}

proptest! {
    #![proptest_config(seeded::config(500))]

    #[test]
    fn each_task_ends_once_whatever_comes_and_goes(
        moves in proptest::collection::vec((0..6u8, 0..3u32, 0..40u64), 0..200),
    ) {
        let (mut feed, mut ended) = (Feed::default(), Vec::new());
        let mut held = BTreeMap::<TaskId, GroupId>::new();
        (0..40).for_each(|task| feed.add(task));
        for (kind, group, task) in moves.into_iter().map(|it| (it.0, GroupId(it.1), it.2)) {
            match kind {
                0 | 1 => {
                    ended.extend(feed.leave(group, kind == 0));
                    held.retain(|_, holder| *holder != group);
                    feed.join(group, 4);
                }
                2 if !ended.contains(&task) => {
                    prop_assert_eq!(feed.cancel(task), held.remove(&task));
                    ended.push(task);
                }
                _ => {
                    let is_its = held.get(&task) == Some(&group);
                    prop_assert_eq!(feed.finish(group, task), is_its);
                    ended.extend(is_its.then(|| held.remove(&task)).map(|_| task));
                }
            }
            while let Some((group, task)) = feed.deal() {
                prop_assert!(held.insert(task, group).is_none() && !ended.contains(&task));
            }
        }
        (0..3).for_each(|group| feed.join(GroupId(group), 4));
        while let Some((group, task)) = feed.deal() {
            ended.extend(feed.finish(group, task).then_some(task));
        }
        ended.sort();
        prop_assert_eq!(ended, Vec::from_iter(0..40));
    }
}

#[test]
fn a_draining_instance_gets_no_task_and_its_end_blames_none() {
    let mut feed = Feed::default();
    feed.add(0);
    for number in 0..5 {
        feed.join(GroupId(number), 4);
        assert_eq!(feed.deal(), Some((GroupId(number), 0)));
        feed.drain(GroupId(number));
        feed.add(1);
        assert_eq!((feed.deal(), feed.cancel(1)), (None, None));
        assert_eq!(feed.leave(GroupId(number), true), None);
    }
}

#[test]
fn the_last_long_answers_are_not_left_to_a_slow_engine() {
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let lengths =
            Vec::from_iter((0..4000).map(|_| if random.u8(..20) == 0 { 250 } else { 20 }));
        let (ticks, _) = simulate(16, 16, &[1, 1, 1, 3], &lengths);
        let best = lengths.iter().sum::<u64>() * 3 / (16 * 10);
        assert!(ticks < best + 350, "{ticks} for {best}, seed {seed}");
    }
}
