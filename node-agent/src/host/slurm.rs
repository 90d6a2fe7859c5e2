//! Runs Slurm's commands.

use crate::host::os::{env, raw};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::slurm::records::{self, Holding};
use slurm_vllm_plan::values::{self, show_duration};
use slurm_vllm_plan::{names, text};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use tracing::debug;

/// The site's own command: on `PATH`, or where it was at submission if the script has changed that.
pub fn program(name: &str) -> Result<PathBuf> {
    let search =
        [env::get("PATH"), env::get(names::SLURM_BIN), Some("/usr/bin:/usr/local/bin".into())];
    let folders = search.iter().flatten().flat_map(|search| search.split(':'));
    let mut found = folders.filter_map(|folder| env::which(name, Some(folder)));
    found.find(|file| !leads_back(file, name)).with_context(|| {
        format!("{name} is not on PATH; run this on a host that has Slurm's commands")
    })
}

/// Whether the command in `file` is this program, or a script that stands for `slurm-vllm NAME`.
pub fn leads_back(file: &Path, name: &str) -> bool {
    let mut start = Vec::new();
    let _ = std::fs::File::open(file).map(|file| file.take(4096).read_to_end(&mut start));
    let script = start.strip_prefix(b"#!").map(text::from_bytes).unwrap_or_default();
    let code = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    code.map(|line| line.replace(['"', '\''], ""))
        .any(|line| line.contains(&format!("slurm-vllm {name}")))
        || file.canonicalize().is_ok_and(|real| {
            real.ends_with("slurm-vllm") || crate::host::os::own_path().is_ok_and(|own| own == real)
        })
}

/// The name of the agents' steps.
pub const AGENTS_STEP: &str = "engines";
/// No event says that a controller is back, so it is asked again, ever less often.
pub const FIRST_PAUSE: Duration = Duration::from_secs(1);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// Whether a Slurm command's own words say that the controller is down, busy or being restarted.
pub fn is_passing(error: &str) -> bool {
    let signs = [
        "Unable to contact slurm controller",
        "Socket timed out",
        "Zero Bytes were transmitted",
        "Connection refused",
        "Connection reset",
        "Connection timed out",
        "Communication connection failure",
        "Transport endpoint is not connected",
        "temporarily unavailable",
        "standby mode",
        "Unexpected message received",
        "Unexpected missing socket error",
    ];
    signs.iter().any(|sign| error.contains(sign))
}

/// Asks until the controller answers, for `patience` at most.
pub fn retry<T>(patience: Duration, say: impl Fn(&str), ask: impl Fn() -> Result<T>) -> Result<T> {
    let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
    let is_away = |error: &anyhow::Error| cause(error) == Some(Cause::ControllerAway);
    loop {
        match ask() {
            Err(error) if is_away(&error) && began.elapsed() >= patience => {
                bail!(
                    "{error}; Slurm's controller has been away for {}, and the timeout option says how long to wait",
                    show_duration(began.elapsed())
                )
            }
            Err(error) if is_away(&error) => {}
            answer => return answer,
        }
        if pause == FIRST_PAUSE {
            say("Slurm's controller does not answer; trying again");
        }
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(LONGEST_PAUSE);
    }
}

/// A command that runs while the caller starts others.
pub struct Query {
    shown: String,
    child: Child,
    began: Instant,
}

/// Why a Slurm command failed, as far as a caller can act on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    ControllerAway,
    /// The job never existed, or the controller has forgotten it.
    UnknownJob,
    Crashed,
    Other,
}

#[derive(Debug)]
struct Failure {
    cause: Cause,
    message: String,
    said: String,
}

impl Failure {
    /// Slurm's commands exit with 1 whatever went wrong, so only what they `said` tells the cause.
    fn of(command: &str, said: &str) -> Self {
        let cause = match said {
            _ if is_passing(said) => Cause::ControllerAway,
            _ if said.contains("Invalid job id") => Cause::UnknownJob,
            _ => Cause::Other,
        };
        Self { cause, message: format!("`{command}` failed: {said}"), said: said.into() }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// Nothing if the error is not that of a Slurm command.
pub fn cause(error: &anyhow::Error) -> Option<Cause> {
    error.downcast_ref::<Failure>().map(|failure| failure.cause)
}

/// A failed command's own words, in one line.
pub fn said(error: &anyhow::Error) -> String {
    let said = error.downcast_ref::<Failure>().map_or(format!("{error:#}"), |it| it.said.clone());
    Vec::from_iter(said.lines().map(|line| line.trim_start_matches("sbatch: error: "))).join("; ")
}

pub fn query(name: &str, args: &[&str]) -> Result<Query> {
    let mut environment = env::current();
    // These would change what is shown or cancelled, or how.
    let prefixes = ["SCONTROL_", "SQUEUE_", "SINFO_", "SCANCEL_"];
    environment.retain(|variable, _| !prefixes.iter().any(|prefix| variable.starts_with(prefix)));
    query_with(name, args, &environment)
}

pub fn query_with(name: &str, args: &[&str], environment: &env::Environment) -> Result<Query> {
    let mut command = env::command(&[text::from_os(program(name)?)], environment);
    command.args(args).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    raw::start_tied_to_caller(&mut command);
    let shown = format!("{name} {}", args.join(" "));
    let began = Instant::now();
    let child = command.spawn().with_context(|| format!("cannot run `{shown}`"))?;
    Ok(Query { shown, child, began })
}

impl Query {
    /// What it printed, for a caller whose children another thread reaps.
    pub fn output(mut self) -> String {
        let mut bytes = Vec::new();
        let _ = self.child.stdout.take().map(|mut output| output.read_to_end(&mut bytes));
        debug!("`{}` printed {} bytes in {:.1?}", self.shown, bytes.len(), self.began.elapsed());
        text::from_bytes(&bytes)
    }

    pub fn answer(self) -> Result<String> {
        self.answer_with(None)
    }

    /// An output that begins with `start` counts, even if the command also complained.
    fn answer_with(self, start: Option<&str>) -> Result<String> {
        let output = self.child.wait_with_output()?;
        log_exit(&self.shown, output.status, self.began);
        if output.status.code().is_none() {
            let message = format!("`{}` was killed by a signal", self.shown);
            bail!(Failure { cause: Cause::Crashed, said: message.clone(), message });
        }
        let has_answered = start.is_some_and(|start| output.stdout.starts_with(start.as_bytes()));
        if !output.status.success() && !has_answered {
            let said = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
            bail!(Failure::of(&self.shown, &text::from_bytes(said.trim_ascii())));
        }
        Ok(text::from_bytes(&output.stdout))
    }
}

pub fn log_exit(command: &str, status: ExitStatus, began: Instant) {
    debug!("`{command}` ended after {:.1?} with {status}", began.elapsed());
}

/// The job that this process runs in.
pub fn own_job() -> Option<u32> {
    env::get("SLURM_JOB_ID")?.parse().ok()
}

/// The step that this process runs in, unless that is the batch script's or salloc's shell.
pub fn own_step_id() -> Option<u32> {
    slurm_vllm_plan::slurm::step_number(&env::get("SLURM_STEP_ID")?)
}

/// Slurm's name for this node. A shell that salloc started on the login node has none.
pub fn own_node() -> Option<String> {
    env::get("SLURMD_NODENAME")
}

/// How often this job has been requeued.
pub fn requeues() -> Option<u32> {
    env::get("SLURM_RESTART_COUNT")?.parse().ok().filter(|count| *count > 0)
}

/// Fills in `%j`, `%A` and `%a`, as Slurm does in the name of a job's output.
pub fn expand(pattern: &str) -> String {
    let job = env::get("SLURM_JOB_ID");
    let values = [
        ("%j", job.clone()),
        ("%A", env::get("SLURM_ARRAY_JOB_ID").or(job)),
        ("%a", env::get("SLURM_ARRAY_TASK_ID")),
    ];
    values.into_iter().fold(pattern.into(), |text: String, (sign, value)| {
        text.replace(sign, value.as_deref().unwrap_or(sign))
    })
}

pub fn expand_model(options: &mut Options) -> Result<()> {
    Ok(options.model.as_deref().map(expand).map_or(Ok(()), |model| options.set("model", &model))?)
}

/// What `scontrol show config` says.
#[derive(Serialize, Deserialize)]
pub struct Config(String);

impl Config {
    pub fn ask() -> Result<Query> {
        query("scontrol", &["show", "config"])
    }

    pub fn read(query: Query) -> Result<Self> {
        query.answer().map(Self)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let settings = self.0.lines().filter_map(|line| line.split_once('='));
        settings.filter(|(name, _)| name.trim() == key).map(|(_, value)| value.trim()).next()
    }

    /// A time that is not 0, which turns most of them off.
    pub fn seconds(&self, key: &str) -> Option<Duration> {
        let seconds = self.get(key)?.split(' ').next()?.parse().ok()?;
        (seconds > 0).then(|| Duration::from_secs(seconds))
    }
}

/// When Slurm will send KILL, if the TERM that has just come ends the job. It may also be a warning
/// that the user asked for with `--signal`.
pub fn time_of_kill(job: u32) -> Option<Instant> {
    let (now, id) = (Instant::now(), job.to_string());
    let record = query("scontrol", &["show", "job", &id]).ok()?.output();
    let own = record.split("\n\n").find(|record| records::field(record, "JobId") == Some(&id))?;
    records::field(own, "JobState").filter(|state| !["RUNNING", "SUSPENDED"].contains(state))?;
    Some(now + Config(Config::ask().ok()?.output()).seconds("KillWait")?)
}

/// What `scontrol` says of one job.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub id: u32,
    record: String,
}

impl Job {
    /// `id` may also name an array's task, as `123_4`.
    pub fn show(id: &str) -> Result<Self> {
        let mut all = Self::show_all(id)?;
        let exact = all.iter().position(|job| job.id.to_string() == id).unwrap_or(0);
        ensure!(!all.is_empty(), "Slurm knows no job {id}");
        Ok(all.swap_remove(exact))
    }

    /// An array's own id stands for all of its tasks, though one of them has that id too.
    pub fn show_all(id: &str) -> Result<Vec<Self>> {
        // Under PrivateData=nodes, `--details` answers and then fails; up to Slurm 23.11 it crashes.
        let details = query("scontrol", &["--details", "show", "job", id])?;
        let output = match details.answer_with(Some("JobId=")) {
            Err(error) if cause(&error) == Some(Cause::Crashed) => {
                query("scontrol", &["show", "job", id])?.answer()
            }
            answer => answer,
        }?;
        let job = |record: &str| {
            Some(Self { id: records::field(record, "JobId")?.parse().ok()?, record: record.into() })
        };
        Ok(output.split("\n\n").filter_map(job).collect())
    }

    /// `123_4`, for a task of an array.
    pub fn array_task(&self) -> Option<String> {
        let task: u32 = self.field("ArrayTaskId")?.parse().ok()?;
        Some(format!("{}_{task}", self.field("ArrayJobId")?))
    }

    pub fn may_requeue(&self) -> bool {
        self.field("Requeue") == Some("1")
            && self.field("BatchFlag").is_some_and(|flag| flag != "0")
    }

    pub fn time_left(&self) -> Option<Duration> {
        let time = |key| values::duration(self.field(key)?).ok();
        Some(time("TimeLimit")?.saturating_sub(time("RunTime").unwrap_or_default()))
    }

    /// What it has on each node that is not a whole GPU, as `nic:1`.
    pub fn other_gres(&self) -> Vec<String> {
        records::other_gres(&self.record)
    }

    pub fn field(&self, key: &str) -> Option<&str> {
        records::field(&self.record, key)
    }

    pub fn holdings(&self) -> Result<Vec<Holding>> {
        Ok(records::holdings(&self.record)?)
    }

    /// The lines that say what the job holds on which nodes.
    pub fn allocation_lines(&self) -> impl Iterator<Item = &str> {
        self.record.lines().filter(|line| records::field(line, "CPU_IDs").is_some())
    }

    pub fn is_over(&self) -> bool {
        let live = ["PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED"];
        !self.field("JobState").is_some_and(|state| live.contains(&state))
    }

    /// `slurm-JOB.vllm`, named as the job's output is and beside that, or in its working directory.
    pub fn default_log_dir(&self) -> PathBuf {
        let path = |key| records::line_field(&self.record, key).map(env::path);
        let work = path("WorkDir").unwrap_or_default();
        // Slurm leaves some of the patterns in a path unexpanded here.
        let beside = path("StdOut").and_then(|output| Some(work.join(output.parent()?)));
        let usable = beside.filter(|folder| !folder.starts_with("/dev") && folder.is_dir());
        usable
            .unwrap_or(work)
            .join(format!("slurm-{}.vllm", self.array_task().unwrap_or(self.id.to_string())))
    }
}

/// The names under which Slurm reaches `node`, best first.
pub fn node_addresses(node: &str) -> Result<Vec<String>> {
    let record = query("scontrol", &["--oneliner", "show", "node", node])?.answer()?;
    let known =
        ["NodeAddr", "NodeHostName"].into_iter().filter_map(|key| records::field(&record, key));
    Ok(known.chain([node]).map(String::from).collect())
}

/// The year and month of Slurm's release.
pub fn release() -> Result<(u32, u32)> {
    let output = query("srun", &["--version"])?.answer()?;
    let mut numbers =
        output.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok());
    numbers.next().zip(numbers.next()).context("`srun --version` printed no version")
}

/// The environment for a step of ours, which must inherit none of the job's own settings for steps.
pub fn step_environment() -> env::Environment {
    const INHERITED: &[&str] = &[
        "NTASKS",
        "NPROCS",
        "CPUS_PER_",
        "TRES_",
        "GPUS",
        "GPU_",
        "GRES",
        "STEP_GRES",
        "MEM_PER_",
        "MEM_BIND",
        "CPU_BIND",
        "DISTRIBUTION",
        "HINT",
        "THREADS_PER_CORE",
        "EXACT",
        "EXCLUSIVE",
        "OVERCOMMIT",
        "LABELIO",
        "STDINMODE",
        "STDOUTMODE",
        "STDERRMODE",
        "NNODES",
        "JOB_NUM_NODES",
        "TASKS_PER_NODE",
        "TASK_PROLOG",
        "TASK_EPILOG",
        "PROLOG",
        "EPILOG",
        "TIMELIMIT",
        "SIGNAL",
        "BCAST",
        "HOSTFILE",
        "IMMEDIATE",
        "RESV_PORTS",
        "SPANK__SLURM_SPANK_OPTION_",
    ];
    let mut environment = env::current();
    env::remove_hooks(&mut environment);
    environment.retain(|name, _| {
        let of_slurm = name
            .strip_prefix("SLURM_")
            .is_some_and(|rest| INHERITED.iter().any(|start| rest.starts_with(start)));
        let for_steps =
            ["SRUN_", "PYXIS_", "_SLURM_SPANK_OPTION_"].iter().any(|start| name.starts_with(start));
        let for_this_node = ["TMPDIR", "BASH_ENV", "ENV", "LD_PRELOAD"].contains(&name.as_str())
            || slurm_vllm_plan::tasks::GPU_VARIABLES.contains(&name.as_str());
        !(of_slurm || for_steps || for_this_node || names::belongs_to_one_job(name))
    });
    // A site's OOMKillStep would end every node's engines for one's lack of memory.
    environment.insert("SLURM_OOM_KILL_STEP".into(), "0".into());
    environment
}

/// Whether a variable would tell a command for another job of this one. The rest of Slurm's say
/// how to reach the cluster, or are ours.
pub fn describes_own_job(name: &str) -> bool {
    let general = ["SLURM_CONF", "SLURM_JWT", "SLURM_SACK", "SLURM_OOM_", "SLURM_VLLM_"];
    name.starts_with("SLURM") && !general.iter().any(|start| name.starts_with(start))
}

/// `srun` for a step of ours.
pub fn own_step(job: u32) -> Result<Command> {
    let mut environment = step_environment();
    if own_job() != Some(job) {
        environment.retain(|name, _| !describes_own_job(name));
    }
    let mut command = env::command(&own_step_words(job)?, &environment);
    command.args([ALL_CPUS, "--chdir=/"]).stdin(Stdio::null());
    Ok(command)
}

/// Where Slurm binds no task anyway, srun remarks on this.
pub const ALL_CPUS: &str = "--cpu-bind=none";

/// The words that every step of ours begins with.
pub fn own_step_words(job: u32) -> Result<Vec<String>> {
    let own = [
        "--overlap",
        "--ntasks-per-node=1",
        "--mem=0",
        "--mpi=none",
        "--export=ALL",
        "--input=none",
    ];
    let start = [text::from_os(program("srun")?), format!("--jobid={job}")];
    Ok(start.into_iter().chain(own.map(String::from)).collect())
}

/// `srun` for a small step of ours on one node of a job.
pub fn step_on(job: u32, node: &str) -> Result<Command> {
    let mut step = own_step(job)?;
    step.args(["--nodes=1", "--ntasks=1", "--gres=none", "--quiet", "--nodelist", node]);
    Ok(step)
}

/// Runs this program on one node of a job. It prints its answer, or the cause of its failure, on
/// standard output.
pub fn run_on(job: u32, node: &str, args: &[&str]) -> Result<String> {
    let (mut step, began) = (step_on(job, node)?, Instant::now());
    let output = step.arg(crate::host::os::own_path()?).args(args).output()?;
    log_exit(
        &format!("srun --nodelist {node} slurm-vllm {}", args.join(" ")),
        output.status,
        began,
    );
    if !output.status.success() {
        // With nothing there, the step did not start, and srun says why.
        let said = if output.stdout.is_empty() { &output.stderr } else { &output.stdout };
        bail!("{}", text::from_bytes(said.trim_ascii()));
    }
    Ok(text::from_bytes(output.stdout.trim_ascii()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_keeps_its_cause_whatever_is_said_around_it() {
        let cause_of = |said| {
            let error = anyhow::anyhow!(Failure::of("scontrol show job 7", said));
            cause(&error.context("cannot plan"))
        };
        let unknown = "slurm_load_jobs error: Invalid job id specified";
        assert_eq!(cause_of(unknown), Some(Cause::UnknownJob));
        assert_eq!(cause_of("Unable to contact slurm controller"), Some(Cause::ControllerAway));
        assert_eq!(cause_of("Access/permission denied"), Some(Cause::Other));
        assert_eq!(cause(&anyhow::anyhow!(unknown)), None);
    }
}
