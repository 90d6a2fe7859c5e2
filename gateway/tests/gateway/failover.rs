//! What clients see when a replica dies.

use std::time::Duration;

use futures_util::FutureExt;
use http_body_util::BodyExt;
use slurm_vllm_gateway::{Config, Limits, Upstream};
use tokio::io::AsyncWriteExt;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn killing_a_replica_loses_none_of_its_requests() {
    let (doomed, mut inbox) = Mock::holding().await;
    let gateway = start(&[&doomed]).await;
    let answers: Vec<_> =
        (0..64).map(|n| post(&gateway, "/v1/completions", &n.to_string())).collect();
    for _ in &answers {
        inbox.next().await;
    }
    let echo = Mock::answering(|request| reply(200, request.body().clone())).await;
    gateway.admit(1, echo.upstream()).await.unwrap();
    drop(doomed);
    for (n, answer) in answers.into_iter().enumerate() {
        assert_eq!(answer.await, ok(&n.to_string()));
    }
}

#[tokio::test]
async fn removing_a_frozen_replica_moves_requests_that_have_headers_at_most() {
    let (frozen, mut inbox) = Mock::holding().await;
    let gateway = start(&[&frozen]).await;
    let answers = [complete(&gateway), complete(&gateway)];
    let mut silent = inbox.next().await;
    let headers_only = inbox.next().await.stream();
    let good = Mock::named("good").await;
    gateway.admit(1, good.upstream()).await.unwrap();
    assert_eq!(complete(&gateway).await, ok("good"));

    gateway.remove(0);

    for answer in answers {
        assert_eq!(answer.await, ok("good"));
    }
    soon(silent.reply.closed()).await;
    soon(headers_only.closed()).await;
    assert_eq!(gateway.load(0).in_flight, 0);
}

#[tokio::test]
async fn replicas_that_refuse_connections_do_not_use_up_the_attempts() {
    let gateway = start(&[]).await;
    let (_socket, closed) = closed_port();
    for replica in 0..8 {
        gateway.admit(replica, Upstream::Tcp(closed)).await.unwrap();
    }
    let good = Mock::named("good").await;
    gateway.admit(8, good.upstream()).await.unwrap();
    assert_eq!(complete(&gateway).await, ok("good"));
    gateway.remove(8);
    let (status, body) = complete(&gateway).await;
    assert!(status == 503 && body.contains("cannot connect"), "{body}");
}

#[tokio::test]
async fn tunnels_to_dead_servers_do_not_use_up_the_attempts() {
    let gateway = start(&[]).await;
    let (agent, address) = listener().await;
    tokio::spawn(async move { while agent.accept().await.is_ok() {} });
    for replica in 0..8 {
        gateway.admit(replica, tunnel(address)).await.unwrap();
    }
    let good = Mock::named("good").await;
    gateway.admit(8, good.upstream()).await.unwrap();
    assert_eq!(complete(&gateway).await, ok("good"));
}

#[tokio::test]
async fn a_connection_that_the_server_closes_as_it_is_reused_costs_nothing() {
    let (listener, address) = listener().await;
    let gateway = start(&[]).await;
    gateway.admit(0, Upstream::Tcp(address)).await.unwrap();
    let first = get(&gateway, "/1");
    let mut kept = soon(listener.accept()).await.unwrap().0;
    read_head(&mut kept).await;
    kept.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n1").await.unwrap();
    assert_eq!(first.await, ok("1"));

    let second = get(&gateway, "/2");
    assert!(read_head(&mut kept).await.starts_with("GET /2"));
    drop(kept);
    let fresh = soon(listener.accept()).await.unwrap().0;
    tokio::spawn(serve_connection(fresh, |_| async { reply(200, "2") }));
    assert_eq!(second.await, ok("2"));
}

#[tokio::test]
async fn the_answers_of_a_dying_engine_are_not_passed_on() {
    let answers: [fn(&Seen) -> Reply; 4] = [
        |_| reply(500, DEAD_ENGINE),
        |_| reply(500, ""),
        |_| reply(500, "Internal Server Error"),
        |_| {
            let (feed, reply) = events();
            feed.send(format!("data: {DEAD_ENGINE}\n\n").into()).unwrap();
            reply
        },
    ];
    for answer in answers {
        let (dying, good) = (Mock::answering(answer).await, Mock::named("good").await);
        let gateway = start(&[&dying, &good]).await;
        assert_eq!(complete(&gateway).await, ok("good"));
        assert_eq!(dying.seen().len(), 1);
    }
}

#[tokio::test]
async fn health_is_good_while_any_replica_is() {
    let (dying, good) = (Mock::answering(|_| reply(503, "")).await, Mock::named("").await);
    let gateway = start(&[&dying, &good]).await;
    assert_eq!(get(&gateway, "/health").await.0, 200);
    gateway.remove(1);
    assert_eq!(get(&gateway, "/health").await.0, 503);
}

#[tokio::test]
async fn a_requests_own_error_and_output_that_quotes_a_crash_are_passed_on() {
    for (status, body) in [(400, "bad"), (501, "not for this model"), (200, DEAD_ENGINE)] {
        let first = Mock::answering(move |_| reply(status, body)).await;
        let second = Mock::named("second").await;
        assert_eq!(complete(&start(&[&first, &second]).await).await, (status, body.into()));
    }
}

#[tokio::test]
async fn a_request_that_kills_two_servers_is_refused_however_often_it_is_sent() {
    let mock = Mock::answering(|request| match request.body().as_ref() {
        b"poison" => reply(500, DEAD_ENGINE),
        _ => reply(200, "fine"),
    })
    .await;
    let gateway = start(&[&mock; 6]).await;
    for _ in 0..3 {
        let (status, body) = post(&gateway, "/v1/completions", "poison").await;
        assert!(status == 422 && body.contains("two servers have died"), "{body}");
    }
    assert_eq!(mock.seen().len(), 2);
    assert_eq!(complete(&gateway).await, ok("fine"));
}

#[tokio::test]
async fn so_is_a_stream_that_kills_two_after_its_first_token() {
    let (mock, mut inbox) = Mock::holding().await;
    let gateway = start(&[&mock; 6]).await;
    // One that ends well between two deaths is acquitted.
    for kills in [true, false, true, true] {
        let response = open(&gateway, request("POST", "/v1/completions", "{}"));
        let feed = inbox.next().await.stream();
        feed.send("data: 1\n\n".into()).unwrap();
        let mut response = response.await.unwrap();
        next_piece(&mut response).await;
        feed.send(format!("data: {}\n\n", if kills { DEAD_ENGINE } else { "2" }).into()).unwrap();
        drop(feed);
        read(response).await;
    }
    assert_eq!(complete(&gateway).await.0, 422);
}

#[tokio::test]
async fn a_request_that_was_served_after_one_death_outlives_the_next() {
    let good = Mock::named("good").await;
    let gateway = start(&[]).await;
    for _ in 0..3 {
        let (doomed, mut inbox) = Mock::holding().await;
        gateway.remove(1);
        gateway.admit(0, doomed.upstream()).await.unwrap();
        let (answer, held) = (complete(&gateway), inbox.next().await);
        gateway.admit(1, good.upstream()).await.unwrap();
        held.answer(500, DEAD_ENGINE);
        assert_eq!(answer.await, ok("good"));
    }
}

#[tokio::test]
async fn an_error_that_three_replicas_give_is_the_requests_own() {
    let error = r#"{"error":{"message":"grammar"}}"#;
    let mock = Mock::answering(move |_| reply(500, error)).await;
    let limits = Limits { failing_time: Duration::ZERO, ..Limits::default() };
    let gateway = start_with(Config { limits, ..config() }, &[&mock; 4]).await;
    for _ in 0..10 {
        assert_eq!(complete(&gateway).await, (500, error.into()));
    }
    assert_eq!(mock.seen().len(), 30);
    assert!((0..4).all(|replica| gateway.until_stale(replica).now_or_never().is_none()));
}

#[tokio::test]
async fn a_replica_that_fails_what_others_serve_loses_nothing_and_is_taken_out() {
    let (sick, good) = (Mock::answering(|_| reply(500, "{}")).await, Mock::named("good").await);
    let limits = Limits { failing_time: Duration::ZERO, ..Limits::default() };
    let gateway = start_with(Config { limits, ..config() }, &[&sick, &good]).await;
    for _ in 0..20 {
        assert_eq!(complete(&gateway).await, ok("good"));
    }
    assert_eq!(sick.seen().len(), 3);
    assert!(soon(gateway.until_stale(0)).await.contains("answers 500"));
}

#[tokio::test]
async fn a_request_leaves_a_suspect_but_only_once() {
    let ((first, mut inbox), (second, mut other)) = (Mock::holding().await, Mock::holding().await);
    let gateway = start(&[&first, &second]).await;
    let (answer, mut left) = (complete(&gateway), inbox.next().await);
    gateway.set_suspect(0, true);
    soon(left.reply.closed()).await;
    let moved = other.next().await;
    gateway.set_suspect(0, false);
    gateway.set_suspect(1, true);
    let (health, asked) = (get(&gateway, "/health"), inbox.next().await);
    assert_eq!(asked.request.uri(), "/health");
    asked.answer(200, "");
    moved.answer(200, "slow");
    assert_eq!([health.await, answer.await], [ok(""), ok("slow")]);
}

#[tokio::test]
async fn a_death_in_mid_stream_gives_an_error_event_and_a_broken_body() {
    for (killed, sent, separator) in [(true, "data: 1\n\n", ""), (false, "data: {\"ha", "\n\n")] {
        let (mock, mut inbox) = Mock::holding().await;
        let spare = Mock::named("spare").await;
        let gateway = start(&[&mock, &spare]).await;
        let response = open(&gateway, request("POST", "/v1/completions", "{}"));
        let feed = inbox.next().await.stream();
        feed.send(sent.into()).unwrap();
        let mut response = response.await.unwrap();
        assert_eq!(next_piece(&mut response).await, sent);

        if killed {
            drop(mock)
        } else {
            gateway.remove(0)
        }

        let event = next_piece(&mut response).await;
        let json = event.strip_prefix(format!("{separator}data: ").as_bytes()).unwrap();
        assert!(json.ends_with(b"\n\n"));
        assert_eq!(
            serde_json::from_slice::<serde_json::Value>(json).unwrap()["error"]["code"],
            502
        );
        assert!(soon(response.frame()).await.unwrap().is_err());
        assert!(spare.seen().is_empty());
    }
}
