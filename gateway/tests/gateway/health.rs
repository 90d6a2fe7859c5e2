//! The stall watch's traffic. Its timing is tested without a clock, beside its state machine.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use slurm_vllm_gateway::Load;
use slurm_vllm_gateway::health::{Observation, until_stalled};
use slurm_vllm_gateway::probe::Test;

use crate::probe::{MODELS, TOKEN, target};
use crate::support::*;

const LIMIT: Duration = Duration::from_millis(600);

fn load(in_flight: u64) -> Load {
    Load { in_flight, ..Load::default() }
}

fn page(running: u64, tokens: u64) -> Reply {
    reply(
        200,
        format!("vllm:num_requests_running {running}\nvllm:generation_tokens_total {tokens}\n"),
    )
}

/// Watches for three times the limit, and returns whether a test request was sent.
async fn left_alone(mock: Mock, in_flight: u64) -> bool {
    let samples = || mock.uris().iter().filter(|uri| *uri == "/metrics?slurm-vllm-watch").count();
    tokio::select! {
        stall = until_stalled(target(&mock), Test::Token, LIMIT, || load(in_flight), drop) => panic!("{stall:?}"),
        () = until(|| samples() > 12) => mock.uris().iter().any(|uri| uri.starts_with("/v1/")),
    }
}

#[tokio::test]
async fn idle_busy_sleeping_and_paused_servers_are_neither_ended_nor_probed() {
    let tokens = AtomicU64::new(0);
    let resting = async |question: &'static str| {
        Mock::answering(move |request| match request.uri().path() {
            "/metrics" => page(3, 5),
            "/v1/models" => reply(200, MODELS),
            path => reply(200, format!("{{\"{}\": {}}}", &path[1..], path == question)),
        })
        .await
    };
    let idle = Mock::answering(|_| page(0, 5)).await;
    let busy = Mock::answering(move |_| page(99, tokens.fetch_add(1, Relaxed))).await;
    let probed = tokio::join!(
        left_alone(idle, 0),
        left_alone(busy, 99),
        left_alone(resting("/is_sleeping").await, 3),
        left_alone(resting("/is_paused").await, 3),
    );
    assert_eq!(probed, (false, false, false, false));
}

#[tokio::test]
async fn sleep_and_pause_are_reported_when_they_change_even_without_counters() {
    for question in ["/is_sleeping", "/is_paused"] {
        let asked = AtomicU64::new(0);
        let mock = Mock::answering(move |request| match request.uri().path() {
            path if path == question => {
                let resting = (2..5).contains(&asked.fetch_add(1, Relaxed));
                reply(200, format!("{{\"{}\": {resting}}}", &path[1..]))
            }
            _ => reply(404, "{}"),
        })
        .await;
        let times = |path| mock.uris().iter().filter(|uri| uri.starts_with(path)).count();
        let mut changes = Vec::new();
        let report = |report| {
            if let Observation::Sleeping(now) = report {
                changes.push(now);
            }
        };
        tokio::select! {
            stall = until_stalled(target(&mock), Test::Token, LIMIT, Load::default, report) => panic!("{stall:?}"),
            () = until(|| times(question) > 7) => {}
        }
        assert_eq!(changes, [true, false]);
        assert_eq!(times("/is_"), times(question) + 1, "a missing route is asked for once");
    }
}

#[tokio::test]
async fn a_server_without_counters_is_cleared_by_a_token() {
    assert!(left_alone(crate::probe::serving("/v1/completions", TOKEN).await, 1).await);
}

#[tokio::test]
async fn a_hung_engine_is_suspected_cleared_when_it_moves_and_at_last_given_up() {
    let tokens = Arc::new(AtomicU64::new(5));
    let shown = tokens.clone();
    let mock = Mock::with(move |request| {
        let page = page(1, shown.load(Relaxed));
        let is_metrics = request.uri().path() == "/metrics";
        async move { if is_metrics { page } else { std::future::pending().await } }
    })
    .await;
    let (mut marks, mut latest) = (Vec::new(), Vec::new());
    let report = |report| match report {
        Observation::Counters(counters) => latest = counters,
        mark => {
            tokens.store(6, Relaxed);
            marks.push(mark);
        }
    };
    let stall = soon(until_stalled(target(&mock), Test::Token, LIMIT, Load::default, report)).await;
    assert!(stall.reason.contains("no token"), "{stall:?}");
    assert_eq!(marks, [Observation::Suspect, Observation::Recovered, Observation::Suspect]);
    assert_eq!(latest[0].generated_tokens, 6);
}

#[tokio::test]
async fn a_frozen_http_server_is_stalled() {
    let (frozen, _inbox) = Mock::holding().await;
    let stall = soon(until_stalled(target(&frozen), Test::Token, LIMIT, Load::default, drop)).await;
    assert!(stall.reason.contains("has not answered"), "{stall:?}");
}

#[tokio::test]
async fn a_server_that_takes_no_test_request_is_cleared_by_its_health() {
    let mock = Mock::answering(|_| page(0, 5)).await;
    let times = |path| mock.uris().iter().filter(|uri| uri.starts_with(path)).count();
    tokio::select! {
        stall = until_stalled(target(&mock), Test::Health, LIMIT, || load(1), drop) => panic!("{stall:?}"),
        () = until(|| times("/metrics") > 12) => assert_eq!(times("/v1/"), 0),
    }
}
