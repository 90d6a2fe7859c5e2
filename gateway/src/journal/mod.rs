//! The shortest list of calls that takes a new server to the state of the others.

pub mod change;
pub mod files;
pub mod missed;

use std::collections::BTreeMap;

use crate::error::Error;
use crate::journal::change::{Change, Effect};
use crate::journal::files::{Files, Source};
use crate::request::Call;

/// Far more than any real use needs, as calls that undo each other are dropped.
const JOURNAL_BYTES: u64 = 64 << 20;
/// Charged for each call's headers.
const CALL_BYTES: u64 = 1024;
/// How many adapters' names are remembered once no server can join any more.
const KEPT_NAMES: usize = 1024;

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
    /// The calls that unload the command's other adapters.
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
