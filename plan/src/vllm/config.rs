//! The YAML file of `vllm serve --config`.

use super::flags::long_name;
use super::yaml;
use crate::{Result, refuse};
use yaml_rust2::{Yaml, YamlEmitter};

pub const MAX_BYTES: u64 = 1024 * 1024;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Config {
    text: String,
    entries: Vec<Entry>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Entry {
    key: String,
    value: Yaml,
    /// The words that vLLM makes of the value; `None` for a switch that is off.
    words: Option<Vec<String>>,
}

impl Config {
    pub fn parse(path: &str, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        match entries(&text) {
            Ok(entries) => Ok(Self { text, entries }),
            Err(cause) => {
                refuse!("cannot read {path}: {cause}; it should hold lines such as `port: 8000`")
            }
        }
    }

    pub(super) fn values(&self, name: &str) -> Option<&[String]> {
        self.entries.iter().rfind(|entry| long_name(&entry.key) == Some(name))?.words.as_deref()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (&str, &Yaml)> {
        self.entries.iter().map(|entry| (entry.key.as_str(), &entry.value))
    }

    /// Each key with the words in its value. A switch that is off is left out.
    pub(super) fn all(&self) -> impl Iterator<Item = (&str, Vec<&str>)> {
        self.entries.iter().filter_map(|entry| {
            let words = match &entry.value {
                Yaml::Array(_) | Yaml::Hash(_) => strings(&entry.value),
                _ => entry.words.as_ref()?.iter().map(String::as_str).collect(),
            };
            Some((entry.key.as_str(), words))
        })
    }

    /// The file without the flags in `dropped`; `None` if it sets none of them.
    pub(super) fn without(&self, dropped: &[&str]) -> Option<String> {
        let is_dropped = |key: &str| long_name(key).is_some_and(|name| dropped.contains(&name));
        let kept: Vec<Entry> =
            self.entries.iter().filter(|entry| !is_dropped(&entry.key)).cloned().collect();
        if kept.len() == self.entries.len() {
            return None;
        }
        if kept.is_empty() {
            return Some("{}\n".into());
        }
        // Cutting lines keeps the rest as it was written: vLLM reads YAML 1.1, and we write 1.2.
        let text: String =
            blocks(&self.text).filter(|block| !key_of(block).is_some_and(is_dropped)).collect();
        if entries(&text).as_ref() == Ok(&kept) {
            return Some(text);
        }
        let map = kept.into_iter().map(|entry| (Yaml::String(entry.key), entry.value)).collect();
        let mut text = String::new();
        YamlEmitter::new(&mut text).dump(&Yaml::Hash(map)).ok()?;
        Some(text + "\n")
    }
}

/// The text cut before each line that starts a top-level key.
fn blocks(text: &str) -> impl Iterator<Item = &str> {
    let starts =
        text.match_indices('\n').map(|(at, _)| at + 1).filter(|at| key_of(&text[*at..]).is_some());
    let mut from = 0;
    starts.chain([text.len()]).map(move |to| &text[std::mem::replace(&mut from, to)..to])
}

fn key_of(block: &str) -> Option<&str> {
    let (key, _) = block.lines().next()?.split_once(':')?;
    key.starts_with(|c: char| c.is_alphabetic() || c == '"' || c == '\'')
        .then(|| key.trim_matches([' ', '"', '\'']))
}

fn entries(text: &str) -> std::result::Result<Vec<Entry>, String> {
    let documents = yaml::documents(text)?;
    if documents.iter().all(|document| matches!(document, Yaml::Null | Yaml::BadValue)) {
        return Err("it is empty".into());
    }
    let mut entries = Vec::new();
    for document in documents {
        match document {
            Yaml::Hash(map) => entries.extend(map.into_iter().filter_map(|(key, value)| {
                Some(Entry { key: key.into_string()?, words: words(&value), value })
            })),
            Yaml::Null | Yaml::BadValue => {}
            _ => return Err("it is not a map of flags".into()),
        }
    }
    Ok(entries)
}

fn strings(value: &Yaml) -> Vec<&str> {
    match value {
        Yaml::String(text) => vec![text],
        Yaml::Array(items) => items.iter().flat_map(strings).collect(),
        Yaml::Hash(map) => map.values().flat_map(strings).collect(),
        _ => Vec::new(),
    }
}

fn words(value: &Yaml) -> Option<Vec<String>> {
    match value {
        Yaml::Boolean(on) => on.then(Vec::new),
        Yaml::String(text) => match text.as_str() {
            "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Some(Vec::new()),
            "no" | "No" | "NO" | "off" | "Off" | "OFF" => None,
            _ => Some(vec![text.clone()]),
        },
        Yaml::Real(text) => Some(vec![text.clone()]),
        Yaml::Integer(number) => Some(vec![number.to_string()]),
        Yaml::Array(items) => Some(items.iter().filter_map(words).flatten().collect()),
        Yaml::Hash(_) => Some(Vec::new()),
        _ => None,
    }
}
