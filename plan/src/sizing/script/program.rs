//! Tells what an expanded command starts.

use super::variables::{GPU_COUNT, UNKNOWN, is_known};
use crate::runtime;
use crate::sizing::hints::SrunStep;
use crate::slurm::hostlist;
use crate::submission::Client;
use crate::submission::command_line::{self, Boundary};
use crate::text::base_name;
use crate::vllm::command::ServerCommand;

pub enum Program<'a> {
    /// Each one's words after `serve`.
    Servers(Vec<Vec<String>>),
    /// Python that makes an `LLM`, with the sizes that it names as flags.
    Llm(Vec<String>),
    /// A shell script's text, and its arguments.
    Script(String, &'a [String]),
    /// It ends a server, or waits for its end.
    Stop,
    /// It uses no GPU and starts nothing in this job, whatever its words say.
    Utility,
    Other,
}

const UTILITIES: &str = ": [ [[ test true false echo printf logger cat tee grep egrep sed awk cut tr \
    wc head tail sort jq ls mkdir rm cp mv ln chmod touch rsync tar date sleep hostname printenv \
    which type curl wget nc ps pgrep set trap exit return break continue ulimit umask alias module \
    ml pip git nvidia-smi rocm-smi scontrol squeue sbatch ssh";
const STOPS: &str = "kill pkill killall wait";
/// Programs that run the command in their arguments.
const RUNNERS: &str = "srun env exec command nohup setsid time timeout stdbuf nice numactl taskset \
    conda mamba micromamba uv pixi poetry";
const SHELLS: &str = "sh bash dash zsh ksh";

fn is_one_of(names: &str, word: &str) -> bool {
    names.split(' ').any(|name| name == base_name(word))
}

/// The words that only run the program, and the program. `read` gives a file's text.
pub fn identify<'a>(
    words: &'a [String],
    document: Option<&str>,
    read: &dyn Fn(&str) -> Option<String>,
) -> (&'a [String], Program<'a>) {
    let is_runner = |word: &String| is_one_of(RUNNERS, word) || runtime::is_program(word);
    let has_runner = words.first().is_some_and(is_runner);
    let server = server(words);
    let end = server.as_ref().map_or(words.len(), |(runner, _)| *runner);
    for (at, word) in words[..end].iter().enumerate() {
        let rest = &words[at + 1..];
        // After a runner's option, a word may be its value: `srun -J test`.
        let is_first = at == 0 || (has_runner && is_runner(&words[at - 1]));
        let program = if is_first && is_one_of(STOPS, word) {
            let only_looks = rest.first().is_some_and(|signal| signal == "-0");
            Some(if only_looks { Program::Utility } else { Program::Stop })
        } else if is_first && base_name(word) == "slurm-vllm" && server.is_none() {
            Some(if rest.contains(&"stop".into()) { Program::Stop } else { Program::Utility })
        } else if is_one_of(UTILITIES, word) && (is_first || (at + 1 == end && word == "echo")) {
            Some(Program::Utility)
        } else if is_one_of(SHELLS, word) {
            shell(rest, document, read)
        } else if (is_first && word.contains('/')) || (has_runner && word.ends_with(".sh")) {
            let text = read(word).filter(|text| is_shell_script(word, text));
            text.map(|text| Program::Script(text, rest))
        } else {
            None
        };
        // A script that is handed a server's words may well run them in a way that we cannot follow.
        match program {
            Some(Program::Script(..)) if server.is_some() => break,
            Some(program) => return (&words[..at], program),
            None => {}
        }
    }
    if let Some((runner, args)) = server {
        return (&words[..runner], Program::Servers(vec![args]));
    }
    let code = words.iter().map(String::as_str).chain(document);
    let servers: Vec<_> = code.flat_map(servers_in_python).collect();
    let runner = if has_runner { words } else { &[] };
    if !servers.is_empty() {
        return (runner, Program::Servers(servers));
    }
    let files = words.iter().filter(|word| word.ends_with(".py")).filter_map(|file| read(file));
    let code = Vec::from_iter(words.iter().cloned().chain(document.map(String::from)).chain(files));
    (runner, llm_in_python(&code.join("\n")).map_or(Program::Other, Program::Llm))
}

/// `LLM(model, tensor_parallel_size=2)`, or lm-evaluation-harness's `--model vllm` with the same
/// words in its `--model_args`.
fn llm_in_python(code: &str) -> Option<Vec<String>> {
    let is_call = |(at, _): (usize, &str)| !code[..at].ends_with(char::is_alphanumeric);
    let is_harness = ["--model\nvllm", "--model=vllm"].iter().any(|words| code.contains(words));
    let size = |name: &str| {
        let mut uses = code.split(name).skip(1);
        let value = uses.find_map(|rest| rest.trim_start().strip_prefix('='))?.trim_start();
        let value = value.split([',', ')', '\n']).next()?.trim();
        let value = if value.parse::<u32>().is_ok() { value.into() } else { UNKNOWN.to_string() };
        Some(format!("--{}={value}", name.replace('_', "-")))
    };
    let sizes = ["tensor_parallel_size", "pipeline_parallel_size"].into_iter().filter_map(size);
    (is_harness || code.contains("vllm") && code.match_indices("LLM(").any(is_call))
        .then(|| [UNKNOWN.to_string()].into_iter().chain(sizes).collect())
}

/// How many words stand before a server, and its arguments.
fn server(words: &[String]) -> Option<(usize, Vec<String>)> {
    // A program in a variable is told by what follows it.
    let named = |(at, word): (usize, &String)| match words.get(at + 1).map(String::as_str) {
        Some("serve" | "run-batch") if !is_known(base_name(word)) => "vllm".into(),
        Some("-m" | "-u") if !is_known(base_name(word)) => "python".into(),
        _ => word.clone(),
    };
    let words: Vec<String> = words.iter().enumerate().map(named).collect();
    let server =
        ServerCommand::recognise(&words).or_else(|| ServerCommand::guess_in_image(&words))?;
    Some((server.runner.len(), server.args))
}

fn shell<'a>(
    words: &'a [String],
    document: Option<&str>,
    read: &dyn Fn(&str) -> Option<String>,
) -> Option<Program<'a>> {
    let (mut rest, mut is_inline) = (words, false);
    while let Some(flag) = rest.first().filter(|word| word.starts_with('-')) {
        let letters = if flag.starts_with("--") { "" } else { flag };
        is_inline |= letters.contains('c');
        rest = rest.get(1 + usize::from(letters.ends_with('o'))..)?;
    }
    Some(match rest.split_first() {
        Some((text, rest)) if is_inline => {
            Program::Script(text.clone(), rest.get(1..).unwrap_or_default())
        }
        Some((file, rest)) => Program::Script(read(file)?, rest),
        None => Program::Script(document?.into(), rest),
    })
}

fn is_shell_script(file: &str, text: &str) -> bool {
    match text.lines().next().and_then(|line| line.strip_prefix("#!")) {
        Some(line) => line.split_whitespace().any(|word| is_one_of(SHELLS, word)),
        None => file.ends_with(".sh"),
    }
}

/// Lists such as `["vllm", "serve", model, "-tp", "2"]`.
fn servers_in_python(code: &str) -> impl Iterator<Item = Vec<String>> {
    code.split('[').skip(1).filter_map(|rest| {
        let word = |item: &str| match item.trim().strip_prefix(['"', '\'']) {
            Some(text) => text.trim_end_matches(['"', '\'']).to_owned(),
            None => UNKNOWN.into(),
        };
        let words: Vec<String> = rest.split(']').next()?.split(',').map(word).collect();
        Some(server(&words)?.1)
    })
}

/// Whether a word passes on a number that follows from the job's GPUs, and not just their list.
pub fn is_count(word: &str) -> bool {
    word.contains(GPU_COUNT) && !word.contains("_DEVICES=")
}

/// The words of `runner` after `srun`.
pub fn from_srun(runner: &[String]) -> Option<&[String]> {
    Some(&runner[runner.iter().position(|word| base_name(word) == "srun")? + 1..])
}

/// The step that srun's `options` make, if they say on how many nodes.
pub fn step(options: &[String]) -> Option<SrunStep> {
    if options.iter().any(|word| word.starts_with("--vllm-nodes")) {
        return None;
    }
    let typed = command_line::scan(Client::Srun, options, Boundary::Earliest).typed;
    let named = typed.get("nodelist").map(|list| hostlist::expand(list).map_or(1, |all| all.len()));
    let nodes = match typed.get("nodes") {
        Some(nodes) => nodes.parse().ok()?,
        None => {
            named.map(|count| count as u32).or(typed.get("ntasks").and_then(|n| n.parse().ok()))?
        }
    };
    let is_placed = ["nodelist", "relative", "exclude"].iter().any(|name| typed.contains_key(name));
    Some(SrunStep { nodes, is_placed })
}
