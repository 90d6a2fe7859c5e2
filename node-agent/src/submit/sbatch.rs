//! Gives sbatch a job file that starts the wrapper, with the user's script inside it.

use super::request::Request;
use super::script;
use crate::host::os::env::Environment;
use crate::host::os::{cleaner, private_dir, raw};
use crate::host::site::Site;
use crate::invocation::handoff::{self, Handoff};
use anyhow::{Context, Result, ensure};
use slurm_vllm_plan::runtime::pyxis;
use slurm_vllm_plan::submission::container;
use slurm_vllm_plan::{names, text};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

/// Slurm would refuse most such scripts, but sees only the job file's first line.
pub fn check(request: &Request) -> Result<()> {
    let name = request.operands().first().map_or("the script", String::as_str);
    ensure!(
        request.pyxis.is_none() || !request.typed.ray,
        "a script in a pyxis container cannot reach the files of the Ray cluster that --vllm-ray starts; run the script outside, with --vllm-command='apptainer exec --nv IMAGE vllm'"
    );
    ensure!(!request.script.trim().is_empty(), "{name} is empty; give a script, or use --wrap");
    ensure!(
        !request.script.starts_with('\u{feff}'),
        "{name} begins with a byte order mark, which Slurm refuses; save it as UTF-8 without one"
    );
    ensure!(
        request.script.starts_with("#!"),
        "{name} does not look like a batch script; begin it with a line such as #!/bin/bash"
    );
    Ok(())
}

/// The words for sbatch, after those that sizing adds.
pub fn words(
    request: &Request,
    programs: &[PathBuf],
    site: &Site,
    environment: &mut Environment,
) -> Result<Vec<String>> {
    // The wrapper gives pyxis its options, so that it stays outside the container itself.
    let moved = Vec::from_iter(pyxis::options().filter(|_| request.pyxis.is_some()));
    if let Some(start) = &request.pyxis {
        environment.retain(|name, _| !container::is_variable(name));
        environment.insert(names::BATCH_CONTAINER.into(), serde_json::to_string(start)?);
    }
    let job_file = |environment: &Environment| {
        let mut known = environment.clone();
        // A new job has a name of its own.
        known.remove("SLURM_JOB_NAME");
        let handoff = Handoff::new(request.typed.encode(), String::new(), &known);
        let header = Request::directives_of(&request.line, &request.script).header_without(&moved);
        text::to_bytes(&handoff::job_file(&header, programs, &handoff, &request.script))
    };
    let mut words = request.line.slurms_words(&request.words, &[&moved[..], &["wrap"]].concat());
    // Slurm names a job after its file, and a site's wrapper may open that, so it is a real one.
    let path = match request.operands().first() {
        Some(name) => full_path(&script::find(name))?,
        None if request.line.has("wrap") => "/wrap".into(),
        None => {
            raw::replace_descriptor(0, script::in_memory(&job_file(environment))?.as_fd())?;
            return Ok(words);
        }
    };
    let inside = |folder: &Path| folder.join(path.strip_prefix("/").unwrap_or(&path));
    let has_real_path = request.line.operand.is_some();
    let folder = private_dir::fill(site.tmp_dir(), |folder| {
        let mut environment = environment.clone();
        environment
            .extend(has_real_path.then(|| (names::SCRIPT_PREFIX.into(), text::from_os(folder))));
        crate::host::os::replace_file(&inside(folder), &job_file(&environment), Some(0o700))
    })?;
    words.push(text::from_os(inside(folder.path())));
    words.extend(request.operands().iter().skip(1).cloned());
    cleaner::remove_at_exit(folder)?;
    Ok(words)
}

/// With no `..`, which would lead out of the temporary folder. A link keeps its own name.
fn full_path(script: &Path) -> Result<PathBuf> {
    let script = std::path::absolute(script)?;
    let (folder, name) =
        script.parent().zip(script.file_name()).context("the script is a folder")?;
    let has_dots = folder.components().any(|part| part == std::path::Component::ParentDir);
    Ok(if has_dots { folder.canonicalize()? } else { folder.into() }.join(name))
}
