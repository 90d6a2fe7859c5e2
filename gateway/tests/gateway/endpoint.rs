//! Opening and closing the endpoint, and its keys.

use std::io::ErrorKind;
use std::time::Duration;

use http_body_util::BodyExt;
use slurm_vllm_gateway::{Config, Error, Gateway, Keys, Listen};
use tokio::net::{TcpStream, UnixStream};

use crate::support::*;

fn on_port(port: u16) -> Config {
    Config { listen: Listen::Tcp { host: Some("localhost".into()), port }, ..config() }
}

#[tokio::test]
async fn it_refuses_connections_until_the_first_replica_and_answers_503_after_the_last() {
    let gateway = start(&[]).await;
    let refused = TcpStream::connect(address(&gateway)).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);

    let mock = Mock::named("a").await;
    gateway.admit(0, mock.upstream()).await.unwrap();
    assert_eq!(complete(&gateway).await, ok("a"));

    gateway.remove(0);
    assert_eq!(complete(&gateway).await.0, 503);
    assert_eq!(get(&gateway, "/health").await.0, 503);
    assert_eq!(get(&gateway, "/metrics").await.0, 503);
    assert_eq!(post(&gateway, "/sleep", "").await.0, 503);

    gateway.admit(0, mock.upstream()).await.unwrap();
    assert_eq!(complete(&gateway).await, ok("a"));
    assert_eq!(gateway.load(0).requests, 2);
    assert_eq!(mock.seen().len(), 2);
}

#[tokio::test]
async fn a_port_clash_shows_at_bind_and_a_closed_port_is_free_at_once() {
    let mock = Mock::named("a").await;
    let first = Gateway::bind(on_port(0)).unwrap();
    let port = first.port().unwrap();
    let clash = Gateway::bind(on_port(port)).err().unwrap().to_string();
    assert!(
        clash.contains(&format!("localhost port {port}")) && clash.contains("in use"),
        "{clash}"
    );

    first.admit(0, mock.upstream()).await.unwrap();
    assert!(Gateway::bind(on_port(port)).is_err());
    let mut idle = write_raw(&first, "HEAD / HTTP/1.1\r\nhost: x\r\n\r\n").await;
    read_head(&mut idle).await;
    soon(first.close(Duration::from_secs(600))).await;
    assert!(is_closed(&mut idle).await);
    assert!(matches!(first.admit(0, mock.upstream()).await, Err(Error::Closed)));

    let second = start_with(on_port(port), &[&mock]).await;
    assert_eq!(complete(&second).await, ok("a"));
}

#[tokio::test]
async fn a_unix_endpoint_replaces_only_an_abandoned_socket_and_removes_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("api.sock");
    let unix = || Config { listen: Listen::Unix(path.clone()), ..config() };
    std::fs::write(&path, "notes").unwrap();
    assert!(Gateway::bind(unix()).is_err());
    std::fs::remove_file(&path).unwrap();
    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());

    let gateway = Gateway::bind(unix()).unwrap();
    assert_eq!(gateway.port(), None);
    assert!(Gateway::bind(unix()).is_err());
    assert!(UnixStream::connect(&path).await.is_err());
    let mock = Mock::named("a").await;
    gateway.admit(0, mock.upstream()).await.unwrap();
    let response = send_over(UnixStream::connect(&path).await.unwrap(), request("GET", "/", ""));
    assert_eq!(read(response.await.unwrap()).await, ok("a"));
    gateway.close(Duration::ZERO).await;
    assert!(!path.exists());
}

#[tokio::test]
async fn closing_lets_a_running_request_finish() {
    let (mock, mut inbox) = Mock::holding().await;
    let gateway = start(&[&mock]).await;
    let answer = complete(&gateway);
    let held = inbox.next().await;
    let closing = gateway.clone();
    let closing = tokio::spawn(async move { closing.close(Duration::from_secs(600)).await });
    until(|| std::net::TcpStream::connect(address(&gateway)).is_err()).await;
    assert!(!closing.is_finished());
    held.answer(200, "late");
    assert_eq!(answer.await, ok("late"));
    soon(closing).await.unwrap();
}

#[tokio::test]
async fn a_stream_that_outlasts_the_grace_ends_with_an_error() {
    let (mock, mut inbox) = Mock::holding().await;
    let gateway = start(&[&mock]).await;
    let response = open(&gateway, request("POST", "/v1/completions", "{}"));
    let feed = inbox.next().await.stream();
    feed.send("data: 1\n\n".into()).unwrap();
    let response = response.await.unwrap();
    soon(gateway.close(Duration::from_millis(1))).await;
    assert!(soon(response.collect()).await.is_err());
    soon(feed.closed()).await;
}

#[tokio::test]
async fn a_managed_key_guards_every_route_but_health() {
    let mock = Mock::named("a").await;
    let gateway =
        start_with(Config { keys: Keys::EveryRoute("key".into()), ..config() }, &[&mock]).await;
    let routes = [
        ("POST", "/invocations"),
        ("GET", "/metrics"),
        ("POST", "/sleep"),
        ("OPTIONS", "/v1/models"),
        ("GET", "/health/../v1/models"),
    ];
    for (method, path) in routes {
        assert_eq!(call(&gateway, request(method, path, "")).await.0, 401);
        for wrong in ["", "ke", "kex", "keys"] {
            assert_eq!(call(&gateway, with_key(request(method, path, ""), wrong)).await.0, 401);
        }
    }
    assert!(mock.seen().is_empty());
    assert_eq!(get(&gateway, "/health").await, ok("a"));
    for (method, path) in routes {
        assert_eq!(call(&gateway, with_key(request(method, path, ""), "key")).await.0, 200);
    }
}

#[tokio::test]
async fn the_scripts_keys_guard_what_vllm_guards() {
    let mock = Mock::named("a").await;
    let keys = Keys::LikeVllm(vec!["one".into(), "two".into()]);
    let gateway = start_with(Config { keys, ..config() }, &[&mock]).await;
    assert_eq!(complete(&gateway).await, (401, r#"{"error":"Unauthorized"}"#.into()));
    assert!(mock.seen().is_empty());
    for key in ["one", "two"] {
        assert_eq!(call(&gateway, with_key(request("GET", "/v1/models", ""), key)).await, ok("a"));
    }
    assert_eq!(post(&gateway, "/tokenize", "{}").await, ok("a"));
    assert_eq!(call(&gateway, request("OPTIONS", "/v1/models", "")).await, ok("a"));
}
