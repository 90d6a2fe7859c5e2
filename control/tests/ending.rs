//! When a script is ended, and the job's status.

mod seeded;

use proptest::prelude::*;
use slurm_vllm_control::ending::Activity::{self, Busy, Daemon, FollowingLog, Paused, Relaying};
use slurm_vllm_control::ending::{
    Address, Attempt, DEFAULT_LIMIT, Decision, Exit, Outcome, Policy, Process, Reason, ServiceKind,
    Snapshot, is_last_command, with_stirring_as_busy,
};
use std::time::Duration;

const SCRIPT: i32 = 1;

fn seconds(number: u64) -> Duration {
    Duration::from_secs(number)
}

fn process(id: i32, parent: i32, activity: Activity) -> Process {
    Process {
        id,
        parent,
        activity,
        cpu: Duration::ZERO,
        children_cpu: Duration::ZERO,
        children_faults: 0,
        sleeps: 0,
        is_last_command: false,
    }
}

fn asleep(left: u64, since: u64) -> Activity {
    Activity::Asleep { left: seconds(left), since: seconds(since) }
}

/// A shell that waits for these children.
fn shell(children: &[Activity]) -> Snapshot {
    let children = children.iter().zip(2..).map(|(activity, id)| process(id, SCRIPT, *activity));
    Snapshot {
        processes: [process(SCRIPT, 0, Relaying)].into_iter().chain(children).collect(),
        ..Snapshot::default()
    }
}

fn after(outcome: Outcome) -> Policy {
    let mut policy = Policy::new(Some(DEFAULT_LIMIT));
    let id = policy.services.started(Address::Port(8000), ServiceKind::Server);
    policy.services.ended(id, outcome, Duration::ZERO);
    policy
}

/// Looks once a second for an hour. `script` is told the time, and whether its port is listened on.
fn run(policy: &mut Policy, script: impl Fn(u64, bool) -> Snapshot) -> Option<(u64, Reason)> {
    let mut is_listening = false;
    (0..3600).find_map(|now| {
        let decision = policy.decide(seconds(now), &script(now, is_listening));
        is_listening = matches!(decision, Decision::Listen(_));
        if let Decision::End(reason) = decision { Some((now, reason)) } else { None }
    })
}

/// `until curl …; do sleep PERIOD; done`, beside `others`.
fn polling(now: u64, is_listening: bool, period: u64, others: &[Activity]) -> Snapshot {
    let (mut snapshot, id) = (shell(others), 100 + (now / period) as i32);
    let attempts = is_listening && now.is_multiple_of(period);
    snapshot.processes.push(process(id, SCRIPT, if attempts { Busy } else { asleep(1, 0) }));
    Snapshot {
        refusals: now.saturating_sub(1) / period,
        attempt: attempts.then_some(Attempt::By(id)),
        ..snapshot
    }
}

#[test]
fn a_script_that_only_polls_is_ended_after_about_the_limit() {
    for outcome in [Outcome::Failed, Outcome::Stopped, Outcome::Idle, Outcome::Signalled] {
        for (period, others) in
            [(1, &[][..]), (10, &[Daemon, FollowingLog, Relaying]), (30, &[asleep(9999, 9)])]
        {
            let mut policy = after(outcome);
            let ended = run(&mut policy, |now, listens| polling(now, listens, period, others));
            assert!(matches!(ended, Some((60..=91, Reason::Polling))), "{period}: {ended:?}");
            assert_eq!(policy.status(Exit::Status(0)), Exit::Status(1));
        }
    }
}

#[test]
fn work_beside_the_attempts_is_left_to_finish() {
    let beside = |now, listens| polling(now, listens, 1, if now < 500 { &[Busy] } else { &[] });
    let ended = run(&mut after(Outcome::Failed), beside);
    assert!(matches!(ended, Some((500..=600, Reason::Polling))), "{ended:?}");

    let light_work_in_a_subshell = |now, listens| {
        let mut snapshot = polling(now, listens, 1, &[Relaying]);
        snapshot.processes.push(process(9000 + now as i32, 2, asleep(1, 0)));
        snapshot
    };
    assert_eq!(run(&mut after(Outcome::Failed), light_work_in_a_subshell), None);
}

#[test]
fn commands_too_brief_to_be_seen_count_as_work_unless_they_are_the_loops_own() {
    let ended = |busy_shell: i32| {
        run(&mut after(Outcome::Failed), |now, listens| {
            let mut snapshot = polling(now, listens, 1, &[Relaying]);
            let at = snapshot.processes.iter().position(|it| it.id == busy_shell).unwrap();
            snapshot.processes[at].children_faults = now;
            snapshot
        })
    };
    assert!(matches!(ended(SCRIPT), Some((_, Reason::Polling))));
    assert_eq!(ended(2), None);
}

#[test]
fn a_program_that_polls_is_ended_unless_it_also_computes() {
    let program = |cpu_percent: u32| {
        move |now: u64, listens: bool| Snapshot {
            processes: vec![Process {
                cpu: seconds(now) * cpu_percent / 100,
                sleeps: now,
                ..process(SCRIPT, 0, Busy)
            }],
            refusals: now,
            attempt: listens.then_some(Attempt::By(SCRIPT)),
            time_left: None,
        }
    };
    assert_eq!(run(&mut after(Outcome::Failed), program(1)), Some((61, Reason::Polling)));
    assert_eq!(run(&mut after(Outcome::Failed), program(30)), None);
}

#[test]
fn the_port_is_left_alone_unless_the_script_may_only_be_polling() {
    let never_listened_on = |snapshot: &dyn Fn(u64) -> Snapshot| {
        let mut policy = after(Outcome::Failed);
        (0..200)
            .all(|now| !matches!(policy.decide(seconds(now), &snapshot(now)), Decision::Listen(_)))
    };
    assert!(never_listened_on(&|_| shell(&[asleep(1, 0)])));
    assert!(never_listened_on(&|now| polling(now, false, 1, &[Busy])));
    assert!(!never_listened_on(&|now| polling(now, false, 1, &[])));
}

#[test]
fn somebody_elses_attempts_do_not_end_a_script_that_has_not_stirred() {
    let anonymous = |snapshot: Snapshot| Snapshot { attempt: Some(Attempt::Anonymous), ..snapshot };
    assert_eq!(run(&mut after(Outcome::Failed), |_, _| anonymous(shell(&[asleep(80, 0)]))), None);
    let ended = run(&mut after(Outcome::Failed), |now, _| anonymous(polling(now, false, 1, &[])));
    assert_eq!(ended, Some((60, Reason::Polling)));
}

#[test]
fn a_script_that_will_never_wake_is_ended_soon_and_loses_nothing() {
    let past_the_limit =
        |now| Snapshot { time_left: Some(seconds(100)), ..shell(&[asleep(200, now)]) };
    for (outcome, status) in [(Outcome::Stopped, 0), (Outcome::Idle, 0), (Outcome::Failed, 1)] {
        for snapshot in [&past_the_limit as &dyn Fn(u64) -> Snapshot, &|_| shell(&[Paused, Daemon])]
        {
            let mut policy = after(outcome);
            assert_eq!(
                run(&mut policy, |now, _| snapshot(now)),
                Some((5, Reason::Asleep { loses_work: false }))
            );
            assert_eq!(policy.status(Exit::Signal(15)), Exit::Status(status));
        }
    }
}

#[test]
fn a_long_sleep_is_cut_short_only_if_it_began_while_the_service_lived() {
    let mut policy = after(Outcome::Stopped);
    let ended = run(&mut policy, |now, _| shell(&[asleep(3600, now + 10)]));
    assert_eq!(ended, Some((5, Reason::Asleep { loses_work: true })));
    assert_eq!(policy.status(Exit::Status(0)), Exit::Status(1));

    let began_later = |now: u64, _| shell(&[asleep(3600, now.saturating_sub(1))]);
    assert_eq!(run(&mut after(Outcome::Stopped), began_later), None);
    assert_eq!(run(&mut after(Outcome::Failed), |now, _| shell(&[asleep(80, now + 10)])), None);
}

#[test]
fn a_script_may_sleep_on_beside_a_live_service_or_one_that_it_stopped_itself() {
    assert_eq!(run(&mut after(Outcome::Signalled), |_, _| shell(&[Paused])), None);
    let mut policy = after(Outcome::Failed);
    policy.services.started(Address::Port(8001), ServiceKind::Server);
    assert_eq!(run(&mut policy, |_, _| shell(&[Paused])), None);
}

#[test]
fn a_loop_of_sleeps_is_warned_of_once_and_ended_only_under_idle_timeout() {
    let mut policy = after(Outcome::Failed);
    let decisions = (0..3600).map(|now| policy.decide(seconds(now), &shell(&[asleep(1, 0)])));
    assert_eq!(
        decisions.filter(|each| *each != Decision::Leave).collect::<Vec<_>>(),
        [Decision::Warn]
    );
    assert_eq!(
        run(&mut after(Outcome::Idle), |_, _| shell(&[asleep(1, 0)])),
        Some((600, Reason::Idle))
    );
}

#[test]
fn a_taken_endpoint_ends_a_script_at_once_unless_it_waits_for_the_status() {
    let ended = run(&mut after(Outcome::EndpointTaken), |_, _| shell(&[Daemon, asleep(1, 0)]));
    assert_eq!(ended, Some((0, Reason::EndpointTaken)));
    let in_the_foreground = |now, _| shell(if now == 0 { &[Daemon] } else { &[Busy] });
    assert_eq!(run(&mut after(Outcome::EndpointTaken), in_the_foreground), None);
}

#[test]
fn a_shell_that_ran_a_command_between_two_looks_is_busy() {
    let waiting = shell(&[Daemon]).processes;
    assert_eq!(with_stirring_as_busy(&waiting, waiting.clone()), waiting);
    let mut stirred = waiting.clone();
    stirred[0].children_faults += 1;
    assert_eq!(with_stirring_as_busy(&waiting, stirred)[0].activity, Busy);
}

#[test]
fn the_limit_can_be_raised_or_turned_off() {
    for (limit, expected) in [(Some(seconds(900)), Some(900)), (None, None)] {
        for polls in [true, false] {
            let mut policy = Policy::new(limit);
            let id = policy.services.started(Address::Port(8000), ServiceKind::Server);
            policy.services.ended(id, Outcome::Failed, Duration::ZERO);
            let snapshot =
                |now, listens| if polls { polling(now, listens, 1, &[]) } else { shell(&[Paused]) };
            assert_eq!(run(&mut policy, snapshot).map(|(at, _)| at / 10 * 10), expected);
        }
    }
}

#[test]
fn a_failure_counts_until_another_service_follows_it() {
    let mut policy = after(Outcome::Failed);
    assert_eq!(policy.status(Exit::Status(0)), Exit::Status(1));
    assert_eq!(policy.status(Exit::Status(7)), Exit::Status(7));
    assert_eq!(policy.status(Exit::Signal(34)), Exit::Signal(34));
    let retry = policy.services.started(Address::Port(8000), ServiceKind::Server);
    policy.services.ended(retry, Outcome::Signalled, seconds(1));
    assert_eq!(policy.status(Exit::Status(0)), Exit::Status(0));
}

#[test]
fn only_a_line_of_its_own_at_the_end_is_the_last_command() {
    let words = ["sleep", "7d"].map(String::from);
    assert!(is_last_command("#!/bin/sh\nserve &\nexec sleep 7d  # hold\n\n# end\n", &words));
    for script in ["sleep 7d; upload", "sleep 7d\nupload", "sleep 7d && upload\nsleep 7d", ""] {
        assert!(!is_last_command(script, &words), "{script}");
    }
}

proptest! {
    #![proptest_config(seeded::config(48))]

    #[test]
    fn work_is_never_cut_off_and_a_cut_is_never_a_success(
        outcome in prop::sample::select(vec![Outcome::Failed, Outcome::Stopped, Outcome::Idle, Outcome::Signalled]),
        others in prop::collection::vec(prop::sample::select(vec![Relaying, Daemon, FollowingLog, Paused, asleep(1, 0), asleep(999, 9999)]), 0..4),
        period in 1..40u64,
        works: bool,
    ) {
        let mut policy = after(outcome);
        let ended = run(&mut policy, |now, listens| {
            let mut snapshot = polling(now, listens, period, &others);
            snapshot.processes.extend(works.then(|| Process { cpu: seconds(now), sleeps: now, ..process(99, SCRIPT, Busy) }));
            snapshot
        });
        prop_assert!(!works || ended.is_none());
        let is_success = policy.status(Exit::Status(0)) == Exit::Status(0);
        prop_assert_eq!(is_success, ended.is_none() && outcome != Outcome::Failed);
    }
}
