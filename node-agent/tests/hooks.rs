//! The hooks cannot link the rule for what is a server, so each has a filter of its own. These
//! tests hold the rule and both filters to one table of command lines.

#[path = "../preload/filter.rs"]
mod filter;

use slurm_vllm_plan::runtime;
use slurm_vllm_plan::vllm::command::ServerCommand;
use std::process::Command;

const PYTHONS: [&str; 4] =
    ["python", "python3 -u", "/env/bin/python3.13t -X utf8 -W ignore", "./python3.12 -sE"];
const ENTRIES: [&str; 12] = [
    "vllm run-batch",
    "-m vllm.entrypoints.openai.run_batch",
    "-m vllm.entrypoints.launchers.run_batch",
    "vllm serve",
    "/env/bin/vllm serve",
    "./vllm serve",
    "-m vllm.entrypoints.cli.main serve",
    "-mvllm.entrypoints.cli.main serve",
    "-m vllm.entrypoints.openai.api_server",
    "-mvllm.entrypoints.openai.api_server",
    "vllm/entrypoints/openai/api_server.py",
    "/src/vllm/entrypoints/openai/api_server.py",
];
/// The filters may hand these over, and the rule sends them back.
const NEAR_MISSES: [&str; 7] = [
    "python /env/bin/vllm bench serve",
    "python /env/bin/conda run vllm serve m",
    "python /env/bin/ray job submit -- vllm serve m",
    "python -m pip install vllm",
    "python vllm/ serve m",
    "apptainer pull vllm serve",
    "vllm serve m",
];
/// These must not even cost the start of `slurm-vllm`.
const UNRELATED: [&str; 4] =
    ["python", "python train.py --engine=vllm", "python3 -m http.server", "bash job.sh"];

fn python_servers() -> Vec<String> {
    PYTHONS.iter().flat_map(|python| ENTRIES.map(|entry| format!("{python} {entry} m"))).collect()
}

fn rule_accepts(line: &str) -> bool {
    ServerCommand::of_process(&line.split(' ').map(String::from).collect::<Vec<_>>()).is_some()
}

fn preload_hands_over(line: &str) -> bool {
    let words = line.split(' ').map(str::as_bytes);
    filter::may_start_a_server(words.clone()) || filter::may_start_a_container(words)
}

/// Those of `lines` that the Python hook would hand over.
fn python_hands_over(lines: &[String]) -> Vec<String> {
    let driver = "
import sys
for line in sys.argv[1:]:
    if _may_start_a_server(line.encode().split()):
        print(line)
";
    let output = Command::new("python3")
        .args(["-I", "-c", &[include_str!("../python/catch_server.py"), driver].concat()])
        .args(lines)
        .env_remove(slurm_vllm_plan::names::PROGRAM)
        .output()
        .expect("python3 is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()
}

#[test]
fn no_hook_drops_what_the_rule_accepts() {
    for line in python_servers() {
        assert!(rule_accepts(&line), "{line}");
        assert!(preload_hands_over(&line), "{line}");
    }
    assert_eq!(python_hands_over(&python_servers()), python_servers());
}

#[test]
fn the_rule_sends_back_what_only_looks_like_a_server() {
    for line in NEAR_MISSES.into_iter().chain(UNRELATED) {
        assert!(!rule_accepts(line), "{line}");
    }
}

#[test]
fn the_start_of_each_runtime_is_caught() {
    let programs =
        runtime::ALL.into_iter().flat_map(|runtime| runtime.grammar().programs.split(' '));
    for program in programs.filter(|program| runtime::is_program(program)) {
        let line = match program {
            "podman-hpc" => format!("python3 /usr/bin/{program} run i"),
            // Set-uid, so it has a link on PATH.
            "shifter" => continue,
            _ => format!("/usr/bin/{program} run i"),
        };
        assert!(preload_hands_over(&line), "{line}");
    }
}

#[test]
fn the_library_knows_each_slurm_command_that_takes_our_options() {
    for client in slurm_vllm_plan::submission::Client::ALL {
        assert!(filter::is_slurm_command(format!("/usr/bin/{}", client.name()).as_bytes()));
    }
    assert!(!filter::is_slurm_command(b"squeue"));
}

#[test]
fn the_hooks_leave_unrelated_programs_alone() {
    assert_eq!(UNRELATED.map(preload_hands_over), [false; 4]);
    assert_eq!(python_hands_over(&UNRELATED.map(String::from)), [""; 0]);
}
