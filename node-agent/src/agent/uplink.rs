//! The agent's connection to its supervisor, and how long that has been silent.

use super::{HEARTBEAT, Outbox};
use crate::channel::auth::{PROOF_TIME, Secret};
use crate::channel::{self, LINK_TIMEOUT, PULSE};
use crate::host::os::env;
use anyhow::{Context, Result, anyhow};
use slurm_vllm_control::messages::{Hello, Setup, ToAgent};
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior};

const CONNECT_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
pub enum News {
    Order(ToAgent),
    Pulse,
    /// Nothing has come for this long, though the supervisor's kernel may still answer.
    Silence(Duration),
    /// The supervisor has ended, or has dismissed this agent.
    Closed,
    /// Its node no longer answers.
    Unreachable,
}

pub struct Uplink {
    news: mpsc::UnboundedReceiver<News>,
    ticks: Interval,
    /// Counted in ticks, so that it stands still while the job is suspended.
    silence: Duration,
    link_timeout: Duration,
    sending: tokio::task::JoinHandle<()>,
}

impl Uplink {
    /// Gives nothing if the supervisor no longer wants this agent.
    pub async fn open(node: &str, secret: &Secret) -> Result<Option<(Self, Setup, Outbox)>> {
        let (reader, mut writer) = connect(secret).await?.into_split();
        let hello = Hello { protocol: slurm_vllm_control::messages::PROTOCOL, node: node.into() };
        writer.write_all(&channel::encode(&hello)).await?;
        let mut reader = BufReader::new(reader);
        let Some(setup) = receive_setup(&mut reader, LINK_TIMEOUT).await? else {
            return Ok(None);
        };
        // The kernel takes no more than 24 days.
        let link_timeout = setup.link_timeout.min(Duration::from_millis(i32::MAX as u64));
        socket2::SockRef::from(writer.as_ref()).set_tcp_user_timeout(Some(link_timeout))?;
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let sending = tokio::spawn(channel::send_all(writer, outgoing));
        let (inbox, news) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            loop {
                let news = read(&mut reader).await.unwrap_or_else(|error| match error.kind() {
                    ErrorKind::ConnectionReset | ErrorKind::Other => News::Closed,
                    _ => News::Unreachable,
                });
                let is_last = matches!(news, News::Closed | News::Unreachable);
                if inbox.send(news).is_err() || is_last {
                    return;
                }
            }
        });
        let mut ticks = tokio::time::interval(HEARTBEAT);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Some((
            Self { news, ticks, silence: Duration::ZERO, link_timeout, sending },
            setup,
            outbox,
        )))
    }

    /// Sends nothing more.
    pub fn close(&self) {
        self.sending.abort();
    }

    /// Returns the news after which there is none, and keeps the orders before it.
    pub async fn until_last(&mut self, orders: &mut VecDeque<News>) -> News {
        loop {
            match self.next().await {
                last @ (News::Closed | News::Unreachable) => return last,
                order @ News::Order(_) => orders.push_back(order),
                News::Pulse | News::Silence(_) => {}
            }
        }
    }

    pub async fn next(&mut self) -> News {
        tokio::select! {
            biased;
            news = self.news.recv() => match news.unwrap_or(News::Closed) {
                // The kernel reports a time-out once, and the writer may have taken that report.
                News::Closed if self.silence >= self.link_timeout / 2 => News::Unreachable,
                news => {
                    self.silence = Duration::ZERO;
                    news
                }
            },
            _ = self.ticks.tick() => {
                self.silence += HEARTBEAT;
                News::Silence(self.silence)
            }
        }
    }
}

/// No heartbeat goes out yet, so the kernel would never notice that the link has gone.
async fn receive_setup(
    reader: &mut (impl AsyncBufRead + Unpin),
    patience: Duration,
) -> Result<Option<Setup>> {
    let answer = tokio::time::timeout(patience, channel::receive(reader)).await;
    Ok(answer.context("the script's node stopped answering; check it and the network")??)
}

async fn read(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<News> {
    if reader.fill_buf().await?.first() == Some(&PULSE) {
        reader.consume(1);
        return Ok(News::Pulse);
    }
    Ok(channel::receive(reader).await?.map_or(News::Closed, News::Order))
}

/// Tries the address from which Slurm saw `srun` come, then the supervisor's other ones.
async fn connect(secret: &Secret) -> Result<TcpStream> {
    let list = env::get(channel::SUPERVISOR).unwrap_or_default();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_link_that_goes_silent_before_the_setup_is_given_up() {
        let (near, mut far) = tokio::io::duplex(64);
        far.write_all(b"{\"job\":").await.unwrap();
        let answer = receive_setup(&mut BufReader::new(near), Duration::ZERO).await;
        assert!(answer.is_err_and(|error| error.to_string().contains("stopped answering")));
    }

    #[tokio::test]
    async fn pulses_come_between_orders_and_before_the_end() {
        let stopping = channel::encode(&ToAgent::Stopping);
        let bytes = [&[PULSE][..], &stopping, &[PULSE]].concat();
        let mut reader = &bytes[..];
        for expected in [News::Pulse, News::Order(ToAgent::Stopping), News::Pulse, News::Closed] {
            assert_eq!(read(&mut reader).await.unwrap(), expected);
        }
    }
}
