//! The policy of restarts and reports, with events in place of processes.

use super::*;
use slurm_vllm_control::record::{Condition, Record};
use slurm_vllm_plan::service::{Group, Launch};
use slurm_vllm_plan::values::{Backend, Layout};

const PORT_RACE: &str = "zmq.error.ZMQError: Address already in use (addr='tcp://10.0.0.1:43517')";

struct Run {
    state: State,
    said: Vec<String>,
    /// The second at which each head was started.
    starts: Vec<u64>,
}

/// A group with one instance for each of `nodes`, and one server on each distinct node.
fn group(nodes: &[usize], replica: Option<usize>) -> Group {
    let launch = |(at, same): (usize, &[usize])| Launch {
        label: if at == 0 { "head" } else { "headless" }.into(),
        node: same[0],
        role: if at == 0 { Role::Head } else { Role::Headless },
        stage: 0,
        gate: None,
        argv: Vec::new(),
        env: Default::default(),
        gpus: vec!["0".into()],
        files: Default::default(),
        stale: Vec::new(),
        cache: None,
    };
    Group {
        name: replica.map_or("vllm".into(), |index| format!("replica {index}")),
        instances: nodes.iter().map(|node| vec![(*node, vec!["0".into()])]).collect(),
        addressable_ranks: nodes.len() as u32,
        seed: replica.map(|index| index as u64),
        listener: replica.map_or(Listener::Endpoint, |_| Listener::Loopback(1)),
        launches: nodes.chunk_by(|a, b| a == b).enumerate().map(launch).collect(),
    }
}

impl Run {
    fn of(groups: Vec<Group>, layout: Layout, restarts: u32) -> Self {
        let (notes, ports_used) = Default::default();
        let plan = Plan { layout, backend: Backend::Mp, groups, restarts, notes, ports_used };
        let facts = Facts {
            nodes: vec!["n1".into(), "n2".into()],
            patience: Duration::from_secs(1800),
            ..Facts::default()
        };
        Self { state: State::start(plan, facts).0, said: Vec::new(), starts: Vec::new() }
    }

    fn replicas(nodes: &[usize]) -> Self {
        let groups = nodes.iter().enumerate().map(|(at, node)| group(&[*node], Some(at)));
        Self::of(groups.collect(), Layout::Replicas, 3)
    }

    fn data_parallel(nodes: &[usize]) -> Self {
        Self::of(vec![group(nodes, None)], Layout::Dp, 0)
    }

    fn serving(mut self) -> Self {
        (0..self.state.groups.len()).for_each(|group| self.ready(group));
        self.said.clear();
        self
    }

    /// Launches that are told to stop do so at once.
    fn feed(&mut self, event: Event) {
        for action in self.state.handle(event) {
            match action {
                Action::Say(lines) => self.said.extend(lines.lines().map(String::from)),
                Action::Watch { .. } => self.starts.push(self.state.clock.as_secs()),
                Action::Send(node, ToAgent::Stop { id, .. }) => {
                    self.feed(Event::Agent(node, FromAgent::Gone(id)))
                }
                _ => {}
            }
        }
    }

    fn tell(&mut self, group: usize, verdict: Verdict) {
        self.feed(Event::Watched { group, run: self.state.groups[group].run, verdict });
    }

    fn ready(&mut self, group: usize) {
        let counters = vec![Counters::default(); self.state.groups[group].usage.len()];
        self.tell(group, Verdict::Ready { counters, unverified: None });
    }

    /// The group's head prints `line` and exits.
    fn die(&mut self, group: usize, line: &str) {
        let id = LaunchId { group, index: 0, run: self.state.groups[group].run };
        let node = self.state.groups[group].plan.launches[0].node;
        let (end, last_line) = (End::Status(1), String::new());
        for message in [
            FromAgent::Notice { id, line: line.into() },
            FromAgent::Exited { id, end, last_line, was_asked: false },
            FromAgent::Gone(id),
        ] {
            self.feed(Event::Agent(node, message));
        }
    }

    fn pass(&mut self, seconds: u64) {
        let end = self.state.clock + Duration::from_secs(seconds);
        while self.state.clock < end {
            self.feed(Event::Tick);
        }
    }

    fn until_started(&mut self, group: usize) {
        while matches!(self.state.groups[group].phase, Phase::Restarting(_)) {
            self.feed(Event::Tick);
        }
    }

    fn record(&self) -> Record {
        let mut record = Record::default();
        self.state.describe(&mut record);
        record
    }

    fn failure(&self) -> String {
        self.record().failure.unwrap()
    }

    fn stop(&mut self) {
        self.feed(Event::Stop(Stop::ScriptEnded));
    }
}

#[test]
fn restarts_come_ever_later_and_then_end() {
    let mut run = Run::replicas(&[0, 1]).serving();
    for _ in 0..3 {
        run.die(1, "");
        assert_eq!(run.record().ranks[1].state, Condition::Restarting);
        run.until_started(1);
    }
    run.die(1, "");
    assert_eq!(run.starts, [2, 10, 40]);
    assert_eq!(run.state.groups[1].phase, Phase::Failed);
    assert!(run.said.last().unwrap().ends_with("going on with 1 of 2 replicas"));
}

#[test]
fn a_death_now_and_then_is_never_final_but_frequent_ones_are() {
    for (seconds_served, restarts) in [(3600, 20), (600, 20), (60, 3)] {
        let mut run = Run::replicas(&[0, 1]).serving();
        for _ in 0..20 {
            run.pass(seconds_served);
            run.die(1, "");
            run.until_started(1);
            run.ready(1);
        }
        assert_eq!(run.record().ranks[1].restarts, restarts, "{seconds_served}");
    }
}

#[test]
fn a_stop_or_a_lost_node_ends_the_wait_for_a_restart() {
    let mut run = Run::replicas(&[0, 1]).serving();
    (0..2).for_each(|group| run.die(group, ""));
    run.feed(Event::Lost(1, "it is silent".into()));
    assert_eq!(run.state.groups[1].phase, Phase::Failed);
    assert_eq!(run.record().state, Condition::Restarting);
    run.stop();
    assert!(run.state.is_over());
    run.pass(10);
    assert!(run.starts.is_empty());
}

#[test]
fn a_lost_race_for_a_port_is_tried_again_and_costs_no_restart() {
    let mut run = Run::data_parallel(&[0, 1]);
    run.die(0, PORT_RACE);
    run.until_started(0);
    run.ready(0);
    let record = run.record();
    assert_eq!((record.state, record.ranks[0].restarts), (Condition::Serving, 0));

    let mut run = Run::data_parallel(&[0, 1]);
    while !run.state.is_over() {
        run.die(0, PORT_RACE);
        run.until_started(0);
    }
    assert_eq!(run.starts.len(), 3);
    assert!(run.failure().contains("VLLM_PORT") && !run.failure().contains("--port"));
}

#[test]
fn the_scripts_own_port_is_not_tried_again() {
    let mut run = Run::data_parallel(&[0]);
    run.die(0, "OSError: [Errno 98] Address already in use");
    assert!(run.failure().contains("choose another with --port"));
}

#[test]
fn a_lost_node_gets_one_report_for_all_of_its_replicas() {
    let mut run = Run::replicas(&[0, 0, 1, 1, 1]).serving();
    run.feed(Event::Lost(1, "it is silent".into()));
    assert_eq!(run.said[0], "replicas 2-4 on n2 were lost with their node: it is silent");
    assert_eq!(run.said[2..], ["going on with 2 of 5 replicas"]);
    run.feed(Event::Lost(0, "it is silent".into()));
    assert!(run.failure().starts_with("error: replicas 0-1 on n1 were lost"));
    assert_eq!(run.said.len(), 3);
}

#[test]
fn replicas_that_fail_alike_get_a_line_each_after_the_first() {
    let mut run = Run::replicas(&[0, 0, 0, 0, 1]);
    (0..3).for_each(|group| run.die(group, &format!("CUDA out of memory on GPU {group}")));
    assert_eq!(run.said.len(), 5 + 2);
    run.die(3, "GatedRepoError: no");
    assert_eq!(run.said.len(), 5 + 2 + 5);
}

#[test]
fn the_count_of_serving_replicas_comes_once_all_starts_have_ended() {
    let mut run = Run::replicas(&[0, 0, 1, 1]);
    (0..3).for_each(|group| run.ready(group));
    assert!(run.said.is_empty());
    assert!(run.state.progress().unwrap().0.ends_with("3 of 4 serve"));
    run.die(3, "");
    assert_eq!(run.said.last().unwrap(), "3 of 4 replicas are serving");
    run.stop();
    assert_eq!(run.said.last().unwrap(), "3 of 4 replicas are serving");
}

#[test]
fn a_term_is_blamed_only_on_the_node_that_got_it() {
    for (group, is_blamed) in [(1, true), (0, false)] {
        let mut run = Run::replicas(&[0, 1]).serving();
        run.feed(Event::Agent(1, FromAgent::Signalled));
        run.die(group, "");
        assert_eq!(run.said.iter().any(|line| line.contains("TERM")), is_blamed);
        assert_eq!(run.state.serving().count(), 1);
    }
}

#[test]
fn the_summary_has_true_counts_or_none() {
    let forty = Counters { requests: 40, ..Counters::default() };
    let mut run = Run::data_parallel(&[0, 1]).serving();
    run.state.count_last(0, vec![forty; 2]);
    run.stop();
    assert!(run.state.summary()[0].starts_with("served 80 requests, "));

    let mut run = Run::data_parallel(&[0, 1]).serving();
    run.stop();
    assert_eq!(run.state.summary(), [""; 0]);

    let mut run = Run::replicas(&[0, 1]).serving();
    run.state.groups.iter_mut().for_each(|group| group.sent = Some(20));
    run.stop();
    assert_eq!(run.state.summary()[..2], ["served 40 requests", "  instance 0 on n1: 20 requests"]);
    assert_eq!(run.record().ranks[1].requests, 20);
}

#[test]
fn the_summary_tells_of_restarts_and_calls_no_dead_replica_idle() {
    let mut run = Run::replicas(&[0, 0, 1, 1]);
    (0..2).for_each(|group| run.ready(group));
    (1..4).for_each(|group| run.die(group, ""));
    run.state
        .groups
        .iter_mut()
        .zip([40, 1, 0, 0])
        .for_each(|(group, sent)| group.sent = Some(sent));
    run.stop();
    let summary = run.state.summary();
    assert_eq!(summary[0], "the gateway sent on 41 requests, counting each try");
    assert_eq!(summary[4..], ["  instance 3 on n2: never served", "it needed 1 restart"]);
}

#[test]
fn the_rank_that_makes_no_tokens_is_blamed_with_its_own_log() {
    for (rank, who, log) in [
        (Some(3), "rank 3 on n2", "n2.headless.log"),
        (Some(1), "rank 1 on n1", "n1.head.log"),
        (None, "the server on n1", "n1.head.log"),
    ] {
        let mut run = Run::data_parallel(&[0, 0, 1, 1]).serving();
        run.tell(0, Verdict::Broken { reason: "no token".into(), may_restart: true, rank });
        let report = run.failure();
        assert!(report.starts_with(&format!("error: {who} does not serve")), "{report}");
        assert!(report.ends_with(log), "{report}");
    }
}
