//! Recognises a command line that starts a vLLM server, and takes it apart.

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

pub fn is_container_runtime(word: &str) -> bool {
    ["apptainer", "singularity"].contains(&base_name(word))
}

impl ServerCommand {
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
        let program = base_name(&run[0]) == "vllm" || run[0] == CLI_MODULE;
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
        ("", Some((verb, args))) if verb == "serve" && base_name(first) == "vllm" => {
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

/// Apptainer's options that take the next word as their value.
const CONTAINER_OPTIONS_WITH_VALUE: &[&str] = &[
    "-B",
    "--bind",
    "--mount",
    "--env",
    "--env-file",
    "-H",
    "--home",
    "--pwd",
    "--cwd",
    "-W",
    "--workdir",
    "-S",
    "--scratch",
    "-o",
    "--overlay",
    "--app",
    "--hostname",
    "--network",
    "--network-args",
    "--dns",
    "--no-mount",
    "--security",
    "--add-caps",
    "--drop-caps",
    "--apply-cgroups",
    "--cpus",
    "--cpuset-cpus",
    "--cpuset-mems",
    "--cpu-shares",
    "--memory",
    "--memory-swap",
    "--pids-limit",
    "--fusemount",
    "--pem-path",
    "--authfile",
    "--device",
    "--cdi-dirs",
    "--netns-path",
];

/// `apptainer [flags] exec|run [options] IMAGE …`: the positions of the verb and of the image.
pub fn container_parts(words: &[String]) -> Option<(usize, usize)> {
    let runtime = words.iter().position(|word| is_container_runtime(word))?;
    let verb =
        runtime + words[runtime..].iter().position(|word| word == "exec" || word == "run")?;
    let mut at = verb + 1;
    while words.get(at)?.starts_with('-') {
        at += 1 + usize::from(CONTAINER_OPTIONS_WITH_VALUE.contains(&words[at].as_str()));
    }
    Some((verb, at))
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

/// The words of `bash -c 'vllm serve …'`, where the shell would do nothing but split them.
pub fn unwrap_plain_shell(words: &[String]) -> Option<Vec<String>> {
    let [before @ .., shell, flag, line] = words else {
        return None;
    };
    let is_shell = ["sh", "bash"].contains(&base_name(shell)) && flag == "-c";
    let line = line.replace("\\\n", "");
    if !is_shell
        || line.trim().contains(['$', '`', ';', '|', '&', '<', '>', '(', '*', '?', '~', '\n'])
    {
        return None;
    }
    let inner = shell_words::split(&line).ok()?;
    let inner = inner.strip_prefix(&["exec".to_owned()]).unwrap_or(&inner);
    ServerCommand::recognise(inner).filter(|server| server.runner.is_empty())?;
    Some([before, inner].concat())
}
