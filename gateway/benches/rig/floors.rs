//! Two programs that only move the bytes, to show what no tuning of the gateway can save. Each
//! client has one connection to one replica, and there is no key, routing, limit or retry.

use std::convert::Infallible;
use std::net::Ipv4Addr;

use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;

pub async fn serve<F>(port: u16, replicas: &[u16], carry: fn(TcpStream, TcpStream) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.unwrap();
    for &replica in replicas.iter().cycle() {
        let (client, _) = listener.accept().await.unwrap();
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, replica)).await.unwrap();
        client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
        tokio::spawn(carry(client, server));
    }
}

/// No HTTP at all: the kernel's share.
pub async fn relay(mut client: TcpStream, mut server: TcpStream) {
    let bytes = 64 << 10;
    let _ = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, bytes, bytes).await;
}

/// hyper's server, which passes on no header and does not parse the answer. It cannot stream.
pub async fn bare_hyper(client: TcpStream, server: TcpStream) {
    let server = &Mutex::new(server);
    let answer = service_fn(move |request: Request<Incoming>| async move {
        let body = request.into_body().collect().await.unwrap().to_bytes();
        let head = format!("POST / HTTP/1.1\r\nhost: h\r\ncontent-length: {}\r\n\r\n", body.len());
        let mut server = server.lock().await;
        server.write_all_buf(&mut Buf::chain(head.as_bytes(), body)).await.unwrap();
        let mut answer = Vec::with_capacity(1024);
        while !answer.ends_with(b"]}") {
            assert!(server.read_buf(&mut answer).await.unwrap() > 0);
        }
        let content = answer.len() - crate::ANSWER_BYTES;
        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(answer).slice(content..))))
    });
    let http = hyper::server::conn::http1::Builder::new();
    let _ = http.serve_connection(TokioIo::new(client), answer).await;
}
