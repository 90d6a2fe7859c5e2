//! The policy of restarts, and the reports of failures.

use crate::world::{World, id};
use nix::sys::signal::Signal;
use slurm_vllm_control::messages::{End, FromAgent};
use slurm_vllm_control::record::Condition;
use slurm_vllm_control::service::{Counters, Event, Finding, Stop};

const PORT_RACE: &str = "zmq.error.ZMQError: Address already in use (addr='tcp://10.0.0.1:43517')";

impl World {
    fn ready(&mut self, group: u32) {
        if self.head(group).is_some() {
            self.tell(group, Finding::Ready { counters: Vec::new(), unverified: None });
        }
    }

    /// The group's head, if it runs, prints `line` and exits.
    fn die(&mut self, group: u32, line: &str) {
        let Some(head) = self.head(group) else { return };
        self.print(head, line);
        self.exit(head, End::Status(1));
        self.settle();
    }

    fn until_started(&mut self, group: u32) {
        while self.head(group).is_none() && !self.retired.iter().any(|id| id.0 == group) {
            self.tick();
            self.settle();
        }
    }

    fn restarted_at(&self) -> Vec<u64> {
        self.starts.iter().filter(|(launch, _)| launch.run > 0).map(|(_, at)| *at).collect()
    }
}

#[test]
fn restarts_come_ever_later_and_then_end() {
    let mut world = World::replicas(&[1, 1]).serving();
    world.are_quick = false;
    for _ in 0..3 {
        world.die(1, "");
        assert_eq!(world.record().ranks[1].state, Condition::Restarting);
        world.until_started(1);
    }
    world.die(1, "");
    assert_eq!(world.restarted_at(), [2, 10, 40]);
    assert_eq!(world.ranks()[1], Condition::Failed);
    assert!(world.said.last().unwrap().ends_with("going on with 1 of 2 replicas"));
}

#[test]
fn a_death_now_and_then_is_never_final_but_frequent_ones_are() {
    for (seconds_served, restarts) in [(3600, 20), (600, 20), (60, 3)] {
        let mut world = World::replicas(&[1, 1]).serving();
        for _ in 0..20 {
            world.pass(seconds_served);
            world.die(1, "");
            world.until_started(1);
            world.ready(1);
        }
        assert_eq!(world.record().ranks[1].restarts, restarts, "{seconds_served}");
    }
}

#[test]
fn a_stop_or_a_lost_node_ends_the_wait_for_a_restart() {
    let mut world = World::replicas(&[1, 1]).serving();
    (0..2).for_each(|group| world.die(group, ""));
    world.kill_agent(1);
    assert_eq!(world.ranks()[1], Condition::Failed);
    assert_eq!(world.record().state, Condition::Restarting);
    world.stop();
    assert!(world.state.is_over());
    world.pass(10);
    assert!(world.restarted_at().is_empty());
}

#[test]
fn a_lost_race_for_a_port_is_tried_again_and_costs_no_restart() {
    let mut world = World::data_parallel(&[1, 1]).launched();
    world.die(0, PORT_RACE);
    world.until_started(0);
    world.ready(0);
    let record = world.record();
    assert_eq!((record.state, record.ranks[0].restarts), (Condition::Serving, 0));

    let mut world = World::data_parallel(&[1, 1]).launched();
    while !world.state.is_over() {
        world.die(0, PORT_RACE);
        world.until_started(0);
    }
    assert_eq!(world.restarted_at().len(), 3);
    assert!(world.failure().contains("VLLM_PORT") && !world.failure().contains("--port"));
}

#[test]
fn the_scripts_own_port_is_not_tried_again() {
    let mut world = World::data_parallel(&[1]).launched();
    world.die(0, "OSError: [Errno 98] Address already in use");
    assert!(world.failure().contains("choose another with --port"));
}

#[test]
fn a_lost_node_gets_one_report_for_all_of_its_replicas() {
    let mut world = World::replicas(&[2, 3]).serving();
    world.kill_agent(1);
    assert_eq!(world.said[0], "replicas 2-4 on n2 were lost with their node: it ended");
    assert_eq!(world.said[2..], ["going on with 2 of 5 replicas"]);
    world.kill_agent(0);
    assert!(world.failure().starts_with("error: replicas 0-1 on n1 were lost"));
    assert_eq!(world.said.len(), 3);
}

#[test]
fn replicas_that_fail_alike_get_a_line_each_after_the_first() {
    let mut world = World::replicas(&[4, 1]).launched();
    (0..3).for_each(|group| world.die(group, &format!("CUDA out of memory on GPU {group}")));
    assert_eq!(world.said.len(), 5 + 2);
    world.die(3, "GatedRepoError: no");
    assert_eq!(world.said.len(), 5 + 2 + 5);
}

#[test]
fn the_count_of_serving_replicas_comes_once_all_starts_have_ended() {
    let mut world = World::replicas(&[2, 2]).launched();
    (0..3).for_each(|group| world.ready(group));
    assert!(world.said.is_empty());
    assert!(world.state.progress().unwrap().0.ends_with("3 of 4 serve"));
    world.die(3, "");
    assert_eq!(world.said.last().unwrap(), "3 of 4 replicas are serving");
    world.stop();
    assert_eq!(world.said.last().unwrap(), "3 of 4 replicas are serving");
}

#[test]
fn a_term_is_blamed_only_on_the_node_that_got_it() {
    for (group, is_blamed) in [(1, true), (0, false)] {
        let mut world = World::replicas(&[1, 1]).serving();
        world.feed(Event::Agent(id(1), FromAgent::Signalled));
        world.die(group, "");
        assert_eq!(world.said.iter().any(|line| line.contains("TERM")), is_blamed);
        assert_eq!(world.state.serving_runs().count(), 1);
    }
}

#[test]
fn the_summary_has_true_counts_or_none() {
    let forty = Counters { requests: 40, ..Counters::default() };
    let mut world = World::data_parallel(&[1, 1]).serving();
    world.tell(0, Finding::LastCounters(vec![forty; 2]));
    world.stop();
    assert!(world.state.summary()[0].starts_with("served 80 requests, "));

    let mut world = World::data_parallel(&[1, 1]).serving();
    world.stop();
    assert_eq!(world.state.summary(), [""; 0]);

    let mut world = World::replicas(&[1, 1]).serving();
    world.feed(Event::Traffic { sent: vec![20, 20], is_busy: false });
    world.stop();
    assert_eq!(
        world.state.summary()[..2],
        ["served 40 requests", "  instance 0 on n1: 20 requests"]
    );
    assert_eq!(world.record().ranks[1].requests, 20);
}

#[test]
fn the_summary_tells_of_restarts_and_calls_no_dead_replica_idle() {
    let mut world = World::replicas(&[2, 2]).launched();
    (0..2).for_each(|group| world.ready(group));
    (1..4).for_each(|group| world.die(group, ""));
    world.feed(Event::Traffic { sent: vec![40, 1, 0, 0], is_busy: false });
    world.stop();
    let summary = world.state.summary();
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
        let mut world = World::data_parallel(&[2, 2]).serving();
        world.tell(0, Finding::Broken { reason: "no token".into(), may_restart: true, rank });
        let report = world.failure();
        assert!(report.starts_with(&format!("error: {who} does not serve")), "{report}");
        assert!(report.ends_with(log), "{report}");
    }
}

#[test]
fn a_signal_gives_0_once_the_script_can_have_had_an_answer() {
    for (mut world, listens, status) in [
        (World::data_parallel(&[1, 1]), false, 143),
        (World::data_parallel(&[1, 1]), true, 0),
        // The gateway opens only after a token.
        (World::replicas(&[1, 1]), true, 143),
    ] {
        world.are_quick = false;
        let mut world = world.launched();
        let head = world.head(0).unwrap();
        world.feed(Event::Stop(Stop::Signal(Signal::SIGTERM)));
        // The line may arrive after the signal.
        if listens {
            world.print(head, "INFO:     Application startup complete.");
        }
        world.settle();
        assert_eq!(world.state.exit_status(), status);
    }
}
