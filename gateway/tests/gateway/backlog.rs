//! What no replica can start yet waits in the gateway.

use std::time::Duration;

use slurm_vllm_gateway::{Config, Gateway, Limits, Server};

use crate::support::*;

/// It runs one request, and so is given two. Its `/metrics` has no gauges.
async fn admit_small(gateway: &Gateway, replica: usize) -> (Mock, Inbox) {
    let (mock, inbox) =
        Mock::holding_but(|request| (request.uri().path() == "/metrics").then(|| reply(200, "")))
            .await;
    let server = Server { batch: Some(1), ..mock.upstream().into() };
    gateway.admit(replica, server).await.unwrap();
    (mock, inbox)
}

#[tokio::test]
async fn a_late_replica_takes_its_share_of_a_backlog_in_order() {
    let gateway = start(&[]).await;
    let (_first, mut early) = admit_small(&gateway, 0).await;
    let mut answers = Vec::new();
    for number in 0..6 {
        answers.push(post(&gateway, "/v1/completions", &number.to_string()));
        until(|| gateway.load(0).in_flight + gateway.waiting() as u64 > number).await;
    }
    assert_eq!(gateway.waiting(), 4);
    let running = [early.next().await, early.next().await];
    let (listing, asked) = (get(&gateway, "/v1/models"), early.next().await);
    asked.answer(200, "no wait");
    assert_eq!(listing.await, ok("no wait"));

    let (_second, mut late) = admit_small(&gateway, 1).await;
    let mut taken = [late.next().await, late.next().await];
    taken.sort_by_key(|held| held.request.body().clone());
    assert_eq!([taken[0].request.body(), taken[1].request.body()], ["2", "3"]);
    for (held, next) in taken.into_iter().zip(["4", "5"]) {
        held.answer(200, "late");
        let following = late.next().await;
        assert_eq!(following.request.body(), next);
        answers.push(post(&gateway, "/v1/completions", "more"));
        std::mem::forget(following);
    }
    running.into_iter().for_each(|held| held.answer(200, "early"));
    for (answer, expected) in answers.into_iter().zip(["early", "early", "late", "late"]) {
        assert_eq!(answer.await, ok(expected));
    }
}

#[tokio::test]
async fn a_client_that_hangs_up_leaves_the_backlog() {
    let gateway = start(&[]).await;
    let (_mock, mut inbox) = admit_small(&gateway, 0).await;
    let _running =
        [(complete(&gateway), inbox.next().await), (complete(&gateway), inbox.next().await)];
    let client = write_raw(&gateway, "POST /v1/completions HTTP/1.1\r\nhost: x\r\n\r\n").await;
    until(|| gateway.waiting() == 1).await;
    assert!(get(&gateway, "/metrics").await.1.contains("slurm_vllm_requests_waiting 1"));
    drop(client);
    until(|| gateway.waiting() == 0).await;
}

#[tokio::test]
async fn requests_wait_for_a_restart_but_not_for_a_replica_that_has_retired() {
    let (a, gateway) = (Mock::named("a").await, start(&[]).await);
    gateway.expect(0);
    gateway.admit(0, a.upstream()).await.unwrap();
    gateway.remove(0);
    let answer = complete(&gateway);
    until(|| gateway.waiting() == 1).await;
    assert_eq!(get(&gateway, "/health").await.0, 503);
    gateway.admit(0, a.upstream()).await.unwrap();
    assert_eq!(answer.await, ok("a"));

    gateway.remove(0);
    let answer = complete(&gateway);
    until(|| gateway.waiting() == 1).await;
    gateway.retire(0);
    assert_eq!(answer.await.0, 503);
}

#[tokio::test]
async fn the_wait_through_an_outage_has_a_limit() {
    let limits = Limits { outage_time: Duration::from_millis(10), ..Limits::default() };
    let gateway = start_with(Config { limits, ..config() }, &[&Mock::named("a").await]).await;
    gateway.remove(0);
    gateway.expect(0);
    assert_eq!(complete(&gateway).await.0, 503);
}

#[tokio::test]
async fn a_pause_reaches_the_requests_that_waited_in_the_gateway() {
    let gateway = start(&[]).await;
    let (_mock, mut inbox) = admit_small(&gateway, 0).await;
    let answers: Vec<_> = (0..5).map(|_| complete(&gateway)).collect();
    until(|| gateway.waiting() == 3).await;
    let mut held = vec![inbox.next().await, inbox.next().await];
    let pause = post(&gateway, "/pause", "");
    for _ in 0..3 {
        held.push(inbox.next().await);
    }
    held.into_iter().for_each(|request| request.answer(200, "aborted"));
    inbox.next().await.answer(200, "paused");
    assert_eq!(pause.await, ok("paused"));
    for answer in answers {
        assert_eq!(answer.await, ok("aborted"));
    }
}
