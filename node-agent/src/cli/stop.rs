//! `slurm-vllm stop`: signals each supervisor on its own host, and waits until it has ended.

use super::arguments::Stop;
use super::services::{Found, Services, some_of};
use super::{answer_step, print, print_json};
use crate::host::lease;
use crate::host::orders::{Order, Orders};
use crate::host::os;
use crate::host::slurm;
use crate::service::{DISMISS, DRAINING_TIME, name_lease};
use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use slurm_vllm_control::record::NO_JOB;

pub fn run(Stop { selection, here }: &Stop) -> Result<i32> {
    if *here {
        let job = selection.job.as_ref().context("there is no job")?.parse()?;
        let stopped = stop_here(job, selection.name.as_deref().unwrap_or_default());
        return answer_step(stopped.map(|()| String::new()));
    }
    let mut jobs = Services::selected(selection)?;
    let job = jobs.iter().map(|services| services.job).min().unwrap_or(0);
    let live: Vec<_> =
        some_of(&mut jobs)?.into_iter().filter(|found| !found.record.state.is_over()).collect();
    for found @ Found { folder, record, .. } in &live {
        ensure!(found.is_own(), "service {} is not yours to stop", record.name);
        match &record.node {
            _ if record.host == os::host_name() => stop_here(record.job, &record.name)?,
            Some(node) => {
                let stopped = slurm::run_on(
                    record.job,
                    node,
                    &["stop", "--here", "--name", &record.name, &record.job.to_string()],
                );
                // The job may end with its service, and take the step that stopped it along.
                let mut again = Services::of(record.job, Some(record.name.clone()));
                if !again.look()?.iter().all(|found| found.record.state.is_over()) {
                    stopped?;
                }
            }
            None if record.scaling.is_some() => {
                Orders::of(record, folder)
                    .write(Some(Order::Stop))
                    .context("cannot give the order")?;
                let mut again = Services::of(record.job, Some(record.name.clone()));
                let has_ended = again.wait_until(|now| now.state.is_over(), DRAINING_TIME * 2)?;
                ensure!(
                    has_ended,
                    "service {} does not stop; end it on {}",
                    record.name,
                    record.host
                );
            }
            None => {
                bail!("service {} runs from {}; run this command there", record.name, record.host)
            }
        }
    }
    let names: Vec<&str> = live.iter().map(|found| found.record.name.as_str()).collect();
    match selection.json {
        true => print_json(&serde_json::json!({ "job": job, "stopped": names }))?,
        false if names.is_empty() && job == NO_JOB => print("that service has ended")?,
        false if names.is_empty() => print(&format!("job {job} has no running service"))?,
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
