//! Mock servers and a plain HTTP client.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use slurm_vllm_gateway::{Config, Connector, Gateway, Keys, Limits, Listen, Upstream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, JoinSet};

pub const DEAD_ENGINE: &str = r#"{"error":{"message":"EngineCore encountered an issue. See stack trace (above) for the root cause.","code":500}}"#;

pub type Content = UnsyncBoxBody<Bytes, Infallible>;
pub type Reply = Response<Content>;
pub type Seen = Request<Bytes>;

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future).await.expect("it never happened")
}

pub async fn until(mut condition: impl FnMut() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

pub fn content(bytes: impl Into<Bytes>) -> Content {
    Full::new(bytes.into()).boxed_unsync()
}

pub fn reply(status: u16, body: impl Into<Bytes>) -> Reply {
    Response::builder().status(status).body(content(body)).unwrap()
}

pub type Feed = mpsc::UnboundedSender<Bytes>;

/// A chunked body that ends when its feed is dropped.
pub fn fed() -> (Feed, Content) {
    let (feed, mut pieces) = mpsc::unbounded_channel();
    let frames = stream::poll_fn(move |cx| {
        pieces.poll_recv(cx).map(|piece| piece.map(|piece| Ok(Frame::data(piece))))
    });
    (feed, StreamBody::new(frames).boxed_unsync())
}

pub fn events() -> (Feed, Reply) {
    let (feed, body) = fed();
    (
        feed,
        Response::builder()
            .header("content-type", "text/event-stream; charset=utf-8")
            .body(body)
            .unwrap(),
    )
}

/// A request that waits for the test to answer it.
pub struct Held {
    pub request: Seen,
    pub reply: oneshot::Sender<Reply>,
}

impl Held {
    pub fn answer(self, status: u16, body: &'static str) {
        assert!(self.reply.send(reply(status, body)).is_ok(), "the gateway hung up");
    }

    pub fn stream(self) -> Feed {
        let (feed, reply) = events();
        assert!(self.reply.send(reply).is_ok(), "the gateway hung up");
        feed
    }
}

pub struct Inbox(mpsc::UnboundedReceiver<Held>);

impl Inbox {
    pub async fn next(&mut self) -> Held {
        soon(self.0.recv()).await.unwrap()
    }
}

/// Dropping it closes its port and its connections, like a killed process.
pub struct Mock {
    pub address: SocketAddr,
    seen: Arc<Mutex<Vec<Seen>>>,
    task: JoinHandle<()>,
}

pub async fn serve_connection<F: Future<Output = Reply>>(
    io: impl AsyncRead + AsyncWrite + Unpin,
    handle: impl Fn(Seen) -> F,
) {
    let handler = service_fn(|request: Request<Incoming>| async {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        Ok::<_, hyper::Error>(handle(Request::from_parts(head, body)).await)
    });
    let _ = hyper::server::conn::http1::Builder::new()
        .serve_connection(TokioIo::new(io), handler)
        .await;
}

pub async fn listener() -> (TcpListener, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket.listen(4096).unwrap(), address)
}

/// An address that refuses connections for as long as the socket is kept.
pub fn closed_port() -> (tokio::net::TcpSocket, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

/// A connector whose far end sends one byte once it has reached the server.
pub fn tunnel(address: SocketAddr) -> Upstream {
    Upstream::Connector(Connector::new(move || async move {
        let mut stream = TcpStream::connect(address).await?;
        stream.read_u8().await?;
        Ok(stream)
    }))
}

impl Mock {
    pub async fn with<F>(handle: impl Fn(Seen) -> F + Send + Sync + 'static) -> Mock
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let (listener, address) = listener().await;
        let seen = Arc::<Mutex<Vec<Seen>>>::default();
        let log = seen.clone();
        let handle = Arc::new(move |request: Seen| {
            log.lock().unwrap().push(request.clone());
            handle(request)
        });
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let handle = handle.clone();
                connections.spawn(serve_connection(stream, move |request| handle(request)));
            }
        });
        Mock { address, seen, task }
    }

    pub async fn answering(handle: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Mock {
        Mock::with(move |request| std::future::ready(handle(&request))).await
    }

    /// Answers everything with its name.
    pub async fn named(name: &'static str) -> Mock {
        Mock::answering(move |_| reply(200, name)).await
    }

    pub async fn holding() -> (Mock, Inbox) {
        Mock::holding_but(|_| None).await
    }

    pub async fn holding_but(at_once: fn(&Seen) -> Option<Reply>) -> (Mock, Inbox) {
        let (sender, inbox) = mpsc::unbounded_channel();
        let mock = Mock::with(move |request| {
            let (reply, answer) = oneshot::channel();
            match at_once(&request) {
                Some(answer) => drop(reply.send(answer)),
                None => drop(sender.send(Held { request, reply })),
            }
            async {
                match answer.await {
                    Ok(reply) => reply,
                    Err(_) => std::future::pending().await,
                }
            }
        });
        (mock.await, Inbox(inbox))
    }

    pub fn upstream(&self) -> Upstream {
        Upstream::Tcp(self.address)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub fn uris(&self) -> Vec<String> {
        self.seen().iter().map(|request| request.uri().to_string()).collect()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub fn config() -> Config {
    let listen = Listen::Tcp { host: Some("127.0.0.1".into()), port: 0 };
    Config { listen, tls: None, keys: Keys::Open, limits: Limits::default() }
}

pub async fn start_with(config: Config, mocks: &[&Mock]) -> Gateway {
    let gateway = Gateway::bind(config).unwrap();
    for (replica, mock) in mocks.iter().enumerate() {
        gateway.admit(replica, mock.upstream()).await.unwrap();
    }
    gateway
}

pub async fn start(mocks: &[&Mock]) -> Gateway {
    start_with(config(), mocks).await
}

pub fn address(gateway: &Gateway) -> SocketAddr {
    ([127, 0, 0, 1], gateway.port().unwrap()).into()
}

pub async fn connect(gateway: &Gateway) -> TcpStream {
    TcpStream::connect(address(gateway)).await.unwrap()
}

pub fn request(method: &str, uri: &str, body: impl Into<Bytes>) -> Request<Content> {
    Request::builder().method(method).uri(uri).header("host", "test").body(content(body)).unwrap()
}

pub fn with_key(mut request: Request<Content>, key: &str) -> Request<Content> {
    request.headers_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
    request
}

pub async fn send_over(
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Content>,
) -> hyper::Result<Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
    tokio::spawn(connection);
    soon(sender.send_request(request)).await
}

/// The request is under way whether or not the result is awaited.
pub fn open(gateway: &Gateway, request: Request<Content>) -> JoinHandle<Response<Incoming>> {
    let gateway = gateway.clone();
    tokio::spawn(async move { send_over(connect(&gateway).await, request).await.unwrap() })
}

pub async fn read(response: Response<Incoming>) -> (u16, String) {
    let status = response.status().as_u16();
    let body = soon(response.into_body().collect()).await.unwrap().to_bytes();
    (status, String::from_utf8_lossy(&body).into_owned())
}

pub fn call(
    gateway: &Gateway,
    request: Request<Content>,
) -> impl Future<Output = (u16, String)> + use<> {
    let response = open(gateway, request);
    async { read(response.await.unwrap()).await }
}

pub fn post(
    gateway: &Gateway,
    uri: &str,
    body: &str,
) -> impl Future<Output = (u16, String)> + use<> {
    call(gateway, request("POST", uri, body.to_owned()))
}

pub fn get(gateway: &Gateway, uri: &str) -> impl Future<Output = (u16, String)> + use<> {
    call(gateway, request("GET", uri, ""))
}

pub fn complete(gateway: &Gateway) -> impl Future<Output = (u16, String)> + use<> {
    post(gateway, "/v1/completions", "{}")
}

pub fn ok(body: &str) -> (u16, String) {
    (200, body.to_owned())
}

pub async fn next_piece(response: &mut Response<Incoming>) -> Bytes {
    soon(response.frame()).await.unwrap().unwrap().into_data().unwrap()
}

pub async fn write_raw(gateway: &Gateway, text: &str) -> TcpStream {
    let mut stream = connect(gateway).await;
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

pub async fn read_head(stream: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(soon(stream.read_u8()).await.unwrap().into());
    }
    head
}

pub async fn is_closed(stream: &mut TcpStream) -> bool {
    !matches!(soon(stream.read(&mut [0])).await, Ok(1))
}
