use slurm_vllm_control::record::JobState;
use slurm_vllm_control::scaling::{
    Allocation, Listed, Load, News, Order, Refusal, Replicas, Sample, Scaler, Settings,
};
use slurm_vllm_plan::values::Range;
use std::collections::BTreeMap;
use std::time::Duration;

const BATCH: u64 = 10;

/// A Slurm in which nothing happens unless the test says so.
#[derive(Default)]
struct Rig {
    scaler: Scaler,
    now: u64,
    /// The requests that a client keeps open.
    requests: u64,
    taken: u64,
    /// What each replica finishes in a second.
    pace: u64,
    states: BTreeMap<u32, &'static str>,
    serving: BTreeMap<u32, bool>,
    refusal: Option<Refusal>,
    /// With the second of each.
    orders: Vec<(u64, Order)>,
}

impl Rig {
    fn with(settings: Settings, requests: u64) -> Self {
        Self { scaler: Scaler::new(settings), requests, pace: 1, ..Self::default() }
    }

    fn new(min: u32, max: u32, requests: u64) -> Self {
        Self::with(Settings { range: Range { min, max }, ..Settings::default() }, requests)
    }

    fn tell(&mut self, news: News) {
        for order in self.scaler.handle(news) {
            self.orders.push((self.now, order.clone()));
            match order {
                Order::Submit(_) => {
                    let id = self.states.len() as u32 + 1;
                    let refused = self.refusal.map(|it| News::Refused(it, "no".into()));
                    self.states.extend(refused.is_none().then_some((id, "PENDING")));
                    self.tell(refused.unwrap_or(News::Submitted(id)));
                }
                Order::List => {
                    let listed = |(job, state): (&u32, &&str)| Listed {
                        job: *job,
                        state: state.to_string(),
                        ..Listed::default()
                    };
                    self.tell(News::Listed(Some(self.states.iter().map(listed).collect())));
                }
                Order::Drain(id) => _ = self.serving.insert(id, false),
                Order::Stop(id) => self.tell(News::Emptied(id, None)),
                Order::Release(id) => {
                    _ = (self.states.insert(id, "COMPLETED"), self.serving.remove(&id))
                }
                Order::Say(_) | Order::Fail(_) => {}
            }
        }
    }

    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now += 1;
            let open = self.serving.values().filter(|is_open| **is_open).count() as u64;
            let running = self.requests.min(open * BATCH);
            self.taken += running.min(open * self.pace);
            let (queued, taken) = (self.requests - running, self.taken);
            let load = Load { open: open as u32, running, waiting: 0, queued, taken };
            let jobs =
                self.serving.keys().map(|id| (*id, Replicas { serving: 1, ..Replicas::default() }));
            let (at, jobs) = (Duration::from_secs(self.now), jobs.collect());
            self.tell(News::Sample(Sample { at, load, jobs, ..Sample::default() }));
        }
    }

    fn start(&mut self, id: u32, limit: Option<u64>) {
        assert_eq!(self.states.insert(id, "RUNNING"), Some("PENDING"));
        let (nodes, time_left) = (vec![format!("n{id}")], limit.map(Duration::from_secs));
        self.tell(News::Started(id, Allocation { nodes, gpus: 2, time_left }));
    }

    /// The start takes a minute.
    fn serve(&mut self, id: u32, limit: Option<u64>) {
        self.start(id, limit);
        self.pass(60);
        self.serving.insert(id, true);
        self.pass(1);
    }

    fn lose(&mut self, id: u32, state: &'static str) {
        (self.states.insert(id, state), self.serving.remove(&id)).0.unwrap();
        self.tell(News::Emptied(id, Some("it broke".into())));
    }

    fn jobs(&self, state: JobState) -> Vec<u32> {
        self.scaler.describe().jobs.iter().filter(|it| it.state == state).map(|it| it.job).collect()
    }

    fn submissions(&self) -> Vec<(u64, usize)> {
        let submission = |(at, order): &(u64, Order)| match order {
            Order::Submit(excluded) => Some((*at, excluded.len())),
            _ => None,
        };
        self.orders.iter().filter_map(submission).collect()
    }

    fn has_failed(&self) -> bool {
        self.orders.iter().any(|(_, order)| matches!(order, Order::Fail(_)))
    }
}

#[test]
fn an_idle_service_submits_nothing_and_asks_slurm_nothing() {
    let mut rig = Rig::new(0, 4, 0);
    rig.pass(3600);
    assert_eq!(rig.orders, []);
}

#[test]
fn a_load_that_fills_no_replica_gets_one_and_a_fixed_concurrency_gets_room_for_all_of_it() {
    let mut rig = Rig::new(0, 16, BATCH - 1);
    rig.pass(600);
    rig.serve(1, None);
    rig.pass(600);
    assert_eq!(rig.states.len(), 1);
    rig.requests = 4 * BATCH;
    for _ in 0..20 {
        rig.pass(60);
        rig.jobs(JobState::Pending).into_iter().for_each(|id| rig.serve(id, None));
    }
    assert_eq!((rig.jobs(JobState::Serving).len(), rig.states.len()), (5, 5));
}

#[test]
fn a_place_in_the_queue_outlasts_a_lull_and_a_replica_its_hold() {
    let mut rig = Rig::new(0, 2, 3 * BATCH);
    rig.pass(3000);
    rig.serve(1, None);
    rig.pass(120);
    rig.requests = 0;
    rig.pass(14 * 60);
    assert_eq!((rig.jobs(JobState::Serving), rig.jobs(JobState::Pending)), (vec![1], vec![2]));
    rig.pass(3 * 60);
    assert_eq!((rig.jobs(JobState::Serving), rig.jobs(JobState::Pending)), (vec![], vec![2]));
    rig.pass(7200);
    assert_eq!(rig.jobs(JobState::Ended), [1, 2]);
    assert!((rig.scaler.describe().gpu_hours - 2.0 * 1110.0 / 3600.0).abs() < 0.03);
}

#[test]
fn a_successor_is_submitted_by_the_wait_and_the_start_and_the_old_job_serves_until_it_does() {
    let mut rig = Rig::new(0, 1, 1);
    rig.pass(1001);
    rig.serve(1, Some(10_000));
    rig.pass(9500);
    let lead = 11_001 - rig.submissions()[1].0;
    assert!((1060..1400).contains(&lead), "{lead}");
    assert_eq!(rig.jobs(JobState::Serving), [1]);
    rig.serve(2, Some(10_000));
    rig.pass(2);
    assert_eq!((rig.jobs(JobState::Serving), rig.states.len()), (vec![2], 2));
}

#[test]
fn with_no_successor_a_job_drains_just_before_its_limit() {
    let mut rig = Rig::new(0, 1, 1);
    rig.pass(1);
    rig.serve(1, Some(1000));
    rig.pass(1000);
    assert!(rig.orders.contains(&(991, Order::Drain(1))));
}

#[test]
fn preemption_is_no_failure_however_often_it_comes() {
    let mut rig = Rig::new(0, 1, 1);
    for id in 1..=20 {
        rig.pass(5);
        rig.serve(id, None);
        rig.lose(id, "PREEMPTED");
    }
    assert!(rig.submissions().iter().all(|(_, excluded)| *excluded == 0) && !rig.has_failed());
}

#[test]
fn three_failed_starts_end_a_service_that_never_served_and_only_slow_one_that_did() {
    for has_served in [false, true] {
        let mut rig = Rig::new(0, 1, 1);
        rig.pass(1);
        if has_served {
            rig.serve(1, None);
            rig.lose(1, "PREEMPTED");
        }
        for _ in 0..3 {
            assert!(!rig.has_failed());
            rig.pass(15);
            let id = rig.jobs(JobState::Pending)[0];
            rig.start(id, None);
            rig.lose(id, "RUNNING");
            rig.pass(3);
        }
        assert_eq!(
            (rig.has_failed(), rig.submissions()[2 + usize::from(has_served)].1),
            (!has_served, 2)
        );
        assert!(!has_served || rig.jobs(JobState::Pending).is_empty());
    }
}

#[test]
fn a_client_that_has_left_keeps_no_jobs_coming_that_cannot_start_in_their_time() {
    let mut rig = Rig::new(0, 1, 1);
    rig.pass(1);
    rig.requests = 0;
    for _ in 0..120 {
        rig.jobs(JobState::Pending).into_iter().for_each(|id| rig.start(id, Some(120)));
        rig.pass(30);
    }
    assert!(rig.submissions().iter().all(|(at, _)| *at < 600), "{:?}", rig.submissions());
}

#[test]
fn jobs_that_fail_together_count_as_one_bad_node() {
    let mut rig = Rig::new(4, 4, 0);
    rig.pass(5);
    (1..=4).for_each(|id| rig.start(id, None));
    (1..=4).for_each(|id| rig.lose(id, "RUNNING"));
    rig.pass(10);
    assert!(!rig.has_failed() && rig.jobs(JobState::Pending).len() == 4);
}

#[test]
fn refusals_back_off_and_a_limit_is_tried_again_when_a_job_ends() {
    let mut rig = Rig::new(2, 2, 0);
    rig.pass(1);
    rig.refusal = Some(Refusal::Limit);
    rig.serve(1, None);
    rig.pass(2400);
    let times = Vec::from_iter(rig.submissions().iter().map(|(at, _)| *at));
    assert_eq!(times, [1, 2, 12, 72, 372, 1272, 2172]);
    rig.refusal = None;
    rig.lose(1, "PREEMPTED");
    rig.pass(6);
    assert_eq!(rig.jobs(JobState::Pending), [2, 3]);
}

#[test]
fn a_job_that_slurm_took_without_saying_so_counts_as_supply() {
    let mut rig = Rig::new(1, 1, 0);
    rig.refusal = Some(Refusal::Passing);
    rig.pass(1);
    rig.states.insert(1, "PENDING");
    rig.pass(600);
    assert_eq!((rig.jobs(JobState::Pending), rig.submissions().len()), (vec![1], 1));
}

#[test]
fn offline_work_takes_what_it_can_use_and_no_job_for_its_last_seconds() {
    let hold = Some(Duration::from_secs(10));
    let settings =
        Settings { range: Range { min: 0, max: 3 }, hold, is_offline: true, ..Settings::default() };
    let mut rig = Rig::with(settings, 100_000);
    rig.pace = 10;
    rig.pass(5);
    rig.serve(1, None);
    rig.pass(60);
    assert_eq!(rig.jobs(JobState::Pending), [2, 3]);
    rig.requests = 25;
    rig.pass(15);
    assert_eq!((rig.jobs(JobState::Serving), rig.jobs(JobState::Pending)), (vec![1], vec![]));
}

#[test]
fn large_jobs_that_start_between_two_samples_keep_to_the_most() {
    let mut rig = Rig::new(3, 3, 0);
    rig.pass(2);
    let sizes = [1, 2].map(|id| {
        rig.start(id, None);
        rig.scaler.take_size(id, 2)
    });
    assert_eq!(sizes, [2, 1]);
}
