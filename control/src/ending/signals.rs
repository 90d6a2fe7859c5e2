//! Gives the script each signal that it would have got as Slurm's own child, exactly once.
//!
//! Slurm sends a signal to the task alone, to its process group or to all of its descendants,
//! depending on the command and on the site's process tracker, and the signal does not say which.
//! So the wrapper keeps an idle process, a *witness*, in the script's group and one in its own.
//! Which of them got the signal too shows where it was sent.

use std::collections::VecDeque;
use std::time::Duration;

/// How long a sender may take to go through a job's processes. No event says that it has finished.
const SPREAD_TIME: Duration = Duration::from_millis(200);
/// The same while a witness has been woken, but has not yet had the CPU.
const LONGEST_SPREAD: Duration = Duration::from_secs(2);
/// No event says that such a witness has gone back to sleep without a report.
const RECHECK_EVERY: Duration = Duration::from_millis(10);

/// A signal's number, and the process id of its sender.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sent {
    pub number: i32,
    pub sender: i32,
}

/// The process group that a witness is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Group {
    Script,
    Wrapper,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WitnessReports {
    /// The signals that the witnesses have got since the last reports.
    pub signals: Vec<(Group, Sent)>,
    /// Whether a witness is waiting for the CPU, and so may have more to report.
    pub is_behind: bool,
    /// An interactive shell leaves the group in which it was started, and so leaves its witness.
    pub has_script_left: bool,
}

/// What becomes of a signal that the wrapper has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// The sender has reached the script itself.
    AlreadyThere,
    ToScript,
    ToScriptsGroup,
}

#[derive(Debug, Default)]
pub(super) struct Forwarder {
    undecided: VecDeque<(Sent, Duration)>,
    witnessed: Vec<(Group, Sent, Duration)>,
}

impl Forwarder {
    pub fn received(&mut self, now: Duration, signal: Sent) {
        self.undecided.push_back((signal, now));
    }

    /// When [`Self::decide`] is next due, even if nothing happens.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        self.undecided.front().map(|(_, at)| (*at + SPREAD_TIME).max(now + RECHECK_EVERY))
    }

    /// Decides on signals in the order in which they came. With no report in time, a signal is
    /// passed on: a duplicate does less harm than a loss.
    pub fn decide(&mut self, now: Duration, reports: &WitnessReports) -> Vec<(Sent, Delivery)> {
        self.witnessed.extend(reports.signals.iter().map(|(group, signal)| (*group, *signal, now)));
        let patience = if reports.is_behind { LONGEST_SPREAD } else { SPREAD_TIME };
        let mut decided = Vec::new();
        while let Some(&(signal, at)) = self.undecided.front() {
            self.forget_reports_older_than(at);
            let is_there = !reports.has_script_left && self.take_report(Group::Script, signal);
            if !is_there && now < at + patience {
                return decided;
            }
            let delivery = match (is_there, self.take_report(Group::Wrapper, signal)) {
                (true, _) => Delivery::AlreadyThere,
                (false, true) => Delivery::ToScriptsGroup,
                (false, false) => Delivery::ToScript,
            };
            decided.push((signal, delivery));
            self.undecided.pop_front();
        }
        self.forget_reports_older_than(now);
        decided
    }

    /// A witness may get a signal a little before the wrapper does, so recent reports stay.
    fn forget_reports_older_than(&mut self, time: Duration) {
        self.witnessed.retain(|(.., at)| *at + SPREAD_TIME > time);
    }

    /// Each report counts for one signal only.
    fn take_report(&mut self, group: Group, signal: Sent) -> bool {
        let found =
            self.witnessed.iter().position(|report| (report.0, report.1) == (group, signal));
        found.map(|found| self.witnessed.remove(found)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::Delivery::{AlreadyThere, ToScript, ToScriptsGroup};
    use super::*;

    const TERM: Sent = Sent { number: 15, sender: 7 };
    const USR1: Sent = Sent { number: 10, sender: 7 };

    fn ms(number: u64) -> Duration {
        Duration::from_millis(number)
    }

    fn reports(signals: &[(Group, Sent)]) -> WitnessReports {
        WitnessReports { signals: signals.into(), ..WitnessReports::default() }
    }

    fn having(signals: &[Sent]) -> Forwarder {
        let mut forwarder = Forwarder::default();
        signals.iter().for_each(|signal| forwarder.received(ms(0), *signal));
        forwarder
    }

    #[test]
    fn a_signal_goes_as_far_as_its_sender_meant_it_to() {
        let (wrapper, script) = ((Group::Wrapper, TERM), (Group::Script, TERM));
        for (seen, delivery) in
            [(&[][..], ToScript), (&[wrapper], ToScriptsGroup), (&[wrapper, script], AlreadyThere)]
        {
            assert_eq!(having(&[TERM]).decide(SPREAD_TIME, &reports(seen)), [(TERM, delivery)]);
        }
    }

    #[test]
    fn a_signal_waits_for_the_witnesses_and_longer_for_one_that_lacks_the_cpu() {
        let mut forwarder = having(&[TERM]);
        assert_eq!(forwarder.decide(ms(199), &reports(&[])), []);
        assert_eq!(forwarder.deadline(ms(0)), Some(SPREAD_TIME));
        let behind = WitnessReports { is_behind: true, ..reports(&[]) };
        assert_eq!(forwarder.decide(ms(1999), &behind), []);
        assert_eq!(forwarder.decide(ms(2000), &behind), [(TERM, ToScript)]);
        assert_eq!(forwarder.deadline(ms(2000)), None);
    }

    #[test]
    fn a_report_counts_once_and_signals_keep_their_order() {
        let mut forwarder = having(&[TERM, TERM, USR1]);
        let seen = reports(&[(Group::Script, USR1), (Group::Script, TERM)]);
        assert_eq!(forwarder.decide(ms(1), &seen), [(TERM, AlreadyThere)]);
        let later = forwarder.decide(SPREAD_TIME, &reports(&[]));
        assert_eq!(later, [(TERM, ToScript), (USR1, AlreadyThere)]);
    }

    #[test]
    fn a_report_may_come_first_but_an_old_one_is_about_another_signal() {
        for (gap, delivery) in [(199, AlreadyThere), (200, ToScript)] {
            let mut forwarder = Forwarder::default();
            forwarder.decide(ms(0), &reports(&[(Group::Script, TERM)]));
            forwarder.received(ms(gap), TERM);
            assert_eq!(forwarder.decide(ms(999), &reports(&[])), [(TERM, delivery)]);
        }
    }

    #[test]
    fn a_witness_does_not_speak_for_a_script_that_has_left_its_group() {
        let seen = WitnessReports { has_script_left: true, ..reports(&[(Group::Script, TERM)]) };
        assert_eq!(having(&[TERM]).decide(SPREAD_TIME, &seen), [(TERM, ToScript)]);
    }
}
