//! Reads a batch script, and leaves it so that sbatch can read it too.

use crate::host::os::{self, env, raw};
use anyhow::{Context, Result, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use slurm_vllm_plan::submission::command_line::CommandLine;
use slurm_vllm_plan::text;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

/// Slurm's own ceiling on a script.
const MAX_SCRIPT: u64 = 512 << 20;

/// The file that sbatch takes a name for: one in this folder, else one on `PATH`.
pub fn find(name: &str) -> PathBuf {
    let search = env::get("PATH").filter(|_| !name.starts_with(['/', '.'])).unwrap_or_default();
    let places = [""].into_iter().chain(search.split(':'));
    let mut files = places.map(|folder| env::path(folder).join(env::path(name)));
    files.find(|file| file.exists()).unwrap_or(env::path(name))
}

pub fn starts_like_a_script(name: &str) -> bool {
    let (file, mut start) = (find(name), [0; 2]);
    file.is_file()
        && File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"#!"
}

/// The text of a script that sbatch has read once. It is empty if there is no such file.
pub fn read_again(line: &CommandLine, words: &[String]) -> Result<String> {
    if let Some(wrapped) = line.typed.get("wrap") {
        return Ok(wrapped.clone());
    }
    let path = match line.operands(words).first() {
        Some(name) => find(name),
        None => {
            let _ = raw::duplicate(0)?.rewind();
            "/dev/stdin".into()
        }
    };
    match os::read_limited(&path, MAX_SCRIPT) {
        Ok(bytes) => Ok(text::from_bytes(&bytes)),
        Err(_) if path.exists() => bail!(
            "the script can be read only once from here, and sizing needs it twice; save it to a file, and submit that"
        ),
        Err(_) => Ok(String::new()),
    }
}

/// The text of a script that sbatch has yet to read. A descriptor that it came from holds it again.
pub fn read_first(line: &CommandLine, words: &[String]) -> Result<String> {
    if let Some(wrapped) = line.typed.get("wrap") {
        ensure!(line.operand.is_none(), "--wrap takes the place of a script; give one of the two");
        return Ok(format!(
            "#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{wrapped}\n"
        ));
    }
    let name = line.operands(words).first().map_or("/dev/stdin", String::as_str);
    let descriptor = line.script_descriptor(words);
    let file = match descriptor {
        Some(descriptor) => raw::duplicate(descriptor).map_err(Into::into),
        None => File::open(find(name)),
    };
    let mut bytes = Vec::new();
    file.and_then(|file| file.take(MAX_SCRIPT + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the script {name}"))?;
    if let Some(descriptor) = descriptor {
        raw::replace_descriptor(descriptor, in_memory(&bytes)?.as_fd())?;
    }
    ensure!(bytes.len() as u64 <= MAX_SCRIPT, "{name} is larger than any script that Slurm takes");
    Ok(text::from_bytes(&bytes))
}

/// Whether [`read_first`] leaves nothing changed for sbatch, and waits for no person.
pub fn can_be_previewed(line: &CommandLine, words: &[String]) -> bool {
    use std::io::IsTerminal;
    match line.script_descriptor(words) {
        Some(descriptor) => raw::duplicate(descriptor).is_ok_and(|file| !file.is_terminal()),
        None => line.operands(words).first().is_some_and(|name| starts_like_a_script(name)),
    }
}

/// A file with no name, which is closed when another program starts.
pub fn in_memory(bytes: &[u8]) -> Result<File> {
    let mut file = File::from(memfd_create(c"script", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}
