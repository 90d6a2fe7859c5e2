//! The agent: one on each node, as the user, inside the job. It reports what the node has, starts
//! what it is sent, and ends all of that when its session with the supervisor ends.

pub mod anchor;
mod claim;
mod containers;
mod copies;
mod environment;
pub mod holder;
pub mod keeper;
mod keeper_handle;
mod launch;
mod lifetime;
mod logs;
mod oom;
mod orphan;
mod output;
mod progress;
mod reach;
mod survey;
mod warm;

use crate::channel::uplink::{self, Outbox, Uplink};
use crate::channel::{self, Keys, Secret, tunnel};
use crate::host::lease::Owner;
use crate::host::os::private_dir::PrivateDir;
use crate::host::os::{self, env, raw};
use anyhow::{Context, Result};
use lifetime::Ending;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use slurm_vllm_control::messages::{FromAgent, HEARTBEAT, LaunchId, Setup, ToAgent};
use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tracing::debug;

/// Its name in `ps`. Without "vllm", it outlives a `pkill -9 -f vllm` and clears up after it.
const NAME: &str = "slurm-agent";
/// How long an agent waits for Slurm to give the script's lost node up: three times the default.
const LONGEST_ORPHAN_WAIT: Duration = Duration::from_secs(900);
/// How often the node's folders are checked, since no event says that a cleaner has come.
const UPKEEP_EVERY: Duration = Duration::from_secs(2);
/// For a process that even `KILL` does not end at once, such as one stuck in a driver.
const LAST_WAIT: Duration = Duration::from_secs(10);

struct Agent {
    node: String,
    /// The job that it runs in, which may be an extra job of the setup's.
    job: u32,
    setup: Setup,
    secret: Secret,
    keys: Keys,
    owner: Owner,
    outbox: Outbox,
    hardware: survey::Hardware,
    logs: logs::Logs,
    progress: progress::Progress,
    warm: warm::Warmup,
    running: HashMap<LaunchId, launch::Running>,
    containers: containers::Containers,
    servers: tunnel::Servers,
    scratch: Option<PrivateDir>,
    /// Folders in the scratch folder that stand in for the script's.
    spare_folders: Vec<String>,
    copies: Arc<copies::Copies>,
    held: Option<claim::Held>,
}

/// Gives this process its name in `ps`.
fn rename(name: &str, verb: &str) -> Result<()> {
    raw::set_command_line(&[name, verb]);
    Ok(nix::sys::prctl::set_name(&std::ffi::CString::new(name)?)?)
}

pub fn run() -> Result<i32> {
    run_with(None)
}

/// `lifeline` is the pipe from the agent's anchor, if it has one.
fn run_with(lifeline: Option<PipeReader>) -> Result<i32> {
    // Slurm's signals to steps are warnings, which a vLLM in the script would not have got. The
    // supervisor says when the service ends.
    SigSet::all().thread_block()?;
    rename(NAME, "agent")?;
    // Engines inherit these two, for the trackers that signal every process.
    raw::ignore(&[Signal::SIGUSR1, Signal::SIGUSR2]);
    nix::sys::prctl::set_child_subreaper(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let node = env::get("SLURMD_NODENAME").unwrap_or_else(os::host_name);
    let result = runtime.block_on(serve(&node, lifeline)).with_context(|| node.clone());
    runtime.shutdown_background();
    result?;
    let _ = std::io::stdout().write_all(b"\n");
    Ok(0)
}

/// Turns true when the anchor is gone, which is how Slurm kills an agent that has one.
fn watch_anchor(lifeline: Option<PipeReader>) -> watch::Receiver<bool> {
    let (gone, is_gone) = watch::channel(false);
    if let Some(mut lifeline) = lifeline {
        raw::continue_on_close(lifeline.as_fd());
        std::thread::spawn(move || {
            while lifeline.read_exact(&mut [0]).is_ok() {
                let _ = kill(Pid::this(), Signal::SIGTERM);
            }
            let _ = gone.send(true);
        });
    }
    is_gone
}

async fn serve(node: &str, lifeline: Option<PipeReader>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child_exits = signal(SignalKind::child())?;
    (Signal::SIGTERM | Signal::SIGCHLD).thread_unblock()?;
    let mut anchor = watch_anchor(lifeline);
    let hardware = survey::Hardware::look();
    let secret = Secret::from_text(
        env::get(channel::SECRET).context("an agent is started by `slurm-vllm serve` alone")?,
    );
    let (keys, addresses) = (Keys::new(&secret), channel::supervisor_addresses());
    let opened = tokio::select! {
        opened = uplink::open(keys.clone(), node, &addresses) => opened?,
        Ok(_) = anchor.wait_for(|is_gone| *is_gone) => None,
    };
    let Some(Uplink { setup, mut orders, outbox, contact, task: session }) = opened else {
        return Ok(());
    };
    let job = crate::host::slurm::own_job().unwrap_or(setup.job);
    let owner = Owner::of_service(setup.job, &setup.service).taking(setup.portion);
    let mut agent = Agent {
        node: node.into(),
        job,
        copies: copies::Copies::new(
            owner.clone(),
            setup.ports.clone(),
            keys.clone(),
            secret.sign(),
        ),
        owner,
        spare_folders: Vec::new(),
        logs: logs::Logs::start(outbox.clone(), setup.log_mode),
        progress: progress::Progress::start(outbox.clone(), setup.measuring_period),
        warm: warm::Warmup::new(setup.cache_dir.as_deref()),
        running: HashMap::new(),
        containers: containers::Containers::default(),
        servers: tunnel::Servers::default(),
        held: None,
        scratch: None,
        setup,
        secret,
        keys,
        outbox: outbox.clone(),
        hardware,
    };
    let next_term = async || _ = terminate.recv().await;
    let ending = tokio::select! {
        // The last orders come before the end, but one that hangs on storage does not delay it.
        biased;
        never = agent.obey_all(&mut orders, &mut child_exits) => match never {},
        ending = lifetime::until_end(contact, outbox, next_term, || orphan::watch(job)) => ending,
        Ok(_) = anchor.wait_for(|is_gone| *is_gone) => Ending::Killed,
    };
    debug!(?ending, "clearing up");
    let mut grace = Duration::from_secs(1);
    if ending == Ending::Killed {
        // The supervisor learns at once, as it would if this process had been killed.
        drop(session);
        grace = Duration::ZERO;
    }
    agent.clear_up(grace, &mut child_exits).await;
    if ending == Ending::Orphaned {
        tokio::select! {
            _ = timeout(LONGEST_ORPHAN_WAIT, orphan::cancel_once_script_is_lost(job)) => {}
            _ = terminate.recv() => {}
            Ok(_) = anchor.wait_for(|is_gone| *is_gone) => {}
        }
    }
    Ok(())
}

impl Agent {
    async fn obey_all(
        &mut self,
        orders: &mut mpsc::UnboundedReceiver<ToAgent>,
        child_exits: &mut unix::Signal,
    ) -> Infallible {
        let mut upkeep = crate::host::ticks(tokio::time::Instant::now(), UPKEEP_EVERY);
        loop {
            tokio::select! {
                Some(order) = orders.recv() => self.obey(order).await,
                _ = child_exits.recv() => self.end_strays(),
                _ = upkeep.tick() => {
                    self.copies.keep_fresh();
                    if self.scratch.is_some() {
                        let _ = self.prepare_scratch();
                    }
                }
            }
        }
    }

    /// Ends every launch, and lets go of the node's files, ports and GPUs.
    async fn clear_up(mut self, grace: Duration, child_exits: &mut unix::Signal) {
        self.owner.announce_stop();
        let _ = timeout(LAST_WAIT, async {
            self.running.values().for_each(|running| running.stop(grace));
            while self.has_children() {
                tokio::select! {
                    _ = child_exits.recv() => self.end_strays(),
                    () = self.any_finished() => {}
                }
            }
        })
        .await;
        self.containers.close().await;
        self.copies.clear();
        self.warm.finish().await;
        self.logs.flush().await;
        // A signal to a script's `srun vllm serve` kills that step's wrapper outright.
        let parent = self.scratch.as_ref().and_then(|scratch| scratch.path().parent());
        parent.into_iter().for_each(os::private_dir::sweep);
    }

    fn tell(&self, message: FromAgent) {
        let _ = self.outbox.send(message);
    }

    async fn obey(&mut self, order: ToAgent) {
        let refused = |error: anyhow::Error| FromAgent::Refused {
            contested: error.is::<claim::Contested>(),
            reason: format!("{error:#}"),
        };
        match order {
            ToAgent::Survey => {
                if let Some(held) = self.held.take() {
                    held.release().await;
                }
                let report = self.hardware.report(self.job).await;
                debug!(gpus = ?report.gpus, holders = ?report.holders, "surveyed the node");
                self.tell(FromAgent::Report(Box::new(report)));
            }
            ToAgent::Claim(claim) => {
                debug!(gpus = ?claim.gpus, ports = claim.ports, "claiming");
                let answer = self.claim(*claim).await;
                debug!(?answer, "answered the claim");
                self.tell(answer.unwrap_or_else(refused));
            }
            ToAgent::Reach(agents) => {
                let reached = reach::check(&agents).await;
                debug!(?agents, ?reached, "tried to reach other agents");
                self.tell(reached.map_or_else(refused, |()| FromAgent::Reached))
            }
            ToAgent::Tunnel(group, listener) => self.servers.add(group, listener),
            ToAgent::Files { request, patience } => {
                self.copies.answer(request, patience, self.outbox.clone())
            }
            ToAgent::Warm(weights) => self.warm.read_ahead(*weights),
            ToAgent::Start { id, launch, pin_cpus } => self.start(id, *launch, pin_cpus),
            ToAgent::Serving(id) => {
                debug!(?id, "a launch serves");
                self.progress.forget(id);
                self.warm.serving(id);
            }
            ToAgent::Stop { id, grace } => {
                debug!(?id, ?grace, "stopping a launch");
                self.running.get(&id).into_iter().for_each(|running| running.stop(grace))
            }
            ToAgent::Stopping => self.owner.announce_stop(),
        }
    }
}
