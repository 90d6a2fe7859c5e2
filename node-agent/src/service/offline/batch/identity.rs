//! What a batch's answers depend on. Answers are reused only where all of it is the same.

use crate::host::os;
use crate::invocation::call::Call;
use crate::service::files;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use slurm_vllm_model::Location;
use slurm_vllm_plan::service::{BATCH_FILES, PLACEMENT};
use slurm_vllm_plan::text;
use slurm_vllm_plan::vllm::flags::Flags;
use std::path::{Path, PathBuf};

const FORMAT: u32 = 1;
/// Beside those for files and placement, these flags change no answer.
const NEUTRAL: [&str; 7] =
    ["config", "enable-metrics", "host", "port", "url", "hf-token", "distributed-executor-backend"];
/// What vLLM reads in a model's folder, beside the weights. A trainer keeps its logs there too.
const READ: [&str; 6] = ["json", "jinja", "model", "py", "tiktoken", "txt"];
/// The most bytes of a file that is told by its content.
const SMALL: u64 = 1 << 20;

/// Digests, since flags may hold secrets.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    format: u32,
    input: String,
    flags: String,
    model: String,
    vllm: String,
}

pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    os::hex(&Sha256::digest(bytes)[..16])
}

/// A file's size and time, which change when it does.
pub fn stamp(path: &Path) -> String {
    let time =
        |file: &std::fs::Metadata| file.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok();
    let of = |file| {
        format!("{} {}", std::fs::Metadata::len(&file), time(&file).unwrap_or_default().as_nanos())
    };
    path.metadata().map(of).unwrap_or_default()
}

/// A script may write a small file anew in each run, as it does a chat template.
fn mark(file: &Path) -> String {
    let content = os::read_limited(file, SMALL).map_or_else(|_| stamp(file), digest);
    format!("{} {content}\n", text::from_os(file.file_name().unwrap_or_default()))
}

/// A file itself, or what vLLM reads in a folder.
fn files_at(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(path) else { return vec![path.into()] };
    let is_read =
        |file: &PathBuf| file.extension().is_some_and(|it| READ.iter().any(|end| it == *end));
    let weights = slurm_vllm_model::weight_files(path).into_iter().map(|(file, _)| file);
    let mut files =
        Vec::from_iter(entries.flatten().map(|it| it.path()).filter(is_read).chain(weights));
    files.sort();
    files
}

fn telling_flags(flags: &Flags) -> String {
    let mut all = flags.all();
    all.retain(|(name, _)| {
        !BATCH_FILES.iter().chain(PLACEMENT).chain(&NEUTRAL).any(|it| it == name)
    });
    serde_json::json!([flags.model(), all]).to_string()
}

impl Identity {
    pub fn new(input: &[u8], call: &Call, model: &Location, vllm: String, output: &Path) -> Self {
        let named = files::named_by(call);
        // The entries of the first are among the flags.
        let others = [call.flags.config_path().map(|it| call.host_path(it)), Some(output.into())];
        let files = named.sources().flat_map(|it| files_at(&it.path));
        let files = files.filter(|file| !others.iter().flatten().any(|other| other == file));
        let mut files: String = files.map(|file| mark(&file)).collect();
        // A snapshot from the hub is named after its commit.
        if let Location::Folder(folder) = model {
            files.extend(folder.file_name().map(text::from_os));
        }
        let flags = digest(telling_flags(&call.flags));
        Self { format: FORMAT, input: digest(input), flags, model: digest(files), vllm }
    }

    pub fn name(&self) -> String {
        let Self { format, input, flags, model, vllm } = self;
        digest(format!("{format} {input} {flags} {model} {vllm}"))
    }

    /// What differs, in words.
    pub fn changes(&self, other: &Self) -> String {
        let parts = [
            (self.input != other.input, "the input"),
            (self.flags != other.flags, "the flags"),
            (self.model != other.model, "the model's files"),
            (self.vllm != other.vllm || self.format != other.format, "the software"),
        ];
        Vec::from_iter(parts.into_iter().filter_map(|(differs, name)| differs.then_some(name)))
            .join(" and ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_flags_that_can_change_an_answer_make_another_batch() {
        let of = |line: &str| telling_flags(&Flags::parse(&shell_words::split(line).unwrap()));
        let first = of("-i a -o b --model m --seed 1");
        assert_eq!(
            first,
            of("--model=m -tp 2 --output_file c -iz --seed=1 --hf-token t --enable-metrics")
        );
        for other in ["--model n --seed 1", "--model m --seed 2", "--model m --seed 1 --new-flag"] {
            assert_ne!(first, of(other), "{other}");
        }
    }
}
