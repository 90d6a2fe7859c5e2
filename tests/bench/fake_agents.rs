//! Stands in for `srun` and all the agents that it would start, in one process.
//!
//! It uses the agents' own channel, and answers for the engines. `scale.py` puts it on PATH, in a
//! network namespace that has every address of 10.9.0.0/16.

use anyhow::{Context, Result};
use slurm_vllm::channel::{self, Keys, Secret, tunnel, uplink};
use slurm_vllm_control::files::{FileAnswer, FileRequest};
use slurm_vllm_control::messages::{End, FromAgent, HEARTBEAT, ToAgent};
use slurm_vllm_plan::network::Interface;
use slurm_vllm_plan::service::{Listener, NodeReport};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::task::JoinSet;

const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 1);
const ENDPOINT_PORT: u16 = 8000;
const AGENT_PORT: u16 = 7000;
/// Every tunnel leads here.
const ENGINE_PORT: u16 = 7001;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    let (_, most_files) = getrlimit(RLIMIT_NOFILE)?;
    setrlimit(RLIMIT_NOFILE, most_files, most_files)?;
    let nodes =
        std::env::args().find_map(|word| word.strip_prefix("--nodelist=").map(String::from));
    let keys = Keys::new(&Secret::from_text(std::env::var(channel::SECRET)?));
    let port = channel::supervisor_addresses().first().context("no supervisor")?.port();
    let servers = tunnel::Servers::default();
    tokio::spawn(tunnel::accept(listen(AGENT_PORT)?, keys.clone(), servers.clone()));
    serve_on_port(ENGINE_PORT)?;
    let mut agents = JoinSet::new();
    for (number, node) in (0..).zip(nodes.context("no --nodelist")?.split(',')) {
        agents.spawn(agent(keys.clone(), node.into(), number, port, servers.clone()));
    }
    agents.join_all().await.into_iter().collect()
}

async fn agent(
    keys: Keys,
    node: String,
    number: u32,
    port: u16,
    servers: tunnel::Servers,
) -> Result<()> {
    let address = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number);
    let opened = uplink::open(keys, &node, &[(FIRST_ADDRESS, port).into()]).await?;
    let mut uplink = opened.context("dismissed")?;
    let mut beats = tokio::time::interval(HEARTBEAT);
    loop {
        let answers = tokio::select! {
            _ = beats.tick() => vec![FromAgent::Heartbeat(Vec::new())],
            order = uplink.orders.recv() => match order {
                None => break,
                Some(ToAgent::Tunnel(group, listener)) => {
                    // The supervisor needs no tunnel to the engines of its own node.
                    if number == 0 {
                        serve_on(&listener)?;
                    }
                    servers.add(group, Listener::Loopback(ENGINE_PORT));
                    continue;
                }
                Some(order) => answers(order, address),
            },
        };
        answers.into_iter().for_each(|answer| drop(uplink.outbox.send(answer)));
    }
    if number == 0 {
        let _ = std::fs::remove_dir_all(&uplink.setup.scratch);
    }
    Ok(())
}

fn answers(order: ToAgent, address: Ipv4Addr) -> Vec<FromAgent> {
    match order {
        ToAgent::Survey => {
            let gpus = Vec::from_iter((0..8).map(|gpu| gpu.to_string()));
            vec![FromAgent::Report(Box::new(NodeReport {
                interfaces: vec![Interface { name: "eth0".into(), address: address.into() }],
                gpus_wide: gpus.clone(),
                gpus,
                cpus: 64,
                shared_memory_mb: 64_000,
                open_files: 65_536,
                ..NodeReport::default()
            }))]
        }
        ToAgent::Claim(claim) => vec![FromAgent::Claimed {
            ports: (20_000..20_000 + claim.ports).collect(),
            agent_port: Some(AGENT_PORT),
            spare: Default::default(),
        }],
        ToAgent::Files { request: FileRequest::Look(paths), .. } => {
            vec![FromAgent::Files(Ok(FileAnswer::Places(vec![None; paths.len()])))]
        }
        ToAgent::Reach(_) => vec![FromAgent::Reached],
        ToAgent::Stop { id, .. } => vec![
            FromAgent::Exited { id, end: End::Status(0), last_line: "".into(), was_asked: true },
            FromAgent::Gone(id),
        ],
        _ => Vec::new(),
    }
}

fn listen(port: u16) -> Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)))?;
    Ok(socket.listen(4096)?)
}

fn serve_on_port(port: u16) -> Result<()> {
    let listener = listen(port)?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(engine(stream));
        }
    });
    Ok(())
}

fn serve_on(listener: &Listener) -> Result<()> {
    let Listener::Unix(path) = listener else { return serve_on_port(ENDPOINT_PORT) };
    std::fs::create_dir_all(Path::new(path).parent().context("no folder")?)?;
    let listener = UnixListener::bind(path)?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(engine(stream));
        }
    });
    Ok(())
}

/// Gives each request on a connection status 200, and what the supervisor's probes look for.
async fn engine(stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        let head = head.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length:"));
        stream.read_exact(&mut vec![0; length.unwrap_or("0").trim().parse()?]).await?;
        let body = match head.split([' ', '?']).nth(1) {
            Some("/v1/models") => r#"{"data":[{"id":"M"}]}"#,
            Some("/v1/completions") => {
                r#"{"choices":[{"text":"x"}],"usage":{"completion_tokens":1}}"#
            }
            _ => "",
        };
        let headers = format!("content-type: application/json\r\ncontent-length: {}", body.len());
        stream.write_all(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}").as_bytes()).await?;
    }
}
