//! A script's variables, and its words as the shell will expand them, as far as that can be known.

use super::syntax::{elements, group_length};
use crate::tasks::GPU_VARIABLES;
use std::collections::BTreeMap;

/// Stands in a value for text that is known only when the script runs.
pub const UNKNOWN: char = '\u{e000}';
/// The same, for text that follows from the job's GPUs.
pub const GPU_COUNT: char = '\u{e001}';
/// Parts an array's elements, and the words of an expansion.
const BREAK: char = '\u{e002}';

/// A script can double a value on every line.
const MAX_VALUE: usize = 64 * 1024;
const MAX_NESTING: usize = 32;

pub fn is_known(text: &str) -> bool {
    !text.contains([UNKNOWN, GPU_COUNT])
}

/// `NAME=VALUE` or `NAME+=VALUE`; the name keeps its `+`.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    let bare = name.trim_end_matches('+');
    (!bare.is_empty() && bare.chars().all(is_in_name)).then_some((name, value))
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// Slurm sets these anew in the job, whatever they were at submission.
fn is_slurms(name: &str) -> bool {
    name.starts_with("SLURM") || GPU_VARIABLES.contains(&name)
}

/// The script's arguments are the array `@`, and its folder is `PWD`.
#[derive(Debug, Clone)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn new(environment: &BTreeMap<String, String>) -> Self {
        let mut all = environment.clone();
        all.retain(|name, _| name == "SLURM_SUBMIT_DIR" || !is_slurms(name));
        Self(all)
    }

    /// What the script or its environment set.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn set(&mut self, name: &str, value: &str) {
        let value = if value.len() > MAX_VALUE { UNKNOWN.into() } else { value.into() };
        self.0.insert(name.into(), value);
    }

    pub fn unset(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn set_arguments(&mut self, arguments: &[String]) {
        self.set("@", &arguments.join(&BREAK.to_string()));
    }

    pub fn arguments(&mut self) -> Vec<String> {
        self.words("\"$@\"")
    }

    /// Carries out an [`assignment`] as it was written.
    pub fn assign(&mut self, name: &str, written: &str) {
        let list = written.strip_prefix('(').and_then(|list| list.strip_suffix(')'));
        let mut value = match list.map(elements) {
            Some(list) => self.all_words(&list).join(&BREAK.to_string()),
            None => self.text(written),
        };
        let bare = name.trim_end_matches('+');
        if let Some(old) = self.get(bare).filter(|old| bare != name && !old.is_empty()) {
            value.insert_str(0, &if list.is_some() { format!("{old}{BREAK}") } else { old.into() });
        }
        self.set(bare, &value);
    }

    /// Keeps what holds whether the script went this way or the `other`.
    pub fn merge(&mut self, other: Self) {
        for (name, theirs) in other.0 {
            let ours = self.0.entry(name).or_insert_with(|| theirs.clone());
            if *ours != theirs {
                *ours = common_start(ours, &theirs);
            }
        }
    }

    pub fn all_words(&mut self, written: &[String]) -> Vec<String> {
        written.iter().flat_map(|word| self.words(word)).collect()
    }

    fn words(&mut self, written: &str) -> Vec<String> {
        let text = self.expand(written, Quoting::Split);
        if text.is_empty() && written.contains(['"', '\'']) && !written.contains('@') {
            return vec![text];
        }
        text.split(BREAK).filter(|word| !word.is_empty()).map(String::from).collect()
    }

    /// One word that is not split, such as the value of an assignment.
    pub fn text(&mut self, written: &str) -> String {
        self.expand(written, Quoting::Whole).replace(BREAK, " ")
    }

    pub fn document(&mut self, written: &str) -> String {
        self.expand(written, Quoting::Document).replace(BREAK, " ")
    }

    fn expand(&mut self, written: &str, quoting: Quoting) -> String {
        let is_word = quoting != Quoting::Document;
        let (mut text, mut rest, mut quoted) = (String::new(), written, !is_word);
        if let Some(path) = written.strip_prefix("~/").filter(|_| is_word) {
            (text, rest) = (self.parameter("HOME") + "/", path);
        }
        while let Some(character) = rest.chars().next() {
            let mut length = character.len_utf8();
            match character {
                _ if text.len() > MAX_VALUE => return UNKNOWN.into(),
                '"' if is_word => quoted = !quoted,
                '\'' if !quoted => {
                    length = group_length(rest);
                    text += inside(&rest[..length]);
                }
                '\\' => {
                    let next = rest[1..].chars().next();
                    length += next.map_or(0, char::len_utf8);
                    if quoted && !next.is_some_and(|next| "$`\"\\\n".contains(next)) {
                        text.push('\\');
                    }
                    text.extend(next.filter(|next| *next != '\n'));
                }
                '$' | '`' => {
                    let value;
                    (value, length) = self.substitute(rest);
                    let splits = quoting == Quoting::Split && !quoted;
                    let part = |c: char| if splits && c.is_whitespace() { BREAK } else { c };
                    text.extend(value.chars().map(part));
                }
                _ => text.push(character),
            }
            rest = &rest[length..];
        }
        text
    }

    /// The value and the length of the substitution that `text` starts with.
    fn substitute(&mut self, text: &str) -> (String, usize) {
        let rest = text.strip_prefix('$').unwrap_or(text);
        let length = match rest.chars().next() {
            Some('(' | '{' | '`') => group_length(rest),
            Some('0'..='9' | '@' | '*' | '#' | '?' | '!' | '$') => 1,
            _ => rest.find(|c| !is_in_name(c)).unwrap_or(rest.len()),
        };
        let body = &rest[..length];
        let value = match body.as_bytes() {
            [] => "$".into(),
            [b'(', b'(', ..] => self.product(inside(inside(body))).unwrap_or(self.computed(body)),
            [b'(' | b'`', ..] if inside(body) == "pwd" => self.parameter("PWD"),
            [b'(' | b'`', ..] => self.computed(body),
            [b'{', ..] if body.matches('{').count() > MAX_NESTING => UNKNOWN.into(),
            [b'{', ..] => self.parameter(inside(body)),
            _ => self.parameter(body),
        };
        (value, text.len() - rest.len() + length)
    }

    /// What stands between `${` and `}`.
    fn parameter(&mut self, body: &str) -> String {
        let length = body.find(|c| !is_in_name(c)).unwrap_or(body.len());
        let (name, rest) = body.split_at(if body.starts_with(['@', '*']) { 1 } else { length });
        let (name, index, operation) = match rest.strip_prefix('[').and_then(|r| r.split_once(']'))
        {
            Some((index, operation)) => (name, index.to_owned(), operation),
            None if ["@", "*"].contains(&name) => ("@", name.into(), rest),
            None => match name.parse::<usize>() {
                Ok(number @ 1..) => ("@", (number - 1).to_string(), rest),
                _ => (name, "0".into(), rest),
            },
        };
        let value = match (self.get(name), index.parse()) {
            (None, _) if is_slurms(name) => Some(self.computed(name)),
            (None, _) => None,
            (Some(all), _) if index == "@" => Some(all.into()),
            (Some(all), _) if index == "*" => Some(all.replace(BREAK, " ")),
            (Some(""), _) if name == "@" => None,
            (Some(all), Ok(index)) => all.split(BREAK).nth(index).map(String::from),
            (Some(_), Err(_)) => Some(UNKNOWN.into()),
        };
        let value = value.filter(|value| !(operation.starts_with(':') && value.is_empty()));
        match (operation.trim_start_matches(':').split_at_checked(1), value) {
            (None | Some(("-" | "=" | "?", _)), Some(value)) => value,
            (Some(("-", default)), None) => self.expand(default, Quoting::Whole),
            (Some(("=", default)), None) => {
                self.assign(name, default);
                self.get(name).unwrap_or("").into()
            }
            (Some(("+", other)), Some(_)) => self.expand(other, Quoting::Whole),
            (Some(("+", _)), None) => String::new(),
            _ => self.computed(body),
        }
    }

    /// Arithmetic that only multiplies and divides, as sizes do.
    fn product(&self, expression: &str) -> Option<String> {
        let (mut result, mut divides) = (1u64, false);
        for term in expression.split_inclusive(['*', '/']) {
            let name = term.trim_matches(|c: char| "*/${} ".contains(c));
            let number: u64 = self.get(name).unwrap_or(name).parse().ok()?;
            result = if divides { result.checked_div(number) } else { result.checked_mul(number) }?;
            divides = term.ends_with('/');
        }
        Some(result.to_string())
    }

    /// The mark for what `code` gives when it runs.
    fn computed(&self, code: &str) -> String {
        let counts = |name: &str| match self.get(name) {
            Some(value) => value.contains(GPU_COUNT),
            None => {
                (is_slurms(name) && (name.contains("GPU") || name.ends_with("_DEVICES")))
                    || ["smi", "device_count"].contains(&name)
            }
        };
        if code.split(|c| !is_in_name(c)).any(counts) { GPU_COUNT } else { UNKNOWN }.into()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Quoting {
    /// An argument: what is substituted outside quotes is split into words.
    Split,
    Whole,
    /// Quotes are plain text.
    Document,
}

fn inside(group: &str) -> &str {
    let mut characters = group.chars();
    characters.next();
    characters.next_back();
    characters.as_str()
}

/// The words that both values start with, so that a list of flags outlives an optional last one.
fn common_start(one: &str, other: &str) -> String {
    let gap = if one.contains(BREAK) || other.contains(BREAK) { BREAK } else { ' ' };
    let same = one.split(gap).zip(other.split(gap)).take_while(|(one, other)| one == other);
    let mut start: String = same.map(|(word, _)| format!("{word}{gap}")).collect();
    start.push(if one.contains(GPU_COUNT) || other.contains(GPU_COUNT) {
        GPU_COUNT
    } else {
        UNKNOWN
    });
    start
}
