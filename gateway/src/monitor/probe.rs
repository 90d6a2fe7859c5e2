//! Asking one vLLM server for a real result, and for its counters.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::{Request, Response, StatusCode};
use serde_json::{Value, json};
use tokio_rustls::rustls;

use crate::answer::{names_dead_engine, summary};
use crate::monitor::prometheus::Sample;
use crate::request::Call;
use crate::request::upload::Upload;
use crate::upstream::{Failure, Upstream};

const JSON: &str = "application/json";
const OTHERS_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Target {
    pub upstream: Upstream,
    pub key: Option<String>,
}

/// How a server is asked whether it works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    Token,
    /// For one that a request of ours would crash or hang.
    Health,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("it is not listening ({0})")]
    NotListening(String),
    /// It listened, but gave no real output.
    #[error("it gave no token: {0}")]
    NoToken(String),
    /// It answers, but has no route that we know for its task, or does not let us in.
    #[error("it cannot be probed: {0}")]
    Unverifiable(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub running: u64,
    pub waiting: u64,
    /// Finished requests.
    pub requests: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
}

/// One attempt to get real output from each data-parallel rank. It has no time limit. `served` is
/// told of each rank that gives some, so that the caller knows which one fails or hangs.
pub async fn first_token(
    target: &Target,
    ranks: u32,
    served: impl Fn(u32) + Sync,
) -> Result<(), Error> {
    let (model, served) = (&target.model().await?, &served);
    let ask = |rank| async move {
        target.generate(model, (ranks > 1).then_some(rank)).await.map(|()| served(rank))
    };
    let mut asked: FuturesUnordered<_> = (0..ranks.max(1)).map(ask).collect();
    let mut outcome = Ok(());
    while let Some(one) = asked.next().await {
        if one.is_err() {
            outcome = one;
            // The sound ranks get a moment to show that they are.
            let _ = tokio::time::timeout(OTHERS_TIME, asked.count()).await;
            break;
        }
    }
    outcome
}

/// One attempt to hear from `/health` that all is well.
pub async fn healthy(target: &Target) -> Result<(), Error> {
    let reply = target.call("/health", None, None).await?;
    match reply.status().is_server_error() {
        true => Err(Error::NoToken(format!("/health answered {}", summary(&reply)))),
        false => Ok(()),
    }
}

/// One entry for each data-parallel rank, in order; none with `--disable-log-stats`.
pub async fn counters(target: &Target) -> Result<Vec<Counters>, Error> {
    Ok(target.engines().await?.iter().map(|engine| engine.counters).collect())
}

/// What `/metrics` says of one rank.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Engine {
    pub counters: Counters,
    /// Steps plus cache use. These move during a long prefill, when no token is counted yet.
    pub activity: f64,
}

impl Target {
    async fn call(
        &self,
        path: &str,
        post: Option<(&str, Bytes)>,
        rank: Option<u32>,
    ) -> Result<Response<Bytes>, Error> {
        // A test request does real work, so it stays in the log.
        let mark = if post.is_some() { "" } else { super::WATCH_MARK };
        let mut request = Request::get(format!("{path}{mark}"));
        let mut body = Bytes::new();
        if let Some((content_type, content)) = post {
            request = request.method("POST").header(CONTENT_TYPE, content_type);
            body = content;
        }
        if let Some(key) = &self.key {
            request = request.header(AUTHORIZATION, format!("Bearer {key}"));
        }
        if let Some(rank) = rank {
            request = request.header("x-data-parallel-rank", rank);
        }
        let request = request.body(()).map_err(|_| {
            Error::Unverifiable("its API key cannot be sent in an HTTP header".to_owned())
        })?;
        let call = Call::new(&request.into_parts().0, Upload::Memory(body));
        match self.upstream.fetch(&call).await {
            Ok(reply) => Ok(reply),
            Err(failure) if self.is_tls_refusal(&failure) => Err(Error::Unverifiable(format!(
                "it ends our TLS connection ({failure}), so it may require a client certificate"
            ))),
            Err(failure) => Err(Error::NotListening(failure.to_string())),
        }
    }

    /// Python's asyncio turns a client without a certificate away by closing, often with no alert.
    fn is_tls_refusal(&self, failure: &Failure) -> bool {
        use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
        matches!(self.upstream, Upstream::Tls(_))
            && match failure {
                Failure::Connect(error) => {
                    matches!(error.kind(), ConnectionReset | UnexpectedEof)
                        || error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>())
                }
                Failure::Exchange(_) => true,
                Failure::Answer(_) | Failure::Removed => false,
            }
    }

    pub(crate) async fn models(&self) -> Option<Bytes> {
        let reply = self.call("/v1/models", None, None).await.ok()?;
        reply.status().is_success().then(|| reply.into_body())
    }

    pub(crate) async fn model(&self) -> Result<String, Error> {
        let reply = self.call("/v1/models", None, None).await?;
        let listed = json_of(&reply)["data"][0]["id"].as_str().map(str::to_owned);
        listed.ok_or_else(|| {
            let answered = format!("/v1/models answered {}", summary(&reply));
            if reply.status().is_client_error() || reply.status().is_redirection() {
                Error::Unverifiable(answered)
            } else {
                Error::NoToken(answered)
            }
        })
    }

    pub(crate) async fn generate(&self, model: &str, rank: Option<u32>) -> Result<(), Error> {
        let on_rank = rank.map(|rank| format!(" on rank {rank}")).unwrap_or_default();
        let mut failure = None;
        let mut refusal = None;
        for (path, content_type, body) in attempts(model) {
            let reply = match self.call(path, Some((content_type, body)), rank).await {
                Ok(reply) => reply,
                Err(Error::NotListening(why) | Error::NoToken(why) | Error::Unverifiable(why)) => {
                    let broke = format!("{path}{on_rank} got no answer: {why}");
                    return Err(Error::NoToken(failure.unwrap_or(broke)));
                }
            };
            let answered = || format!("{path}{on_rank} answered {}", summary(&reply));
            match judge(&reply) {
                Outcome::Output => return Ok(()),
                Outcome::Failed => failure = failure.or_else(|| Some(answered())),
                Outcome::Refused => refusal = refusal.or_else(|| Some(answered())),
            }
        }
        Err(match failure {
            Some(failure) => Error::NoToken(failure),
            None => Error::Unverifiable(format!(
                "no known route took a test request; {}",
                refusal.unwrap_or_default()
            )),
        })
    }

    pub(crate) async fn engines(&self) -> Result<Vec<Engine>, Error> {
        let reply = self.call("/metrics", None, None).await?;
        match reply.status() {
            StatusCode::OK => Ok(read_engines(&String::from_utf8_lossy(reply.body()))),
            StatusCode::NOT_FOUND => Ok(Vec::new()),
            _ => Err(Error::Unverifiable(format!("/metrics answered {}", summary(&reply)))),
        }
    }
}

/// Asks a server whether it was put to sleep or paused. vLLM's sleep metric would miss a pause,
/// and is absent under `--disable-log-stats`.
pub struct Rest {
    /// Most servers have neither route, and each one is asked only until it says so.
    routes: Vec<&'static str>,
}

impl Default for Rest {
    fn default() -> Self {
        Self { routes: vec!["/is_sleeping", "/is_paused"] }
    }
}

impl Rest {
    /// `None` if it could not say. The question goes to the engine, so a hung one never answers.
    pub async fn ask(&mut self, target: &Target) -> Option<bool> {
        let mut resting = Some(false);
        for route in self.routes.clone() {
            let Ok(reply) = target.call(route, None, None).await else { return None };
            match json_of(&reply)[&route[1..]].as_bool() {
                Some(true) => return Some(true),
                Some(false) => {}
                None if reply.status().is_server_error() => resting = None,
                None => self.routes.retain(|other| *other != route),
            }
        }
        resting
    }
}

fn json_of(reply: &Response<Bytes>) -> Value {
    serde_json::from_slice(reply.body()).unwrap_or(Value::Null)
}

enum Outcome {
    Output,
    /// The route is not for this model's task, or not for us.
    Refused,
    Failed,
}

fn judge(reply: &Response<Bytes>) -> Outcome {
    let (status, json) = (reply.status(), json_of(reply));
    let choice = &json["choices"][0];
    let generated = choice.is_object()
        && !matches!(choice["finish_reason"].as_str(), Some("abort" | "error"))
        && json["usage"]["completion_tokens"] != 0;
    // Older releases report a wrong task with status 200.
    let is_error = !json["error"].is_null() || json["object"] == "error";
    if status.is_success() && (generated || json["data"][0].is_object() || json["text"].is_string())
    {
        Outcome::Output
    } else if names_dead_engine(reply.body())
        || (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED)
        || (status.is_success() && !is_error)
    {
        Outcome::Failed
    } else {
        Outcome::Refused
    }
}

/// A request for each task that vLLM serves, the commonest first.
fn attempts(model: &str) -> [(&'static str, &'static str, Bytes); 6] {
    let post = |path, body: Value| (path, JSON, Bytes::from(body.to_string()));
    let input = || json!({"model": model, "input": "Hello"});
    [
        post("/v1/completions", json!({"model": model, "prompt": "Hello", "max_tokens": 1})),
        post("/v1/embeddings", input()),
        post("/classify", input()),
        post("/pooling", input()),
        post("/score", json!({"model": model, "text_1": "Hello", "text_2": "Hello"})),
        (
            "/v1/audio/transcriptions",
            "multipart/form-data; boundary=slurm-vllm-probe",
            transcription_form(model),
        ),
    ]
}

/// A form with a tenth of a second of silence, as 16-bit mono WAV.
fn transcription_form(model: &str) -> Bytes {
    const RATE: u32 = 16_000;
    const DATA_BYTES: u32 = RATE / 10 * 2;
    let part = "--slurm-vllm-probe\r\nContent-Disposition: form-data; name=";
    let fields = format!(
        "{part}\"model\"\r\n\r\n{model}\r\n{part}\"language\"\r\n\r\nen\r\n\
         {part}\"file\"; filename=\"probe.wav\"\r\nContent-Type: audio/wav\r\n\r\n"
    );
    let pieces: [&[u8]; 13] = [
        fields.as_bytes(),
        b"RIFF",
        &(36 + DATA_BYTES).to_le_bytes(),
        b"WAVEfmt ",
        &16u32.to_le_bytes(),
        &[1, 0, 1, 0], // PCM, one channel
        &RATE.to_le_bytes(),
        &(RATE * 2).to_le_bytes(),
        &[2, 0, 16, 0], // bytes a frame, bits a sample
        b"data",
        &DATA_BYTES.to_le_bytes(),
        &[0; DATA_BYTES as usize],
        b"\r\n--slurm-vllm-probe--\r\n",
    ];
    pieces.concat().into()
}

fn read_engines(page: &str) -> Vec<Engine> {
    let mut engines: BTreeMap<u32, Engine> = BTreeMap::new();
    for sample in page.lines().filter_map(Sample::parse) {
        let value = sample.value().filter(|value| value.is_finite()).unwrap_or_default();
        let field: fn(&mut Counters) -> &mut u64 = match sample.name {
            "vllm:num_requests_running" => |counters| &mut counters.running,
            "vllm:num_requests_waiting" => |counters| &mut counters.waiting,
            "vllm:request_success_total" => |counters| &mut counters.requests,
            "vllm:prompt_tokens_total" => |counters| &mut counters.prompt_tokens,
            "vllm:generation_tokens_total" => |counters| &mut counters.generated_tokens,
            "vllm:iteration_tokens_total_count"
            | "vllm:kv_cache_usage_perc"
            | "vllm:gpu_cache_usage_perc" => {
                engines.entry(rank_of(&sample)).or_default().activity += value;
                continue;
            }
            _ => continue,
        };
        let count = field(&mut engines.entry(rank_of(&sample)).or_default().counters);
        *count = count.saturating_add(value as u64);
    }
    engines.into_values().collect()
}

fn rank_of(sample: &Sample<'_>) -> u32 {
    sample.label("engine").and_then(|rank| rank.parse().ok()).unwrap_or(0)
}
