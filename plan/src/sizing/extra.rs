//! The options of an extra job: the smallest job that holds one replica.

use super::need::Need;
use super::search::Choice;
use super::{Ask, Hints, Policy, Sized, flags, unseen};
use crate::options::Options;
use crate::shape::Shape;
use crate::slurm::records::Partition;
use crate::submission::command_line::{self, Boundary, CommandLine, Name};
use crate::submission::{Client, in_force};
use crate::text::{count, quoted};
use crate::values::Instances;
use crate::{Result, refuse};
use std::collections::BTreeMap;

/// What an extra job has of its home: the option, its field in Slurm's record, and sbatch's variable.
pub const INHERITED: [(&str, &str, &str); 5] = [
    ("account", "Account", "SBATCH_ACCOUNT"),
    ("partition", "Partition", "SBATCH_PARTITION"),
    ("qos", "QOS", "SBATCH_QOS"),
    ("constraint", "Features", "SBATCH_CONSTRAINT"),
    ("time", "TimeLimit", "SBATCH_TIMELIMIT"),
];

/// With these, the service could not find, start or end its job.
const RESERVED: &str = "array clusters container export export-file external get-user-env help \
    job-name requeue test-only usage version wait wrap";

fn scan(words: &[String]) -> CommandLine {
    command_line::scan(Client::Sbatch, words, Boundary::Ask(&|_| true))
}

/// Checks the value of the `extra-jobs` option.
fn check(words: &[String]) -> Result<()> {
    let line = scan(words);
    if let Some(word) = words.get(line.end) {
        refuse!("{} is no option; give only sbatch's, such as '-p gpu -t 4:00:00'", quoted(word));
    }
    for given in &line.options {
        let word = quoted(&words[given.words.start]);
        match given.name {
            Name::Ours(_) => refuse!("{word} is not sbatch's own; give it outside the quotes"),
            Name::Slurm(name) if name.starts_with("container-") => {
                refuse!("replicas run in the script's own container; drop {word}")
            }
            Name::Slurm(name) if RESERVED.split(' ').any(|reserved| reserved == name) => {
                refuse!("the service names, starts and ends these jobs itself; drop {word}")
            }
            _ => {}
        }
    }
    Ok(())
}

/// The size of a home that holds no instance: as it is.
pub(super) fn empty_home(options: &Options, hints: &Hints, ask: &Ask) -> Result<Option<Sized>> {
    let Some(range) = options.range().filter(|range| range.min == 0) else { return Ok(None) };
    let fix = format!("{}=1-{}", options.flag("instances"), range.max);
    let idle = ask.gpus_a_node().map(|gpus| {
        format!(
            "no instance runs in this job itself, which asks for {} a node; ask for none, or give {fix}",
            count(gpus, "GPU")
        )
    });
    let llm = format!("the first instance of an LLM() is the script's own, so give {fix}");
    let warning = if hints.has_llm() { Some(llm) } else { idle };
    Ok(Some(Sized { warnings: Vec::from_iter(warning), ..Sized::default() }))
}

/// The shape of the replicas, as far as the home's script shows it.
pub fn shape(options: &Options, hints: &Hints, home: &Ask) -> Shape {
    Need::new(options, hints, home).shape
}

/// An extra job as the user and the home describe it, before it is sized.
pub struct ExtraJob {
    pub ask: Ask,
    /// The home's options, and then the user's, which win.
    words: Vec<String>,
}

impl ExtraJob {
    /// `home` has options of [`INHERITED`]. `gpu_kind` is the type of the home's GPUs.
    pub fn new(
        options: &Options,
        home: &BTreeMap<&'static str, String>,
        gpu_kind: Option<&str>,
        read: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let own = options.extra_jobs.clone().unwrap_or_default();
        check(&own)?;
        let inherited = home.iter().map(|(name, value)| format!("--{name}={value}"));
        let words = Vec::from_iter(inherited.chain(own));
        let (line, none) = (scan(&words), CommandLine::default());
        let mut current = in_force::options(Client::Sbatch, &none, &BTreeMap::new(), &line, read);
        let names_gpus = line.typed.keys().any(|name| name.starts_with("gpus") || *name == "gres");
        // Another partition may have other GPUs.
        let is_beside_home = line.typed.get("partition") == home.get("partition");
        if let Some(kind) = gpu_kind.filter(|_| is_beside_home && !names_gpus) {
            current.insert("gres".into(), format!("gpu:{kind}:0"));
        }
        Ok(Self { ask: Ask::new(&current, &line.typed)?, words })
    }

    /// All the words for sbatch. With no `partitions`, the nodes are taken to be of the usual kind.
    pub fn sized(&self, shape: Shape, partitions: Option<&[Partition]>) -> Result<Vec<String>> {
        let mut one = Options::default();
        (one.tp, one.pp) = (Some(shape.tp), Some(shape.width / shape.tp));
        one.instances = Some(Instances::Exactly(1));
        let (ask, hints) = (&self.ask, Hints::default());
        let flags = match partitions {
            Some(all) => super::size(&one, &hints, ask, all, Policy::default())?.flags,
            None => {
                let need = Need::new(&one, &hints, ask).with_nothing_added();
                let (nodes, gpus) = (ask.typed_or_script_nodes(), ask.gpus_a_node());
                let choice = unseen::enough(&need, ask, &Choice { nodes, gpus, tasks: None });
                choice.map(|choice| flags::for_nodes_and_gpus(ask, &choice)).unwrap_or_default()
            }
        };
        Ok([flags, self.words.clone()].concat())
    }

    /// The option that keeps a job off `nodes`, and off those that the user has excluded.
    pub fn excluding(&self, nodes: &[String]) -> Option<String> {
        let all = [&self.ask.exclude, nodes].concat();
        (!nodes.is_empty()).then(|| format!("--exclude={}", all.join(",")))
    }
}
