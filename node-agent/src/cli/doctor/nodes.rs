//! `doctor --nodes`: one task on each node checks its host, and then its way to the others.
//!
//! They talk through `srun`'s standard streams, so that a broken network cannot hide itself.

use super::host::{self, Installation};
use super::{Check, Checklist};
use crate::host::os::{self, env};
use crate::host::slurm;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use slurm_vllm_plan::handoff::StepFacts;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::slurm::{hostlist, records};
use slurm_vllm_plan::{names, network, text};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

const QUEUE_SECONDS: u64 = 120;
const ANSWER_TIME: Duration = Duration::from_secs(60);
const CONNECT_TIME: Duration = Duration::from_secs(5);
/// Each node tries this many, so that a large cluster does not try every pair.
const PEERS: usize = 8;
/// Says at once which node cannot run the program; `srun` would say it only at the end.
const TASK: &str = r#""$0" doctor --in-job || echo "{\"node\":\"$SLURMD_NODENAME\"}""#;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Answer {
    node: String,
    checks: Vec<Check>,
    address: Option<SocketAddr>,
    settings: String,
}

type Addresses = BTreeMap<String, SocketAddr>;

fn settings_digest(installation: &Installation) -> String {
    let bytes = installation.settings_file.as_ref().and_then(|file| std::fs::read(file).ok());
    os::hex(&Sha256::digest(bytes.unwrap_or_default()))
}

/// The nodes of a partition that can start a job now. The others are reported.
fn available(checklist: &mut Checklist, partition: Option<&str>) -> Result<Vec<String>> {
    let listing =
        slurm::query("sinfo", &["--noheader", "--Node", "--format=%P %N %t"])?.answer()?;
    let (mut free, mut others) = (Vec::new(), Vec::new());
    for line in listing.lines() {
        let [name, node, state] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        if partition.map_or(name.ends_with('*'), |wanted| wanted == name.trim_end_matches('*')) {
            match state {
                "idle" | "mix" => free.push(node.to_owned()),
                _ => others.push(format!("{node} ({state})")),
            }
        }
    }
    if !others.is_empty() {
        let found = format!("not checked: {}", others.join(", "));
        checklist.warn("nodes", found, "run `slurm-vllm doctor` on them, or check them later");
    }
    ensure!(!free.is_empty(), "{} has no free node", partition.unwrap_or("the default partition"));
    Ok(free)
}

fn check_partitions(checklist: &mut Checklist, installation: &Installation) -> Result<()> {
    let listing = slurm::query("scontrol", &["--oneliner", "--all", "show", "partition"])?;
    let listing = listing.answer()?;
    for name in installation.site.partitions.keys() {
        if !listing.lines().any(|line| records::field(line, "PartitionName") == Some(name)) {
            let found = format!("Slurm has no partition {}", text::quoted(name));
            checklist.warn("settings", found, "correct its name under [partitions]");
        }
    }
    Ok(())
}

fn step(nodes: &[String], partition: Option<&str>) -> Result<Command> {
    let mut srun = match slurm::own_job() {
        Some(job) => {
            let mut srun = slurm::own_step(job)?;
            srun.arg("--quiet");
            srun
        }
        None => {
            let mut srun = Command::new(slurm::program("srun")?);
            srun.args(["--ntasks-per-node=1", "--mem=256M", "--time=5", "--mpi=none", "--chdir=/"]);
            srun.arg(format!("--immediate={QUEUE_SECONDS}"));
            srun.args(partition.map(|name| format!("--partition={name}")));
            srun
        }
    };
    srun.args(["--job-name=slurm-vllm-doctor", "--input=all", "--kill-on-bad-exit=0", "--wait=0"]);
    srun.args([format!("--nodes={}", nodes.len()), format!("--nodelist={}", nodes.join(","))]);
    // Given to the tasks alone, these size and wrap nothing, and a working plugin removes the last.
    let (options, step, mark) = (names::OPTIONS, names::STEP, names::HOOKS);
    let unwrapped = StepFacts { in_container: true, ..StepFacts::default() };
    srun.arg(format!("--export=ALL,{options}=restarts=0,{step}={unwrapped},{mark}=/nonexistent"));
    Ok(srun)
}

/// One answer from each of `count` nodes, or as many as come.
fn gather(answers: &Receiver<Answer>, count: usize, mut patience: Duration) -> Vec<Answer> {
    let next = || answers.recv_timeout(std::mem::replace(&mut patience, ANSWER_TIME)).ok();
    std::iter::from_fn(next).take(count).collect()
}

pub fn check(
    checklist: &mut Checklist,
    installation: &Installation,
    list: &str,
    partition: Option<&str>,
) -> Result<()> {
    check_partitions(checklist, installation)?;
    let mut nodes = match (list, env::get("SLURM_JOB_NODELIST")) {
        ("", Some(own)) => hostlist::expand(&own)?,
        ("", None) => available(checklist, partition)?,
        _ => hostlist::expand(list)?,
    };
    nodes.sort();
    nodes.dedup();
    let program = installation.agent.clone().map_or_else(os::own_path, Ok)?;
    let mut srun = step(&nodes, partition)?;
    srun.args(["/bin/sh", "-c", TASK]).arg(&program);
    let mut srun = srun.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = srun.stdin.take().zip(srun.stdout.take()).context("no pipes")?;
    let (sender, answers) = channel();
    std::thread::spawn(move || {
        let lines = BufReader::new(output).lines().map_while(Result::ok);
        lines.filter_map(|line| serde_json::from_str(&line).ok()).try_for_each(|a| sender.send(a))
    });

    let first = gather(&answers, nodes.len(), ANSWER_TIME + Duration::from_secs(QUEUE_SECONDS));
    let running: Vec<&Answer> = first.iter().filter(|answer| !answer.checks.is_empty()).collect();
    let addresses: Addresses =
        running.iter().filter_map(|answer| Some((answer.node.clone(), answer.address?))).collect();
    let _ = input.write_all(&crate::channel::encode(&addresses));
    let second = gather(&answers, running.len(), ANSWER_TIME);
    drop(input);
    if first.len() < nodes.len() || second.len() < running.len() {
        let pid = nix::unistd::Pid::from_raw(srun.id() as i32);
        let _ = nix::sys::signal::kill(pid, nix::sys::signal::Signal::SIGTERM);
    }
    srun.wait()?;
    ensure!(!first.is_empty(), "the job did not run; srun says why above");

    for node in &nodes {
        let mut own = Checklist::new(node);
        let [checked, connected] = [&first, &second].map(|round| {
            round.iter().find(|answer| answer.node == *node && !answer.checks.is_empty())
        });
        own.checks.extend(checked.iter().chain(&connected).flat_map(|of| of.checks.clone()));
        if checked.is_none() || connected.is_none() {
            let found = format!("{} gave no answer", program.display());
            own.fail("agent", found, "install slurm-vllm there, and run `slurm-vllm doctor` on it");
        }
        if checked.is_some_and(|answer| answer.settings != settings_digest(installation)) {
            let found = format!("they differ from those on {}", os::host_name());
            own.warn("settings", found, "give every host the same file");
        }
        checklist.checks.extend(own.checks);
    }
    Ok(())
}

/// Listens as an agent would, and tells every caller this node's name.
fn listen(node: &str, installation: &Installation) -> Result<SocketAddr> {
    let nodes = hostlist::expand(&env::get("SLURM_STEP_NODELIST").unwrap_or_default())?;
    let in_use = nodes.iter().find(|other| *other != node).and_then(|other| {
        let names = slurm::node_addresses(other).ok()?;
        os::net::address_towards(names.iter().flat_map(|name| os::net::resolve(name)).next()?)
    });
    let mut options = Options::default();
    installation.site.complete(&mut options);
    let interfaces = os::net::interfaces();
    let address = network::choose(node, &interfaces, options.iface.as_ref(), in_use)?.address;
    let mut ports = installation.site.ports().rev();
    let (port, socket) = ports
        .find_map(|port| Some((port, os::net::bind_everywhere(port).ok()?)))
        .context("no port is free")?;
    socket.listen(128)?;
    let (listener, name) = (TcpListener::from(socket), node.to_owned());
    std::thread::spawn(move || {
        for mut caller in listener.incoming().flatten() {
            let _ = caller.write_all(name.as_bytes());
        }
    });
    Ok(SocketAddr::new(address, port))
}

fn call(peer: &str, address: &SocketAddr) -> Result<()> {
    let stream = TcpStream::connect_timeout(address, CONNECT_TIME)?;
    stream.set_read_timeout(Some(CONNECT_TIME))?;
    let mut name = String::new();
    stream.take(256).read_to_string(&mut name)?;
    ensure!(name == peer, "another host has that address");
    Ok(())
}

/// The task on one node.
pub fn answer() -> Result<i32> {
    let node = env::get("SLURMD_NODENAME").context("this is not a Slurm job")?;
    let mut checklist = Checklist::new(&node);
    let installation = host::check(&mut checklist);
    if env::get(names::HOOKS).is_some() && !checklist.has_failed("plugin") {
        let fix = "check the plugstack.conf that slurmd reads, then run `scontrol reconfigure`";
        checklist.fail("plugin", "slurmstepd did not load it", fix);
    }
    let advice = "open `ports` between the nodes, or set `iface` to a network that joins them";
    let address = listen(&node, &installation)
        .map_err(|error| checklist.fail("network", format!("{error:#}"), advice))
        .ok();
    let settings = settings_digest(&installation);
    let send = |checks| {
        let answer = Answer { node: node.clone(), checks, address, settings: settings.clone() };
        std::io::stdout().write_all(&crate::channel::encode(&answer))
    };
    send(checklist.checks)?;

    let mut input = std::io::stdin().lines();
    let addresses: Addresses = serde_json::from_str(&input.next().context("no peers came")??)?;
    let (before, after): (Vec<_>, Vec<_>) =
        addresses.iter().filter(|(peer, _)| **peer != node).partition(|(peer, _)| **peer < node);
    let mut checklist = Checklist::new(&node);
    let peers: Vec<_> = after.into_iter().chain(before).take(PEERS).collect();
    let outcomes: Vec<Result<()>> = std::thread::scope(|scope| {
        let calls: Vec<_> = peers.iter().map(|(peer, at)| scope.spawn(|| call(peer, at))).collect();
        calls.into_iter().filter_map(|call| call.join().ok()).collect()
    });
    for ((peer, at), outcome) in peers.iter().zip(outcomes) {
        if let Err(error) = outcome {
            checklist.fail("network", format!("cannot reach {peer} at {at}: {error}"), advice);
        }
    }
    if checklist.checks.is_empty() {
        let from = address.map_or(node.clone(), |address| address.ip().to_string());
        checklist
            .pass("network", format!("{from} reaches {}", text::count(peers.len(), "other node")));
    }
    send(checklist.checks)?;
    // The others may still be calling.
    input.for_each(drop);
    Ok(0)
}
