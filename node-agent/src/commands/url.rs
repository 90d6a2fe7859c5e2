//! `slurm-vllm url`.

use super::services::{LOOK_AGAIN, Services};
use super::{print, print_json};
use crate::record::Condition;
use anyhow::{Result, bail};
use clap::ArgMatches;

pub fn run(matches: &ArgMatches) -> Result<i32> {
    let (mut services, wait) = (Services::from_arguments(matches)?, matches.get_flag("wait"));
    loop {
        let found = services.look()?;
        let live: Vec<_> = found
            .iter()
            .map(|found| &found.record)
            .filter(|record| !record.state.is_over())
            .collect();
        match (&live[..], found.last().map(|found| &found.record)) {
            ([record], _) if record.state == Condition::Serving => {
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
            // A script that serves one model after another has a stopped service between two.
            ([], Some(last))
                if !wait || last.state != Condition::Stopped || services.job_is_over() =>
            {
                let why = last.failure.as_ref().map_or(String::new(), |failure| {
                    format!(": {}", failure.trim_start_matches("error: "))
                });
                bail!("service {} is {}{why}", last.name, last.state);
            }
            ([], None) if !wait || services.job_is_over() => bail!(services.why_none()),
            _ => std::thread::sleep(LOOK_AGAIN),
        }
    }
}
