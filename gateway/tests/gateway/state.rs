//! Calls that change a server's state.

use slurm_vllm_gateway::{Config, Error, Gateway, Keys, Upstream};

use crate::support::*;

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";
const RPC: &str = "/collective_rpc";
const RELOAD: &str = r#"{"method":"reload_weights"}"#;
const X: &str = r#"{"lora_name":"x","lora_path":"/x"}"#;
const Y: &str = r#"{"lora_name":"y","lora_path":"/y"}"#;

async fn replayed(gateway: &Gateway) -> Mock {
    let late = Mock::named("late").await;
    soon(gateway.admit(9, late.upstream())).await.unwrap();
    gateway.remove(9);
    late
}

#[tokio::test]
async fn every_replica_gets_each_change_once_even_a_suspect() {
    let (a, b) = (Mock::named("ok").await, Mock::named("ok").await);
    let gateway = start(&[&a, &b]).await;
    gateway.set_suspect(1, true);
    let changes = [
        LOAD,
        UNLOAD,
        "/sleep?level=2",
        "/wake_up",
        "/%70ause",
        "/resume",
        "/reset_prefix_cache",
        "/reset_mm_cache",
        "/start_profile",
        "/collective_rpc",
        "/update_weights",
    ];
    for uri in changes {
        assert_eq!(post(&gateway, uri, X).await, ok("ok"));
    }
    assert_eq!(a.uris(), changes);
    assert_eq!(b.uris(), changes);
}

#[tokio::test]
async fn a_new_replica_gets_what_still_holds_with_the_callers_key() {
    let a = Mock::named("ok").await;
    let gateway =
        start_with(Config { keys: Keys::LikeVllm(vec!["k".into()]), ..config() }, &[&a]).await;
    let changes = [
        (LOAD, X),
        (LOAD, Y),
        (LOAD, Y),
        (UNLOAD, X),
        ("/pause", ""),
        ("/resume", ""),
        ("/reset_prefix_cache", ""),
        ("/sleep?level=2", ""),
        ("/wake_up", ""),
        (RPC, RELOAD),
        ("/sleep?level=1", ""),
        ("/wake_up?tags=weights", ""),
    ];
    for (uri, body) in changes {
        assert_eq!(call(&gateway, with_key(request("POST", uri, body), "k")).await.0, 200);
    }
    let late = replayed(&gateway).await;
    assert_eq!(late.uris(), [RPC, LOAD, "/sleep?level=1", "/wake_up?tags=weights"]);
    assert_eq!(late.seen()[1].body(), Y);
    assert_eq!(late.seen()[1].headers()["authorization"], "Bearer k");

    post(&gateway, "/wake_up?tags=kv_cache", "").await;
    assert_eq!(replayed(&gateway).await.uris(), [RPC, LOAD]);
}

#[tokio::test]
async fn refused_calls_are_not_recorded_and_count_against_nobody() {
    let a = Mock::answering(|_| reply(401, "no")).await;
    let gateway =
        start_with(Config { keys: Keys::LikeVllm(vec!["k".into()]), ..config() }, &[&a, &a]).await;
    assert_eq!(post(&gateway, LOAD, X).await.0, 401);
    assert_eq!(post(&gateway, "/update_weights", "{}").await, (401, "no".into()));
    assert!(replayed(&gateway).await.seen().is_empty());
    for _ in 0..2 {
        assert_eq!(post(&gateway, "/v2/rerank", "{}").await.0, 401);
    }
    assert_eq!((gateway.load(0).requests, gateway.load(1).requests), (1, 1));
}

#[tokio::test]
async fn no_replica_is_admitted_after_a_weight_update() {
    for uri in ["/update_weights", "/collective_rpc"] {
        let (a, late) = (Mock::named("a").await, Mock::named("late").await);
        let gateway = start(&[&a]).await;
        post(&gateway, uri, r#"{"method":"update_weight"}"#).await;
        let refused = gateway.admit(1, late.upstream()).await;
        assert!(matches!(refused, Err(Error::CannotReplay { call }) if call == uri));
        assert_eq!([complete(&gateway).await, complete(&gateway).await], [ok("a"), ok("a")]);
    }
}

#[tokio::test]
async fn a_replica_serves_nothing_during_its_replay_or_after_a_failed_one() {
    let a = Mock::named("a").await;
    let gateway = start(&[&a]).await;
    post(&gateway, LOAD, X).await;
    let (late, mut inbox) = Mock::holding().await;
    let served_by_a = async || {
        assert_eq!([complete(&gateway).await, complete(&gateway).await], [ok("a"), ok("a")])
    };

    let (admitted, ()) = tokio::join!(gateway.admit(1, late.upstream()), async {
        let held = inbox.next().await;
        served_by_a().await;
        held.answer(404, "no such path");
    });
    assert!(admitted.unwrap_err().to_string().contains("404 no such path"));
    served_by_a().await;

    let (admitted, ()) = tokio::join!(soon(gateway.admit(1, late.upstream())), async {
        inbox.next().await;
        gateway.remove(1);
    });
    assert!(matches!(admitted, Err(Error::Removed)));
}

#[tokio::test]
async fn a_change_outlives_its_client_and_reaches_a_replica_admitted_meanwhile() {
    let (a, mut inbox) = Mock::holding().await;
    let gateway = start(&[&a]).await;
    let mut client = write_raw(&gateway, "POST /sleep HTTP/1.1\r\nhost: x\r\n\r\n").await;
    let held = inbox.next().await;
    assert_eq!(held.request.uri(), "/sleep");
    tokio::io::AsyncWriteExt::shutdown(&mut client).await.unwrap();
    assert!(is_closed(&mut client).await);
    let (late, ()) = tokio::join!(replayed(&gateway), async {
        let abort = post(&gateway, "/abort_requests", "");
        inbox.next().await.answer(200, "");
        assert_eq!(abort.await.0, 200);
        held.answer(200, "");
    });
    assert_eq!(late.uris(), ["/sleep"]);
}

#[tokio::test]
async fn a_replica_that_misses_a_change_is_taken_out_and_reported() {
    let a = Mock::named("a").await;
    let gateway = start(&[&a]).await;
    let (_socket, closed) = closed_port();
    gateway.admit(1, Upstream::Tcp(closed)).await.unwrap();
    assert_eq!(post(&gateway, LOAD, X).await, ok("a"));
    assert!(soon(gateway.until_stale(1)).await.contains(LOAD));
    assert!(!get(&gateway, "/metrics").await.1.contains("replica=\"1\""));
}

#[tokio::test]
async fn an_adapter_that_only_some_can_load_is_unloaded_again() {
    let (a, b) = (Mock::named("ok").await, Mock::answering(|_| reply(404, "no such path")).await);
    let gateway = start(&[&a, &b]).await;
    let (status, body) = post(&gateway, LOAD, X).await;
    assert!(status == 502 && body.contains("replica 1 answered 404 no such path"), "{body}");
    assert_eq!(a.uris(), [LOAD, UNLOAD]);
    assert_eq!(a.seen()[1].body(), r#"{"lora_name":"x"}"#);
    assert!(replayed(&gateway).await.seen().is_empty());
}

#[tokio::test]
async fn a_cache_reset_is_only_as_good_as_the_worst_replicas() {
    let (a, b) =
        (Mock::named(r#"{"success":true}"#).await, Mock::named(r#"{"success":false}"#).await);
    let gateway = start(&[&a, &b]).await;
    assert_eq!(post(&gateway, "/reset_prefix_cache", "").await, ok(r#"{"success":false}"#));
}

#[tokio::test]
async fn a_reload_after_a_deep_sleep_is_repeated_after_that_sleep() {
    let a = Mock::named("ok").await;
    let gateway = start(&[&a]).await;
    for (uri, body) in [("/sleep?level=2", ""), ("/wake_up?tags=weights", ""), (RPC, RELOAD)] {
        post(&gateway, uri, body).await;
    }
    let uris = replayed(&gateway).await.uris();
    assert_eq!(uris, [RPC, "/sleep?level=2", "/wake_up?tags=weights", RPC]);
}

#[tokio::test]
async fn a_replica_that_refuses_new_weights_serves_no_more() {
    let a = Mock::named("new").await;
    let b = Mock::answering(|it| reply(if it.uri() == RPC { 500 } else { 200 }, "old")).await;
    let gateway = start(&[&a, &b]).await;
    assert_eq!(post(&gateway, RPC, RELOAD).await.0, 502);
    assert_eq!([complete(&gateway).await, complete(&gateway).await], [ok("new"), ok("new")]);
    assert!(soon(gateway.until_stale(1)).await.contains("500 old"));
}

#[tokio::test]
async fn a_change_goes_on_without_a_suspect_which_serves_again_once_it_has_caught_up() {
    let (a, (frozen, mut inbox)) = (Mock::named("a").await, Mock::holding().await);
    let gateway = start(&[&a, &frozen]).await;
    let (load, held) = (post(&gateway, LOAD, X), inbox.next().await);
    assert_eq!([complete(&gateway).await, complete(&gateway).await], [ok("a"), ok("a")]);
    gateway.set_suspect(1, true);
    assert_eq!(load.await, ok("a"));
    gateway.set_suspect(1, false);
    gateway.remove(0);
    let answer = complete(&gateway);
    until(|| gateway.waiting() == 1).await;
    held.answer(200, "");
    inbox.next().await.answer(200, "caught up");
    assert_eq!(answer.await, ok("caught up"));
}

async fn of_size(size: u64) -> Mock {
    Mock::answering(move |_| reply(200, format!(r#"{{"world_size":{size}}}"#))).await
}

#[tokio::test]
async fn a_trainer_sees_one_server_with_the_ranks_of_all_even_of_a_late_one() {
    const INIT: &str = "/init_weight_transfer_engine";
    let init = |size| format!(r#"{{"init_info":{{"rank_offset":1,"world_size":{size}}}}}"#);
    let mocks = [of_size(2).await, of_size(4).await, of_size(2).await];
    let gateway = start(&[&mocks[0], &mocks[1]]).await;
    gateway.expect(2);
    let size = get(&gateway, "/get_world_size");
    until(|| !mocks[1].seen().is_empty()).await;
    gateway.admit(2, mocks[2].upstream()).await.unwrap();
    assert_eq!(size.await, ok(r#"{"world_size":8}"#));
    assert_eq!(get(&gateway, "/get_world_size?include_dp=False").await, ok(r#"{"world_size":2}"#));

    assert_eq!(post(&gateway, INIT, &init(3)).await.0, 409);
    assert_eq!(post(&gateway, INIT, &init(9)).await.0, 200);
    for (mock, offset) in mocks.iter().zip([1, 3, 7]) {
        let calls: Vec<_> = mock.seen().into_iter().filter(|it| it.uri() == INIT).collect();
        assert_eq!(calls.len(), 1);
        assert_eq!(calls[0].body(), &init(9).replace(":1,", &format!(":{offset},")));
    }
    assert_eq!(post(&gateway, "/update_weights", "{}").await.0, 200);

    gateway.remove(1);
    let (status, body) = post(&gateway, "/update_weights", "{}").await;
    assert!(status == 409 && body.contains(INIT), "{body}");
    assert_eq!(post(&gateway, INIT, &init(5)).await.0, 200);
    assert_eq!(post(&gateway, "/update_weights", "{}").await.0, 200);
}

#[tokio::test]
async fn a_reload_without_a_path_names_the_last_one_also_for_a_new_replica() {
    let named = r#"{"kwargs":{"weights_path":"/step-2"},"method":"reload_weights"}"#;
    let a = Mock::named("ok").await;
    let gateway = start(&[&a]).await;
    for body in [named, RELOAD] {
        post(&gateway, RPC, body).await;
    }
    for request in [a.seen().remove(1), replayed(&gateway).await.seen().remove(0)] {
        let body: serde_json::Value = serde_json::from_slice(request.body()).unwrap();
        assert_eq!(body["kwargs"]["weights_path"], "/step-2");
    }
}
