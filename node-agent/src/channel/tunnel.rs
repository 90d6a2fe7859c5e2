//! Connections from the gateway, through an agent, to a server that listens only on its own node.
//!
//! The gateway sends one line that names a group. The agent connects to that group's server and
//! answers with one byte, or closes if it cannot. The server's own bytes follow.

use super::tls::{HANDSHAKE_TIME, Incoming, Outgoing, Purpose};
use super::{Keys, encode, receive};
use crate::host::os::env;
use slurm_vllm_gateway::{Connector, SocketFile};
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::service::Listener;
use socket2::{SockRef, TcpKeepalive};
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// For each direction. An agent may carry thousands of streams, of a few tokens at a time.
const BUFFER: usize = 4096;
/// If one end closes a tunnel during a cut, only a probe tells the other. These find that out soon
/// after the cut, and let a tunnel that both ends keep outlast a cut of ten minutes.
const PROBES: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(5))
    .with_retries(120);

/// A tunnel, or a connection on this node.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Opens tunnels to the server of `group`, through the agent that listens at `agent`.
pub fn connector(keys: &Keys, agent: SocketAddr, group: GroupId) -> Connector {
    let keys = keys.clone();
    Connector::new(move || open(keys.clone(), agent, group))
}

pub async fn open(keys: Keys, agent: SocketAddr, group: GroupId) -> io::Result<Outgoing> {
    let tcp = TcpStream::connect(agent).await?;
    SockRef::from(&tcp).set_tcp_keepalive(&PROBES)?;
    let mut stream = keys.connect(Purpose::Tunnel, tcp).await?;
    stream.write_all(&encode(&group)).await?;
    stream.flush().await?;
    stream.read_u8().await.map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => ErrorKind::ConnectionRefused.into(),
        _ => error,
    })?;
    Ok(stream)
}

/// Where each group's server listens on this node.
#[derive(Clone, Default)]
pub struct Servers(Arc<Mutex<BTreeMap<GroupId, Server>>>);

#[derive(Clone)]
enum Server {
    Unix(SocketFile),
    Loopback(u16),
}

impl Servers {
    pub fn add(&self, group: GroupId, listener: Listener) {
        let server = match listener {
            Listener::Unix(path) => Server::Unix(SocketFile::new(env::path(&path))),
            Listener::Loopback(port) => Server::Loopback(port),
            // These are reached without a tunnel.
            Listener::Endpoint | Listener::Script | Listener::Ray(_) => return,
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(group, server);
    }

    fn get(&self, group: GroupId) -> Option<Server> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&group).cloned()
    }
}

/// Accepts tunnels for ever. Dropping the future closes them all.
pub async fn accept(listener: TcpListener, keys: Keys, servers: Servers) {
    keys.listen(Purpose::Tunnel, listener, move |stream| carry(Box::new(stream), servers)).await
}

async fn carry(mut gateway: Box<Incoming>, servers: Servers) -> io::Result<()> {
    SockRef::from(gateway.get_ref().0).set_tcp_keepalive(&PROBES)?;
    let group = tokio::time::timeout(HANDSHAKE_TIME, receive(&mut gateway)).await??;
    match group.and_then(|group| servers.get(group)) {
        // A server that is still starting is asked again and again, which is not worth a log line.
        Some(Server::Unix(socket)) => {
            if let Ok(server) = socket.connect().await {
                join(&mut gateway, server).await;
            }
        }
        Some(Server::Loopback(port)) => {
            if let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
                server.set_nodelay(true)?;
                join(&mut gateway, server).await;
            }
        }
        None => return Err(io::Error::other("no such server on this node")),
    }
    Ok(())
}

/// Returns when either end has gone. The gateway reports what that means for a request.
async fn join(gateway: &mut Incoming, mut server: impl AsyncRead + AsyncWrite + Unpin) {
    // By this byte the gateway tells a server that was dead from one that its request then kills.
    if gateway.write_all(b"+").await.and(gateway.flush().await).is_ok() {
        let _ =
            tokio::io::copy_bidirectional_with_sizes(gateway, &mut server, BUFFER, BUFFER).await;
    }
}
