//! The calls that change a server's state, and the shortest list that takes a new server there.

use std::collections::BTreeMap;

use hyper::Method;
use serde_json::{Value, json};

use crate::Error;
use crate::files::{Files, Source};
use crate::request::Call;

/// Far more than any real use needs, as calls that undo each other are dropped.
const JOURNAL_BYTES: u64 = 64 << 20;
/// Charged for each call's headers.
const CALL_BYTES: u64 = 1024;
const KEPT_NAMES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// Leaves nothing behind, so a server that misses it need not make up for it.
    Passing,
    /// A new server has empty caches, but one that was suspended must still empty them.
    ResetCache,
    LoadAdapter,
    UnloadAdapter,
    Sleep,
    Wake,
    Pause,
    Resume,
    /// Only the latest call to the route matters.
    Setting,
    /// Reads the weights from disk again.
    Reload,
    /// Runs any other method of the workers.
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
            _ if path.starts_with("/reset_") && path.ends_with("_cache") => Self::ResetCache,
            _ if path.starts_with("/checkpoint/") => Self::Weights,
            _ => return None,
        })
    }

    /// Whether answers differ afterwards, so that all replicas must have it or none.
    pub fn changes_weights(self) -> bool {
        use Effect::{LoadAdapter, Reload, Rpc, UnloadAdapter, Weights};
        matches!(self, LoadAdapter | UnloadAdapter | Reload | Rpc | Weights)
    }
}

/// A call that changes state, with what it has the servers read.
pub struct Change {
    pub effect: Effect,
    pub call: Call,
    /// `None` if the body is too large to keep.
    pub body: Option<Value>,
    pub source: Option<Source>,
}

impl Change {
    pub async fn read(effect: Effect, call: Call) -> Change {
        let Some(bytes) = call.body.small_copy().await else {
            return Change { effect, call, body: None, source: None };
        };
        let body = serde_json::from_slice(&bytes).unwrap_or(Value::Null);
        let is_reload = effect == Effect::Rpc && body["method"] == "reload_weights";
        let effect = if is_reload { Effect::Reload } else { effect };
        Change { effect, call: call.with_body(bytes), body: Some(body), source: None }
    }

    /// Whether another server can be given the same change later.
    pub fn is_repeatable(&self) -> bool {
        self.body.is_some() && !matches!(self.effect, Effect::Rpc | Effect::Weights)
    }

    pub fn adapter(&self) -> Option<String> {
        let in_body =
            self.body.as_ref().and_then(|it| it["lora_name"].as_str().or(it["name"].as_str()));
        self.call.path().strip_prefix("/adapters/").or(in_body).map(String::from)
    }

    /// Where the body names the files to read.
    pub fn path(&mut self) -> Option<&mut Value> {
        let places: &[&str] = match self.effect {
            Effect::LoadAdapter => &["/lora_path", "/src"],
            Effect::Reload => &["/kwargs/weights_path", "/args/1"],
            _ => &[],
        };
        let body = self.body.as_mut()?;
        let place =
            places.iter().find(|place| body.pointer(place).is_some_and(Value::is_string))?;
        body.pointer_mut(place)
    }

    pub fn set_weights_path(&mut self, path: &str) {
        let keywords = self.body.as_mut().map(|body| &mut body["kwargs"]);
        if let Some(keywords) = keywords.filter(|it| it.is_null() || it.is_object()) {
            keywords["weights_path"] = path.into();
        }
    }

    /// A call that unloads the adapter which this one names.
    pub fn unloading(&self) -> Call {
        let body = json!({"lora_name": self.adapter()}).to_string();
        self.call.redirected(Method::POST, "/v1/unload_lora_adapter", body)
    }
}

/// Whether these calls are few and small enough to keep.
pub fn fits<'a>(calls: impl Iterator<Item = &'a Call>) -> bool {
    calls.map(|call| CALL_BYTES + call.body.len()).sum::<u64>() <= JOURNAL_BYTES
}

#[derive(Default)]
pub struct Journal {
    pub has_admitted: bool,
    /// The serials of the replicas that share a group with a trainer.
    pub transfer_group: Vec<u32>,
    pub weights: Source,
    reload: Option<Call>,
    /// The adapters of the servers' command that are still as it loaded them.
    first_adapters: BTreeMap<String, Source>,
    /// The calls that unload the others.
    unloads: Vec<Call>,
    /// In the order of loading, which decides what vLLM evicts first.
    adapters: Vec<(String, Call, Source)>,
    settings: BTreeMap<String, Call>,
    pause: Option<Call>,
    /// The sleeps, partial wake-ups and reloads since the servers were last fully awake.
    sleep: Vec<Call>,
    weights_awake: bool,
    cache_awake: bool,
    /// The first call that no new server can be brought past.
    unrepeatable: Option<String>,
}

impl Journal {
    /// To be made before any server starts to read its files.
    pub async fn new(files: &dyn Files) -> Journal {
        let mut journal = Journal { weights: Source::now(files, None).await, ..Journal::default() };
        for (name, path) in files.adapters() {
            journal.first_adapters.insert(name, Source::now(files, Some(path)).await);
        }
        journal
    }

    /// Notes a change that succeeded.
    pub fn record(&mut self, mut change: Change) {
        let (path, source) = (change.call.path().into_owned(), change.source.take());
        let (call, source) = (change.call.clone(), source.unwrap_or_default());
        match change.effect {
            Effect::Passing | Effect::ResetCache => {}
            _ if change.body.is_none() => drop(self.unrepeatable.get_or_insert(path.clone())),
            Effect::LoadAdapter | Effect::UnloadAdapter => {
                let name = change.adapter().unwrap_or_default();
                self.adapters.retain(|(loaded, ..)| *loaded != name);
                self.unloads.extend(self.first_adapters.remove(&name).map(|_| change.unloading()));
                if change.effect == Effect::LoadAdapter {
                    self.adapters.push((name, call, source));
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
            Effect::Reload => {
                // A deep sleep discards the weights, so the reload after it must follow it again.
                self.sleep.retain(|kept| kept.path() != path);
                self.sleep.extend((!self.sleep.is_empty()).then(|| call.clone()));
                (self.reload, self.weights) = (Some(call), source);
            }
            Effect::Rpc | Effect::Weights => drop(self.unrepeatable.get_or_insert(path.clone())),
        }
        if !fits(self.kept()) {
            self.unrepeatable.get_or_insert(path);
        }
        if self.is_closed() {
            // The adapters' names still tell a new one from one that is replaced.
            self.adapters.drain(..self.adapters.len().saturating_sub(KEPT_NAMES));
            self.sleep.clear();
        }
    }

    /// Whether no further server can be admitted.
    pub fn is_closed(&self) -> bool {
        self.unrepeatable.is_some()
    }

    /// The first of the files that a new server would not find as the others did.
    pub async fn changed_source(&self, files: &dyn Files) -> Option<String> {
        let mut sources = vec![&self.weights];
        sources.extend(self.first_adapters.values());
        sources.extend(self.adapters.iter().map(|(.., source)| source));
        for source in sources {
            if source.has_changed(files).await {
                return Some(source.name().into());
            }
        }
        None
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
        self.first_adapters.contains_key(name) || self.adapters.iter().any(|(it, ..)| it == name)
    }

    /// Sleep comes last, as a sleeping server can load nothing.
    fn kept(&self) -> impl Iterator<Item = &Call> {
        let adapters = self.unloads.iter().chain(self.adapters.iter().map(|(_, call, _)| call));
        self.reload
            .iter()
            .chain(self.settings.values())
            .chain(adapters)
            .chain(&self.pause)
            .chain(&self.sleep)
    }

    pub fn calls(&self) -> Result<Vec<&Call>, Error> {
        match &self.unrepeatable {
            Some(call) => Err(Error::CannotReplay { call: call.clone() }),
            None => Ok(self.kept().collect()),
        }
    }
}
