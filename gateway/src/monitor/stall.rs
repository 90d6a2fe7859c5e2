//! Deciding whether a server has stopped making tokens. Pure: time passes only by `tick`.

use std::time::Duration;

use crate::monitor::Load;
use crate::monitor::probe::Engine;

#[derive(Debug, PartialEq)]
pub enum Condition {
    Fine,
    Suspect,
    Stalled(Stall),
}

#[derive(Debug, PartialEq)]
pub struct Stall {
    pub reason: String,
    /// The data-parallel rank at fault, in a group of several.
    pub rank: Option<u32>,
}

#[derive(Clone, Default)]
struct Rank {
    last: Engine,
    /// Since when it has had work and shown no progress.
    quiet_since: Option<Duration>,
    /// It was sent a test request and has shown no result.
    owes_token: bool,
    probing: bool,
}

impl Rank {
    fn reports_work(&self) -> bool {
        self.last.counters.running > 0 || self.last.counters.waiting > 0
    }
}

pub struct Watch {
    limit: Duration,
    now: Duration,
    /// Since when `/metrics` has been asked in vain.
    silent_since: Option<Duration>,
    sampled_at: Duration,
    ranks: Vec<Rank>,
    progress: u64,
}

/// A request that is taken away ends and frees its cache too, so neither of those counts.
fn progressed(before: &Engine, after: &Engine) -> bool {
    let tokens = |it: &Engine| (it.counters.prompt_tokens, it.counters.generated_tokens);
    tokens(before) != tokens(after) || after.activity > before.activity
}

impl Watch {
    pub fn new(limit: Duration) -> Watch {
        Watch {
            limit,
            now: Duration::ZERO,
            silent_since: None,
            sampled_at: Duration::ZERO,
            ranks: Vec::new(),
            progress: 0,
        }
    }

    pub fn period(&self) -> Duration {
        (self.limit / 4).clamp(Duration::from_millis(1), Duration::from_secs(2))
    }

    pub fn suspect_after(&self) -> Duration {
        (self.limit / 2).min(Duration::from_secs(20))
    }

    /// A period has passed, and a sample is asked for. Counting periods instead of reading a
    /// clock keeps the time that a job spends suspended out of the verdict.
    pub fn tick(&mut self) {
        self.now += self.period();
        self.silent_since.get_or_insert(self.now);
    }

    /// `engines` is empty if the server publishes no counters.
    pub fn sampled(&mut self, engines: &[Engine], Load { in_flight, progress, .. }: Load) {
        self.silent_since = None;
        self.sampled_at = self.now;
        // With no counters, an answer is the only sign of progress short of a probe.
        let answered = std::mem::replace(&mut self.progress, progress) != progress;
        let ended = engines.is_empty() && answered;
        let blank = [Engine::default()];
        let engines = if engines.is_empty() { &blank } else { engines };
        self.ranks.resize(engines.len(), Rank::default());
        let moved = |rank: &Rank, engine| ended || progressed(&rank.last, engine);
        // An engine that hangs while idle never reports the requests that reach it afterwards.
        let unserved = in_flight > 0
            && !self.ranks.iter().zip(engines).any(|(rank, engine)| moved(rank, engine));
        for (rank, engine) in self.ranks.iter_mut().zip(engines) {
            let moved = moved(rank, engine);
            rank.last = *engine;
            rank.owes_token &= !moved;
            if !moved && (unserved || rank.reports_work() || rank.owes_token) {
                rank.quiet_since.get_or_insert(self.now);
            } else {
                rank.quiet_since = None;
            }
        }
    }

    fn quiet_for(&self, rank: &Rank) -> Option<Duration> {
        rank.quiet_since.map(|since| self.sampled_at - since)
    }

    /// Early enough for an answer to come before the server is called suspect.
    fn needs_explaining(&self, rank: &Rank) -> bool {
        self.quiet_for(rank).is_some_and(|quiet| quiet + self.period() > self.suspect_after() / 2)
    }

    /// It is asleep or paused on purpose.
    pub fn resting(&mut self) {
        for rank in &mut self.ranks {
            rank.quiet_since = None;
            rank.owes_token = false;
        }
    }

    /// It is not resting. Returns the ranks to send a test request to; `None` is the only rank.
    pub fn awake(&mut self) -> Vec<Option<u32>> {
        let mut due = Vec::new();
        for index in 0..self.ranks.len() {
            let rank = &self.ranks[index];
            // One sample is too little to spend a request on.
            if !rank.probing
                && self.needs_explaining(rank)
                && self.quiet_for(rank) > Some(Duration::ZERO)
            {
                self.ranks[index].probing = true;
                self.ranks[index].owes_token = true;
                due.push((self.ranks.len() > 1).then_some(index as u32));
            }
        }
        due
    }

    /// A rank that reports work is cleared by its own counters alone, since some releases and
    /// routes give the test request to whichever rank they like.
    pub fn probed(&mut self, rank: Option<u32>, answered: bool) {
        if let Some(rank) = self.ranks.get_mut(rank.unwrap_or(0) as usize) {
            rank.probing = false;
            rank.owes_token &= !answered;
            if answered && !rank.reports_work() {
                rank.quiet_since = None;
            }
        }
    }

    pub fn condition(&self) -> Condition {
        let silent = self.silent_since.map_or(Duration::ZERO, |since| self.now - since);
        let quietest = (self.ranks.iter().enumerate())
            .filter_map(|(index, rank)| Some((self.quiet_for(rank)?, index)))
            .max();
        let (quiet, index) = quietest.unwrap_or_default();
        let limit = self.limit.as_secs_f64();
        if silent >= self.limit {
            let reason = format!("its HTTP server has not answered for {limit} s");
            Condition::Stalled(Stall { reason, rank: None })
        } else if quiet >= self.limit {
            let reason = format!("it has had requests to serve but made no token for {limit} s");
            Condition::Stalled(Stall {
                reason,
                rank: (self.ranks.len() > 1).then_some(index as u32),
            })
        } else if silent.max(quiet) >= self.suspect_after() {
            Condition::Suspect
        } else {
            Condition::Fine
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::monitor::probe::Counters;

    fn watch() -> Watch {
        Watch::new(Duration::from_secs(300))
    }

    fn engine(running: u64, generated_tokens: u64) -> Engine {
        Engine {
            counters: Counters { running, generated_tokens, ..Counters::default() },
            activity: 0.0,
        }
    }

    /// Samples for `seconds`, and returns the ranks that were due a test request.
    fn run(
        watch: &mut Watch,
        seconds: u64,
        in_flight: u64,
        engines: impl Fn(u64) -> Vec<Engine>,
    ) -> Vec<Option<u32>> {
        let mut probes = Vec::new();
        for _ in 0..seconds / 2 {
            watch.tick();
            watch.sampled(&engines(watch.now.as_secs()), Load { in_flight, ..Load::default() });
            probes.extend(watch.awake());
        }
        probes
    }

    fn is_stalled(watch: &Watch, words: &str) -> bool {
        matches!(watch.condition(), Condition::Stalled(stall) if stall.reason.contains(words))
    }

    fn blames(watch: &Watch, rank: u32) -> bool {
        matches!(watch.condition(), Condition::Stalled(stall) if stall.rank == Some(rank))
    }

    #[test]
    fn without_counters_any_answer_is_progress_whatever_is_in_flight() {
        let watch = &mut watch();
        for progress in 1..1000 {
            watch.tick();
            watch.sampled(&[], Load { in_flight: 500, progress, ..Load::default() });
            assert_eq!((watch.awake(), watch.condition()), (Vec::new(), Condition::Fine));
        }
    }

    #[test]
    fn idle_busy_and_prefilling_servers_are_fine_and_never_probed() {
        type Server = fn(u64) -> Engine;
        let servers: [(u64, Server); 3] = [
            (0, |_| engine(0, 5)),
            (900, |now| engine(256, now)),
            (1, |now| Engine { activity: now as f64, ..engine(1, 0) }),
        ];
        for (in_flight, server) in servers {
            let watch = &mut watch();
            assert_eq!(run(watch, 9000, in_flight, |now| vec![server(now), engine(0, 0)]), []);
            assert_eq!(watch.condition(), Condition::Fine);
        }
    }

    #[test]
    fn work_without_progress_is_suspect_after_20_s_and_stalled_at_the_limit() {
        for (running, in_flight) in [(1, 0), (0, 1)] {
            let watch = &mut watch();
            run(watch, 9000, 0, |_| vec![engine(0, 5)]);
            let hung = |_| vec![engine(running, 5)];
            assert_eq!(run(watch, 20, in_flight, hung), [None]);
            assert_eq!(watch.condition(), Condition::Fine);
            run(watch, 2, in_flight, hung);
            assert_eq!(watch.condition(), Condition::Suspect);
            assert_eq!(run(watch, 278, in_flight, hung), []);
            assert_eq!(watch.condition(), Condition::Suspect);
            run(watch, 2, in_flight, hung);
            assert!(is_stalled(watch, "no token for 300 s"));
        }
    }

    #[test]
    fn a_hung_engine_whose_requests_are_taken_away_has_made_no_progress() {
        let watch = &mut watch();
        run(watch, 30, 3, |_| vec![Engine { activity: 0.5, ..engine(3, 5) }]);
        assert_eq!(watch.condition(), Condition::Suspect);
        let mut emptied = engine(0, 5);
        emptied.counters.requests = 3;
        run(watch, 2, 0, |_| vec![emptied]);
        assert_eq!(watch.condition(), Condition::Suspect);
        run(watch, 280, 0, |_| vec![emptied]);
        assert!(is_stalled(watch, "no token"));
    }

    #[test]
    fn one_hung_rank_stalls_the_group_even_if_another_answers_its_probe() {
        let watch = &mut watch();
        let ranks = |now| vec![engine(1, now), engine(1, 5)];
        assert_eq!(run(watch, 100, 2, ranks), [Some(1)]);
        watch.probed(Some(1), true);
        run(watch, 210, 2, ranks);
        assert!(blames(watch, 1));
    }

    #[test]
    fn a_rank_that_hung_while_idle_is_found_by_its_probe() {
        let watch = &mut watch();
        assert_eq!(run(watch, 20, 1, |_| vec![engine(0, 5); 2]), [Some(0), Some(1)]);
        watch.probed(Some(0), true);
        run(watch, 300, 1, |now| vec![engine(1, now), engine(0, 5)]);
        assert!(blames(watch, 1));
    }

    #[test]
    fn rest_a_token_or_an_ended_request_clears_suspicion() {
        let reliefs: [fn(&mut Watch); 3] = [
            Watch::resting,
            |watch| watch.probed(None, true),
            |watch| watch.sampled(&[], Load { progress: 1, ..Load::default() }),
        ];
        for relief in reliefs {
            let watch = &mut watch();
            run(watch, 100, 2, |_| Vec::new());
            watch.probed(None, false);
            assert_eq!(watch.condition(), Condition::Suspect);
            relief(watch);
            assert_eq!(watch.condition(), Condition::Fine);
        }
    }

    #[test]
    fn a_limit_of_years_samples_as_often_and_ends_nothing() {
        let watch = &mut Watch::new(Duration::from_secs(10 * 365 * 86_400));
        assert_eq!(watch.period(), Duration::from_secs(2));
        run(watch, 9000, 1, |_| vec![engine(1, 5)]);
        assert_eq!(watch.condition(), Condition::Suspect);
    }

    #[test]
    fn silence_stalls_even_an_idle_server() {
        let watch = &mut watch();
        run(watch, 10, 0, |_| vec![engine(0, 0)]);
        (0..150).for_each(|_| watch.tick());
        assert_eq!(watch.condition(), Condition::Suspect);
        watch.tick();
        assert!(is_stalled(watch, "has not answered"));
    }
}
