//! The one table of options: `--vllm-NAME` on Slurm's commands, `--NAME` on `slurm-vllm`.

use crate::network::Iface;
use crate::text::quoted;
use crate::values::{self, Backend, Instances, Layout, MAX_COUNT, NodeChoice, Range};
use crate::{Result, refuse};
use std::collections::BTreeMap;
use std::time::Duration;

/// The longest value, in bytes.
pub const MAX_VALUE: usize = 16 * 1024;
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub struct Spec {
    pub name: &'static str,
    /// What the value is called in help; `None` for a switch.
    pub value: Option<&'static str>,
    pub help: &'static str,
    apply: fn(&mut Options, &str) -> Result<()>,
    /// The field's value as `apply` reads it back; `None` if the field is not set.
    show: fn(&Options) -> Option<String>,
}

macro_rules! spec {
    ($name:literal, $value:expr, $help:literal, |$text:pat_param| $field:ident = $parsed:expr, $show:expr) => {
        Spec {
            name: $name,
            value: $value,
            help: $help,
            apply: |options, $text| {
                options.$field = $parsed;
                Ok(())
            },
            show: |options| $show(&options.$field),
        }
    };
}

fn plain(value: &Option<impl ToString>) -> Option<String> {
    value.as_ref().map(ToString::to_string)
}

fn switch(is_on: &bool) -> Option<String> {
    is_on.then(String::new)
}

fn words(words: &Option<Vec<String>>) -> Option<String> {
    words.as_ref().map(shell_words::join)
}

fn time(time: &Option<Duration>) -> Option<String> {
    time.map(|time| match time {
        values::NEVER => "off".into(),
        _ => format!("{}.{:09}s", time.as_secs(), time.subsec_nanos()),
    })
}

fn octal(mode: &Option<u32>) -> Option<String> {
    mode.map(|mode| format!("{mode:o}"))
}

#[rustfmt::skip]
pub const TABLE: &[Spec] = &[
    spec!("tp", Some("N"), "tensor parallel size of one instance (default: the script's flag, else 1)",
        |text| tp = Some(values::whole_number(text, 1, MAX_COUNT)?), plain),
    spec!("pp", Some("N"), "pipeline parallel size of one instance (default: the script's flag, else 1)",
        |text| pp = Some(values::whole_number(text, 1, MAX_COUNT)?), plain),
    spec!("instances", Some("N|MIN-MAX|auto"), "copies of the model; a range follows the load, with extra jobs; auto is as many as fit (default: the script's DP size, else 1)",
        |text| instances = Some(values::instances(text)?), plain),
    spec!("extra-jobs", Some("WORDS"), "sbatch options for the extra jobs of a range, over the job's account, partition, QOS, constraint and time",
        |text| extra_jobs = Some(values::words(text)?), words),
    spec!("name", Some("NAME"), "the service's name, which commands take for a job id, and under which later jobs keep its key and port (default: the model's)",
        |text| name = Some(values::name(text)?), plain),
    spec!("ep", None, "expert parallel across the instances",
        |_| ep = true, switch),
    spec!("layout", Some("dp|replicas"), "one data-parallel group, or independent servers behind a gateway",
        |text| layout = Some(values::layout(text)?), plain),
    spec!("backend", Some("auto|ray|mp"), "what joins nodes (default: auto)",
        |text| backend = values::backend(text)?, plain),
    spec!("ray", None, "start only a Ray cluster before the script, and export RAY_ADDRESS",
        |_| ray = true, switch),
    spec!("model", Some("MODEL"), "serve MODEL first, then run the script with OPENAI_BASE_URL and OPENAI_API_KEY",
        |text| model = Some(text.into()), plain),
    spec!("args", Some("WORDS"), "more vLLM flags for the managed service",
        |text| args = Some(values::words(text)?), words),
    spec!("port", Some("N"), "port of the managed service (default: a free one)",
        |text| port = Some(values::whole_number(text, 1024, 65_535)? as u16), plain),
    spec!("command", Some("WORDS"), "how to run vllm for a managed service or a Ray cluster (default: vllm)",
        |text| command = Some(values::words(text)?), words),
    spec!("only", Some("MODEL"), "apply the options to this server alone, when a script starts several",
        |text| only = Some(text.into()), plain),
    spec!("nodes", Some("LIST"), "the nodes to use, by name or position (0-1), leaving the rest to the script",
        |text| nodes = Some(NodeChoice::parse(text)?), plain),
    spec!("iface", Some("NAME|CIDR"), "network for rendezvous (default: the one that reaches the head)",
        |text| iface = Some(Iface::parse(text)?), plain),
    spec!("timeout", Some("DURATION|off"), "give up when a start makes no progress for this long (default: 30m)",
        |text| timeout = Some(values::limit(text)?), time),
    spec!("stall-timeout", Some("DURATION|off"), "give up on a server that has work and makes no token for this long (default: vLLM's own limit, 5m)",
        |text| stall_timeout = Some(values::limit(text)?), time),
    spec!("silence-timeout", Some("DURATION|off"), "give up on a node that has been silent for this long; requests leave it after 12s (default: Slurm's SlurmdTimeout)",
        |text| silence_timeout = Some(values::limit(text)?), time),
    spec!("script-timeout", Some("DURATION|off"), "end a script that has waited for a dead service for this long (default: 1m)",
        |text| script_timeout = Some(values::limit(text)?), time),
    spec!("restarts", Some("N"), "restarts of a group that had been serving; serving earns them back (default: 3 for replicas, else 0)",
        |text| restarts = Some(values::whole_number(text, 0, MAX_COUNT)?), plain),
    spec!("idle-timeout", Some("DURATION"), "end a service that has had no request for this long (default: off)",
        |text| idle_timeout = if text.eq_ignore_ascii_case("off") { None } else { Some(values::duration(text)?) }, time),
    spec!("scale-down-after", Some("DURATION|off"), "keep an extra job that the load has not needed for this long (default: 5m, and up to 15m for the last)",
        |text| scale_down_after = Some(values::limit(text)?), time),
    spec!("wake-timeout", Some("DURATION|off"), "how long a request waits while no replica serves, before it gets 503 (default: 10m)",
        |text| wake_timeout = Some(values::limit(text)?), time),
    spec!("log-dir", Some("DIR"), "per-rank logs and the service's state (default: slurm-JOB.vllm beside the job's output)",
        |text| log_dir = Some(text.into()), plain),
    spec!("log-mode", Some("MODE"), "permissions of the logs and the state, such as 640 for your group (default: 600)",
        |text| log_mode = Some(values::file_mode(text)?), octal),
];

/// How the user spells an option where it is being read: `--vllm-tp` or `--tp`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Spelling {
    #[default]
    Slurm,
    Own,
}

impl Spelling {
    pub fn flag(self, name: &str) -> String {
        match self {
            Self::Slurm => format!("--vllm-{name}"),
            Self::Own => format!("--{name}"),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Options {
    pub tp: Option<u32>,
    pub pp: Option<u32>,
    pub instances: Option<Instances>,
    pub extra_jobs: Option<Vec<String>>,
    pub name: Option<String>,
    pub ep: bool,
    pub layout: Option<Layout>,
    pub backend: Option<Backend>,
    pub ray: bool,
    pub model: Option<String>,
    pub args: Option<Vec<String>>,
    pub port: Option<u16>,
    pub command: Option<Vec<String>>,
    pub only: Option<String>,
    pub nodes: Option<NodeChoice>,
    pub iface: Option<Iface>,
    pub timeout: Option<Duration>,
    pub stall_timeout: Option<Duration>,
    pub silence_timeout: Option<Duration>,
    pub script_timeout: Option<Duration>,
    pub restarts: Option<u32>,
    pub idle_timeout: Option<Duration>,
    pub scale_down_after: Option<Duration>,
    pub wake_timeout: Option<Duration>,
    pub log_dir: Option<String>,
    pub log_mode: Option<u32>,
    pub spelling: Spelling,
    /// The options that were given the word for their default, `auto` or `off`, which leaves the
    /// field unset. They count as given, and beat an inherited value.
    defaults: BTreeMap<&'static str, String>,
}

/// What only the command that was given it acts on: steps and caught servers never inherit it.
const NOT_INHERITED: [&str; 5] = ["ray", "model", "args", "port", "command"];

impl Options {
    pub fn flag(&self, name: &str) -> String {
        self.spelling.flag(name)
    }

    pub fn is_empty(&self) -> bool {
        self.given().next().is_none()
    }

    /// The name and the value of each option that is set, in the table's order.
    fn given(&self) -> impl Iterator<Item = (&'static str, String)> {
        TABLE.iter().filter_map(|spec| {
            let value = (spec.show)(self).or_else(|| self.defaults.get(spec.name).cloned())?;
            Some((spec.name, value))
        })
    }

    /// Sets one option as a user typed it; the last value wins. A switch ignores `value`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let (spec, flag) = (self.spec(name)?, self.flag(name));
        if value.len() > MAX_VALUE {
            refuse!("{flag}: the value is longer than {MAX_VALUE} bytes; shorten it");
        }
        let value = value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        if let (Some(kind), "") = (spec.value, value) {
            refuse!("{flag} has no value; write {flag}={kind}");
        }
        self.apply(spec, value)
    }

    fn spec(&self, name: &str) -> Result<&'static Spec> {
        match TABLE.iter().find(|spec| spec.name == name) {
            Some(spec) => Ok(spec),
            None => refuse!("{} is not an option of this release", quoted(&self.flag(name))),
        }
    }

    fn apply(&mut self, spec: &Spec, value: &str) -> Result<()> {
        if let Err(advice) = (spec.apply)(self, value) {
            let flag = self.flag(spec.name);
            // The words of `args` may hold a key.
            if spec.name == "args" {
                refuse!("{flag}: {advice}");
            }
            let hint = match value.contains('$') {
                true => " (#SBATCH lines do not expand variables)",
                false => "",
            };
            refuse!("{flag} cannot be {}: {advice}{hint}", quoted(value));
        }
        match (spec.show)(self) {
            Some(_) => self.defaults.remove(spec.name),
            None => self.defaults.insert(spec.name, value.into()),
        };
        Ok(())
    }

    /// Refuses options that contradict each other.
    pub fn check(&self) -> Result<()> {
        let flag = |name| self.flag(name);
        let (ray, model) = (flag("ray"), flag("model"));
        if self.ep && self.layout == Some(Layout::Replicas) {
            refuse!(
                "{} shares experts across one data-parallel group, so it cannot go with {}=replicas; drop one",
                flag("ep"),
                flag("layout")
            );
        }
        if self.ray && self.model.is_some() {
            refuse!(
                "{ray} starts only Ray, so it cannot go with {model}; for a service on Ray, use {}=ray",
                flag("backend")
            );
        }
        for (name, is_given) in [("args", self.args.is_some()), ("port", self.port.is_some())] {
            if self.model.is_none() && is_given {
                refuse!(
                    "{} is for a managed service; add {model}, or put vLLM's own flags on the `vllm serve` command",
                    flag(name)
                );
            }
        }
        if self.command.is_some() && self.model.is_none() && !self.ray {
            refuse!("{} needs {model} or {ray}; add one, or drop it", flag("command"));
        }
        self.check_range()?;
        let width = u64::from(self.tp.unwrap_or(1)) * u64::from(self.pp.unwrap_or(1));
        let instances = match self.instances {
            Some(Instances::Exactly(max) | Instances::Between(Range { max, .. })) => max,
            _ => 1,
        };
        if width * u64::from(instances) > u64::from(MAX_COUNT) {
            refuse!(
                "{}, {} and {} multiply to more than {MAX_COUNT} GPUs; lower one",
                flag("tp"),
                flag("pp"),
                flag("instances")
            );
        }
        Ok(())
    }

    fn check_range(&self) -> Result<()> {
        let instances = self.flag("instances");
        let Some(range) = self.range() else {
            let given = [
                ("extra-jobs", self.extra_jobs.is_some()),
                ("scale-down-after", self.scale_down_after.is_some()),
            ];
            return match given.into_iter().find(|(_, is_given)| *is_given) {
                Some((name, _)) => {
                    refuse!("{} needs a range; add one, such as {instances}=0-4", self.flag(name))
                }
                None => Ok(()),
            };
        };
        let rivals = [
            (self.flag("ep"), self.ep),
            (self.flag("ray"), self.ray),
            (self.flag("layout") + "=dp", self.layout == Some(Layout::Dp)),
        ];
        match rivals.into_iter().find(|(_, is_given)| *is_given) {
            Some((rival, _)) => refuse!(
                "{instances}={range} runs replicas that come and go, so it cannot go with {rival}; drop that, or give one number"
            ),
            None => Ok(()),
        }
    }

    pub fn range(&self) -> Option<Range> {
        if let Some(Instances::Between(range)) = self.instances { Some(range) } else { None }
    }

    pub fn names_a_size(&self) -> bool {
        self.tp.is_some() || self.pp.is_some() || self.instances.is_some()
    }

    /// Whether something starts before the script does.
    pub fn starts_first(&self) -> bool {
        self.ray || self.model.is_some()
    }

    /// These options over those that `job` passes down.
    pub fn over(&self, job: &Self) -> Result<Self> {
        let is_taken = |name: &str| name == "name" && job.starts_first();
        let inherited =
            job.given().filter(|(name, _)| !NOT_INHERITED.contains(name) && !is_taken(name));
        self.rebuilt(inherited.chain(self.given()))
    }

    /// Only the options that say nothing about a server's size or place.
    pub fn for_another_server(&self) -> Result<Self> {
        let general = [
            "iface",
            "timeout",
            "stall-timeout",
            "silence-timeout",
            "script-timeout",
            "log-dir",
            "log-mode",
        ];
        self.rebuilt(self.given().filter(|(name, _)| general.contains(name)))
    }

    fn rebuilt<'a>(&self, given: impl Iterator<Item = (&'a str, String)>) -> Result<Self> {
        let mut options = Self::spelled(self.spelling);
        for (name, value) in given {
            options.apply(self.spec(name)?, &value)?;
        }
        Ok(options)
    }

    pub fn spelled(spelling: Spelling) -> Self {
        Self { spelling, ..Self::default() }
    }

    /// One line for an environment variable, with every option that is set. It uses the documented
    /// names and values, so that a later release reads it too.
    pub fn encode(&self) -> String {
        shell_words::join(self.given().map(|(name, value)| format!("{name}={value}")))
    }

    pub fn decode(line: &str) -> Result<Self> {
        let words = values::words(line)?;
        let pairs = words.iter().map(|word| word.split_once('=').unwrap_or((word, "")));
        Self::default().rebuilt(pairs.map(|(name, value)| (name, value.into())))
    }
}
