//! A seeded model: saves, reloads, adapter changes, deaths, restarts and late starts in any order,
//! with requests between and beside them. Every answer must have the weights last asked for.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures_util::future::{BoxFuture, join_all};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};
use slurm_vllm_gateway::{Error, Files, Gateway, Notice, Server, Version};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::support::*;

const REPLICAS: usize = 3;
const MODEL: &str = "model";
const ADAPTERS: [&str; 3] = ["a", "b", "c"];
/// The ones that a server's command loads.
const FIRST_ADAPTERS: [&str; 2] = ["a", "b"];

/// By a model's or an adapter's name, which is also its path: the step that wrote its weights.
type Weights = BTreeMap<String, u64>;

#[derive(Clone)]
struct Disk(Arc<Mutex<Weights>>);

impl Disk {
    fn read(&self, path: &str) -> u64 {
        self.0.lock().unwrap().get(path).copied().unwrap_or(0)
    }

    fn at_start(&self) -> Weights {
        FIRST_ADAPTERS.iter().chain([&MODEL]).map(|it| (it.to_string(), self.read(it))).collect()
    }
}

impl Files for Disk {
    fn adapters(&self) -> Vec<(String, String)> {
        FIRST_ADAPTERS.map(|name| (name.into(), name.into())).into()
    }

    fn version<'a>(&'a self, path: Option<&'a str>) -> BoxFuture<'a, Version> {
        Box::pin(async move { Some(self.read(path.unwrap_or(MODEL))) })
    }

    fn share<'a>(&'a self, path: Option<&'a str>) -> BoxFuture<'a, Result<Option<String>, String>> {
        Box::pin(async move { Ok(path.map(String::from)) })
    }
}

/// Reads its files now, and gives vLLM's statuses. A completion is the whole of what it has loaded.
async fn start_server(disk: &Disk) -> Mock {
    let (disk, loaded) = (disk.clone(), Mutex::new(disk.at_start()));
    Mock::answering(move |request| {
        let body = serde_json::from_slice(request.body()).unwrap_or(Value::Null);
        let (name, mut loaded) =
            (body["lora_name"].as_str().unwrap_or(MODEL), loaded.lock().unwrap());
        let status = match request.uri().path() {
            "/v1/unload_lora_adapter" => loaded.remove(name).map_or(404, |_| 200),
            "/v1/load_lora_adapter"
                if loaded.contains_key(name) && body["load_inplace"] != true =>
            {
                400
            }
            "/v1/load_lora_adapter" | "/collective_rpc" => {
                loaded.insert(name.into(), disk.read(name));
                200
            }
            _ => 200,
        };
        reply(status, json!(*loaded).to_string())
    })
    .await
}

enum Replica {
    Down,
    Loading(Mock),
    /// Serving, or held by the gateway.
    Up(
        #[expect(dead_code, reason = "it runs while it is kept")] Mock,
        JoinHandle<Result<(), Error>>,
    ),
}

struct World {
    gateway: Gateway,
    disk: Disk,
    replicas: Vec<Replica>,
    expected: Weights,
    counts: BTreeMap<&'static str, u32>,
}

impl World {
    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    /// Takes a replica one step further: it starts, is admitted, or dies.
    async fn advance(&mut self, number: usize) {
        self.replicas[number] = match std::mem::replace(&mut self.replicas[number], Replica::Down) {
            Replica::Down => {
                self.gateway.expect(number);
                Replica::Loading(start_server(&self.disk).await)
            }
            Replica::Loading(mock) => {
                let (held, mut is_held) = mpsc::unbounded_channel::<Notice>();
                let tell = Box::new(move |notice| drop(held.send(notice)));
                let (gateway, server) =
                    (self.gateway.clone(), Server { tell, ..mock.upstream().into() });
                let (done, mut is_done) = mpsc::unbounded_channel();
                let admission = tokio::spawn(async move {
                    let result = gateway.admit(number, server).await;
                    if result.is_err() {
                        gateway.remove(number);
                        gateway.retire(number);
                    }
                    let _ = done.send(result.is_ok());
                    result
                });
                tokio::select! {
                    Some(_) = is_held.recv() => self.count("held"),
                    Some(is_in) = is_done.recv() => self.count(if is_in { "joined" } else { "refused" }),
                }
                Replica::Up(mock, admission)
            }
            Replica::Up(_, admission) => {
                admission.abort();
                self.gateway.remove(number);
                self.gateway.retire(number);
                Replica::Down
            }
        };
    }

    async fn finish_starts(&mut self) {
        for number in 0..REPLICAS {
            if matches!(self.replicas[number], Replica::Loading(_)) {
                self.count("late");
                self.advance(number).await;
            }
        }
    }

    /// Requests run beside the change, and may have either weights, but never old after new.
    async fn change(&mut self, uri: &str, body: Value, name: &str, after: Option<u64>) {
        let (before, gateway) = (self.expected.clone(), self.gateway.clone());
        let mut changed = before.clone();
        changed.remove(name);
        changed.extend(after.map(|step| (name.to_owned(), step)));
        let answer = post(&gateway, uri, &body.to_string());
        let beside = async {
            let mut seen = Vec::new();
            for _ in 0..3 {
                seen.extend(weights_of(complete(&gateway).await));
            }
            seen
        };
        let (seen, ()) = tokio::join!(beside, self.finish_starts());
        if answer.await.0 == 200 {
            self.count("changed");
            self.expected = changed;
        }
        let mut later = seen.iter().skip_while(|weights| **weights == before);
        assert!(later.all(|weights| *weights == self.expected), "{before:?} and then {seen:?}");
    }

    async fn check(&mut self) {
        if self.replicas.iter().any(|it| matches!(it, Replica::Loading(_)))
            && get(&self.gateway, "/health").await.0 != 200
        {
            self.finish_starts().await;
        }
        let answers = join_all((0..2 * REPLICAS).map(|_| complete(&self.gateway))).await;
        for weights in answers.into_iter().filter_map(weights_of) {
            self.count("answers");
            assert_eq!(weights, self.expected);
        }
    }
}

/// Nothing for the gateway's refusal, which is right where no replica can have those weights.
fn weights_of((status, body): (u16, String)) -> Option<Weights> {
    assert!(status == 200 || status == 503, "{status} {body}");
    (status == 200).then(|| serde_json::from_str(&body).unwrap())
}

async fn run(seed: u8, counts: BTreeMap<&'static str, u32>) -> BTreeMap<&'static str, u32> {
    let mut draw = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    let disk = Disk(Arc::default());
    let gateway = Gateway::bind_with(config(), Arc::new(disk.clone())).await.unwrap();
    let (replicas, expected) = ((0..REPLICAS).map(|_| Replica::Down).collect(), disk.at_start());
    let mut world = World { gateway, disk, replicas, expected, counts };
    for number in [0, 1, 2, 0] {
        world.advance(number).await;
    }
    for step in 1..=30 {
        let adapter = ADAPTERS[draw.random_range(0..ADAPTERS.len())];
        let name = if draw.random() { MODEL } else { adapter };
        let on_disk = Some(world.disk.read(name));
        match draw.random_range(0..8) {
            0 => drop(world.disk.0.lock().unwrap().insert(name.into(), step)),
            1..=3 if name == MODEL => {
                world
                    .change("/collective_rpc", json!({"method": "reload_weights"}), name, on_disk)
                    .await
            }
            1 | 2 => {
                let in_place: bool = draw.random();
                let body = json!({"lora_name": name, "lora_path": name, "load_inplace": in_place});
                world.change("/v1/load_lora_adapter", body, name, on_disk).await;
            }
            3 => {
                world
                    .change("/v1/unload_lora_adapter", json!({"lora_name": name}), name, None)
                    .await
            }
            _ => world.advance(draw.random_range(0..REPLICAS)).await,
        }
        world.check().await;
    }
    world.gateway.close(std::time::Duration::ZERO).await;
    world.counts
}

#[tokio::test(flavor = "multi_thread")]
async fn every_answer_has_the_weights_that_were_last_asked_for() {
    let mut counts = BTreeMap::new();
    for seed in 0..40 {
        println!("seed {seed}");
        counts = run(seed, counts).await;
    }
    for what in ["answers", "changed", "held", "joined", "late", "refused"] {
        assert!(counts.get(what) > Some(&10), "too few {what}: {counts:?}");
    }
}
