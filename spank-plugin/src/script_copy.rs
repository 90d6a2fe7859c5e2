//! Keeps a script that arrives through a pipe, which sbatch could otherwise read only once.

use crate::spank;
use slurm_vllm_plan::submission::Client;
use slurm_vllm_plan::submission::command_line::{self, Boundary};
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileTypeExt;

/// If sbatch is certain to read its script from a pipe, swaps that for a copy in memory. sbatch
/// then reads the same bytes, so a job without our options is as it was.
pub fn keep_piped_script(words: &[String]) -> io::Result<()> {
    let line = command_line::scan(Client::Sbatch, words, Boundary::Earliest);
    let Some(descriptor) = line.script_descriptor(words) else {
        return Ok(());
    };
    let Ok(mut pipe) = spank::duplicate(descriptor) else {
        return Ok(());
    };
    let kind = pipe.metadata()?.file_type();
    if !kind.is_fifo() && !kind.is_socket() {
        return Ok(());
    }
    let Ok(mut copy): io::Result<File> = spank::memory_file() else {
        return Ok(());
    };
    io::copy(&mut pipe, &mut copy)?;
    copy.rewind()?;
    spank::replace_descriptor(descriptor, &copy)
}
