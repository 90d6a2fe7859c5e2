//! The state changes that a suspended server has missed, in the order in which the others had them.

use std::collections::VecDeque;

use crate::error::Error;
use crate::journal::change::{Change, Effect};
use crate::journal::files::Source;
use crate::journal::{self};
use crate::request::Call;

#[derive(Clone)]
pub struct MissedCall {
    pub call: Call,
    /// The files that it reads, as the other servers found them.
    pub source: Option<Source>,
    effect: Effect,
    adapter: Option<String>,
    /// It loads an adapter that this server does not have in any version.
    is_new_adapter: bool,
}

#[derive(Default)]
pub struct Missed {
    calls: VecDeque<MissedCall>,
    /// The routes of the changes that it was sent and has not answered. It may have made them or not.
    unanswered: Vec<String>,
    /// Why no calls can bring it up to date.
    stale: Option<String>,
}

impl Missed {
    /// Adds a change that the others have made, and drops the calls that it makes needless.
    pub fn add(&mut self, change: &Change, is_new_adapter: bool) {
        let (effect, adapter) = (change.effect, change.adapter());
        if self.stale.is_some() {
            return;
        }
        let is_replaced = |old: &MissedCall| match effect {
            Effect::LoadAdapter | Effect::UnloadAdapter => {
                old.effect == Effect::LoadAdapter && old.adapter == adapter
            }
            Effect::Reload => old.effect == Effect::Reload,
            Effect::Setting | Effect::ResetCache => old.call.target() == change.call.target(),
            // A sleep or a pause also empties caches, so each one is repeated even if it is over.
            _ => false,
        };
        let replaced = self.calls.iter().position(is_replaced).and_then(|at| self.calls.remove(at));
        let is_new_adapter = is_new_adapter || replaced.is_some_and(|old| old.is_new_adapter);
        if !(effect == Effect::UnloadAdapter && is_new_adapter) {
            let (call, source) = (change.call.clone(), change.source.clone());
            self.calls.push_back(MissedCall { call, source, effect, adapter, is_new_adapter });
        }
        if !change.is_repeatable() || !journal::fits(self.calls.iter().map(|it| &it.call)) {
            let route = change.call.path();
            self.note_stale(format!("it missed a call to {route} that cannot be repeated"));
        }
    }

    pub fn note_stale(&mut self, reason: String) {
        self.stale.get_or_insert(reason);
        self.calls.clear();
    }

    pub fn note_sent(&mut self, call: &Call) {
        self.unanswered.push(call.path().into());
    }

    pub fn note_answered(&mut self, route: &str) {
        if let Some(at) = self.unanswered.iter().position(|sent| sent == route) {
            self.unanswered.remove(at);
        }
    }

    /// The server has made the first of its [`calls`](Self::calls).
    pub fn note_made(&mut self) {
        if let Some(made) = self.calls.pop_front() {
            self.note_answered(&made.call.path());
        }
    }

    /// The calls that bring the server up to date, if any can.
    pub fn calls(&self) -> Result<Vec<MissedCall>, Error> {
        let reason = match (&self.unanswered[..], &self.stale) {
            ([route, ..], _) => format!("it is not known whether it carried out a call to {route}"),
            (_, Some(reason)) => reason.clone(),
            _ => return Ok(self.calls.iter().cloned().collect()),
        };
        Err(Error::CannotResume { reason })
    }
}
