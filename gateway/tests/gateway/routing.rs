//! Which replica gets a request.

use serde_json::json;

use crate::support::*;

fn conversation(topic: usize, turns: usize) -> String {
    let turn =
        |turn| json!({"role": "user", "content": format!("topic {topic} turn {turn} ").repeat(20)});
    json!({"model": "m", "messages": (0..turns).map(turn).collect::<Vec<_>>(), "seed": turns})
        .to_string()
}

#[tokio::test]
async fn ties_rotate_whatever_monitoring_comes_between() {
    let mocks = [Mock::named("a").await, Mock::named("b").await, Mock::named("c").await];
    let gateway = start(&mocks.each_ref()).await;
    for name in ["a", "b", "c", "a", "b", "c"] {
        assert_eq!(complete(&gateway).await, ok(name));
        get(&gateway, "/health").await;
    }
}

#[tokio::test]
async fn conversations_spread_out_and_each_stays_with_its_replica() {
    let mocks = [Mock::named("a").await, Mock::named("b").await, Mock::named("c").await];
    let gateway = start(&mocks.each_ref()).await;
    for turns in 1..6 {
        for (topic, name) in ["a", "b", "c", "a"].into_iter().enumerate() {
            assert_eq!(
                post(&gateway, "/v1/chat/completions", &conversation(topic, turns)).await,
                ok(name)
            );
        }
    }
}

#[tokio::test]
async fn a_prefix_gives_way_when_its_replica_is_clearly_busier() {
    let (busy, mut inbox) = Mock::holding().await;
    let free = Mock::named("free").await;
    let gateway = start(&[&busy, &free]).await;
    let mut waiting = Vec::new();
    for _ in 0..5 {
        waiting.push((
            post(&gateway, "/v1/chat/completions", &conversation(0, 1)),
            inbox.next().await,
        ));
    }
    assert_eq!(post(&gateway, "/v1/chat/completions", &conversation(0, 1)).await, ok("free"));
}

#[tokio::test]
async fn a_stuck_replica_delays_nobody_else() {
    let (stuck, mut inbox) = Mock::holding().await;
    let good = Mock::named("good").await;
    let gateway = start(&[&stuck, &good]).await;
    let _caught = (complete(&gateway), inbox.next().await);
    for _ in 0..20 {
        assert_eq!(complete(&gateway).await, ok("good"));
    }
    assert_eq!(get(&gateway, "/health").await, ok("good"));
}

#[tokio::test]
async fn a_suspect_serves_only_when_no_other_can() {
    let (a, b) = (Mock::named("a").await, Mock::named("b").await);
    let gateway = start(&[&a, &b]).await;
    gateway.set_suspect(0, true);
    for _ in 0..3 {
        assert_eq!(complete(&gateway).await, ok("b"));
    }
    gateway.set_suspect(0, false);
    assert_eq!(complete(&gateway).await, ok("a"));
    gateway.set_suspect(0, true);
    gateway.remove(1);
    assert_eq!(complete(&gateway).await, ok("a"));
}

/// Knows the responses whose ids end in its name.
async fn response_store(name: &'static str, streams: bool) -> Mock {
    Mock::answering(move |request| {
        let asked = format!("{} {}", request.uri(), String::from_utf8_lossy(request.body()));
        if asked.contains(&format!("resp_{name}")) {
            reply(200, name)
        } else if asked.contains("resp_") {
            reply(404, "unknown")
        } else if streams {
            let (feed, reply) = events();
            feed.send("event: response.created\ndata: {\"response\":{\"id\":\"re".into()).unwrap();
            feed.send(format!("sp_{name}\"}}}}\n\n").into()).unwrap();
            reply
        } else {
            reply(200, json!({"id": format!("resp_{name}")}).to_string())
        }
    })
    .await
}

#[tokio::test]
async fn stored_responses_go_straight_back_to_their_replica() {
    let (a, b) = (response_store("a", false).await, response_store("b", true).await);
    let gateway = start(&[&a, &b]).await;
    for name in ["a", "b"] {
        assert!(post(&gateway, "/v1/responses", "{}").await.1.contains(&format!("resp_{name}")));
    }
    for name in ["b", "a"] {
        assert_eq!(get(&gateway, &format!("/v1/responses/resp_{name}")).await, ok(name));
        assert_eq!(
            post(&gateway, &format!("/v1/responses/resp_{name}/cancel"), "").await,
            ok(name)
        );
        let next = json!({"input": "more", "previous_response_id": format!("resp_{name}")});
        assert_eq!(post(&gateway, "/v1/responses", &next.to_string()).await, ok(name));
    }
    assert_eq!((a.seen().len(), b.seen().len()), (4, 4));
}

#[tokio::test]
async fn a_response_that_the_gateway_does_not_remember_is_searched_for() {
    let (a, b) = (response_store("a", false).await, response_store("b", false).await);
    let gateway = start(&[&a, &a, &a, &a, &b]).await;
    assert_eq!(get(&gateway, "/v1/responses/resp_b").await, ok("b"));
    assert_eq!(get(&gateway, "/v1/responses/resp_c").await, (404, "unknown".into()));
}
