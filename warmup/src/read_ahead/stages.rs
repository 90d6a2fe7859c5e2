//! Which bytes of a checkpoint a node's pipeline stages read.
//!
//! Every vLLM worker maps every file, but never touches the tensors of another stage's layers.
//! Whatever is not understood counts as needed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;

use super::Job;

/// The safetensors format's own limit.
const MAX_HEADER: u64 = 100_000_000;

#[derive(Clone, Debug, PartialEq)]
enum Role {
    /// One of a numbered stack, such as `model.layers`.
    Layer {
        stack: String,
        index: u32,
    },
    Embedding,
    Head,
    Other,
}

type Span = (Role, Range<u64>);

/// Ranges of `job.files`, by position, in reading order. `partition` is vLLM's
/// `VLLM_PP_LAYER_PARTITION`.
pub fn needed(job: &Job, partition: Option<&str>) -> Vec<(usize, Range<u64>)> {
    let splits = job.pp > 1 && job.stages != (0..job.pp);
    let layout = |(path, size): &(_, u64)| {
        let known = if splits { spans(Path::new(path), *size) } else { None };
        known.unwrap_or_else(|| vec![(Role::Other, 0..*size)])
    };
    let files: Vec<Vec<Span>> = job.files.iter().map(layout).collect();

    // A vision tower has numbered layers too, but only the language model, the largest, is split.
    let mut stacks = BTreeMap::<&str, (u64, u32)>::new();
    for (role, range) in files.iter().flatten() {
        if let Role::Layer { stack, index } = role {
            let (bytes, count) = stacks.entry(stack).or_default();
            *bytes += range.end - range.start;
            *count = index.saturating_add(1).max(*count);
        }
    }
    let split = stacks.into_iter().max_by_key(|(_, size)| *size).map(|(stack, (_, stored))| {
        // A checkpoint may store layers for speculative decoding after the model's own.
        let layers = configured_layers(&job.files[0].0).unwrap_or(stored);
        let first = |stage| first_layer(layers, stage, job.pp, partition);
        (stack, first(job.stages.start)..first(job.stages.end))
    });
    let tied = !files.iter().flatten().any(|(role, _)| *role == Role::Head);
    let is_last = job.stages.end >= job.pp;
    let is_needed = |role: &Role| match (role, &split) {
        (Role::Layer { stack, index }, Some((name, own))) if stack == name => own.contains(index),
        (Role::Embedding, _) => job.stages.start == 0 || (tied && is_last),
        (Role::Head, _) => is_last,
        _ => true,
    };

    let mut ranges = Vec::<(usize, Range<u64>)>::new();
    for (file, spans) in files.iter().enumerate() {
        for (_, range) in spans.iter().filter(|(role, _)| is_needed(role)) {
            match ranges.last_mut() {
                Some((of, last)) if *of == file && last.end == range.start => last.end = range.end,
                _ => ranges.push((file, range.clone())),
            }
        }
    }
    ranges
}

/// vLLM's `get_pp_indices`: spare layers go to the stages before the last, from the back.
fn first_layer(layers: u32, stage: u32, pp: u32, partition: Option<&str>) -> u32 {
    if stage >= pp {
        return u32::MAX;
    }
    let given: Option<Vec<u32>> =
        partition.and_then(|list| list.split(',').map(|n| n.trim().parse().ok()).collect());
    match given {
        Some(sizes) if sizes.len() == pp as usize => {
            sizes[..stage as usize].iter().fold(0, |sum, size| sum.saturating_add(*size))
        }
        _ => stage * (layers / pp) + stage.saturating_sub(pp - 1 - layers % pp),
    }
}

fn configured_layers(weights: &Path) -> Option<u32> {
    let text = fs::read(weights.with_file_name("config.json")).ok()?;
    let config: serde_json::Value = serde_json::from_slice(&text).ok()?;
    config.get("text_config").unwrap_or(&config)["num_hidden_layers"].as_u64()?.try_into().ok()
}

/// The parts of a safetensors file in order, or `None` for anything else.
fn spans(path: &Path, size: u64) -> Option<Vec<Span>> {
    #[derive(Deserialize)]
    struct Entry {
        /// Absent from `__metadata__`.
        data_offsets: Option<(u64, u64)>,
    }

    let mut file = BufReader::with_capacity(64 << 10, File::open(path).ok()?);
    let mut length = [0; 8];
    file.read_exact(&mut length).ok()?;
    let length = Some(u64::from_le_bytes(length)).filter(|length| *length <= MAX_HEADER)?;
    let header: BTreeMap<String, Option<Entry>> =
        serde_json::from_reader(file.take(length)).ok()?;
    let mut tensors: Vec<_> = header
        .iter()
        .filter_map(|(name, entry)| Some((entry.as_ref()?.data_offsets?, name)))
        .collect();
    tensors.sort();

    let data = 8 + length;
    let mut spans = vec![(Role::Other, 0..data)];
    for ((start, end), name) in tensors {
        let (role, range) = (role(name), data.checked_add(start)?..data.checked_add(end)?);
        let (last_role, last) = spans.last_mut()?;
        if range.start != last.end || range.end < range.start || range.end > size {
            return None;
        } else if *last_role == role {
            last.end = range.end;
        } else {
            spans.push((role, range));
        }
    }
    Some(spans)
}

fn role(name: &str) -> Role {
    let words: Vec<&str> = name.split('.').collect();
    if let Some((at, index)) =
        words.iter().enumerate().find_map(|(at, w)| Some((at, w.parse().ok()?)))
    {
        Role::Layer { stack: words[..at].join("."), index }
    } else if words.contains(&"embed_tokens") {
        Role::Embedding
    } else if words.contains(&"lm_head") {
        Role::Head
    } else {
        Role::Other
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TENSOR: u64 = 10;

    /// The names that `stages` need out of one file of equal tensors.
    fn read_by(names: &[String], config: &str, stages: Range<u32>, pp: u32) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let mut header = serde_json::json!({"__metadata__": {"format": "pt"}});
        for (at, name) in (0..).zip(names) {
            header[name] = serde_json::json!({"data_offsets": [at * TENSOR, (at + 1) * TENSOR]});
        }
        let header = header.to_string().into_bytes();
        let data = 8 + header.len() as u64;
        let path = folder.path().join("model.safetensors");
        fs::write(&path, [&(data - 8).to_le_bytes()[..], &header].concat()).unwrap();
        fs::write(folder.path().join("config.json"), config).unwrap();
        let files = vec![(path, data + TENSOR * names.len() as u64)];
        let ranges =
            needed(&Job { files, stages, pp, memory_bytes: 0, vllm_prefetches: false }, None);
        let is_read =
            |at: u64| ranges.iter().any(|(_, range)| range.contains(&(data + at * TENSOR)));
        (0..).zip(names).filter(|(at, _)| is_read(*at)).map(|(_, name)| name.clone()).collect()
    }

    fn names(list: &str) -> Vec<String> {
        list.split(' ').map(String::from).collect()
    }

    #[test]
    fn a_stage_reads_its_layers_its_end_of_the_model_and_the_vision_tower() {
        let all = names("lm_head embed_tokens l.0 l.1 l.2 l.3 vision.0 vision.1");
        assert_eq!(read_by(&all, "", 0..1, 2), names("embed_tokens l.0 l.1 vision.0 vision.1"));
        assert_eq!(read_by(&all, "", 1..2, 2), names("lm_head l.2 l.3 vision.0 vision.1"));
    }

    #[test]
    fn the_last_stage_reads_tied_embeddings_and_layers_past_the_configured_count() {
        let all = names("embed_tokens l.0 l.1 l.2");
        let read = read_by(&all, r#"{"text_config": {"num_hidden_layers": 2}}"#, 1..2, 2);
        assert_eq!(read, names("embed_tokens l.1 l.2"));
    }

    #[test]
    fn a_given_partition_wins_unless_it_is_malformed() {
        let firsts = ["7,1", "7", "x,1"].map(|list| first_layer(8, 1, 2, Some(list)));
        assert_eq!(firsts, [7, 4, 4]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn stages_get_the_layers_that_vllm_gives_them(layers in 1..70u32, pp in 2..9u32) {
            let mut sizes = vec![(layers / pp) as usize; pp as usize];
            sizes.iter_mut().rev().skip(1).take((layers % pp) as usize).for_each(|size| *size += 1);
            let all: Vec<_> = (0..layers).map(|n| format!("model.layers.{n}.experts.3.w")).collect();
            let read: Vec<_> = (0..pp).map(|stage| read_by(&all, "", stage..stage + 1, pp)).collect();
            prop_assert_eq!(read.iter().map(Vec::len).collect::<Vec<_>>(), sizes);
            prop_assert_eq!(read.concat(), all);
        }

        #[test]
        fn a_file_that_is_not_safetensors_is_read_whole(bytes in prop::collection::vec(0..3u8, 1..40)) {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, &bytes).unwrap();
            let files = vec![(file.path().into(), bytes.len() as u64)];
            let job = Job { files, stages: 1..2, pp: 2, memory_bytes: 0, vllm_prefetches: false };
            prop_assert_eq!(needed(&job, None), [(0, 0..bytes.len() as u64)]);
        }
    }
}
