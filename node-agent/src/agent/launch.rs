//! Starts a launch under a keeper, and follows it until nothing of it is left.

use super::keeper::Order;
use super::keeper_handle::{KEEPER_SLACK, Keeper};
use super::output::Pump;
use super::{Agent, orphan};
use crate::host::Redactor;
use crate::host::os::processes::{self, Tree};
use crate::host::os::{self, env};
use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use slurm_vllm_control::messages::{End, FromAgent, LaunchId};
use slurm_vllm_control::record::log_name;
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::service::{Launch, Role};
use slurm_vllm_plan::{names, text};
use std::sync::PoisonError;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::debug;

/// For output that is still in the pipes when a launch has exited.
const DRAIN_TIME: Duration = Duration::from_millis(100);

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
    os::replace_file(&env::path(path), &text::to_bytes(content), None)
        .with_context(|| format!("cannot write {path}"))
}

fn prepare_files(launch: &Launch) -> Result<()> {
    for path in launch.stale.iter().map(|path| env::path(path)) {
        let _ = std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path));
    }
    launch.files.iter().try_for_each(|(path, content)| write_file(path, content))
}

/// The task behind a [`Running`].
struct Follower {
    pump: Pump,
    reading: JoinHandle<()>,
    stop_requests: mpsc::UnboundedReceiver<Duration>,
    keeper_pid: watch::Sender<Option<Pid>>,
    /// Whether the launch is meant to exit.
    is_check: bool,
}

impl Follower {
    /// Tells the supervisor when the launch has exited, and again when nothing of it is left.
    async fn follow(mut self, keeper: Keeper, order: impl Future<Output = Result<Order, String>>) {
        let Keeper { mut process, requests, answers, .. } = keeper;
        let (pump, id) = (&self.pump, self.pump.id);
        let until_keeper_ends = async {
            let (end, was_asked) = answers.end(self.is_check).await;
            debug!(?id, ?end, was_asked, "a launch exited");
            let _ = timeout(DRAIN_TIME, &mut self.reading).await;
            let last_line = pump.last_line.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let _ = pump.outbox.send(FromAgent::Exited { id, end, last_line, was_asked });
            let _ = process.wait().await;
        };
        tokio::select! {
            () = until_keeper_ends => {}
            never = requests.direct(order, &mut self.stop_requests) => match never {},
        }
        let _ = self.keeper_pid.send(None);
        // What a killed keeper has left holds the pipes until the agent has ended it.
        if !self.reading.is_finished() {
            let _ = timeout(KEEPER_SLACK, self.reading).await;
        }
        pump.progress.forget(id);
        pump.logs.flush().await;
        debug!(?id, "nothing of a launch is left");
        let _ = pump.outbox.send(FromAgent::Gone(id));
    }
}

impl Agent {
    pub(super) fn start(&mut self, id: LaunchId, launch: Launch, pin_cpus: bool) {
        self.running.retain(|_, running| !running.stops.is_closed());
        if let Err(error) = self.spawn(id, launch, pin_cpus) {
            debug!(?id, "a launch did not start: {error:#}");
            self.tell(FromAgent::Exited {
                id,
                end: End::NotStarted(format!("{error:#}")),
                last_line: String::new(),
                was_asked: false,
            });
            self.tell(FromAgent::Gone(id));
        }
    }

    fn order(&self, launch: &Launch, pin_cpus: bool) -> Order {
        let cpus = pin_cpus.then(|| super::warm::cpus_for(&launch.gpus, &self.hardware));
        Order {
            argv: launch.argv.clone(),
            env: super::environment::for_launch(
                &self.setup.env,
                &self.setup,
                &env::current(),
                &launch.env,
            ),
            cwd: self.setup.cwd.clone(),
            cpus: cpus.unwrap_or_default(),
        }
    }

    /// Opens the launch's log, with its command as the first line.
    fn pump(&self, id: LaunchId, launch: &Launch) -> Pump {
        let name = log_name(self.setup.job, &self.setup.service, &self.node, &launch.label);
        let pump = Pump {
            id,
            forwarded: launch.role == Role::Head && id.group == GroupId::FIRST,
            remarks_on_stdout: launch.role == Role::RayCheck,
            log: env::path(&self.setup.log_dir).join(name).into(),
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
        let shown = |words| shell_words::join(pump.redactor.words(words));
        let command = shown(&launch.argv);
        let mut header =
            format!("slurm-vllm: {} on {}{gpus}: {command}\n", launch.label, self.node);
        if let Some(copy) = &launch.container {
            header += &format!("slurm-vllm: in the container of: {}\n", shown(&copy.argv));
        }
        pump.logs.write(&pump.log, text::to_bytes(&header));
        pump
    }

    fn spawn(&mut self, id: LaunchId, launch: Launch, pin_cpus: bool) -> Result<()> {
        self.prepare_scratch()?;
        self.copies.check_twins()?;
        prepare_files(&launch)?;
        let mut order = self.order(&launch, pin_cpus);
        order.env.extend(self.setup.is_offline.then(|| (names::RUN.into(), id.run.to_string())));
        let inside = launch.container.as_ref().zip(self.setup.container.as_ref());
        let door = inside.map(|(copy, container)| {
            anyhow::Ok((self.containers.open(copy, &self.setup, container)?, container.cwd.clone()))
        });
        let door = door.transpose()?;
        let cache_seeded = self.warm.seed_cache(id, &launch);
        let (keeper, stdout, stderr) = Keeper::start()?;
        debug!(?id, launch.label, gpus = ?launch.gpus, keeper = %keeper.pid, "starting a launch");
        self.progress.watch(id, keeper.pid, launch.role == Role::Ray);

        let pump = self.pump(id, &launch);
        let (out, err) = (pump.clone().run(stdout, false), pump.clone().run(stderr, true));
        let reading = tokio::spawn(async {
            tokio::join!(out, err);
        });
        let (stops, stop_requests) = mpsc::unbounded_channel();
        let (keeper_pid, watched_pid) = watch::channel(Some(keeper.pid));
        self.running.insert(id, Running { keeper: watched_pid, stops });
        let is_check = launch.role == Role::RayCheck;
        let follower = Follower { pump, reading, stop_requests, keeper_pid, is_check };
        tokio::spawn(follower.follow(keeper, async {
            cache_seeded.await;
            let Some((door, cwd)) = door else { return Ok(order) };
            let (argv, env) = door.await?.command(&order.argv, &order.env, &cwd);
            Ok(Order { argv, env, ..order })
        }));
        Ok(())
    }

    /// The processes of launches whose keeper was killed, which have come to this agent.
    fn strays(&self) -> (Vec<Pid>, Tree) {
        let tree = Tree::now();
        let is_ours = |pid: &Pid| {
            let is_tool = |name: &str| name == "nvidia-smi" || orphan::COMMANDS.contains(&name);
            self.running.values().any(|running| *running.keeper.borrow() == Some(*pid))
                || self.containers.has_keeper(*pid)
                || is_tool(&processes::name(*pid))
        };
        (tree.children(Pid::this()).into_iter().filter(|pid| !is_ours(pid)).collect(), tree)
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
