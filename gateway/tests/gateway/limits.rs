//! Refusals past the stated limits.

use std::time::Duration;

use slurm_vllm_gateway::{Config, Gateway, Limits};

use crate::support::*;

async fn limited(limits: Limits, mock: &Mock) -> Gateway {
    start_with(Config { limits, ..config() }, &[mock]).await
}

#[tokio::test]
async fn headers_over_the_limit_get_431() {
    let mock = Mock::named("a").await;
    let gateway = limited(Limits { header_bytes: 10_000, ..Limits::default() }, &mock).await;
    for (bytes, status) in [(9_900, "200"), (10_100, "431")] {
        let text = format!("GET / HTTP/1.1\r\nhost: x\r\nx: {}\r\n\r\n", "a".repeat(bytes));
        assert_eq!(&read_head(&mut write_raw(&gateway, &text).await).await[9..12], status);
    }
}

#[tokio::test]
async fn an_answer_may_have_a_body_of_any_length_but_long_headers_get_502() {
    for (header_bytes, status) in [(6000, 200), (6200, 502)] {
        let mock = Mock::answering(move |_| {
            let mut reply = reply(200, "a".repeat(1_000_000));
            reply.headers_mut().insert("x", "a".repeat(header_bytes).parse().unwrap());
            reply
        })
        .await;
        let (answered, body) = complete(&start(&[&mock, &mock]).await).await;
        assert_eq!((answered, body.len() == 1_000_000), (status, status == 200));
        assert_eq!(mock.seen().len(), 1);
    }
}

#[tokio::test]
async fn a_body_over_the_limit_gets_413_without_being_awaited() {
    let mock = Mock::named("a").await;
    let gateway = limited(Limits { body_bytes: 1000, ..Limits::default() }, &mock).await;
    let announced = "POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 1001\r\n\r\n".to_owned();
    let endless = format!(
        "POST / HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n3e9\r\n{}\r\n",
        "a".repeat(1001)
    );
    let sent_before_reading = format!(
        "POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 20000000\r\n\r\n{}",
        "a".repeat(20_000_000)
    );
    for text in [announced, endless, sent_before_reading] {
        assert!(read_head(&mut write_raw(&gateway, &text).await).await.starts_with("HTTP/1.1 413"));
    }
    assert!(mock.seen().is_empty());
    assert_eq!(post(&gateway, "/", &"a".repeat(1000)).await, ok("a"));
}

#[tokio::test]
async fn bodies_fill_memory_then_disk_and_are_then_refused_until_there_is_room() {
    let (mock, mut inbox) = Mock::holding().await;
    let limits = Limits { body_memory_bytes: 1000, body_disk_bytes: 1000, ..Limits::default() };
    let gateway = limited(limits, &mock).await;
    let body = "a".repeat(800);
    for _ in 0..2 {
        let in_memory = (post(&gateway, "/", &body), inbox.next().await);
        let on_disk = (post(&gateway, "/", &body), inbox.next().await);
        assert_eq!(post(&gateway, "/", &body).await.0, 503);
        for (answer, held) in [in_memory, on_disk] {
            assert_eq!(held.request.body(), &body);
            held.answer(200, "a");
            assert_eq!(answer.await, ok("a"));
        }
    }
}

#[tokio::test]
async fn connections_over_the_limit_wait_and_none_is_kept_idle_meanwhile() {
    let mock = Mock::named("a").await;
    let gateway = limited(Limits { connections: 2, ..Limits::default() }, &mock).await;
    let mut clients = Vec::new();
    for _ in 0..20 {
        clients.push(write_raw(&gateway, "GET / HTTP/1.1\r\nhost: x\r\n\r\n").await);
    }
    for client in &mut clients {
        assert!(read_head(client).await.starts_with("HTTP/1.1 200"));
    }
}

#[tokio::test]
async fn a_client_that_stops_sending_is_dropped_but_a_slow_answer_is_not() {
    let (mock, mut inbox) = Mock::holding().await;
    let gateway =
        limited(Limits { read_timeout: Duration::from_millis(500), ..Limits::default() }, &mock)
            .await;
    let (answer, held) = (complete(&gateway), inbox.next().await);
    let mut in_headers = write_raw(&gateway, "GET / HTTP/1.1\r\nho").await;
    let mut in_body =
        write_raw(&gateway, "POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{").await;
    assert!(is_closed(&mut in_headers).await);
    assert!(read_head(&mut in_body).await.starts_with("HTTP/1.1 408"));
    held.answer(200, "slow");
    assert_eq!(answer.await, ok("slow"));
}

#[tokio::test]
async fn what_is_not_a_request_for_vllm_is_refused() {
    let mock = Mock::named("a").await;
    let gateway = start(&[&mock]).await;
    let connect = format!("CONNECT {} HTTP/1.1\r\n\r\n", mock.address);
    for (text, status) in [("not http\r\n\r\n", "400"), (&connect, "405")] {
        assert_eq!(&read_head(&mut write_raw(&gateway, text).await).await[9..12], status);
    }
    assert!(mock.seen().is_empty());
}
