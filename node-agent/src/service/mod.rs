//! The supervisor: one for each service. To the script it is the `vllm serve` process.
//!
//! `slurm_vllm_control::service` decides. This layer brings it events and carries out its actions.

mod agents;
mod as_written;
mod console;
mod context;
mod copies;
mod download;
mod endpoint;
mod extra;
mod files;
mod holders;
mod inspect;
mod listing;
mod name;
mod offline;
mod own_ray;
mod published;
mod reporter;
mod srun;
mod stop;
mod supervisor;
mod territory;
mod transfer;
mod versions;
mod watch;

pub use context::fail_before_start;
pub use name::name_lease;
pub use srun::own_step_flags;
pub use stop::{DISMISS, DRAINING_TIME, SCRIPT_ENDED};

use crate::channel::agents::Link;
use crate::channel::lifeline::Lifeline;
use crate::host::Redactor;
use crate::host::os::{self, raw};
use crate::invocation::call::Call;
use anyhow::Result;
use console::Console;
use context::{Service, record_early_failure};
use nix::sys::signal::Signal;
use slurm_vllm_control::ending::{Address, Outcome};
use slurm_vllm_control::service::{Event, Started};
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::vllm::command::Verb;
use std::sync::Arc;
use tokio::sync::mpsc;

/// The gateway is all that uses more than one.
const MOST_THREADS: usize = 4;

/// What the supervisor's tasks tell it. Some bring a resource along with their event.
enum Input {
    Event(Event),
    Joined(NodeId, Link),
    Inspected(Box<inspect::Inspected>, Option<extra::Jobs>),
    /// An extra job has said that it has started, and Slurm has said what it has.
    Rang(u32, Lifeline),
    JobStarted(Started, srun::StepShape),
    EndpointOpened(endpoint::Front),
    /// The steps of the first agents have ended, so new ones can start.
    StepsFinished,
}

#[derive(Clone)]
struct Events(mpsc::UnboundedSender<Input>);

impl Events {
    fn send(&self, event: Event) {
        self.bring(Input::Event(event));
    }

    /// Nobody listens once the service is over.
    fn bring(&self, input: Input) {
        let _ = self.0.send(input);
    }

    /// For the end of a task that the service cannot do without.
    fn bring_or_fail(&self, result: Result<Input>) {
        self.bring(
            result.unwrap_or_else(|error| Input::Event(Event::Failed(format!("{error:#}")))),
        );
    }
}

type Inbox = mpsc::UnboundedReceiver<Input>;

/// Runs a service to its end, and returns the status to exit with.
pub fn serve(call: Call, options: Options, name: Option<String>) -> Result<i32> {
    if let Some(status) = as_written::run_unknown_batch(&call)? {
        return Ok(status);
    }
    // The job's warnings are for its script.
    raw::ignore(&[Signal::SIGUSR1, Signal::SIGUSR2]);
    os::raise_limits();
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let status = runtime.block_on(async {
        let (events, inbox) = mpsc::unbounded_channel();
        let events = Events(events);
        stop::listen(&events)?;
        let address = endpoint::address(&call, &options);
        let console = Console::start(address.clone(), options.ray);
        let status = begin(call, options, name, &address, &console, (events, inbox)).await;
        console.flush().await;
        Ok(status)
    });
    runtime.shutdown_background();
    // vLLM has no handler for HUP, and a parent can tell that death from an exit.
    if matches!(status, Ok(status) if status == 128 + libc::SIGHUP) {
        raw::die_of(libc::SIGHUP);
    }
    status
}

/// A script outlives the service of its `LLM`, and its own status says how the work went.
fn outcome_of(verb: Verb, outcome: Outcome) -> Outcome {
    if verb == Verb::Llm { Outcome::Signalled } else { outcome }
}

async fn begin(
    call: Call,
    options: Options,
    name: Option<String>,
    address: &Address,
    console: &Console,
    (events, mut inbox): (Events, Inbox),
) -> i32 {
    let (flags, secrets, given_name) = (call.flags.clone(), call.secrets(), name.clone());
    let verb = call.server.verb;
    let fail = |error: anyhow::Error, outcome| {
        let outcome = outcome_of(verb, outcome);
        let report = Redactor::new(&secrets).text(format!("error: {error:#}"));
        console.fail(&report);
        console.ended(outcome, None);
        record_early_failure(&report, outcome, given_name.clone(), &flags);
        1
    };
    // First of all, since the script is already asking whoever has that port.
    if let Address::Port(port) = *address
        && call.container.as_ref().is_none_or(|it| !it.has_private_network())
        && let Err(error) = endpoint::check_port(flags.value("host"), port, None).await
    {
        return fail(error, Outcome::EndpointTaken);
    }
    tokio::select! {
        settled = Service::new(call, options, name, console.clone(), events) => match settled {
            Ok(service) => supervisor::run(Arc::new(service), inbox).await,
            Err(error) => fail(error, Outcome::Failed),
        },
        Some(Input::Event(Event::Stop(stop))) = inbox.recv() => {
            console.ended(outcome_of(verb, stop.outcome()), None);
            stop.status_before_ready()
        }
    }
}
