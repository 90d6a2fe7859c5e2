//! `slurm-vllm doctor`: checks an installation, and says how to mend it.

mod host;
mod nodes;
mod plugstack;

use super::arguments::Doctor;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum CheckResult {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Check {
    host: String,
    check: String,
    result: CheckResult,
    found: String,
    fix: Option<String>,
}

struct Checklist {
    host: String,
    checks: Vec<Check>,
}

impl Checklist {
    fn new(host: &str) -> Self {
        Self { host: host.into(), checks: Vec::new() }
    }

    fn add(&mut self, check: &str, result: CheckResult, found: String, fix: Option<String>) {
        self.checks.push(Check {
            host: self.host.clone(),
            check: check.into(),
            result,
            found,
            fix,
        });
    }

    fn pass(&mut self, check: &str, found: impl Into<String>) {
        self.add(check, CheckResult::Ok, found.into(), None);
    }

    fn warn(&mut self, check: &str, found: impl Into<String>, fix: impl Into<String>) {
        self.add(check, CheckResult::Warning, found.into(), Some(fix.into()));
    }

    fn fail(&mut self, check: &str, found: impl Into<String>, fix: impl Into<String>) {
        self.add(check, CheckResult::Failed, found.into(), Some(fix.into()));
    }

    fn has_failed(&self, name: &str) -> bool {
        self.checks.iter().any(|check| check.check == name && check.result == CheckResult::Failed)
    }
}

fn line(Check { host, check, result, found, fix }: &Check) -> String {
    let result = match result {
        CheckResult::Ok => "ok",
        CheckResult::Warning => "warning",
        CheckResult::Failed => "FAILED",
    };
    let fix = fix.as_ref().map_or(String::new(), |fix| format!("\n        To mend it: {fix}"));
    format!("{result:<8}{host}: {check}: {found}{fix}")
}

/// Exits with 1 if a check failed. Warnings do not count, so that they never drain a node.
pub fn run(arguments: &Doctor) -> Result<i32> {
    if arguments.in_job {
        return nodes::answer();
    }
    let mut checklist = Checklist::new(&crate::host::os::host_name());
    let installation = host::check(&mut checklist);
    let own_checks = checklist.checks.len();
    if let Some(list) = &arguments.nodes {
        let partition = arguments.partition.as_deref();
        if let Err(error) = nodes::check(&mut checklist, &installation, list, partition) {
            let fix = "name free nodes with --nodes and --partition, or run this under salloc";
            checklist.fail("nodes", format!("{error:#}"), fix);
        }
    }
    let failures =
        checklist.checks.iter().filter(|check| check.result == CheckResult::Failed).count();
    if arguments.json {
        super::print_json(&serde_json::json!({"ok": failures == 0, "checks": checklist.checks}))?;
    } else {
        // A sound node gets one line: its last check.
        for (position, check) in checklist.checks.iter().enumerate() {
            if position < own_checks || check.result != CheckResult::Ok || check.check == "network"
            {
                super::print(&line(check))?;
            }
        }
        super::print(&format!("{} found", text::count(failures, "fault")))?;
    }
    Ok(i32::from(failures > 0))
}
