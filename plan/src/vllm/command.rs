//! The one rule for what is a vLLM server: recognises its command line, and takes it apart.
//! Offline work counts as one, with another [`Verb`].
//!
//! [`ServerCommand::recognise`] finds a server anywhere in a command. The hooks' catcher narrows
//! that with [`ServerCommand::of_process`], and the plugin with [`ServerCommand::of_task`].

use super::flags::Flags;
use crate::runtime::{self, Start};
use crate::text::base_name;

const CLI_MODULE: &str = "vllm.entrypoints.cli.main";
const API_SERVER_MODULE: &str = "vllm.entrypoints.openai.api_server";
const RUN_BATCH_MODULES: [&str; 2] =
    ["vllm.entrypoints.openai.run_batch", "vllm.entrypoints.launchers.run_batch"];
/// Our own. The hook in a script's `LLM(…)` makes a command of its arguments.
pub const LLM_MODULE: &str = "slurm_vllm_offline";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Serve,
    RunBatch,
    Llm,
}

impl Verb {
    pub fn word(self) -> &'static str {
        match self {
            Self::Serve => "serve",
            Self::RunBatch => "run-batch",
            Self::Llm => "llm",
        }
    }

    pub fn is_offline(self) -> bool {
        self != Self::Serve
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerCommand {
    /// What runs the rest: `apptainer exec IMAGE`, `uv run`, or nothing.
    pub runner: Vec<String>,
    /// Python and its own flags, where the command names them.
    pub python: Vec<String>,
    /// The `vllm` program, or `-m` and its module.
    pub entry: Vec<String>,
    pub verb: Verb,
    pub args: Vec<String>,
}

fn is_python(word: &str) -> bool {
    let version = base_name(word).strip_prefix("python");
    version.is_some_and(|version| version.chars().all(|c| c.is_ascii_digit() || ".tdm".contains(c)))
}

fn is_vllm_program(word: &str) -> bool {
    word == "vllm" || word.ends_with("/vllm")
}

impl ServerCommand {
    /// `vllm serve`, as found on `PATH`.
    pub fn plain(args: Vec<String>) -> Self {
        let entry = vec!["vllm".into()];
        Self { runner: Vec::new(), python: Vec::new(), entry, verb: Verb::Serve, args }
    }

    /// The server that `words` name, whatever stands before it.
    ///
    /// `api_server` ignores `--headless`, so it is rewritten to the `serve` that it equals.
    pub fn recognise(words: &[String]) -> Option<Self> {
        (0..words.len()).find_map(|at| {
            let (entry, verb, args) = entry_at(&words[at..])?;
            let python = python_before(&words[..at]);
            if entry.len() > 1 && python.is_none() {
                return None;
            }
            let runner = python.unwrap_or(at);
            Some(Self {
                runner: words[..runner].to_vec(),
                python: words[runner..at].to_vec(),
                entry,
                verb,
                args: args.to_vec(),
            })
        })
    }

    /// The server that a running Python is. `conda run vllm serve` is Python too, but only starts one.
    pub fn of_process(words: &[String]) -> Option<Self> {
        Self::recognise(words)
            .filter(|server| server.runner.is_empty() && !server.python.is_empty())
    }

    /// The server that a container is likely to start, where its image has the command, as vLLM's
    /// own does. Only a run can tell, so this is for sizing and for previews.
    pub fn guess_in_image(words: &[String]) -> Option<Self> {
        let (at, start) = Start::find(words).filter(|(_, start)| start.unknown.is_none())?;
        // An instance's name comes before the arguments.
        let args_at = at + start.command + usize::from(start.verb.first() == Some(&"instance"));
        let args = words.get(args_at..).filter(|_| start.verb.last() == Some(&"run"))?;
        let is_server = Flags::parse(args).model().is_some()
            && (args.first()?.starts_with('-') || start.image()?.contains("vllm"));
        is_server.then(|| Self {
            runner: words[..at + start.command].to_vec(),
            ..Self::plain(args.to_vec())
        })
    }

    /// The server that we take over from a step, whose other tasks then have nothing to do.
    /// A server that places itself runs in every task, as written.
    pub fn of_task(words: &[String]) -> Option<Self> {
        Self::recognise(words).filter(|server| {
            server.is_all_that_runs() && Flags::parse(&server.args).reason_to_pass().is_none()
        })
    }

    /// Whether every task that runs this command only starts the server. A program of the user's
    /// own, or `ray symmetric-run`, may give each task a part to play.
    fn is_all_that_runs(&self) -> bool {
        let plain = [
            "env",
            "nohup",
            "timeout",
            "time",
            "nice",
            "stdbuf",
            "numactl",
            "taskset",
            "setsid",
            "uv",
            "uvx",
            "conda",
            "mamba",
            "micromamba",
            "pixi",
            "poetry",
        ];
        // Up to the image, the words are the runtime's.
        let own = Start::find(&self.runner).map_or(0, |(at, start)| at + start.command);
        let own = &self.runner[own..];
        let starts_plainly = |words: &[String]| {
            words
                .first()
                .is_none_or(|first| plain.contains(&base_name(first)) || runtime::is_program(first))
        };
        let is_program = |word: &String| {
            ["sh", "bash", "ray"].contains(&base_name(word))
                || is_python(word)
                || [".sh", ".py"].iter().any(|end| word.ends_with(end))
        };
        starts_plainly(&self.runner) && starts_plainly(own) && !own.iter().any(is_program)
    }

    pub fn words(&self) -> Vec<String> {
        let verb = [self.verb.word().into()];
        [&self.runner[..], &self.python, &self.entry, &verb, &self.args].concat()
    }

    /// The same server, started through its Python.
    pub fn as_module(self) -> Self {
        Self { python: self.interpreter(), entry: vec!["-m".into(), CLI_MODULE.into()], ..self }
    }

    /// The command that starts this server's Python, to the best of what the words say.
    pub fn interpreter(&self) -> Vec<String> {
        if !self.python.is_empty() {
            return self.python.clone();
        }
        let folder = self.entry[0].strip_suffix("vllm").unwrap_or("");
        vec![format!("{folder}python3")]
    }
}

fn entry_at(words: &[String]) -> Option<(Vec<String>, Verb, &[String])> {
    let as_module = || vec!["-m".to_owned(), CLI_MODULE.to_owned()];
    let (first, rest) = words.split_first()?;
    let (module, rest) = match first.strip_prefix("-m") {
        Some("") => rest.split_first().map(|(module, rest)| (module.as_str(), rest))?,
        Some(attached) => (attached, rest),
        None if first.ends_with("vllm/entrypoints/openai/api_server.py") => {
            (API_SERVER_MODULE, rest)
        }
        None => ("", rest),
    };
    let typed = rest.split_first().and_then(|(word, args)| {
        let verbs = [Verb::Serve, Verb::RunBatch, Verb::Llm];
        Some((verbs.into_iter().find(|verb| verb.word() == word)?, args))
    });
    match (module, typed) {
        (API_SERVER_MODULE, _) => Some((as_module(), Verb::Serve, rest)),
        _ if RUN_BATCH_MODULES.contains(&module) => Some((as_module(), Verb::RunBatch, rest)),
        (LLM_MODULE, Some((Verb::Llm, args))) => {
            Some((vec!["-m".into(), LLM_MODULE.into()], Verb::Llm, args))
        }
        (_, Some((Verb::Llm, _))) => None,
        (CLI_MODULE, Some((verb, args))) => Some((as_module(), verb, args)),
        ("", Some((verb, args))) if is_vllm_program(first) => {
            Some((vec![first.clone()], verb, args))
        }
        _ => None,
    }
}

/// Where Python stands in `words`, if nothing but its own flags follow it.
fn python_before(words: &[String]) -> Option<usize> {
    let python = words.iter().rposition(|word| is_python(word))?;
    let mut flags = words[python + 1..].iter();
    while let Some(flag) = flags.next() {
        match flag.as_str() {
            "-W" | "-X" => drop(flags.next()?),
            "-" | "-c" | "-m" => return None,
            flag if !flag.starts_with('-') => return None,
            _ => {}
        }
    }
    Some(python)
}
