//! A seeded model: saves, reloads, adapter changes, deaths, restarts, suspensions and late starts in
//! any order, with requests between and beside them. Every answer must have the latest weights.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures_util::future::{BoxFuture, join_all};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};
use slurm_vllm_gateway::{Error, Files, Gateway, Notice, Server, Version};
use tokio::sync::{mpsc, oneshot};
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

struct Running {
    _mock: Mock,
    notices: mpsc::UnboundedReceiver<Notice>,
    joining: Option<JoinHandle<()>>,
}

enum Replica {
    Down,
    Loading(Mock),
    /// Serving, or held by the gateway.
    Up(Running),
    Suspended(Running),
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

    /// Takes a replica one step further: it starts, is admitted or resumed, or dies.
    async fn advance(&mut self, number: usize) {
        self.replicas[number] = match std::mem::replace(&mut self.replicas[number], Replica::Down) {
            Replica::Down => {
                self.gateway.expect(number);
                Replica::Loading(start_server(&self.disk).await)
            }
            Replica::Loading(mock) => {
                let (sender, notices) = mpsc::unbounded_channel();
                let tell = Box::new(move |notice| drop(sender.send(notice)));
                let (gateway, server) =
                    (self.gateway.clone(), Server { tell, ..mock.upstream().into() });
                let running = Running { _mock: mock, notices, joining: None };
                let admission = async move { gateway.admit(number, server).await };
                self.join(number, running, "joined", admission).await
            }
            Replica::Suspended(running) => {
                let gateway = self.gateway.clone();
                let resumption = async move { gateway.resume(number).await };
                self.join(number, running, "resumed", resumption).await
            }
            Replica::Up(running) => {
                running.joining.inspect(JoinHandle::abort);
                self.gateway.remove(number);
                self.gateway.retire(number);
                Replica::Down
            }
        };
    }

    /// Returns once the replica serves, is held or is refused.
    async fn join(
        &mut self,
        number: usize,
        mut running: Running,
        success: &'static str,
        joining: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) -> Replica {
        let (gateway, (done, is_done)) = (self.gateway.clone(), oneshot::channel());
        running.joining = Some(tokio::spawn(async move {
            let result = joining.await;
            // A server that has only missed what can be repeated must never refuse a call.
            let has_failed = matches!(result, Err(Error::Replay { .. }));
            if result.is_err() {
                gateway.remove(number);
                gateway.retire(number);
            }
            let _ = done.send((result.is_ok(), has_failed));
        }));
        tokio::select! {
            Some(_) = running.notices.recv() => self.count("held"),
            Ok((is_in, has_failed)) = is_done => {
                assert!(!has_failed);
                self.count(if is_in { success } else { "refused" });
            }
        }
        Replica::Up(running)
    }

    fn suspend(&mut self, number: usize) {
        self.replicas[number] = match std::mem::replace(&mut self.replicas[number], Replica::Down) {
            Replica::Up(running) if running.joining.iter().all(JoinHandle::is_finished) => {
                self.gateway.suspend(number);
                Replica::Suspended(running)
            }
            other => other,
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
        self.end_outage().await;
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

    /// While none serves, requests would wait for the replicas that are starting or suspended.
    async fn end_outage(&mut self) {
        for number in 0..REPLICAS {
            if matches!(self.replicas[number], Replica::Loading(_) | Replica::Suspended(_))
                && get(&self.gateway, "/health").await.0 != 200
            {
                self.advance(number).await;
            }
        }
    }

    async fn check(&mut self) {
        self.end_outage().await;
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
        match draw.random_range(0..10) {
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
            4 | 5 => world.suspend(draw.random_range(0..REPLICAS)),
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
    for seed in 0..60 {
        println!("seed {seed}");
        counts = run(seed, counts).await;
    }
    for what in ["answers", "changed", "held", "joined", "late", "refused", "resumed"] {
        assert!(counts.get(what) > Some(&10), "too few {what}: {counts:?}");
    }
}
