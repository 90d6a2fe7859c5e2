//! The wrapper's decisions, in a simulated job: chosen schedules, then seeded ones.

mod seeded;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use slurm_vllm_control::ending::{
    Action, Activity, Address, ConnectionId, Delivery, Event, Exit, Group, Notice, Outcome,
    Process, Reason, Sent, ServiceKind, Snapshot, StepService, WitnessReports, Wrapper,
};
use std::collections::BTreeMap;
use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(6);
const MANAGED: i32 = 100;
const SUCCESS: Exit = Exit::Status(0);
const FAILURE: Exit = Exit::Status(1);
/// A script's grace after TERM and after KILL, and the time for its services to stop.
const LONGEST_ENDING: Duration = Duration::from_secs(30 + 30 + 1 + 20);

fn ms(number: u64) -> Duration {
    Duration::from_millis(number)
}

/// Whom a sender signals.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Reach {
    Task,
    Group,
    Descendants,
}

/// What a supervisor does when it is told to stop.
#[derive(Debug, Clone, Copy, PartialEq)]
enum OnStop {
    Ends(Outcome),
    Hangs,
}

/// The signal of which the script dies.
#[derive(Debug, Clone, Copy, PartialEq)]
enum DiesOf {
    Term,
    Kill,
    Nothing,
}

#[derive(Debug, Clone)]
enum Happening {
    /// With the milliseconds by which the witnesses lag behind the wrapper.
    Signal(Reach, u64),
    Witnessed(Vec<(Group, Sent)>),
    ServerStarts(OnStop),
    /// Some live service ends, with a last word or without one.
    SomeEnds(Index, Option<Outcome>),
    Ends(usize, Option<Outcome>),
    AllEnd(Outcome),
    ManagedIsReady,
    /// A service in another step starts, and perhaps has already ended when it is first seen.
    InAStep(Option<Outcome>),
    ScriptDoes(Activity),
    ScriptExits(Exit),
    HooksTaken,
}
use Happening::*;

#[derive(Debug)]
struct Service {
    /// Nothing for one in another step.
    on_stop: Option<OnStop>,
    end: Option<Outcome>,
    stops: u32,
    is_killed: bool,
}

/// A job around a wrapper. It checks each action as it carries it out.
struct Job {
    wrapper: Wrapper,
    now: Duration,
    /// By their time, then in the order in which they were added.
    future: BTreeMap<(Duration, usize), Happening>,
    added: usize,
    is_managed: bool,
    managed_exit: Option<Exit>,
    services: Vec<Service>,
    last_ended: Option<usize>,
    dies_of: DiesOf,
    activity: Activity,
    has_started: bool,
    script_exit: Option<Exit>,
    /// Why the wrapper ended the script, and what the script was doing then.
    cut: Option<(Notice, Activity)>,
    /// The signals that came while the script ran. The sender's id is the position here.
    sent: Vec<(Duration, Reach)>,
    forwarded: Vec<Delivery>,
    script_ended_at: Option<Duration>,
    /// Every action but the routine ones, with its time.
    log: Vec<(Duration, Action)>,
}

impl Job {
    fn run(managed: Option<OnStop>, dies_of: DiesOf, schedule: &[(u64, Happening)]) -> Self {
        let mut job = Self {
            wrapper: Wrapper::new(Some(LIMIT), managed.map(|_| MANAGED)),
            now: Duration::ZERO,
            future: BTreeMap::new(),
            added: 0,
            is_managed: managed.is_some(),
            managed_exit: None,
            services: Vec::new(),
            last_ended: None,
            dies_of,
            activity: Activity::Busy,
            has_started: false,
            script_exit: None,
            cut: None,
            sent: Vec::new(),
            forwarded: Vec::new(),
            script_ended_at: None,
            log: Vec::new(),
        };
        let mut last = Duration::ZERO;
        for (gap, happening) in schedule {
            last += ms(*gap);
            job.after(last, happening.clone());
        }
        job.send(Event::Tick);
        managed.into_iter().for_each(|on_stop| job.announce(on_stop));
        let mut rounds = 0;
        while job.wrapper.status().is_none() {
            rounds += 1;
            assert!(rounds < 2000, "the wrapper spins");
            assert!(job.now <= last + 2 * LIMIT + LONGEST_ENDING, "the job does not end");
            let due = job.wrapper.deadline().expect("a wrapper that waits has a deadline");
            match job.future.first_entry().filter(|next| next.key().0 <= due) {
                Some(next) => {
                    let ((at, _), happening) = next.remove_entry();
                    job.now = at;
                    job.happen(happening);
                }
                None => job.now = job.now.max(due),
            }
            job.send(Event::Witnesses(WitnessReports::default()));
            job.send(Event::Tick);
        }
        job
    }

    fn after(&mut self, delay: Duration, happening: Happening) {
        self.added += 1;
        self.future.insert((self.now + delay, self.added), happening);
    }

    fn has_script(&self) -> bool {
        self.has_started && self.script_exit.is_none()
    }

    fn live(&self) -> Vec<usize> {
        (0..self.services.len()).filter(|index| self.services[*index].end.is_none()).collect()
    }

    fn announce(&mut self, on_stop: OnStop) {
        let index = self.services.len();
        self.services.push(Service {
            on_stop: Some(on_stop),
            end: None,
            stops: 0,
            is_killed: false,
        });
        self.send(Event::Announced {
            from: ConnectionId(index as u64),
            pid: Some(MANAGED + index as i32),
            address: Address::Port(8000 + index as u16 % 2),
            kind: ServiceKind::Server,
        });
    }

    fn in_step(&self, index: usize) -> StepService {
        let (name, outcome) = (format!("step{index}"), self.services[index].end);
        StepService { name, started: 0, address: Address::OtherNode, outcome }
    }

    fn end(&mut self, index: usize, word: Option<Outcome>) {
        if self.services[index].end.is_some() {
            return;
        }
        let is_managed = self.is_managed && index == 0;
        // Only the script kills its own servers, and nobody should kill the managed one.
        let outcome = word.unwrap_or(if is_managed { Outcome::Failed } else { Outcome::Signalled });
        (self.services[index].end, self.last_ended) = (Some(outcome), Some(index));
        if self.services[index].on_stop.is_none() {
            return self.send(Event::StepServices(vec![self.in_step(index)]));
        }
        // The wrapper reaps before it reads, so it learns of the exit before the last word.
        if is_managed {
            let status = |outcome: Outcome| Exit::Status(3 * i32::from(outcome.is_failure()));
            let exit = word.map_or(Exit::Signal(9), status);
            self.managed_exit = Some(exit);
            self.send(Event::ManagedExited(exit));
        }
        let from = ConnectionId(index as u64);
        word.into_iter().for_each(|outcome| self.send(Event::Ended { from, outcome }));
        self.send(Event::Disconnected(from));
        self.send(Event::Tick);
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Signal(reach, lag) => {
                let signal = Sent { number: 10, sender: self.sent.len() as i32 };
                if self.has_script() {
                    self.sent.push((self.now, reach));
                    let groups: &[Group] = match reach {
                        Reach::Task => &[],
                        Reach::Group => &[Group::Wrapper],
                        Reach::Descendants => &[Group::Wrapper, Group::Script],
                    };
                    self.after(ms(lag), Witnessed(groups.iter().map(|at| (*at, signal)).collect()));
                }
                self.send(Event::Signal(signal));
            }
            Witnessed(signals) => {
                self.send(Event::Witnesses(WitnessReports { signals, ..Default::default() }))
            }
            ServerStarts(on_stop) if self.has_started => self.announce(on_stop),
            SomeEnds(which, word) if !self.live().is_empty() => {
                self.end(*which.get(&self.live()), word)
            }
            Ends(index, word) => self.end(index, word),
            AllEnd(outcome) => {
                self.live().into_iter().for_each(|each| self.end(each, Some(outcome)))
            }
            ManagedIsReady if self.is_managed && self.managed_exit.is_none() => {
                self.send(Event::Ready { from: ConnectionId(0), port: Some(9000) })
            }
            InAStep(outcome) if self.has_script() => {
                let index = self.services.len();
                self.services.push(Service {
                    on_stop: None,
                    end: outcome,
                    stops: 0,
                    is_killed: false,
                });
                self.last_ended = outcome.map(|_| index).or(self.last_ended);
                self.send(Event::StepServices(vec![self.in_step(index)]));
            }
            ScriptDoes(activity) => self.activity = activity,
            ScriptExits(exit) if self.has_script() => {
                (self.script_exit, self.script_ended_at) = (Some(exit), Some(self.now));
                self.send(Event::ScriptExited(exit));
            }
            HooksTaken => self.send(Event::HooksTaken),
            _ => {}
        }
    }

    fn send(&mut self, event: Event) {
        for action in self.wrapper.handle(self.now, event) {
            self.perform(action);
        }
    }

    fn supervisor(&mut self, pid: i32) -> &mut Service {
        let service = &mut self.services[(pid - MANAGED) as usize];
        assert_eq!(service.end, None, "a signal goes to a process id that is free again");
        service
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::RoutineChecks | Action::Listen(_) | Action::NoteLogs | Action::WatchLogs => {
                return;
            }
            Action::TakeSnapshot => {
                let script = Process {
                    id: 2,
                    parent: 1,
                    activity: self.activity,
                    cpu: if self.activity == Activity::Busy { self.now } else { Duration::ZERO },
                    children_cpu: Duration::ZERO,
                    children_faults: 0,
                    sleeps: 2,
                    is_last_command: false,
                };
                let snapshot = Snapshot { processes: vec![script], ..Snapshot::default() };
                return self.send(Event::Snapshot(snapshot));
            }
            Action::FindUnannounced => return self.send(Event::AllAnnounced),
            Action::ReadStepServices => {
                let in_steps =
                    (0..self.services.len()).filter(|at| self.services[*at].on_stop.is_none());
                let services = in_steps.map(|at| self.in_step(at)).collect();
                return self.send(Event::LastStepServices(services));
            }
            Action::ContinueSupervisor(pid) => return assert_eq!(self.supervisor(pid).stops, 1),
            Action::StartScript => {
                assert!(!self.has_started && self.managed_exit.is_none());
                self.has_started = true;
            }
            Action::SignalManaged(_) => assert!(!self.has_started && self.managed_exit.is_none()),
            Action::Forward(signal, delivery) => {
                assert!(self.has_script());
                assert_eq!(
                    signal.sender as usize,
                    self.forwarded.len(),
                    "signals keep their order"
                );
                self.forwarded.push(delivery);
            }
            Action::TerminateScript => {
                assert!(self.has_script() && self.cut.is_none());
                if self.dies_of == DiesOf::Term {
                    self.after(ms(5), ScriptExits(Exit::Signal(15)));
                }
            }
            Action::KillScript => {
                assert!(self.has_script() && self.cut.is_some());
                match self.dies_of {
                    DiesOf::Nothing => self.script_ended_at = Some(self.now + ms(30_000)),
                    _ => self.after(ms(5), ScriptExits(Exit::Signal(9))),
                }
            }
            Action::StopSupervisor(pid) => {
                assert!(self.script_exit.is_some() || self.cut.is_some());
                self.supervisor(pid).stops += 1;
                if let Some(OnStop::Ends(outcome)) = self.supervisor(pid).on_stop {
                    self.after(ms(700), Ends((pid - MANAGED) as usize, Some(outcome)));
                }
            }
            Action::KillSupervisor(pid) => self.supervisor(pid).is_killed = true,
            Action::Tell(notice @ (Notice::EndingScript(_) | Notice::HooksTaken)) => {
                self.cut = Some((notice, self.activity))
            }
            Action::Tell(_) => {}
        }
        self.log.push((self.now, action));
    }

    fn status(&self) -> Exit {
        self.wrapper.status().unwrap()
    }

    /// The whole second in which the wrapper did that.
    fn when(&self, action: Action) -> Option<u64> {
        self.log.iter().find(|(_, done)| *done == action).map(|(at, _)| at.as_secs())
    }

    /// The status that docs/scripts.md promises, from what has happened in the job.
    fn true_status(&self) -> Exit {
        let has_failed = |at: Option<usize>| {
            at.and_then(|at| self.services[at].end).is_some_and(Outcome::is_failure)
        };
        let is_failure =
            has_failed(self.last_ended) || has_failed(self.services.len().checked_sub(1));
        let of_services = if is_failure { FAILURE } else { SUCCESS };
        match (self.cut, self.script_exit) {
            _ if !self.has_started => {
                self.managed_exit.filter(|exit| *exit != SUCCESS).unwrap_or(FAILURE)
            }
            // A script that would never have woken has lost nothing.
            (Some((Notice::EndingScript(_), Activity::Paused)), _) => of_services,
            (Some(_), _) => FAILURE,
            (None, Some(SUCCESS)) => of_services,
            (None, exit) => exit.expect("the script has ended by itself"),
        }
    }
}

const OBEYS: OnStop = OnStop::Ends(Outcome::Signalled);

fn unmanaged(schedule: &[(u64, Happening)]) -> Job {
    Job::run(None, DiesOf::Term, schedule)
}

#[test]
fn the_script_waits_for_the_managed_service_which_gets_the_signals_until_then() {
    let schedule =
        [(1000, Signal(Reach::Task, 0)), (4000, ManagedIsReady), (1000, ScriptExits(SUCCESS))];
    let job = Job::run(Some(OBEYS), DiesOf::Term, &schedule);
    assert_eq!(job.when(Action::SignalManaged(10)), Some(1));
    assert_eq!(job.when(Action::StartScript), Some(5));
    assert_eq!(job.when(Action::StopSupervisor(MANAGED)), Some(6));
    assert_eq!(job.status(), SUCCESS);
}

#[test]
fn a_managed_service_that_ends_before_it_is_ready_fails_the_job() {
    let cases = [
        (Some(Outcome::Stopped), FAILURE),
        (Some(Outcome::Failed), Exit::Status(3)),
        (None, Exit::Signal(9)),
    ];
    for (word, status) in cases {
        let job = Job::run(Some(OBEYS), DiesOf::Term, &[(1000, Ends(0, word))]);
        assert_eq!((job.has_started, job.status()), (false, status));
        assert_eq!(job.when(Action::Tell(Notice::ManagedKilled(9))).is_some(), word.is_none());
    }
}

#[test]
fn a_script_that_succeeds_beside_a_failed_service_is_told_why_the_job_fails() {
    let failed = Ends(0, Some(Outcome::Failed));
    let job = unmanaged(&[(0, ServerStarts(OBEYS)), (10, failed), (2000, ScriptExits(SUCCESS))]);
    assert_eq!(job.status(), FAILURE);
    let told: Vec<_> = job.log.into_iter().map(|(_, action)| action).skip(1).collect();
    assert_eq!(told, [Action::Tell(Notice::LastFailure), Action::Tell(Notice::StatusChanged)]);
}

#[test]
fn a_script_that_only_waits_gets_term_then_kill_and_is_at_last_left_behind() {
    let schedule = [
        (0, ServerStarts(OBEYS)),
        (0, ScriptDoes(Activity::Paused)),
        (10_000, Ends(0, Some(Outcome::Stopped))),
    ];
    let job = Job::run(None, DiesOf::Nothing, &schedule);
    let reason = Reason::Asleep { loses_work: false };
    assert_eq!(job.when(Action::Tell(Notice::EndingScript(reason))), Some(15));
    assert_eq!(job.when(Action::TerminateScript), Some(15));
    assert_eq!(job.when(Action::KillScript), Some(45));
    assert_eq!((job.now.as_secs(), job.status()), (75, SUCCESS));
}

#[test]
fn a_supervisor_that_does_not_stop_is_killed_and_fails_nothing() {
    let job = unmanaged(&[(0, ServerStarts(OnStop::Hangs)), (1000, ScriptExits(SUCCESS))]);
    assert_eq!(job.when(Action::KillSupervisor(MANAGED)), Some(21));
    assert_eq!(job.status(), SUCCESS);
}

#[test]
fn a_supervisor_that_announces_itself_after_the_scripts_end_still_counts() {
    let (mut wrapper, from) = (Wrapper::new(Some(LIMIT), None), ConnectionId(0));
    wrapper.handle(ms(0), Event::Tick);
    wrapper.handle(ms(1), Event::ScriptExited(SUCCESS));
    assert!(wrapper.handle(ms(1), Event::Tick).contains(&Action::FindUnannounced));
    assert_eq!(wrapper.deadline(), Some(ms(1001)));
    let (address, kind) = (Address::Port(8000), ServiceKind::Server);
    wrapper.handle(ms(300), Event::Announced { from, pid: Some(7), address, kind });
    wrapper.handle(ms(400), Event::Ended { from, outcome: Outcome::EndpointTaken });
    wrapper.handle(ms(400), Event::Disconnected(from));
    assert_eq!(wrapper.handle(ms(1001), Event::Tick), [Action::ReadStepServices]);
    wrapper.handle(ms(1001), Event::LastStepServices(Vec::new()));
    assert_eq!(wrapper.status(), Some(FAILURE));
}

#[test]
fn snapshots_begin_with_a_services_end_and_a_suspension_is_no_waiting() {
    let (mut wrapper, from) = (Wrapper::new(Some(LIMIT), None), ConnectionId(0));
    wrapper.handle(ms(0), Event::Tick);
    let (address, kind) = (Address::Port(8000), ServiceKind::Server);
    wrapper.handle(ms(0), Event::Announced { from, pid: Some(7), address, kind });
    assert_eq!(wrapper.handle(ms(1000), Event::Tick), [Action::RoutineChecks]);
    wrapper.handle(ms(1500), Event::Ended { from, outcome: Outcome::Failed });
    assert_eq!(wrapper.handle(ms(1500), Event::Tick), [Action::TakeSnapshot]);
    wrapper.handle(ms(1500), Event::Listening);
    assert_eq!(wrapper.deadline(), Some(ms(1600)));

    let zero = Duration::ZERO;
    let paused = Process {
        id: 2,
        parent: 1,
        activity: Activity::Paused,
        cpu: zero,
        children_cpu: zero,
        children_faults: 0,
        sleeps: 0,
        is_last_command: false,
    };
    let snapshot = Snapshot { processes: vec![paused], ..Snapshot::default() };
    let mut is_ended_at = |time| {
        wrapper
            .handle(ms(time), Event::Snapshot(snapshot.clone()))
            .contains(&Action::TerminateScript)
    };
    assert_eq!([1600, 900_000, 902_000].map(&mut is_ended_at), [false, false, true]);
}

fn outcome() -> impl Strategy<Value = Outcome> + Clone {
    use Outcome::*;
    select(vec![Failed, EndpointTaken, Stopped, Idle, Signalled])
}

fn on_stop() -> impl Strategy<Value = OnStop> {
    select(vec![OBEYS, OBEYS, OnStop::Ends(Outcome::Failed), OnStop::Hangs])
}

fn exit() -> impl Strategy<Value = Exit> {
    select(vec![SUCCESS, SUCCESS, Exit::Status(7), Exit::Signal(15)])
}

fn happening() -> impl Strategy<Value = (u64, Happening)> {
    let reach = select(vec![Reach::Task, Reach::Group, Reach::Descendants]);
    let long_sleep = Activity::Asleep { left: ms(9_000_000), since: ms(9_000_000) };
    let word = || prop::option::weighted(0.8, outcome());
    let happening = prop_oneof![
        8 => (reach, 0..200u64).prop_map(|(reach, lag)| Signal(reach, lag)),
        6 => on_stop().prop_map(ServerStarts),
        6 => (any::<Index>(), word()).prop_map(|(which, word)| SomeEnds(which, word)),
        4 => Just(ManagedIsReady),
        2 => prop::option::of(outcome()).prop_map(InAStep),
        5 => select(vec![Activity::Busy, Activity::Paused, long_sleep]).prop_map(ScriptDoes),
        2 => exit().prop_map(ScriptExits),
        1 => Just(HooksTaken),
    ];
    (prop_oneof![Just(0), 0..300u64, 0..8000u64], happening)
}

/// In the end the script exits, or it waits for ever for a service that has ended.
fn finale() -> impl Strategy<Value = Vec<(u64, Happening)>> {
    let waits =
        select(vec![Outcome::Failed, Outcome::Stopped, Outcome::Idle]).prop_map(|outcome| {
            vec![ServerStarts(OBEYS), ScriptDoes(Activity::Paused), AllEnd(outcome)]
        });
    prop_oneof![exit().prop_map(|exit| vec![ScriptExits(exit)]), waits].prop_map(|last| {
        [ManagedIsReady].into_iter().chain(last).map(|happening| (500, happening)).collect()
    })
}

proptest! {
    #![proptest_config(seeded::config(10_000))]

    #[test]
    fn every_schedule_ends_with_a_true_status_and_leaves_nothing_running(
        managed in prop::option::weighted(0.3, on_stop()),
        dies_of in select(vec![DiesOf::Term, DiesOf::Term, DiesOf::Kill, DiesOf::Nothing]),
        schedule in prop::collection::vec(happening(), 0..14),
        finale in finale(),
    ) {
        let job = Job::run(managed, dies_of, &[schedule, finale].concat());
        prop_assert_eq!(job.status(), job.true_status());
        prop_assert!(!job.has_script() || (dies_of == DiesOf::Nothing && job.cut.is_some()));
        for service in job.services.iter().filter(|service| service.on_stop.is_some()) {
            prop_assert!(service.end.is_some() || service.is_killed, "{service:?} still runs");
        }
        if let Some((Notice::EndingScript(reason), Activity::Busy)) = job.cut {
            prop_assert_eq!(reason, Reason::EndpointTaken, "work was cut off");
        }
        for (position, (at, reach)) in job.sent.iter().enumerate() {
            let right = match reach {
                Reach::Task => Delivery::ToScript,
                Reach::Group => Delivery::ToScriptsGroup,
                Reach::Descendants => Delivery::AlreadyThere,
            };
            match job.forwarded.get(position) {
                Some(delivery) => prop_assert_eq!(*delivery, right),
                None => prop_assert!(job.script_ended_at <= Some(*at + ms(210)), "a signal was lost"),
            }
        }
    }
}
