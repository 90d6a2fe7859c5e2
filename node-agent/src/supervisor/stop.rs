//! The signals that ask a supervisor to stop.

use super::{Event, Events};
use crate::os::raw;
use anyhow::Result;
use nix::sys::signal::Signal;
use slurm_vllm_plan::ending::Outcome;
use std::task::Poll;
use tokio::signal::unix::{SignalKind, signal};

/// What `slurm-vllm stop` sends.
pub const DISMISS: Signal = Signal::SIGPWR;
/// What the wrapper sends to the services that a script has left running.
pub const SCRIPT_ENDED: Signal = Signal::SIGSTKFLT;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// One that vLLM stops for. Its sender may have signalled the engines too.
    Signal(Signal),
    Dismissed,
    ScriptEnded,
}

impl Stop {
    pub fn outcome(self) -> Outcome {
        if self == Self::Dismissed { Outcome::Stopped } else { Outcome::Signalled }
    }

    pub fn status_before_ready(self) -> i32 {
        128 + if let Self::Signal(signal) = self { signal } else { Signal::SIGTERM } as i32
    }
}

impl std::fmt::Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("it was stopped")
    }
}

impl std::error::Error for Stop {}

pub fn listen(events: &Events) -> Result<()> {
    // As vLLM: deaf to HUP under nohup, but not to the INT that a shell ignores for `&`.
    let hangup = (!raw::is_ignored(Signal::SIGHUP)).then_some(Signal::SIGHUP);
    let vllms = [Signal::SIGTERM, Signal::SIGINT]
        .into_iter()
        .chain(hangup)
        .map(|signal| (signal, Stop::Signal(signal)));
    // In this order, since a script's last `pkill` comes just before its end.
    let all = vllms.chain([(DISMISS, Stop::Dismissed), (SCRIPT_ENDED, Stop::ScriptEnded)]);
    let streams = all.map(|(heard, stop)| Ok((signal(SignalKind::from_raw(heard as i32))?, stop)));
    let (mut streams, events) = (streams.collect::<Result<Vec<_>>>()?, events.clone());
    tokio::spawn(std::future::poll_fn(move |context| {
        for (stream, stop) in &mut streams {
            while let Poll::Ready(Some(())) = stream.poll_recv(context) {
                let _ = events.send(Event::Stop(*stop));
            }
        }
        Poll::<()>::Pending
    }));
    Ok(())
}
