//! What the user and the script are told of a service's life: its lines and its state file.

use super::Service;
use super::endpoint::Front;
use crate::channel::notes::Note;
use crate::host::Redactor;
use slurm_vllm_control::ending::Outcome;
use slurm_vllm_control::feed::Progress;
use slurm_vllm_control::record::{Condition, REFRESH, Record};
use slurm_vllm_control::service::{Ending, State, Stop, bar};
use slurm_vllm_plan::names;
use slurm_vllm_plan::service::{Workload, token_path};
use slurm_vllm_plan::text::count;
use slurm_vllm_plan::values::show_duration;
use slurm_vllm_plan::vllm::command::Verb;
use std::sync::Arc;
use std::time::Duration;

/// Progress lines in a log come ever more rarely, between these bounds.
const PROGRESS_EVERY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(300));
const BATCH_LINE_EVERY: Duration = Duration::from_secs(60);

pub struct Reporter {
    service: Arc<Service>,
    redactor: Redactor,
    record: Record,
    recorded_at: Duration,
    /// The last line of progress, when it was said, and how soon the next may come.
    progress: (String, Duration, Duration),
}

fn summary(state: &State) -> &str {
    state.arrangement().map_or("", |arrangement| &arrangement.summary)
}

impl Reporter {
    pub fn new(service: Arc<Service>) -> Self {
        let mut record = service.first_record();
        service.write_record(&mut record);
        Self {
            redactor: Redactor::new(&service.secrets()),
            recorded_at: Duration::ZERO,
            progress: (String::new(), Duration::ZERO, PROGRESS_EVERY.0),
            record,
            service,
        }
    }

    pub fn say(&self, lines: String) {
        self.service.console.say(&self.redactor.text(lines));
    }

    pub fn starting(&mut self, state: &State, front: &Front) {
        (self.record.url, self.record.port) = (front.url.clone(), front.port);
        let Service { name, log_dir, console, .. } = &*self.service;
        let (summary, logs) = (summary(state), log_dir.display());
        console.say_unmarked(&format!("starting {name}: {summary}; logs are in {logs}"));
        self.progress.1 = state.clock();
        self.write_record(state);
    }

    pub fn ready(&mut self, state: &State, front: &Front) {
        let took = self.service.began.elapsed();
        self.record.seconds_to_ready = Some((took.as_secs_f64() * 1000.0).round() / 1000.0);
        self.write_record(state);
        let console = &self.service.console;
        console.bar(String::new());
        console.say_unmarked(&format!(
            "ready{} after {}: {}, {}{}",
            front.url.as_ref().map_or(String::new(), |url| format!(" at {url}")),
            show_duration(took),
            self.service.name,
            if state.groups().len() > 1 && state.facts().scaling.is_none() {
                "with 1 of "
            } else {
                ""
            },
            summary(state)
        ));
        if state.facts().idle_timeout.is_some() && !state.sees_traffic() {
            console.say("warning: idle-timeout is off, as vLLM publishes no request counts; drop --disable-log-stats");
        }
        let variables = self.variables(state, front.url.as_deref().unwrap_or_default());
        console.note(Note::Ready { variables, port: front.port });
        self.progress.2 = PROGRESS_EVERY.0;
    }

    /// The variables for a script that waits for this service.
    fn variables(&self, state: &State, url: &str) -> Vec<(String, String)> {
        let variables = match (&self.service.workload, &self.service.managed_key) {
            (Workload::Ray(_), _) => {
                let head = state.pool().values().next().map(|node| node.address().to_string());
                let head = head.unwrap_or_default();
                vec![
                    ("RAY_ADDRESS", url.into()),
                    ("RAY_HEAD_NODE_IP", url.into()),
                    ("RAY_AUTH_MODE", "token".into()),
                    ("RAY_AUTH_TOKEN_PATH", token_path(&self.service.scratch)),
                    // vLLM finds its own Ray node by this address.
                    ("VLLM_HOST_IP", head.clone()),
                    (names::DRIVER_IP, head),
                ]
            }
            (Workload::Server(_), Some(key)) => vec![
                ("OPENAI_BASE_URL", url.into()),
                ("SLURM_VLLM_URL", url.into()),
                ("OPENAI_API_KEY", key.clone()),
            ],
            (Workload::Server(_), None) => Vec::new(),
        };
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    pub fn tick(&mut self, state: &State) {
        let (console, now) = (&self.service.console, state.clock());
        let (last_line, said_at, every) = &mut self.progress;
        let is_at_work = self.record.state == Condition::Serving;
        let batch = self.service.progress().filter(|it| is_at_work && it.seconds_left.is_some());
        let bar = |it: Progress| (it.to_string(), bar(it.done as f64 / it.rows as f64));
        // A batch may run for days, and a time limit is planned by its last line.
        let longest = if batch.is_some() { BATCH_LINE_EVERY } else { PROGRESS_EVERY.1 };
        match batch.map(bar).or_else(|| state.progress()) {
            // vLLM draws its own bar for the script.
            progress if console.is_terminal && self.service.workload.verb() != Some(Verb::Llm) => {
                console.bar(progress.map_or(String::new(), |(line, bar)| format!("{bar} {line}")))
            }
            Some((line, _)) if line != *last_line && now - *said_at >= *every => {
                console.say(&line);
                (*last_line, *said_at, *every) = (line, now, (*every * 2).min(longest));
            }
            _ => {}
        }
        let before = self.record.clone();
        self.describe(state);
        if self.record != before || now - self.recorded_at >= REFRESH {
            self.write_record(state);
        }
    }

    fn describe(&mut self, state: &State) {
        state.describe(&mut self.record);
        self.record.batch = self.service.progress();
        self.record.failure = self.record.failure.take().map(|report| self.redactor.text(report));
    }

    fn write_record(&mut self, state: &State) {
        self.describe(state);
        self.recorded_at = state.clock();
        self.service.write_record(&mut self.record);
    }

    /// The service's port, unless it has served on it.
    pub fn port_never_served(&self) -> Option<u16> {
        self.record.port.filter(|_| self.record.seconds_to_ready.is_none())
    }

    pub fn ended(&mut self, state: &State, outcome: Outcome) {
        self.describe(state);
        self.record.outcome = Some(outcome);
        let Service { console, name, began, workload, .. } = &*self.service;
        console.bar(String::new());
        if let (Some(seconds), Workload::Server(_)) = (self.record.seconds_to_ready, workload) {
            let ready = Duration::from_secs_f64(seconds);
            let up = show_duration(began.elapsed().saturating_sub(ready));
            let first = format!("{name} was ready after {} and up for {up}", show_duration(ready));
            console.say_unmarked(&[vec![first], state.summary()].concat().join("\n"));
        }
        if let Some(progress) = self.record.batch {
            let Progress { rows, done, failed, .. } = progress;
            console.say(&match state.ending() {
                Some(Ending::Stopped(Stop::Finished)) => {
                    format!("{} answered and {failed} failed", count(rows - failed, "row"))
                }
                _ if done == 0 => "no row was done".into(),
                _ => format!("cut short with {done} of {} done, of which {failed} failed; the same command does the rest", count(rows, "row")),
            });
        }
        if let (Some(Ending::Failed(..)), Some(report)) = (state.ending(), &self.record.failure) {
            console.fail(report);
        }
        console.ended(outcome, state.missing_node().map(String::from));
        self.service.write_record(&mut self.record);
    }
}
