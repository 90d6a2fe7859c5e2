//! Runs an arranged service: feeds events to its state, and carries out what that decides.

use super::arrange::Arranged;
use super::endpoint::{self, Front};
use super::links::Links;
use super::report::{self, Facts};
use super::state::{Action, Ending, State};
use super::stop::{self, Stop};
use super::watch::{self, Verdict, Watch};
use super::{Event, Service};
use crate::channel::notes::Note;
use anyhow::Result;
use slurm_vllm_control::messages::{FromAgent, ToAgent};
use slurm_vllm_control::record::Record;
use slurm_vllm_gateway::probe::{self, Target};
use slurm_vllm_plan::service::token_path;
use slurm_vllm_plan::values::show_duration;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

const LAST_CHECK_TIME: Duration = Duration::from_secs(2);
const LAST_SAMPLE_TIME: Duration = Duration::from_millis(500);
/// Progress lines in a log come ever more rarely, between these bounds.
const PROGRESS_EVERY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(300));

struct Running<'a> {
    service: &'a Service,
    links: &'a mut Links,
    record: &'a mut Record,
    state: State,
    front: Front,
    targets: Vec<Option<Target>>,
    watches: HashMap<usize, (JoinHandle<()>, Arc<Notify>)>,
    last_moment: Option<JoinHandle<()>>,
    shape: String,
    /// The variables for a script that waits for this service.
    variables: Vec<(String, String)>,
    requests_seen: u64,
    recorded_at: Duration,
    progress: (String, Duration, Duration),
}

/// Returns the status to exit with.
pub async fn run(
    service: &Service,
    links: &mut Links,
    arranged: Arranged,
    record: &mut Record,
) -> Result<i32> {
    let (request, plan) = (&service.request, &arranged.plan);
    let front = links.meanwhile(endpoint::open(service, &arranged)).await?;
    let targets = plan
        .groups
        .iter()
        .enumerate()
        .map(|(index, group)| endpoint::target(service, &arranged, index, group));
    let targets = targets.collect::<Result<_>>()?;
    (record.url, record.layout, record.backend) =
        (Some(front.url.clone()), Some(plan.layout), Some(plan.backend));
    record.port = front.port;
    record.job_gpus = arranged.job_gpus.clone();
    let shape = report::shape(request, plan);
    let (name, logs) = (&service.name, service.log_dir.display());
    service.console.say_unmarked(&format!("starting {name}: {shape}; logs are in {logs}"));

    let limit = watch::stall_limit(service);
    let facts = Facts {
        job: service.job,
        service: service.name.clone(),
        nodes: links.hosts.iter().map(|host| host.name.clone()).collect(),
        log_dir: service.log_dir.clone(),
        patience: service.patience,
        idle_timeout: request.options.idle_timeout,
        sampling: (limit / 4).min(Duration::from_secs(2)),
        drain: Duration::from_secs(
            request.flags.number::<u32>("shutdown-timeout")?.unwrap_or(0).into(),
        ),
        shows_output: !request.managed,
        lost_node_fix: report::lost_node_fix(request, plan),
    };
    let variables = variables(service, &arranged, &front.url);
    let (state, actions) = State::start(arranged.plan, facts);
    let progress = (String::new(), Duration::ZERO, PROGRESS_EVERY.0);
    let mut running = Running {
        service,
        links,
        record,
        state,
        front,
        targets,
        watches: HashMap::new(),
        last_moment: None,
        shape,
        variables,
        requests_seen: 0,
        recorded_at: Duration::ZERO,
        progress,
    };
    running.carry_out(actions);
    running.write_record();
    while !running.state.is_over() {
        let event = running.links.next().await;
        running.handle(event).await;
    }
    Ok(running.close().await)
}

fn variables(service: &Service, arranged: &Arranged, url: &str) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    if service.request.options.ray {
        let address = arranged.inventory.nodes[0].address.to_string();
        variables.extend([
            ("RAY_ADDRESS", url.into()),
            ("RAY_HEAD_NODE_IP", url.into()),
            ("RAY_AUTH_MODE", "token".into()),
            ("RAY_AUTH_TOKEN_PATH", token_path(&service.scratch)),
        ]);
        // vLLM finds its own Ray node by this address.
        variables.extend([
            ("VLLM_HOST_IP", address.clone()),
            (slurm_vllm_plan::names::DRIVER_IP, address),
        ]);
    }
    if let Some(key) = &service.managed_key {
        variables.extend([
            ("OPENAI_BASE_URL", url.into()),
            ("SLURM_VLLM_URL", url.into()),
            ("OPENAI_API_KEY", key.clone()),
        ]);
    }
    variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

impl Running<'_> {
    async fn handle(&mut self, event: Event) {
        let is_tick = matches!(event, Event::Tick);
        if matches!(event, Event::Agent(_, FromAgent::Signalled))
            && self.last_moment.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.last_moment = Some(tokio::spawn(stop::before_kill(
                self.service.job,
                self.service.events.clone(),
            )));
        }
        if let (Event::Stop(stop), None) = (&event, &self.state.ending) {
            if *stop == Stop::Dismissed {
                self.service.console.say("stopping, as `slurm-vllm stop` asked");
            }
            self.announce_stop();
            self.sample_once_more(*stop).await;
        }
        self.apply(event);
        if is_tick {
            self.tick();
        }
    }

    fn apply(&mut self, event: Event) {
        let actions = self.state.handle(event);
        self.carry_out(actions);
    }

    fn announce_stop(&self) {
        self.service.owner.announce_stop();
        self.links.send_to_all(&ToAgent::Stopping);
    }

    /// So that the closing summary holds the script's last requests, and so that a script which
    /// ends because its server has died does not pass for one that stops a sound server.
    async fn sample_once_more(&mut self, stop: Stop) {
        let mut samples = JoinSet::new();
        for group in self.state.serving() {
            let Some(target) = self.targets[group.index].clone() else { continue };
            // After a signal, a server may be going down of the same signal.
            let is_telling = !matches!(stop, Stop::Signal(_)) || group.clues.any(self.state.clock);
            let (group, run) = (group.index, group.run);
            samples.spawn(async move {
                let (counters, is_dead) = tokio::join!(
                    timeout(LAST_SAMPLE_TIME, probe::counters(&target)),
                    timeout(LAST_CHECK_TIME, async {
                        is_telling
                            && probe::healthy(&target)
                                .await
                                .is_err_and(|error| !matches!(error, probe::Error::Unverifiable(_)))
                    }),
                );
                (group, run, counters.ok().and_then(Result::ok), is_dead == Ok(true))
            });
        }
        for (group, run, counters, is_dead) in samples.join_all().await {
            counters.into_iter().for_each(|counters| self.state.count_last(group, counters));
            if is_dead {
                let reason = "it had died before it was stopped".into();
                let verdict = Verdict::Broken { reason, may_restart: false, rank: None };
                self.apply(Event::Watched { group, run, verdict });
            }
        }
    }

    fn carry_out(&mut self, actions: Vec<Action>) {
        let console = &self.service.console;
        for action in actions {
            match action {
                Action::Send(node, order) => self.links.send(node, order),
                Action::Say(lines) => console.say(&lines),
                Action::Output { is_stderr, text } => console.forward(is_stderr, &text),
                Action::Watch { group, run } => self.watch(group, run),
                Action::Wake(group) => {
                    self.watches.get(&group).into_iter().for_each(|(_, wake)| wake.notify_one())
                }
                Action::Unwatch(group) => {
                    self.watches.remove(&group).into_iter().for_each(|(task, _)| task.abort())
                }
                Action::Withdraw(group) => {
                    self.carry_out(vec![Action::Unwatch(group)]);
                    self.front.gateway.iter().for_each(|gateway| gateway.remove(group));
                }
                Action::Opened => self.opened(),
            }
        }
    }

    fn watch(&mut self, group: usize, run: u32) {
        let Some(target) = self.targets[group].clone() else { return };
        let wake = Arc::new(Notify::new());
        let (ranks, gateway) =
            (self.state.groups[group].plan.addressable_ranks, self.front.gateway.clone());
        let watch = Watch::new(self.service, group, run, ranks, target, gateway, wake.clone());
        self.watches.insert(group, (tokio::spawn(watch.among(self.targets.len()).run()), wake));
    }

    fn opened(&mut self) {
        let (console, took) = (&self.service.console, self.service.began.elapsed());
        self.record.seconds_to_ready = Some((took.as_secs_f64() * 1000.0).round() / 1000.0);
        self.write_record();
        console.bar(String::new());
        let is_a_part = self.state.serving().count() < self.state.groups.len();
        console.say_unmarked(&format!(
            "ready at {} after {}: {}, {}{}",
            self.front.url,
            show_duration(took),
            self.service.name,
            if is_a_part { "with 1 of " } else { "" },
            self.shape
        ));
        if self.state.facts.idle_timeout.is_some()
            && !self.state.has_counters
            && self.front.gateway.is_none()
        {
            console.say("warning: idle-timeout is off, as vLLM publishes no request counts; drop --disable-log-stats");
        }
        console.note(Note::Ready {
            variables: std::mem::take(&mut self.variables),
            port: self.front.port,
        });
    }

    fn tick(&mut self) {
        if let Some(gateway) = &self.front.gateway {
            let over = self.state.groups.iter().filter(|group| group.is_over());
            over.for_each(|group| gateway.retire(group.index));
            let loads = self.state.groups.iter_mut().map(|group| {
                let load = gateway.load(group.index);
                group.sent = Some(load.requests);
                load
            });
            let (in_flight, requests) =
                loads.fold((0, 0), |sum, load| (sum.0 + load.in_flight, sum.1 + load.requests));
            if std::mem::replace(&mut self.requests_seen, requests) != requests
                || in_flight > 0
                || gateway.waiting() > 0
            {
                self.apply(Event::Busy);
            }
        }
        let (console, now) = (&self.service.console, self.state.clock);
        let (last_line, said_at, every) = &mut self.progress;
        match self.state.progress() {
            progress if console.is_terminal => {
                console.bar(progress.map_or(String::new(), |(line, bar)| format!("{bar} {line}")))
            }
            Some((line, _)) if line != *last_line && now - *said_at >= *every => {
                console.say(&line);
                (*last_line, *said_at, *every) = (line, now, (*every * 2).min(PROGRESS_EVERY.1));
            }
            _ => {}
        }
        let before = self.record.clone();
        self.state.describe(self.record);
        if *self.record != before || now - self.recorded_at >= slurm_vllm_control::record::REFRESH {
            self.write_record();
        }
    }

    fn write_record(&mut self) {
        self.state.describe(self.record);
        self.recorded_at = self.state.clock;
        self.service.write_record(self.record);
    }

    async fn close(mut self) -> i32 {
        self.announce_stop();
        if let Some(gateway) = &self.front.gateway {
            for group in &mut self.state.groups {
                group.sent = Some(gateway.load(group.index).requests);
            }
            gateway.close(LAST_SAMPLE_TIME).await;
        }
        let console = &self.service.console;
        console.bar(String::new());
        if let (Some(seconds), false) =
            (self.record.seconds_to_ready, self.service.request.options.ray)
        {
            let (ready, all) = (Duration::from_secs_f64(seconds), self.service.began.elapsed());
            let mut lines = vec![format!(
                "{} was ready after {} and up for {}",
                self.service.name,
                show_duration(ready),
                show_duration(all.saturating_sub(ready))
            )];
            lines.extend(self.state.summary());
            console.say_unmarked(&lines.join("\n"));
        }
        if let Some(Ending::Failed(report, _)) = &self.state.ending {
            console.fail(report);
        }
        self.state.describe(self.record);
        self.record.outcome = self.state.ending.as_ref().map(Ending::outcome);
        self.state.exit_status()
    }
}
