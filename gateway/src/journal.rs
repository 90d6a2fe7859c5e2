//! The calls that change a server's state, and the shortest list that takes a new server there.

use std::collections::BTreeMap;

use bytes::Bytes;
use hyper::Method;
use serde_json::Value;

use crate::Error;
use crate::request::Call;
use crate::upload::Upload;

/// Far more than any real use needs, as calls that undo each other are dropped.
const JOURNAL_BYTES: u64 = 64 << 20;
/// Charged for each call's headers.
const CALL_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// Leaves nothing that a newly started server lacks.
    Passing,
    LoadAdapter,
    UnloadAdapter,
    Sleep,
    Wake,
    Pause,
    Resume,
    /// Only the latest call to the route matters.
    Setting,
    /// Runs any method of the workers.
    Rpc,
    /// Depends on a trainer that sends its part at the same moment.
    Weights,
}

impl Effect {
    pub fn of(method: &Method, path: &str) -> Option<Effect> {
        if method == Method::DELETE && path.starts_with("/adapters/") {
            return Some(Self::UnloadAdapter);
        }
        if method != Method::POST {
            return None;
        }
        Some(match path {
            "/v1/load_lora_adapter" | "/adapters" => Self::LoadAdapter,
            "/v1/unload_lora_adapter" => Self::UnloadAdapter,
            "/sleep" | "/release_kv_cache_memory" => Self::Sleep,
            "/wake_up" => Self::Wake,
            "/pause" => Self::Pause,
            "/resume" => Self::Resume,
            "/update_weight_version" | "/scale_elastic_ep" => Self::Setting,
            "/collective_rpc" => Self::Rpc,
            "/init_weight_transfer_engine"
            | "/start_weight_update"
            | "/start_draft_weight_update"
            | "/update_weights"
            | "/finish_weight_update" => Self::Weights,
            "/start_profile"
            | "/stop_profile"
            | "/abort_requests"
            | "/weight_checker"
            | "/shutdown_weight_transfer_engine" => Self::Passing,
            _ if path.starts_with("/reset_") && path.ends_with("_cache") => Self::Passing,
            _ if path.starts_with("/checkpoint/") => Self::Weights,
            _ => return None,
        })
    }
}

#[derive(Default)]
pub struct Journal {
    /// In the order of loading, which decides what vLLM evicts first.
    adapters: Vec<(String, Call)>,
    settings: BTreeMap<String, Call>,
    pause: Option<Call>,
    /// The sleeps and partial wake-ups since the servers were last fully awake.
    sleep: Vec<Call>,
    weights_awake: bool,
    cache_awake: bool,
    /// The first call that no new server can be brought past.
    unrepeatable: Option<String>,
}

impl Journal {
    /// Notes a call that succeeded. `body` is `None` if it was too large to keep.
    pub fn record(&mut self, effect: Effect, call: &Call, body: Option<Bytes>) {
        let path = call.path().into_owned();
        let Some(body) = body else {
            self.unrepeatable.get_or_insert(path);
            return;
        };
        let json = serde_json::from_slice(&body).unwrap_or(Value::Null);
        let call = call.with_copy_of_body(Upload::Memory(body));
        match effect {
            Effect::Passing => {}
            Effect::LoadAdapter | Effect::UnloadAdapter => {
                let name =
                    path.strip_prefix("/adapters/").or(adapter_name(&json)).unwrap_or_default();
                self.adapters.retain(|(loaded, _)| loaded != name);
                if effect == Effect::LoadAdapter {
                    self.adapters.push((name.to_owned(), call));
                }
            }
            Effect::Sleep => {
                self.weights_awake =
                    path != "/sleep" && (self.weights_awake || self.sleep.is_empty());
                self.cache_awake = false;
                self.sleep.push(call);
            }
            Effect::Wake => self.wake(call),
            Effect::Pause => self.pause = Some(call),
            Effect::Resume => self.pause = None,
            Effect::Setting => drop(self.settings.insert(path.clone(), call)),
            Effect::Rpc if only_reloads_weights(&json) => {}
            Effect::Rpc | Effect::Weights => drop(self.unrepeatable.get_or_insert(path.clone())),
        }
        if self.kept().map(|call| CALL_BYTES + call.body.len()).sum::<u64>() > JOURNAL_BYTES {
            self.unrepeatable.get_or_insert(path);
        }
        if let Some(call) = self.unrepeatable.take() {
            *self = Journal { unrepeatable: Some(call), ..Journal::default() };
        }
    }

    fn wake(&mut self, call: Call) {
        let query = call.query().split('&');
        let tags: Vec<_> = query.filter_map(|pair| pair.strip_prefix("tags=")).collect();
        self.weights_awake |= tags.is_empty() || tags.contains(&"weights");
        self.cache_awake |= tags.is_empty() || tags.contains(&"kv_cache");
        if self.weights_awake && self.cache_awake {
            self.sleep.clear();
        } else if !self.sleep.is_empty() {
            self.sleep.push(call);
        }
    }

    pub fn has_adapter(&self, name: &str) -> bool {
        self.adapters.iter().any(|(loaded, _)| loaded == name)
    }

    /// Sleep comes last, as a sleeping server can load nothing.
    fn kept(&self) -> impl Iterator<Item = &Call> {
        let adapters = self.adapters.iter().map(|(_, call)| call);
        self.settings.values().chain(adapters).chain(&self.pause).chain(&self.sleep)
    }

    pub fn calls(&self) -> Result<Vec<&Call>, Error> {
        match &self.unrepeatable {
            Some(call) => Err(Error::CannotReplay { call: call.clone() }),
            None => Ok(self.kept().collect()),
        }
    }
}

pub fn adapter_name(body: &Value) -> Option<&str> {
    body["lora_name"].as_str().or(body["name"].as_str())
}

/// Reading the model's own files again is what a new server has just done.
fn only_reloads_weights(rpc: &Value) -> bool {
    rpc["method"] == "reload_weights"
        && rpc["args"].as_array().is_none_or(Vec::is_empty)
        && rpc["kwargs"].as_object().is_none_or(serde_json::Map::is_empty)
}
