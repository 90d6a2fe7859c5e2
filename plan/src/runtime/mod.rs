//! Container runtimes. Each is one module that says how to recognise a container's start, how to
//! carry our hook into it, and how to start another copy of it.

mod apptainer;
mod charliecloud;
mod podman;
pub mod pyxis;
mod shifter;
mod start;

pub use start::{Opt, Start};

use crate::names;
use std::collections::BTreeMap;

pub type Environment = BTreeMap<String, String>;

pub const ALL: [&dyn Runtime; 5] = [
    &apptainer::Apptainer,
    &charliecloud::Charliecloud,
    &podman::Podman,
    &pyxis::Pyxis,
    &shifter::Shifter,
];

/// How a runtime's command line is written. Lists have spaces between their entries.
pub struct Grammar {
    /// What messages call it.
    pub name: &'static str,
    /// The preload hook must hand each of them over; see `node-agent/tests/hooks.rs`.
    pub programs: &'static str,
    /// The words that start a container. None, if the program does nothing else.
    pub verbs: &'static [&'static [&'static str]],
    /// The options whose value may be the next word. One with a letter is written `L=name`.
    pub with_value: &'static str,
    pub switches: &'static str,
    pub image: Image,
    /// The options, and the variables, that list binds as `SOURCE[:TARGET[:FLAGS]]`.
    pub binds: &'static str,
    pub bind_variables: &'static str,
    /// What stands between two binds in one value.
    pub bind_separator: char,
}

/// Where a command line names its image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Image {
    AfterOptions,
    /// Options may follow it, up to `--`.
    AmongOptions,
    InOption(&'static str),
}

pub trait Runtime: Sync {
    fn grammar(&self) -> &'static Grammar;

    /// What makes the hook work inside, and changes nothing else.
    fn carry_in(&self, start: &Start, hook: &Hook, host: &Environment) -> Carried;

    /// The words that run `command` in a new container like this one. It also has `folders` at the
    /// host's paths, the host's network, and all of the job's GPUs. The caller gives the command
    /// its variables and its directory, so the options for those are left out.
    fn copy(&self, start: &Start, folders: &[String], command: &[String]) -> Vec<String>;

    /// A command that prints the image's own variables, as `NAME=VALUE` lines, if they are needed.
    fn show_image_env(&self, _start: &Start) -> Option<Vec<String>> {
        None
    }

    /// Whether a folder of the host can have the same path inside.
    fn can_show(&self, _start: &Start, _folder: &str, _host: &Environment) -> bool {
        true
    }

    /// The GPUs that the options hold the container to.
    fn gpus(&self, _start: &Start) -> Option<Vec<String>> {
        None
    }

    /// The host's address, if one is named, and port that lead to `port` in a private network.
    fn published(&self, _start: &Start, _port: u16) -> Option<(Option<String>, u16)> {
        None
    }

    /// How to give a container the network that a service needs.
    fn network_fix(&self) -> &'static str {
        "start it on the host's network"
    }
}

/// The files through which a server in a container is caught.
#[derive(Default)]
pub struct Hook {
    /// Where they are on the host.
    pub folder: String,
    /// Tells our process outside which container a call comes from.
    pub container: String,
    /// False where the folder is `noexec`, so that the loader would complain of the library.
    pub has_library: bool,
    /// What [`Runtime::show_image_env`] has shown.
    pub image_env: Option<Environment>,
}

/// The hook's folder inside, where a runtime can make a mount point. Not in `/tmp`, which scripts
/// bind elsewhere, and without "vllm", which `pkill -f` would find on the command line.
const HOOK_INSIDE: &str = "/.slurm-hook";

impl Hook {
    /// For a container that has the folder at `inside`.
    pub fn variables(&self, inside: &str) -> [(&'static str, String); 2] {
        [(names::INSIDE, inside.into()), (names::CONTAINER, self.container.clone())]
    }

    /// Each search path, with the entry that goes in front of the image's own.
    pub fn entries(&self, inside: &str) -> Vec<(&'static str, String)> {
        let library = self.has_library.then(|| ("LD_PRELOAD", format!("{inside}/catch.so")));
        [("PYTHONPATH", inside.into())].into_iter().chain(library).collect()
    }

    /// The same as lines for `sh`.
    pub fn exports(&self, inside: &str) -> String {
        let quote = |value: &str| shell_words::quote(value).into_owned();
        let variables = self.variables(inside).map(|(name, value)| (name, quote(&value)));
        let paths = self.entries(inside).into_iter();
        let paths =
            paths.map(|(name, it)| (name, format!("{}\"${{{name}:+:${name}}}\"", quote(&it))));
        let all = variables.into_iter().chain(paths);
        all.map(|(name, value)| format!("export {name}={value}\n")).collect()
    }
}

/// What is added to a container's start.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Carried {
    pub options: Vec<String>,
    /// For the runtime's own process.
    pub variables: Vec<(String, String)>,
    /// To write into the hook's folder first, by name.
    pub files: Vec<(String, String)>,
    /// Words to put before the container's command.
    pub prefix: Vec<String>,
}

/// Whether a list with spaces between its entries has `word`.
pub(crate) fn has(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|entry| entry == word)
}

/// Whether `word` is the program of a runtime that is started as a command of its own.
pub fn is_program(word: &str) -> bool {
    let name = crate::text::base_name(word);
    name != pyxis::PROGRAM && ALL.iter().any(|runtime| has(runtime.grammar().programs, name))
}
