//! Finds the options that were typed on sbatch, srun or salloc, as `getopt_long` does.

use super::{Client, known};
use crate::options::{Options, TABLE};
use crate::text::quoted;
use crate::{Result, refuse};
use std::collections::BTreeMap;
use std::ops::Range;

/// What all of our options begin with.
pub const PREFIX: &str = "--vllm-";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct CommandLine {
    /// Slurm's options by their long names, each with its last value. A switch has an empty one.
    pub typed: BTreeMap<&'static str, String>,
    /// All options, in their order.
    pub options: Vec<Given>,
    /// The position after the last option.
    pub end: usize,
    /// The position of the script or the command.
    pub operand: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Given {
    pub name: Name,
    pub value: Option<String>,
    /// Where it stands. Short options can share a word.
    pub words: Range<usize>,
}

impl Given {
    pub(super) fn is_ours_or(&self, slurms: &[&str]) -> bool {
        matches!(self.name, Name::Ours(_))
            || matches!(self.name, Name::Slurm(name) if slurms.contains(&name))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Name {
    Slurm(&'static str),
    /// What follows [`PREFIX`], in full if it abbreviates one of our options.
    Ours(String),
    /// A site's, a later Slurm's, or a mistake.
    Unknown,
}

/// How to tell where the options end.
#[derive(Clone, Copy)]
pub enum Boundary<'a> {
    /// Slurm has parsed the words, and took this many for options.
    Known(usize),
    /// At the first word that may be the script or the command.
    Earliest,
    /// This says whether the unknown option at a position takes the next word.
    Ask(&'a dyn Fn(usize) -> bool),
}

/// Scans the words after the command's name.
pub fn scan(client: Client, words: &[String], boundary: Boundary) -> CommandLine {
    let limit = match boundary {
        Boundary::Known(count) => count.min(words.len()),
        _ => words.len(),
    };
    let mut line = CommandLine::default();
    while let Some(word) = words[..limit].get(line.end).filter(|word| *word != "--") {
        let at = line.end;
        let is_plain = |word: &str| word == "-" || !word.starts_with('-');
        if is_plain(word) && !matches!(boundary, Boundary::Known(_)) {
            break;
        }
        let mut found = options_in(client, word);
        let next = words[..limit].get(at + 1);
        let takes_next = next.is_some_and(|next| match (found.last(), boundary) {
            (Some((Name::Slurm(name), None)), _) => known::takes_next_word(client, name),
            (Some((Name::Ours(name), None)), _) => {
                TABLE.iter().any(|spec| spec.name == name && spec.value.is_some())
            }
            (Some((Name::Unknown, None)), Boundary::Ask(ask)) => is_plain(next) && ask(at),
            _ => false,
        });
        if let Some((_, value)) = found.last_mut().filter(|_| takes_next) {
            *value = next.cloned();
        }
        line.end += 1 + usize::from(takes_next);
        for (name, value) in found {
            if let Name::Slurm(name) = name {
                line.typed.insert(name, value.clone().unwrap_or_default());
            }
            line.options.push(Given { name, value, words: at..line.end });
        }
    }
    let has_dashes = words[..limit].get(line.end).is_some_and(|word| word == "--");
    line.operand = Some(line.end + usize::from(has_dashes)).filter(|at| *at < words.len());
    line
}

/// The options in one word, each with the value that is attached to it.
fn options_in(client: Client, word: &str) -> Vec<(Name, Option<String>)> {
    if word.starts_with("--") {
        let (flag, value) = word.split_once('=').map_or((word, None), |(f, v)| (f, Some(v)));
        let name = match flag.strip_prefix(PREFIX) {
            Some(typed) => {
                let full = known::resolve(typed, TABLE.iter().map(|spec| spec.name));
                Name::Ours(full.unwrap_or(typed).into())
            }
            None => known::long(&flag[2..]).map_or(Name::Unknown, Name::Slurm),
        };
        return vec![(name, value.map(String::from))];
    }
    let letters = word.strip_prefix('-').unwrap_or("");
    let mut found = Vec::new();
    for (at, letter) in letters.char_indices() {
        let (name, rest) = (known::short(letter), &letters[at + letter.len_utf8()..]);
        let takes_rest = known::has_optional_value(letter)
            || name.is_some_and(|name| known::takes_next_word(client, name));
        let value = (takes_rest && !rest.is_empty()).then(|| rest.to_owned());
        found.push((name.map_or(Name::Unknown, Name::Slurm), value));
        if takes_rest {
            break;
        }
    }
    found
}

impl CommandLine {
    pub fn ours(&self) -> impl Iterator<Item = &Given> {
        self.options.iter().filter(|given| matches!(given.name, Name::Ours(_)))
    }

    pub fn has(&self, name: &str) -> bool {
        self.typed.contains_key(name)
    }

    /// Whether the command only prints something of itself.
    pub fn only_informs(&self) -> bool {
        ["help", "usage", "version", "autocomplete"].iter().any(|name| self.has(name))
    }

    /// The script or the command, with its arguments.
    pub fn operands<'a>(&self, words: &'a [String]) -> &'a [String] {
        &words[self.operand.unwrap_or(words.len())..]
    }

    /// The descriptor from which sbatch will read its script, if it is not to open a file.
    pub fn script_descriptor(&self, words: &[String]) -> Option<i32> {
        if self.has("wrap") || self.has("external") || self.only_informs() {
            return None;
        }
        match self.operands(words).first().map(String::as_str) {
            None | Some("/dev/stdin") => Some(0),
            Some(path) => path.strip_prefix("/dev/fd/")?.parse().ok(),
        }
    }

    /// The words of the options, without ours and without those of Slurm's in `dropped`.
    pub fn slurms_words(&self, words: &[String], dropped: &[&str]) -> Vec<String> {
        let mut kept = Vec::from_iter(words[..self.end].iter().map(Some));
        for given in self.options.iter().filter(|given| given.is_ours_or(dropped)) {
            kept[given.words.clone()].fill(None);
        }
        kept.into_iter().flatten().cloned().collect()
    }

    /// All the words but our options.
    pub fn without_ours(&self, words: &[String]) -> Vec<String> {
        [&self.slurms_words(words, &[]), &words[self.end..]].concat()
    }

    /// Sets those of our options that were typed.
    pub fn apply(&self, options: &mut Options) -> Result<()> {
        for Given { name, value, .. } in &self.options {
            let Name::Ours(name) = name else { continue };
            let flag = format!("{PREFIX}{name}");
            match TABLE.iter().find(|spec| spec.name == name) {
                None => {
                    refuse!(
                        "{} is not an option; `slurm-vllm help sbatch` lists them",
                        quoted(&flag)
                    )
                }
                Some(spec) if spec.value.is_none() && value.is_some() => {
                    refuse!("{flag} takes no value; write it alone, or leave it out")
                }
                Some(_) => options.set(name, value.as_deref().unwrap_or(""))?,
            }
        }
        Ok(())
    }
}
