//! Ports, GPUs and names, each held as an abstract Unix socket, which the kernel frees on death.
//!
//! Whoever connects is told who holds it. A holder that is stopping keeps the connection open
//! until it lets go, so that the next server can wait on that.

use crate::host::os;
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::service::gpus::Portion;
use socket2::{Domain, SockAddr, Socket, Type};
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

const ANSWER_TIME: Duration = Duration::from_secs(3);
/// Longer than any stop of ours takes, draining included.
const STOPPING_TIME: Duration = Duration::from_secs(300);
const MAX_WAITERS: usize = 256;

pub fn port_name(port: u16) -> String {
    format!("port/{port}")
}

/// A name that means something only inside one job.
pub fn job_name(job: u32, what: &str) -> String {
    // A socket's name is limited to 107 bytes, and a MIG device's alone takes 40.
    format!("{}/{job}/{}", nix::unistd::getuid(), what.chars().take(64).collect::<String>())
}

fn address(name: &str) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("slurm-vllm/{name}"))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// "service llama of job 12".
    pub who: String,
    stopping: bool,
    /// For a lease on a GPU, the part of that GPU which the holder uses.
    pub portion: Option<Portion>,
    /// Set for a process of the same user.
    #[serde(skip)]
    pub pid: Option<i32>,
}

/// The service, or other party, in whose name leases are taken.
#[derive(Clone)]
pub struct Owner {
    who: Arc<str>,
    portion: Option<Portion>,
    stopping: Arc<AtomicBool>,
}

pub struct Lease(tokio::task::JoinHandle<()>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Lease {
    /// Lets go, and returns once the name is free.
    pub async fn release(mut self) {
        self.0.abort();
        let _ = (&mut self.0).await;
    }
}

impl Owner {
    pub fn new(who: &str) -> Self {
        Self { who: who.into(), portion: None, stopping: Arc::default() }
    }

    pub fn of_service(job: u32, name: &str) -> Self {
        Self::new(&format!("service {name} of job {job}"))
    }

    pub fn taking(self, portion: Portion) -> Self {
        Self { portion: Some(portion), ..self }
    }

    pub fn is(&self, holder: &Holder) -> bool {
        *self.who == holder.who
    }

    /// From now on, others wait for these leases instead of failing.
    pub fn announce_stop(&self) {
        self.stopping.store(true, Relaxed);
    }

    pub fn try_take(&self, name: &str) -> Option<Lease> {
        let listener = std::os::unix::net::UnixListener::bind_addr(&address(name).ok()?).ok()?;
        listener.set_nonblocking(true).ok()?;
        Some(Lease(tokio::spawn(self.clone().answer(UnixListener::from_std(listener).ok()?))))
    }

    /// Takes `name`, after waiting for a holder that is stopping; else says who has it.
    pub async fn take(&self, name: &str) -> Result<Lease, Holder> {
        for _ in 0..1000 {
            if let Some(lease) = self.try_take(name) {
                return Ok(lease);
            }
            if let Some(holder) = lasting_holder(name).await {
                return Err(holder);
            }
        }
        Err(unknown_holder())
    }

    /// Takes `count` free ports of `range`, outside the kernel's ephemeral range if there are any.
    pub fn take_ports(
        &self,
        range: RangeInclusive<u16>,
        count: usize,
    ) -> Result<Vec<(u16, Lease)>> {
        let ephemeral = os::net::ephemeral_ports();
        let mut candidates: Vec<u16> = range.clone().collect();
        let start = usize::from(u16::from_le_bytes(os::random())) % candidates.len().max(1);
        candidates.rotate_left(start);
        candidates.sort_by_key(|port| ephemeral.contains(port));
        let take = |port| {
            Some((port, self.try_take(&port_name(port)).filter(|_| os::net::probe(port).is_ok())?))
        };
        let ports: Vec<_> = candidates.into_iter().filter_map(take).take(count).collect();
        if ports.len() < count {
            bail!(
                "only {} of {count} ports are free in {range:?}; ask an administrator to widen `ports` in the site settings",
                ports.len()
            );
        }
        Ok(ports)
    }

    /// A listener on a port of its own.
    pub fn listen(
        &self,
        range: RangeInclusive<u16>,
    ) -> Result<(tokio::net::TcpListener, u16, Lease)> {
        let (port, lease) = self.take_ports(range, 1)?.remove(0);
        Ok((os::net::listen(os::net::bind_reusing(port)?)?, port, lease))
    }

    /// Takes the port that the script's server will listen on.
    pub async fn take_endpoint(&self, host: Option<&str>, port: u16) -> Result<Lease> {
        let lease = self
            .take(&port_name(port))
            .await
            .map_err(|holder| port_is_taken(port, Some(&holder)))?;
        match os::net::listening_address(host, port).and_then(os::net::check_free) {
            Ok(()) => Ok(lease),
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
                Err(port_is_taken(port, None))
            }
            Err(error) => bail!(
                "cannot listen on {}:{port} on {}: {error}; correct --host or --port",
                host.unwrap_or(""),
                os::host_name()
            ),
        }
    }

    async fn answer(self, listener: UnixListener) {
        let mut waiters = Vec::new();
        // Declared last, so that the name is free before the waiters wake.
        let listener = listener;
        while let Ok((mut asker, _)) = listener.accept().await {
            let holder = Holder {
                who: self.who.to_string(),
                stopping: self.stopping.load(Relaxed),
                portion: self.portion,
                pid: None,
            };
            let line = serde_json::to_string(&holder).unwrap_or_default() + "\n";
            if asker.write_all(line.as_bytes()).await.is_ok()
                && holder.stopping
                && waiters.len() < MAX_WAITERS
            {
                waiters.push(asker);
            }
        }
        std::future::pending().await
    }
}

pub fn port_is_taken(port: u16, holder: Option<&Holder>) -> anyhow::Error {
    anyhow::anyhow!(
        "port {port} on {} is {}; give this server another --port, such as $((10000 + SLURM_JOB_ID % 10000)) where jobs share a node",
        os::host_name(),
        holder
            .map_or("in use by another program".into(), |holder| format!("held by {}", holder.who))
    )
}

fn unknown_holder() -> Holder {
    Holder {
        who: "a process that does not answer".into(),
        stopping: false,
        portion: None,
        pid: None,
    }
}

pub fn is_held(name: &str) -> bool {
    address(name).and_then(|address| std::os::unix::net::UnixStream::connect_addr(&address)).is_ok()
}

/// Waits for a holder that has been told to stop, and may not have heard yet.
pub async fn until_free(name: &str) -> bool {
    let deadline = tokio::time::Instant::now() + ANSWER_TIME * 3;
    while lasting_holder(name).await.is_some() {
        if tokio::time::Instant::now() > deadline {
            return false;
        }
        tokio::task::yield_now().await;
    }
    true
}

/// Asks for many names, most of them free. A refused socket can try again, which is much quicker.
#[derive(Default)]
pub struct Prober(Option<Socket>);

impl Prober {
    pub async fn lasting_holder(&mut self, name: &str) -> Option<Holder> {
        let fresh = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).ok();
        let socket = self.0.take().or_else(fresh)?;
        let asked = socket.connect(&SockAddr::unix(format!("\0slurm-vllm/{name}")).ok()?);
        if asked.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused) {
            self.0 = Some(socket);
            return None;
        }
        lasting_holder(name).await
    }
}

/// Who holds `name`, once a holder that is stopping has let go.
pub async fn lasting_holder(name: &str) -> Option<Holder> {
    let stream = UnixStream::connect(format!("\0slurm-vllm/{name}")).await.ok()?;
    let peer = stream.peer_cred().ok().filter(|peer| peer.uid() == nix::unistd::getuid().as_raw());
    let mut reader = BufReader::new(stream).take(1024);
    let mut line = String::new();
    let mut holder = match tokio::time::timeout(ANSWER_TIME, reader.read_line(&mut line)).await {
        Ok(Ok(0) | Err(_)) => return None,
        _ => serde_json::from_str(&line).unwrap_or_else(|_| unknown_holder()),
    };
    // The holder may be another user, whose words end up in this user's output.
    holder.who.retain(|c| !c.is_control());
    holder.pid = peer.and_then(|peer| peer.pid());
    let freed = holder.stopping
        && tokio::time::timeout(STOPPING_TIME, reader.read_line(&mut line)).await.is_ok();
    (!freed).then_some(holder)
}
