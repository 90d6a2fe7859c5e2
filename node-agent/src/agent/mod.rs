//! The agent: one on each node, as the user, inside the job. It reports what the node has, starts
//! what it is sent, and ends all of that when its connection does.

mod claim;
mod door;
mod kept;
mod launch;
mod logs;
mod orphan;
mod output;
mod progress;
mod staging;
mod survey;
mod uplink;
mod warm;

pub use logs::log_name;
pub use output::Redactor;
pub use staging::digest;
pub use uplink::{PULSE, PULSE_EVERY};

use crate::lease::Tenant;
use crate::os::private_dir::PrivateDir;
use crate::os::{self, env, raw};
use crate::wire::auth::Secret;
use crate::wire::{self, FromAgent, LaunchId, Setup, ToAgent};
use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::time::Duration;
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use uplink::{LINK_TIMEOUT, News, Uplink};

pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// Its name in `ps`. Without "vllm", it outlives a `pkill -9 -f vllm` and clears up after it.
const NAME: &str = "slurm-agent";
/// An agent that waited for Slurm's KILL would leave its files. Its step would also have too little
/// time to report to a frozen srun, and Slurm would drain this node for that.
const SILENCE_AFTER_TERM: Duration = Duration::from_secs(6);
/// Three times what Slurm takes by default to give a node up.
const LONGEST_VIGIL: Duration = Duration::from_secs(900);
/// For a process that even `KILL` does not end at once, such as one stuck in a driver.
const LAST_WAIT: Duration = Duration::from_secs(10);

type Outbox = mpsc::UnboundedSender<FromAgent>;

struct Agent {
    node: String,
    setup: Setup,
    secret: Secret,
    tenant: Tenant,
    outbox: Outbox,
    hardware: survey::Hardware,
    logs: logs::Logs,
    progress: progress::Progress,
    warm: warm::Warmth,
    running: HashMap<LaunchId, launch::Running>,
    tunnels: door::Tunnels,
    scratch: Option<PrivateDir>,
    held: Option<claim::Held>,
}

pub fn run() -> Result<i32> {
    if std::env::args_os().next().is_none_or(|name| name != NAME) {
        return Err(std::process::Command::new("/proc/self/exe").arg0(NAME).arg("agent").exec())
            .context("cannot start the agent");
    }
    let _ = nix::sys::prctl::set_name(c"slurm-agent");
    // The job's own warnings are for its script. Engines inherit these two.
    raw::ignore(&[Signal::SIGUSR1, Signal::SIGUSR2]);
    raw::ignore(&crate::keeper::LEFT_TO_THE_AGENT[1..]);
    nix::sys::prctl::set_child_subreaper(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let node = env::get("SLURMD_NODENAME").unwrap_or_else(os::host_name);
    let result = runtime.block_on(serve(&node)).with_context(|| node.clone());
    runtime.shutdown_background();
    result.map(|()| 0)
}

async fn serve(node: &str) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child_exits = signal(SignalKind::child())?;
    let hardware = survey::Hardware::look();
    let secret = Secret::from_text(
        env::get(wire::SECRET).context("an agent is started by `slurm-vllm serve` alone")?,
    );
    let Some((mut uplink, setup, outbox)) = Uplink::open(node, &secret).await? else {
        return Ok(());
    };
    let job = setup.job;
    let mut agent = Agent {
        node: node.into(),
        tenant: Tenant::new(&format!("service {} of job {}", setup.service, setup.job)),
        logs: logs::Logs::start(outbox.clone()),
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
    let is_orphan = agent.attend(&mut uplink, &mut terminate, &mut child_exits).await;
    agent.clear_up(&mut child_exits).await;
    if is_orphan {
        tokio::select! {
            _ = timeout(LONGEST_VIGIL, orphan::cancel_once_script_is_lost(job)) => {}
            _ = terminate.recv() => {}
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
        let mut is_terminated = false;
        let mut inquiry = JoinSet::new();
        loop {
            let news = tokio::select! {
                // The supervisor must hear of a TERM before it hears of the exits that it causes.
                biased;
                _ = terminate.recv() => {
                    is_terminated = true;
                    self.tenant.announce_stop();
                    self.tell(FromAgent::Terminated);
                    continue;
                }
                news = uplink.next() => news,
                _ = child_exits.recv() => {
                    self.end_strays();
                    continue;
                }
            };
            match news {
                News::Order(order) => self.obey(order).await,
                News::Pulse => inquiry = JoinSet::new(),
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
    async fn clear_up(mut self, child_exits: &mut unix::Signal) {
        self.tenant.announce_stop();
        let _ = timeout(LAST_WAIT, async {
            self.running.values().for_each(|running| running.stop(Duration::from_secs(1)));
            while self.has_children() {
                tokio::select! {
                    _ = child_exits.recv() => self.end_strays(),
                    () = self.any_finished() => {}
                }
            }
        })
        .await;
        self.warm.finish().await;
        self.logs.flush().await;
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
                drop(self.tunnels.lock().map(|mut tunnels| tunnels.insert(group, listener)))
            }
            ToAgent::Share(share) => {
                let port = self.seed(*share).await.map_err(|error| format!("{error:#}"));
                self.tell(FromAgent::Seeding(port));
            }
            ToAgent::Fetch { peers, patience } => {
                self.warm.fetch(peers, patience, self.outbox.clone());
            }
            ToAgent::EndShare { keep } => self.warm.end_share(keep),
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
            ToAgent::Stopping => self.tenant.announce_stop(),
        }
    }
}
