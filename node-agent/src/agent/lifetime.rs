//! Decides when an agent ends, from Slurm's TERM and from what it knows of its supervisor.

use crate::channel::uplink::{Contact, Outbox};
use slurm_vllm_control::messages::FromAgent;
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::debug;

/// An agent that waited for Slurm's KILL would leave its files. Its step would also have too little
/// time to report to a frozen srun, and Slurm would drain this node for that.
const SILENCE_AFTER_TERM: Duration = Duration::from_secs(6);
/// A TERM that the job outlives by this much was only a warning.
const TERM_MEMORY: Duration = Duration::from_secs(600);
/// After this much silence, the agent starts to ask Slurm about the script's node.
const SILENCE_BEFORE_ASKING: Duration = Duration::from_secs(20);

#[derive(Debug, PartialEq)]
pub enum Ending {
    /// The service or the job is over.
    Finished,
    /// The script's node was lost, and the job may go on without it.
    Orphaned,
    /// Slurm has killed the agent's anchor.
    Killed,
}

/// Returns when the agent is to end. `next_term` waits for a TERM, and `ask_slurm` runs for as long
/// as the supervisor stays silent.
pub async fn until_end<F: Future<Output = ()> + Send + 'static>(
    mut contact: watch::Receiver<Contact>,
    outbox: Outbox,
    mut next_term: impl AsyncFnMut(),
    ask_slurm: impl Fn() -> F,
) -> Ending {
    let (mut terminated_at, mut asking) = (None::<Instant>, JoinSet::new());
    loop {
        let changed = tokio::select! {
            biased;
            () = next_term() => {
                debug!("got TERM");
                terminated_at = Some(Instant::now());
                let _ = outbox.send(FromAgent::Signalled);
                continue;
            }
            changed = contact.changed() => changed,
        };
        let is_terminated = terminated_at.is_some_and(|at| at.elapsed() < TERM_MEMORY);
        match changed.map_or(Contact::Closed, |()| *contact.borrow_and_update()) {
            Contact::Lost if !is_terminated => return Ending::Orphaned,
            Contact::Lost | Contact::Closed => return Ending::Finished,
            Contact::Silent(time) if is_terminated && time >= SILENCE_AFTER_TERM => {
                return Ending::Finished;
            }
            Contact::Silent(time) if time < SILENCE_BEFORE_ASKING => asking = JoinSet::new(),
            // The engines go on meanwhile, since the supervisor may come back.
            Contact::Silent(time) if asking.is_empty() => {
                debug!(?time, "the supervisor is silent; asking Slurm about its node");
                asking.spawn(ask_slurm());
            }
            Contact::Silent(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Arc;
    use tokio::sync::{Notify, mpsc};
    use tokio::task::JoinHandle;

    struct Agent {
        contact: watch::Sender<Contact>,
        term: Arc<Notify>,
        told: mpsc::UnboundedReceiver<FromAgent>,
        /// Each run of `ask_slurm` holds one more reference.
        asking: Arc<()>,
        ending: JoinHandle<Ending>,
    }

    impl Agent {
        fn start() -> Self {
            let (contact, watched) = watch::channel(Contact::Silent(Duration::ZERO));
            let ((outbox, told), term) = (mpsc::unbounded_channel(), Arc::new(Notify::new()));
            let (heard, asking) = (term.clone(), Arc::new(()));
            let weak = Arc::downgrade(&asking);
            let ask = move || {
                let held = weak.upgrade();
                async move {
                    std::future::pending::<()>().await;
                    drop(held);
                }
            };
            let next_term = async move || heard.notified().await;
            let ending = tokio::task::spawn_local(until_end(watched, outbox, next_term, ask));
            Self { contact, term, told, asking, ending }
        }

        /// The clock is paused, so the sleep ends once every task has had its turn.
        async fn hear(&self, contact: Contact) {
            self.contact.send_replace(contact);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }

        async fn terminate(&mut self) {
            self.term.notify_one();
            assert_eq!(self.told.recv().await, Some(FromAgent::Signalled));
        }
    }

    #[tokio::test(flavor = "local", start_paused = true)]
    async fn slurm_is_asked_during_a_long_silence_and_a_lost_node_makes_an_orphan() {
        let agent = Agent::start();
        for (seconds, runs) in [(19, 0), (20, 1), (200, 1), (1, 0)] {
            agent.hear(Contact::Silent(Duration::from_secs(seconds))).await;
            assert_eq!(Arc::strong_count(&agent.asking) - 1, runs, "after {seconds}s");
        }
        agent.hear(Contact::Lost).await;
        assert_eq!(agent.ending.await.unwrap(), Ending::Orphaned);
    }

    #[tokio::test(flavor = "local", start_paused = true)]
    async fn a_short_silence_ends_the_agent_only_after_a_recent_term() {
        let mut agent = Agent::start();
        agent.terminate().await;
        tokio::time::sleep(TERM_MEMORY).await;
        agent.hear(Contact::Silent(SILENCE_AFTER_TERM)).await;
        assert!(!agent.ending.is_finished());
        agent.terminate().await;
        agent.hear(Contact::Silent(SILENCE_AFTER_TERM)).await;
        assert_eq!(agent.ending.await.unwrap(), Ending::Finished);
    }
}
