//! Runs Slurm's commands.

use crate::os::env;
use anyhow::{Context, Result, bail};
use slurm_vllm_plan::slurm::records::{self, Holding};
use slurm_vllm_plan::{names, text};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

/// A Slurm command: on `PATH`, or where it was at submission if the script has changed that.
pub fn program(name: &str) -> Result<PathBuf> {
    let search =
        [env::get("PATH"), env::get(names::SLURM_BIN), Some("/usr/bin:/usr/local/bin".into())];
    let found = search.iter().flatten().find_map(|search| env::which(name, Some(search)));
    found.with_context(|| {
        format!("{name} is not on PATH; run this on a host that has Slurm's commands")
    })
}

/// A command that runs while the caller starts others.
pub struct Query(String, Child);

pub fn query(name: &str, args: &[&str]) -> Result<Query> {
    let mut command = Command::new(program(name)?);
    // These would change what is shown, or how.
    for (variable, _) in env::current() {
        if ["SCONTROL_", "SQUEUE_", "SINFO_"].iter().any(|prefix| variable.starts_with(prefix)) {
            command.env_remove(variable);
        }
    }
    command.args(args).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let shown = format!("{name} {}", args.join(" "));
    let child = command.spawn().with_context(|| format!("cannot run `{shown}`"))?;
    Ok(Query(shown, child))
}

impl Query {
    pub fn answer(self) -> Result<String> {
        let output = self.1.wait_with_output()?;
        if !output.status.success() {
            let said = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
            bail!("`{}` failed: {}", self.0, text::from_bytes(said.trim_ascii()));
        }
        Ok(text::from_bytes(&output.stdout))
    }
}

/// The job that this process runs in.
pub fn own_job() -> Option<u32> {
    env::get("SLURM_JOB_ID")?.parse().ok()
}

/// What `scontrol` says of one job.
pub struct Job {
    pub id: u32,
    record: String,
}

impl Job {
    /// `id` may also name an array's element, as `123_4`.
    pub fn show(id: &str) -> Result<Self> {
        let output = query("scontrol", &["--details", "show", "job", id])?.answer()?;
        let record = records::job_record(&output, id).unwrap_or(&output).to_owned();
        let number = records::field(&record, "JobId").and_then(|id| id.parse().ok());
        Ok(Self { id: number.with_context(|| format!("Slurm knows no job {id}"))?, record })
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

    /// `slurm-JOB.vllm` beside the job's output, or in its working directory.
    pub fn default_log_dir(&self) -> PathBuf {
        let path = |key| records::line_field(&self.record, key).map(env::path);
        let work = path("WorkDir").unwrap_or_default();
        // Slurm leaves some of the patterns in a path unexpanded here.
        let beside = path("StdOut").and_then(|output| Some(work.join(output.parent()?)));
        let usable = beside.filter(|folder| !folder.starts_with("/dev") && folder.is_dir());
        usable.unwrap_or(work).join(format!("slurm-{}.vllm", self.id))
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

/// `srun` for a step of ours, which must inherit none of the job's own settings for steps.
pub fn own_step(job: u32) -> Result<Command> {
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
    let mut command = env::command(&[text::from_os(program("srun")?)], &environment);
    command.arg(format!("--jobid={job}"));
    command.args(["--overlap", "--ntasks-per-node=1", "--mem=0", "--cpu-bind=none", "--mpi=none"]);
    command.args(["--export=ALL", "--input=none", "--chdir=/"]).stdin(Stdio::null());
    Ok(command)
}

/// Runs this program on one node of a job, and returns what it prints.
pub fn run_on(job: u32, node: &str, args: &[&str]) -> Result<String> {
    let mut step = own_step(job)?;
    step.args(["--nodes=1", "--ntasks=1", "--gres=none", "--quiet", "--nodelist", node]);
    let output = step.arg(crate::os::own_path()?).args(args).output()?;
    if !output.status.success() {
        let said = text::from_bytes(&output.stderr);
        let ours = said.lines().find_map(|line| line.strip_prefix("slurm-vllm: error: "));
        bail!("{}", ours.unwrap_or(said.trim()));
    }
    Ok(text::from_bytes(output.stdout.trim_ascii()))
}
