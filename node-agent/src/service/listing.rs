//! Which files a server reads of a model's or an adapter's folder.

use crate::host::os::{self, place};
use slurm_vllm_control::files::Stamp;
use std::path::{Path, PathBuf};

/// A subfolder with more holds data, and is no part of a model.
const MOST_FILES: usize = 2000;
const MAX_DEPTH: usize = 8;
const LONGEST_CONFIG: u64 = 1 << 20;
/// Files that start or end so are a trainer's or a job's, or weights that vLLM cannot load.
const UNREAD_STARTS: [&str; 11] = [
    "slurm-",
    "events.out.",
    "optimizer.",
    "optimizer_",
    "rng_state",
    "scheduler.pt",
    "scaler.pt",
    "trainer_",
    "training_args.",
    "tf_model",
    "flax_model",
];
const UNREAD_ENDS: [&str; 7] = [".log", ".out", ".err", ".distcp", ".ckpt", ".onnx", "_states.pt"];
const UNREAD_FOLDERS: [&str; 9] = [
    "runs",
    "wandb",
    "logs",
    "tensorboard",
    "checkpoints",
    "original",
    "onnx",
    "openvino",
    "__pycache__",
];
/// With a number after it, each names a folder that a trainer has saved.
const CHECKPOINTS: [&str; 7] =
    ["checkpoint", "ckpt", "global_step", "step", "epoch", "iter", "tmp-checkpoint"];
const WEIGHTS: [&str; 5] = ["safetensors", "bin", "pt", "pth", "gguf"];

#[derive(Debug, Clone, PartialEq)]
pub struct Listed {
    /// Relative to the folder above what was listed.
    pub name: PathBuf,
    /// Where it is, with no links on the way.
    pub origin: PathBuf,
    pub stamp: Stamp,
    /// Whether a link below the listed path leads to it, and so perhaps to other storage.
    pub is_linked: bool,
}

impl Listed {
    pub fn is_weights(&self) -> bool {
        self.name.extension().is_some_and(|end| WEIGHTS.iter().any(|known| end == *known))
    }
}

/// The last part of the path of a copy. vLLM tells formats by it.
pub fn copy_name(path: &Path) -> &Path {
    path.file_name().map_or(Path::new("model"), Path::new)
}

/// What a server reads of `path`, which may also be one file.
pub fn list(path: &Path) -> Vec<Listed> {
    let mut files = Vec::new();
    let Ok(origin) = path.canonicalize() else { return files };
    let walk = Walk { architectures: architectures(path) };
    walk.add(copy_name(path), &origin, false, MAX_DEPTH, &mut files);
    if let (true, Some(folder)) = (origin.is_file(), path.parent()) {
        for name in names_in(folder).iter().filter(|name| goes_with(path, name)) {
            walk.add(name, &folder.join(name), true, 0, &mut files);
        }
    }
    files
}

/// A GGUF model may have further parts and a projector beside it.
fn goes_with(model: &Path, other: &Path) -> bool {
    let (model, other) = (copy_name(model).to_string_lossy(), other.to_string_lossy());
    let is_part = model.split_once("-00001-of-").is_some_and(|(stem, _)| other.starts_with(stem));
    let is_gguf = other.ends_with(".gguf") && (is_part || other.contains("mmproj"));
    model.ends_with(".gguf") && model != other && (is_gguf || other.ends_with("config.json"))
}

fn names_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| PathBuf::from(entry.file_name())));
    names.sort();
    names
}

fn architectures(folder: &Path) -> Option<serde_json::Value> {
    let text = os::read_limited(&folder.join("config.json"), LONGEST_CONFIG).ok()?;
    serde_json::from_slice::<serde_json::Value>(&text).ok()?.get("architectures").cloned()
}

struct Walk {
    architectures: Option<serde_json::Value>,
}

impl Walk {
    fn add(
        &self,
        name: &Path,
        path: &Path,
        is_linked: bool,
        depth: usize,
        files: &mut Vec<Listed>,
    ) {
        let is_linked = is_linked || path.is_symlink();
        let origin = if is_linked { path.canonicalize() } else { Ok(path.into()) };
        let (Ok(origin), Ok(metadata)) = (origin, path.metadata()) else { return };
        let is_subfolder = depth < MAX_DEPTH;
        if metadata.is_file() {
            files.push(Listed {
                name: name.into(),
                origin,
                stamp: place::stamp(&metadata),
                is_linked,
            });
        } else if depth > 0 && !(is_subfolder && self.is_no_part(name, &origin)) {
            let (names, before) = (names_in(&origin), files.len());
            let has_safetensors =
                names.iter().any(|name| name.extension().is_some_and(|end| end == "safetensors"));
            for inner in
                names.iter().filter(|name| is_read(&name.to_string_lossy(), has_safetensors))
            {
                self.add(&name.join(inner), &origin.join(inner), is_linked, depth - 1, files);
                if is_subfolder && files.len() - before > MOST_FILES {
                    return files.truncate(before);
                }
            }
        }
    }

    /// Models do load from subfolders, so only logs and other checkpoints are left out.
    fn is_no_part(&self, name: &Path, folder: &Path) -> bool {
        let name = copy_name(name).to_string_lossy();
        let is_numbered = |start: &&str| {
            let rest = name.strip_prefix(start).unwrap_or("").trim_start_matches(['-', '_', '=']);
            rest.starts_with(|first: char| first.is_ascii_digit())
        };
        // Sentence-transformers numbers its modules, and one of them may be the model itself.
        let is_module =
            name.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok());
        let is_the_model_again = !is_module
            && self.architectures.is_some()
            && architectures(folder) == self.architectures;
        UNREAD_FOLDERS.contains(&&*name)
            || CHECKPOINTS.iter().any(is_numbered)
            || is_the_model_again
    }
}

fn is_read(name: &str, has_safetensors: bool) -> bool {
    let is_older_format = has_safetensors && name.starts_with("pytorch_model");
    !name.starts_with('.')
        && !is_older_format
        && !UNREAD_STARTS.iter().any(|start| name.starts_with(start))
        && !UNREAD_ENDS.iter().any(|end| name.ends_with(end))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(path: &str, files: &str) -> String {
        let root = tempfile::tempdir().unwrap();
        for name in files.split_whitespace() {
            let kind = if name.contains("whisper") { "Whisper" } else { "Kimi" };
            let text = format!(r#"{{"architectures": ["{kind}"]}}"#);
            os::replace_file(&root.path().join(name), text.as_bytes(), None).unwrap();
        }
        let names = list(&root.path().join(path)).into_iter();
        Vec::from_iter(names.map(|file| file.name.display().to_string())).join(" ")
    }

    #[test]
    fn a_models_own_subfolders_are_read_and_a_trainers_files_are_not() {
        let read = "m/0_Transformer/config.json m/1_Pooling/config.json m/config.json \
            m/model.safetensors m/whisper-large-v3/config.json m/whisper-large-v3/pytorch_model.bin";
        let unread = "m/checkpoint-500/model.safetensors m/global_step_2/a.pt m/best/config.json \
            m/optimizer.pt m/train.log m/runs/a m/.git/a m/pytorch_model.bin other";
        assert_eq!(listed("m", &format!("{read} {unread}")), read);
        assert_eq!(listed("checkpoint-1", "checkpoint-1/a.bin"), "checkpoint-1/a.bin");
    }

    #[test]
    fn only_a_gguf_file_brings_others_with_it() {
        let parts = "m-00001-of-00002.gguf m-00002-of-00002.gguf mmproj.gguf";
        let all = format!("{parts} other.gguf t.jinja");
        assert_eq!(listed("m-00001-of-00002.gguf", &all), parts);
        assert_eq!(listed("t.jinja", &all), "t.jinja");
    }
}
