//! The agent: one on each node, as the user, inside the job. It reports what the node has, starts
//! what it is sent, and ends all of that when its connection does.

mod claim;
mod door;
mod launch;
mod logs;
mod output;
mod progress;
mod staging;
mod survey;
mod warm;

pub use logs::log_name;
pub use output::Redactor;
pub use staging::digest;

use crate::lease::Tenant;
use crate::os::private_dir::PrivateDir;
use crate::os::{self, env, raw};
use crate::wire::auth::{PROOF_TIME, Secret};
use crate::wire::{self, FromAgent, Hello, LaunchId, Setup, ToAgent};
use anyhow::{Context, Result, anyhow};
use nix::sys::signal::Signal;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long heartbeats may go unacknowledged before the supervisor's node counts as gone.
const LINK_TIMEOUT: Duration = Duration::from_secs(20);
const CONNECT_TIME: Duration = Duration::from_secs(5);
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
    let (reader, mut writer) = connect(&secret).await?.into_split();
    writer.write_all(&wire::encode(&Hello { protocol: wire::PROTOCOL, node: node.into() })).await?;
    let mut reader = BufReader::new(reader);
    let Some(setup) = wire::receive::<Setup>(&mut reader).await? else {
        return Ok(());
    };

    let (outbox, outgoing) = mpsc::unbounded_channel();
    let (inbox, mut orders) = mpsc::unbounded_channel();
    let sending = tokio::spawn(wire::send_all(writer, outgoing));
    tokio::spawn(async move {
        while let Ok(Some(order)) = wire::receive::<ToAgent>(&mut reader).await {
            let _ = inbox.send(order);
        }
    });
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
    loop {
        tokio::select! {
            // The supervisor must hear of a TERM before it hears of the exits that it causes.
            biased;
            _ = terminate.recv() => {
                agent.tenant.announce_stop();
                agent.tell(FromAgent::Terminated);
            }
            order = orders.recv() => match order {
                Some(order) => agent.obey(order).await,
                None => break,
            },
            _ = child_exits.recv() => agent.end_strays(),
        }
    }

    agent.tenant.announce_stop();
    let _ = tokio::time::timeout(LAST_WAIT, async {
        agent.running.values().for_each(|running| running.stop(Duration::from_secs(1)));
        while agent.has_children() {
            tokio::select! {
                _ = child_exits.recv() => agent.end_strays(),
                () = agent.any_finished() => {}
            }
        }
    })
    .await;
    agent.warm.finish().await;
    agent.logs.flush().await;
    drop(agent);
    sending.abort();
    Ok(())
}

/// Tries the address from which Slurm saw `srun` come, then the supervisor's other ones.
async fn connect(secret: &Secret) -> Result<TcpStream> {
    let list = env::get(wire::SUPERVISOR).unwrap_or_default();
    let listed: Vec<SocketAddr> =
        list.split(',').filter_map(|address| address.parse().ok()).collect();
    let seen: Option<IpAddr> =
        env::get("SLURM_LAUNCH_NODE_IPADDR").and_then(|address| address.parse().ok());
    let mut addresses = listed;
    addresses.sort_by_key(|address| Some(address.ip()) != seen || address.ip().is_loopback());
    let mut failures = Vec::new();
    for address in addresses {
        let attempt = async {
            let mut stream =
                tokio::time::timeout(CONNECT_TIME, TcpStream::connect(address)).await??;
            stream.set_nodelay(true)?;
            socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(LINK_TIMEOUT))?;
            tokio::time::timeout(PROOF_TIME, secret.greet_supervisor(&mut stream)).await??;
            std::io::Result::Ok(stream)
        };
        match attempt.await {
            Ok(stream) => return Ok(stream),
            Err(error) => failures.push(format!("{address}: {error}")),
        }
    }
    Err(anyhow!(
        "cannot reach the script's node ({}); nodes must be able to open TCP connections to each other",
        failures.join("; ")
    ))
}

impl Agent {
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
