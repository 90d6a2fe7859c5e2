//! Extra jobs under seeded faults, with all that happens in any order.

use crate::world::{Life, World};
use slurm_vllm_control::messages::{End, FromAgent};
use slurm_vllm_control::record::{Condition, JobState};
use slurm_vllm_control::scaling::News;
use slurm_vllm_control::service::Event;
use slurm_vllm_plan::values::Range;

fn scale(world: &mut World, number: u32) {
    world.feed(Event::Scaling(News::Range(Range { min: number, max: number })));
}

fn strike(world: &mut World, at: usize, random: &mut fastrand::Rng) {
    let launch = world.agents[at].running.keys().next().copied();
    match (random.u8(..5), launch) {
        (0, _) => world.kill_agent(at),
        (1, _) => world.cut(at),
        (2, Some(launch)) => world.exit(launch, End::Signal(9)),
        (3, _) if world.agents[at].life == Life::Running => {
            world.feed(Event::Agent(world.ids[at], FromAgent::Signalled))
        }
        _ => scale(world, random.u32(1..5)),
    }
}

#[test]
fn whatever_befalls_its_extra_jobs_a_service_comes_back_to_its_size_and_can_stop() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (gpus, options): (&[u32], _) = match seed % 3 {
            0 => (&[], "instances=0-4"),
            1 => (&[2], "instances=1-4 tp=2 backend=mp"),
            _ => (&[2], "instances=1-4 tp=2 backend=ray"),
        };
        let mut world = World::new(gpus, options);
        scale(&mut world, 3);
        world.pass(2);
        for _ in 0..400 {
            match (random.choice(Vec::from_iter(world.moves())), random.u8(..40)) {
                (_, 0) => {
                    let at = world.agents.len() - 1 - random.usize(..4);
                    strike(&mut world, at, &mut random)
                }
                (Some(next), 10..) => world.play(next),
                _ => world.tick(),
            }
        }
        // A cut agent can take its whole patience to be missed, and a new order ends any pause.
        for _ in 0..3 {
            scale(&mut world, 4);
            world.pass(45);
        }
        let (record, context) = (world.record(), format!("seed {seed}: {:#?}", world.said));
        let serving = record.ranks.iter().filter(|rank| rank.state == Condition::Serving).count();
        assert!((4..=5).contains(&serving) && serving == world.admitted.len(), "{context}");
        let jobs =
            record.scaling.unwrap().jobs.into_iter().filter(|it| it.state != JobState::Ended);
        assert!(jobs.map(|it| it.job).eq(world.jobs.iter().copied()), "{context}");
        world.stop();
        assert!(world.state.is_over() && world.state.exit_status() == 0, "{context}");
    }
}

#[test]
fn a_home_that_never_served_fails_its_service_and_one_that_did_is_replaced() {
    let mut world = World::new(&[1], "instances=1-2").launched();
    world.exit(world.head(0).unwrap(), End::Status(2));
    world.pass(1);
    assert!(world.state.is_over() && world.state.exit_status() == 2);

    let mut world = World::new(&[1], "instances=1-2 restarts=0").serving();
    world.exit(world.head(0).unwrap(), End::Status(2));
    world.pass(2);
    assert_eq!(world.ranks()[..2], [Condition::Failed, Condition::Serving]);
}
