//! Environments as text, byte for byte.

use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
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

pub fn path(text: &str) -> PathBuf {
    text::to_os(text).into()
}

/// Takes the hooks off their search paths, so that nothing started from here is caught.
pub fn remove_hooks(environment: &mut Environment) {
    let Some(hooks) = environment.get(names::HOOKS).cloned() else {
        return;
    };
    for name in names::HOOK_PATHS {
        let rest = environment.remove(name).and_then(|value| names::without_hooks(&value, &hooks));
        environment.extend(rest.map(|rest| (name.into(), rest)));
    }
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
