//! Which Python, vLLM and Ray a server's command would run, found without importing them.

use crate::host::os::env;
use crate::invocation::call::Call;
use anyhow::{Result, bail};
use slurm_vllm_plan::service::{Software, Vendor};
use slurm_vllm_plan::text;
use slurm_vllm_plan::vllm::version::{Build, MARKS};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

const INSPECT: &str = include_str!("../../python/inspect_environment.py");

pub struct Installation {
    pub software: Software,
    /// The paths that must exist on every node.
    pub paths: Vec<String>,
    /// The folder of vLLM's package, on the host.
    pub package: Option<std::path::PathBuf>,
    pub has_hub_client: bool,
    /// Whether its `run-batch` is made as our worker expects.
    pub has_known_batch: bool,
    pub note: Option<String>,
}

fn python_in_first_line(script: &Path) -> Option<Vec<String>> {
    let mut start = [0; 512];
    let length = std::fs::File::open(script).ok()?.read(&mut start).ok()?;
    let start = text::from_bytes(&start[..length]);
    let named: Vec<String> = start
        .strip_prefix("#!")
        .and_then(|rest| rest.lines().next())
        .unwrap_or("")
        .split_whitespace()
        .map(String::from)
        .collect();
    named.iter().any(|word| text::base_name(word).starts_with("python")).then_some(named)
}

fn python_beside(script: &Path) -> Option<Vec<String>> {
    let beside = script.canonicalize().ok()?.with_file_name("python3");
    beside.exists().then(|| vec![text::from_os(beside)])
}

fn build(found: &BTreeMap<&str, &str>) -> Build {
    let marks: Option<Vec<&str>> = found.get("marks").map(|marks| marks.split(' ').collect());
    // An editable install's metadata dates from the day of the install, and that of another copy
    // on the path says nothing of this one.
    let parent = |name| found.get(name).and_then(|path| Path::new(path).parent());
    let is_apart = marks.is_some() && parent("vllm") != parent("vllm_package");
    Build::found(found.get("vllm_version").copied().filter(|_| !is_apart), marks.as_deref())
}

/// A Ray cluster alone does not need vLLM.
pub async fn inspect(call: &Call, needs_vllm: bool) -> Result<Installation> {
    let server = &call.server;
    let find = |program: &str| env::which(program, call.host_env().get("PATH").map(|it| &**it));
    let mut python = server.interpreter();
    let mut paths = Vec::new();
    let words = server.runner.iter().chain(&server.python).chain(&server.entry);
    let runtime = call.container.iter().flat_map(|container| &container.start.program);
    let first_word = runtime.chain(words).next().map_or("", String::as_str);
    let program = find(first_word).or_else(|| find("ray").filter(|_| !needs_vllm));
    let Some(program) = program else {
        bail!(
            "{first_word} is not a program on PATH here; activate its environment first, or give its path (for a managed service or Ray, with the command option)"
        );
    };
    if call.container.is_none() && server.runner.is_empty() && server.python.is_empty() {
        let named = python_in_first_line(&program);
        python = named.or_else(|| python_beside(&program)).unwrap_or(python);
    }
    paths.push(text::from_os(call.cwd.join(program)));
    // An image file is copied to a node that lacks it; a root folder cannot be.
    let image = call.container.as_ref().and_then(|container| container.image());
    paths.extend(image.filter(|image| image.is_dir()).map(text::from_os));

    let imports_from = if server.entry.iter().any(|word| word == "-m") { "cwd" } else { "path" };
    let arguments = ["-c", INSPECT, imports_from].into_iter().chain(MARKS.map(|(_, mark)| mark));
    let words: Vec<String> = python.iter().cloned().chain(arguments.map(String::from)).collect();
    let mut command = tokio::process::Command::from(call.beside_server(&words));
    let output = command.kill_on_drop(true).output().await;
    let printed =
        output.as_ref().map(|output| text::from_bytes(&output.stdout)).unwrap_or_default();
    let found: BTreeMap<&str, &str> = printed
        .lines()
        .filter_map(|line| line.strip_prefix("slurm-vllm ")?.split_once('='))
        .collect();
    let vllm = build(&found);
    let note = (needs_vllm && !vllm.is_known()).then(|| {
        "cannot tell which vLLM this is, so it gets only the flags that this shape needs".to_owned()
    });
    // A wrapper of the site's may run another Python than the one that we asked.
    let has_vllm = found.contains_key("vllm_package") || found.contains_key("vllm");
    if !found.contains_key("python") || (needs_vllm && !has_vllm) {
        return Ok(Installation {
            software: Software { vllm, ..Software::assumed(None, python) },
            paths,
            package: None,
            has_hub_client: false,
            has_known_batch: false,
            note,
        });
    }

    let ray = found.contains_key("ray").then(|| match found.get("ray_program") {
        Some(program) => [&python[..], &[program.to_string()]].concat(),
        None => [&python[..], &["-m".into(), "ray.scripts.scripts".into()]].concat(),
    });
    let on_host = |name: &str| found.get(name).filter(|_| call.container.is_none());
    paths.extend(
        ["python", "real_python", "vllm_package", "ray"]
            .into_iter()
            .filter_map(on_host)
            .map(|path| path.to_string()),
    );
    Ok(Installation {
        software: Software {
            vllm,
            vendor: match found.get("vendor").copied() {
                Some("cuda") => Some(Vendor::Nvidia),
                Some("hip") => Some(Vendor::Amd),
                Some("xpu") => Some(Vendor::Intel),
                _ => None,
            },
            python,
            ray,
            ray_client: found.contains_key("grpcio"),
            has_torch: found.contains_key("torch"),
        },
        paths,
        package: on_host("vllm_package").map(|folder| env::path(folder)),
        has_hub_client: found.contains_key("huggingface_hub"),
        has_known_batch: found.contains_key("batch"),
        note,
    })
}
