//! Reads what the script's processes are doing from the kernel, and not from their names.

use super::podman;
use crate::host::os::blocked::{self, Blocked};
use crate::host::os::processes::{self, Stat};
use crate::invocation::container::{relay, stub};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use slurm_vllm_control::ending::{self, Activity, Process};
use slurm_vllm_plan::runtime::Start;
use slurm_vllm_plan::text::base_name;
use slurm_vllm_plan::vllm::command::ServerCommand;
use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// `sleep infinity` sleeps for centuries.
const ENDLESS: Duration = Duration::from_secs(365 * 86_400);

/// What a process had done by the last look.
struct Before {
    sleeps: u64,
    written: u64,
    /// The earliest moment at which its present sleep can have begun.
    last_ran: Instant,
    looked: Instant,
}

pub struct Observer {
    /// The text of a batch script.
    script: String,
    before: HashMap<Pid, Before>,
}

impl Observer {
    pub fn new(script: String) -> Self {
        Self { script, before: HashMap::new() }
    }

    /// `pids` come parents first. `logs` are the files that may hold a server's output.
    pub fn look(&mut self, pids: &[Pid], supervisors: &[Pid], logs: &[PathBuf]) -> Vec<Process> {
        let (mut ours, mut earlier) = (supervisors.to_vec(), std::mem::take(&mut self.before));
        let mut found = Vec::new();
        let has_podman_container = pids.iter().any(|pid| processes::name(*pid) == podman::MONITOR);
        for (pid, stat) in pids.iter().filter_map(|pid| Some((*pid, Stat::of(*pid)?))) {
            let (now, words) = (Instant::now(), processes::command_line(pid));
            let (sleeps, written) = (processes::sleeps(pid), processes::bytes_written(pid));
            let before = earlier.remove(&pid);
            let last_ran = match &before {
                Some(before) if before.sleeps == sleeps => before.last_ran,
                Some(before) => before.looked,
                None => now.checked_sub(stat.age).unwrap_or(now),
            };
            ours.extend(ours.contains(&stat.parent).then_some(pid));
            let is_quiet = before.is_none_or(|before| before.written == written);
            let activity = match kernel_view(pid, now - last_ran) {
                _ if ours.contains(&pid) || is_daemon(&words) => Activity::Daemon,
                _ if ServerCommand::of_process(&words).is_some() && stub::is_stub(pid) => {
                    Activity::Daemon
                }
                _ if only_holds_a_container(&words, has_podman_container) => Activity::Relaying,
                _ if tails_nothing(&words) => Activity::Paused,
                Activity::Busy | Activity::Asleep { .. } if is_quiet && follows(pid, logs) => {
                    Activity::FollowingLog
                }
                activity => activity,
            };
            self.before.insert(pid, Before { sleeps, written, last_ran, looked: now });
            found.push(Process {
                id: pid.as_raw(),
                parent: stat.parent.as_raw(),
                activity,
                cpu: stat.cpu,
                children_cpu: stat.children_cpu,
                children_faults: stat.children_faults,
                sleeps,
                is_last_command: activity != Activity::Busy
                    && ending::is_last_command(&self.script, &words),
            });
        }
        found
    }
}

/// A process is as active as its most active thread.
fn kernel_view(pid: Pid, since: Duration) -> Activity {
    let threads = blocked::threads(pid);
    let left = |thread: &Blocked| match thread {
        Blocked::For(time) => Some(time.saturating_sub(since)),
        Blocked::Until(left) => Some(*left),
        _ => None,
    };
    match threads.iter().filter_map(left).min().filter(|left| *left < ENDLESS) {
        _ if threads.is_empty() || threads.contains(&Blocked::No) => Activity::Busy,
        None if threads.contains(&Blocked::OnOthers) => Activity::Relaying,
        // The kernel does not show an alarm, such as that of `timeout`.
        _ if processes::catches(pid, Signal::SIGALRM) => {
            Activity::Asleep { left: Duration::ZERO, since }
        }
        Some(left) => Activity::Asleep { left, since },
        None => Activity::Paused,
    }
}

/// Whether it has read a log to its end, and is not sending it anywhere.
fn follows(pid: Pid, logs: &[PathBuf]) -> bool {
    let files = processes::open_files(pid);
    let is_read_out = |file: &processes::OpenFile| {
        logs.contains(&file.target)
            && !file.is_written
            && file.target.metadata().is_ok_and(|log| log.len() == file.position)
    };
    !processes::is_runnable(pid)
        && files.iter().any(is_read_out)
        && files.iter().all(|file| file.socket().is_none())
}

/// `tail -f /dev/null` wakes every second, but never ends.
fn tails_nothing(words: &[String]) -> bool {
    matches!(words, [tail, flag, file] if base_name(tail) == "tail" && flag.eq_ignore_ascii_case("-f") && file == "/dev/null")
}

/// A runtime's own processes wake on timers, while they only wait for what runs in the container.
/// Until Podman has started a container, it may be pulling the image.
fn only_holds_a_container(words: &[String], has_podman_container: bool) -> bool {
    let title = words.first().map_or("", String::as_str);
    let helpers = [
        "appinit",
        "sinit",
        "squashfuse",
        "squashfuse_ll",
        "fuse-overlayfs",
        "fuse2fs",
        podman::MONITOR,
        "catatonit",
        "slirp4netns",
        "pasta",
        "rootlessport",
        "rootlessport-child",
    ];
    let is_podman_run = Start::read(words).is_some_and(|start| start.name() == "Podman");
    ["Apptainer ", "Singularity "].iter().any(|start| title.starts_with(start))
        || helpers.contains(&base_name(title))
        || is_podman_run && has_podman_container
}

/// Programs that run for as long as the script does, and have no work of their own to finish.
fn is_daemon(words: &[String]) -> bool {
    let Some(program) = words.first().map(|program| base_name(program)) else {
        return false;
    };
    let is_part_of_ray = |word: &String| {
        let folders = ["/ray/_private/", "/ray/dashboard/", "/ray/autoscaler/"];
        folders.iter().any(|folder| word.contains(folder)) || word == "ray.util.client.server"
    };
    ["raylet", "gcs_server", "nvidia-smi", relay::NAME].contains(&program)
        || ["ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent", "ray-dashboard"]
            .iter()
            .any(|title| program.starts_with(title))
        || (program.starts_with("python") && words.iter().take(3).any(is_part_of_ray))
        || words.windows(2).any(|pair| base_name(&pair[0]) == "ray" && pair[1] == "start")
        || (program == "srun" && ServerCommand::recognise(words).is_some())
}
