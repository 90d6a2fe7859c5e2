//! `slurm-vllm url`.

use super::services::{LOOK_AGAIN, Services};
use super::{print, print_json};
use crate::cli::arguments::text_of;
use anyhow::{Result, anyhow, bail};
use clap::ArgMatches;
use slurm_vllm_control::record::Condition;
use slurm_vllm_plan::text::quoted;
use slurm_vllm_plan::values::{self, show_duration};
use std::time::{Duration, Instant};

/// For a service that the script has only just started to write its state.
const START_TIME: Duration = Duration::from_secs(3);

pub fn run(matches: &ArgMatches) -> Result<i32> {
    let (mut services, wait) = (Services::one(matches)?, matches.get_flag("wait"));
    let timeout = text_of(matches, "timeout").map(|text| {
        values::limit(text.trim())
            .map_err(|advice| anyhow!("--timeout cannot be {}: {advice}", quoted(&text)))
    });
    let (timeout, began) = (timeout.transpose()?.unwrap_or(values::NEVER), Instant::now());
    let needs_all = matches.get_flag("all");
    let is_up = |state| matches!(state, Condition::Serving | Condition::Sleeping);
    loop {
        let mut found = services.look()?;
        found.retain(|found| !services.is_outdated(&found.record));
        let live: Vec<_> = found
            .iter()
            .map(|found| &found.record)
            .filter(|record| !record.state.is_over())
            .collect();
        match (&live[..], found.last().map(|found| &found.record)) {
            ([record], _) if needs_all && is_up(record.state) && record.ranks.is_empty() => bail!(
                "the instances of service {} are private to its user; leave out --all",
                record.name
            ),
            ([record], _) if needs_all && record.ranks.iter().any(|rank| rank.state.is_over()) => {
                let over = record.ranks.iter().filter(|rank| rank.state.is_over());
                bail!(
                    "{} of the {} instances of service {} will not serve; see `slurm-vllm status`, or leave out --all",
                    over.count(),
                    record.ranks.len(),
                    record.name
                );
            }
            ([record], _)
                if is_up(record.state)
                    && (!needs_all || record.ranks.iter().all(|rank| is_up(rank.state))) =>
            {
                match matches.get_flag("json") {
                    true => print_json(
                        &serde_json::json!({ "job": record.job, "name": record.name, "url": record.url, "model": record.model, "key_file": record.key_file }),
                    )?,
                    false => print(record.url.as_deref().unwrap_or(""))?,
                }
                return Ok(0);
            }
            ([_, _, ..], _) => {
                let names: Vec<&str> = live.iter().map(|record| record.name.as_str()).collect();
                bail!(
                    "job {} has several services; choose one with --name: {}",
                    services.job,
                    names.join(", ")
                );
            }
            ([record], _) if !wait => {
                bail!("service {} is {}; add --wait to wait for it", record.name, record.state)
            }
            // A script that serves one model after another has a stopped service between two, and
            // one that tries again has a failed one.
            ([], Some(last))
                if !wait
                    || (last.state != Condition::Stopped && began.elapsed() > START_TIME)
                    || services.job_is_over() =>
            {
                let why = last.failure.as_ref().map_or(String::new(), |failure| {
                    format!(": {}", failure.trim_start_matches("error: "))
                });
                bail!("service {} is {}{why}", last.name, last.state);
            }
            ([], None) if !wait || services.job_is_over() => bail!(services.why_none()),
            _ if began.elapsed() >= timeout => {
                bail!(
                    "job {} has no service that is ready after {}; see `slurm-vllm status`, or raise --timeout",
                    services.job,
                    show_duration(timeout)
                )
            }
            _ => std::thread::sleep(LOOK_AGAIN),
        }
    }
}
