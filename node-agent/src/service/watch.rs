//! Follows one run of a group: waits for its first real token, then for the day they stop.

use super::{Events, Service};
use slurm_vllm_control::service::{Counters, Event, Finding};
use slurm_vllm_gateway::probe::{self, Rest, Target, Test};
use slurm_vllm_gateway::{Error, Gateway, Load, Notice, Server, health};
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::Group;
use slurm_vllm_plan::values::{NEVER, show_duration};
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;

/// No event says that a port has opened. The server's own lines wake the probe; between them it
/// knocks ever more slowly.
const FIRST_KNOCK: Duration = Duration::from_millis(2);
const SLOWEST_KNOCK: Duration = Duration::from_millis(500);
const COUNTER_CHECK: Duration = Duration::from_secs(1);
const LAST_CHECK_TIME: Duration = Duration::from_secs(2);
const LAST_SAMPLE_TIME: Duration = Duration::from_millis(500);
/// vLLM's own limit for one model step: a server with work and no token for longer has hung.
const STEP_LIMIT: Duration = Duration::from_secs(300);
/// vLLM's default `--max-num-seqs` on the largest GPUs.
const LARGEST_BATCH: u64 = 1024;
const STEP_LIMIT_VARIABLE: &str = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS";

/// How long a server may go without a token.
pub fn stall_limit(service: &Service) -> Duration {
    Limits::of(service).later
}

/// The same for its first token, and for later ones.
pub fn limits(service: &Service) -> (Duration, Duration) {
    let Limits { first, later } = Limits::of(service);
    (first, later)
}

struct Limits {
    /// The first request may compile kernels, and is a part of the start.
    first: Duration,
    later: Duration,
}

impl Limits {
    fn of(service: &Service) -> Self {
        let by_site = service.site.env.get(STEP_LIMIT_VARIABLE).map(String::as_str);
        let step_limit = service.call.server_variable(STEP_LIMIT_VARIABLE).or(by_site);
        Self::new(service.workload.options(), step_limit)
    }

    fn new(options: &Options, step_limit: Option<&str>) -> Self {
        if let Some(limit) = options.stall_timeout {
            return Self { first: limit, later: limit };
        }
        let seconds = step_limit.and_then(|seconds| seconds.trim().replace('_', "").parse().ok());
        let vllms = Duration::from_secs(seconds.unwrap_or(0)).min(NEVER);
        let ours = options.timeout.unwrap_or(STEP_LIMIT);
        Self { first: ours.max(vllms), later: ours.min(STEP_LIMIT).max(vllms) }
    }
}

fn broken(reason: String, rank: Option<u32>) -> Finding {
    Finding::Broken { reason, may_restart: true, rank }
}

fn counted(counters: Vec<probe::Counters>) -> Vec<Counters> {
    let of = |it: probe::Counters| Counters {
        running: it.running,
        waiting: it.waiting,
        requests: it.requests,
        prompt_tokens: it.prompt_tokens,
        generated_tokens: it.generated_tokens,
    };
    counters.into_iter().map(of).collect()
}

/// The counters of a server that is about to be stopped, and with `checks` whether it has died.
pub async fn last_look(target: Target, checks: bool) -> Vec<Finding> {
    let is_dead = async {
        let is_fatal = |error| !matches!(error, probe::Error::Unverifiable(_));
        checks && probe::healthy(&target).await.is_err_and(is_fatal)
    };
    let (counters, is_dead) = tokio::join!(
        timeout(LAST_SAMPLE_TIME, probe::counters(&target)),
        timeout(LAST_CHECK_TIME, is_dead),
    );
    let counters = counters.ok().and_then(Result::ok).map(counted).map(Finding::LastCounters);
    let reason = "it had died before it was stopped".into();
    let death = Finding::Broken { reason, may_restart: false, rank: None };
    counters.into_iter().chain((is_dead == Ok(true)).then_some(death)).collect()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Beginning {
    /// The server is starting, and takes requests once it has made a token.
    FirstToken,
    /// The server was serving when one of its nodes went silent.
    Resume,
}

pub struct Watch {
    group: GroupId,
    run: u32,
    ranks: u32,
    target: Target,
    gateway: Option<Gateway>,
    test: Test,
    limits: Limits,
    /// What its server runs at once, if requests can wait for it and for others alike.
    batch: Option<u64>,
    /// The ranks that have yet to make their first token.
    unproven: Mutex<BTreeSet<u32>>,
    pub wake: Arc<Notify>,
    events: Events,
}

impl Watch {
    pub fn new(
        service: &Service,
        group: &Group,
        run: u32,
        target: Target,
        gateway: Option<Gateway>,
    ) -> Self {
        let ranks = group.addressable_ranks;
        let (limits, events) = (Limits::of(service), service.events.clone());
        let test =
            if service.call.flags.takes_plain_requests() { Test::Token } else { Test::Health };
        let typed = service.call.flags.number::<u64>("max-num-seqs").ok().flatten();
        let batch =
            typed.unwrap_or(LARGEST_BATCH).clamp(1, u32::MAX.into()) * u64::from(ranks.max(1));
        // A server with no other beside it gets every request at once.
        let batch = group.is_replica().then_some(batch);
        let (group, unproven, wake) = (group.id, Mutex::new((0..ranks).collect()), Arc::default());
        Self { group, run, ranks, target, gateway, test, limits, batch, unproven, wake, events }
    }

    pub fn spawn(self, beginning: Beginning) -> JoinHandle<()> {
        if let (Beginning::FirstToken, Some(gateway)) = (beginning, &self.gateway) {
            gateway.expect(self.group.index());
        }
        tokio::spawn(async move {
            let begun = match beginning {
                Beginning::FirstToken => self.admit().await,
                Beginning::Resume => self.resume().await,
            };
            self.tell(match begun {
                Ok(()) => self.until_broken().await,
                Err(broken) => broken,
            });
        })
    }

    fn tell(&self, finding: Finding) {
        self.events.send(Event::Watched { group: self.group, run: self.run, finding });
    }

    fn server(&self) -> Server {
        let (group, run, events) = (self.group, self.run, self.events.clone());
        let tell = move |notice| {
            let finding = match notice {
                Notice::Held(what) => Finding::Held(format!(
                    "{what} changed on disk after the others loaded it; it joins when they load it again"
                )),
                Notice::Failing(status) => Finding::Remark(format!(
                    "answers {status} to requests that the others serve, so they take its share"
                )),
                Notice::Behind(call) => Finding::Remark(format!(
                    "hangs in {call}, which the others have finished; they serve on without it"
                )),
            };
            events.send(Event::Watched { group, run, finding });
        };
        Server { upstream: self.target.upstream.clone(), batch: self.batch, tell: Box::new(tell) }
    }

    /// Only if some other rank has made a token.
    fn rank_without_token(&self) -> Option<u32> {
        let unproven = self.unproven.lock().ok()?;
        unproven.first().copied().filter(|_| unproven.len() < self.ranks as usize)
    }

    async fn admit(&self) -> Result<(), Finding> {
        if let Some(gateway) = &self.gateway {
            gateway.note_start(self.group.index()).await;
        }
        let unverified = match self.first_token().await {
            Ok(()) => None,
            Err(probe::Error::Unverifiable(why)) => Some(why),
            Err(error) => {
                let reason = format!("it answers, but makes no tokens: {error}");
                return Err(broken(reason, self.rank_without_token()));
            }
        };
        // Taken before any client can have been let in, so that only the probe is in them.
        let counters = timeout(COUNTER_CHECK, probe::counters(&self.target)).await;
        if let Some(gateway) = &self.gateway
            && let Err(error) = gateway.admit(self.group.index(), self.server()).await
        {
            return Err(match error {
                Error::CannotReplay { .. } | Error::Changed { .. } => {
                    Finding::Unfit(error.to_string())
                }
                _ => broken(error.to_string(), None),
            });
        }
        let unreachable = unverified.is_some() && !matches!(counters, Ok(Ok(_)));
        self.tell(Finding::Ready {
            counters: counted(counters.ok().and_then(Result::ok).unwrap_or_default()),
            unverified,
        });
        if unreachable {
            return std::future::pending().await;
        }
        Ok(())
    }

    async fn resume(&self) -> Result<(), Finding> {
        if let Some(gateway) = &self.gateway {
            let resumed = gateway.resume(self.group.index()).await;
            resumed.map_err(|error| broken(error.to_string(), None))?;
        }
        self.tell(Finding::Resumed);
        Ok(())
    }

    async fn until_broken(&self) -> Finding {
        // An engine that hangs while idle never reports the requests that reach it afterwards.
        // With no gateway to count them, a long quiet is taken for one, which has it probed.
        let in_doubt = AtomicBool::new(false);
        let load = || match &self.gateway {
            Some(gateway) => gateway.load(self.group.index()),
            None => Load { in_flight: in_doubt.load(Relaxed).into(), ..Load::default() },
        };
        let mut quiet = (Vec::new(), Instant::now());
        let report = |report| match (report, &self.gateway) {
            (health::Observation::Counters(counters), gateway) => {
                if counters != quiet.0 {
                    quiet = (counters.clone(), Instant::now());
                }
                let doubt = gateway.is_none()
                    && self.test == Test::Token
                    && !counters.is_empty()
                    && quiet.1.elapsed() > self.limits.later;
                self.tell(Finding::Counters(counted(counters)));
                if !in_doubt.swap(doubt, Relaxed) && doubt {
                    self.tell(Finding::Probing);
                }
            }
            (health::Observation::Sleeping(sleeping), _) => self.tell(Finding::Sleeping(sleeping)),
            (report, Some(gateway)) => {
                let is_suspect = matches!(report, health::Observation::Suspect);
                gateway.set_suspect(self.group.index(), is_suspect);
                let words = match is_suspect {
                    true => "has work and makes no progress, so the others take its requests",
                    false => "makes progress again",
                };
                self.batch.inspect(|_| self.tell(Finding::Remark(words.into())));
            }
            (_, None) => {}
        };
        let stale = async {
            match &self.gateway {
                Some(gateway) => gateway.until_stale(self.group.index()).await,
                None => std::future::pending().await,
            }
        };
        let (target, limit) = (self.target.clone(), self.limits.later);
        let stalled = health::until_stalled(target, self.test, limit, load, report);
        tokio::select! {
            stall = stalled => broken(stall.reason, stall.rank),
            reason = stale => broken(reason, None),
        }
    }

    async fn first_token(&self) -> Result<(), probe::Error> {
        let mut pause = FIRST_KNOCK;
        loop {
            let outcome = tokio::select! {
                outcome = self.ask() => outcome,
                outcome = self.other_proof() => outcome,
            };
            if !matches!(outcome, Err(probe::Error::NotListening(_))) {
                return outcome;
            }
            pause = match timeout(pause, self.wake.notified()).await {
                Ok(()) => FIRST_KNOCK,
                Err(_) => (pause * 3 / 2).min(SLOWEST_KNOCK),
            };
        }
    }

    async fn ask(&self) -> Result<(), probe::Error> {
        if self.test == Test::Token {
            let served = |rank| drop(self.unproven.lock().map(|mut ranks| ranks.remove(&rank)));
            return probe::first_token(&self.target, self.ranks, served).await;
        }
        probe::healthy(&self.target).await?;
        Err(probe::Error::Unverifiable(
            "its transfer connector may take only requests that name a peer".into(),
        ))
    }

    /// A script can fill the queue before the probe is in it; its tokens are as good as ours.
    /// It can also put the server to sleep first, which holds the probe for as long as it likes.
    async fn other_proof(&self) -> Result<(), probe::Error> {
        let mut rest = Rest::default();
        let mut idle = Duration::ZERO;
        let mut before = 0;
        while idle < self.limits.first {
            tokio::time::sleep(COUNTER_CHECK).await;
            let sampled = timeout(COUNTER_CHECK, probe::counters(&self.target)).await;
            let counters = sampled.ok().and_then(Result::ok).unwrap_or_default();
            if !counters.is_empty() && counters.iter().all(|rank| rank.generated_tokens > 0) {
                return Ok(());
            }
            if timeout(COUNTER_CHECK, rest.ask(&self.target)).await == Ok(Some(true)) {
                return Ok(());
            }
            let work = counters.iter().map(|rank| rank.prompt_tokens + rank.generated_tokens).sum();
            idle = if std::mem::replace(&mut before, work) == work {
                idle + COUNTER_CHECK
            } else {
                Duration::ZERO
            };
        }
        Err(probe::Error::NoToken(format!(
            "a request has waited for {}; if it needs longer, raise the stall-timeout option",
            show_duration(self.limits.first)
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_option_wins_then_vllms_own_limit_then_the_timeout() {
        let never = NEVER.as_secs();
        for (options, step_limit, expected) in [
            ("", None, (300, 300)),
            ("", Some("1800"), (1800, 1800)),
            ("", Some("60"), (300, 300)),
            ("", Some("soon"), (300, 300)),
            ("", Some("18446744073709551615"), (never, never)),
            ("timeout=2h", None, (7200, 300)),
            ("timeout=off", None, (never, 300)),
            ("timeout=9s", None, (9, 9)),
            ("timeout=9s", Some("1800"), (1800, 1800)),
            ("timeout=2h stall-timeout=20s", Some("1800"), (20, 20)),
            ("timeout=9s stall-timeout=off", None, (never, never)),
        ] {
            let limits = Limits::new(&Options::decode(options).unwrap(), step_limit);
            assert_eq!((limits.first.as_secs(), limits.later.as_secs()), expected, "{options}");
        }
    }
}
