//! The one rule for what is a vLLM server: recognises its command line, and takes it apart.
//!
//! [`ServerCommand::recognise`] finds a server anywhere in a command. The hooks' catcher narrows
//! that with [`ServerCommand::of_process`], and the plugin with [`ServerCommand::of_task`].

use super::flags::Flags;
use crate::names::is_secret;
use crate::runtime::{container_parts, is_container_runtime};
use crate::text::base_name;

const CLI_MODULE: &str = "vllm.entrypoints.cli.main";
const API_SERVER_MODULE: &str = "vllm.entrypoints.openai.api_server";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerCommand {
    /// What runs the rest: `apptainer exec image`, `uv run`, or nothing.
    pub runner: Vec<String>,
    /// Python and its own flags, where the command names them.
    pub python: Vec<String>,
    /// The `vllm` program, or `-m` and its module. `serve` follows.
    pub entry: Vec<String>,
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
    /// The server that `words` name, whatever stands before it.
    ///
    /// `api_server` ignores `--headless`, so it is rewritten to the `serve` that it equals.
    pub fn recognise(words: &[String]) -> Option<Self> {
        (0..words.len()).find_map(|at| {
            let (entry, args) = entry_at(&words[at..])?;
            let python = python_before(&words[..at]);
            if entry.len() > 1 && python.is_none() {
                return None;
            }
            let runner = python.unwrap_or(at);
            Some(Self {
                runner: words[..runner].to_vec(),
                python: words[runner..at].to_vec(),
                entry,
                args: args.to_vec(),
            })
        })
    }

    /// The server that a running process is: its Python, or the runtime of its container.
    /// `conda run vllm serve` is Python too, but only starts one.
    pub fn of_process(words: &[String]) -> Option<Self> {
        Self::recognise(words).filter(|server| match server.runner.first() {
            Some(first) => is_container_runtime(first) && container_parts(&server.runner).is_some(),
            None => !server.python.is_empty(),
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
        let own = container_parts(&self.runner)
            .map_or(&self.runner[..], |(_, image)| &self.runner[image + 1..]);
        let starts_plainly = |words: &[String]| {
            words.first().is_none_or(|first| {
                plain.contains(&base_name(first)) || is_container_runtime(first)
            })
        };
        let is_program = |word: &String| {
            ["sh", "bash", "ray"].contains(&base_name(word))
                || is_python(word)
                || [".sh", ".py"].iter().any(|end| word.ends_with(end))
        };
        starts_plainly(&self.runner) && starts_plainly(own) && !own.iter().any(is_program)
    }

    pub fn in_container(&self) -> bool {
        self.runner.iter().any(|word| is_container_runtime(word))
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

/// Whether `words` run vLLM in a way that builds its own engine, which cannot span nodes.
pub fn is_offline_engine(words: &[String]) -> bool {
    words.windows(3).any(|run| {
        let program = is_vllm_program(&run[0]) || run[0] == CLI_MODULE;
        program
            && (run[1] == "run-batch"
                || (run[1] == "bench" && ["latency", "throughput"].contains(&run[2].as_str())))
    })
}

fn entry_at(words: &[String]) -> Option<(Vec<String>, &[String])> {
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
    match (module, rest.split_first()) {
        (API_SERVER_MODULE, _) => Some((as_module(), rest)),
        (CLI_MODULE, Some((verb, args))) if verb == "serve" => Some((as_module(), args)),
        ("", Some((verb, args))) if verb == "serve" && is_vllm_program(first) => {
            Some((vec![first.clone()], args))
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

/// The server that an image's run script starts with the arguments of `apptainer run`, if that is
/// all it does. Images made from Docker's keep their entry point in `OCI_ENTRYPOINT`.
pub fn server_of_run_script(script: &str) -> Option<Vec<String>> {
    let mut code =
        script.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let words = match code.clone().find_map(|line| line.strip_prefix("OCI_ENTRYPOINT=")) {
        Some(value) => shell_words::split(shell_words::split(value).ok()?.first()?).ok()?,
        None => {
            let (line, None) = (code.next()?, code.next()) else {
                return None;
            };
            let mut words = shell_words::split(line.strip_prefix("exec ").unwrap_or(line)).ok()?;
            words.pop().filter(|last| last == "$@")?;
            words
        }
    };
    let plain = !words.iter().any(|word| word.contains(['$', '`', ';', '|', '&']));
    ServerCommand::recognise(&words)
        .filter(|server| plain && server.runner.is_empty())
        .map(|_| words)
}

/// Commands that only prepare a shell, and so may run again before each of our launches.
const SET_UP: [&str; 12] = [
    "export", "unset", "set", "source", ".", "cd", "ulimit", "umask", "module", "conda", "echo",
    ":",
];

/// The words of `… bash -c 'SET-UP; vllm serve …'` with the server outside the quotes, where the
/// shell would do nothing to the server's words but split them.
pub fn unwrap_plain_shell(words: &[String]) -> Option<Vec<String>> {
    let [before @ .., shell, flag, line] = words else {
        return None;
    };
    let is_shell = ["sh", "bash"].contains(&base_name(shell))
        && flag.strip_prefix('-').is_some_and(|letters| {
            letters.contains('c') && letters.chars().all(|letter| "clexu".contains(letter))
        });
    let commands = shell::commands(line).filter(|_| is_shell)?;
    let (last, set_up) = commands.split_last().filter(|(last, _)| last.is_literal)?;
    let server = last.words.strip_prefix(&["exec".to_owned()]).unwrap_or(&last.words);
    let (own, server) = server.split_at(server.iter().position(|word| !word.contains('='))?);
    let found = ServerCommand::recognise(server).filter(|found| found.runner.is_empty())?;

    let (mut kept, mut from, mut secrets) = (String::new(), 0, Vec::new());
    for command in set_up {
        let (verb, rest) = command.words.split_first()?;
        let names_secret =
            |word: &String| word.split_once('=').is_some_and(|(name, _)| is_secret(name));
        // Outside the quotes, secrets can be used by our probes and kept out of the logs.
        if verb == "export" && command.is_literal && rest.iter().any(names_secret) {
            let (hidden, others): (Vec<_>, Vec<_>) = rest.iter().cloned().partition(names_secret);
            secrets.extend(hidden);
            kept += &line[from..command.span.start];
            kept += if others.is_empty() { " : " } else { " export " };
            kept += &shell_words::join(others);
            from = command.span.end;
        } else if !SET_UP.contains(&verb.as_str())
            || (verb == "conda" && rest.first().is_none_or(|action| action != "activate"))
            || (verb == "cd" && found.args.iter().any(|word| word == "--config"))
            || rest.iter().any(|word| word.starts_with("VLLM_API_KEY="))
        {
            return None;
        }
    }

    let assign = |words: &[String]| match words {
        [] => Vec::new(),
        _ => [&["env".to_owned()], words].concat(),
    };
    let mut shown = [before, &assign(&secrets)].concat();
    if !set_up.is_empty() || flag.contains('l') {
        let line = format!("{kept}{}exec \"$@\"", &line[from..last.span.start]);
        shown.extend([shell.clone(), flag.clone(), line, shell.clone()]);
    }
    Some([&shown, &assign(own), server].concat())
}

/// Just enough of the shell's syntax to find the commands of a line.
mod shell {
    pub struct Command {
        pub span: std::ops::Range<usize>,
        pub words: Vec<String>,
        /// Whether the shell expands nothing in it.
        pub is_literal: bool,
    }

    /// `None` unless the commands simply follow one another, with no pipe, job or subshell.
    pub fn commands(line: &str) -> Option<Vec<Command>> {
        let mut commands = Vec::new();
        let (mut start, mut is_literal, mut quote, mut previous) = (0, true, None, ' ');
        let mut characters = line.char_indices().chain([(line.len(), '\n')]).peekable();
        while let Some((at, character)) = characters.next() {
            match (quote, character) {
                (Some(open), _) if open == character => quote = None,
                (Some('\''), _) => {}
                (_, '\\') => drop(characters.next().filter(|(at, _)| *at < line.len())?),
                (_, '$' | '`') | (None, '*' | '?' | '~' | '[' | '{') => is_literal = false,
                (Some(_), _) => {}
                (None, '\'' | '"') => quote = Some(character),
                (None, '#') if " \t\n;&".contains(previous) => {
                    while characters.next_if(|(_, next)| *next != '\n').is_some() {}
                }
                (None, '|' | '<' | '>' | '(' | ')') => return None,
                (None, ';' | '\n' | '&') => {
                    let width = 1 + usize::from(character == '&');
                    if character == '&' {
                        characters.next_if(|(_, next)| *next == '&')?;
                    }
                    let words = shell_words::split(&line[start..at]).ok()?;
                    if !words.is_empty() {
                        commands.push(Command { span: start..at, words, is_literal });
                    }
                    (start, is_literal) = (at + width, true);
                }
                _ => {}
            }
            previous = character;
        }
        quote.is_none().then_some(commands)
    }
}
