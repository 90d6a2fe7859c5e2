//! With `--export-file`, sbatch drops its own environment, so what we add must be in that file.

use crate::process::environment;
use crate::spank;
use slurm_vllm_plan::{names, text};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::IntoRawFd;

/// Gives sbatch a copy of the file in memory, with the tripwires and what sizing left for the job.
/// `is_overruled`: `--export` makes Slurm ignore the file's own variables.
pub fn extend(name: &str, is_overruled: bool) -> io::Result<()> {
    // sbatch says why a file cannot be opened.
    let Ok(mut file) = open(name) else { return Ok(()) };
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let content = if is_overruled { String::new() } else { text::from_bytes(&bytes) };
    let mut entries = with_tripwires(&content);
    let ours = environment().into_iter().filter(|(name, _)| name.starts_with("SLURM_VLLM_"));
    entries.extend(ours.map(|(name, value)| format!("{name}={value}")));

    let mut copy = spank::memory_file()?;
    copy.write_all(&text::to_bytes(&(entries.join("\0") + "\0")))?;
    copy.rewind()?;
    // sbatch closes it.
    spank::set_slurm_option("export-file", &copy.into_raw_fd().to_string());
    // It is the default, but without it Slurm 26.05 reads the file and then drops it.
    if spank::slurm_option("export").is_none() {
        spank::set_slurm_option("export", "ALL");
    }
    Ok(())
}

/// As for Slurm, a number from 3 up is an open descriptor, if there is one.
fn open(name: &str) -> io::Result<File> {
    let descriptor = name.parse().ok().filter(|number| *number >= 3);
    descriptor
        .and_then(|number| spank::duplicate(number).ok())
        .map_or_else(|| File::open(text::to_os(name)), Ok)
}

/// The entries that Slurm reads: each ends in NUL, an empty one ends the list, and the last wins.
fn with_tripwires(content: &str) -> Vec<String> {
    let read = content.split_inclusive('\0').map_while(|entry| entry.strip_suffix('\0'));
    let mut entries: Vec<String> =
        read.take_while(|entry| !entry.is_empty()).map(String::from).collect();
    for (name, prefix) in names::TRIPWIRES {
        let own =
            entries.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
        entries.push(format!("{name}={prefix}{}", own.unwrap_or_default()));
    }
    entries
}
