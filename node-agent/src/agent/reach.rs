//! Checks that this node can reach others, before vLLM would hang on trying.

use anyhow::{Result, anyhow};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpStream;

const CONNECT_TIME: Duration = Duration::from_secs(5);

/// Opens a connection to the port of each of `agents`.
pub async fn check(agents: &[SocketAddr]) -> Result<()> {
    for agent in agents {
        let connected = tokio::time::timeout(CONNECT_TIME, TcpStream::connect(agent)).await;
        connected.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into())).map_err(|error| {
            anyhow!("cannot reach the head at {}: {error}; name a network that joins the nodes with the iface option", agent.ip())
        })?;
    }
    Ok(())
}
