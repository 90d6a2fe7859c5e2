//! The agent's one listening port. The supervisor's token opens it, for a tunnel to a private
//! server.

use crate::channel::auth::{PROOF_TIME, Secret};
use crate::host::os::env;
use anyhow::{Result, anyhow};
use slurm_vllm_control::messages::Errand;
use slurm_vllm_gateway::SocketFile;
use slurm_vllm_plan::service::Listener;
use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

const REACH_TIME: Duration = Duration::from_secs(5);
/// After a failed accept, as when no descriptor is left; no event says when one is free again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const TUNNEL_BUFFER: usize = 4096;

/// Where each group's server listens on this node.
pub type Tunnels = Arc<Mutex<BTreeMap<usize, Server>>>;

#[derive(Clone)]
pub enum Server {
    Unix(SocketFile),
    Loopback(u16),
}

impl Server {
    /// Nothing for a server that is reached without a tunnel.
    pub fn at(listener: Listener) -> Option<Self> {
        match listener {
            Listener::Unix(path) => Some(Self::Unix(SocketFile::new(env::path(&path)))),
            Listener::Loopback(port) => Some(Self::Loopback(port)),
            Listener::Endpoint | Listener::Ray(_) => None,
        }
    }
}

pub struct Door(JoinHandle<()>);

impl Drop for Door {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Inside {
    secret: Secret,
    tunnels: Tunnels,
}

impl Door {
    pub fn open(listener: TcpListener, secret: Secret, tunnels: Tunnels) -> Self {
        let inside = Arc::new(Inside { secret, tunnels });
        Self(tokio::spawn(async move {
            let mut visits = JoinSet::new();
            loop {
                match listener.accept().await {
                    Ok((visitor, _)) => drop(visits.spawn(inside.clone().visit(visitor))),
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                }
                while visits.try_join_next().is_some() {}
            }
        }))
    }
}

impl Inside {
    async fn visit(self: Arc<Self>, mut visitor: TcpStream) -> io::Result<()> {
        visitor.set_nodelay(true)?;
        let mut errand = [0; 5];
        tokio::time::timeout(PROOF_TIME, async {
            self.secret.expect(&mut visitor, "door", &[]).await?;
            visitor.read_exact(&mut errand).await
        })
        .await??;
        match Errand::decode(errand) {
            Some(Errand::Tunnel(group)) => match self.server(group as usize) {
                Some(Server::Unix(socket)) => join(visitor, socket.connect().await?).await,
                Some(Server::Loopback(port)) => {
                    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
                    server.set_nodelay(true)?;
                    join(visitor, server).await
                }
                _ => Ok(()),
            },
            None => Ok(()),
        }
    }

    fn server(&self, group: usize) -> Option<Server> {
        self.tunnels.lock().ok()?.get(&group).cloned()
    }
}

async fn join(
    mut visitor: TcpStream,
    mut server: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<()> {
    // By this the gateway tells a server that was dead from one that its request then kills.
    visitor.write_all(b"+").await?;
    tokio::io::copy_bidirectional_with_sizes(
        &mut visitor,
        &mut server,
        TUNNEL_BUFFER,
        TUNNEL_BUFFER,
    )
    .await
    .map(drop)
}

/// Checks that this node can open a connection to each of `doors`.
pub async fn reach(doors: &[SocketAddr]) -> Result<()> {
    for door in doors {
        let connected = tokio::time::timeout(REACH_TIME, TcpStream::connect(door)).await;
        connected.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map_err(|error| {
            anyhow!("cannot reach the head at {}: {error}; name a network that joins the nodes with the iface option", door.ip())
        })?;
    }
    Ok(())
}
