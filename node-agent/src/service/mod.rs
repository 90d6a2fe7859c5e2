//! The supervisor: one for each service. To the script it is the `vllm serve` process.

mod arrange;
mod console;
mod context;
mod copies;
mod download;
mod endpoint;
mod failure;
mod files;
mod group;
mod holders;
mod inventory;
mod links;
mod listing;
mod own_ray;
mod report;
mod restarts;
mod running;
mod state;
mod step;
mod stop;
mod territory;
mod transfer;
mod usage;
mod versions;
mod watch;
mod weights;

pub use context::{fail_before_start, name_lease};
pub use report::shape;
pub use stop::{DISMISS, SCRIPT_ENDED};

use crate::channel::agents::Link;
use crate::host::Redactor;
use crate::host::os::{self, raw};
use crate::invocation::call::Call;
use anyhow::{Context, Result};
use console::Console;
use context::{Service, record_early_failure};
use endpoint::DEFAULT_PORT;
use inventory::CrossesSteps;
use links::Links;
use nix::sys::signal::Signal;
use slurm_vllm_control::ending::{Address, Outcome};
use slurm_vllm_control::messages::FromAgent;
use slurm_vllm_control::record::{Condition, Record};
use slurm_vllm_plan::options::Options;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use step::Steps;
use stop::Stop;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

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
    Stop(Stop),
    Tick,
}

type Events = mpsc::UnboundedSender<Event>;

type Inbox = mpsc::UnboundedReceiver<Event>;

/// Runs a service to its end, and returns the status to exit with.
pub fn serve(call: Call, options: Options, name: Option<String>) -> Result<i32> {
    // The job's warnings are for its script.
    raw::ignore(&[Signal::SIGUSR1, Signal::SIGUSR2]);
    os::raise_limits();
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let status = runtime.block_on(async {
        let (events, inbox) = mpsc::unbounded_channel();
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

async fn begin(
    call: Call,
    options: Options,
    name: Option<String>,
    address: &Address,
    console: &Console,
    (events, mut inbox): (Events, Inbox),
) -> i32 {
    let (flags, secrets, given_name) = (call.flags.clone(), call.secrets(), name.clone());
    let fail = |error: anyhow::Error, outcome| {
        let report = Redactor::new(&secrets).text(format!("error: {error:#}"));
        console.fail(&report);
        console.ended(outcome, None);
        record_early_failure(&report, outcome, given_name.clone(), &flags);
        1
    };
    // First of all, since the script is already asking whoever has that port.
    if let Address::Port(port) = *address
        && let Err(error) = endpoint::check_port(flags.value("host"), port, None).await
    {
        return fail(error, Outcome::EndpointTaken);
    }
    tokio::select! {
        settled = Service::new(call, options, name, console.clone(), events) => match settled {
            Ok((service, hosts)) => run(&service, hosts, inbox).await,
            Err(error) => fail(error, Outcome::Failed),
        },
        Some(Event::Stop(stop)) = inbox.recv() => {
            console.ended(stop.outcome(), None);
            stop.status_before_ready()
        }
    }
}

async fn run(service: &Service, hosts: Vec<step::Host>, inbox: Inbox) -> i32 {
    let mut record = service.first_record();
    service.write_record(&mut record);
    let mut links = Links::new(hosts, service.silence_limit(), inbox);
    let mut steps = None;
    let result = start_and_serve(service, &mut links, &mut steps, &mut record).await;
    service.owner.announce_stop();
    let status = result.unwrap_or_else(|error| match error.downcast_ref::<Stop>() {
        Some(stop) => {
            (record.state, record.outcome) = (Condition::Stopped, Some(stop.outcome()));
            stop.status_before_ready()
        }
        None => {
            let report = Redactor::new(&service.secrets()).text(format!("error: {error:#}"));
            service.console.fail(record.failure.insert(report));
            (record.state, record.outcome) = (Condition::Failed, Some(Outcome::Failed));
            1
        }
    });
    // Another server that was still loading at the first look may have taken the port since.
    if let (Some(Outcome::Failed), None, Some(port), false) = (
        record.outcome,
        record.seconds_to_ready,
        record.port,
        service.request.options.starts_first(),
    ) && endpoint::check_port(service.call.flags.value("host"), port, Some(&service.owner))
        .await
        .is_err()
    {
        record.outcome = Some(Outcome::EndpointTaken);
    }
    let lost_node = links.lost.clone().filter(|_| record.state == Condition::Failed);
    service.console.ended(record.outcome.unwrap_or(Outcome::Signalled), lost_node.clone());
    service.write_record(&mut record);

    let patience =
        if links.lost.is_some() || !links.all_came() { LOST_STEP_END_TIME } else { STEP_END_TIME };
    // An agent that comes late finds its connection closed as well.
    let mut inbox = links.close();
    let mut stopped =
        tokio::spawn(
            async move { while !matches!(inbox.recv().await, Some(Event::Stop(_)) | None) {} },
        );
    if let Some(steps) = steps {
        steps.finish(patience).await;
    }
    if let Some(node) = lost_node.filter(|_| !service.console.is_under_a_batch_wrapper) {
        let (job, console) = (service.job, service.console.clone());
        tokio::select! {
            _ = spawn_blocking(move || crate::host::requeue::wait_for_slurm(job, &node, |line| console.say(line))) => {}
            _ = &mut stopped => {}
        }
    }
    status
}

async fn start_and_serve(
    service: &Service,
    links: &mut Links,
    steps: &mut Option<Steps>,
    record: &mut Record,
) -> Result<i32> {
    let (listener, port, _lease) = service.owner.listen(service.site.ports())?;
    if os::net::ephemeral_ports().contains(&port) {
        service.console.say(&format!(
            "warning: all of the ports {:?} lie in this node's ephemeral range, so any connection may take one from vLLM; ask an administrator to set `ports` in the site settings",
            service.site.ports()
        ));
    }
    let mut interfaces = os::net::interfaces();
    interfaces.retain(|interface| interface.is_routable() || interface.address.is_loopback());
    interfaces.sort_by_key(|interface| (!interface.is_routable(), interface.address.is_ipv6()));
    let addresses: Vec<SocketAddr> =
        interfaces.iter().map(|interface| SocketAddr::new(interface.address, port)).collect();
    *steps = Some(Steps::start(service, &links.hosts, &addresses)?);
    let (keys, setup) = (service.keys.clone(), Arc::new(service.setup()));
    tokio::spawn(links::accept(listener, keys, links.hosts.clone(), setup, service.events.clone()));

    let nodes = 0..links.hosts.len();
    let joining = links.gather(nodes.clone(), service.patience, &service.console, |_| Some(()));
    // Signals are heard for as long as either lasts.
    let mut homework = std::pin::pin!(homework_in_time(service));
    let (joined, early) = {
        let mut joining = std::pin::pin!(joining);
        tokio::select! {
            joined = &mut joining => (joined, None),
            done = &mut homework => {
                let done = done?;
                (joining.await, Some(done))
            }
        }
    };
    joined?;
    let mut homework = match early {
        Some(done) => done,
        None => links.meanwhile(homework).await?,
    };
    let arranged = match arrange::arrange(service, links, &mut homework).await {
        Err(error) if error.is::<CrossesSteps>() => {
            nodes.clone().for_each(|node| links.dismiss(node));
            if let Some(old) = steps.take() {
                old.finish(STEP_END_TIME).await;
            }
            links.start_afresh()?;
            let fewest = service.step_shape.fewest_gpus.max(1);
            links.hosts.iter_mut().for_each(|host| host.gpus = fewest);
            *steps = Some(Steps::start(service, &links.hosts, &addresses)?);
            links.gather(nodes, service.patience, &service.console, |_| Some(())).await?;
            arrange::arrange(service, links, &mut homework).await.context(error)?
        }
        arranged => arranged?,
    };
    running::run(service, links, arranged, record).await
}

/// It runs the script's Python, which may hang as the server would have.
async fn homework_in_time(service: &Service) -> Result<arrange::Homework> {
    let homework = tokio::time::timeout(service.patience, arrange::homework(service)).await;
    homework.ok().context(
        "the script's Python or its files did not answer in time; check their file system",
    )?
}
