//! Sizes a job for the plugin, then becomes the Slurm command again with the added flags, so that
//! Slurm's own checks and the site's filters see the final request.

use crate::call::Call;
use crate::cli::{text_of, texts_of};
use crate::os::{self, env};
use crate::site::Site;
use crate::{model, slurm, wrapper};
use anyhow::{Context, Result, bail, ensure};
use clap::ArgMatches;
use slurm_vllm_model::Location;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::sizing::{self, Ask, Hints, Sized};
use slurm_vllm_plan::slurm::command_line::{self, CommandLine};
use slurm_vllm_plan::slurm::records::{Node, Partition};
use slurm_vllm_plan::slurm::{CONTAINER, HETEROGENEOUS, uses_container};
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::io::Seek;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;

/// Slurm's own ceiling on a script.
const MAX_SCRIPT: u64 = 512 << 20;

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
    let script =
        if client == "sbatch" { batch_script(&line, operands)? } else { operands.join(" ") };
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

    let sized = if matches.get_flag("unreadable") || current.contains_key("clusters") {
        let summary = "this job cannot be sized from here; ask for its nodes and GPUs yourself, with --nodes and --gres".into();
        Sized { flags: Vec::new(), summary: Some(summary), script_shape: None }
    } else {
        let ask = Ask::new(&current, &line.typed)?;
        let partitions = partitions(&ask, &site, &slurm_bin)?;
        let hints = Hints::read(&options.args.as_ref().map_or(script, |args| args.join(" ")));
        let sized = sizing::size(&options, &hints, &ask, &partitions, site.policy())?;
        let memory = partitions
            .iter()
            .map(|partition| site.partitions.get(&partition.name)?.gpu_memory)
            .max()
            .flatten();
        check_model(&options, memory)?;
        sized
    };
    sized.summary.iter().for_each(|summary| crate::say(summary));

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
        std::mem::forget(wrapper::Hooks::install(&site, &mut environment)?);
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

fn partitions(ask: &Ask, site: &Site, slurm_bin: &str) -> Result<Vec<Partition>> {
    let scontrol = env::which("scontrol", Some(slurm_bin)).map_or("scontrol".into(), text::from_os);
    let listing = slurm::query(&scontrol, &["--oneliner", "--all", "show", "partition"])?;
    let config = slurm::query(&scontrol, &["show", "config"])?.answer()?;
    let all =
        listing.answer()?.lines().filter_map(|line| Partition::parse(line, &config)).collect();
    let mut partitions = sizing::partitions_for(ask, all)?;
    for partition in partitions.iter_mut().filter(|partition| !partition.hosts.is_empty()) {
        let nodes =
            slurm::query(&scontrol, &["--oneliner", "--all", "show", "node", &partition.hosts])?
                .answer()?;
        partition.nodes = nodes.lines().filter_map(Node::parse).collect();
        partition.max_gpus_per_node =
            site.partitions.get(&partition.name).and_then(|settings| settings.gpus).map(u32::from);
    }
    Ok(partitions)
}

/// Only a managed service's model is known before the job runs.
fn check_model(options: &Options, gpu_memory_bytes: Option<u64>) -> Result<()> {
    let Some(name) = &options.model else {
        return Ok(());
    };
    let call = match Call::from_options(options, &[]) {
        Ok(call) => call,
        Err(error) => {
            crate::say(&format!("warning: {error:#}"));
            return Ok(());
        }
    };
    let request = call.request(options)?;
    let location = model::locate(&call);
    if let Location::Missing(reason) = &location {
        // The compute nodes may have storage that this host does not.
        let parent_is_here = call.host_path(name).parent().is_some_and(|parent| parent.exists());
        ensure!(model::is_path(name) && !parent_is_here, "{reason}");
        crate::say(&format!("warning: {reason} (unless only the compute nodes have it)"));
    }
    if let Some(found) = model::read(&call, &location) {
        let group = model::largest_group(&request);
        model::check(&found, &request, group, gpu_memory_bytes)?
            .iter()
            .for_each(|warning| crate::say(warning));
    }
    Ok(())
}
