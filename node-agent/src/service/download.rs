//! Downloads a model once for the whole service, so that no rank has to ask the hub.

use super::console::Console;
use crate::host::Redactor;
use crate::host::os::{processes, raw};
use crate::invocation::call::Call;
use anyhow::{Result, bail};
use nix::unistd::Pid;
use slurm_vllm_plan::text;
use std::process::Stdio;
use std::time::{Duration, Instant};
use tokio::io::{AsyncBufReadExt, BufReader};

const LINE_EVERY: Duration = Duration::from_secs(10);

/// Whether all that vLLM needs is now in the cache. If not, the ranks do as they always would.
pub async fn once(
    call: &Call,
    python: &[String],
    patience: Duration,
    console: &Console,
) -> Result<bool> {
    let Some(model) = call.flags.model() else {
        return Ok(false);
    };
    // With another flag vLLM may need more, or get at the model in a way that we cannot.
    let is_plain = (call.flags.all().iter())
        .all(|(name, values)| slurm_vllm_model::fetches_nothing(name, values));
    let mut words =
        [python, &["-c".into(), slurm_vllm_model::DOWNLOAD_SCRIPT.into(), model.into()]].concat();
    for name in ["revision", "download-dir", "load-format"] {
        words.extend(call.flags.value(name).map(|value| format!("--{name}={value}")));
    }
    let mut command = call.beside_server(&words);
    let (reader, writer) = std::io::pipe()?;
    raw::start_tied_to_caller(command.stdout(writer.try_clone()?).stderr(Stdio::from(writer)));
    let mut child = tokio::process::Command::from(command).kill_on_drop(true).spawn()?;
    let pid = Pid::from_raw(child.id().unwrap_or(0) as i32);
    let mut lines = BufReader::new(tokio::net::unix::pipe::Receiver::from_owned_fd(reader.into())?)
        .split(b'\n');

    let redactor = Redactor::new(&call.secrets());
    let (mut last, mut said, mut read) = (String::new(), None::<Instant>, 0);
    loop {
        match tokio::time::timeout(patience, lines.next_segment()).await {
            Ok(Ok(Some(line))) => {
                last =
                    redactor.text(text::from_bytes(&line)).trim_start_matches("slurm-vllm: ").into()
            }
            Ok(_) => break,
            Err(_) if std::mem::replace(&mut read, processes::bytes_read(pid)) == read => {
                return Ok(false);
            }
            Err(_) => {}
        }
        if last.starts_with("downloading") && said.is_none_or(|said| said.elapsed() > LINE_EVERY) {
            console.say(&format!("{last} of {model}, once for all nodes"));
            said = Some(Instant::now());
        }
    }
    match child.wait().await?.code() {
        Some(1) if is_plain => bail!(last),
        status => Ok(is_plain && status == Some(0)),
    }
}
