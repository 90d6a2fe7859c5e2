//! Checks a server's flags with the parser of the vLLM that it would run.

use crate::invocation::call::Call;
use slurm_vllm_plan::text;
use std::time::Duration;

const CHECK: &str = include_str!("../../python/check_flags.py");
/// It imports vLLM, which is slow from shared storage.
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Debug, PartialEq, Eq)]
pub enum FlagCheck {
    Accepted,
    /// In the parser's words.
    Refused(String),
    /// With the reason.
    Unchecked(String),
}

pub async fn run(call: &Call, python: &[String]) -> FlagCheck {
    let mut args = call.server.args.clone();
    // A file that the script writes is not there yet.
    if call.flags.config_path().is_some_and(|path| !call.host_path(path).exists())
        && let Some(at) = args.iter().position(|word| word.split('=').next() == Some("--config"))
    {
        let words = if args[at].contains('=') { 1 } else { 2 };
        args.drain(at..args.len().min(at + words));
        // The model may be in that file.
        if args.first().is_none_or(|first| first.starts_with('-')) {
            args.splice(..0, call.flags.model().map(String::from));
        }
    }
    let words = [python, &["-c".into(), CHECK.into()], &args].concat();
    let mut command = tokio::process::Command::from(call.beside_server(&words));
    let output = command.current_dir(&call.cwd).kill_on_drop(true).output();
    let printed = match tokio::time::timeout(PATIENCE, output).await {
        Ok(Ok(output)) => text::from_bytes(&output.stdout),
        Ok(Err(error)) => return FlagCheck::Unchecked(format!("cannot run its Python: {error}")),
        Err(_) => return FlagCheck::Unchecked(format!("no answer in {} s", PATIENCE.as_secs())),
    };
    match printed.lines().rev().find_map(|line| line.strip_prefix("slurm-vllm ")?.split_once('=')) {
        Some(("accepted", _)) => FlagCheck::Accepted,
        Some(("refused", why)) => FlagCheck::Refused(why.into()),
        Some((_, why)) => FlagCheck::Unchecked(why.into()),
        None => FlagCheck::Unchecked("it ended without parsing them".into()),
    }
}
