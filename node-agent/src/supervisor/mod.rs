//! The supervisor: one for each service. To the script it is the `vllm serve` process.

mod arrange;
mod console;
mod download;
mod endpoint;
mod failure;
mod files;
mod group;
mod inventory;
mod links;
mod own_ray;
mod report;
mod running;
mod service;
mod state;
mod step;
mod usage;
mod watch;
mod weights;

pub use report::shape;
pub use service::{DISMISS, name_lease};

use crate::call::Call;
use crate::os::{self, raw};
use crate::record::{Condition, Record};
use crate::wire::FromAgent;
use crate::wrapper::Note;
use anyhow::Result;
use console::Console;
use links::{Link, Links};
use nix::sys::signal::Signal;
use service::Service;
use slurm_vllm_plan::options::Options;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

/// The gateway is all that uses more than one.
const MOST_THREADS: usize = 4;
/// For dismissed agents to clear up; a step with a lost node never ends by itself.
const STEP_END_TIME: Duration = Duration::from_secs(5);
const LOST_STEP_END_TIME: Duration = Duration::from_millis(1500);

#[derive(Debug)]
enum Event {
    Joined(usize, Link),
    Agent(usize, FromAgent),
    Lost(usize, String),
    StepSaid(String),
    StepEnded(Vec<String>),
    Watched {
        group: usize,
        run: u32,
        verdict: watch::Verdict,
    },
    /// The gateway has had a request.
    Busy,
    Signal(Signal),
    Tick,
}

type Events = mpsc::UnboundedSender<Event>;

/// A signal came before anything ran.
#[derive(Debug)]
struct Interrupted(Signal);

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "stopped by {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

/// Runs a service to its end, and returns the status to exit with.
pub fn serve(call: Call, options: Options, name: Option<String>) -> Result<i32> {
    // The job's warnings are for its script.
    raw::ignore(&[Signal::SIGUSR1, Signal::SIGUSR2]);
    os::raise_open_files();
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let status = runtime.block_on(async {
        let console = Console::start();
        let (events, inbox) = mpsc::unbounded_channel();
        listen_for_signals(&events, &console)?;
        let status = match Service::new(call, options, name, console.clone(), events).await {
            Ok((service, hosts)) => run(&service, hosts, inbox).await,
            Err(error) => {
                console.fail(&format!("error: {error:#}"));
                1
            }
        };
        console.flush().await;
        Ok(status)
    });
    runtime.shutdown_background();
    status
}

fn listen_for_signals(events: &Events, console: &Console) -> Result<()> {
    // As vLLM: deaf to HUP under nohup, but not to the INT that a shell ignores for `&`.
    let hangup = (!raw::is_ignored(Signal::SIGHUP)).then_some(Signal::SIGHUP);
    for heard in [Signal::SIGTERM, Signal::SIGINT, DISMISS].into_iter().chain(hangup) {
        let (mut signals, events, console) =
            (signal(SignalKind::from_raw(heard as i32))?, events.clone(), console.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                if heard == DISMISS {
                    console.say("stopping, as `slurm-vllm stop` asked");
                    console.note(Note::Dismissed);
                }
                let _ = events.send(Event::Signal(if heard == DISMISS {
                    Signal::SIGTERM
                } else {
                    heard
                }));
            }
        });
    }
    Ok(())
}

async fn run(
    service: &Service,
    hosts: Vec<step::Host>,
    inbox: mpsc::UnboundedReceiver<Event>,
) -> i32 {
    let mut record = service.first_record();
    service.write_record(&mut record);
    let mut links = Links::new(hosts, inbox);
    let mut steps = None;
    let outcome = start_and_serve(service, &mut links, &mut steps, &mut record).await;
    service.tenant.announce_stop();
    let status = outcome.unwrap_or_else(|error| {
        let interrupted = error.downcast_ref::<Interrupted>().map(|signal| 128 + signal.0 as i32);
        record.state = if interrupted.is_some() { Condition::Stopped } else { Condition::Failed };
        if interrupted.is_none() {
            let report =
                crate::agent::Redactor::new(&service.secrets()).text(format!("error: {error:#}"));
            service.console.fail(record.failure.insert(report));
        }
        service.write_record(&mut record);
        interrupted.unwrap_or(1)
    });
    let patience =
        if links.any_lost || !links.all_came() { LOST_STEP_END_TIME } else { STEP_END_TIME };
    // An agent that comes late finds its connection closed as well.
    drop(links);
    if let Some(steps) = steps {
        steps.finish(patience).await;
    }
    status
}

async fn start_and_serve(
    service: &Service,
    links: &mut Links,
    steps: &mut Option<step::Steps>,
    record: &mut Record,
) -> Result<i32> {
    let (listener, port, _lease) = service.tenant.listen(service.site.ports())?;
    let mut interfaces = os::net::interfaces();
    interfaces.retain(|interface| interface.is_routable() || interface.address.is_loopback());
    interfaces.sort_by_key(|interface| (!interface.is_routable(), interface.address.is_ipv6()));
    let addresses: Vec<SocketAddr> =
        interfaces.iter().map(|interface| SocketAddr::new(interface.address, port)).collect();
    *steps = Some(step::Steps::start(
        service.job,
        &links.hosts,
        service.fewest_gpus,
        &addresses,
        &service.secret,
        &service.events,
    )?);
    tokio::spawn(links::accept(
        listener,
        service.secret.clone(),
        links.hosts.clone(),
        Arc::new(service.setup()),
        service.events.clone(),
    ));

    let nodes = 0..links.hosts.len();
    let joining = links.gather(nodes, service.patience, &service.console, |_| Some(()));
    let (_, homework) = tokio::try_join!(joining, async {
        // It runs the script's Python, which may hang as the server would have.
        let late = |_| {
            anyhow::anyhow!(
                "the script's Python or its files did not answer in time; check their file system"
            )
        };
        tokio::time::timeout(service.patience, arrange::homework(service)).await.map_err(late)?
    })?;
    let arranged = arrange::arrange(service, links, homework).await?;
    running::run(service, links, arranged, record).await
}
