//! Finds the files that a server's command names, and sends them to the nodes that lack them.

use crate::agent::digest;
use crate::call::Call;
use crate::os::env;
use crate::wire::auth::Token;
use crate::wire::{Errand, StagedFile};
use anyhow::{Context, Result, ensure};
use slurm_vllm_plan::text;
use slurm_vllm_plan::vllm::command::container_options;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The flags whose folder the server reads. Others, such as `--download-dir`, may be huge.
const FOLDER_FLAGS: [&str; 4] =
    ["tokenizer", "generation-config", "hf-config-path", "lora-modules"];
/// These mark a folder as a model wherever it is named, as a draft model is inside JSON.
const MODEL_FILES: [&str; 2] = ["config.json", "adapter_config.json"];
const NEVER_SENT: [&str; 3] = ["ssl-keyfile", "ssl-certfile", "ssl-ca-certs"];
/// A folder with more is taken for shared storage, and is not looked into.
const MAX_FILES: usize = 10_000;
const MAX_DEPTH: usize = 8;

#[derive(Clone, Default)]
pub struct Named {
    /// Folders that have to exist, though they may be empty.
    pub folders: Vec<String>,
    pub files: Vec<StagedFile>,
}

/// `more` are further files or folders that the server will read.
pub fn named_by(call: &Call, more: Vec<PathBuf>) -> Named {
    // A value may also be NAME=PATH, or JSON with a path in it.
    let candidates = |word: &str| {
        let parts = word
            .split(['=', '"'])
            .filter(|part| part.len() < word.len() && part.contains(['/', '.']));
        [word]
            .into_iter()
            .chain(parts)
            .filter(|path| !path.is_empty() && !path.starts_with('-'))
            .map(|path| call.host_path(path))
            .collect::<Vec<_>>()
    };
    let of_flags = |names: &[&str]| {
        names
            .iter()
            .filter_map(|name| call.flags.values(name))
            .flatten()
            .flat_map(|word| candidates(word))
            .collect::<Vec<_>>()
    };
    let mut paths: BTreeSet<PathBuf> =
        call.flags.all_values().flat_map(candidates).filter(|path| path.is_file()).collect();
    paths.extend(call.image());
    let env_files = container_options(&call.server.runner, &["--env-file"]);
    paths.extend(env_files.into_iter().map(|path| call.cwd.join(env::path(path))));
    let model = call.flags.model().map(|model| call.host_path(model));
    let is_model = |path: &PathBuf| MODEL_FILES.iter().any(|name| path.join(name).is_file());
    let other_models = call.flags.all_values().flat_map(candidates).filter(is_model);
    let roots: BTreeSet<PathBuf> =
        of_flags(&FOLDER_FLAGS).into_iter().chain(model).chain(other_models).chain(more).collect();
    for root in roots {
        let mut inside = Vec::new();
        if walk(&root, MAX_DEPTH, &mut inside) {
            paths.extend(inside);
        }
    }
    let mut folders = vec![call.cwd.clone()];
    folders.extend(
        ["TMPDIR", "VLLM_RPC_BASE_PATH"]
            .into_iter()
            .filter_map(|name| call.variable(name))
            .map(env::path),
    );
    for source in call.binds().into_iter().map(|(source, _)| call.cwd.join(env::path(&source))) {
        if source.is_file() {
            paths.insert(source);
        } else {
            folders.push(source);
        }
    }
    let keys = of_flags(&NEVER_SENT);
    let is_pseudo = |path: &Path| {
        ["/proc", "/sys", "/dev"].iter().any(|root| path.starts_with(root))
            && !path.starts_with("/dev/shm")
    };
    let describe = |path: PathBuf| {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        Some(StagedFile {
            size: metadata.len(),
            mode: metadata.mode(),
            digest: digest(&path),
            path: text::from_os(path),
        })
    };
    Named {
        folders: folders
            .into_iter()
            .filter(|folder| folder.is_absolute() && folder.is_dir())
            .map(text::from_os)
            .collect(),
        files: paths
            .into_iter()
            .filter(|path| !keys.contains(path) && !is_pseudo(path))
            .filter_map(describe)
            .collect(),
    }
}

/// Lists the files below `path`, but for hidden ones and a job's own output. False if too many.
fn walk(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> bool {
    if path.is_file() {
        files.push(path.into());
    } else if depth > 0 {
        let is_wanted = |name: &str| {
            !name.starts_with('.')
                && !name.starts_with("slurm-")
                && ![".log", ".out", ".err"].iter().any(|end| name.ends_with(end))
        };
        let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
        return entries
            .filter(|entry| is_wanted(&entry.file_name().to_string_lossy()))
            .all(|entry| walk(&entry.path(), depth - 1, files));
    }
    files.len() <= MAX_FILES
}

pub async fn send(
    door: SocketAddr,
    token: Token,
    position: usize,
    file: &StagedFile,
) -> Result<()> {
    let sending = async {
        let source = tokio::fs::File::open(env::path(&file.path)).await?;
        let mut stream = tokio::net::TcpStream::connect(door).await?;
        stream.write_all(&[&token[..], &Errand::File(position as u32).encode()].concat()).await?;
        tokio::io::copy_buf(
            &mut tokio::io::BufReader::with_capacity(1 << 20, source.take(file.size)),
            &mut stream,
        )
        .await?;
        stream.shutdown().await?;
        let mut answer = String::new();
        stream.take(1024).read_to_string(&mut answer).await?;
        ensure!(answer == "ok", "{answer}");
        Ok(())
    };
    sending.await.with_context(|| format!("{} exists only on the script's node; put it on shared storage, since it cannot be copied", file.path))
}
