//! A simulated cluster, with requests, a queue, a time limit and pre-emption, under any policy.

use fastrand::Rng;
use slurm_vllm_control::scaling::{
    Allocation, Listed, Load, News, Order, Replicas, Sample, Scaler, Settings,
};
use slurm_vllm_plan::values::Range;
use std::collections::{BTreeMap, VecDeque};
use std::f64::consts::TAU;
use std::time::Duration;

/// All times are in seconds.
pub const STEP: u64 = 2;
pub const HOUR: u64 = 3600;
pub const LIMIT: u64 = 4 * HOUR;
pub const START: u64 = 300;
/// The mean time that a job runs before it is pre-empted, with no notice.
pub const PREEMPTED_AFTER: f64 = 20.0 * HOUR as f64;
/// A replica runs so many requests at once, each for half to one and a half times `REQUEST`.
pub const BATCH: u64 = 32;
pub const REQUEST: u64 = 20;
/// The first instance is in a home with no limit.
pub const RANGE: Range = Range { min: 1, max: 16 };

/// The load in each minute, in replicas that it would keep full.
pub fn load(days: u64, seed: u64) -> Vec<f64> {
    let mut random = Rng::with_seed(seed);
    let of_day = |minute: u64| {
        let daytime = (1.0 - (TAU * (minute as f64 / 1440.0 - 0.1)).cos()) / 2.0;
        0.5 + daytime.powi(2) * if minute / 1440 % 7 < 5 { 8.5 } else { 3.0 }
    };
    let mut load = Vec::from_iter((0..days * 1440).map(of_day));
    for _ in 0..2 * days {
        let (at, length, size) =
            (random.usize(..load.len()), random.usize(15..=60), 2.0 + 4.0 * random.f64());
        load.iter_mut().skip(at).take(length).for_each(|load| *load += size);
    }
    load
}

#[derive(Clone, Copy)]
struct Requests {
    came: u64,
    number: u64,
}

#[derive(Default)]
pub struct Job {
    pub starts: u64,
    pub ends: u64,
    preempted: u64,
    pub is_draining: bool,
    /// With the times at which they began and will end.
    running: Vec<(Requests, u64, u64)>,
}

impl Job {
    pub fn in_flight(&self) -> u64 {
        self.running.iter().map(|(requests, ..)| requests.number).sum()
    }

    fn serves(&self, now: u64) -> bool {
        now >= self.starts + START
    }
}

pub struct Cluster {
    pub now: u64,
    /// Job 0 is the home.
    pub jobs: BTreeMap<u32, Job>,
    pub submitted: u32,
    pub queued: u64,
    taken: u64,
    queue: VecDeque<Requests>,
    /// The jobs that Slurm has ended in this step.
    lost: Vec<u32>,
    /// For the requests, and for Slurm, so that the policies meet the same luck.
    random: (Rng, Rng),
    pub outcome: Outcome,
}

#[derive(Default)]
pub struct Outcome {
    pub gpu_hours: f64,
    /// How many requests waited for each time.
    waits: BTreeMap<u64, u64>,
    /// Those that were under way in a job when it ended, other than by pre-emption.
    pub cut_off: u64,
    pub most_pending: usize,
    /// The replicas that served, in each minute.
    pub replicas: Vec<usize>,
}

impl Outcome {
    pub fn wait(&self, quantile: f64) -> u64 {
        let mut left = self.waits.values().sum::<u64>() as f64 * quantile;
        let is_last = |(_, number): &(&u64, &u64)| {
            left -= **number as f64;
            left <= 0.0
        };
        self.waits.iter().find(is_last).map_or(0, |(wait, _)| *wait)
    }
}

impl Cluster {
    /// Half of the jobs wait for under 10 minutes, and one in fifteen for over an hour.
    pub fn submit(&mut self) -> u32 {
        let random = &mut self.random.1;
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos();
        let wait = ((600.0 * (1.2 * normal).exp()) as u64).clamp(60, 4 * HOUR);
        let life = (-PREEMPTED_AFTER * (1.0 - random.f64()).ln()) as u64;
        self.add(self.now + wait, LIMIT, life)
    }

    pub fn add(&mut self, starts: u64, limit: u64, life: u64) -> u32 {
        self.submitted += 1;
        let job = Job { starts, ends: starts + limit, preempted: starts + life, ..Job::default() };
        self.jobs.insert(self.submitted, job);
        self.submitted
    }

    pub fn end(&mut self, id: u32) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.outcome.cut_off += if self.now < job.preempted { job.in_flight() } else { 0 };
        for (requests, ..) in job.running {
            self.queued += requests.number;
            self.queue.push_front(requests);
        }
    }

    fn step(&mut self, load: f64) {
        let now = self.now;
        let over = self.jobs.iter().filter(|(_, job)| now >= job.ends.min(job.preempted));
        self.lost = over.map(|(id, _)| *id).collect();
        self.lost.clone().into_iter().for_each(|id| self.end(id));

        // Requests come at random, as a Poisson process.
        let (mut left, mut number) = (load * (BATCH * STEP) as f64 / REQUEST as f64, 0);
        while {
            left += (1.0 - self.random.0.f64()).ln();
            left > 0.0
        } {
            number += 1;
        }
        self.queue.push_back(Requests { came: now, number });
        self.queued += number;
        for job in self.jobs.values_mut() {
            for (requests, began, _) in job.running.extract_if(.., |(.., ends)| *ends <= now) {
                *self.outcome.waits.entry(began - requests.came).or_default() += requests.number;
            }
        }
        let mut open =
            Vec::from_iter(self.jobs.values_mut().filter(|it| it.serves(now) && !it.is_draining));
        open.sort_by_key(|job| job.in_flight());
        if now.is_multiple_of(60) {
            self.outcome.replicas.push(open.len());
        }
        for job in open {
            let mut room = BATCH - job.in_flight();
            while let Some(first) = self.queue.front_mut().filter(|_| room > 0) {
                let requests = Requests { number: first.number.min(room).min(2), ..*first };
                let time = STEP * self.random.0.u64(REQUEST / 2 / STEP..=REQUEST * 3 / 2 / STEP);
                job.running.push((requests, now, now + time));
                (first.number, room) = (first.number - requests.number, room - requests.number);
                (self.queued, self.taken) =
                    (self.queued - requests.number, self.taken + requests.number);
                if first.number == 0 {
                    self.queue.pop_front();
                }
            }
        }
        let pending = self.jobs.values().filter(|job| job.starts > now).count();
        self.outcome.gpu_hours += ((self.jobs.len() - pending) as u64 * STEP) as f64 / HOUR as f64;
        self.outcome.most_pending = self.outcome.most_pending.max(pending);
    }
}

/// Calls `policy` after each step.
pub fn simulate(load: &[f64], seed: u64, mut policy: impl FnMut(&mut Cluster)) -> Cluster {
    let home = Job { ends: u64::MAX, preempted: u64::MAX, ..Job::default() };
    let mut cluster = Cluster {
        now: 0,
        jobs: BTreeMap::from([(0, home)]),
        submitted: 0,
        queued: 0,
        taken: 0,
        queue: VecDeque::new(),
        lost: Vec::new(),
        random: (Rng::with_seed(seed + 1), Rng::with_seed(seed + 2)),
        outcome: Outcome::default(),
    };
    for now in (0..load.len() as u64 * 60).step_by(STEP as usize) {
        cluster.now = now;
        cluster.step(load[now as usize / 60]);
        policy(&mut cluster);
    }
    cluster
}

/// The product's own policy.
pub struct Ours {
    scaler: Scaler,
    pub listings: u32,
}

impl Ours {
    pub fn new() -> Self {
        Self {
            scaler: Scaler::new(Settings { range: RANGE, home_gpus: 1, ..Settings::default() }),
            listings: 0,
        }
    }

    pub fn act(&mut self, cluster: &mut Cluster) {
        let (now, seconds) = (cluster.now, Duration::from_secs);
        let mut news = VecDeque::from_iter(cluster.lost.iter().map(|id| News::Emptied(*id, None)));
        let load = Load { queued: cluster.queued, taken: cluster.taken, ..Load::default() };
        let mut sample = Sample {
            at: seconds(now),
            load,
            longest: seconds(REQUEST * 3 / 2),
            ..Sample::default()
        };
        for (id, job) in cluster.jobs.iter().filter(|(_, job)| job.starts <= now) {
            let (serving, in_flight) = (u32::from(job.serves(now)), job.in_flight());
            let replicas = Replicas { serving, coming: 1 - serving, in_flight };
            if job.serves(now) && !job.is_draining {
                sample.load.open += 1;
                sample.load.running += in_flight;
            }
            if *id == 0 {
                sample.home = replicas;
                continue;
            }
            sample.jobs.insert(*id, replicas);
            if now - job.starts < STEP {
                let time_left = Some(seconds(job.ends - now));
                news.push_back(News::Started(
                    *id,
                    Allocation { nodes: Vec::new(), gpus: 1, time_left },
                ));
            }
        }
        news.push_back(News::Sample(sample));
        while let Some(next) = news.pop_front() {
            for order in self.scaler.handle(next) {
                news.extend(self.carry_out(order, cluster));
            }
        }
    }

    fn carry_out(&mut self, order: Order, cluster: &mut Cluster) -> Option<News> {
        match order {
            Order::Submit(_) => return Some(News::Submitted(cluster.submit())),
            Order::List => {
                self.listings += 1;
                let listed = |(id, job): (&u32, &Job)| {
                    let state = if job.starts > cluster.now { "PENDING" } else { "RUNNING" };
                    Listed { job: *id, state: state.into(), ..Listed::default() }
                };
                return Some(News::Listed(Some(cluster.jobs.iter().skip(1).map(listed).collect())));
            }
            Order::Drain(id) => _ = cluster.jobs.entry(id).and_modify(|job| job.is_draining = true),
            Order::Stop(id) => return Some(News::Emptied(id, None)),
            Order::Release(id) => cluster.end(id),
            Order::Say(_) => {}
            Order::Fail(report) => panic!("{report}"),
        }
        None
    }
}
