//! Which calls change a server's state, and in what way.

use hyper::Method;
use serde_json::{Value, json};

use crate::journal::files::Source;
use crate::request::Call;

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
