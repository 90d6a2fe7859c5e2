//! `slurm-vllm serve`, and the service that a wrapper starts before its script.

use super::arguments::Serve;
use super::job_options;
use crate::host::site::Site;
use crate::host::{Redactor, log, slurm};
use crate::invocation::call::{self, Call};
use crate::{service, wrapper};
use anyhow::{Result, bail};
use slurm_vllm_plan::options::{DEFAULT_TIMEOUT, Options};
use slurm_vllm_plan::runtime::Start;
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::vllm::flags::Flags;

pub fn run(Serve { options, words }: Serve) -> Result<i32> {
    let (name, mut options) = (options.name(), options.over(job_options()?)?);
    slurm::expand_model(&mut options)?;
    if options.starts_first() && !words.is_empty() {
        log::set_role("wrapper");
        return wrapper::run_with_service(options, name, &words);
    }
    Site::load()?.complete(&mut options);
    start(&words, options, name)
}

/// The supervisor of a managed service or of a Ray cluster, as the wrapper starts it.
pub fn run_managed(name: Option<String>) -> Result<i32> {
    let mut options = job_options()?;
    Site::load()?.complete(&mut options);
    start(&[], options, name)
}

fn start(words: &[String], options: Options, name: Option<String>) -> Result<i32> {
    let first = options.starts_first().then(|| {
        let server = call::first_server(&options);
        // The hook needs a call of vLLM, but a Ray cluster's image need not have one.
        if options.ray { server.as_module() } else { server }.words()
    });
    let all = first.as_deref().unwrap_or(words);
    let before_server = ServerCommand::recognise(all).map_or(all.len(), |it| it.runner.len());
    let patience = options.timeout.unwrap_or(DEFAULT_TIMEOUT);
    match Start::find(all).filter(|(at, _)| *at < before_server) {
        Some(container) => {
            super::contained::start(all, container, patience, |call| supervise(call, options, name))
        }
        None => supervise(Call::from_options(&options, words)?, options, name),
    }
}

fn supervise(call: Call, options: Options, name: Option<String>) -> Result<i32> {
    if let Some(flag) = call.flags.reason_to_pass().filter(|_| !options.starts_first()) {
        bail!(
            "this command has --{flag}, so it is not a server that can be spread over nodes; run it directly, or drop that flag"
        );
    }
    service::serve(call, options, name)
}

/// Reports a failure to those who wait for this service. The command line, `words`, may be one
/// that clap refused, so the service's name and its keys are picked out by hand.
pub fn fail(report: &str, words: &[String]) {
    let mut split =
        words.iter().flat_map(|word| word.splitn(2, '=')).take_while(|word| *word != "--");
    let name = split.find(|word| *word == "--name").and(split.next()).map(String::from);
    let flags = Flags::parse(
        &ServerCommand::recognise(&words[2..]).map(|server| server.args).unwrap_or_default(),
    );
    service::fail_before_start(&Redactor::new(&flags.secrets()).text(report.into()), name, &flags);
}
