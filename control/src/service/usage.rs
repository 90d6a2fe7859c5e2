//! Counts each instance's requests and tokens, across restarts and without our own probes.

use slurm_vllm_plan::text::count;
use std::time::Duration;

/// More instances than this are summed up, not listed.
const MAX_LISTED: usize = 32;

/// What vLLM's metrics say of one instance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    pub running: u64,
    pub waiting: u64,
    /// Finished requests.
    pub requests: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
}

#[derive(Debug, Clone, Default)]
pub struct Usage {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    pub tokens_per_second: f64,
    last: Counters,
    last_at: Duration,
    expects_probe: bool,
}

impl Usage {
    /// A new run of the server begins. Its counters hold the probe, and where vLLM listens itself
    /// perhaps a client's first requests too.
    pub fn begin(&mut self, counters: Counters, at: Duration) {
        self.last_at = at;
        self.last = match counters.requests {
            ..=1 => counters,
            _ => Counters { requests: 1, prompt_tokens: 1, generated_tokens: 1, ..counters },
        };
    }

    /// How many of `in_flight` requests wait inside the engine. Its gauges count sequences.
    pub fn waiting(&self, in_flight: u64) -> u64 {
        let Counters { running, waiting, .. } = self.last;
        waiting.min(waiting * in_flight / (running + waiting).max(1))
    }

    /// The next request for one token is ours.
    pub fn expect_probe(&mut self) {
        self.expects_probe = true;
    }

    /// Whether the instance has work, or has done some since the last sample.
    pub fn sample(&mut self, now: Counters, at: Duration) -> bool {
        let generated = now.generated_tokens.saturating_sub(self.last.generated_tokens);
        let requests = now.requests.saturating_sub(self.last.requests);
        let is_probe =
            self.expects_probe && requests + now.running + now.waiting <= 1 && generated <= 1;
        self.expects_probe = is_probe && requests == 0;
        if is_probe {
            (self.last, self.last_at) = (now, at);
            return false;
        }
        self.requests += requests;
        self.prompt_tokens += now.prompt_tokens.saturating_sub(self.last.prompt_tokens);
        self.generated_tokens += generated;
        if at > self.last_at {
            self.tokens_per_second =
                (generated as f64 / (at - self.last_at).as_secs_f64() * 10.0).round() / 10.0;
        }
        self.last_at = at;
        std::mem::replace(&mut self.last, now) != now || now.running + now.waiting > 0
    }
}

/// What one instance did in all of its runs.
pub struct Tally {
    /// The first of its nodes.
    pub node: String,
    pub requests: u64,
    /// Prompt and generated tokens. Without them the requests are those that a gateway sent.
    pub tokens: Option<(u64, u64)>,
    pub has_served: bool,
    pub has_failed: bool,
    pub restarts: u32,
}

impl Tally {
    /// Whether it was there for requests from its start to the end.
    fn is_sound(&self) -> bool {
        self.has_served && !self.has_failed && self.restarts == 0
    }
}

fn work(requests: u64, tokens: Option<(u64, u64)>) -> String {
    let tokens =
        tokens.map(|(prompt, made)| format!(", {prompt} prompt and {made} generated tokens"));
    count(requests, "request") + &tokens.unwrap_or_default()
}

/// The closing lines. With `is_fixed`, all instances were there from the start.
pub fn summary(instances: &[Tally], is_fixed: bool) -> Vec<String> {
    let requests: u64 = instances.iter().map(|each| each.requests).sum();
    let tokens = instances.iter().try_fold((0, 0), |sum, each| {
        each.tokens.map(|(prompt, made)| (sum.0 + prompt, sum.1 + made))
    });
    // A request that a dying instance was sent may have failed, or been sent to another too.
    let has_deaths = instances.iter().any(|each| each.has_served && !each.is_sound());
    let mut lines = vec![match tokens.is_none() && has_deaths {
        true => format!("the gateway sent on {}, counting each try", work(requests, None)),
        false => format!("served {}", work(requests, tokens)),
    }];
    if (2..=MAX_LISTED).contains(&instances.len()) {
        lines.extend(instances.iter().enumerate().map(|(rank, each)| {
            let done = match each.has_served {
                true => work(each.requests, each.tokens),
                false => "never served".into(),
            };
            format!("  instance {rank} on {}: {done}", each.node)
        }));
    }
    // Idle is under a tenth of an even share.
    let is_idle = |each: &&Tally| {
        each.is_sound() && each.requests * 10 * (instances.len() as u64) < requests.max(1)
    };
    let idle = instances.iter().filter(is_idle).count();
    if is_fixed && instances.len() > 1 && idle * 2 > instances.len() {
        lines.push(format!("{idle} of {} instances sat idle; send more requests at once, or ask for fewer instances", instances.len()));
    }
    lines
}
