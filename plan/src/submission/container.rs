//! The pyxis container that a Slurm command asks for, and how the hooks get into that of a step.

use super::command_line::{CommandLine, Name};
use crate::names;
use crate::runtime::pyxis::{PROGRAM, SWITCHES, WITH_VALUE, options};
use crate::runtime::{Environment, Hook, Opt, Start, has};

/// The variables in which Slurm carries an option. srun reads the first.
pub fn carriers(option: &str) -> [String; 2] {
    let name = format!("_SLURM_SPANK_OPTION_pyxis_{}", option.replace('-', "_"));
    [format!("SLURM_SPANK_{name}"), name]
}

/// Whether a variable gives pyxis an option.
pub fn is_variable(name: &str) -> bool {
    name.starts_with("PYXIS_CONTAINER_") || name.contains("_SLURM_SPANK_OPTION_pyxis_")
}

/// An option as pyxis's own variable gives it. A switch is set to a truth value.
fn by_variable(name: &'static str, environment: &Environment) -> Option<Opt> {
    let value = environment.get(&format!("PYXIS_{}", name.replace('-', "_").to_uppercase()))?;
    let name = match (name, has("1 true yes y on", &value.to_lowercase())) {
        (_, _) if has(WITH_VALUE, name) => {
            return Some(Opt { name: name.into(), value: Some(value.clone()) });
        }
        (_, true) => name.into(),
        ("container-writable", false) => "container-readonly".into(),
        ("container-readonly", false) => "container-writable".into(),
        (_, false) => Some(format!("no-{name}")).filter(|opposite| has(SWITCHES, opposite))?,
    };
    Some(Opt { name, value: None })
}

/// The container that a Slurm command asks for, if any. A later line wins over an earlier one.
pub fn start_of(lines: &[&CommandLine], environment: &Environment) -> Option<Vec<String>> {
    let given = |name: &str, value: Option<&String>| Opt {
        name: name.into(),
        value: value.filter(|_| has(WITH_VALUE, name)).cloned(),
    };
    let carried = options().filter_map(|name| {
        let value = carriers(name).iter().find_map(|carrier| environment.get(carrier))?;
        Some(given(name, Some(value)))
    });
    let typed = lines.iter().flat_map(|line| &line.options).filter_map(|it| match it.name {
        Name::Slurm(name) if options().any(|own| own == name) => {
            Some(given(name, it.value.as_ref()))
        }
        _ => None,
    });
    let mut all: Vec<Opt> = Vec::new();
    for option in
        options().filter_map(|it| by_variable(it, environment)).chain(carried).chain(typed)
    {
        all.retain(|earlier| earlier.name != option.name);
        all.push(option);
    }
    let words = Vec::from_iter([PROGRAM.into()].into_iter().chain(all.iter().map(Opt::word)));
    Start::read(&words).map(|_| words)
}

/// Which of a step's tasks may start a service. They are those that a wrapper would run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hooked {
    /// The only task, if there is only one. Only the node knows.
    IfAlone,
    /// The first, which has the terminal.
    First,
    /// The first, and the others end at once: the command is a server.
    FirstOnly,
}

/// `None` if the step surely has several tasks, which then run as they are written.
pub fn hooked(line: &CommandLine, serves: bool) -> Option<Hooked> {
    let is_several = |name: &str| {
        let least = line.typed.get(name).and_then(|count| count.split('-').next()?.parse().ok());
        least.is_some_and(|least: u32| least > 1)
    };
    match (serves, line.has("pty")) {
        _ if line.has("multi-prog") || line.has("bcast") => None,
        (true, _) => Some(Hooked::FirstOnly),
        (_, true) => Some(Hooked::First),
        _ if ["ntasks", "nodes", "ntasks-per-node"].into_iter().any(is_several) => None,
        _ => Some(Hooked::IfAlone),
    }
}

/// Enroot gives each container an empty file system in memory here. Scripts bind `/tmp` elsewhere.
const STEP_FOLDER: &str = "/var/lock";

/// The words before a step's command. pyxis itself needs `sh` in the image.
pub fn step_words() -> Vec<String> {
    ["sh", "-c", &format!("eval \"${}\"", names::ENTER), "sh"].map(String::from).into()
}

/// What those words run: it writes the hooks' `files`, which no mount can bring to a node that is
/// not known yet, and becomes the command. It uses nothing but the shell. `restored` are variables
/// to give back: srun or `sh` has changed them, or dropped them as it does bash's functions.
pub fn step_code(tasks: Hooked, files: &[(&str, &[u8])], restored: &Environment) -> String {
    let test = match tasks {
        Hooked::IfAlone => "[ \"$SLURM_STEP_NUM_TASKS\" = 1 ]",
        Hooked::First => "[ \"$SLURM_PROCID\" = 0 ]",
        Hooked::FirstOnly => "{ [ \"$SLURM_PROCID\" = 0 ] || exit 0; }",
    };
    let hook = |has_library| Hook { has_library, ..Hook::default() };
    let (with, without) = (hook(true).exports(STEP_FOLDER), hook(false).exports(STEP_FOLDER));
    let complaints = format!("$(LD_PRELOAD={STEP_FOLDER}/catch.so sh -c : 2>&1)");
    let words =
        restored.iter().map(|(name, value)| (is_plain_name(name), format!("{name}={value}")));
    let (plain, odd): (Vec<_>, Vec<_>) = words.partition(|(is_plain, _)| *is_plain);
    let after = |verb: &str, words: Vec<(bool, String)>| match words.is_empty() {
        true => String::new(),
        false => format!("{verb} {}", shell_words::join(words.iter().map(|(_, word)| word))),
    };
    let (export, env, write) = (after("export", plain), after("env", odd), writing(files));
    format!(
        "{export}\n\
         if {test}{write}; then\neval \"${offline}\"\nif [ -z \"{complaints}\" ]; then\n{with}else\n{without}fi\nfi\n\
         unset {} {offline}\nexec {env} \"$@\"",
        names::ENTER,
        offline = names::ENTER_OFFLINE,
    )
}

/// What that code runs for the files of offline work, which lie in one folder. Linux limits the
/// size of a variable, so they have their own.
pub fn offline_code(files: &[(&str, &[u8])]) -> String {
    let folder = files.first().and_then(|(name, _)| name.split('/').next()).unwrap_or_default();
    format!("mkdir -p {STEP_FOLDER}/{folder} 2>/dev/null{}", writing(files))
}

/// Commands that each start with `&&`. Steps that share a container share the files, so none is
/// written twice.
fn writing(files: &[(&str, &[u8])]) -> String {
    let escape = |byte: &u8| match byte {
        b'\'' | b'\\' | b'%' | b'-' | 0..32 | 127.. => format!("\\{byte:03o}"),
        _ => char::from(*byte).into(),
    };
    let write = |(name, bytes): &(&str, &[u8])| {
        let (path, bytes) =
            (format!("{STEP_FOLDER}/{name}"), String::from_iter(bytes.iter().map(escape)));
        format!(" && {{ (set -C; printf '{bytes}' >{path}) 2>/dev/null; [ -O {path} ]; }}")
    };
    files.iter().map(write).collect()
}

/// Whether `sh` can have a variable of that name.
pub fn is_plain_name(name: &str) -> bool {
    name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
        && !name.starts_with(|it: char| it.is_ascii_digit())
}
