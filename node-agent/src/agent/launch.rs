//! Starts a launch under a keeper, and follows it until nothing of it is left.

use super::output::{Pump, Redactor};
use super::{Agent, log_name};
use crate::keeper::{self, Order};
use crate::os::processes::{self, Tree};
use crate::os::{self, env};
use crate::wire::{self, End, FromAgent, LaunchId};
use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use slurm_vllm_plan::service::{Launch, Role};
use slurm_vllm_plan::text;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::PoisonError;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};

/// Slurm's variables that describe a node: the script's values would be wrong here.
const OF_THIS_NODE: [&str; 6] = [
    "SLURMD_NODENAME",
    "SLURM_NODEID",
    "SLURM_TOPOLOGY_ADDR",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    "SLURM_STEP_GPUS",
];
/// For output that is still in the pipes when a launch has exited.
const LAST_WORDS: Duration = Duration::from_millis(100);
/// A keeper that outlives its grace by this much is stuck, and is killed.
const KEEPER_SLACK: Duration = Duration::from_secs(3);

pub struct Running {
    keeper: watch::Receiver<Option<Pid>>,
    stops: mpsc::UnboundedSender<Duration>,
}

impl Running {
    pub fn stop(&self, grace: Duration) {
        let _ = self.stops.send(grace);
    }
}

/// Writes a file whole, as agents that share a folder may write the same one.
pub fn write_file(path: &str, content: &str) -> Result<()> {
    let (target, draft) =
        (env::path(path), env::path(&format!("{path}.{}", os::hex(&os::random::<4>()))));
    std::fs::create_dir_all(target.parent().unwrap_or(&target))
        .and_then(|()| std::fs::write(&draft, text::to_bytes(content)))
        .and_then(|()| std::fs::rename(&draft, &target))
        .with_context(|| format!("cannot write {path}"))
}

impl Agent {
    pub(super) fn start(&mut self, id: LaunchId, launch: Launch, pin_cpus: bool) {
        self.running.retain(|_, running| !running.stops.is_closed());
        if let Err(error) = self.spawn(id, launch, pin_cpus) {
            self.tell(FromAgent::Exited {
                id,
                end: End::NotStarted(format!("{error:#}")),
                last_line: String::new(),
            });
            self.tell(FromAgent::Gone(id));
        }
    }

    fn environment(&self, launch: &Launch) -> env::Environment {
        let mut environment = self.setup.env.clone();
        let own = OF_THIS_NODE.map(|name| (name.to_owned(), env::get(name)));
        let host = environment
            .contains_key("HOSTNAME")
            .then(|| ("HOSTNAME".to_owned(), Some(os::host_name())));
        for (name, value) in own.into_iter().chain(host).chain(launch.env.clone()) {
            environment.remove(&name);
            environment.extend(value.map(|value| (name, value)));
        }
        environment
    }

    fn spawn(&mut self, id: LaunchId, launch: Launch, pin_cpus: bool) -> Result<()> {
        for path in launch.stale.iter().map(|path| env::path(path)) {
            let _ = std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path));
        }
        launch.files.iter().try_for_each(|(path, content)| write_file(path, content))?;
        let order = Order {
            argv: launch.argv.clone(),
            env: self.environment(&launch),
            cwd: self.setup.cwd.clone(),
            cpus: if pin_cpus {
                super::warm::cpus_for(&launch.gpus, &self.hardware)
            } else {
                Vec::new()
            },
        };
        let cache_seeded = self.warm.seed_cache(id, &launch);

        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // Through /proc, the keeper is this very program even after a package upgrade.
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0(keeper::NAME).arg("keep").env_clear();
        let mut child = command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let pid = Pid::from_raw(child.id().context("the keeper has no id")? as i32);
        let (answers, mut requests) = UnixStream::from_std(ours)?.into_split();

        let pump = Pump {
            id,
            forwarded: launch.role == Role::Head && id.group == 0,
            log: env::path(&self.setup.log_dir)
                .join(log_name(self.setup.job, &self.setup.service, &self.node, &launch.label))
                .into(),
            logs: self.logs.clone(),
            redactor: Redactor::new(&self.setup.secrets),
            progress: self.progress.clone(),
            outbox: self.outbox.clone(),
            last_line: Default::default(),
        };
        let gpus = if launch.gpus.is_empty() {
            String::new()
        } else {
            format!(" with GPUs {}", launch.gpus.join(","))
        };
        let header = format!(
            "slurm-vllm: {} on {}{gpus}: {}\n",
            launch.label,
            self.node,
            shell_words::join(pump.redactor.words(&launch.argv))
        );
        pump.logs.write(&pump.log, text::to_bytes(&header));
        self.progress.watch(id, pid, launch.role == Role::Ray);
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).context("the keeper has no pipes")?;
        let (reading_out, reading_err) =
            (pump.clone().run(stdout, false), pump.clone().run(stderr, true));
        let mut reading = tokio::spawn(async { tokio::join!(reading_out, reading_err) });

        let (stops, mut stop_requests) = mpsc::unbounded_channel::<Duration>();
        let (alive, keeper) = watch::channel(Some(pid));
        self.running.insert(id, Running { keeper, stops });
        let oom_kills = processes::oom_kills();
        tokio::spawn(async move {
            let directing = async {
                let mut first_stop = None;
                tokio::select! {
                    () = cache_seeded => drop(requests.write_all(&wire::encode(&order)).await),
                    grace = stop_requests.recv() => first_stop = grace,
                }
                let mut deadline = None;
                if first_stop.is_none() {
                    loop {
                        let overdue = async {
                            tokio::time::sleep_until(deadline?).await;
                            Some(())
                        };
                        tokio::select! {
                            Some(grace) = stop_requests.recv() => {
                                let _ = requests.write_all(&wire::encode(&grace)).await;
                                deadline = Some(tokio::time::Instant::now() + grace + KEEPER_SLACK);
                            }
                            Some(()) = overdue => break,
                            else => std::future::pending().await,
                        }
                    }
                }
                let _ = kill(pid, Signal::SIGKILL);
                std::future::pending().await
            };
            let following = async {
                let end = match wire::receive(&mut BufReader::new(answers)).await.ok().flatten() {
                    Some(End::Status(_) | End::Signal(_)) | None
                        if processes::oom_kills() > oom_kills =>
                    {
                        End::OutOfMemory
                    }
                    end => end.unwrap_or(End::Signal(Signal::SIGKILL as i32)),
                };
                let drained = tokio::time::timeout(LAST_WORDS, &mut reading).await.is_ok();
                let last_line =
                    pump.last_line.lock().unwrap_or_else(PoisonError::into_inner).clone();
                let _ = pump.outbox.send(FromAgent::Exited { id, end, last_line });
                let _ = child.wait().await;
                drained
            };
            let drained: bool =
                tokio::select! { drained = following => drained, never = directing => never };
            let _ = alive.send(None);
            if !drained {
                let _ = tokio::time::timeout(KEEPER_SLACK, reading).await;
            }
            pump.progress.forget(id);
            pump.logs.flush().await;
            let _ = pump.outbox.send(FromAgent::Gone(id));
        });
        Ok(())
    }

    /// The processes of launches whose keeper was killed, which have come to this agent.
    fn strays(&self) -> (Vec<Pid>, Tree) {
        let tree = Tree::now();
        let is_ours = |pid: &Pid| {
            self.running.values().any(|running| *running.keeper.borrow() == Some(*pid))
                || processes::name(*pid) == "nvidia-smi"
        };
        (tree.children(Pid::this()).iter().copied().filter(|pid| !is_ours(pid)).collect(), tree)
    }

    pub(super) fn end_strays(&self) {
        if self.running.is_empty() {
            return;
        }
        let (strays, tree) = self.strays();
        for stray in strays {
            for pid in tree.descendants(stray).into_iter().chain([stray]) {
                let _ = kill(pid, Signal::SIGKILL);
            }
            let _ = waitpid(stray, Some(WaitPidFlag::WNOHANG));
        }
    }

    pub(super) fn has_children(&self) -> bool {
        self.running.values().any(|running| !running.stops.is_closed())
            || (!self.running.is_empty() && !self.strays().0.is_empty())
    }

    /// Returns when one more launch is gone; never, if none is left.
    pub(super) async fn any_finished(&self) {
        match self.running.values().find(|running| !running.stops.is_closed()) {
            Some(running) => running.stops.closed().await,
            None => std::future::pending().await,
        }
    }
}
