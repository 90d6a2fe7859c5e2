//! A service's name, which is its own within its job.

use crate::host::lease::{self, Lease, Owner};
use anyhow::{Result, bail};
use slurm_vllm_control::record::NO_JOB;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::text;
use slurm_vllm_plan::values::{MAX_NAME, is_in_a_name};
use slurm_vllm_plan::vllm::flags::Flags;

pub fn name_lease(job: u32, name: &str) -> String {
    lease::job_name(job, &format!("service/{name}"))
}

/// The one that the options give this server.
pub fn given(options: &Options, flags: &Flags) -> Option<String> {
    options.name.clone().filter(|_| options.only.as_deref().is_none_or(|it| flags.is_named(it)))
}

pub fn of_model(flags: &Flags, is_ray: bool) -> String {
    let model = flags.value("served-model-name").or(flags.model());
    let model = model.map_or(if is_ray { "ray" } else { "vllm" }, text::base_name);
    model.chars().map(|c| if is_in_a_name(c) { c } else { '-' }).take(MAX_NAME).collect()
}

/// Takes `stem`, with a number if a running service has it, unless it `is_exact`.
pub async fn take(job: u32, stem: &str, is_exact: bool) -> Result<(String, Owner, Lease)> {
    for number in 1..if is_exact { 2 } else { 1000 } {
        let name = if number == 1 { stem.into() } else { format!("{stem}-{number}") };
        let owner = Owner::of_service(job, &name);
        if let Ok(lease) = owner.take(&name_lease(job, &name)).await {
            return Ok((name, owner, lease));
        }
    }
    let place = if job == NO_JOB { "host" } else { "job" };
    bail!("this {place} already runs a service named {stem}; choose another --name")
}
