//! The words of `slurm-vllm sbatch`, `srun` or `salloc`, read as the site's command will read them.

use super::script;
use super::submission::{self, Submission};
use crate::host::os::env::{self, Environment};
use crate::host::site::Site;
use crate::host::{log, slurm};
use anyhow::{Context, Result};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::submission::command_line::{self, Boundary, CommandLine};
use slurm_vllm_plan::submission::directives::Directives;
use slurm_vllm_plan::submission::{Client, container, in_force};
use slurm_vllm_plan::{names, text};
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// The site's own sbatch, srun or salloc, which may be a wrapper.
pub struct SiteCommand {
    pub client: Client,
    path: PathBuf,
    help: OnceCell<String>,
}

impl SiteCommand {
    /// `caught` is the executable that was running, if a hook has sent it here.
    pub fn find(client: Client, caught: Option<PathBuf>) -> Result<Self> {
        let caught = caught.filter(|path| !slurm::leads_back(path, client.name()));
        let path = caught.map_or_else(|| slurm::program(client.name()), Ok)?;
        Ok(Self { client, path, help: OnceCell::new() })
    }

    /// It lists the options of the site's plugins too.
    fn help(&self) -> &str {
        self.help.get_or_init(|| {
            let mut command = Command::new(&self.path);
            command.arg("--help").env_remove(names::FRONT_END).stdin(Stdio::null());
            command.output().map(|output| text::from_bytes(&output.stdout)).unwrap_or_default()
        })
    }

    pub fn has_our_plugin(&self) -> bool {
        self.help().contains("--vllm-tp=")
    }

    pub fn scan(&self, words: &[String]) -> CommandLine {
        let is_operand = |word: &String| match self.client {
            Client::Sbatch => script::starts_like_a_script(word),
            _ => env::which(word, env::get("PATH").as_deref()).is_some(),
        };
        let takes_next_word = |at: usize| {
            let (flag, next, later) = (&words[at], &words[at + 1], &words[at + 2..]);
            // For sbatch the files mostly tell, and an alias stays quick.
            let has_later_script = || later.iter().any(is_operand);
            if self.client == Client::Sbatch && is_operand(next) != has_later_script() {
                return has_later_script();
            }
            let listed = self.help().split_whitespace().find_map(|word| {
                word.strip_prefix(flag)
                    .filter(|rest| rest.is_empty() || rest.starts_with(['=', '[']))
            });
            match listed {
                // The help does not say whether the value may be left out.
                Some(rest) => rest.starts_with('=') && !(later.is_empty() && is_operand(next)),
                None => !is_operand(next),
            }
        };
        command_line::scan(self.client, words, Boundary::Ask(&takes_next_word))
    }

    /// Becomes the command. With no `environment`, that is left exactly as it is.
    pub fn run(&self, words: &[String], environment: Option<&Environment>) -> Result<i32> {
        let mut command = match environment {
            Some(environment) => env::command(&[text::from_os(&self.path)], environment),
            None => Command::new(&self.path),
        };
        command.arg0(self.client.name()).args(words.iter().map(|word| text::to_os(word)));
        log::flush();
        Err(command.exec()).with_context(|| format!("cannot run {}", self.path.display()))
    }
}

/// A command's words and script, with all the options that they give.
pub struct Request {
    pub client: Client,
    pub words: Vec<String>,
    pub line: CommandLine,
    /// Empty but for sbatch.
    pub script: String,
    pub typed: Options,
    pub slurm_options: BTreeMap<String, String>,
    /// The start of the pyxis container that they ask for.
    pub pyxis: Option<Vec<String>>,
}

impl Request {
    pub fn new(
        client: Client,
        words: &[String],
        line: CommandLine,
        script: String,
        environment: &Environment,
    ) -> Result<Self> {
        let directives = Self::directives_of(&line, &script);
        let mut typed = Options::default();
        directives.apply(&mut typed)?;
        line.apply(&mut typed)?;
        typed.check()?;
        let slurm_options =
            in_force::options(client, &directives.line, environment, &line, submission::read_file);
        let pyxis = container::start_of(&[&directives.line, &line], environment);
        let (words, none) = (words.into(), Options::default());
        Ok(Self { client, words, line, script, typed: none, slurm_options, pyxis }.with(typed))
    }

    /// A service that starts first runs in the script's image too, whatever the site's default is.
    pub fn with(self, mut typed: Options) -> Self {
        let image =
            self.pyxis.as_ref().filter(|_| self.client == Client::Sbatch && typed.model.is_some());
        typed.command = typed.command.or(image.map(|start| [start, &["vllm".into()][..]].concat()));
        Self { typed, ..self }
    }

    /// sbatch reads none in the text of `--wrap`.
    pub fn directives_of<'a>(line: &CommandLine, script: &'a str) -> Directives<'a> {
        Directives::read(if line.has("wrap") { "" } else { script })
    }

    pub fn operands(&self) -> &[String] {
        self.line.operands(&self.words)
    }

    pub fn submission<'a>(&'a self, site: &'a Site) -> Submission<'a> {
        let mut options = self.typed.clone();
        site.complete(&mut options);
        let scontrol = slurm::program("scontrol").unwrap_or_default();
        Submission {
            client: self.client,
            arguments: &self.words,
            line: &self.line,
            script: &self.script,
            slurm_options: &self.slurm_options,
            are_options_hidden: false,
            slurm_bin: scontrol.parent().map(text::from_os).unwrap_or_default(),
            options,
            site,
        }
    }
}
