//! This node's copy of the script's container. It starts with the first launch, and all run in it.

use super::keeper::Order;
use super::keeper_handle::Keeper;
use crate::host::os;
use crate::host::os::env::{self, Environment};
use crate::host::{Redactor, slurm};
use crate::invocation::container::door::Door;
use crate::invocation::container::link::Link;
use crate::invocation::container::on_this_node;
use anyhow::Result;
use nix::unistd::Pid;
use slurm_vllm_control::messages::{ContainerSetup, End, Setup};
use slurm_vllm_plan::runtime::Start;
use slurm_vllm_plan::service::ContainerCopy;
use slurm_vllm_plan::tasks::GPU_VARIABLES;
use slurm_vllm_plan::text;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;
use tracing::debug;

/// For a runtime to remove what it has unpacked, once the copy has ended.
const CLEARING_TIME: Duration = Duration::from_secs(8);
const LAST_LINES: usize = 3;

/// The way into a copy, or why there is none.
type Opened = Result<Door, String>;

struct Copy {
    plan: ContainerCopy,
    keeper: Pid,
    opened: watch::Receiver<Option<Opened>>,
    /// The copy ends when this is dropped.
    _wanted: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

#[derive(Default)]
pub struct Containers(Vec<Copy>);

impl Containers {
    /// Starts the copy, unless it runs.
    pub fn open(
        &mut self,
        plan: &ContainerCopy,
        setup: &Setup,
        container: &ContainerSetup,
    ) -> Result<impl Future<Output = Opened> + use<>> {
        self.0.retain(|copy| !copy.task.is_finished());
        let is_sound = |copy: &Copy| !matches!(*copy.opened.borrow(), Some(Err(_)));
        let at = self.0.iter().position(|copy| copy.plan == *plan && is_sound(copy));
        if at.is_none() {
            self.0.push(start(plan, setup, container)?);
        }
        let mut opened = self.0[at.unwrap_or(self.0.len() - 1)].opened.clone();
        Ok(async move {
            let opened = opened.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            opened.unwrap_or(Err("its container has ended".into()))
        })
    }

    pub fn has_keeper(&self, pid: Pid) -> bool {
        self.0.iter().any(|copy| copy.keeper == pid && !copy.task.is_finished())
    }

    pub async fn close(&mut self) {
        for task in Vec::from_iter(self.0.drain(..).map(|copy| copy.task)) {
            let _ = task.await;
        }
    }
}

/// The host's variables as of the container's start, with all of this node's GPUs.
fn runtime_environment(plan: &ContainerCopy, setup: &Setup, host: &Environment) -> Environment {
    let own = env::current();
    let gpus = GPU_VARIABLES.into_iter().map(|name| (name.to_owned(), own.get(name).cloned()));
    let changes = gpus.chain(plan.env.clone().into_iter().map(|(name, it)| (name, Some(it))));
    let changes = BTreeMap::from_iter(changes.chain([("PWD".into(), Some(setup.cwd.clone()))]));
    super::environment::for_launch(host, setup, &own, &changes)
}

fn start(plan: &ContainerCopy, setup: &Setup, container: &ContainerSetup) -> Result<Copy> {
    let socket = format!("{}/copy-{}", setup.scratch, os::hex(&os::random::<4>()));
    let listener = UnixListener::bind(env::path(&socket))?;
    let host = runtime_environment(plan, setup, &container.host_env);
    let flags = [&plan.step_flags[..], &[slurm::ALL_CPUS.into()]].concat();
    let (argv, env) =
        on_this_node([&plan.argv[..], &[socket]].concat(), (host, &setup.cwd), &flags)?;
    let order = Order { argv, env, cwd: setup.cwd.clone(), cpus: Vec::new() };
    let runtime = Start::read(&plan.argv).map_or("", |start| start.name());
    let (expected, redactor) = (container.expected.clone(), Redactor::new(&setup.secrets));
    let (Keeper { pid, mut process, requests, answers }, stdout, stderr) = Keeper::start()?;
    debug!(runtime, keeper = %pid, "starting a copy of the container");
    let ((tell, opened), (wanted, unwanted)) = (watch::channel(None), oneshot::channel());

    let task = tokio::spawn(async move {
        let (stop, mut stops) = mpsc::unbounded_channel();
        let said = tokio::spawn(async { tokio::join!(last_lines(stdout), last_lines(stderr)) });
        let in_use = async {
            tokio::select! {
                _ = unwanted => {}
                () = async {
                    let (opened, _link) = greet(listener, expected, runtime).await;
                    tell.send_replace(Some(opened));
                    std::future::pending().await
                } => {}
            }
            // Finding no agent, a copy ends by itself, and its runtime then clears up in good order.
            tokio::time::sleep(CLEARING_TIME).await;
            let _ = stop.send(Duration::from_secs(1));
            std::future::pending().await
        };
        let until_it_ends = async {
            let (end, _) = answers.end(true).await;
            let _ = process.wait().await;
            end
        };
        let end = tokio::select! {
            end = until_it_ends => end,
            never = requests.direct(async { Ok(order) }, &mut stops) => match never {},
            never = in_use => never,
        };
        let said = timeout(Duration::from_secs(1), said).await.ok().and_then(Result::ok);
        let (out, errors) = said.unwrap_or_default();
        let why = match end {
            End::NotStarted(why) => why,
            _ if errors.is_empty() => out,
            _ => errors,
        };
        let why = redactor.text(why);
        debug!(why, "the copy of the container has ended");
        tell.send_if_modified(|opened| {
            opened.get_or_insert(Err(format!(
                "{runtime} could not start a copy of the script's container here ({why}); its image and its binds must be on shared storage, or on every node"
            )));
            true
        });
    });
    Ok(Copy { plan: plan.clone(), keeper: pid, opened, _wanted: wanted, task })
}

/// Waits for the copy's first process, which lives as long as the link.
async fn greet(
    listener: UnixListener,
    expected: BTreeMap<String, String>,
    runtime: &'static str,
) -> (Opened, Option<Link>) {
    let greeted = async {
        let stream = listener.accept().await?.0.into_std()?;
        stream.set_nonblocking(false)?;
        let greeting = spawn_blocking(move || {
            let (mut link, door) = (Link::new(stream), Door::new());
            door.open(&link, &expected)?;
            anyhow::Ok((link.receive::<Option<String>>(), door, link))
        });
        greeting.await?
    };
    match greeted.await {
        Ok((Some(None), door, link)) => (Ok(door), Some(link)),
        Ok((Some(Some(path)), ..)) => {
            let why = format!(
                "{path} is in the script's {runtime} container, but is missing or different in a new one. What a script installs or writes in a container's own layer cannot be copied; build it into the image, or put it in a shared folder that the container binds"
            );
            (Err(why), None)
        }
        // The runtime's last words say more.
        Ok((None, ..)) => std::future::pending().await,
        Err(error) => (Err(format!("its container does not answer: {error}")), None),
    }
}

async fn last_lines(output: impl AsyncRead + Unpin) -> String {
    let (mut lines, mut last) = (BufReader::new(output).split(b'\n'), Vec::new());
    while let Ok(Some(line)) = lines.next_segment().await {
        last.extend(Some(text::from_bytes(line.trim_ascii())).filter(|line| !line.is_empty()));
        last.drain(..last.len().saturating_sub(LAST_LINES));
    }
    last.join("; ")
}
