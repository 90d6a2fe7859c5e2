//! Finds the paths in a server's words, and puts others in their place.

use crate::ids::NodeId;
use crate::vllm::flags::Flags;
use std::collections::BTreeMap;
use yaml_rust2::{Yaml, YamlLoader};

/// The values of these flags and JSON keys are names, even where a file has the same one.
const NAMES: [&str; 5] = ["served-model-name", "name", "base-model-name", "api-key", "hf-token"];
/// What flags that start or end so name is not for copying: the server writes there, or looks there
/// for what requests name, or only the script's node reads it.
const LEFT: [&str; 6] = ["ssl-", "uds", "-dir", "-media-path", "input-file", "output-file"];
/// The flags whose folder the server reads.
const FOLDERS: [&str; 6] =
    ["model", "tokenizer", "generation-config", "hf-config-path", "lora-modules", "spec-model"];
/// Under a flag or key that ends so, even a bare word may be a file.
const FILE_ENDINGS: [&str; 4] = ["template", "plugin", "path", "file"];

/// What the engines use in place of what only the script's node has.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Moved {
    /// The private folder that holds the copies. It has the same path on every node.
    pub root: Option<String>,
    /// Each path as the server's words have it, with its copy.
    pub paths: BTreeMap<String, String>,
    /// The same for the container's own words, whose paths are the host's.
    pub host_paths: BTreeMap<String, String>,
    /// For each node, the script's folders that it lacks, each with an empty one.
    pub spare: BTreeMap<NodeId, BTreeMap<String, String>>,
}

/// A word, or a part of one, that may name a file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mention {
    pub path: String,
    /// Whether the server reads a folder there, whatever it holds.
    pub takes_folder: bool,
}

/// What may be a path in the server's arguments and configuration file.
pub fn mentions(flags: &Flags) -> Vec<Mention> {
    let mut found = Vec::new();
    let mut note = |mention| {
        found.push(mention);
        None
    };
    replace_in_server(flags.without(&[], "").0, flags, &[], &mut note);
    found
}

type Replace<'a> = &'a mut dyn FnMut(Mention) -> Option<String>;

/// `args` with other paths. An entry of the configuration file that has one is given as a flag,
/// unless it is among `dropped`.
pub(super) fn replace_in_server(
    args: Vec<String>,
    flags: &Flags,
    dropped: &[&str],
    replace: Replace,
) -> Vec<String> {
    let mut walk = Walk { replace };
    let is_model = |word: &String| Some(word.as_str()) == flags.model();
    let has_model = args.first().is_some_and(is_model);
    // A model behind flags that we do not know has kept its place.
    let model_at = if has_model {
        Some(0)
    } else {
        args.iter().rposition(is_model).filter(|_| !flags.has("model"))
    };
    let mut flag = String::new();
    let mut typed = args.into_iter().enumerate().map(|(at, word)| {
        if !word.starts_with('-') {
            return walk
                .value(if Some(at) == model_at { "model" } else { &flag }, &word)
                .unwrap_or(word);
        }
        let Some((name, value)) = word.split_once('=') else {
            flag = plain(&word);
            return word;
        };
        flag.clear();
        walk.value(&plain(name), value).map_or(word.clone(), |value| format!("{name}={value}"))
    });
    let mut words: Vec<String> = typed.by_ref().take(has_model.into()).collect();
    let typed: Vec<String> = typed.collect();

    let mut configured = Vec::new();
    for (key, value) in flags.configured() {
        let (flag, mut value) = (plain(key), value.clone());
        let is_overridden = flag == "model" && (has_model || value.as_str() != flags.model());
        if is_overridden || dropped.contains(&flag.as_str()) || !walk.tree(&flag, &mut value) {
            continue;
        }
        let values = value.as_vec().map_or(std::slice::from_ref(&value), Vec::as_slice);
        let word = |item: &Yaml| item.as_str().map_or_else(|| json(item, true), String::from);
        if flag == "model" {
            words.extend(values.iter().map(word));
        } else {
            configured.push(format!("--{key}"));
            configured.extend(values.iter().map(word));
        }
    }
    // They go first, so that a typed flag still beats the file's.
    [words, configured, typed].concat()
}

/// A flag's name in full, or the last key of `--flag.key`.
fn plain(flag: &str) -> String {
    let name = flag.trim_start_matches('-').replace('_', "-");
    match name.rsplit_once('.') {
        None if name == "o" => "output-file".into(),
        Some((_, key)) => key.into(),
        None => crate::vllm::flags::long_name(&name).map_or(name, String::from),
    }
}

struct Walk<'a> {
    replace: Replace<'a>,
}

impl Walk<'_> {
    /// A value may be a path, `NAME=PATH`, or JSON with paths in it.
    fn value(&mut self, flag: &str, value: &str) -> Option<String> {
        if NAMES.contains(&flag)
            || LEFT.iter().any(|part| flag.starts_with(part) || flag.ends_with(part))
        {
            return None;
        }
        if value.trim_start().starts_with(['{', '[']) {
            let mut tree = YamlLoader::load_from_str(value).ok()?.pop()?;
            return self.tree(flag, &mut tree).then(|| json(&tree, false));
        }
        match value.split_once('=') {
            Some((name, path)) if flag == "lora-modules" => {
                Some(format!("{name}={}", self.path(flag, path)?))
            }
            _ => self.path(flag, value),
        }
    }

    fn path(&mut self, flag: &str, path: &str) -> Option<String> {
        let is_keyword = flag == "generation-config" && ["auto", "vllm"].contains(&path);
        let takes_folder = FOLDERS.contains(&flag) && !is_keyword;
        let may_be_bare =
            takes_folder || flag == "config" || FILE_ENDINGS.iter().any(|end| flag.ends_with(end));
        let looks_like_one = path.contains(['/', '.']) && path.parse::<f64>().is_err();
        let is_path = !path.is_empty() && (may_be_bare || looks_like_one);
        is_path.then(|| (self.replace)(Mention { path: path.into(), takes_folder }))?
    }

    /// True if anything was replaced.
    fn tree(&mut self, flag: &str, tree: &mut Yaml) -> bool {
        let mut is_changed = false;
        match tree {
            Yaml::String(text) => {
                is_changed = self.value(flag, text).map(|new| *text = new).is_some();
            }
            Yaml::Array(items) => {
                items.iter_mut().for_each(|item| is_changed |= self.tree(flag, item));
            }
            Yaml::Hash(map) => {
                for (key, item) in map {
                    is_changed |= self.tree(&key.as_str().unwrap_or("").replace('_', "-"), item);
                }
            }
            _ => {}
        }
        is_changed
    }
}

/// vLLM reads its configuration file as YAML 1.1, in which `yes` and `no` are booleans.
fn json(tree: &Yaml, is_yaml: bool) -> String {
    let is_any = |text: &str, words: [&str; 2]| {
        is_yaml && words.iter().any(|word| text.eq_ignore_ascii_case(word))
    };
    let escape = |character| match character {
        '"' | '\\' | '\0'..' ' => format!("\\u{:04x}", u32::from(character)),
        _ => String::from(character),
    };
    let quoted = |text: &str| format!("\"{}\"", text.chars().map(escape).collect::<String>());
    match tree {
        Yaml::String(text) if is_any(text, ["yes", "on"]) => "true".into(),
        Yaml::String(text) if is_any(text, ["no", "off"]) => "false".into(),
        Yaml::String(text) => quoted(text),
        Yaml::Real(text) => tree.as_f64().map_or(text.clone(), |number| format!("{number:?}")),
        Yaml::Integer(number) => number.to_string(),
        Yaml::Boolean(is_on) => is_on.to_string(),
        Yaml::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|item| json(item, is_yaml))).join(", "))
        }
        Yaml::Hash(map) => {
            let entry = |(key, item): (&Yaml, &Yaml)| {
                let key = key.as_str().map_or_else(|| json(key, false), String::from);
                format!("{}: {}", quoted(&key), json(item, is_yaml))
            };
            format!("{{{}}}", Vec::from_iter(map.iter().map(entry)).join(", "))
        }
        _ => "null".into(),
    }
}
