//! `slurm-vllm status`.

use super::arguments::Status;
use super::services::{Found, Services, some_of};
use super::text_table::columns;
use super::{free, print, print_json};
use crate::host::os;
use crate::host::record;
use crate::host::slurm;
use anyhow::Result;
use slurm_vllm_control::record::{Condition, ExtraJob, NO_JOB, Place, Rank, Record, Scaling};
use slurm_vllm_plan::values::show_duration;
use std::io::IsTerminal;
use std::time::Duration;

const WATCH_EVERY: Duration = Duration::from_secs(1);

pub fn run(&Status { ref selection, watch }: &Status) -> Result<i32> {
    let one_job = selection.job.is_some() || slurm::own_job().is_some();
    let mut jobs = match one_job {
        true => Services::selected(selection)?,
        false => own_jobs(selection.name.clone())?,
    };
    let mut shown = None;
    loop {
        let found = match one_job && !watch {
            true => some_of(&mut jobs)?,
            false => jobs
                .iter_mut()
                .map(Services::look)
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .flatten()
                .collect(),
        };
        let records: Vec<Record> =
            found.iter().map(|found| Record { updated: 0, ..found.record.clone() }).collect();
        if shown.as_ref() != Some(&records) {
            // With --name, or another user's records, GPUs that are in use would look free.
            let job = jobs.first().filter(|_| {
                one_job
                    && jobs.len() == 1
                    && selection.name.is_none()
                    && found.iter().all(|found| found.record.tp > 0 || found.record.state.is_over())
            });
            let free = job
                .and_then(Services::running_job)
                .filter(|job| job.allocation_lines().next().is_some())
                .map(|job| free::gpus(job, &found))
                .transpose()?;
            if selection.json {
                let services: Vec<_> = found.iter().map(as_json).collect::<Result<_>>()?;
                let document = serde_json::json!({ "services": services, "free": free });
                if watch { print(&document.to_string())? } else { print_json(&document)? }
            } else {
                let clear =
                    if watch && std::io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
                let none = jobs
                    .first()
                    .filter(|_| one_job)
                    .map_or("you have no running service".into(), Services::why_none);
                let mut blocks: Vec<String> = found.iter().map(describe).collect();
                let free: Vec<String> = free
                    .iter()
                    .flatten()
                    .map(|left| format!("{} ({})", left.node, left.gpus.join(",")))
                    .collect();
                if !blocks.is_empty() && !free.is_empty() {
                    blocks.push(format!("free GPUs: {}", free.join(", ")));
                }
                print(&format!(
                    "{clear}{}",
                    if blocks.is_empty() { none } else { blocks.join("\n\n") }
                ))?;
            }
        }
        let all_ended = !records.is_empty() && records.iter().all(|record| record.state.is_over());
        if !watch || all_ended || jobs.iter().all(Services::job_is_over) {
            return Ok(0);
        }
        shown = Some(records);
        std::thread::sleep(WATCH_EVERY);
    }
}

/// The user's running jobs that have had a service, and the services that run outside any job.
fn own_jobs(name: Option<String>) -> Result<Vec<Services>> {
    let listing = slurm::query(
        "squeue",
        &["--me", "--noheader", "--states=RUNNING,SUSPENDED", "--format=%A"],
    )?
    .answer()?;
    let jobs = listing.split_whitespace().filter_map(|job| job.parse().ok());
    let jobs = jobs.filter(|job| !record::folders(*job, None).is_empty());
    let mut outside = Services::of(NO_JOB, name.clone()).look()?;
    outside.retain(|found| !found.record.state.is_over());
    let outside = outside.into_iter().map(|found| Services::of(NO_JOB, Some(found.record.name)));
    Ok(jobs.map(|job| Services::of(job, name.clone())).chain(outside).collect())
}

fn as_json(found: &Found) -> Result<serde_json::Value> {
    let mut value = serde_json::to_value(&found.record)?;
    value["log_dir"] = found.folder.to_string_lossy().into();
    Ok(value)
}

fn describe(Found { folder, record, .. }: &Found) -> String {
    let ready =
        record.seconds_to_ready.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let ready =
        ready.map_or(String::new(), |ready| format!(", ready after {}", show_duration(ready)));
    let home = match record.job {
        NO_JOB => format!("host {}", record.host),
        job => format!("job {}", record.array_task.clone().unwrap_or(job.to_string())),
    };
    let mut lines = vec![format!("{home}, service {}: {}{ready}", record.name, record.state)];
    lines.extend(record.model.iter().map(|model| format!("model:  {model}")));
    lines.extend(record.url.iter().map(|url| format!("url:    {url}")));
    lines.extend(record.batch.iter().map(|progress| format!("batch:  {progress}")));
    lines.push(format!("logs:   {}", folder.display()));
    lines.extend(record.scaling.iter().flat_map(|it| scaling_lines(it, record::now())));
    lines.extend(record.failure.clone());
    let tables = rank_table(record).into_iter().chain(job_table(record, record::now()));
    lines.extend(tables.map(|table| format!("\n{table}")));
    if matches!(record.state, Condition::Serving | Condition::Standby)
        && record.host != os::host_name()
    {
        lines.extend(ways_in(record));
    }
    lines.join("\n")
}

/// Those of extra jobs that have ended are only in the JSON.
fn rank_table(record: &Record) -> Option<String> {
    let row = |rank: &Rank| {
        let each = |of: fn(&Place) -> String| Vec::from_iter(rank.nodes.iter().map(of)).join("+");
        [
            rank.rank.to_string(),
            each(|place| place.node.clone()),
            each(|place| place.gpus.join(",")),
            rank.progress.clone().unwrap_or(rank.state.to_string()),
            rank.restarts.to_string(),
            rank.requests.to_string(),
            format!("{:.1}", rank.tokens_per_second),
        ]
    };
    let mut ranks =
        record.ranks.iter().filter(|it| it.job.is_none() || !it.state.is_over()).peekable();
    let head = ["RANK", "NODES", "GPUS", "STATE", "RESTARTS", "REQUESTS", "TOKENS/S"];
    ranks.peek().is_some().then(|| columns(head, ranks.map(row)))
}

fn seconds(from: u64, to: u64) -> String {
    show_duration(Duration::from_secs(to.saturating_sub(from)))
}

fn scaling_lines(scaling: &Scaling, now: u64) -> Vec<String> {
    let Scaling { range, at_home, wanted, gpu_hours, .. } = scaling;
    let decision = scaling.decision.as_ref();
    let decision = decision.map(|it| format!("last:   {} ({} ago)", it.words, seconds(it.at, now)));
    let lines = [
        format!("range:  {range} instances; it wants {wanted}, and has {at_home} in its own job"),
        format!("used:   {gpu_hours:.2} GPU-hours"),
    ];
    lines.into_iter().chain(decision).collect()
}

fn job_table(record: &Record, now: u64) -> Option<String> {
    let row = |job: &ExtraJob| {
        let ranks = record.ranks.iter().filter(|rank| rank.job == Some(job.job));
        let or_dash = |cell: String| if cell.is_empty() { "-".into() } else { cell };
        [
            job.job.to_string(),
            format!("{:?}", job.state).to_lowercase(),
            or_dash(job.nodes.join(",")),
            or_dash(Vec::from_iter(ranks.map(|rank| rank.rank.to_string())).join(",")),
            or_dash(job.ends.map(|ends| seconds(now, ends)).unwrap_or_default()),
            job.reason.clone().unwrap_or_default(),
        ]
    };
    let jobs = record.scaling.as_ref().map(|scaling| &scaling.jobs).filter(|it| !it.is_empty())?;
    Some(columns(
        ["EXTRA JOB", "STATE", "NODES", "RANKS", "TIME LEFT", "REASON"],
        jobs.iter().map(row),
    ))
}

/// A request that works from this host, and a tunnel for the user's own computer.
fn ways_in(record: &Record) -> Vec<String> {
    let Some((scheme, rest)) = record.url.as_deref().and_then(|url| url.split_once("://")) else {
        return Vec::new();
    };
    let authority = rest.trim_end_matches("/v1");
    let port = authority.rsplit(':').next().unwrap_or("");
    let quote = |word: &str| shell_words::quote(word).into_owned();
    let key = match &record.key_file {
        // From a file, the key stays out of curl's command line.
        Some(file) => {
            format!(" -H @<(printf 'Authorization: Bearer %s' \"$(cat {})\")", quote(file))
        }
        None if record.needs_key => " -H \"Authorization: Bearer $VLLM_API_KEY\"".into(),
        None => String::new(),
    };
    let curl = format!(
        "curl --noproxy '*'{}{key} {}",
        if scheme == "https" { " -k" } else { "" },
        quote(&format!("{scheme}://{rest}/models"))
    );
    let (login, user) =
        (os::host_name(), os::env::get("USER").map_or(String::new(), |user| user + "@"));
    let (curl, tunnel) = match authority.starts_with("127.") || authority.starts_with("[::1]") {
        true => (
            match (record.job, record.node.as_ref().unwrap_or(&record.host)) {
                (NO_JOB, host) => format!("on {host}, {curl}"),
                (job, node) => format!("srun --jobid={job} --overlap -N1 -n1 -w {node} {curl}"),
            },
            format!("-J {user}{login} {user}{}", record.host),
        ),
        false => (curl, format!("{user}{login}")),
    };
    vec![
        String::new(),
        format!("try:    {curl}"),
        format!("tunnel: ssh -N -L {port}:{authority} {tunnel}"),
    ]
}
