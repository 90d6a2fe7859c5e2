//! What a service is, settled before any node is asked.

use super::console::Console;
use super::published::Published;
use super::srun::StepShape;
use super::{Events, name, name_lease, own_ray, territory, watch};
use crate::channel::notes::{Note, Notifier};
use crate::channel::{Keys, Secret};
use crate::host::briefing::Briefing;
use crate::host::lease::{self, Lease, Owner};
use crate::host::orders::{Order, Orders};
use crate::host::os::{self, env, private_dir, processes};
use crate::host::site::Site;
use crate::host::slurm::{self, Config, Job};
use crate::host::{named, record};
use crate::invocation::call::Call;
use anyhow::{Context, Result, bail};
use slurm_vllm_control::ending::{Address, Outcome};
use slurm_vllm_control::feed::Progress;
use slurm_vllm_control::messages::{ContainerSetup, Setup, measuring_period};
use slurm_vllm_control::record::{Condition, NO_JOB, Record, Scaling};
use slurm_vllm_control::scaling;
use slurm_vllm_control::service::{Facts, SILENT_AFTER};
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::options::{DEFAULT_TIMEOUT, Options};
use slurm_vllm_plan::service::gpus::Portion;
use slurm_vllm_plan::service::{Host, Territory, Workload};
use slurm_vllm_plan::values::{self, Instances, Layout, NEVER};
use slurm_vllm_plan::vllm::command::Verb;
use slurm_vllm_plan::vllm::flags::Flags;
use slurm_vllm_plan::vllm::version::{Build, Feature};
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use tokio::task::spawn_blocking;

/// Slurm's default `SlurmdTimeout`.
const SLURMD_TIMEOUT: Duration = Duration::from_secs(300);
/// An agent waits this much longer than its supervisor, which has to be the one that gives up.
const AGENT_MARGIN: Duration = Duration::from_secs(8);
/// For a last state file, on storage or a controller that may hang.
const RECORD_TIME: Duration = Duration::from_secs(3);
/// A batch has no lulls, so an instance that has no rows will get none.
const BATCH_HOLD: Duration = Duration::from_secs(10);

pub struct Service {
    pub job: u32,
    /// What Slurm said of the job at the start. A home outside any job has none.
    pub shown: Option<Job>,
    pub config: Config,
    pub name: String,
    /// Whether the name outlasts the job.
    pub is_named: bool,
    pub call: Call,
    pub workload: Workload,
    pub site: Site,
    pub log_dir: PathBuf,
    pub scratch: String,
    /// The nodes to start agents on, this process's own first.
    pub hosts: BTreeMap<NodeId, Host>,
    pub script_node: Option<NodeId>,
    pub territory: Territory,
    pub step_shape: StepShape,
    /// For a container that is a step; see [`StepShape::flags_for_container`].
    pub step_flags: BTreeMap<u32, Vec<String>>,
    expected_in_copies: BTreeMap<String, String>,
    pub published: Option<Published>,
    /// This user's folder for what later jobs can reuse.
    pub cache_dir: Option<PathBuf>,
    pub patience: Duration,
    /// How long a silent node is waited for.
    silence_limit: Duration,
    /// vLLM's `--shutdown-timeout`.
    drain: Duration,
    pub began: Instant,
    pub secret: Secret,
    pub keys: Keys,
    pub managed_key: Option<String>,
    pub owner: Owner,
    pub console: Console,
    pub events: Events,
    /// A batch's, as its feeder last saw it.
    progress: Mutex<Option<Progress>>,
    _name: Lease,
}

impl Service {
    /// Whatever may hang runs on another thread, so that the caller can still hear signals.
    pub async fn new(
        call: Call,
        options: Options,
        typed_name: Option<String>,
        console: Console,
        events: Events,
    ) -> Result<Self> {
        let began = Instant::now();
        let holds_none = options.range().is_some_and(|range| range.min == 0);
        let id = slurm::own_job().or(holds_none.then_some(NO_JOB)).context("this is not a Slurm job; run it under sbatch or salloc, or see what it would do with `slurm-vllm plan`")?;
        let is_exact = typed_name.is_some();
        let given = typed_name.or(name::given(&options, &call.flags));
        let is_named = given.is_some() || id == NO_JOB;
        let stem = given.unwrap_or_else(|| name::of_model(&call.flags, options.ray));
        let (name, owner, lease) = name::take(id, &stem, is_exact).await?;
        let settle = move || {
            let (mut call, mut options, site) = (call, options, Site::load()?);
            site.complete(&mut options);
            site.check_range(&options)?;
            if id == NO_JOB && site.outside_jobs == Some(false) {
                bail!(
                    "this site allows no service outside a job; submit it with sbatch, which needs no GPU for it"
                );
            }
            let managed_key = options.model.is_some().then(|| {
                let own = call.keys().into_iter().find(|key| !key.is_empty());
                own.unwrap_or_else(|| new_key(is_named.then_some(&name), &console))
            });
            if managed_key.is_some() {
                // The gateway checks it, and some releases would write it to disk.
                call.env.retain(|name, _| !name.ends_with("VLLM_API_KEY"));
            }
            call.check_container(&options)?;
            let published = match options.starts_first() || call.server.verb.is_offline() {
                true => None,
                false => Published::of(&mut call, &owner, &site)?,
            };
            let workload = call.workload(&options)?;

            let patience = workload.options().timeout.unwrap_or(DEFAULT_TIMEOUT);
            let (job, config) = slurm::retry(patience, |line| console.say(line), || ask_slurm(id))?;
            let is_empty = workload.range().is_some_and(|range| range.min == 0);
            let ((territory, hosts, script_node), step_shape) = match &job {
                _ if is_empty => Default::default(),
                Some(job) => {
                    (territory::find(job, &workload, &call)?, StepShape::of(job, &config)?)
                }
                None => bail!("this is not a Slurm job, and this server needs a GPU of its own"),
            };
            // With a time-out of 0, Slurm never gives a node up.
            let slurms = config.seconds("SlurmdTimeout").unwrap_or(SLURMD_TIMEOUT);
            let slurms = if slurms.is_zero() { NEVER } else { slurms };
            let drain = call.flags.number::<u32>("shutdown-timeout")?.unwrap_or(0);
            let secret = Secret::generate();
            let step_flags =
                step_shape.flags_for_container(&call, &Vec::from_iter(hosts.values().cloned()))?;
            let by_default = || match &job {
                Some(job) => Ok(job.default_log_dir()),
                None => Ok(std::path::absolute(format!("slurm-{name}.vllm"))?),
            };
            let service = Self {
                job: id,
                log_dir: log_dir(&options, by_default)?,
                name,
                is_named,
                shown: job,
                config,
                scratch: scratch(&site, &call),
                step_shape,
                step_flags,
                expected_in_copies: super::files::expected_in_copies(&call),
                published,
                cache_dir: cache_dir(&site, &call),
                keys: Keys::new(&secret),
                secret,
                progress: Mutex::default(),
                _name: lease,
                call,
                silence_limit: workload.options().silence_timeout.unwrap_or(slurms),
                drain: Duration::from_secs(drain.into()),
                workload,
                hosts,
                script_node,
                site,
                territory,
                patience,
                began,
                managed_key,
                owner,
                console,
                events,
            };
            service.write_key();
            service.clear_orders();
            if let Some(Err(error)) = is_named.then(|| named::add_job(&service.name, id)) {
                service.console.say(&format!(
                    "warning: commands will not find this service by its name: {error:#}"
                ));
            }
            Ok(service)
        };
        spawn_blocking(settle).await?
    }

    fn write_key(&self) {
        let Some(key) = &self.managed_key else { return };
        if let Err(error) =
            os::replace_file(&self.key_file(), key.as_bytes(), Some(record::PRIVATE))
        {
            self.console.say(&format!(
                "warning: cannot write the key to {}: {error}; only the script will have it",
                self.key_file().display()
            ));
        }
    }

    pub fn orders(&self) -> Orders {
        Orders::of(&self.first_record(), &self.log_dir)
    }

    /// Drops those of an earlier run, but for the range of one that was requeued.
    fn clear_orders(&self) {
        let Some(orders) = self.workload.range().map(|_| self.orders()) else { return };
        let kept =
            orders.read().filter(|order| *order != Order::Stop && slurm::requeues().is_some());
        if let Err(error) = orders.write(kept) {
            self.console.say(&format!("warning: `slurm-vllm scale` will not work: {error}"));
        }
    }

    pub fn progress(&self) -> Option<Progress> {
        *self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_progress(&self, progress: Progress) {
        *self.progress.lock().unwrap_or_else(PoisonError::into_inner) = Some(progress);
    }

    pub fn facts(&self) -> Facts {
        let is_batch = self.workload.verb() == Some(Verb::RunBatch);
        let is_one_group = self.workload.server().is_none_or(|request| {
            request.shape.instances == Instances::Exactly(1)
                || request.demand().settled_layout() == Some(Layout::Dp)
        });
        // A trainer's transfers stop for good when one of its workers leaves.
        let has_trainer = self.call.flags.has("weight-transfer-config");
        let hold = is_batch.then_some(BATCH_HOLD).or(has_trainer.then_some(NEVER));
        Facts {
            job: self.job,
            service: self.name.clone(),
            hosts: self.hosts.clone(),
            log_dir: self.log_dir.clone(),
            patience: self.patience,
            silence_limit: self.silence_limit,
            idle_timeout: self.workload.options().idle_timeout.filter(|_| !is_batch),
            sampling: (watch::stall_limit(self) / 4).min(Duration::from_secs(2)),
            drain: self.drain,
            shows_output: !self.workload.is_managed(),
            fewest_gpus: self.step_shape.fewest_gpus,
            scaling: self.workload.range().map(|range| scaling::Settings {
                range,
                most_jobs: self.site.max_extra_jobs,
                hold: self.workload.options().scale_down_after.or(hold),
                is_offline: self.workload.is_offline(),
                home_gpus: self.hosts.values().map(|host| host.gpus).sum(),
            }),
            is_one_group,
            is_batch,
        }
    }

    fn log_mode(&self) -> u32 {
        self.workload.options().log_mode.unwrap_or(record::PRIVATE)
    }

    fn key_file(&self) -> PathBuf {
        self.log_dir.join(format!("{}.{}.key", self.job, self.name))
    }

    pub fn secrets(&self) -> Vec<String> {
        let ray_token = self.secret.ray_token();
        self.call.secrets().into_iter().chain(self.managed_key.clone()).chain([ray_token]).collect()
    }

    pub fn setup(&self) -> Setup {
        let mut environment = self.call.env.clone();
        environment.insert(own_ray::LAUNCH_MARK.into(), self.name.clone());
        Setup {
            job: self.job,
            service: self.name.clone(),
            env: environment,
            step_env: slurm::step_environment(),
            own_variables: own_variables(&self.call),
            portion: self.workload.server().map_or(Portion::WHOLE, Portion::of),
            is_offline: self.workload.is_offline(),
            link_timeout: self.silence_limit.max(SILENT_AFTER) + AGENT_MARGIN,
            measuring_period: measuring_period(self.patience),
            log_mode: self.log_mode(),
            cwd: text::from_os(&self.call.cwd),
            container: self.call.container.as_ref().map(|container| ContainerSetup {
                host_env: container.origin.env.clone(),
                cwd: text::from_os(&container.cwd),
                expected: self.expected_in_copies.clone(),
            }),
            scratch: self.scratch.clone(),
            log_dir: text::from_os(&self.log_dir),
            cache_dir: self.cache_dir.as_ref().map(text::from_os),
            ports: self.site.ports(),
            secrets: self.secrets(),
        }
    }

    /// The variables that engines get unless the script has set them.
    pub fn engine_variables(
        &self,
        vllm: Build,
        offline: bool,
        refuses_statistics: bool,
        needs_bytecode: bool,
    ) -> BTreeMap<String, String> {
        let mut variables = self.site.env.clone();
        variables.extend(offline.then(|| ("HF_HUB_OFFLINE".into(), "1".into())));
        variables.extend(refuses_statistics.then(|| ("VLLM_NO_USAGE_STATS".into(), "1".into())));
        // A server on a private socket needs no key, and some releases would write it to disk.
        if !vllm.has(Feature::UnixSocket) {
            variables.extend(self.managed_key.clone().map(|key| ("VLLM_API_KEY".into(), key)));
        }
        if let Some(cache) = self.cache_dir.as_ref().filter(|_| needs_bytecode) {
            variables.insert("PYTHONPYCACHEPREFIX".into(), text::from_os(cache.join("bytecode")));
        }
        variables
    }

    pub fn first_record(&self) -> Record {
        Record {
            needs_key: self.managed_key.is_some() || !self.call.keys().is_empty(),
            key_file: self.managed_key.as_ref().map(|_| text::from_os(self.key_file())),
            tp: self.workload.server().map_or(1, |request| request.shape.tp),
            pp: self.workload.server().map_or(1, |request| request.pp),
            offline: self.workload.is_offline(),
            scaling: self.workload.range().map(|range| Scaling { range, ..Scaling::default() }),
            port: self.call.flags.port().filter(|_| !self.workload.is_offline()),
            ..new_record(self.job, self.name.clone(), &self.call.flags)
        }
    }

    pub fn write_record(&self, record: &mut Record) {
        record.updated = record::now();
        self.console.record(self.log_dir.clone(), self.log_mode(), record.clone());
    }
}

fn ask_slurm(job: u32) -> Result<(Option<Job>, Config)> {
    if job == NO_JOB {
        return Ok((None, Config::read(Config::ask()?)?));
    }
    let briefing = Briefing::from_wrapper(job).map_or_else(|| Briefing::ask(job), Ok)?;
    Ok((Some(briefing.job), briefing.config))
}

/// A managed service's key. A `name` keeps the one that it first had.
fn new_key(name: Option<&String>, console: &Console) -> String {
    name.and_then(|name| named::key(name)).unwrap_or_else(|| {
        let key = format!("sk-{}", os::hex(&os::random::<24>()));
        if let Some(Err(error)) = name.map(|name| named::keep_key(name, &key)) {
            console.say(&format!("warning: a later job will have another key: {error:#}"));
        }
        key
    })
}

fn new_record(job: u32, name: String, flags: &Flags) -> Record {
    let task = slurm::expand("%A_%a");
    Record {
        format: slurm_vllm_control::record::FORMAT,
        job,
        name,
        model: flags.value("served-model-name").or(flags.model()).map(String::from),
        node: slurm::own_node(),
        host: os::host_name(),
        started: record::now(),
        updated: record::now(),
        array_task: (!task.contains('%')).then_some(task),
        requeues: slurm::requeues(),
        step: slurm::own_step_id(),
        port: flags.port(),
        ..Record::default()
    }
}

/// Reports a server for which no supervisor could start, to all who may be waiting for it.
pub fn fail_before_start(report: &str, name: Option<String>, flags: &Flags) {
    crate::host::say(report);
    if let Some(mut notifier) = Notifier::connect() {
        let port = flags.port();
        notifier.announce(port.map_or(Address::Unknown, Address::Port), false);
        notifier.send(&Note::failure(report));
        notifier.send(&Note::Ended { outcome: Outcome::Failed, lost_node: None });
    }
    record_early_failure(report, Outcome::Failed, name, flags);
}

/// Leaves a state file for a service that never came to be, so that `url --wait` stops waiting.
pub fn record_early_failure(report: &str, outcome: Outcome, name: Option<String>, flags: &Flags) {
    let Some(job) = slurm::own_job() else { return };
    let options =
        Options::decode(&env::get(names::OPTIONS).unwrap_or_default()).unwrap_or_default();
    let given = name.filter(|name| values::name(name).is_ok()).or(name::given(&options, flags));
    let is_named = given.is_some();
    let mut name = given.unwrap_or_else(|| name::of_model(flags, false));
    if lease::is_held(&name_lease(job, &name)) {
        name += "-failed";
    }
    let record = Record {
        state: Condition::Failed,
        failure: Some(report.into()),
        outcome: Some(outcome),
        ..new_record(job, name, flags)
    };
    let (written, writing) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        if let Ok(folder) = log_dir(&options, || Ok(Job::show(&job.to_string())?.default_log_dir()))
        {
            let _ = record::write(&record, &folder, options.log_mode.unwrap_or(record::PRIVATE));
            record::add_to_index(&record, &folder);
            let _ = is_named.then(|| named::add_job(&record.name, job));
        }
        written.send(())
    });
    let _ = writing.recv_timeout(RECORD_TIME);
}

/// The job's own folder, unless this service was given another.
fn log_dir(options: &Options, by_default: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    let job = Options::decode(&env::get(names::OPTIONS).unwrap_or_default());
    let inherited =
        env::get(names::LOG_DIR).filter(|_| job.is_ok_and(|job| job.log_dir == options.log_dir));
    let chosen = inherited
        .map(|folder| env::path(&folder))
        .or(options.log_dir.as_deref().map(crate::host::record::log_dir));
    chosen.map_or_else(by_default, Ok)
}

/// A new name, in the best place that the server's container, if it has one, can be shown.
fn scratch(site: &Site, call: &Call) -> String {
    let names =
        private_dir::parents(site.tmp_dir()).map(private_dir::fresh_name).map(text::from_os);
    let is_shown = |name: &&String| {
        call.container.iter().all(|it| it.start.runtime.can_show(&it.start, name, &it.origin.env))
    };
    names.iter().find(is_shown).unwrap_or(&names[0]).clone()
}

/// Code runs from there, and another user could have made the site's folder first.
fn cache_dir(site: &Site, call: &Call) -> Option<PathBuf> {
    let by_site = site.cache_dir.as_ref().map(|root| root.join(nix::unistd::getuid().to_string()));
    let variable = |name| call.host_env().get(name).filter(|value| !value.is_empty());
    let under = |name, tail| variable(name).map(|root| env::path(root).join(tail));
    let own = || {
        let folder =
            under("XDG_CACHE_HOME", "slurm-vllm").or_else(|| under("HOME", ".cache/slurm-vllm"))?;
        let _ = std::fs::create_dir_all(&folder).and_then(|()| {
            std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))
        });
        Some(folder)
    };
    by_site.filter(|folder| private_dir::make(folder).is_ok()).or_else(own)
}

/// The variables that the script has set, changed or removed since Slurm started it.
fn own_variables(call: &Call) -> Vec<String> {
    let at_start = processes::environment(processes::task());
    let names = at_start.keys().chain(call.env.keys());
    names.filter(|name| at_start.get(*name) != call.env.get(*name)).cloned().collect()
}
