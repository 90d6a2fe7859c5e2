//! A command line that starts a container, taken apart by its runtime's grammar.

use super::{ALL, Carried, Environment, Grammar, Image, Runtime, has};
use crate::text::{base_name, quoted};
use crate::{Result, refuse};

/// An option by its long name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Opt {
    pub name: String,
    pub value: Option<String>,
}

impl Opt {
    pub fn word(&self) -> String {
        match &self.value {
            Some(value) => format!("--{}={value}", self.name),
            None => format!("--{}", self.name),
        }
    }
}

#[derive(Clone)]
pub struct Start {
    pub runtime: &'static dyn Runtime,
    /// The program and its own options.
    pub program: Vec<String>,
    pub verb: &'static [&'static str],
    pub options: Vec<Opt>,
    /// Unless an option names it.
    pub image: Option<String>,
    /// An option that may or may not take the next word. Nothing after it has been read.
    pub unknown: Option<String>,
    /// Where further options can go, and where the container's command begins.
    options_end: usize,
    pub command: usize,
}

/// A flag's long name, if the grammar has it, and whether it takes a value.
fn look_up(grammar: &Grammar, flag: &str) -> Option<(&'static str, bool)> {
    let find = |list: &'static str| {
        list.split_whitespace().find_map(|entry| {
            let (letter, name) = entry.split_once('=').unwrap_or(("", entry));
            let typed = flag.strip_prefix("--").map_or((letter, &flag[1..]), |long| (name, long));
            (typed.0 == typed.1).then_some(name)
        })
    };
    find(grammar.with_value).map(|it| (it, true)).or(find(grammar.switches).map(|it| (it, false)))
}

fn is_option(word: &str) -> bool {
    word.len() > 1 && word.starts_with('-')
}

/// The options in `word`, and whether the last takes `next`. `None` if that cannot be known.
fn options_in(grammar: &Grammar, word: &str, next: Option<&String>) -> Option<(Vec<Opt>, bool)> {
    let opt =
        |name: &str, value: Option<&str>| Opt { name: name.into(), value: value.map(Into::into) };
    if let Some(long) = word.strip_prefix("--") {
        let takes_next = match (long.split_once('='), look_up(grammar, word)) {
            (Some((name, value)), _) => return Some((vec![opt(name, Some(value))], false)),
            (None, Some((_, takes_value))) => takes_value,
            // A site's or a later release's. No value looks like a further option.
            (None, None) => next.filter(|next| is_option(next)).map(|_| false)?,
        };
        let value = if takes_next { Some(next?.as_str()) } else { None };
        return Some((vec![opt(long, value)], takes_next));
    }
    let mut found = Vec::new();
    for (at, letter) in word.char_indices().skip(1) {
        let (name, takes_value) = look_up(grammar, &format!("-{letter}"))?;
        let rest = &word[at + letter.len_utf8()..];
        if takes_value || rest.starts_with('=') {
            let value =
                if rest.is_empty() { next? } else { rest.strip_prefix('=').unwrap_or(rest) };
            found.push(opt(name, Some(value)));
            return Some((found, rest.is_empty()));
        }
        found.push(opt(name, None));
    }
    Some((found, false))
}

/// The verb of a command that starts a container, and its position. Only options may precede it.
fn find_verb(grammar: &Grammar, words: &[String]) -> Option<(usize, &'static [&'static str])> {
    if grammar.verbs.is_empty() {
        return Some((1, &[]));
    }
    for at in 1..words.len() {
        let is_here = |verb: &&&[&str]| words[at..].iter().take(verb.len()).eq(verb.iter());
        if let Some(verb) = grammar.verbs.iter().find(is_here) {
            return Some((at, verb));
        }
        let before = words[at - 1].as_str();
        let is_switch = look_up(grammar, before).is_some_and(|(_, takes_value)| !takes_value);
        let is_value = before.starts_with('-') && !before.contains('=') && !is_switch;
        if !words[at].starts_with('-') && !is_value {
            break;
        }
    }
    None
}

impl Start {
    /// The container that `words` start, if their first is a runtime's program.
    pub fn read(words: &[String]) -> Option<Self> {
        let name = base_name(words.first()?);
        let runtime = *ALL.iter().find(|runtime| has(runtime.grammar().programs, name))?;
        let grammar = runtime.grammar();
        let (verb_at, verb) = find_verb(grammar, words)?;
        let (mut options, mut image, mut unknown) = (Vec::new(), None, None);
        let (mut at, mut options_end) = (verb_at + verb.len(), verb_at + verb.len());
        let needs_image = !matches!(grammar.image, Image::InOption(_));
        while let Some(word) = words.get(at) {
            if word == "--" {
                image = image.or_else(|| {
                    needs_image.then(|| words.get(at + 1).cloned())?.inspect(|_| at += 1)
                });
                at += 1;
                break;
            } else if is_option(word) {
                let Some((found, takes_next)) = options_in(grammar, word, words.get(at + 1)) else {
                    unknown = Some(word.clone());
                    break;
                };
                options.extend(found);
                at += 1 + usize::from(takes_next);
                options_end = at;
            } else if needs_image && image.is_none() {
                (image, at) = (Some(word.clone()), at + 1);
                if grammar.image == Image::AfterOptions {
                    break;
                }
            } else {
                break;
            }
        }
        let program = words[..verb_at].to_vec();
        let start =
            Self { runtime, program, verb, options, image, unknown, options_end, command: at };
        let is_whole = !needs_image || start.image.is_some() || start.unknown.is_some();
        let only_informs = start.has("help version usage");
        let is_plain_step =
            name == super::pyxis::PROGRAM && !start.has("container-image container-name");
        (is_whole && !only_informs && !is_plain_step).then_some(start)
    }

    /// The first container that is started anywhere in `words`, and its program's position.
    pub fn find(words: &[String]) -> Option<(usize, Self)> {
        (0..words.len()).find_map(|at| Some((at, Self::read(&words[at..])?)))
    }

    pub fn name(&self) -> &'static str {
        self.runtime.grammar().name
    }

    /// The words that this was read from, with what carries the hook in.
    pub fn with(&self, words: &[String], carried: &Carried) -> Vec<String> {
        let (before, after) = (&words[..self.options_end], &words[self.options_end..self.command]);
        [before, &carried.options, after, &carried.prefix, &words[self.command..]].concat()
    }

    /// How many of the words describe the container, and not its command.
    pub fn own_words<'a>(&self, words: &'a [String]) -> &'a [String] {
        &words[..words.len().min(self.command + 2 * usize::from(self.unknown.is_some()))]
    }

    /// Refuses a start of which no true copy can be made.
    pub fn check_understood(&self) -> Result<()> {
        match &self.unknown {
            Some(word) => refuse!(
                "the server's container cannot be started on other nodes, as slurm-vllm does not know whether {}'s {} takes a value; write it as --NAME=VALUE, or before another option",
                self.name(),
                quoted(word)
            ),
            None => Ok(()),
        }
    }

    /// Whether any of the options in the list is given, and not as `--name=false`.
    pub fn has(&self, names: &str) -> bool {
        self.options.iter().any(|it| has(names, &it.name) && it.value.as_deref() != Some("false"))
    }

    pub fn values<'a>(&'a self, names: &'a str) -> impl Iterator<Item = &'a str> {
        self.options.iter().filter(|it| has(names, &it.name)).filter_map(|it| it.value.as_deref())
    }

    /// The options as words, but for those in the list.
    pub(super) fn options_without(&self, names: &str) -> Vec<String> {
        self.options.iter().filter(|it| !has(names, &it.name)).map(Opt::word).collect()
    }

    pub fn image(&self) -> Option<&str> {
        match self.runtime.grammar().image {
            Image::InOption(name) => self.values(name).last(),
            _ => self.image.as_deref(),
        }
    }

    /// The binds that the options and the host's variables ask for, as source and target.
    pub fn binds(&self, host: &Environment) -> Vec<(String, String)> {
        let grammar = self.runtime.grammar();
        let variables = grammar.bind_variables.split(' ').filter_map(|name| host.get(name));
        let lists = self.values(grammar.binds).chain(variables.map(String::as_str));
        let listed = lists.flat_map(|list| list.split(grammar.bind_separator)).filter_map(|bind| {
            let mut parts = bind.split(':');
            let source = parts.next().filter(|source| !source.is_empty())?;
            Some((source.to_owned(), parts.next().unwrap_or(source).to_owned()))
        });
        let mounts = self.values("mount").filter_map(|mount| {
            let field = |names: &str| {
                let mut fields = mount.split(',').filter_map(|field| field.split_once('='));
                fields.find(|(name, _)| has(names, name)).map(|(_, path)| path.to_owned())
            };
            field("source src").zip(field("destination dst target"))
        });
        listed.chain(mounts).collect()
    }

    /// The same start with other paths for the image and the binds' sources, at the same targets.
    /// Also returns the host's variables that change.
    pub fn moved<'a>(
        &self,
        host: &Environment,
        other: impl Fn(&str) -> Option<&'a String>,
    ) -> (Self, Environment) {
        let grammar = self.runtime.grammar();
        let path = |path: &str| other(path).map_or(path.into(), String::clone);
        let binds = |list: &str| {
            let bind = |entry: &str| {
                let (source, rest) = entry.split_once(':').unwrap_or((entry, entry));
                other(source).map_or(entry.into(), |source| format!("{source}:{rest}"))
            };
            let separator = grammar.bind_separator;
            Vec::from_iter(list.split(separator).map(bind)).join(&separator.to_string())
        };
        let field = |field: &str| match field.split_once('=') {
            Some((name @ ("source" | "src"), source)) => format!("{name}={}", path(source)),
            _ => field.into(),
        };
        let mut moved = Self { image: self.image.as_deref().map(path), ..self.clone() };
        for Opt { name, value } in &mut moved.options {
            let Some(value) = value else { continue };
            *value = match name.as_str() {
                name if has(grammar.binds, name) => binds(value),
                name if matches!(grammar.image, Image::InOption(it) if it == name) => path(value),
                "mount" => Vec::from_iter(value.split(',').map(field)).join(","),
                _ => continue,
            };
        }
        let variables = grammar.bind_variables.split(' ').filter_map(|name| {
            let (before, after) = host.get(name).map(|list| (list, binds(list)))?;
            (after != *before).then(|| (name.to_owned(), after))
        });
        (moved, variables.collect())
    }
}
