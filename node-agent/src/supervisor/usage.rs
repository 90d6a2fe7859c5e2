//! Counts each instance's requests and tokens, across restarts and without our own probes.

use slurm_vllm_gateway::probe::Counters;
use slurm_vllm_plan::text::count;
use std::time::Duration;

/// More instances than this are summed up, not listed.
const MAX_LISTED: usize = 32;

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

/// The closing lines. Each instance comes with the name of its first node.
pub fn summary(instances: &[(&str, &Usage)]) -> Vec<String> {
    let line = |usage: &Usage| {
        format!(
            "{}, {} prompt and {} generated tokens",
            count(usage.requests, "request"),
            usage.prompt_tokens,
            usage.generated_tokens
        )
    };
    let mut all = Usage::default();
    for (_, usage) in instances {
        all.requests += usage.requests;
        all.prompt_tokens += usage.prompt_tokens;
        all.generated_tokens += usage.generated_tokens;
    }
    let mut lines = vec![format!("served {}", line(&all))];
    if (2..=MAX_LISTED).contains(&instances.len()) {
        lines.extend(
            instances.iter().enumerate().map(|(rank, (node, usage))| {
                format!("  instance {rank} on {node}: {}", line(usage))
            }),
        );
    }
    // Idle is under a tenth of an even share.
    let idle = instances
        .iter()
        .filter(|(_, usage)| {
            usage.requests == 0 || usage.requests * 10 * (instances.len() as u64) < all.requests
        })
        .count();
    if instances.len() > 1 && idle * 2 > instances.len() {
        lines.push(format!("{idle} of {} instances sat idle; send more requests at once, or ask for fewer instances", instances.len()));
    }
    lines
}
