//! What asks a supervisor to stop.

use super::Events;
use crate::host::os::raw;
use anyhow::Result;
use nix::sys::signal::Signal;
use slurm_vllm_control::service::{Event, Stop};
use slurm_vllm_gateway::Gateway;
use slurm_vllm_gateway::probe::{self, Target};
use std::task::Poll;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};

/// What `slurm-vllm stop` sends.
pub const DISMISS: Signal = Signal::SIGPWR;
/// What the wrapper sends to the services that a script has left running.
pub const SCRIPT_ENDED: Signal = Signal::SIGSTKFLT;
const CLEARING_TIME: Duration = Duration::from_secs(4);
/// For the requests under way at `slurm-vllm stop`. Those who wait for our leases wait for longer.
pub const DRAINING_TIME: Duration = Duration::from_secs(240);
/// No event says that a server with no gateway has finished its requests.
const ASK_EVERY: Duration = Duration::from_millis(250);

/// Stops the service once its requests have ended. `target` is its server, if it has no gateway.
pub async fn after_draining(gateway: Option<Gateway>, target: Option<Target>, events: Events) {
    let is_busy = async |target| {
        let counters = probe::counters(target).await.unwrap_or_default();
        counters.iter().any(|rank| rank.running + rank.waiting > 0)
    };
    if let Some(gateway) = gateway {
        gateway.close(DRAINING_TIME).await;
    } else if let Some(target) = &target {
        let _ = tokio::time::timeout(DRAINING_TIME, async {
            while is_busy(target).await {
                tokio::time::sleep(ASK_EVERY).await;
            }
        })
        .await;
    }
    events.send(Event::Stop(Stop::Dismissed));
}

/// Once Slurm is ending the job, the script's trap may still use the service. It stops just before
/// Slurm's KILL, which would leave its files on every node.
pub async fn before_kill(job: u32, events: Events) {
    // At a time limit, the steps get TERM just before the job is marked as ending.
    for pause in [Duration::ZERO, CLEARING_TIME / 2] {
        tokio::time::sleep(pause).await;
        if let Ok(Some(at)) =
            tokio::task::spawn_blocking(move || crate::host::slurm::time_of_kill(job)).await
        {
            let left = at.saturating_duration_since(std::time::Instant::now());
            tokio::time::sleep(left.saturating_sub(CLEARING_TIME + pause)).await;
            events.send(Event::Stop(Stop::Signal(Signal::SIGTERM)));
            return;
        }
    }
}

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
                events.send(Event::Stop(*stop));
            }
        }
        Poll::<()>::Pending
    }));
    Ok(())
}
