//! Lost requests and memory under load: `cargo bench -p slurm-vllm-gateway`. Fails on a miss.
//!
//! The clients, the gateway and each mock replica are separate single-threaded processes.

use std::convert::Infallible;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;
use slurm_vllm_gateway::{Config, Gateway, Keys, Limits, Listen, Upstream};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::sleep;

const STREAMS: usize = 8000;
/// Enough to cycle through every buffer of a connection.
const EVENTS: usize = 60;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    match arguments.first().map(String::as_str) {
        Some("replica") => run_replica().await,
        Some("gateway") => run_gateway(&arguments[1..]).await,
        _ => {
            println!("load average: {}", std::fs::read_to_string("/proc/loadavg").unwrap().trim());
            let met = [kill().await, streams().await, uploads().await];
            if met.contains(&false) {
                eprintln!("a target was missed");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}

async fn run_gateway(replica_ports: &[String]) {
    let listen = Listen::Tcp { host: Some("127.0.0.1".into()), port: 0 };
    let config = Config {
        listen,
        tls: None,
        keys: Keys::EveryRoute("key".into()),
        limits: Limits::default(),
    };
    let gateway = Gateway::bind(config).unwrap();
    for (replica, port) in replica_ports.iter().enumerate() {
        let address = ([127, 0, 0, 1], port.parse().unwrap()).into();
        gateway.admit(replica, Upstream::Tcp(address)).await.unwrap();
    }
    println!("{}", gateway.port().unwrap());
    std::future::pending().await
}

async fn run_replica() {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(4096).unwrap();
    println!("{}", listener.local_addr().unwrap().port());
    let answer = async |mut request: Request<Incoming>| {
        while request.frame().await.is_some() {}
        let text = Bytes::from(format!("data: {}\n\n", "x".repeat(250)));
        if request.uri() == "/slow" {
            sleep(Duration::from_millis(200)).await;
        }
        Ok::<_, Infallible>(Response::new(if request.uri() == "/stream" {
            let events = stream::repeat(text).take(EVENTS).then(async |event| {
                sleep(Duration::from_millis(100)).await;
                Ok(Frame::data(event))
            });
            StreamBody::new(events.chain(stream::pending())).boxed_unsync()
        } else {
            Full::new(text).boxed_unsync()
        }))
    };
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        let http = hyper::server::conn::http1::Builder::new();
        tokio::spawn(http.serve_connection(TokioIo::new(stream), service_fn(answer)));
    }
}

struct Process {
    child: Child,
    port: u16,
}

impl Process {
    fn start(role: &str, behind: &[Process]) -> Process {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(role).args(behind.iter().map(|process| process.port.to_string()));
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
        Process { child, port: line.unwrap().unwrap().parse().unwrap() }
    }

    fn peak_megabytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
    }

    async fn client(&self) -> Client {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        Client(sender)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn service() -> (Process, [Process; 2]) {
    let replicas = [Process::start("replica", &[]), Process::start("replica", &[])];
    (Process::start("gateway", &replicas), replicas)
}

struct Client(SendRequest<Full<Bytes>>);

impl Client {
    async fn open(&mut self, path: &str, body: Bytes) -> Option<Incoming> {
        let request =
            Request::post(path).header("host", "bench").header("authorization", "Bearer key");
        self.0.ready().await.ok()?;
        let response = self.0.send_request(request.body(Full::new(body)).unwrap()).await.ok()?;
        response.status().is_success().then(|| response.into_body())
    }

    async fn call(&mut self, path: &str, body: Bytes) -> bool {
        match self.open(path, body).await {
            Some(answer) => answer.collect().await.is_ok(),
            None => false,
        }
    }
}

/// A chat request of about 2 kB.
fn prompt(number: usize) -> Bytes {
    let messages = [json!({"role": "user", "content": format!("{number:07} ").repeat(250)})];
    json!({"model": "m", "messages": messages}).to_string().into()
}

async fn kill() -> bool {
    const CLIENTS: usize = 256;
    const CALLS: usize = 10;
    let (gateway, [doomed, _survivor]) = service();
    let answered = AtomicU64::new(0);
    let clients = (0..CLIENTS).map(async |client_number| {
        let mut client = gateway.client().await;
        for call in 0..CALLS {
            let body = prompt(client_number * CALLS + call);
            answered.fetch_add(client.call("/slow", body).await.into(), Relaxed);
        }
    });
    let killer = async {
        // Half way through the third round of 200 ms.
        sleep(Duration::from_millis(500)).await;
        drop(doomed);
        answered.load(Relaxed)
    };
    let (_, before) = tokio::join!(join_all(clients), killer);
    let (sent, answered) = ((CLIENTS * CALLS) as u64, answered.load(Relaxed));
    println!(
        "SIGKILL under {CLIENTS} concurrent requests, after {before} answers: {} of {sent} lost",
        sent - answered
    );
    answered == sent
}

async fn streams() -> bool {
    let (gateway, _replicas) = service();
    let streams = (0..STREAMS).map(async |number| {
        let mut client = gateway.client().await;
        let mut body = client.open("/stream", prompt(number)).await?;
        let mut bytes = 0;
        while bytes < EVENTS * 258 {
            bytes += body.frame().await?.ok()?.data_ref()?.len();
        }
        Some((client, body))
    });
    let open: Vec<_> = join_all(streams).await.into_iter().flatten().collect();
    let peak = gateway.peak_megabytes();
    println!("{} open streams: peak {peak:.0} MB", open.len());
    open.len() == STREAMS && peak < 300.0
}

async fn uploads() -> bool {
    let (gateway, _replicas) = service();
    let body = Bytes::from(vec![0; 128 << 20]);
    let uploads = (0..4).map(async |_| gateway.client().await.call("/upload", body.clone()).await);
    let arrived = !join_all(uploads).await.contains(&false);
    let peak = gateway.peak_megabytes();
    println!("4 uploads of 128 MiB at once: peak {peak:.0} MB");
    arrived && peak < 64.0
}
