//! `slurm-vllm scale`.

use super::arguments::Scale;
use super::services::{Found, Services, some_of};
use super::{print, print_json};
use crate::host::orders::{Order, Orders};
use crate::host::site::Site;
use anyhow::{Context, Result, anyhow, bail, ensure};
use slurm_vllm_control::record::Record;
use slurm_vllm_plan::text::{count, quoted};
use slurm_vllm_plan::values;
use std::time::Duration;

/// An NFS client may show an old state file for a minute.
const ANSWER_TIME: Duration = Duration::from_secs(90);

pub fn run(Scale { selection, range }: &Scale) -> Result<i32> {
    let range = values::range(range.trim())
        .map_err(|advice| anyhow!("the instances cannot be {}: {advice}", quoted(range)))?;
    let mut services = Services::one(selection)?;
    let mut found = some_of(std::slice::from_mut(&mut services))?;
    found.retain(|found| !found.record.state.is_over());
    let one @ Found { folder, record, .. } = match &found[..] {
        [one] => one,
        [] => bail!("that service has ended; see `slurm-vllm status`"),
        _ => bail!("job {} has several services; choose one with --name", services.job),
    };
    let name = &record.name;
    ensure!(one.is_own(), "service {name} is not yours to scale");
    let scaling = record.scaling.as_ref().with_context(|| {
        format!("service {name} has a fixed number of instances; start it with a range, such as --vllm-instances=1-4")
    })?;
    ensure!(
        range.max >= scaling.at_home,
        "service {name} has {} in its own job, and only extra jobs can go; give {} or more, or stop it",
        count(scaling.at_home, "instance"),
        scaling.at_home
    );
    ensure!(
        range.max <= scaling.at_home || Site::load()?.max_extra_jobs != Some(0),
        "this site allows no extra jobs; submit a larger job"
    );
    Orders::of(record, folder).write(Some(Order::Scale(range))).context("cannot give the order")?;
    let has_it = |now: &Record| now.scaling.as_ref().is_some_and(|it| it.range == range);
    ensure!(
        Services::of(record.job, Some(name.clone())).wait_until(has_it, ANSWER_TIME)?,
        "service {name} has not taken the order yet; see `slurm-vllm status`"
    );
    match selection.json {
        true => {
            print_json(&serde_json::json!({ "job": record.job, "name": name, "range": range }))?
        }
        false => print(&format!("{name} may now have {} to {} instances", range.min, range.max))?,
    }
    Ok(0)
}
