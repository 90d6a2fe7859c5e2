//! Has the hooks carried into the container of a pyxis step, with the plugin and without it.

use crate::host::os;
use crate::host::os::env::{self, Environment};
use crate::host::site::Site;
use crate::invocation::container::{carry, relay};
use anyhow::{Context, Result};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::runtime::{Start, pyxis};
use slurm_vllm_plan::submission::command_line::{self, Boundary, CommandLine};
use slurm_vllm_plan::submission::container::{self, Hooked};
use slurm_vllm_plan::submission::{Client, step};
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::{names, text};
use std::os::unix::process::CommandExt;

/// The words to put between srun's options and its command. `start` is the step's container, and
/// `options` are all of ours that hold for the step.
pub fn words(
    start: Vec<String>,
    line: &CommandLine,
    command: &[String],
    options: &Options,
    environment: &mut Environment,
) -> Result<Vec<String>> {
    let start = with_first_start(start);
    let hooked = container::hooked(line, ServerCommand::of_task(command).is_some());
    let has_options = !Options::default().over(options)?.is_empty();
    let Some(tasks) = hooked.filter(|_| has_options && !command.is_empty()) else {
        return Ok(Vec::new());
    };

    let mut outside = environment.clone();
    step::enter(&mut outside, line);
    outside.insert(names::OPTIONS.into(), options.encode());
    let address = relay::start_for_step(&start, &outside, &Site::load()?)?;
    let exports_all =
        line.typed.get("export").is_none_or(|list| list.to_uppercase().starts_with("ALL"));
    let mut restored = environment.clone();
    restored.retain(|name, _| match name.as_str() {
        // The step's name, below, replaces the job's.
        "SLURM_JOB_NAME" => !line.has("job-name"),
        name => exports_all && !container::is_plain_name(name),
    });
    let (offline, files): (Vec<_>, Vec<_>) =
        carry::files().into_iter().partition(|(name, _)| name.contains('/'));
    environment.insert(names::ENTER.into(), container::step_code(tasks, &files, &restored));
    environment.insert(names::ENTER_OFFLINE.into(), container::offline_code(&offline));
    environment.insert(names::RELAY.into(), address);

    // Slurm would name the step after `sh`, and end the first task when the others have ended.
    let keeps_name = line.has("job-name")
        || !environment.contains_key("SLURM_JOB_ID") && environment.contains_key("SLURM_JOB_NAME")
        || ["output", "error"]
            .iter()
            .any(|it| line.typed.get(it).is_some_and(|it| it.contains("%x")));
    let name = (!keeps_name).then(|| format!("--job-name={}", text::base_name(&command[0])));
    let wait = (tasks == Hooked::FirstOnly && !line.has("wait")).then(|| "--wait=0".into());
    Ok(name.into_iter().chain(wait).chain(container::step_words()).collect())
}

/// A later step names a container and nothing more. Its copies need the first step's options.
fn with_first_start(words: Vec<String>) -> Vec<String> {
    let Some((start, hooks)) = Start::read(&words).zip(env::get(names::HOOKS)) else {
        return words;
    };
    let Some(name) = pyxis::name(&start) else { return words };
    let file = env::path(&hooks).join(format!("pyxis-{}.json", os::hex(name.as_bytes())));
    if start.has("container-image") {
        let _ = os::replace_file(&file, &crate::channel::encode(&words), Some(0o600));
        return words;
    }
    let first =
        std::fs::read(file).ok().and_then(|it| serde_json::from_slice::<Vec<String>>(&it).ok());
    let first = first.and_then(|first| Start::read(&first)).map(|first| first.options);
    let missing = first.into_iter().flatten().filter(|option| !start.has(&option.name));
    words.iter().cloned().chain(missing.map(|option| option.word())).collect()
}

/// For the plugin: becomes `program`, srun, again. Slurm took `option_words` of the words after its
/// name for options.
pub fn enter(program: &str, option_words: &str, all: &[String]) -> Result<i32> {
    let (name, arguments) = all.split_first().context("there is no command")?;
    let line = command_line::scan(Client::Srun, arguments, Boundary::Known(option_words.parse()?));
    let mut environment = env::current();
    let typed = Options::decode(&environment.remove(names::HANDOFF).unwrap_or_default())?;
    let options =
        typed.over(&Options::decode(environment.get(names::OPTIONS).map_or("", |it| it))?)?;
    let command = line.operands(arguments);
    let has_one_component = !arguments.contains(&":".into());
    let added = match container::start_of(&[&line], &environment).filter(|_| has_one_component) {
        Some(start) => words(start, &line, command, &options, &mut environment)?,
        None => Vec::new(),
    };
    environment.insert(names::ENTERED.into(), std::process::id().to_string());
    let own = arguments[..line.end].iter().filter(|word| *word != "--").cloned();
    let words = match added.is_empty() {
        true => [&[program.to_owned()], arguments].concat(),
        false => [program.to_owned()]
            .into_iter()
            .chain(own)
            .chain(added)
            .chain(command.to_vec())
            .collect(),
    };
    let error = env::command(&words, &environment).arg0(text::to_os(name)).exec();
    Err(error).with_context(|| format!("cannot run {program}"))
}
