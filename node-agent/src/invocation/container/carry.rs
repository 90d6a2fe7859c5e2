//! Adds the hooks to the start of a container on this node, and keeps how it was started.

use super::Origin;
use crate::host::hooks;
use crate::host::os::env::{self, Environment};
use crate::host::os::{self, private_dir};
use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use slurm_vllm_plan::runtime::{Hook, Start};
use slurm_vllm_plan::{names, text};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;

pub const STUB_FILE: &str = "inside.py";
pub const STUB: &str = include_str!("../../../python/inside.py");
const MAX_ORIGIN: u64 = 16 << 20;

pub fn files() -> Vec<(&'static str, &'static [u8])> {
    hooks::files().chain([(STUB_FILE, STUB.as_bytes())]).collect()
}

/// All that a container sees of a private folder of ours, and that only to read. What it is not
/// meant to have, such as the host's variables, stays above.
pub fn shown(private: &Path) -> PathBuf {
    private.join("inside")
}

/// The socket to which stubs connect.
pub fn listen(private: &Path) -> std::io::Result<UnixListener> {
    let path = shown(private).join("calls");
    let _ = std::fs::remove_file(&path);
    UnixListener::bind(path)
}

fn origin_file(private: &Path, container: &str) -> PathBuf {
    private.join(format!("container-{container}.json"))
}

/// Writes the hooks for a container, and its origin, into `private`.
pub fn prepare(private: &Path, origin: &Origin) -> Result<Hook> {
    let record = serde_json::to_vec(origin)?;
    // A loop that starts the same container again and again leaves one file.
    let container = os::hex(&Sha256::digest(&record)[..8]);
    os::replace_file(&origin_file(private, &container), &record, Some(0o600))?;
    let folder = shown(private);
    for (name, bytes) in files() {
        write_missing(&folder.join(name), bytes)?;
    }
    // For a container that has another user. On the host, `private` keeps others out.
    std::fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    let has_library = !private_dir::is_noexec(&folder);
    Ok(Hook { folder: text::from_os(folder), container, has_library, image_env: None })
}

/// A running container may have the file mounted, and would lose one that is replaced.
fn write_missing(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    if path.exists() { Ok(()) } else { os::replace_file(path, bytes, Some(0o644)) }
}

/// `None` too for an image that has yet to be pulled.
fn image_env(start: &Start, host: &Environment) -> Option<Environment> {
    let mut command = env::command(&start.runtime.show_image_env(start)?, host);
    let output = command.stdin(Stdio::null()).output().ok().filter(|it| it.status.success())?;
    let printed = text::from_bytes(&output.stdout);
    let pairs = printed.lines().filter_map(|line| line.split_once('='));
    Some(pairs.map(|(name, value)| (name.into(), value.into())).collect())
}

/// The words of `start` with the hooks. `environment` becomes the one to run them with.
pub fn hooks_in(
    private: &Path,
    start: &Start,
    words: &[String],
    environment: &mut Environment,
) -> Result<Vec<String>> {
    let origin = Origin::here(start.own_words(words), environment.clone());
    let hook = Hook { image_env: image_env(start, &origin.env), ..prepare(private, &origin)? };
    let carried = start.runtime.carry_in(start, &hook, &origin.env);
    for (name, content) in &carried.files {
        write_missing(&shown(private).join(name), &text::to_bytes(content))?;
    }
    *environment = origin.env;
    // It could not run inside.
    environment.remove(names::PROGRAM);
    environment.extend(carried.variables.iter().cloned());
    Ok(start.with(words, &carried))
}

/// The origin of the container that a stub has named.
pub fn origin(container: &str) -> Result<Origin> {
    ensure!(container.chars().all(|it| it.is_ascii_hexdigit()), "this is no container of this job");
    let private = env::path(&env::get(names::HOOKS).unwrap_or_default());
    let record = os::read_limited(&origin_file(&private, container), MAX_ORIGIN);
    Ok(serde_json::from_slice(&record.context("the record of this container's start is gone")?)?)
}
