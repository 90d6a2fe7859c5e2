//! Replicas that are started on demand, and that drain.

use std::time::Duration;

use slurm_vllm_gateway::{Config, Gateway, Keys, Limits};

use crate::support::*;

fn on_standby(config: Config) -> Gateway {
    let gateway = Gateway::bind(config).unwrap();
    gateway.start_on_demand(&["chat".into()], None);
    gateway.listen().unwrap();
    gateway
}

#[tokio::test]
async fn only_a_request_for_output_with_the_key_waits_for_a_replica() {
    let gateway = on_standby(Config { keys: Keys::LikeVllm(vec!["k".into()]), ..config() });
    let send = |method, uri| open(&gateway, with_key(request(method, uri, ""), "k"));
    assert_eq!(get(&gateway, "/health").await.0, 200);
    assert!(read(send("GET", "/v1/models").await.unwrap()).await.1.contains(r#""id":"chat""#));
    assert_eq!(send("GET", "/version").await.unwrap().status(), 503);
    // vLLM asks for no key on this route.
    assert_eq!(post(&gateway, "/tokenize", "").await.0, 503);
    assert_eq!(gateway.waiting(), 0);

    let answer = send("POST", "/v1/completions");
    until(|| gateway.waiting() == 1).await;
    let mock = Mock::named("a").await;
    gateway.admit(0, mock.upstream()).await.unwrap();
    assert_eq!(read(answer.await.unwrap()).await, ok("a"));
}

#[tokio::test]
async fn a_request_that_no_replica_comes_for_is_told_to_try_again() {
    let limits = Limits { outage_time: Duration::from_millis(50), ..Limits::default() };
    let gateway = on_standby(Config { limits, ..config() });
    let answer = open(&gateway, request("POST", "/v1/completions", "")).await.unwrap();
    assert!(answer.status() == 503 && answer.headers().contains_key("retry-after"));
}

#[tokio::test]
async fn a_draining_replica_finishes_its_requests_and_new_ones_wait_for_its_successor() {
    let is_listing = |seen: &Seen| (seen.method() == "GET").then(|| reply(200, "{}"));
    let (gateway, (old, mut inbox)) = (on_standby(config()), Mock::holding_but(is_listing).await);
    gateway.admit(0, old.upstream()).await.unwrap();
    let (early, held) = (complete(&gateway), inbox.next().await);
    gateway.drain(0);
    let late = complete(&gateway);
    until(|| gateway.waiting() == 1).await;
    held.answer(200, "old");
    assert_eq!(early.await, ok("old"));
    until(|| gateway.load(0).in_flight == 0).await;
    let new = Mock::named("new").await;
    gateway.admit(1, new.upstream()).await.unwrap();
    assert_eq!(late.await, ok("new"));
}
