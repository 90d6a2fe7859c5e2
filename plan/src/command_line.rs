//! Finds the options that were typed on sbatch, srun or salloc.
//!
//! Slurm cannot say whether a value came from the command line or from an `#SBATCH` line.

use std::collections::BTreeMap;

/// The options that sizing reads, by their long names.
pub const READ: &[&str] = &[
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "ntasks-per-gpu",
    "nodelist",
    "nodefile",
    "exclude",
    "relative",
    "cpus-per-task",
    "cpus-per-gpu",
    "mincpus",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "gres",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "gpus-per-socket",
    "sockets-per-node",
    "tres-per-task",
    "exclusive",
    "partition",
    "constraint",
    "clusters",
    "hint",
    "threads-per-core",
    "no-kill",
    "jobid",
    "container",
    "wrap",
    "wait",
    "chdir",
    "export",
];

const SHORT: &[(char, &str)] = &[
    ('N', "nodes"),
    ('n', "ntasks"),
    ('w', "nodelist"),
    ('F', "nodefile"),
    ('x', "exclude"),
    ('r', "relative"),
    ('c', "cpus-per-task"),
    ('G', "gpus"),
    ('p', "partition"),
    ('C', "constraint"),
    ('M', "clusters"),
    ('D', "chdir"),
    ('k', "no-kill"),
    ('h', "help"),
    ('V', "version"),
];

/// Short options whose value may be the next word. `-W` is one on srun alone.
const SHORT_WITH_VALUE: &str = "AabDMCScdmexBGiJLTFwNnopqrt";
/// Short options whose value, if any, is attached.
const SHORT_WITH_OPTIONAL_VALUE: &str = "IKk";
/// Those of [`READ`] that never take the next word.
const SWITCHES: &[&str] = &["exclusive", "no-kill", "wait"];
/// Other common options that are known to take the next word.
const WITH_VALUE: &[&str] = &[
    "account",
    "array",
    "begin",
    "comment",
    "dependency",
    "distribution",
    "error",
    "input",
    "job-name",
    "licenses",
    "mail-type",
    "mail-user",
    "mpi",
    "open-mode",
    "output",
    "qos",
    "reservation",
    "signal",
    "time",
    "time-min",
    "tmp",
    "cpu-bind",
    "gpu-bind",
];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct CommandLine {
    /// Values by long name; a switch has an empty one.
    pub typed: BTreeMap<&'static str, String>,
    /// The position of the first word that may be the script or the command.
    pub operand: Option<usize>,
}

/// Scans the words after the command's name. Where Slurm has already parsed them, `known_options`
/// says how many are options; otherwise any word that may be an operand ends the scan.
pub fn scan(words: &[String], known_options: Option<usize>) -> CommandLine {
    let end = known_options.unwrap_or(words.len()).min(words.len());
    let mut line = CommandLine::default();
    let mut rest = words[..end].iter().enumerate();
    while let Some((position, word)) = rest.next() {
        let mut next_word = || rest.next().map(|(_, word)| word.clone()).unwrap_or_default();
        if word == "--" {
            line.operand = Some(position + 1).filter(|next| *next < words.len());
            return line;
        } else if let Some(long) = word.strip_prefix("--") {
            let (name, attached) = long.split_once('=').map_or((long, None), |(n, v)| (n, Some(v)));
            let known = resolve(name);
            let value = match attached {
                Some(value) => value.to_owned(),
                None if takes_next_word(known.unwrap_or(name)) => next_word(),
                None => String::new(),
            };
            line.typed.extend(known.map(|name| (name, value)));
        } else if let Some(letters) = word.strip_prefix('-').filter(|letters| !letters.is_empty()) {
            for (at, letter) in letters.char_indices() {
                let attached = &letters[at + letter.len_utf8()..];
                let needs_value = SHORT_WITH_VALUE.contains(letter);
                let takes_rest = needs_value || SHORT_WITH_OPTIONAL_VALUE.contains(letter);
                let value = match attached {
                    "" if needs_value => next_word(),
                    _ if takes_rest => attached.to_owned(),
                    _ => String::new(),
                };
                let name = SHORT.iter().find(|(short, _)| *short == letter);
                line.typed.extend(name.map(|(_, name)| (*name, value)));
                if takes_rest {
                    break;
                }
            }
        } else if known_options.is_none() {
            line.operand = Some(position);
            return line;
        }
    }
    line.operand = Some(end).filter(|end| *end < words.len());
    line
}

/// The option that `name` is, or abbreviates. Slurm has refused ambiguous abbreviations.
fn resolve(name: &str) -> Option<&'static str> {
    if name == "tasks-per-node" {
        return Some("ntasks-per-node");
    }
    let names = || READ.iter().chain(&["help", "usage", "version"]).copied();
    names().find(|known| *known == name).or_else(|| names().find(|known| known.starts_with(name)))
}

fn takes_next_word(name: &str) -> bool {
    match name.strip_prefix("vllm-") {
        Some(ours) => crate::options::TABLE.iter().any(|s| s.name == ours && s.value.is_some()),
        None => WITH_VALUE.contains(&name) || (READ.contains(&name) && !SWITCHES.contains(&name)),
    }
}
