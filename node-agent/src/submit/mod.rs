//! Sizes a job for the plugin, then becomes the Slurm command again with the added flags, so that
//! Slurm's own checks and the site's filters see the final request.

use crate::cli::arguments::{text_of, texts_of};
use crate::host::hooks::Hooks;
use crate::host::os::{self, env};
use crate::host::site::Site;
use crate::host::slurm;
use crate::invocation::call::Call;
use crate::invocation::model;
use anyhow::{Context, Result, bail, ensure};
use clap::ArgMatches;
use slurm_vllm_model::Location;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::sizing::{self, Ask, Hints, Surroundings};
use slurm_vllm_plan::slurm::command_line::{self, CommandLine};
use slurm_vllm_plan::slurm::records::{Node, Partition};
use slurm_vllm_plan::slurm::{CONTAINER, HETEROGENEOUS, uses_container};
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::io::Seek;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

/// Slurm's own ceiling on a script.
const MAX_SCRIPT: u64 = 512 << 20;
/// For a script's child scripts and configuration files.
const MAX_FILE: u64 = 1 << 20;
/// How long a submission waits to learn of the nodes.
const PATIENCE: Duration = Duration::from_secs(30);

pub fn run(matches: &ArgMatches) -> Result<i32> {
    let (client, program) = (
        text_of(matches, "client").unwrap_or_default(),
        text_of(matches, "program").unwrap_or_default(),
    );
    let words = texts_of(matches, "words");
    let (name, arguments) = words.split_first().context("there is no command")?;
    let line = command_line::scan(arguments, matches.get_one("option-words").copied());
    let current = texts_of(matches, "current");
    let current: BTreeMap<String, String> = current
        .iter()
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    let mut options = Options::decode(&env::get(names::OPTIONS).unwrap_or_default())?;
    let site = Site::load()?;
    site.complete(&mut options);
    let slurm_bin = env::path(&program).parent().map(text::from_os).unwrap_or_default();

    let operands = &arguments[line.operand.unwrap_or(arguments.len())..];
    let script = if client == "sbatch" {
        batch_script(&line, operands)?
    } else {
        shell_words::join(operands)
    };
    let is_heterogeneous = match client.as_str() {
        "sbatch" => {
            operands.first().is_some_and(|word| word == ":")
                || has_directive(&script, &["hetjob", "packjob"])
        }
        _ => operands.iter().any(|word| word == ":"),
    };
    ensure!(!is_heterogeneous, HETEROGENEOUS);
    let typed_container =
        uses_container(&arguments[..line.operand.unwrap_or(arguments.len())], env::get)
            || current.contains_key("container");
    ensure!(
        client != "sbatch"
            || !(typed_container
                || has_directive(&script, &["--container-image", "--container-name"])),
        CONTAINER
    );
    ensure!(
        client != "salloc" || !options.starts_first(),
        "salloc has no script to start a service for; in its shell, run `slurm-vllm serve --model MODEL -- COMMAND`"
    );
    let has_tasks = |name: &str| line.typed.get(name).is_some_and(|tasks| tasks != "1");
    ensure!(
        client != "srun"
            || !options.starts_first()
            || !(has_tasks("ntasks") || has_tasks("ntasks-per-node")),
        "a service that starts first runs its command once; use sbatch, and call srun from the script"
    );

    let here = std::env::current_dir().unwrap_or_default();
    let folder = current.get("chdir").map_or(here.clone(), |folder| here.join(env::path(folder)));
    let mut variables =
        Surroundings::exported(env::current(), current.get("export").map(String::as_str));
    variables.insert("SLURM_SUBMIT_DIR".into(), text::from_os(&here));
    let surroundings = Surroundings {
        folder: text::from_os(&folder),
        variables,
        arguments: operands.iter().skip(1).cloned().collect(),
        read: &|path| Some(text::from_bytes(&os::read_limited(&env::path(path), MAX_FILE).ok()?)),
    };
    let hints = Hints::read_in(&script, &options, &surroundings);
    let mut ask = Ask::new(&current, &line.typed)?;
    ask.is_interactive = client != "sbatch";
    let policy = site.policy();
    let seen = if matches.get_flag("unreadable") {
        Err("this Slurm does not show a plugin the job's options".into())
    } else if current.contains_key("clusters") {
        Err("it is for another cluster".into())
    } else {
        partitions(&ask, &site, &slurm_bin)?
    };
    let sized = match &seen {
        Ok(partitions) => sizing::size(&options, &hints, &ask, partitions, policy)?,
        Err(cause) => sizing::unsized_job(&options, &hints, &ask, policy, cause),
    };
    // Another cluster has files of its own.
    if !current.contains_key("clusters") {
        let memory = |partition: &Partition| site.partitions.get(&partition.name)?.gpu_memory;
        check_model(&options, &folder, seen.iter().flatten().filter_map(memory).max())?;
    }
    sized.summary.iter().for_each(|summary| crate::host::say(summary));
    sized.warnings.iter().for_each(|warning| crate::host::say(&format!("warning: {warning}")));

    let mut environment = env::current();
    environment.insert(names::SIZED.into(), std::process::id().to_string());
    environment.insert(names::SLURM_BIN.into(), slurm_bin);
    environment.extend(
        sized
            .script_shape
            .filter(|_| client == "sbatch")
            .map(|shape| (names::SCRIPT_SHAPE.into(), shape.to_string())),
    );
    let filled_cpus = sized.flags.iter().find_map(|flag| flag.strip_prefix("--cpus-per-task="));
    if let (Some(cpus), false) = (filled_cpus, current.contains_key("cpus-per-task")) {
        environment.insert(names::FILLED_CPUS.into(), cpus.into());
    }
    if client == "salloc" {
        // Its shell runs here, where no task is wrapped. The plugin removes them when salloc ends.
        std::mem::forget(Hooks::install(&site, &mut environment)?);
    } else {
        environment.remove(names::OPTIONS);
    }
    let mut again = env::command(
        &[std::slice::from_ref(&program), &sized.flags[..], arguments].concat(),
        &environment,
    );
    Err(again.arg0(text::to_os(name)).exec()).with_context(|| format!("cannot run {program}"))
}

fn has_directive(script: &str, words: &[&str]) -> bool {
    let directives = script.lines().filter_map(|line| line.strip_prefix("#SBATCH"));
    directives
        .flat_map(|line| line.split([' ', '\t', '=']))
        .any(|word| words.contains(&word.to_ascii_lowercase().as_str()))
}

/// The script's text, left so that sbatch can read it a second time.
fn batch_script(line: &CommandLine, operands: &[String]) -> Result<String> {
    if let Some(wrapped) = line.typed.get("wrap") {
        return Ok(wrapped.clone());
    }
    let path = match operands.first() {
        Some(path) if path.contains('/') || env::path(path).exists() => env::path(path),
        Some(name) => env::which(name, env::get("PATH").as_deref()).unwrap_or_default(),
        None => {
            let _ = std::fs::File::from(std::io::stdin().as_fd().try_clone_to_owned()?).rewind();
            "/dev/stdin".into()
        }
    };
    match os::read_limited(&path, MAX_SCRIPT) {
        Ok(bytes) => Ok(text::from_bytes(&bytes)),
        Err(_) if path.exists() => bail!(
            "the script can be read only once from here, and sizing needs it twice; save it to a file, and submit that"
        ),
        Err(_) => Ok(String::new()),
    }
}

/// The job's partitions with their nodes, or why this user cannot see them now.
fn partitions(ask: &Ask, site: &Site, slurm_bin: &str) -> Result<Result<Vec<Partition>, String>> {
    let scontrol = env::which("scontrol", Some(slurm_bin)).map_or("scontrol".into(), text::from_os);
    let listed = show(&scontrol, &["partition"]).and_then(|listing| {
        let config = show(&scontrol, &["config"])?;
        let all: Vec<_> =
            listing.lines().filter_map(|line| Partition::parse(line, &config)).collect();
        if all.is_empty() { Err("scontrol shows no partitions".into()) } else { Ok(all) }
    });
    let mut partitions = match listed {
        Ok(all) => sizing::partitions_for(ask, all)?,
        Err(cause) => return Ok(Err(cause)),
    };
    for partition in partitions.iter_mut().filter(|partition| !partition.hosts.is_empty()) {
        partition.nodes = match show(&scontrol, &["node", &partition.hosts]) {
            Ok(nodes) => nodes.lines().filter_map(Node::parse).collect(),
            Err(cause) => return Ok(Err(cause)),
        };
        if partition.nodes.is_empty() {
            return Ok(Err(format!("scontrol shows no nodes of {}", partition.name)));
        }
        partition.max_gpus_per_node =
            site.partitions.get(&partition.name).and_then(|settings| settings.gpus).map(u32::from);
    }
    Ok(Ok(partitions))
}

/// What `scontrol show` prints, or one line on why it does not.
fn show(scontrol: &str, what: &[&str]) -> Result<String, String> {
    let query = slurm::query(scontrol, &[&["--oneliner", "--all", "show"], what].concat());
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(query.and_then(slurm::Query::answer)));
    match receiver.recv_timeout(PATIENCE) {
        Ok(answer) => answer.map_err(|error| format!("{error:#}").replace('\n', "; ")),
        Err(_) => Err(format!("scontrol gave no answer in {} s", PATIENCE.as_secs())),
    }
}

/// Only a managed service's model is known before the job runs.
fn check_model(options: &Options, folder: &Path, gpu_memory_bytes: Option<u64>) -> Result<()> {
    let Some(name) = &options.model else {
        return Ok(());
    };
    let mut call = match Call::from_options(options, &[]) {
        Ok(call) => call,
        Err(error) => {
            crate::host::say(&format!("warning: {error:#}"));
            return Ok(());
        }
    };
    call.cwd = folder.into();
    let request = call.request(options)?;
    // The job puts its own numbers in.
    if ["%a", "%A", "%j"].iter().any(|pattern| name.contains(pattern)) {
        return Ok(());
    }
    let location = model::locate(&call);
    if let Location::Missing(reason) = &location {
        // The compute nodes may have storage that this host does not.
        let parent_is_here = call.host_path(name).parent().is_some_and(|parent| parent.exists());
        ensure!(model::is_path(name) && !parent_is_here, "{reason}");
        crate::host::say(&format!("warning: {reason} (unless only the compute nodes have it)"));
    }
    if let Some(found) = model::read(&call, &location) {
        model::check_unplanned(&found, &request, gpu_memory_bytes)?
            .iter()
            .for_each(|warning| crate::host::say(warning));
    }
    Ok(())
}
