//! Connections from the gateway, through an agent, to a server that listens only on its own node.

use super::Keys;
use slurm_vllm_control::messages::Errand;
use slurm_vllm_gateway::Connector;
use std::net::SocketAddr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Opens tunnels to the server of `group`, through the agent that listens at `agent`.
pub fn connector(keys: &Keys, agent: SocketAddr, group: usize) -> Connector {
    let token = keys.0.token("door", &[]);
    let preamble = [&token[..], &Errand::Tunnel(group as u32).encode()].concat();
    Connector::new(move || open(agent, preamble.clone()))
}

/// The agent answers the preamble with one byte, or closes if the server is not listening.
async fn open(agent: SocketAddr, preamble: Vec<u8>) -> std::io::Result<TcpStream> {
    let mut stream = TcpStream::connect(agent).await?;
    stream.set_nodelay(true)?;
    stream.write_all(&preamble).await?;
    stream.read_u8().await?;
    Ok(stream)
}
