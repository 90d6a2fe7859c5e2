//! What follows when a job is refused, taken away or broken. Each has a response of its own.

use super::job::{Job, Phase};
use super::queue::{Listed, Refusal};
use super::{Order, Scaler};
use slurm_vllm_plan::values::show_duration;
use std::collections::BTreeMap;
use std::time::Duration;

/// The seconds before the next submission, by the setbacks in a row.
const PAUSES: [u64; 7] = [0, 0, 10, 60, 300, 900, 3600];
/// A refusal costs no GPU time, so it is tried again sooner than a start that failed.
const LONGEST_AFTER_REFUSAL: Duration = Duration::from_secs(900);
/// So many starts fail one after the other before the command is blamed, and not their nodes.
const STARTS: usize = 3;
const EXCLUDED_FOR: Duration = Duration::from_secs(3600);
const MOST_EXCLUDED: usize = 16;
/// For a job that was told to end to leave the queue.
const LEAVING_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Setbacks {
    refusals: usize,
    /// Starts in a row that failed, and that Slurm cut short.
    failures: usize,
    losses: usize,
    failed_at: Duration,
    pub pause_until: Duration,
    /// Whether the pause ends when one of the service's jobs does.
    pub is_at_limit: bool,
    /// With the time at which each may be used again.
    excluded: BTreeMap<String, Duration>,
}

fn pause(in_a_row: usize) -> Duration {
    Duration::from_secs(PAUSES[in_a_row.min(PAUSES.len() - 1)])
}

impl Setbacks {
    pub fn excluded(&mut self, now: Duration) -> Vec<String> {
        self.excluded.retain(|_, until| *until > now);
        self.excluded.keys().cloned().collect()
    }

    pub fn note_submission(&mut self) {
        (self.refusals, self.is_at_limit) = (0, false);
    }

    /// A new job serves, so the next one may well do so too.
    pub fn note_success(&mut self) {
        if (self.failures, self.losses) != (0, 0) {
            (self.failures, self.losses, self.pause_until) = Default::default();
        }
    }
}

impl Scaler {
    pub(super) fn refused(&mut self, refusal: Refusal, said: &str) {
        // The bad nodes may be all that would do.
        if refusal == Refusal::Other && !std::mem::take(&mut self.setbacks.excluded).is_empty() {
            return;
        }
        self.setbacks.refusals += 1;
        let pause = pause(self.setbacks.refusals + 1).min(LONGEST_AFTER_REFUSAL);
        self.setbacks.pause_until = self.now + pause;
        self.setbacks.is_at_limit = refusal == Refusal::Limit;
        let again = format!("trying again in {}", show_duration(pause));
        self.decided(match refusal {
            Refusal::Limit => format!(
                "you have as many jobs as Slurm allows; {again}, or when an extra job ends: {said}"
            ),
            Refusal::Passing => format!("Slurm takes no job just now; {again}: {said}"),
            Refusal::Other => format!("warning: Slurm refused an extra job; {again}: {said}"),
        });
        if refusal == Refusal::Passing {
            self.list_soon();
        }
    }

    /// `all` are the jobs with the service's name, with those that have lately ended.
    pub(super) fn listed(&mut self, all: &[Listed]) {
        let now = self.now;
        // An `sbatch` that timed out may have submitted one.
        for listed in all.iter().filter(|listed| listed.is_live()) {
            self.jobs.entry(listed.job).or_insert(Job::new(now));
        }
        for id in Vec::from_iter(self.jobs.keys().copied()) {
            let listed = all.iter().find(|listed| listed.job == id);
            let (live, job) = (listed.filter(|it| it.is_live()), self.job(id));
            let taken = listed.map_or(Some("Slurm no longer lists it"), Listed::taken);
            match (job.phase.clone(), live) {
                (Phase::Pending, Some(live)) => {
                    job.reason = Some(live.reason.clone()).filter(|reason| reason != "None");
                    if live.fits_nowhere() && !self.setbacks.excluded.is_empty() {
                        self.setbacks.excluded.clear();
                        self.end(id, "only nodes that have failed would do");
                    }
                }
                // Until then, nothing tells a cancelled job from one whose script has failed.
                (Phase::Pending, None) if listed.is_some_and(|it| it.state == "COMPLETING") => {
                    self.list_soon()
                }
                (Phase::Pending, None) => {
                    job.nodes = listed.map(|it| it.nodes.clone()).unwrap_or_default();
                    self.judge(id, taken, &listed.map(Listed::failure).unwrap_or_default())
                }
                (Phase::Doubtful(report), _) => self.judge(id, taken, &report),
                // An administrator can change a limit.
                (Phase::Running, Some(Listed { time_left: Some(left), .. })) => {
                    let ends = now + *left;
                    if job.ends.is_none_or(|before| before.abs_diff(ends) > LEAVING_TIME) {
                        (job.ends, job.is_due) = (Some(ends), false);
                    }
                }
                (Phase::Running, None) => self.warned(id),
                (Phase::Over(since), Some(_)) if now - since > LEAVING_TIME => {
                    self.orders.push(Order::Release(id))
                }
                _ => {}
            }
        }
    }

    /// Ends a job that we did not tell to go. `taken` is how Slurm ended it, if Slurm did.
    fn judge(&mut self, id: u32, taken: Option<&str>, report: &str) {
        let (now, job) = (self.now, &self.jobs[&id]);
        let (has_served, nodes) = (job.has_served, job.nodes.clone());
        // Jobs that were under way together may all have had the same bad node.
        let counts = !has_served && job.submitted >= self.setbacks.failed_at;
        self.end(id, taken.unwrap_or(report.lines().next().unwrap_or_default()));
        if let Some(how) = taken {
            self.note_loss(has_served);
            return self.decided(format!("extra job {id} has ended, as {how}"));
        }
        self.demand.forget_wake();
        let setbacks = &mut self.setbacks;
        let room = MOST_EXCLUDED.saturating_sub(setbacks.excluded.len());
        setbacks
            .excluded
            .extend(nodes.iter().take(room).map(|it| (it.clone(), now + EXCLUDED_FOR)));
        let mut next = format!("keeping extra jobs off {}", nodes.join(", "));
        if counts {
            (setbacks.failures, setbacks.failed_at) = (setbacks.failures + 1, now);
            let pause = pause(setbacks.failures);
            setbacks.pause_until = now + pause;
            if !pause.is_zero() {
                next += &format!(", and submitting none for {}", show_duration(pause));
            }
        }
        if setbacks.failures >= STARTS && !self.has_served && self.home.coming == 0 {
            let report =
                format!("{STARTS} extra jobs in a row did not start; in the last, {report}");
            return self.orders.push(Order::Fail(report));
        }
        self.orders.push(Order::Say(format!("in extra job {id}, {report}")));
        self.decided(format!("extra job {id} has failed; {next}"));
    }

    /// Pre-emption is no failure. Only jobs that keep being taken before they serve slow us down.
    pub(super) fn note_loss(&mut self, has_served: bool) {
        self.setbacks.losses += usize::from(!has_served);
        let pause = pause(self.setbacks.losses / 2).min(LONGEST_AFTER_REFUSAL);
        self.setbacks.pause_until = self.setbacks.pause_until.max(self.now + pause);
    }

    /// No new replica can be given the weights that the service has, on any node.
    pub(super) fn unfit(&mut self, id: u32, report: &str) {
        self.end(id, "it cannot be given the service's weights");
        let others = self.jobs.values().map(Job::open).sum::<u32>();
        if self.home.serving + self.home.coming + others == 0 {
            return self.orders.push(Order::Fail(report.into()));
        }
        let pause = pause(usize::MAX);
        self.setbacks.pause_until = self.now + pause;
        self.orders.push(Order::Say(format!("in extra job {id}, {report}")));
        self.decided(format!(
            "new replicas cannot be given the service's weights; submitting no job for {}, or until `slurm-vllm scale`",
            show_duration(pause)
        ));
    }
}
