//! "Ready" means that a real result came back.

use slurm_vllm_gateway::Upstream;
use slurm_vllm_gateway::probe::{Counters, Error, Target, counters, first_token};

use crate::support::*;

pub const MODELS: &str = r#"{"data":[{"id":"base"},{"id":"adapter"}]}"#;
pub const TOKEN: &str =
    r#"{"choices":[{"text":"","finish_reason":"stop"}],"usage":{"completion_tokens":1}}"#;

pub fn target(mock: &Mock) -> Target {
    Target { upstream: mock.upstream(), key: Some("k".into()) }
}

async fn vllm(
    route: &'static str,
    answer: (u16, &'static str),
    other: (u16, &'static str),
) -> Mock {
    Mock::answering(move |request| match request.uri().path() {
        "/v1/models" => reply(200, MODELS),
        path if path == route => reply(answer.0, answer.1),
        _ => reply(other.0, other.1),
    })
    .await
}

pub async fn serving(route: &'static str, answer: &'static str) -> Mock {
    vllm(route, (200, answer), (404, "")).await
}

#[tokio::test]
async fn each_task_is_found_however_the_release_refuses_the_others() {
    let data = r#"{"data":[{"index":0}]}"#;
    let tasks = [
        ("/v1/completions", TOKEN),
        ("/v1/embeddings", data),
        ("/classify", data),
        ("/pooling", data),
        ("/score", data),
        ("/v1/audio/transcriptions", r#"{"text":""}"#),
    ];
    for refusal in [(404, ""), (501, ""), (200, r#"{"object":"error"}"#), (200, r#"{"error":{}}"#)]
    {
        for (route, answer) in tasks {
            let mock = vllm(route, (200, answer), refusal).await;
            assert_eq!(first_token(&target(&mock), 1, drop).await, Ok(()));
            let last = mock.seen().pop().unwrap();
            assert_eq!(last.uri(), route);
            assert_eq!(last.headers()["authorization"], "Bearer k");
            assert!(String::from_utf8_lossy(last.body()).contains("base"));
        }
        let unknown = vllm("/new", (200, data), refusal).await;
        assert!(matches!(
            first_token(&target(&unknown), 1, drop).await,
            Err(Error::Unverifiable(_))
        ));
    }
}

#[tokio::test]
async fn an_answer_without_output_is_no_token() {
    let answers = [
        (500, DEAD_ENGINE),
        (200, r#"{"choices":[]}"#),
        (200, r#"{"choices":[{"finish_reason":"abort"}]}"#),
        (200, ""),
    ];
    for answer in answers {
        let mock = vllm("/v1/completions", answer, (404, "")).await;
        let result = first_token(&target(&mock), 1, drop).await;
        assert!(
            matches!(&result, Err(Error::NoToken(text)) if text.contains(answer.1)),
            "{result:?}"
        );
    }
}

#[tokio::test]
async fn a_server_that_dies_on_its_first_request_gave_no_token() {
    let (mock, mut inbox) = Mock::holding().await;
    let target = target(&mock);
    let (result, ()) = tokio::join!(soon(first_token(&target, 1, drop)), async {
        inbox.next().await.answer(200, MODELS);
        inbox.next().await;
        drop(mock);
    });
    assert!(matches!(result, Err(Error::NoToken(_))), "{result:?}");
}

#[tokio::test]
async fn a_closed_port_or_tunnel_is_not_listening_and_a_rejection_is_unverifiable() {
    let (_socket, closed) = closed_port();
    let (agent, address) = listener().await;
    tokio::spawn(async move { while agent.accept().await.is_ok() {} });
    for upstream in [Upstream::Tcp(closed), Upstream::Tls(closed), tunnel(address)] {
        let result = soon(first_token(&Target { upstream, key: None }, 1, drop)).await;
        assert!(matches!(result, Err(Error::NotListening(_))), "{result:?}");
    }
    let guarded = Mock::answering(|_| reply(403, "")).await;
    assert!(matches!(first_token(&target(&guarded), 1, drop).await, Err(Error::Unverifiable(_))));
}

#[tokio::test]
async fn all_ranks_are_asked_at_once_and_all_must_answer() {
    let (mock, mut inbox) = Mock::holding().await;
    let target = target(&mock);
    let (result, ()) = tokio::join!(soon(first_token(&target, 3, drop)), async {
        inbox.next().await.answer(200, MODELS);
        let mut held = [inbox.next().await, inbox.next().await, inbox.next().await];
        let rank = |held: &Held| held.request.headers()["x-data-parallel-rank"].clone();
        held.sort_by_key(rank);
        assert_eq!(held.each_ref().map(rank), ["0", "1", "2"]);
        let [first, second, third] = held;
        first.answer(200, TOKEN);
        second.answer(200, TOKEN);
        third.answer(500, DEAD_ENGINE);
        for _other_route in 0..5 {
            inbox.next().await.answer(404, "");
        }
    });
    assert!(matches!(&result, Err(Error::NoToken(text)) if text.contains("rank 2")), "{result:?}");
}

#[tokio::test]
async fn counters_come_by_rank() {
    let page = r#"# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="10",model_name="m"} 7.0
vllm:num_requests_running{engine="2",model_name="a {b}"} 1.0
vllm:num_requests_waiting{engine="2",model_name="m"} 2.0
vllm:num_requests_waiting_by_reason{engine="2",reason="capacity"} 2.0
vllm:request_success_total{engine="2",finished_reason="stop"} 1.0
vllm:request_success_total{engine="2",finished_reason="length"} 2.0
vllm:prompt_tokens_total{engine="2"} 4.0
vllm:prompt_tokens_created{engine="2"} 1.7e+09
vllm:generation_tokens_total{engine="2"} 1.2e+06
"#;
    let expected = [
        Counters {
            running: 1,
            waiting: 2,
            requests: 3,
            prompt_tokens: 4,
            generated_tokens: 1_200_000,
        },
        Counters { running: 7, ..Counters::default() },
    ];
    assert_eq!(counters(&target(&Mock::named(page).await)).await.unwrap(), expected);
    assert_eq!(counters(&target(&Mock::named("process_open_fds 9.0\n").await)).await.unwrap(), []);
}
