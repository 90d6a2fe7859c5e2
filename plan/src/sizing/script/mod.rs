//! Follows a script through its variables, functions and child scripts, to the programs it starts.

mod program;
mod syntax;
mod variables;

pub use variables::{GPU_COUNT, is_known};

use super::hints::{Hints, Server, SrunStep, Surroundings};
use crate::tasks::GPU_VARIABLES;
use crate::vllm::command::{ServerCommand, Verb};
use crate::vllm::config::Config;
use crate::vllm::flags::Flags;
use program::Program;
use std::collections::BTreeMap;
use std::rc::Rc;
use syntax::{Command, End};
use variables::{UNKNOWN, Variables, assignment};

/// Scripts and functions can call themselves.
const MAX_DEPTH: usize = 8;
const MAX_COMMANDS: usize = 20_000;

pub struct Reader<'a> {
    pub found: Hints,
    /// The Python programs that make an `LLM`.
    pub llms: Vec<Server>,
    surroundings: &'a Surroundings<'a>,
    variables: Variables,
    functions: BTreeMap<String, Rc<[Command]>>,
    /// The files that the script writes, with their text if it is known.
    written: BTreeMap<String, Option<String>>,
    step: Option<SrunStep>,
    /// Whether the last server may have ended by now.
    stopped: bool,
    depth: usize,
    commands_read: usize,
}

/// A subshell, a loop or a choice that has not ended yet.
struct Block {
    kind: Kind,
    before: Variables,
    /// The variables after the branches so far.
    after: Option<Variables>,
    servers_before: usize,
}

#[derive(PartialEq, Eq, Clone, Copy)]
enum Kind {
    Subshell,
    Case,
    /// Its body may not run at all.
    Optional,
    Else,
}

impl<'a> Reader<'a> {
    pub fn new(surroundings: &'a Surroundings<'a>) -> Self {
        let mut variables = Variables::new(&surroundings.variables);
        variables.set("PWD", &surroundings.folder);
        variables.set_arguments(&surroundings.arguments);
        Self {
            found: Hints::default(),
            llms: Vec::new(),
            surroundings,
            variables,
            functions: BTreeMap::new(),
            written: BTreeMap::new(),
            step: None,
            stopped: false,
            depth: 0,
            commands_read: 0,
        }
    }

    pub fn read(&mut self, script: &str) {
        self.follow(&syntax::commands(script));
    }

    fn follow(&mut self, mut rest: &[Command]) {
        if self.depth == MAX_DEPTH {
            return;
        }
        self.depth += 1;
        let (mut blocks, mut after_test) = (Vec::new(), false);
        while let Some(command) = rest.first().filter(|_| self.commands_read < MAX_COMMANDS) {
            self.commands_read += 1;
            if let Some((name, body)) = syntax::take_function(&mut rest) {
                self.functions.insert(name.into(), body.into());
                continue;
            }
            rest = &rest[1..];
            let words = self.keywords(&command.words, &mut blocks);
            let inside = blocks.last().map(|block| block.kind);
            if (inside, command.end) == (Some(Kind::Case), End::Close) {
                continue;
            }
            let (skipped, stopped) = (after_test.then(|| self.variables.clone()), self.stopped);
            let servers = self.found.servers.len();
            self.command(words, command);
            skipped.into_iter().for_each(|skipped| self.variables.merge(skipped));
            // A `kill` under a condition is most often for a start that failed.
            if (after_test || inside.is_some()) && servers == self.found.servers.len() {
                self.stopped = stopped;
            }
            after_test = command.end == End::Condition
                && words.first().is_some_and(|word| word.starts_with(['[', '(']) || word == "test");
            match (command.end, inside) {
                (End::Open, _) => blocks.push(self.block(Kind::Subshell)),
                (End::Close, Some(Kind::Subshell)) => self.close(blocks.pop()),
                (End::Branch, _) => self.next_branch(blocks.last_mut()),
                _ => {}
            }
        }
        self.depth -= 1;
    }

    /// Acts on the keywords that a command starts with, and returns the rest.
    fn keywords<'w>(&mut self, mut words: &'w [String], blocks: &mut Vec<Block>) -> &'w [String] {
        while let Some((first, rest)) = words.split_first() {
            match first.as_str() {
                "if" | "while" | "until" => blocks.push(self.block(Kind::Optional)),
                "case" | "for" | "select" => {
                    let is_case = first == "case";
                    blocks.push(self.block(if is_case { Kind::Case } else { Kind::Optional }));
                    if let (Some(name), false) = (rest.first(), is_case) {
                        self.variables.set(name, &UNKNOWN.to_string());
                    }
                    return &[];
                }
                "elif" => self.next_branch(blocks.last_mut()),
                "else" => {
                    self.next_branch(blocks.last_mut());
                    blocks.last_mut().into_iter().for_each(|block| block.kind = Kind::Else);
                }
                "fi" | "done" | "esac" => self.close(blocks.pop()),
                "then" | "do" | "{" | "}" | "!" => {}
                _ => break,
            }
            words = rest;
        }
        words
    }

    fn block(&self, kind: Kind) -> Block {
        let servers_before = self.found.servers.len();
        Block { kind, before: self.variables.clone(), after: None, servers_before }
    }

    fn next_branch(&mut self, block: Option<&mut Block>) {
        let Some(block) = block else { return };
        let mut after = std::mem::replace(&mut self.variables, block.before.clone());
        block.after.take().into_iter().for_each(|earlier| after.merge(earlier));
        block.after = Some(after);
        self.stopped |= self.found.servers.len() > block.servers_before;
    }

    fn close(&mut self, block: Option<Block>) {
        let Some(block) = block else { return };
        block.after.into_iter().for_each(|after| self.variables.merge(after));
        match block.kind {
            Kind::Subshell => self.variables = block.before,
            Kind::Case | Kind::Optional => self.variables.merge(block.before),
            Kind::Else => {}
        }
    }

    fn command(&mut self, written: &[String], command: &Command) {
        let own = written.iter().take_while(|word| assignment(word).is_some()).count();
        let declares = ["export", "local", "declare", "readonly", "typeset"];
        if written.get(own).is_none_or(|word| declares.contains(&word.as_str())) {
            let assignments = written.iter().filter_map(|word| assignment(word));
            return assignments.for_each(|(name, value)| self.variables.assign(name, value));
        }
        let words = self.variables.all_words(&written[own..]);
        let document = command.document.as_ref().map(|(text, expands)| match expands {
            true => self.variables.document(text),
            false => text.clone(),
        });
        self.note_output(&words, command, document.as_deref());
        if self.builtin(&words) {
            return;
        }
        let (variables, step) = (self.variables.clone(), self.step);
        for (name, value) in written[..own].iter().filter_map(|word| assignment(word)) {
            self.variables.assign(name, value);
        }
        if let Some(body) = words.first().and_then(|name| self.functions.get(name)).cloned() {
            self.variables.set_arguments(&words[1..]);
            self.follow(&body);
            if own == 0 {
                return self.variables.set("@", variables.get("@").unwrap_or(""));
            }
        } else {
            self.start(&words, document.as_deref());
        }
        (self.variables, self.step) = (variables, step);
    }

    /// Whether it is a command that acts on the shell itself.
    fn builtin(&mut self, words: &[String]) -> bool {
        let Some((name, rest)) = words.split_first() else { return true };
        match (name.as_str(), rest) {
            ("cd" | "pushd", [.., folder]) => self.variables.set("PWD", &self.path(folder)),
            ("cd" | "popd", _) => self.variables.set("PWD", &UNKNOWN.to_string()),
            ("unset", _) => rest.iter().for_each(|name| self.variables.unset(name)),
            ("read" | "mapfile", _) => {
                rest.iter().for_each(|name| self.variables.set(name, &UNKNOWN.to_string()))
            }
            ("set", [dashes, arguments @ ..]) if dashes == "--" => {
                self.variables.set_arguments(arguments)
            }
            ("shift", _) => {
                let count = rest.first().and_then(|count| count.parse().ok()).unwrap_or(1);
                let arguments = self.variables.arguments();
                self.variables.set_arguments(arguments.get(count..).unwrap_or_default());
            }
            ("eval", _) => self.read(&rest.join(" ")),
            ("source" | ".", [file, ..]) => {
                self.read(&self.file(file).unwrap_or_default());
                // A virtual environment's own script finds its folder in ways that cannot be followed.
                if let Some(venv) = self.path(file).strip_suffix("/bin/activate") {
                    let search = self.variables.get("PATH").unwrap_or_default();
                    self.variables.set("PATH", &format!("{venv}/bin:{search}"));
                }
            }
            _ => return false,
        }
        true
    }

    fn start(&mut self, words: &[String], document: Option<&str>) {
        let (runner, program) = program::identify(words, document, &|path| self.file(path));
        let (runner, is_step) =
            program::from_srun(runner).map_or((runner, false), |step| (step, true));
        if is_step {
            // Slurm sets these anew for each step.
            GPU_VARIABLES.iter().for_each(|name| self.variables.unset(name));
            self.step = program::step(runner).or(self.step);
        }
        for (name, value) in runner.iter().filter_map(|word| assignment(word)) {
            self.variables.set(name, value);
        }
        match program {
            Program::Servers(servers) => {
                let command = ServerCommand::recognise(words);
                servers.into_iter().for_each(|args| self.server(args, command.clone()));
                // It ends by itself.
                self.stopped = command.is_some_and(|command| command.verb.is_offline());
            }
            Program::Llm(args) => {
                self.other_program(words);
                let (python, verb) = (vec![UNKNOWN.into()], Verb::Llm);
                let command = ServerCommand { python, verb, ..ServerCommand::plain(Vec::new()) };
                let llm = Server { follows_a_stop: true, ..self.describe(args, Some(command)) };
                self.llms.push(llm);
            }
            Program::Script(text, arguments) => {
                self.variables.set_arguments(arguments);
                self.read(&text);
            }
            Program::Stop => self.stopped = true,
            Program::Utility => {}
            Program::Other => self.other_program(words),
        }
    }

    fn other_program(&mut self, words: &[String]) {
        self.found.counts_gpus |= words.iter().any(|word| program::is_count(word));
        if !self.step.is_some_and(|step| step.is_placed) {
            self.found.claimed.extend(self.pin().into_iter().flatten());
        }
    }

    /// Notes a server that starts here, with these words after `serve`.
    pub fn server(&mut self, args: Vec<String>, command: Option<ServerCommand>) {
        let follows_a_stop = std::mem::take(&mut self.stopped);
        self.found.servers.push(Server { follows_a_stop, ..self.describe(args, command) });
    }

    fn describe(&self, args: Vec<String>, command: Option<ServerCommand>) -> Server {
        let mut flags = Flags::parse(&args);
        let config =
            flags.config_path().and_then(|path| Config::parse(path, &self.file(path)?).ok());
        flags.set_config(config.clone().unwrap_or_default());
        // vLLM counts --device-ids among the GPUs that it can see.
        let pin = match (self.pin(), flags.value("device-ids").and_then(numbers)) {
            (Some(seen), Some(ids)) => {
                ids.iter().map(|id| seen.get(*id as usize).copied()).collect()
            }
            (seen, ids) => seen.or(ids),
        };
        let known = |name| {
            let entries = self.variables.get(name)?.split(':').filter(|entry| is_known(entry));
            Some(Vec::from_iter(entries).join(":")).filter(|rest| !rest.is_empty())
        };
        let (folder, search_path, step) = (known("PWD"), known("PATH"), self.step);
        Server { args, config, pin, step, follows_a_stop: false, command, folder, search_path }
    }

    fn pin(&self) -> Option<Vec<u32>> {
        let for_container = ["APPTAINERENV_", "SINGULARITYENV_", ""];
        let names =
            for_container.into_iter().flat_map(|start| GPU_VARIABLES.map(|name| [start, name]));
        names.filter_map(|name| numbers(self.variables.get(&name.concat())?)).min_by_key(Vec::len)
    }

    fn note_output(&mut self, words: &[String], command: &Command, document: Option<&str>) {
        let target = command.output.as_ref().map(|(file, adds)| (self.variables.text(file), *adds));
        let (target, text) = match words.split_first().map(|(name, rest)| (name.as_str(), rest)) {
            Some(("tee", [file])) => (Some((file.clone(), false)), document.map(String::from)),
            Some(("cat", [])) => (target, document.map(String::from)),
            Some(("echo", rest)) => (target, Some(rest.join(" ") + "\n")),
            _ => (target, None),
        };
        if let Some((file, adds)) = target {
            let start = if adds { self.file(&file) } else { Some(String::new()) };
            self.written
                .insert(self.path(&file), start.zip(text).map(|(start, text)| start + &text));
        }
    }

    fn path(&self, file: &str) -> String {
        match self.variables.get("PWD").filter(|_| !file.starts_with('/')) {
            Some(folder) => format!("{folder}/{}", file.trim_start_matches("./")),
            None => file.into(),
        }
    }

    fn file(&self, file: &str) -> Option<String> {
        let path = self.path(file);
        match self.written.get(&path) {
            Some(text) => text.clone(),
            None => is_known(&path).then(|| (self.surroundings.read)(&path))?,
        }
    }
}

/// `4,5,6`.
fn numbers(list: &str) -> Option<Vec<u32>> {
    list.split(',').map(|number| number.trim().parse().ok()).collect()
}
