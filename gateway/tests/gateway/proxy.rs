//! To a client, the gateway is vLLM.

use slurm_vllm_gateway::{Connector, Gateway, Load, Upstream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::net::{TcpStream, UnixListener};

use crate::support::*;

#[tokio::test]
async fn any_route_passes_unchanged_but_for_connection_headers() {
    let mock = Mock::answering(|_| {
        let mut reply = reply(418, "tea");
        reply.headers_mut().insert("x-request-id", "7".parse().unwrap());
        reply
    })
    .await;
    let gateway = start(&[&mock]).await;
    let mut request = with_key(request("PATCH", "/v9/new%20route?a=1&a=2", "body"), "k");
    request.headers_mut().insert("connection", "x-hop".parse().unwrap());
    request.headers_mut().insert("x-hop", "1".parse().unwrap());

    let response = open(&gateway, request).await.unwrap();

    assert_eq!(response.headers()["x-request-id"], "7");
    assert_eq!(response.headers()["content-length"], "3");
    assert_eq!(read(response).await, (418, "tea".into()));
    let seen = &mock.seen()[0];
    assert_eq!(seen.method(), "PATCH");
    assert_eq!(seen.uri(), "/v9/new%20route?a=1&a=2");
    assert_eq!(seen.body(), "body");
    assert_eq!(seen.headers()["authorization"], "Bearer k");
    assert_eq!(seen.headers()["host"], "test");
    assert!(!seen.headers().contains_key("x-hop"));
}

#[tokio::test]
async fn head_requests_and_http_1_0_work() {
    let mock = Mock::named("five!").await;
    let gateway = start(&[&mock]).await;
    let response = open(&gateway, request("HEAD", "/version", "")).await.unwrap();
    assert_eq!(response.headers()["content-length"], "5");

    let mut text = String::new();
    let mut old = write_raw(&gateway, "GET /version HTTP/1.0\r\n\r\n").await;
    soon(old.read_to_string(&mut text)).await.unwrap();
    assert!(text.starts_with("HTTP/1.0 200") && text.ends_with("five!"), "{text}");
}

#[tokio::test]
async fn each_event_arrives_before_the_next_is_made() {
    let (mock, mut inbox) = Mock::holding().await;
    let gateway = start(&[&mock]).await;
    let response = open(&gateway, request("POST", "/v1/completions", "{}"));
    let feed = inbox.next().await.stream();
    feed.send("data: 1\n\n".into()).unwrap();
    let mut response = response.await.unwrap();
    assert_eq!(next_piece(&mut response).await, "data: 1\n\n");
    feed.send("data: 2\n\n".into()).unwrap();
    assert_eq!(next_piece(&mut response).await, "data: 2\n\n");
    assert!(matches!(gateway.load(0), Load { in_flight: 1, requests: 1, .. }));
    drop(feed);
    assert_eq!(read(response).await, ok(""));
    until(|| gateway.load(0).in_flight == 0).await;
}

#[tokio::test]
async fn a_hang_up_aborts_the_request_before_and_during_the_answer() {
    let (mock, mut inbox) = Mock::holding().await;
    let gateway = start(&[&mock]).await;
    let text = "POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{}";

    let client = write_raw(&gateway, text).await;
    let mut held = inbox.next().await;
    drop(client);
    soon(held.reply.closed()).await;

    let mut client = write_raw(&gateway, text).await;
    let feed = inbox.next().await.stream();
    feed.send("data: 1\n\n".into()).unwrap();
    read_head(&mut client).await;
    drop(client);
    soon(feed.closed()).await;
    until(|| matches!(gateway.load(0), Load { in_flight: 0, requests: 2, .. })).await;
}

async fn open_websocket() -> (Gateway, TcpStream, TcpStream) {
    let (listener, address) = listener().await;
    let gateway = start(&[]).await;
    gateway.admit(0, Upstream::Tcp(address)).await.unwrap();
    let ask = "GET /v1/realtime HTTP/1.1\r\nhost: x\r\nconnection: keep-alive, Upgrade\r\n\
               upgrade: websocket\r\nsec-websocket-key: abc\r\n\r\n";
    let mut client = write_raw(&gateway, ask).await;
    let mut server = soon(listener.accept()).await.unwrap().0;
    let asked = read_head(&mut server).await;
    for header in ["connection: Upgrade", "upgrade: websocket", "sec-websocket-key: abc"] {
        assert!(asked.contains(header), "{asked}");
    }
    let agree = "HTTP/1.1 101 Switching Protocols\r\nconnection: Upgrade\r\n\
                 upgrade: websocket\r\nsec-websocket-accept: def\r\n\r\n!";
    server.write_all(agree.as_bytes()).await.unwrap();
    let agreed = read_head(&mut client).await;
    for part in ["HTTP/1.1 101", "upgrade: websocket", "sec-websocket-accept: def"] {
        assert!(agreed.contains(part), "{agreed}");
    }
    assert_eq!(soon(client.read_u8()).await.unwrap(), b'!');
    (gateway, client, server)
}

#[tokio::test]
async fn a_websocket_carries_bytes_both_ways_until_its_replica_is_removed() {
    let (gateway, mut client, mut server) = open_websocket().await;
    client.write_u32(1).await.unwrap();
    assert_eq!(soon(server.read_u32()).await.unwrap(), 1);
    server.write_u32(2).await.unwrap();
    assert_eq!(soon(client.read_u32()).await.unwrap(), 2);
    assert_eq!(gateway.load(0).in_flight, 1);
    gateway.remove(0);
    assert!(is_closed(&mut client).await);
}

#[tokio::test]
async fn closing_the_gateway_ends_a_websocket() {
    let (gateway, mut client, mut server) = open_websocket().await;
    soon(gateway.close(std::time::Duration::ZERO)).await;
    assert!(is_closed(&mut client).await && is_closed(&mut server).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_chunked_upload_arrives_whole_even_after_a_retry() {
    let dying = Mock::answering(|_| reply(500, DEAD_ENGINE)).await;
    let good = Mock::named("good").await;
    let gateway = start(&[&dying, &good]).await;
    let upload: Vec<u8> = (0..2_000_000u32).flat_map(u32::to_le_bytes).collect();
    let (feed, body) = fed();
    upload.chunks(50_001).for_each(|piece| feed.send(piece.to_vec().into()).unwrap());
    drop(feed);

    let request = request("POST", "/v1/audio/transcriptions", "").map(|_| body);
    assert_eq!(call(&gateway, request).await, ok("good"));
    assert!(dying.seen()[0].body() == &upload && good.seen()[0].body() == &upload);
}

#[tokio::test]
async fn bodies_of_every_size_follow_each_other_on_one_connection() {
    let mock = Mock::answering(|_| reply(200, "")).await;
    let gateway = start(&[&mock]).await;
    let mut client = connect(&gateway).await;
    // The connection's buffer grows to fit, and then takes a whole body at once.
    let sizes = [20_000, 20_000, 20_000, 20_000, 0, 1, 16_384, 70_000, 20_000];
    let bodies: Vec<String> =
        ('a'..).zip(sizes).map(|(c, size)| c.to_string().repeat(size)).collect();
    for body in &bodies {
        let text = format!("POST /x HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        client.write_all(text.as_bytes()).await.unwrap();
        assert!(read_head(&mut client).await.starts_with("HTTP/1.1 200"));
    }
    assert_eq!(mock.seen().iter().map(|seen| seen.body().clone()).collect::<Vec<_>>(), bodies);
}

#[tokio::test]
async fn a_server_may_answer_before_it_has_read_an_upload_and_end_by_closing() {
    let (listener, address) = listener().await;
    let gateway = start(&[]).await;
    gateway.admit(0, Upstream::Tcp(address)).await.unwrap();
    let answer = post(&gateway, "/", &"a".repeat(20_000_000));
    let mut server = soon(listener.accept()).await.unwrap().0;
    read_head(&mut server).await;
    let refusal = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 403 Forbidden\r\n\r\nno";
    server.write_all(refusal.as_bytes()).await.unwrap();
    server.shutdown().await.unwrap();
    assert_eq!(answer.await, (403, "no".into()));
}

#[tokio::test]
async fn its_answer_counts_even_if_the_rest_of_the_upload_cannot_be_sent() {
    let connector = Connector::new(async || {
        let ((requests, mut received), (answers, mut sent)) = (duplex(1024), duplex(1024));
        tokio::spawn(async move {
            received.read_u8().await.unwrap();
            drop(received);
            // The test has one thread, so the gateway's next write fails before the answer comes.
            tokio::task::yield_now().await;
            sent.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\nno").await.unwrap();
        });
        Ok(tokio::io::join(answers, requests))
    });
    let gateway = start(&[]).await;
    gateway.admit(0, Upstream::Connector(connector)).await.unwrap();
    assert_eq!(post(&gateway, "/", &"a".repeat(100_000)).await, (403, "no".into()));
}

#[tokio::test]
async fn expect_continue_is_answered_by_the_gateway() {
    let mock = Mock::named("a").await;
    let gateway = start(&[&mock]).await;
    let head = "POST /x HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n";
    let mut client = write_raw(&gateway, head).await;
    assert!(read_head(&mut client).await.starts_with("HTTP/1.1 100"));
    client.write_all(b"{}").await.unwrap();
    assert!(read_head(&mut client).await.starts_with("HTTP/1.1 200"));
    assert!(!mock.seen()[0].headers().contains_key("expect"));
}

#[tokio::test]
async fn servers_are_reached_over_unix_sockets_and_tunnels() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vllm.sock");
    let unix = UnixListener::bind(&path).unwrap();
    tokio::spawn(async move {
        serve_connection(unix.accept().await.unwrap().0, |_| async { reply(200, "unix") }).await;
    });
    let (agent, address) = listener().await;
    tokio::spawn(async move {
        let mut stream = agent.accept().await.unwrap().0;
        stream.write_all(b"+").await.unwrap();
        serve_connection(stream, |_| async { reply(200, "tunnel") }).await;
    });
    let gateway = start(&[]).await;
    gateway.admit(0, Upstream::Unix(slurm_vllm_gateway::SocketFile::new(path))).await.unwrap();
    gateway.admit(1, tunnel(address)).await.unwrap();

    // Each server takes one connection only, so the second round shows that they are kept.
    for name in ["unix", "tunnel", "unix", "tunnel"] {
        assert_eq!(complete(&gateway).await, ok(name));
    }
}

#[tokio::test]
async fn metrics_are_merged_and_labelled_without_waiting_for_a_stuck_replica() {
    let a =
        Mock::named("# HELP up Up.\n# TYPE up gauge\nup 1.0\n# TYPE n counter\nn{e=\"0\"} 2.0\n")
            .await;
    let b =
        Mock::named("# HELP up Up.\n# TYPE up gauge\nup 3.0\n# TYPE n counter\nn{e=\"0\"} 4.0\n")
            .await;
    let (stuck, _inbox) = Mock::holding().await;
    let gateway = start(&[&a, &b, &stuck]).await;
    let mut scrape = request("GET", "/metrics", "");
    scrape.headers_mut().insert("accept-encoding", "gzip".parse().unwrap());

    let expected = r#"# HELP up Up.
# TYPE up gauge
up{replica="0"} 1.0
up{replica="1"} 3.0
# TYPE n counter
n{replica="0",e="0"} 2.0
n{replica="1",e="0"} 4.0
# HELP slurm_vllm_replica_up Whether the replica answered this scrape.
# TYPE slurm_vllm_replica_up gauge
slurm_vllm_replica_up{replica="0"} 1
slurm_vllm_replica_up{replica="1"} 1
slurm_vllm_replica_up{replica="2"} 0
# HELP slurm_vllm_requests_waiting Requests that wait in the gateway.
# TYPE slurm_vllm_requests_waiting gauge
slurm_vllm_requests_waiting 0
"#;
    assert_eq!(call(&gateway, scrape).await, ok(expected));
    assert!(!a.seen()[0].headers().contains_key("accept-encoding"));
    assert_eq!(get(&gateway, "/health").await.0, 200);
    assert_eq!(gateway.load(0), Load::default());
}
