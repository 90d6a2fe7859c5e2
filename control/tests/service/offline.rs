//! How offline work ends, and the instance that is the script's own.

use crate::world::{PATIENCE, World};
use nix::sys::signal::Signal;
use slurm_vllm_control::ending::Outcome;
use slurm_vllm_control::record::Condition;
use slurm_vllm_control::service::{Event, Finding, Stop, TICK};
use slurm_vllm_plan::ids::GroupId;

#[test]
fn only_a_finished_batch_has_status_0() {
    for (stop, expected) in [
        (Stop::Finished, (0, Outcome::Signalled)),
        (Stop::Signal(Signal::SIGTERM), (143, Outcome::Signalled)),
        (Stop::Dismissed, (143, Outcome::Failed)),
        (Stop::ScriptEnded, (143, Outcome::Failed)),
    ] {
        let mut world = World::of("vllm run-batch", &[1, 1], "instances=2").serving();
        world.feed(Event::Stop(stop));
        world.settle();
        assert!(world.state.is_over());
        assert_eq!((world.state.exit_status(), world.state.outcome()), expected, "{stop:?}");
    }
}

#[test]
fn no_agent_starts_stops_or_times_the_scripts_own_engine() {
    let command = "python -m slurm_vllm_offline llm --model=m";
    let mut world = World::of(command, &[1], "instances=1").launched();
    for _ in 0..3 * PATIENCE.as_millis() / TICK.as_millis() {
        world.tick();
        world.settle();
    }
    assert!(world.starts.is_empty() && world.ranks() == [Condition::Starting]);
    world.feed(Event::Stop(Stop::Finished));
    assert!(world.state.is_over());
}

#[test]
fn a_worker_that_fails_just_before_the_work_is_done_is_still_reported() {
    let mut world = World::of("vllm run-batch", &[1, 1], "instances=2").serving();
    let finding = Finding::Broken { reason: "it hangs".into(), may_restart: true, rank: None };
    world.feed(Event::Watched { group: GroupId(1), run: 0, finding });
    world.feed(Event::Stop(Stop::Finished));
    world.settle();
    assert!(world.has_said("replica 1 on n2 does not serve: it hangs"), "{:?}", world.said);
    assert_eq!(world.state.exit_status(), 0);
}
