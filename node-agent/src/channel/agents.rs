//! The supervisor's end of its agents' connections.

use super::auth::PROOF_TIME;
use super::{Keys, PULSE, PULSE_EVERY};
use anyhow::{Result, anyhow};
use slurm_vllm_control::files::{FileAnswer, FileRequest};
use slurm_vllm_control::messages::{FromAgent, Hello, PROTOCOL, Setup, ToAgent};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::tcp::OwnedWriteHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc};

/// What the supervisor learns about the agent of one node.
#[derive(Debug)]
pub enum Heard {
    /// Comes once for each agent process.
    Joined(Link),
    Message(FromAgent),
    /// The agent is gone for good, for this reason. An agent of another release ends without
    /// having joined.
    Ended(String),
}

/// The supervisor's hold on one agent. Dropping it dismisses the agent, which is heard no more.
#[derive(Debug)]
pub struct Link {
    /// The addresses of the two ends of its first connection.
    pub agent_address: IpAddr,
    pub our_address: IpAddr,
    pub files: FileLine,
    orders: mpsc::UnboundedSender<ToAgent>,
    /// Once it is dropped, nobody waits on `files` any more.
    _answers: mpsc::UnboundedSender<Result<FileAnswer, String>>,
}

impl Link {
    pub fn send(&self, order: ToAgent) {
        let _ = self.orders.send(order);
    }
}

/// Asks an agent about files from any task, and does not keep the agent from being dismissed.
#[derive(Debug, Clone)]
pub struct FileLine {
    orders: mpsc::WeakUnboundedSender<ToAgent>,
    answers: Arc<Mutex<mpsc::UnboundedReceiver<Result<FileAnswer, String>>>>,
}

impl FileLine {
    /// `None` if the agent is lost. If the caller stops waiting, the answer is thrown away.
    pub async fn ask(
        &self,
        request: FileRequest,
        patience: Duration,
    ) -> Option<Result<FileAnswer, String>> {
        let mut answers = self.answers.clone().lock_owned().await;
        self.orders.upgrade()?.send(ToAgent::Files { request, patience }).ok()?;
        tokio::spawn(async move { answers.recv().await }).await.ok()?
    }
}

/// Accepts agents for ever, and calls `tell` with a node's name and what was heard from it.
pub async fn accept(
    listener: TcpListener,
    keys: Keys,
    setup: Arc<Setup>,
    tell: impl Fn(&str, Heard) + Clone + Send + Sync + 'static,
) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                tokio::spawn(attend(stream, keys.clone(), setup.clone(), tell.clone()));
            }
            // No event says when a descriptor is free again.
            Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
        }
    }
}

async fn attend(
    mut stream: TcpStream,
    keys: Keys,
    setup: Arc<Setup>,
    tell: impl Fn(&str, Heard),
) -> Result<()> {
    stream.set_nodelay(true)?;
    tokio::time::timeout(PROOF_TIME, keys.0.greet_agent(&mut stream)).await??;
    let (agent_address, our_address) =
        (stream.peer_addr()?.ip().to_canonical(), stream.local_addr()?.ip().to_canonical());
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    let hello: Hello = super::receive(&mut reader).await?.ok_or(anyhow!("no greeting"))?;
    if hello.protocol != PROTOCOL {
        let why = "it has another release of slurm-vllm; install the same on every node";
        tell(&hello.node, Heard::Ended(why.into()));
        return Ok(());
    }
    writer.write_all(&super::encode(&*setup)).await?;
    let (orders, outgoing) = mpsc::unbounded_channel();
    tokio::spawn(send_orders(writer, outgoing));
    let (answers, answered) = mpsc::unbounded_channel();
    let files = FileLine { orders: orders.downgrade(), answers: Arc::new(Mutex::new(answered)) };
    let to_asker = answers.downgrade();
    let link = Link { orders, agent_address, our_address, files, _answers: answers };
    tell(&hello.node, Heard::Joined(link));
    loop {
        let message = super::receive(&mut reader).await;
        let Some(asker) = to_asker.upgrade() else {
            let _ = tokio::io::copy(&mut reader, &mut tokio::io::sink()).await;
            return Ok(());
        };
        let why = match message {
            Ok(Some(FromAgent::Files(answer))) => {
                let _ = asker.send(answer);
                continue;
            }
            Ok(Some(message)) => {
                tell(&hello.node, Heard::Message(message));
                continue;
            }
            Ok(None) => "its agent has ended".into(),
            Err(error) => format!("the connection to its agent broke: {error}"),
        };
        tell(&hello.node, Heard::Ended(why));
        return Ok(());
    }
}

/// Writes orders until their sender is dropped, and a pulse whenever there has been none.
async fn send_orders(
    mut writer: OwnedWriteHalf,
    mut orders: mpsc::UnboundedReceiver<ToAgent>,
) -> std::io::Result<()> {
    loop {
        match tokio::time::timeout(PULSE_EVERY, orders.recv()).await {
            Ok(Some(order)) => writer.write_all(&super::encode(&order)).await?,
            Ok(None) => return writer.shutdown().await,
            Err(_) => writer.write_all(&[PULSE]).await?,
        }
    }
}
