//! `slurm-vllm stop`: signals each supervisor on its own host, and waits until it has let go.

use super::services::Services;
use super::{print, print_json};
use crate::cli::text_of;
use crate::supervisor::{DISMISS, name_lease};
use crate::{lease, os, slurm};
use anyhow::{Context, Result, bail, ensure};
use clap::ArgMatches;
use nix::sys::signal::kill;
use nix::unistd::Pid;

pub fn run(matches: &ArgMatches) -> Result<i32> {
    if matches.get_flag("here") {
        let job = matches.get_one::<String>("job").context("there is no job")?.parse()?;
        return stop_here(job, &text_of(matches, "name").unwrap_or_default()).map(|()| 0);
    }
    let mut services = Services::from_arguments(matches)?;
    let live: Vec<_> = services
        .some()?
        .into_iter()
        .map(|found| found.record)
        .filter(|record| !record.state.is_over())
        .collect();
    for record in &live {
        match &record.node {
            _ if record.host == os::host_name() => stop_here(record.job, &record.name)?,
            Some(node) => {
                let stopped = slurm::run_on(
                    record.job,
                    node,
                    &["stop", "--here", "--name", &record.name, &record.job.to_string()],
                );
                // The job may end with its service, and take the step that stopped it along.
                let mut again = Services::of(&record.job.to_string(), Some(record.name.clone()))?;
                if !again.look()?.iter().all(|found| found.record.state.is_over()) {
                    stopped?;
                }
            }
            None => {
                bail!("service {} runs from {}; run this command there", record.name, record.host)
            }
        }
    }
    let names: Vec<&str> = live.iter().map(|record| record.name.as_str()).collect();
    match matches.get_flag("json") {
        true => print_json(&serde_json::json!({ "job": services.job, "stopped": names }))?,
        false if names.is_empty() => {
            print(&format!("job {} has no running service", services.job))?
        }
        false => print(&format!("stopped {}", names.join(", ")))?,
    }
    Ok(0)
}

/// The lease gives the supervisor's process id, which no file could: an id may have been reused.
fn stop_here(job: u32, name: &str) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let lease = name_lease(job, name);
        let Some(holder) = lease::lasting_holder(&lease).await else {
            return Ok(());
        };
        let pid = holder.pid.filter(|pid| *pid > 0).context("the service is not yours to stop")?;
        kill(Pid::from_raw(pid), DISMISS)?;
        ensure!(
            lease::until_free(&lease).await,
            "service {name} does not stop; end its job with `scancel {job}`"
        );
        Ok(())
    })
}
