//! `slurm-vllm doctor`: checks an installation, and says how to mend it.

mod host;
mod nodes;
mod plugstack;

use crate::cli::arguments::text_of;
use anyhow::Result;
use clap::ArgMatches;
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Check {
    host: String,
    check: String,
    result: Verdict,
    found: String,
    fix: Option<String>,
}

struct Report {
    host: String,
    checks: Vec<Check>,
}

impl Report {
    fn new(host: &str) -> Self {
        Self { host: host.into(), checks: Vec::new() }
    }

    fn add(&mut self, check: &str, result: Verdict, found: String, fix: Option<String>) {
        self.checks.push(Check {
            host: self.host.clone(),
            check: check.into(),
            result,
            found,
            fix,
        });
    }

    fn pass(&mut self, check: &str, found: impl Into<String>) {
        self.add(check, Verdict::Ok, found.into(), None);
    }

    fn warn(&mut self, check: &str, found: impl Into<String>, fix: impl Into<String>) {
        self.add(check, Verdict::Warning, found.into(), Some(fix.into()));
    }

    fn fail(&mut self, check: &str, found: impl Into<String>, fix: impl Into<String>) {
        self.add(check, Verdict::Failed, found.into(), Some(fix.into()));
    }

    fn has_failed(&self, name: &str) -> bool {
        self.checks.iter().any(|check| check.check == name && check.result == Verdict::Failed)
    }
}

fn line(Check { host, check, result, found, fix }: &Check) -> String {
    let result = match result {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        Verdict::Failed => "FAILED",
    };
    let fix = fix.as_ref().map_or(String::new(), |fix| format!("\n        To mend it: {fix}"));
    format!("{result:<8}{host}: {check}: {found}{fix}")
}

/// Exits with 1 if a check failed. Warnings do not count, so that they never drain a node.
pub fn run(matches: &ArgMatches) -> Result<i32> {
    if matches.get_flag("in-job") {
        return nodes::answer();
    }
    let mut report = Report::new(&crate::host::os::host_name());
    let installation = host::check(&mut report);
    let own_checks = report.checks.len();
    if let Some(list) = text_of(matches, "nodes") {
        let partition = text_of(matches, "partition");
        if let Err(error) = nodes::check(&mut report, &installation, &list, partition.as_deref()) {
            let fix = "name free nodes with --nodes and --partition, or run this under salloc";
            report.fail("nodes", format!("{error:#}"), fix);
        }
    }
    let failures = report.checks.iter().filter(|check| check.result == Verdict::Failed).count();
    if matches.get_flag("json") {
        super::print_json(&serde_json::json!({"ok": failures == 0, "checks": report.checks}))?;
    } else {
        // A sound node gets one line: its last check.
        for (position, check) in report.checks.iter().enumerate() {
            if position < own_checks || check.result != Verdict::Ok || check.check == "network" {
                super::print(&line(check))?;
            }
        }
        super::print(&format!("{} found", text::count(failures, "fault")))?;
    }
    Ok(i32::from(failures > 0))
}
