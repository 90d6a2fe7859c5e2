//! `slurm-vllm plan job.sh`: the job as it would be submitted, and the plan of each of its servers.

use super::nodes::{self, Nodes};
use super::{Subject, checked_software, describe};
use crate::cli::arguments::{self, CommandLine};
use crate::cli::{print, print_json};
use crate::host::say;
use crate::host::site::Site;
use crate::invocation::call::Call;
use crate::submit::rehearsal::{self, Grown, Rehearsal};
use anyhow::Result;
use clap::CommandFactory;
use serde_json::json;
use slurm_vllm_plan::service::Territory;
use slurm_vllm_plan::sizing::Foreseen;
use slurm_vllm_plan::submission::Client;
use slurm_vllm_plan::submission::command_line::{self, Boundary, Name};
use slurm_vllm_plan::text::count;
use slurm_vllm_plan::vllm::command::ServerCommand;

/// Takes sbatch's options out of the words after `plan`, so that `plan` can stand for `sbatch`.
pub fn take_slurm_options(words: &mut Vec<String>) -> Vec<String> {
    let program = CommandLine::command();
    let own = Vec::from_iter(
        program.find_subcommand("plan").into_iter().flat_map(|it| it.get_arguments()),
    );
    let (mut taken, mut at) = (Vec::new(), 0);
    while let Some(word) = words.get(at).filter(|word| word.starts_with('-') && *word != "--") {
        let name = word.trim_start_matches('-').split('=').next().unwrap_or_default();
        let name = name.strip_prefix("vllm-").filter(|name| *name != "version").unwrap_or(name);
        let line = command_line::scan(Client::Sbatch, &words[at..], Boundary::Earliest);
        match (own.iter().find(|it| it.get_long() == Some(name)), line.options.first()) {
            (Some(own), _) => {
                at += 1 + usize::from(own.get_action().takes_values() && !word.contains('='))
            }
            (None, Some(given)) if matches!(given.name, Name::Slurm(name) if name != "help") => {
                taken.extend(words.drain(at..at + given.words.end))
            }
            _ => at += 1,
        }
    }
    taken
}

pub fn is_named(words: &[String]) -> bool {
    words.first().is_some_and(|first| rehearsal::is_script(first))
        && ServerCommand::recognise(words).is_none()
}

/// With `given` nodes, the job is taken to have those, and Slurm is not asked.
pub fn run(
    arguments: &arguments::Plan,
    slurm_words: Vec<String>,
    given: Option<Nodes>,
    site: &Site,
) -> Result<i32> {
    let words = [
        slurm_words,
        arguments.options.as_slurm_words(),
        vec!["--".into()],
        arguments.words.clone(),
    ];
    let job = rehearsal::rehearse(&words.concat(), site, given.is_none())?;
    let show = |line: &str| if arguments.json { Ok(()) } else { print(line) };
    let grown = job.grown.as_ref().map(|it| vec![it.gpus_a_node; it.nodes as usize]);
    let nodes = given.or(grown.map(nodes::numbered));
    if let Some(Grown { sized, nodes, gpus_a_node }) = &job.grown {
        sized.summary.iter().try_for_each(|summary| show(summary))?;
        show(&format!("The job has {} of {}.", count(nodes, "node"), count(gpus_a_node, "GPU")))?;
        sized.warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
    } else if !job.has_options {
        show("The job has no --vllm option, so it runs as written.")?;
    }

    let mut subjects = Vec::new();
    if job.options.starts_first() {
        let mut call = Call::from_options(&job.options, &[])?;
        call.cwd.clone_from(&job.folder);
        subjects.push(subject(&job, call, None, &nodes));
    }
    for server in job.servers.iter().filter(|_| !job.options.starts_first()) {
        if !server.computed.is_empty() {
            say(&format!(
                "the script computes {}, so the plan goes without",
                server.computed.join(", ")
            ));
        }
        subjects.push(subject(&job, Call::foreseen(server)?, Some(server), &nodes));
    }
    if subjects.is_empty() {
        say(
            "warning: the script's text shows no `vllm serve`, `vllm run-batch` or `LLM(…)`; one that it starts in another way is still taken over",
        );
    }
    let mut services = Vec::new();
    for subject in subjects {
        if let Some(flag) = subject.call.flags.reason_to_pass().filter(|_| job.has_options) {
            show(&format!("\nA server has --{flag}, so it runs as written."))?;
        } else if job.has_options {
            show("")?;
            services.push(describe(subject, arguments, site)?);
            continue;
        }
        checked_software(&subject, arguments)?;
    }
    if arguments.json {
        let job = job.grown.map(|Grown { sized, nodes, gpus_a_node }| {
            json!({ "added": sized.flags, "nodes": nodes, "gpus_per_node": gpus_a_node, "warnings": sized.warnings })
        });
        print_json(&json!({ "job": job, "services": services }))?;
    }
    Ok(0)
}

fn subject(
    job: &Rehearsal,
    call: Call,
    server: Option<&Foreseen>,
    nodes: &Option<Nodes>,
) -> Subject {
    let names = |gpus: &Vec<u32>| Vec::from_iter(gpus.iter().map(u32::to_string));
    let shape = job.grown.as_ref().and_then(|grown| grown.sized.script_shape.as_ref());
    let own_gpus = shape.map(|shape| shape.gpus);
    let own = own_gpus.filter(|gpus| *gpus > 0).map(|gpus| Vec::from_iter(0..gpus));
    let territory = Territory {
        has_added_nodes: shape
            .zip(nodes.as_ref())
            .is_some_and(|(own, all)| (own.nodes as usize) < all.len()),
        own_gpus: own_gpus.map(|gpus| gpus as usize),
        visible: server.and_then(|server| server.pin.as_ref()).or(own.as_ref()).map(names),
        other_pins: Vec::from_iter(server.map(|server| names(&server.claimed))),
        ..Territory::default()
    };
    // Looking into a remote image would download it.
    let is_at_hand = server.is_none_or(|server| server.is_exact)
        && call.container.iter().all(|container| container.image().is_some());
    let (options, nodes) = (job.options.clone(), nodes.clone());
    Subject { call, options, nodes, territory, is_at_hand, is_in_script: true }
}

#[cfg(test)]
mod tests {
    use super::take_slurm_options;

    #[test]
    fn sbatchs_options_are_told_from_plans_own_and_from_the_scripts() {
        let line =
            "-p gpu --args -tp --json --vllm-tp 2 -N2 --nodes 0-1 --tpp --exclusive job.sh -N4";
        let mut words = Vec::from_iter(line.split(' ').map(String::from));
        assert_eq!(take_slurm_options(&mut words).join(" "), "-p gpu -N2 --exclusive");
        assert_eq!(words.join(" "), "--args -tp --json --vllm-tp 2 --nodes 0-1 --tpp job.sh -N4");
    }
}
