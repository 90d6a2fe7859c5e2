//! `slurm-vllm logs`.

use super::arguments::Logs;
use super::print;
use super::services::{Found, LOOK_AGAIN, Services, some_of};
use anyhow::{Context, Result, ensure};
use slurm_vllm_plan::text;
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;

struct Log {
    path: PathBuf,
    service: String,
    node: String,
    label: String,
}

fn chosen(found: &[Found], rank: Option<usize>, node: Option<&str>) -> Vec<Log> {
    let mut logs: Vec<Log> = Vec::new();
    for Found { folder, record, .. } in found {
        let ranks = record.ranks.iter().filter(|each| rank.is_none_or(|rank| each.rank == rank));
        for place in ranks
            .flat_map(|each| &each.nodes)
            .filter(|place| node.is_none_or(|node| place.node == node))
        {
            for name in place.logs.iter().filter(|name| !name.contains('/')) {
                let label = name.trim_end_matches(".log").rsplit('.').next().unwrap_or("").into();
                let log = Log {
                    path: folder.join(name),
                    service: record.name.clone(),
                    node: place.node.clone(),
                    label,
                };
                if logs.iter().all(|other| other.path != log.path) {
                    logs.push(log);
                }
            }
        }
    }
    logs
}

pub fn run(arguments: &Logs) -> Result<i32> {
    let mut services = Services::one(&arguments.selection)?;
    let (rank, node, follow) = (arguments.rank, arguments.node.as_deref(), arguments.follow);
    let mut printed: HashMap<PathBuf, u64> = HashMap::new();
    loop {
        let found = if follow && !services.job_is_over() {
            services.look()?
        } else {
            some_of(std::slice::from_mut(&mut services))?
        };
        let is_last = !follow
            || (!found.is_empty() && found.iter().all(|found| found.record.state.is_over()));
        let logs = chosen(&found, rank, node);
        let is_planned = found.iter().any(|found| !found.record.ranks.is_empty());
        let may_come = found.iter().any(|found| found.record.scaling.is_some());
        ensure!(
            !logs.is_empty() || !may_come || !is_last || is_planned,
            "no replica has run yet; `slurm-vllm status` shows its extra jobs"
        );
        ensure!(
            !logs.is_empty() || !(is_planned && !may_come || is_last),
            "no log matches; `slurm-vllm status {}` shows its ranks and nodes, and another user's logs are private unless log-mode opens them",
            services.job
        );
        for log in &logs {
            let mut file = match File::open(&log.path) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                file => BufReader::new(
                    file.with_context(|| format!("cannot read {}", log.path.display()))?,
                ),
            };
            let position = printed.entry(log.path.clone()).or_default();
            file.seek(SeekFrom::Start(*position))?;
            let mut bytes = Vec::new();
            while file.read_until(b'\n', &mut bytes)? > 0 && (is_last || bytes.ends_with(b"\n")) {
                *position += bytes.len() as u64;
                let line = text::from_bytes(bytes.strip_suffix(b"\n").unwrap_or(&bytes));
                print(&match arguments.selection.json {
                    true => serde_json::json!({ "service": log.service, "node": log.node, "process": log.label, "line": line }).to_string(),
                    false if logs.len() > 1 => format!("[{} {}] {line}", log.node, log.label),
                    false => line,
                })?;
                bytes.clear();
            }
        }
        if is_last {
            return Ok(0);
        }
        std::thread::sleep(LOOK_AGAIN);
    }
}
