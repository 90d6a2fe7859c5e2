//! A cheap filter on command lines. It may let too much through, since `slurm-vllm` decides, but it
//! must never drop a server. `tests/hooks.rs` checks that against the rule in `plan`.

fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or(path)
}

pub fn is_slurm_command(first_word: &[u8]) -> bool {
    matches!(base_name(first_word), b"srun" | b"sbatch" | b"salloc")
}

/// Whether the words may start a container. `podman-hpc` is a Python script.
pub fn may_start_a_container<'a>(words: impl Iterator<Item = &'a [u8]>) -> bool {
    let mut names = words.map(base_name);
    match names.next() {
        Some(b"apptainer" | b"singularity" | b"podman" | b"ch-run") => true,
        Some(program) if program.starts_with(b"python") => {
            names.take(2).any(|name| name == b"podman-hpc")
        }
        _ => false,
    }
}

pub fn is_python(first_word: &[u8]) -> bool {
    base_name(first_word).starts_with(b"python")
}

pub fn may_start_a_server<'a>(mut words: impl Iterator<Item = &'a [u8]>) -> bool {
    words.next().is_some_and(is_python)
        && words.any(|word| {
            base_name(word) == b"vllm"
                || word.strip_prefix(b"-m").unwrap_or(word).starts_with(b"vllm.entrypoints.")
                || word.ends_with(b"openai/api_server.py")
        })
}
