//! `slurm-vllm url`.

use super::arguments::Url;
use super::services::{Found, LOOK_AGAIN, Services};
use super::{print, print_json};
use crate::host::record::Access;
use anyhow::{Result, anyhow, bail, ensure};
use slurm_vllm_control::record::{Condition, Record};
use slurm_vllm_plan::text::quoted;
use slurm_vllm_plan::values::{self, show_duration};
use std::time::{Duration, Instant};

/// For a service that the script has only just started to write its state.
const START_TIME: Duration = Duration::from_secs(3);

pub fn run(arguments: &Url) -> Result<i32> {
    let wait = arguments.wait;
    let timeout = arguments.timeout.as_deref().map(|text| {
        values::limit(text.trim())
            .map_err(|advice| anyhow!("--timeout cannot be {}: {advice}", quoted(text)))
    });
    let (timeout, began) = (timeout.transpose()?.unwrap_or(values::NEVER), Instant::now());
    if wait {
        Services::await_name(&arguments.selection, timeout)?;
    }
    let mut services = Services::one(&arguments.selection)?;
    loop {
        let mut found = services.look()?;
        found.retain(|found| !services.is_outdated(&found.record));
        let offline = found.extract_if(.., |found| found.record.offline).count();
        ensure!(
            offline == 0 || !found.is_empty() || wait && !services.job_is_over(),
            "job {} has only offline work, which has no URL; see `slurm-vllm status`",
            services.job
        );
        let live: Vec<_> = found.iter().filter(|found| !found.record.state.is_over()).collect();
        match (&live[..], found.last().map(|found| &found.record)) {
            ([one], _) if is_ready(one, arguments.all)? => {
                return print_url(&one.record, arguments.selection.json).map(|()| 0);
            }
            ([_, _, ..], _) => {
                let names: Vec<_> = live.iter().map(|found| found.record.name.as_str()).collect();
                bail!(
                    "job {} has several services; choose one with --name: {}",
                    services.job,
                    names.join(", ")
                );
            }
            ([Found { record, .. }], _) if !wait => {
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

/// Whether the wait for a live service is over. It is an error if waiting cannot help.
fn is_ready(Found { record, access, .. }: &Found, needs_all: bool) -> Result<bool> {
    let is_up =
        |state| matches!(state, Condition::Serving | Condition::Sleeping | Condition::Standby);
    if !needs_all {
        return Ok(is_up(record.state));
    }
    ensure!(
        *access == Access::Whole || !is_up(record.state),
        "the instances of service {} are private to its user; leave out --all",
        record.name
    );
    if let Some(scaling) = &record.scaling {
        let up = record.ranks.iter().filter(|rank| is_up(rank.state)).count();
        return Ok(is_up(record.state) && up >= scaling.range.min as usize);
    }
    let over = record.ranks.iter().filter(|rank| rank.state.is_over()).count();
    ensure!(
        over == 0,
        "{over} of the {} instances of service {} will not serve; see `slurm-vllm status`, or leave out --all",
        record.ranks.len(),
        record.name
    );
    // A Ray cluster has no instances, and is up only once all of its nodes have joined.
    Ok(is_up(record.state) && record.ranks.iter().all(|rank| is_up(rank.state)))
}

fn print_url(record: &Record, as_json: bool) -> Result<()> {
    let Record { job, name, url, model, key_file, .. } = record;
    match as_json {
        true => print_json(
            &serde_json::json!({ "job": job, "name": name, "url": url, "model": model, "key_file": key_file }),
        ),
        false => print(url.as_deref().unwrap_or("")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Condition::{Failed, Serving, Sleeping, Starting};
    use slurm_vllm_control::record::Rank;

    fn service(state: Condition, ranks: &[Condition], access: Access) -> Found {
        let ranks = ranks.iter().map(|state| Rank { state: *state, ..Rank::default() }).collect();
        Found {
            folder: "logs".into(),
            record: Record { state, ranks, ..Record::default() },
            access,
        }
    }

    #[test]
    fn all_waits_for_every_instance_and_fails_if_one_has() {
        let ready = |ranks, all| is_ready(&service(Serving, ranks, Access::Whole), all);
        assert!(ready(&[Serving, Starting], false).unwrap());
        assert!(!ready(&[Serving, Starting], true).unwrap());
        assert!(ready(&[Serving, Sleeping], true).unwrap());
        assert!(ready(&[Serving, Failed], true).unwrap_err().to_string().contains("1 of the 2"));
    }

    #[test]
    fn a_ray_cluster_is_not_taken_for_another_users_service() {
        assert!(is_ready(&service(Serving, &[], Access::Whole), true).unwrap());
        assert!(!is_ready(&service(Starting, &[], Access::Whole), true).unwrap());
        let foreign = service(Serving, &[], Access::Public);
        assert!(is_ready(&foreign, true).unwrap_err().to_string().contains("private"));
        assert!(is_ready(&foreign, false).unwrap());
    }
}
