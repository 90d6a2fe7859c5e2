//! The hidden commands through which the plugin and the wrapper get a job's table.

use super::arguments::{Address, Table};
use crate::host::os::env;
use crate::host::slurm;
use crate::host::table::{Maker, for_step, own_address};
use anyhow::{Context, Result};
use slurm_vllm_plan::handoff::TABLE_REFUSED;
use slurm_vllm_plan::network::Iface;
use slurm_vllm_plan::options::DEFAULT_TIMEOUT;
use slurm_vllm_plan::slurm::records;
use slurm_vllm_plan::tasks;

/// srun's own variables do not describe its step yet, or describe the step that it runs in.
fn step_hosts(job: u32) -> Result<String> {
    let step = format!("{job}.{}", env::get("SLURM_STEP_ID").context("there is no step")?);
    let record = slurm::query("scontrol", &["show", "step", &step])?.answer()?;
    let hosts = records::field(&record, "NodeList");
    Ok(hosts.with_context(|| format!("Slurm lists no nodes for step {step}"))?.into())
}

/// For the plugin in `srun`, which tells a table from a refusal by the exit status.
pub fn print(arguments: &Table) -> Result<i32> {
    let (answer, status) = match checked_table(arguments) {
        Ok(table) => (table.to_string(), 0),
        Err(refusal) => (format!("{refusal:#}"), TABLE_REFUSED),
    };
    super::print(&answer)?;
    Ok(status)
}

fn checked_table(arguments: &Table) -> Result<tasks::Table> {
    let (job, options) = (arguments.job, super::job_options()?);
    let patience = options.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let hosts = arguments.check.then(|| slurm::retry(patience, |_| {}, || step_hosts(job)));
    for_step(job, &options, hosts.transpose()?.as_deref(), Maker::One)
}

/// This node's address, for a table that is being made on another host.
pub fn address(arguments: &Address) -> Result<String> {
    let iface = arguments.iface.as_deref().map(Iface::parse).transpose()?;
    Ok(own_address(iface.as_ref(), arguments.towards.as_deref())?.to_string())
}
