//! What a script's text gives away about its servers and its GPUs. All of it is a guess.

use super::script::{GPU_COUNT, Reader, is_known};
use crate::options::Options;
use crate::shape::{Shape, Sizes};
use crate::text::{count, quoted};
use crate::values::{Instances, MAX_COUNT};
use crate::vllm::command::{ServerCommand, Verb};
use crate::vllm::config::Config;
use crate::vllm::flags::Flags;
use std::collections::{BTreeMap, BTreeSet};

const TP: &str = "tensor-parallel-size";
const PP: &str = "pipeline-parallel-size";
const PCP: &str = "prefill-context-parallel-size";
const DP: &str = "data-parallel-size";

/// What a script will start with.
pub struct Surroundings<'a> {
    pub folder: String,
    pub variables: BTreeMap<String, String>,
    pub arguments: Vec<String>,
    /// The text of a file, by its full path.
    pub read: &'a dyn Fn(&str) -> Option<String>,
}

impl Surroundings<'_> {
    /// The variables that a job gets from `environment` under Slurm's `--export`.
    pub fn exported(
        mut environment: BTreeMap<String, String>,
        export: Option<&str>,
    ) -> BTreeMap<String, String> {
        let entries: Vec<&str> = export.unwrap_or("ALL").split(',').collect();
        if !entries.iter().any(|entry| entry.eq_ignore_ascii_case("all")) {
            environment.retain(|name, _| name == "HOME" || entries.contains(&name.as_str()));
        }
        let given = entries.iter().filter_map(|entry| entry.split_once('='));
        environment.extend(given.map(|(name, value)| (name.into(), value.into())));
        environment
    }
}

impl Default for Surroundings<'_> {
    fn default() -> Self {
        let (folder, variables, arguments) = Default::default();
        Self { folder, variables, arguments, read: &|_| None }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Hints {
    /// In the order of their starts.
    pub(super) servers: Vec<Server>,
    /// The GPUs that other programs are pinned to.
    pub(super) claimed: BTreeSet<u32>,
    /// Whether some program's size follows from the job's GPUs.
    pub(super) counts_gpus: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Server {
    pub args: Vec<String>,
    /// The file of `--config`, if it can be read.
    pub config: Option<Config>,
    pub pin: Option<Vec<u32>>,
    pub step: Option<SrunStep>,
    /// Whether the servers before it may have ended.
    pub follows_a_stop: bool,
    /// Its whole command, working directory and `PATH`, as far as the script shows them.
    pub command: Option<ServerCommand>,
    pub folder: Option<String>,
    pub search_path: Option<String>,
}

/// An `srun` that names its number of nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct SrunStep {
    pub nodes: u32,
    /// Whether it also says which, so that it need not be on the script's node.
    pub is_placed: bool,
}

impl Hints {
    /// From the text alone.
    pub fn read(script: &str) -> Self {
        Self::read_in(script, &Options::default(), &Surroundings::default())
    }

    pub fn read_in(script: &str, options: &Options, surroundings: &Surroundings) -> Self {
        let mut reader = Reader::new(surroundings);
        if let Some(model) = &options.model {
            reader.server(
                [model].into_iter().chain(options.args.iter().flatten()).cloned().collect(),
                None,
            );
        }
        reader.read(script);
        let mut hints = reader.found;
        if options.model.is_some() {
            hints.servers.truncate(1);
        }
        // Beside a server, or on the job's Ray, an `LLM` is one of the script's other programs.
        if hints.servers.is_empty() && !options.ray {
            hints.servers = reader.llms;
        }
        // With no server in sight, any of those programs may be the one that starts it.
        if hints.servers.is_empty() {
            hints.claimed.clear();
        }
        // What the script gives to both, it means them to share.
        for gpu in hints.servers.iter().flat_map(|server| server.pin.iter().flatten()) {
            hints.claimed.remove(gpu);
        }
        let counts = |server: &Server| {
            let flags = server.flags();
            [TP, PP, PCP, DP]
                .iter()
                .filter_map(|name| flags.value(name))
                .any(|n| n.contains(GPU_COUNT))
        };
        hints.counts_gpus |= hints.servers.iter().any(counts);
        hints
    }

    pub(super) fn has_llm(&self) -> bool {
        self.servers.iter().filter_map(|it| it.command.as_ref()).any(|it| it.verb == Verb::Llm)
    }

    /// A line for each finding, for the log. It leaves out the servers' words, which may hold keys.
    pub fn describe(&self, options: &Options) -> String {
        let mut lines = vec![format!("the script starts {}", count(self.servers.len(), "server"))];
        for (server, number) in self.servers.iter().zip(1..) {
            let (Shape { tp, width, instances }, assumed) = server.shape(options, None);
            let instances = match instances {
                Instances::Exactly(number) => count(number, "instance"),
                Instances::Between(range) => format!("{range} instances"),
                Instances::Auto => "as many instances as fit".into(),
            };
            let mut facts = vec![format!("{instances} of {}, TP {tp}", count(width, "GPU"))];
            facts.extend(assumed);
            facts.extend(server.pin.as_ref().map(|gpus| format!("pinned to GPUs {gpus:?}")));
            facts.extend(
                server.step.map(|step| format!("in a step of {}", count(step.nodes, "node"))),
            );
            facts.extend(server.follows_a_stop.then(|| "after an earlier one has stopped".into()));
            lines.push(format!("server {number}: {}", facts.join("; ")));
        }
        if !self.claimed.is_empty() {
            lines.push(format!("its other programs are pinned to GPUs {:?}", self.claimed));
        }
        if self.counts_gpus {
            lines.push("it computes a size from the job's GPUs".into());
        }
        lines.join("\n")
    }
}

impl Server {
    pub fn flags(&self) -> Flags {
        self.flags_with(&[])
    }

    fn flags_with(&self, more: &[String]) -> Flags {
        let mut flags = Flags::parse(&[&self.args[..], more].concat());
        flags.set_config(self.config.clone().unwrap_or_default());
        flags
    }

    /// Whether every name that the `only` option could match is in the script's text.
    pub fn has_known_names(&self) -> bool {
        let flags = self.flags();
        let served = flags.values("served-model-name").unwrap_or_default();
        flags.model().is_some_and(|model| is_known(crate::text::base_name(model)))
            && served.iter().all(|name| is_known(name))
            && (self.config.is_some() || flags.config_path().is_none())
    }

    pub fn computes_tp(&self) -> bool {
        is_computed(&self.flags(), TP)
    }

    /// Flags for the sizes that the script computes.
    pub fn assumed_sizes(&self, tp: Option<u32>) -> Vec<String> {
        let flags = self.flags();
        [(TP, tp.unwrap_or(1)), (PP, 1), (PCP, 1), (DP, 1)]
            .into_iter()
            .filter(|(name, _)| is_computed(&flags, name))
            .map(|(name, size)| format!("--{name}={size}"))
            .collect()
    }

    /// The shape that planning will give it, and what had to be assumed for that.
    pub fn shape(&self, options: &Options, script_gpus: Option<u32>) -> (Shape, Vec<String>) {
        let flags = self.flags();
        let tp = script_gpus.filter(|gpus| *gpus <= MAX_COUNT);
        let shape = Sizes::of(&self.flags_with(&self.assumed_sizes(tp)), options)
            .unwrap_or_else(|_| Sizes::of_options(options))
            .shape;

        let computed = "since the script computes it";
        let source = match flags.config_path() {
            _ if is_computed(&flags, TP) && tp.is_some() => "the script's GPUs a node".into(),
            _ if is_computed(&flags, TP) => computed.into(),
            _ if flags.has(TP) && options.model.is_some() => {
                format!("from {}", options.flag("args"))
            }
            _ if flags.has(TP) => "the script's flag".into(),
            Some(path) if self.config.is_none() => match is_known(path) {
                true => format!("since {} cannot be read yet", quoted(path)),
                false => "since the script computes its --config".into(),
            },
            _ => "the default".to_owned(),
        };
        let assumptions = [
            (options.tp.is_none(), format!("{}={}, {source}", options.flag("tp"), shape.tp)),
            (
                options.pp.is_none() && is_computed(&flags, PP),
                format!("{}=1, {computed}", options.flag("pp")),
            ),
            (is_computed(&flags, PCP), format!("--{PCP}=1, {computed}")),
            (
                options.instances.is_none() && is_computed(&flags, DP),
                format!("{}=1, {computed}", options.flag("instances")),
            ),
        ];
        (shape, assumptions.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect())
    }
}

fn is_computed(flags: &Flags, name: &str) -> bool {
    !matches!(flags.number(name), Ok(None | Some(1..=MAX_COUNT)))
}
