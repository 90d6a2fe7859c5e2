//! The agent: one on each node, as the user, inside the job. It reports what the node has, starts
//! what it is sent, and ends all of that when its connection does.

pub mod anchor;
mod claim;
mod copies;
mod door;
mod environment;
pub mod keeper;
mod kept;
mod launch;
mod logs;
mod oom;
mod orphan;
mod output;
mod progress;
mod survey;
mod uplink;
mod warm;

use crate::channel::auth::Secret;
use crate::channel::{self, LINK_TIMEOUT};
use crate::host::lease::Owner;
use crate::host::os::private_dir::PrivateDir;
use crate::host::os::{self, env, raw};
use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use slurm_vllm_control::messages::{FromAgent, HEARTBEAT, LaunchId, Setup, ToAgent};
use std::collections::HashMap;
use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use uplink::{News, Uplink};

/// Its name in `ps`. Without "vllm", it outlives a `pkill -9 -f vllm` and clears up after it.
const NAME: &str = "slurm-agent";
/// An agent that waited for Slurm's KILL would leave its files. Its step would also have too little
/// time to report to a frozen srun, and Slurm would drain this node for that.
const SILENCE_AFTER_TERM: Duration = Duration::from_secs(6);
/// A TERM that the job outlives by this much was only a warning.
const TERM_MEMORY: Duration = Duration::from_secs(600);
/// Three times what Slurm takes by default to give a node up.
const LONGEST_VIGIL: Duration = Duration::from_secs(900);
/// For a process that even `KILL` does not end at once, such as one stuck in a driver.
const LAST_WAIT: Duration = Duration::from_secs(10);

type Outbox = mpsc::UnboundedSender<FromAgent>;

struct Agent {
    node: String,
    setup: Setup,
    secret: Secret,
    owner: Owner,
    outbox: Outbox,
    hardware: survey::Hardware,
    logs: logs::Logs,
    progress: progress::Progress,
    warm: warm::Warmth,
    running: HashMap<LaunchId, launch::Running>,
    tunnels: door::Tunnels,
    scratch: Option<PrivateDir>,
    /// Folders in the scratch folder that stand in for the script's.
    spare_folders: Vec<String>,
    copies: Arc<copies::Copies>,
    held: Option<claim::Held>,
}

/// Runs this program again under `name`, unless it already has that.
fn rename(name: &str, verb: &str) -> Result<()> {
    if std::env::args_os().next().is_none_or(|own| own != name) {
        let error = std::process::Command::new("/proc/self/exe").arg0(name).arg(verb).exec();
        return Err(error).context("cannot start the agent");
    }
    Ok(nix::sys::prctl::set_name(&std::ffi::CString::new(name)?)?)
}

pub fn run() -> Result<i32> {
    // Slurm's signals to steps are warnings, which a vLLM in the script would not have got. The
    // supervisor says when the service ends.
    SigSet::all().thread_block()?;
    rename(NAME, "agent")?;
    // Engines inherit these two, for the trackers that signal every process.
    raw::ignore(&[Signal::SIGUSR1, Signal::SIGUSR2]);
    nix::sys::prctl::set_child_subreaper(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let node = env::get("SLURMD_NODENAME").unwrap_or_else(os::host_name);
    let result = runtime.block_on(serve(&node)).with_context(|| node.clone());
    runtime.shutdown_background();
    result?;
    let _ = std::io::stdout().write_all(b"\n");
    Ok(0)
}

/// Turns true when the anchor is gone, which is how Slurm kills an agent that has one.
fn watch_anchor() -> watch::Receiver<bool> {
    let (gone, is_gone) = watch::channel(false);
    if env::get(anchor::ANCHORED).is_some() {
        raw::continue_on_close(std::io::stdin().as_fd());
        std::thread::spawn(move || {
            while std::io::stdin().read_exact(&mut [0]).is_ok() {
                let _ = kill(Pid::this(), Signal::SIGTERM);
            }
            let _ = gone.send(true);
        });
    }
    is_gone
}

async fn serve(node: &str) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child_exits = signal(SignalKind::child())?;
    (Signal::SIGTERM | Signal::SIGCHLD).thread_unblock()?;
    let mut anchor = watch_anchor();
    let hardware = survey::Hardware::look();
    let secret = Secret::from_text(
        env::get(channel::SECRET).context("an agent is started by `slurm-vllm serve` alone")?,
    );
    let opened = tokio::select! {
        opened = Uplink::open(node, &secret) => opened?,
        Ok(_) = anchor.wait_for(|is_gone| *is_gone) => None,
    };
    let Some((mut uplink, setup, outbox)) = opened else {
        return Ok(());
    };
    let job = setup.job;
    let owner = Owner::of_service(setup.job, &setup.service).taking(setup.portion);
    let mut agent = Agent {
        node: node.into(),
        copies: copies::Copies::new(owner.clone(), setup.ports.clone(), secret.token("share", &[])),
        owner,
        spare_folders: Vec::new(),
        logs: logs::Logs::start(outbox.clone(), setup.log_mode),
        progress: progress::Progress::start(outbox.clone()),
        warm: warm::Warmth::new(setup.cache_dir.as_deref()),
        running: HashMap::new(),
        tunnels: door::Tunnels::default(),
        held: None,
        scratch: None,
        setup,
        secret,
        outbox,
        hardware,
    };
    let (is_orphan, grace) = tokio::select! {
        is_orphan = agent.attend(&mut uplink, &mut terminate, &mut child_exits) => (is_orphan, Duration::from_secs(1)),
        Ok(_) = anchor.wait_for(|is_gone| *is_gone) => (false, Duration::ZERO),
    };
    if grace.is_zero() {
        // To the supervisor, this agent has been killed.
        uplink.close();
    }
    agent.clear_up(grace, &mut child_exits).await;
    if is_orphan {
        tokio::select! {
            _ = timeout(LONGEST_VIGIL, orphan::cancel_once_script_is_lost(job)) => {}
            _ = terminate.recv() => {}
            Ok(_) = anchor.wait_for(|is_gone| *is_gone) => {}
        }
    }
    Ok(())
}

impl Agent {
    /// Obeys the supervisor until the end. True if its node was lost while the job goes on.
    async fn attend(
        &mut self,
        uplink: &mut Uplink,
        terminate: &mut unix::Signal,
        child_exits: &mut unix::Signal,
    ) -> bool {
        let (mut terminated_at, mut inquiry) = (None::<Instant>, JoinSet::new());
        let mut heard = VecDeque::new();
        loop {
            let news = tokio::select! {
                // The supervisor must hear of a TERM before it hears of the exits that it causes.
                biased;
                _ = terminate.recv() => {
                    terminated_at = Some(Instant::now());
                    self.tell(FromAgent::Signalled);
                    continue;
                }
                Some(news) = async { heard.pop_front() } => news,
                news = uplink.next() => news,
                _ = child_exits.recv() => {
                    self.end_strays();
                    continue;
                }
            };
            let is_terminated = terminated_at.is_some_and(|at| at.elapsed() < TERM_MEMORY);
            match news {
                News::Order(order) => {
                    // An order may hang on storage, and must not keep the agent from its end.
                    tokio::select! {
                        biased;
                        () = self.obey(order) => {}
                        last = uplink.until_last(&mut heard) => heard.push_front(last),
                    }
                }
                News::Pulse => {
                    inquiry = JoinSet::new();
                    self.copies.keep_fresh();
                    if self.scratch.is_some() {
                        let _ = self.furnish_scratch();
                    }
                }
                News::Silence(time) if is_terminated && time >= SILENCE_AFTER_TERM => return false,
                // A supervisor that is only stopped may go on, so the engines do too.
                News::Silence(time) if time >= LINK_TIMEOUT && inquiry.is_empty() => {
                    let job = self.setup.job;
                    inquiry.spawn(async move {
                        loop {
                            orphan::cancel_once_script_is_lost(job).await;
                            tokio::time::sleep(orphan::LONGEST_PAUSE).await;
                        }
                    });
                }
                News::Silence(_) => {}
                News::Closed => return false,
                News::Unreachable => return !is_terminated,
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
                let report = self.hardware.report(self.setup.job).await;
                self.tell(FromAgent::Report(Box::new(report)));
            }
            ToAgent::Claim(claim) => {
                let answer = self.claim(*claim).await;
                self.tell(answer.unwrap_or_else(refused));
            }
            ToAgent::Reach(doors) => {
                self.tell(door::reach(&doors).await.map_or_else(refused, |()| FromAgent::Reached))
            }
            ToAgent::Tunnel(group, listener) => {
                let server = door::Server::at(listener).map(|server| (group, server));
                drop(self.tunnels.lock().map(|mut tunnels| tunnels.extend(server)))
            }
            ToAgent::Files { request, patience } => {
                self.copies.answer(request, patience, self.outbox.clone())
            }
            ToAgent::Warm(weights) => self.warm.read_ahead(*weights),
            ToAgent::Start { id, launch, pin_cpus } => self.start(id, *launch, pin_cpus),
            ToAgent::OpenGate(id) => {
                self.running.get_mut(&id).into_iter().for_each(launch::Running::open_gate)
            }
            ToAgent::Serving(id) => {
                self.progress.forget(id);
                self.warm.serving(id);
            }
            ToAgent::Stop { id, grace } => {
                self.running.get(&id).into_iter().for_each(|running| running.stop(grace))
            }
            ToAgent::Stopping => self.owner.announce_stop(),
        }
    }
}
