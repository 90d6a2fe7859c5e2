//! The programs with which `tests/bench` compares the gateway to vllm-router, all on loopback.
//!
//!     rig gateway PORT REPLICA_PORT...
//!     rig replicas PORT...
//!     rig load short|long|stream CONNECTIONS REQUESTS PORT    so many requests on each connection
//!     rig latency short|long|first-event REQUESTS PORT...     median microseconds for each port

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use slurm_vllm_gateway::{Config, Gateway, Keys, Limits, Listen, Server, Upstream};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;

const EVENT_BYTES: usize = 250;
const EVENT_GAP: Duration = Duration::from_millis(10);
const ANSWER_BYTES: usize = 700;
/// What the supervisor assumes of a server with no `--max-num-seqs`.
const BATCH: u64 = 1024;

fn main() {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let numbers: Vec<u16> = words.iter().filter_map(|word| word.parse().ok()).collect();
    // The gateway gets the supervisor's kind of runtime, with a worker for each CPU that it may use.
    let is_gateway = matches!(words[..], ["gateway", ..]);
    let mut runtime =
        if is_gateway { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    runtime.enable_all().build().unwrap().block_on(async {
        match (&words[..], &numbers[..]) {
            (["gateway", ..], [port, replicas @ ..]) => gateway(*port, replicas).await,
            (["replicas", ..], ports) => drop(join_all(ports.iter().copied().map(replica)).await),
            (["load", kind, ..], &[connections, requests, port]) => {
                load(Kind::named(kind), connections, requests, port).await
            }
            (["latency", kind, ..], [requests, ports @ ..]) => {
                latency(Kind::named(kind), *requests, ports).await
            }
            _ => panic!("unknown command {words:?}; see the top of {}", file!()),
        }
    });
}

async fn gateway(port: u16, replicas: &[u16]) {
    let listen = Listen::Tcp { host: Some("127.0.0.1".into()), port };
    let keys = Keys::EveryRoute("key".into());
    let gateway =
        Gateway::bind(Config { listen, tls: None, keys, limits: Limits::default() }).unwrap();
    for (replica, &port) in replicas.iter().enumerate() {
        let upstream = Upstream::Tcp((Ipv4Addr::LOCALHOST, port).into());
        gateway.admit(replica, Server { batch: Some(BATCH), ..upstream.into() }).await.unwrap();
    }
    std::future::pending().await
}

fn padded(start: &str, end: &str, bytes: usize) -> Bytes {
    format!("{start}{}{end}", "x".repeat(bytes - start.len() - end.len())).into()
}

/// Answers with vLLM's headers. The request's `max_tokens` is the number of events to stream.
async fn replica(port: u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.unwrap();
    let whole = padded(r#"{"choices":[{"text":""#, r#""}]}"#, ANSWER_BYTES);
    let event = padded(r#"data: {"choices":[{"text":""#, "\"}]}\n\n", EVENT_BYTES);
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        let (whole, event) = (whole.clone(), event.clone());
        let answer = service_fn(move |request: Request<Incoming>| {
            let (whole, event) = (whole.clone(), event.clone());
            async move {
                let body = request.into_body().collect().await?.to_bytes();
                let response = Response::builder().header("server", "uvicorn");
                let response = match events_asked_for(&body) {
                    0 => response
                        .header("content-type", "application/json")
                        .body(Full::new(whole).boxed_unsync()),
                    count => {
                        let later = stream::repeat(event.clone()).then(async |event| {
                            tokio::time::sleep(EVENT_GAP).await;
                            event
                        });
                        let events = stream::iter([event]).chain(later).take(count);
                        let frames = events.map(|event| Ok::<_, Infallible>(Frame::data(event)));
                        response
                            .header("content-type", "text/event-stream; charset=utf-8")
                            .body(StreamBody::new(frames).boxed_unsync())
                    }
                };
                Ok::<_, hyper::Error>(response.unwrap())
            }
        });
        let http = hyper::server::conn::http1::Builder::new();
        tokio::spawn(http.serve_connection(TokioIo::new(stream), answer));
    }
}

fn events_asked_for(body: &[u8]) -> usize {
    const KEY: &[u8] = br#""max_tokens":"#;
    let asked = memchr::memmem::find(body, br#""stream":true"#);
    let Some(at) = asked.and_then(|_| memchr::memmem::find(body, KEY)) else {
        return 0;
    };
    let digits = body[at + KEY.len()..].iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0, |count, digit| count * 10 + usize::from(digit - b'0'))
}

#[derive(Clone, Copy)]
struct Kind {
    prompt_bytes: usize,
    events: usize,
}

impl Kind {
    fn named(name: &str) -> Kind {
        let (prompt_bytes, events) = match name {
            "short" => (2_000, 0),
            "long" => (32_000, 0),
            "stream" => (2_000, 64),
            "first-event" => (2_000, 1),
            _ => panic!("unknown kind of request {name}"),
        };
        Kind { prompt_bytes, events }
    }

    /// No two prompts start alike. A line break every 80 bytes gives a JSON reader its escapes.
    fn body(self, number: usize) -> Bytes {
        let line = format!("{}\\n", &format!("{number:09} ").repeat(8)[..78]);
        format!(
            r#"{{"model":"m","max_tokens":{},"stream":{},"prompt":"{}"}}"#,
            self.events.max(1),
            self.events > 0,
            line.repeat(self.prompt_bytes / 80)
        )
        .into()
    }
}

struct Client(SendRequest<Full<Bytes>>);

impl Client {
    async fn connect(port: u16) -> Client {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        Client(sender)
    }

    /// Returns the time to the first byte of the answer's body. Panics unless all of it came.
    async fn call(&mut self, kind: Kind, number: usize) -> Duration {
        let request = Request::post("/v1/completions")
            .header("host", "bench")
            .header("accept", "application/json")
            .header("content-type", "application/json")
            .header("user-agent", "rig")
            .header("authorization", "Bearer key")
            .body(Full::new(kind.body(number)));
        self.0.ready().await.unwrap();
        let began = Instant::now();
        let mut response = self.0.send_request(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
        let (mut first, mut bytes) = (None, 0);
        while let Some(frame) = response.frame().await {
            first.get_or_insert_with(|| began.elapsed());
            bytes += frame.unwrap().data_ref().map_or(0, Bytes::len);
        }
        assert_eq!(bytes, if kind.events > 0 { kind.events * EVENT_BYTES } else { ANSWER_BYTES });
        first.unwrap()
    }
}

/// Differs from run to run, so that no proxy has seen the prompts before.
fn first_number() -> usize {
    std::process::id() as usize % 1000 * 1_000_000
}

async fn load(kind: Kind, connections: u16, requests: u16, port: u16) {
    let (first, requests) = (first_number(), usize::from(requests));
    let clients = (0..usize::from(connections)).map(|connection| {
        tokio::spawn(async move {
            let mut client = Client::connect(port).await;
            for request in 0..requests {
                client.call(kind, first + connection * requests + request).await;
            }
        })
    });
    join_all(clients).await.into_iter().for_each(Result::unwrap);
}

async fn latency(kind: Kind, requests: u16, ports: &[u16]) {
    let mut clients = join_all(ports.iter().copied().map(Client::connect)).await;
    let mut times = vec![Vec::new(); ports.len()];
    let first = first_number();
    for request in 0..usize::from(requests) {
        // In turn, so that all see the same machine, and in an order that keeps changing.
        let mut order: Vec<usize> = (0..ports.len()).collect();
        order.rotate_left(request % ports.len());
        if request / ports.len() % 2 == 1 {
            order.reverse();
        }
        for at in order {
            times[at].push(clients[at].call(kind, first + request).await);
        }
    }
    for times in &mut times {
        times.sort();
        println!("{:.1}", times[times.len() / 2].as_secs_f64() * 1e6);
    }
}
