//! Environments as text, byte for byte.

pub use slurm_vllm_plan::names::remove_hooks;
use slurm_vllm_plan::text;
use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub type Environment = BTreeMap<String, String>;

pub fn current() -> Environment {
    std::env::vars_os().map(|(name, value)| (text::from_os(name), text::from_os(value))).collect()
}

/// A variable that is set and not empty.
pub fn get(name: &str) -> Option<String> {
    std::env::var_os(name).map(text::from_os).filter(|value| !value.is_empty())
}

/// Puts `entry` first on a search path.
pub fn prepend(environment: &mut Environment, name: &str, entry: String) {
    let rest = environment.get(name).filter(|rest| !rest.is_empty());
    environment.insert(name.into(), rest.map_or(entry.clone(), |rest| format!("{entry}:{rest}")));
}

pub fn path(text: &str) -> PathBuf {
    text::to_os(text).into()
}

/// A command with exactly these words and this environment.
pub fn command(words: &[String], environment: &Environment) -> Command {
    let mut command = Command::new(text::to_os(words.first().map_or("", String::as_str)));
    command.args(words.iter().skip(1).map(|word| text::to_os(word)));
    command
        .env_clear()
        .envs(environment.iter().map(|(name, value)| (text::to_os(name), text::to_os(value))));
    command
}

/// The same, with the program looked up as Slurm does: on its `PATH`, then in the working directory.
pub fn task_command(words: &[String], environment: &Environment) -> Command {
    let search = format!("{}:.", environment.get("PATH").map_or("/usr/bin:/bin", String::as_str));
    let found = which(&words[0], Some(&search)).map_or(words[0].clone(), text::from_os);
    let mut command = command(&[&[found], &words[1..]].concat(), environment);
    command.arg0(text::to_os(&words[0]));
    command
}

/// The file that running `program` would start, given the value of `PATH`.
pub fn which(program: &str, search: Option<&str>) -> Option<PathBuf> {
    let runnable = |file: &Path| {
        file.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if program.contains('/') {
        return Some(path(program)).filter(|file| runnable(file));
    }
    let folders = search.unwrap_or("/usr/bin:/bin").split(':');
    folders.map(|folder| path(folder).join(path(program))).find(|file| runnable(file))
}
