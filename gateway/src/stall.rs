//! Deciding whether a server has stopped making tokens. Pure: time passes only by `tick`.

use std::time::Duration;

use crate::probe::Engine;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Fine,
    Suspect,
    Stalled(String),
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
    in_flight: u64,
}

fn progressed(before: &Engine, after: &Engine) -> bool {
    let done = |engine: &Engine| {
        let counters = engine.counters;
        (
            counters.requests,
            counters.prompt_tokens,
            counters.generated_tokens,
            engine.activity,
        )
    };
    done(before) != done(after)
}

impl Watch {
    pub fn new(limit: Duration) -> Watch {
        Watch {
            limit,
            now: Duration::ZERO,
            silent_since: None,
            sampled_at: Duration::ZERO,
            ranks: Vec::new(),
            in_flight: 0,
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
    pub fn sampled(&mut self, engines: &[Engine], in_flight: u64) {
        self.silent_since = None;
        self.sampled_at = self.now;
        // With no counters, a request that ends is the only sign of progress short of a probe.
        let ended = engines.is_empty() && in_flight < self.in_flight;
        self.in_flight = in_flight;
        let blank = [Engine::default()];
        let engines = if engines.is_empty() { &blank } else { engines };
        self.ranks.resize(engines.len(), Rank::default());
        let moved = |rank: &Rank, engine| ended || progressed(&rank.last, engine);
        // An engine that hangs while idle never reports the requests that reach it afterwards.
        let unserved = in_flight > 0
            && !self
                .ranks
                .iter()
                .zip(engines)
                .any(|(rank, engine)| moved(rank, engine));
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
        self.quiet_for(rank)
            .is_some_and(|quiet| quiet + self.period() > self.suspect_after() / 2)
    }

    /// Whether to ask if the server is asleep or paused.
    pub fn is_in_doubt(&self) -> bool {
        self.ranks.iter().any(|rank| self.needs_explaining(rank))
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

    pub fn verdict(&self) -> Verdict {
        let silent = self
            .silent_since
            .map_or(Duration::ZERO, |since| self.now - since);
        let quietest = (self.ranks.iter().enumerate())
            .filter_map(|(index, rank)| Some((self.quiet_for(rank)?, index)))
            .max();
        let (quiet, index) = quietest.unwrap_or_default();
        let limit = self.limit.as_secs_f64();
        if silent >= self.limit {
            Verdict::Stalled(format!("its HTTP server has not answered for {limit} s"))
        } else if quiet >= self.limit {
            let who = match self.ranks.len() {
                1 => "it".to_owned(),
                _ => format!("data-parallel rank {index}"),
            };
            Verdict::Stalled(format!(
                "{who} has had requests to serve but made no token for {limit} s"
            ))
        } else if silent.max(quiet) >= self.suspect_after() {
            Verdict::Suspect
        } else {
            Verdict::Fine
        }
    }
}
