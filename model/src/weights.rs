//! Which files of a folder vLLM loads.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::json;

const LONGEST_INDEX: u64 = 256 << 20;

/// Prefix, suffix and index of each format, in the order in which vLLM tries them.
const FORMATS: [(&str, &str, Option<&str>); 4] = [
    ("consolidated", ".safetensors", Some("consolidated.safetensors.index.json")),
    ("", ".safetensors", Some("model.safetensors.index.json")),
    ("", ".bin", None),
    ("", ".pt", None),
];

const TRAINING_STATE: [&str; 5] =
    ["training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt"];

#[derive(Default)]
pub struct Survey {
    pub files: Vec<(PathBuf, u64)>,
    /// Files that the index, or the shards' names, promise in vain.
    pub absent: usize,
}

impl Survey {
    pub fn is_complete(&self) -> bool {
        !self.files.is_empty() && self.absent == 0
    }
}

/// The weight files that vLLM would load from `folder`, in its order, with their sizes.
pub fn weight_files(folder: &Path) -> Vec<(PathBuf, u64)> {
    survey(folder).files
}

pub fn survey(folder: &Path) -> Survey {
    let names = names_in(folder);
    for (prefix, suffix, index) in FORMATS {
        let matching: BTreeSet<String> = names
            .iter()
            .filter(|name| name.starts_with(prefix) && name.ends_with(suffix))
            .filter(|name| !TRAINING_STATE.iter().any(|state| name.ends_with(state)))
            .cloned()
            .collect();
        if matching.is_empty() {
            continue;
        }
        let (wanted, promised) = match index.and_then(|index| indexed(&folder.join(index))) {
            Some(listed) => (listed, 0),
            None => {
                let shards = matching.iter().filter_map(|name| shard_count(name)).max();
                (matching, shards.unwrap_or(0))
            }
        };
        let promised = promised.max(wanted.len());
        let mut wanted = Vec::from_iter(wanted);
        wanted.sort_by_cached_key(|name| natural_key(name));
        let files: Vec<_> = wanted.iter().filter_map(|name| sized(folder.join(name))).collect();
        return Survey { absent: promised - files.len(), files };
    }
    Survey::default()
}

/// A folder's entries, without the hidden ones, which vLLM's patterns skip too.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().map_while(Result::ok);
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| !name.starts_with('.')).take(100_000).collect()
}

fn sized(path: PathBuf) -> Option<(PathBuf, u64)> {
    let metadata = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
    Some((path, metadata.len()))
}

fn indexed(index: &Path) -> Option<BTreeSet<String>> {
    let index = json::parse(&json::read_text(index, LONGEST_INDEX).ok()?).ok()?;
    let names = index["weight_map"].as_object()?.values().filter_map(|name| name.as_str());
    let names: BTreeSet<&str> = names.collect();
    (!names.is_empty()).then(|| names.into_iter().map(str::to_owned).collect())
}

/// The 4 of `model-00001-of-00004.safetensors`.
fn shard_count(name: &str) -> Option<usize> {
    name.rsplit_once("-of-")?.1.split_once('.')?.0.parse().ok()
}

/// Pads each number, so that shard 2 sorts before shard 10.
fn natural_key(name: &str) -> Vec<u8> {
    let mut key = Vec::new();
    for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        if run[0].is_ascii_digit() {
            key.resize(key.len() + 20usize.saturating_sub(run.len()), b'0');
        }
        key.extend_from_slice(run);
    }
    key
}
