//! A `run-batch` that our worker cannot drive runs as it was written.

use crate::channel::notes::tell_job;
use crate::host::os::raw;
use crate::invocation::call::Call;
use crate::invocation::software;
use anyhow::Result;
use slurm_vllm_plan::vllm::command::Verb;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

/// Returns its status, or `None` for a call that can be taken over.
pub fn run_unknown_batch(call: &Call) -> Result<Option<i32>> {
    if call.server.verb != Verb::RunBatch {
        return Ok(None);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // The service reports a call that cannot be looked at.
    if !runtime.block_on(software::inspect(call, true)).is_ok_and(|it| !it.has_known_batch) {
        return Ok(None);
    }
    tell_job(
        "warning: this vLLM's run-batch is not one that slurm-vllm knows, so it runs as written: on one engine, and with no resuming; use vLLM 0.10 or later, and the latest slurm-vllm",
    );
    let mut call = call.clone();
    call.env.insert(slurm_vllm_plan::names::AS_WRITTEN.into(), "1".into());
    let mut command = call.beside_server(&call.server.words()[call.server.runner.len()..]);
    raw::start_told_of_callers_end(command.stdin(Stdio::inherit()), nix::sys::signal::SIGTERM);
    let status = command.status()?;
    Ok(status.code().or(status.signal().map(|number| 128 + number)))
}
