//! What a service is, settled before any node is asked.

use super::console::Console;
use super::step::Host;
use super::{Events, endpoint, own_ray};
use crate::call::Call;
use crate::lease::{self, Lease, Tenant};
use crate::os::{self, env, private_dir};
use crate::record::{self, Record};
use crate::site::Site;
use crate::slurm;
use crate::software::Installation;
use crate::wire::Setup;
use crate::wire::auth::{Secret, Token};
use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use slurm_vllm_plan::options::{DEFAULT_TIMEOUT, Options};
use slurm_vllm_plan::service::Request;
use slurm_vllm_plan::slurm::records;
use slurm_vllm_plan::vllm::version::Feature;
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// What `slurm-vllm stop` sends. Unlike TERM, it tells the wrapper that the job may end too.
pub const DISMISS: Signal = Signal::SIGPWR;
const MAX_NAME: usize = 48;

pub fn name_lease(job: u32, name: &str) -> String {
    lease::job_name(job, &format!("service/{name}"))
}

pub struct Service {
    pub job: u32,
    pub name: String,
    pub call: Call,
    pub request: Request,
    pub site: Site,
    pub log_dir: PathBuf,
    pub scratch: String,
    /// The position of this process's own node among the hosts, if it is one of them.
    pub script_node: Option<usize>,
    /// The fewest GPUs that the job has on any node.
    pub fewest_gpus: u32,
    pub patience: Duration,
    pub began: Instant,
    pub secret: Secret,
    pub managed_key: Option<String>,
    pub tenant: Tenant,
    pub console: Console,
    pub events: Events,
    _name: Lease,
}

impl Service {
    /// Also returns the nodes to start agents on, this process's own first.
    pub async fn new(
        mut call: Call,
        mut options: Options,
        name: Option<String>,
        console: Console,
        events: Events,
    ) -> Result<(Self, Vec<Host>)> {
        let began = Instant::now();
        let id = slurm::own_job().context("this is not a Slurm job; run it under sbatch or salloc, or see what it would do with `slurm-vllm plan`")?;
        let site = Site::load()?;
        site.complete(&mut options);
        let managed_key = options.model.is_some().then(|| {
            call.flags
                .value("api-key")
                .map_or_else(|| format!("sk-{}", os::hex(&os::random::<24>())), String::from)
        });
        if managed_key.is_some() {
            // A key that the job inherited would lock the gateway out of its own servers.
            call.env.retain(|name, _| !name.ends_with("VLLM_API_KEY"));
        }
        let mut request = call.request(&options)?;
        request.options.iface = request.options.iface.take().or(options.iface.clone());

        let job = slurm::Job::show(&id.to_string())?;
        let holdings = job.holdings()?;
        let all: Vec<Host> = records::by_node(&holdings)?
            .into_iter()
            .map(|(name, held)| Host { name, gpus: held.gpus, memory_mb: held.memory_mb })
            .collect();
        let fewest_gpus = all.iter().map(|host| host.gpus).min().unwrap_or(0);
        let (hosts, script_node) = choose_hosts(all, &request)?;

        let (name, tenant, lease) = take_name(id, name, &request).await?;
        let inherited = env::get(names::LOG_DIR).filter(|_| {
            env::get(names::OPTIONS)
                .and_then(|line| Options::decode(&line).ok())
                .is_some_and(|job| job.log_dir == options.log_dir)
        });
        let log_dir = inherited
            .or(options.log_dir.clone())
            .map_or_else(|| job.default_log_dir(), |folder| crate::log_dir(&folder, id));
        let service = Self {
            job: id,
            name,
            scratch: text::from_os(private_dir::fresh_name(site.tmp_dir())),
            patience: request.options.timeout.unwrap_or(DEFAULT_TIMEOUT),
            secret: Secret::generate(),
            _name: lease,
            call,
            request,
            site,
            log_dir,
            script_node,
            fewest_gpus,
            began,
            managed_key,
            tenant,
            console,
            events,
        };
        if let Some(Err(error)) =
            service.managed_key.as_ref().map(|key| endpoint::write_key(&service.key_file(), key))
        {
            service.console.say(&format!("warning: {error:#}; only the script will have it"));
        }
        Ok((service, hosts))
    }

    fn key_file(&self) -> PathBuf {
        self.log_dir.join(format!("{}.{}.key", self.job, self.name))
    }

    pub fn secrets(&self) -> Vec<String> {
        let ray_token = os::hex(&self.secret.token("ray", &[]));
        self.call.secrets().into_iter().chain(self.managed_key.clone()).chain([ray_token]).collect()
    }

    pub fn door_token(&self, node: &str) -> Token {
        self.secret.token("door", &[node.as_bytes()])
    }

    pub fn setup(&self) -> Setup {
        let mut environment = self.call.env.clone();
        environment.insert(own_ray::LAUNCH_MARK.into(), self.name.clone());
        Setup {
            job: self.job,
            service: self.name.clone(),
            env: environment,
            cwd: text::from_os(&self.call.cwd),
            scratch: self.scratch.clone(),
            log_dir: text::from_os(&self.log_dir),
            cache_dir: self.cache_dir().map(text::from_os),
            ports: self.site.ports(),
            secrets: self.secrets(),
        }
    }

    /// The variables that engines get unless the script has set them.
    pub fn engine_variables(
        &self,
        installation: &Installation,
        offline: bool,
    ) -> BTreeMap<String, String> {
        let mut variables = self.site.env.clone();
        variables.extend(offline.then(|| ("HF_HUB_OFFLINE".into(), "1".into())));
        variables.extend(
            own_ray::refuses_statistics(&self.call)
                .then(|| ("VLLM_NO_USAGE_STATS".into(), "1".into())),
        );
        // A server on a private socket needs no key, and some releases would write it to disk.
        if !installation.software.vllm.has(Feature::UnixSocket) {
            variables.extend(self.managed_key.clone().map(|key| ("VLLM_API_KEY".into(), key)));
        }
        if let Some(cache) = self.cache_dir().filter(|_| {
            installation.package.as_deref().is_some_and(slurm_vllm_warmup::cache::needs_bytecode)
        }) {
            variables.insert("PYTHONPYCACHEPREFIX".into(), text::from_os(cache.join("bytecode")));
        }
        variables
    }

    /// This user's folder for what later jobs can reuse.
    fn cache_dir(&self) -> Option<PathBuf> {
        // Code runs from there, and another user could have made that folder first.
        let site =
            self.site.cache_dir.as_ref().map(|root| root.join(nix::unistd::getuid().to_string()));
        let site = site.filter(|folder| private_dir::make(folder).is_ok());
        let under = |name, tail| self.call.variable(name).map(|root| env::path(root).join(tail));
        site.or_else(|| under("XDG_CACHE_HOME", "slurm-vllm"))
            .or_else(|| under("HOME", ".cache/slurm-vllm"))
    }

    pub fn first_record(&self) -> Record {
        let served = self.call.flags.value("served-model-name");
        Record {
            format: record::FORMAT,
            job: self.job,
            name: self.name.clone(),
            model: served.or(self.call.flags.model()).map(String::from),
            needs_key: self.managed_key.is_some() || !self.call.keys().is_empty(),
            key_file: self.managed_key.as_ref().map(|_| text::from_os(self.key_file())),
            node: own_node(),
            host: os::host_name(),
            started: record::now(),
            tp: self.request.shape.tp,
            pp: self.request.pp,
            ..Record::default()
        }
    }

    pub fn write_record(&self, record: &mut Record) {
        record.updated = record::now();
        self.console.record(self.log_dir.clone(), record.clone());
    }
}

/// Slurm's name for this node. A shell that salloc started on the login node has none.
fn own_node() -> Option<String> {
    env::get("SLURMD_NODENAME")
}

fn choose_hosts(mut hosts: Vec<Host>, request: &Request) -> Result<(Vec<Host>, Option<usize>)> {
    let own = own_node().or_else(|| os::host_name().split('.').next().map(String::from));
    let is_own = |host: &Host| Some(&host.name) == own.as_ref();
    if let Some(choice) = &request.options.nodes {
        hosts = choice.choose(&hosts, |host| &host.name)?;
    }
    hosts.retain(|host| host.gpus > 0 || request.options.ray);
    ensure!(
        !hosts.is_empty(),
        "the job has no GPUs on the nodes that this server may use; ask for some with --gres=gpu:N"
    );
    hosts.sort_by_key(|host| !is_own(host));
    let script_node = is_own(&hosts[0]).then_some(0);
    Ok((hosts, script_node))
}

/// A name given, or else the model's, numbered if a running service has it.
async fn take_name(
    job: u32,
    given: Option<String>,
    request: &Request,
) -> Result<(String, Tenant, Lease)> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if let Some(name) = &given {
        ensure!(
            (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_plain),
            "--name cannot be {}: give up to {MAX_NAME} letters, digits, dots and dashes",
            text::quoted(name)
        );
    }
    let model = request.flags.value("served-model-name").or(request.flags.model());
    let model = model.map_or(if request.options.ray { "ray" } else { "vllm" }, text::base_name);
    let stem: String =
        model.chars().map(|c| if is_plain(c) { c } else { '-' }).take(MAX_NAME).collect();
    for number in 1..1000 {
        let name = given.clone().unwrap_or(if number == 1 {
            stem.clone()
        } else {
            format!("{stem}-{number}")
        });
        let tenant = Tenant::new(&format!("service {name} of job {job}"));
        match tenant.take(&name_lease(job, &name)).await {
            Ok(lease) => return Ok((name, tenant, lease)),
            Err(_) if given.is_some() => break,
            Err(_) => {}
        }
    }
    bail!("this job already runs a service named {}; choose another --name", given.unwrap_or(stem))
}
