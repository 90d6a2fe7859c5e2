//! Nodes that are slow, go silent, come back or are lost.

use crate::world::{PATIENCE, SILENCE_LIMIT, Task, World, id};
use slurm_vllm_control::messages::End;
use slurm_vllm_control::record::Condition::{Failed, Serving, Starting, Unreachable};
use slurm_vllm_control::service::{Copied, Event};
use slurm_vllm_plan::ids::GroupId;

fn admitted(world: &World) -> Vec<u32> {
    world.admitted.iter().map(|group| group.0).collect()
}

#[test]
fn a_silent_nodes_replicas_leave_within_15_s_and_rejoin_without_a_new_start() {
    let mut world = World::replicas(&[1, 2]).serving();
    world.cut(1);
    world.pass(11);
    assert_eq!(admitted(&world), [0, 1, 2]);
    world.pass(2);
    assert_eq!(
        (admitted(&world), world.ranks()),
        (vec![0], vec![Serving, Unreachable, Unreachable])
    );
    assert!(world.has_said("n2 has been silent for 12 s, so its replicas take no requests"));
    world.pass(10);
    world.mend(1);
    world.pass(1);
    assert_eq!((admitted(&world), world.ranks()), (vec![0, 1, 2], vec![Serving; 3]));
    assert_eq!(world.starts.len(), 3);
}

#[test]
fn a_data_parallel_group_outlives_a_cut() {
    let mut world = World::data_parallel(&[1, 1]).serving();
    world.cut(1);
    world.pass(25);
    assert_eq!((admitted(&world), world.record().state), (vec![0], Unreachable));
    world.mend(1);
    world.pass(1);
    assert_eq!((world.record().state, world.starts.len()), (Serving, 1));
    world.stop();
    assert_eq!((world.state.is_over(), world.state.exit_status()), (true, 0));
}

#[test]
fn a_node_is_lost_after_the_limit_and_is_not_taken_back() {
    let mut world = World::replicas(&[1, 1]).serving();
    world.cut(1);
    world.pass(SILENCE_LIMIT.as_secs() + 1);
    assert!(world.has_said("replica 1 on n2 was lost with its node: it has been silent for 30 s"));
    world.mend(1);
    world.pass(5);
    assert_eq!(world.ranks(), [Serving, Failed]);
    assert!(world.agents[1].is_dismissed);
}

#[test]
fn a_group_that_gives_up_on_a_silent_node_blames_the_node() {
    let mut world = World::data_parallel(&[1, 1]).serving();
    world.cut(1);
    world.pass(5);
    world.exit(world.head(0).unwrap(), End::Status(1));
    world.pass(13);
    assert!(world.failure().starts_with("error: rank 1 on n2 was lost with its node"));
    assert_eq!((world.state.missing_node(), world.state.exit_status()), (Some("n2"), 1));
}

#[test]
fn a_replica_that_fails_during_a_cut_restarts_once_the_node_is_back() {
    let mut world = World::new(&[1; 4], "tp=2 instances=2 layout=replicas").serving();
    world.cut(3);
    world.exit(world.head(1).unwrap(), End::Status(1));
    world.pass(25);
    assert_eq!(world.starts.len(), 2);
    world.mend(3);
    world.pass(5);
    assert_eq!((world.ranks(), world.starts.len()), (vec![Serving; 2], 3));
}

#[test]
fn a_stop_does_not_wait_for_a_silent_node() {
    let mut world = World::replicas(&[1, 1]).serving();
    world.cut(1);
    world.pass(13);
    world.stop();
    assert_eq!((world.state.is_over(), world.state.exit_status()), (true, 0));
}

#[test]
fn a_node_that_is_slow_at_any_stage_holds_up_only_its_own_replicas() {
    // Before it joins, before it reports and before it claims.
    for slow in 0..2 {
        for steps in 0..3 {
            let mut world = World::replicas(&[2, 2]);
            let mut taken = 0;
            loop {
                world.agents[slow].is_slow = taken == steps;
                let Some(next) = world.moves().next() else { break };
                use crate::world::Move::{Join, Obey};
                taken += u32::from(matches!(next, Join(at) | Obey(at) if at == slow));
                world.play(next);
            }
            world.pass(3);
            let mut expected = [Serving; 4];
            expected[slow * 2..][..2].fill(Starting);
            assert_eq!(world.ranks(), expected, "node {slow} after {steps} steps");
            world.agents[slow].is_slow = false;
            world.settle();
            assert_eq!(world.ranks(), [Serving; 4]);
            assert_eq!(world.said.last().unwrap(), "all 4 replicas are serving");
        }
    }
}

#[test]
fn a_node_that_is_slow_with_its_files_gets_them_by_itself() {
    let mut world = World::replicas(&[1, 1]);
    while !matches!(world.tasks[..], [Task::Copy(..)]) {
        let next = world.moves().next().unwrap();
        world.play(next);
    }
    world.tasks = vec![Task::Copy(1, vec![id(0)])];
    world.settle();
    assert_eq!(world.ranks(), [Serving, Starting]);
    world.feed(Event::Files { ticket: 1, nodes: vec![id(1)], outcome: Copied::LeftBehind });
    assert_eq!(world.tasks, [Task::Copy(2, vec![id(1)])]);
}

#[test]
fn a_node_that_never_comes_costs_its_replicas_or_the_one_group() {
    for (mut world, expected) in
        [(World::replicas(&[1, 1]), Serving), (World::data_parallel(&[1, 1]), Failed)]
    {
        world.agents[1].is_slow = true;
        world.pass(11);
        assert!(world.has_said("waiting for n2"));
        world.pass(PATIENCE.as_secs());
        assert_eq!(world.record().state, expected);
        let told = world.said.join("\n") + &world.record().failure.unwrap_or_default();
        assert!(told.contains("n2 did not answer within 40 s"), "{told}");
    }
}

#[test]
fn a_late_node_with_fewer_free_gpus_takes_what_fits() {
    let mut world = World::replicas(&[1, 2]);
    (world.agents[1].is_slow, world.agents[1].held) = (true, vec!["0".into()]);
    world.pass(3);
    world.agents[1].is_slow = false;
    world.settle();
    assert_eq!(world.ranks(), [Serving, Serving, Failed]);
    assert!(world.has_said("too few free GPUs for replica 2"));
    assert!(world.retired.contains(&GroupId(2)));
}

#[test]
fn a_gpu_that_another_service_wins_is_planned_around() {
    let mut world = World::new(&[2, 2], "instances=2 layout=dp");
    world.agents[1].contests = Some("0".into());
    let record = world.serving().record();
    assert_eq!(record.ranks[1].nodes[0].gpus, ["1"]);
}

#[test]
fn agents_on_separate_networks_are_started_again_in_one_step() {
    let mut world = World::new(&[1, 2], "instances=2 layout=dp");
    for (agent, network) in world.agents.iter_mut().zip(["1", "2"]) {
        agent.network = Some(network.into());
    }
    let world = world.serving();
    assert_eq!(world.record().job_gpus[1].gpus, ["0"]);
}

#[test]
fn a_node_that_no_group_needs_is_let_go_and_not_waited_for() {
    let mut world = World::new(&[1, 1], "tp=1");
    world.agents[1].is_slow = true;
    world.pass(3);
    assert_eq!(world.ranks(), [Serving]);
    world.agents[1].is_slow = false;
    world.settle();
    assert!(world.agents[1].is_dismissed);
}
