//! What `sbatch` is given for an extra job, and for the job that sweeps up after the home.

use crate::channel::{self, lifeline};
use crate::host::os::env::{self, Environment};
use crate::host::os::{self};
use crate::host::slurm::{self, Cause, Job};
use crate::host::{partitions, sweeper};
use crate::service::Service;
use anyhow::{Context, Result, bail};
use slurm_vllm_control::scaling::Refusal;
use slurm_vllm_plan::sizing::extra::{ExtraJob, INHERITED};
use slurm_vllm_plan::slurm::gres;
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;

const HOLD: &str = "--wrap=exec \"$SLURM_VLLM_PROGRAM\" extra";
const SWEEP: &str = "--wrap=exec \"$SLURM_VLLM_PROGRAM\" sweep";
/// The home's logs say all that there is to say. A requeued job would come back to no home.
const COMMON: [&str; 5] =
    ["--parsable", "--no-requeue", "--export=ALL", "--output=/dev/null", "--chdir=/"];
const MAX_FILE: u64 = 1 << 20;

pub struct Sbatch {
    /// The name that all extra jobs of this run of the service have.
    pub name: String,
    /// Has no secret, as Slurm may keep a job's variables in its accounts.
    pub environment: Environment,
    job: ExtraJob,
    words: Vec<String>,
    home: BTreeMap<&'static str, String>,
}

/// `requeues` is how often the home had been requeued.
pub fn jobs_name(service: &Service, requeues: u32) -> String {
    match (&service.shown, requeues) {
        (None, _) => format!("{}+{}.{}", service.name, os::host_name(), std::process::id()),
        (Some(job), 0) => format!("{}+{}", service.name, job.id),
        (Some(job), _) => format!("{}+{}.{requeues}", service.name, job.id),
    }
}

pub fn refusal(error: &anyhow::Error) -> Refusal {
    match slurm::cause(error) {
        Some(Cause::ControllerAway) => Refusal::Passing,
        _ => Refusal::of(&slurm::said(error)),
    }
}

fn inherited(home: Option<&Job>) -> BTreeMap<&'static str, String> {
    let value = |(option, field, variable)| {
        let value = home.map_or(env::get(variable), |job| job.field(field).map(String::from));
        Some((option, value.filter(|value| !["", "(null)"].contains(&value.as_str()))?))
    };
    INHERITED.into_iter().filter_map(value).collect()
}

impl Sbatch {
    /// `addresses` are those of the lifelines.
    pub fn checked(service: &Service, addresses: &str) -> Result<Self> {
        let options = service.workload.options();
        let fix = format!("correct them with {}", options.flag("extra-jobs"));
        let sbatch = Self::new(service, addresses)
            .with_context(|| format!("the extra jobs' options will not do; {fix}"))?;
        let is_needed = service.site.max_extra_jobs != Some(0);
        match is_needed.then(|| sbatch.run(&sbatch.name, &sbatch.words, &["--test-only", HOLD])) {
            Some(Err(error)) if refusal(&error) == Refusal::Other => bail!(
                "Slurm would refuse the extra jobs: {}\n  they have: {}\n  fix: {fix}",
                slurm::said(&error),
                sbatch.words.join(" ")
            ),
            _ => Ok(sbatch),
        }
    }

    fn new(service: &Service, addresses: &str) -> Result<Self> {
        let request = service.workload.server().context("Ray has no extra jobs")?;
        let home = inherited(service.shown.as_ref());
        let asked = ["TresPerNode", "TresPerJob"].map(|key| service.shown.as_ref()?.field(key));
        let kind = asked.into_iter().flatten().flat_map(gres::gpus_in).find_map(|gpus| gpus.kind);
        let read = |path: &str| {
            Some(text::from_bytes(&os::read_limited(&env::path(path), MAX_FILE).ok()?))
        };
        let job = ExtraJob::new(&request.options, &home, kind.as_deref(), read)?;
        let bin = slurm::program("scontrol")?.parent().map(text::from_os).unwrap_or_default();
        let seen = partitions::find(&job.ask, &service.site, &bin)?;
        let words = job.sized(request.shape, seen.as_deref().ok())?;

        let (name, secrets) =
            (jobs_name(service, slurm::requeues().unwrap_or(0)), service.secrets());
        let mut environment = slurm::step_environment();
        environment.retain(|name, value| {
            let is_secret =
                names::is_secret(name) || name == "SLURM_JWT" || secrets.contains(value);
            !is_secret && !slurm::describes_own_job(name) && !name.starts_with("SBATCH_")
        });
        environment.extend([
            (names::PROGRAM.into(), text::from_os(os::own_path()?)),
            (names::SLURM_BIN.into(), bin),
            (channel::SUPERVISOR.into(), addresses.into()),
            (lifeline::TICKET.into(), service.secret.ticket().expose().into()),
            (sweeper::JOBS.into(), name.clone()),
        ]);
        Ok(Self { name, environment, job, words, home })
    }

    fn run(&self, name: &str, words: &[String], last: &[&str]) -> Result<String> {
        let name = format!("--job-name={name}");
        let words = Vec::from_iter(words.iter().chain([&name]).map(String::as_str));
        slurm::query_with("sbatch", &[&COMMON, &words[..], last].concat(), &self.environment)?
            .answer()
    }

    pub fn submit(&self, excluded: &[String]) -> Result<u32> {
        let words = Vec::from_iter(self.words.iter().cloned().chain(self.job.excluding(excluded)));
        let answer = self.run(&self.name, &words, &[HOLD])?;
        // A site's wrapper may print lines of its own.
        let id = answer.lines().rev().find_map(|line| line.split(';').next()?.trim().parse().ok());
        id.with_context(|| format!("sbatch printed no job id, but {}", text::quoted(&answer)))
    }

    /// It asks for as little as it can where the home runs, so it can start when the home ends.
    pub fn submit_sweeper(&self, home: u32) -> Result<()> {
        let place = self.home.iter().filter(|(name, _)| **name != "time");
        let mut words = Vec::from_iter(place.map(|(name, value)| format!("--{name}={value}")));
        words.push(format!("--dependency=afterany:{home}"));
        self.run(&sweeper::job_name(&self.name), &words, &["--ntasks=1", "--time=1", SWEEP])
            .map(drop)
    }
}
