//! A replica that is out of reach for a while, and comes back with the same server.

use futures_util::FutureExt;
use slurm_vllm_gateway::{Error, Gateway};

use crate::support::*;

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";
const RESET: &str = "/reset_prefix_cache";
const RPC: &str = "/collective_rpc";
const RELOAD: &str = r#"{"method":"reload_weights"}"#;
const X: &str = r#"{"lora_name":"x","lora_path":"/x"}"#;
const Y: &str = r#"{"lora_name":"y","lora_path":"/y"}"#;
const Z: &str = r#"{"lora_name":"z","lora_path":"/z"}"#;

async fn change(gateway: &Gateway, calls: &[(&str, &str)]) {
    for (uri, body) in calls {
        assert_eq!(post(gateway, uri, body).await.0, 200);
    }
}

async fn refusal(gateway: &Gateway, replica: usize) -> String {
    soon(gateway.resume(replica)).await.unwrap_err().to_string()
}

#[tokio::test]
async fn it_gets_only_what_it_missed_and_what_still_holds() {
    let (a, b) = (Mock::named("a").await, Mock::named("b").await);
    let gateway = start(&[&a, &b]).await;
    change(&gateway, &[(LOAD, X), ("/sleep", "")]).await;
    gateway.suspend(1);
    change(&gateway, &[("/wake_up", ""), (RPC, RELOAD), (RESET, ""), (LOAD, Y), (LOAD, Z)]).await;
    change(&gateway, &[(UNLOAD, Y), (LOAD, X), (UNLOAD, X), ("/abort_requests", "")]).await;
    change(&gateway, &[(RPC, RELOAD), (RESET, "")]).await;
    assert_eq!([complete(&gateway).await, complete(&gateway).await], [ok("a"), ok("a")]);

    for _ in 0..2 {
        gateway.resume(1).await.unwrap();
        assert_eq!(b.uris(), [LOAD, "/sleep", "/wake_up", LOAD, UNLOAD, RPC, RESET]);
        gateway.suspend(1);
    }
    assert_eq!([b.seen()[3].body(), b.seen()[4].body()], [Z, X]);
    gateway.resume(1).await.unwrap();
    gateway.remove(0);
    assert_eq!(complete(&gateway).await, ok("b"));
}

#[tokio::test]
async fn its_requests_move_to_another_or_wait_for_its_return() {
    let ((cut, mut inbox), other) = (Mock::holding().await, Mock::named("other").await);
    let gateway = start(&[]).await;
    gateway.expect(0);
    gateway.admit(0, cut.upstream()).await.unwrap();
    let (answer, mut held) = (complete(&gateway), inbox.next().await);
    gateway.suspend(0);
    soon(held.reply.closed()).await;
    until(|| gateway.waiting() == 1).await;
    gateway.resume(0).await.unwrap();
    inbox.next().await.answer(200, "back");
    assert_eq!(answer.await, ok("back"));

    let (answer, _held) = (post(&gateway, "/v1/completions", "2"), inbox.next().await);
    gateway.admit(1, other.upstream()).await.unwrap();
    gateway.suspend(0);
    assert_eq!(answer.await, ok("other"));
}

#[tokio::test]
async fn a_change_that_was_under_way_at_the_cut_bars_its_return() {
    for uri in [LOAD, "/sleep"] {
        let (cut, mut inbox) = Mock::holding().await;
        let gateway = start(&[&cut]).await;
        let (answer, _held) = (post(&gateway, uri, X), inbox.next().await);
        gateway.suspend(0);
        assert_eq!(answer.await.0, 503);
        assert!(refusal(&gateway, 0).await.contains(&format!("carried out a call to {uri}")));
        assert_eq!(complete(&gateway).await.0, 503);
    }
}

#[tokio::test]
async fn a_weight_update_does_not_wait_for_it_and_bars_it_only_if_it_missed_it() {
    let (a, b) = (Mock::named("a").await, Mock::named("b").await);
    let gateway = start(&[&a]).await;
    gateway.expect(1);
    gateway.admit(1, b.upstream()).await.unwrap();
    change(&gateway, &[("/update_weights", "{}")]).await;
    gateway.suspend(1);
    gateway.resume(1).await.unwrap();
    gateway.suspend(1);
    change(&gateway, &[("/update_weights", "{}")]).await;
    assert!(refusal(&gateway, 1).await.contains("/update_weights that cannot be repeated"));
    assert_eq!(b.uris(), ["/update_weights"]);
}

#[tokio::test]
async fn it_serves_nothing_while_it_catches_up_or_after_a_second_cut_meanwhile() {
    let (a, (cut, mut inbox)) = (Mock::named("a").await, Mock::holding().await);
    let gateway = start(&[&a, &cut]).await;
    gateway.suspend(1);
    change(&gateway, &[(LOAD, X)]).await;
    let (resumed, ()) = tokio::join!(soon(gateway.resume(1)), async {
        let _held = inbox.next().await;
        assert_eq!([complete(&gateway).await, complete(&gateway).await], [ok("a"), ok("a")]);
        gateway.suspend(1);
    });
    assert!(matches!(resumed, Err(Error::Removed)));
    assert!(refusal(&gateway, 1).await.contains(LOAD));
}

#[tokio::test]
async fn one_that_refuses_a_missed_call_or_was_removed_is_admitted_like_a_new_one() {
    let (a, b) = (Mock::named("a").await, Mock::answering(|_| reply(404, "no such path")).await);
    let gateway = start(&[&a, &b, &a]).await;
    gateway.suspend(1);
    gateway.suspend(2);
    change(&gateway, &[(LOAD, X)]).await;
    gateway.remove(2);
    assert!(refusal(&gateway, 1).await.contains("404 no such path"));
    for replica in [1, 2, 3] {
        assert!(refusal(&gateway, replica).await.contains("not suspended"));
        let new = Mock::named("new").await;
        gateway.admit(replica, new.upstream()).await.unwrap();
        assert_eq!(new.uris(), [LOAD]);
    }
}

#[tokio::test]
async fn the_wait_for_a_stale_replica_goes_on_after_its_return() {
    let (a, b) = (Mock::named("a").await, Mock::answering(|_| reply(500, "old")).await);
    let gateway = start(&[&a, &b]).await;
    let mut stale = Box::pin(gateway.until_stale(1));
    assert!(stale.as_mut().now_or_never().is_none());
    gateway.suspend(1);
    gateway.resume(1).await.unwrap();
    assert!(stale.as_mut().now_or_never().is_none());
    assert_eq!(post(&gateway, RPC, RELOAD).await.0, 502);
    assert!(soon(stale).await.contains("500 old"));
}
