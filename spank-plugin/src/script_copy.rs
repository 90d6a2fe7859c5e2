//! Keeps a script that arrives through a pipe, which sbatch could otherwise read only once.

use crate::spank;
use slurm_vllm_plan::command_line;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileTypeExt;

/// If sbatch is certain to read its script from a pipe, swaps that for a copy in memory. sbatch
/// then reads the same bytes, so a job without our options is as it was.
pub fn keep_piped_script(words: &[String]) -> io::Result<()> {
    let line = command_line::scan(words, None);
    if ["wrap", "help", "usage", "version"].iter().any(|name| line.typed.contains_key(name)) {
        return Ok(());
    }
    let descriptor = match line.operand.map(|at| words[at].as_str()) {
        None | Some("/dev/stdin") => 0,
        Some(path) => match path.strip_prefix("/dev/fd/").and_then(|number| number.parse().ok()) {
            Some(descriptor) => descriptor,
            None => return Ok(()),
        },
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
