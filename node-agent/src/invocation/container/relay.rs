//! The relay waits outside containers, and starts a supervisor for each stub that calls.
//!
//! One serves all the containers that a script starts on its node, through a socket in the hooks'
//! folder. A pyxis step may run on any node, so its relay sits beside its `srun`, is called over
//! TCP, and starts the supervisor in a step on the stub's node. The call itself, with its secrets,
//! then goes over a Unix socket there.

use super::{Origin, carry};
use crate::host::os::env::{self, Environment};
use crate::host::os::raw::{self, Side};
use crate::host::os::{self, net};
use crate::host::site::Site;
use crate::host::{hooks, slurm};
use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::signal::{SigSet, Signal};
use serde::Deserialize;
use slurm_vllm_plan::{names, text};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

pub const NAME: &str = "slurm-relay";
/// The supervisor's name. `pkill -f vllm` finds the stub, which passes the signal on.
pub const SUPERVISOR: &str = "slurm-service";
/// In a supervisor's step, the abstract socket on which the stub waits.
pub const STUB_SOCKET: &str = "SLURM_VLLM_STUB";
const START_SUPERVISOR: &str = "exec \"$SLURM_VLLM_PROGRAM\" called";
const ORIGIN_WORDS: &str = "SLURM_VLLM_ORIGIN";
const STOPS: [Signal; 3] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM];
const KNOCK_TIME: Duration = Duration::from_secs(10);

fn own_process(name: &str, role: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(name).arg(role).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// Starts the relay for the containers that have the hooks in `private`, unless it runs.
pub fn start_for_node(private: &Path) -> Result<()> {
    // The relay holds the lock for as long as it lives.
    let lock = File::open(carry::shown(private))?;
    if lock.try_lock().is_ok() {
        let mut relay = own_process(NAME, "relay");
        relay
            .env(names::HOOKS, private)
            .current_dir("/")
            .stdin(OwnedFd::from(carry::listen(private)?))
            .stdout(lock);
        raw::start_without_other_files(&mut relay);
        raw::start_with_signals(&mut relay);
        relay.status().context("cannot start a process")?;
    }
    Ok(())
}

/// That relay's own process. It ends with the wrapper or, where there is none, with the folder.
pub fn run_for_node() -> Result<i32> {
    // It must be no child of the runtime, which its caller is about to become.
    if let Side::Caller(_) = raw::fork_detached()? {
        return Ok(0);
    }
    let _ = nix::sys::prctl::set_name(c"slurm-relay");
    // A script may outlive any of these, and then start another server.
    raw::ignore(&[&STOPS[..], &[Signal::SIGUSR1, Signal::SIGUSR2]].concat());
    let private = env::path(&env::get(names::HOOKS).context("there are no hooks")?);
    let calls = UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let deletions = Inotify::init(InitFlags::IN_CLOEXEC);
    if let Ok(deletions) = &deletions {
        deletions.add_watch(&carry::shown(&private), AddWatchFlags::IN_DELETE)?;
    }
    let wrapper = UnixStream::connect(private.join(hooks::WRAPPER_SOCKET)).ok();
    let ends = deletions.iter().map(AsFd::as_fd).chain(wrapper.as_ref().map(AsFd::as_fd));
    let watched = Vec::from_iter([calls.as_fd()].into_iter().chain(ends));
    loop {
        let mut ready =
            Vec::from_iter(watched.iter().map(|it| PollFd::new(*it, PollFlags::POLLIN)));
        let _ = poll(&mut ready, PollTimeout::NONE);
        if ready[1..].iter().any(|end| end.any() == Some(true)) {
            return Ok(0);
        }
        if ready[0].any() == Some(true) {
            let mut supervisor = own_process(SUPERVISOR, "called");
            raw::start_hearing(&mut supervisor, &STOPS);
            let mut supervisor = supervisor.stdin(OwnedFd::from(calls.accept()?.0)).spawn()?;
            std::thread::spawn(move || supervisor.wait());
        }
    }
}

/// Starts the relay for the step of this process, which is about to become `srun`. Returns the
/// value of [`names::RELAY`].
pub fn start_for_step(words: &[String], environment: &Environment, site: &Site) -> Result<String> {
    let mut ports = site.chosen_ports().unwrap_or(0..=0).rev();
    let socket = ports.find_map(|port| net::bind_everywhere(port).ok());
    let socket = socket
        .context("no port is free; ask an administrator to widen `ports` in the site settings")?;
    socket.listen(16)?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
    let mut addresses = Vec::from_iter(net::interfaces().into_iter().map(|it| it.address));
    addresses.retain(|address| !address.is_loopback());
    addresses.sort_by_key(|address| address.is_ipv6());
    let addresses = Vec::from_iter(addresses.iter().map(ToString::to_string)).join(" ");
    let address = format!("{} {port} {addresses} localhost", os::hex(&os::random::<16>()));

    let mut relay = own_process(NAME, "step-relay");
    relay
        .env_clear()
        .envs(environment.iter().map(|(name, it)| (text::to_os(name), text::to_os(it))));
    relay.env(names::RELAY, &address).env(ORIGIN_WORDS, serde_json::to_string(words)?);
    raw::start_in_new_session(relay.stdin(OwnedFd::from(socket)));
    raw::start_without_other_files(&mut relay);
    raw::start_tied_to_caller(&mut relay);
    relay.spawn().context("cannot start a process")?;
    Ok(address)
}

/// A stub's message to that relay.
#[derive(Deserialize)]
struct Knock {
    token: String,
    job: u32,
    node: String,
    socket: String,
}

/// That relay's own process, which is killed when `srun` ends.
pub fn run_for_step() -> Result<i32> {
    let _ = nix::sys::prctl::set_name(c"slurm-relay");
    SigSet::all().thread_block()?;
    let mut environment = env::current();
    let words: Vec<String> =
        serde_json::from_str(&environment.remove(ORIGIN_WORDS).unwrap_or_default())?;
    let address = environment.remove(names::RELAY).unwrap_or_default();
    let origin = Origin::here(&words, environment);
    let calls = TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let token = address.split(' ').next().unwrap_or_default();
    std::thread::scope(|scope| {
        for stub in calls.incoming().flatten() {
            let origin = &origin;
            scope.spawn(move || {
                let ended = start_supervisor(&stub, token, origin);
                let why = ended.unwrap_or_else(|error| format!("{error:#}"));
                let _ = (&stub).write_all(format!("{}\n", serde_json::json!(why)).as_bytes());
            });
        }
    });
    Ok(0)
}

/// Returns what srun has said, which matters to a stub that still waits.
fn start_supervisor(stub: &TcpStream, token: &str, origin: &Origin) -> Result<String> {
    let mut line = String::new();
    stub.set_read_timeout(Some(KNOCK_TIME))?;
    BufReader::new(stub.take(4096)).read_line(&mut line)?;
    let knock = serde_json::from_str::<Knock>(&line).ok().filter(|knock| knock.token == token);
    let knock = knock.context("this is another step's relay")?;
    let program = env::get(names::PROGRAM).map_or_else(os::own_path, |it| Ok(env::path(&it)))?;
    let mut step = slurm::step_on(knock.job, &knock.node)?;
    step.args(["--input=all", "--job-name=supervisor", "/bin/sh", "-c", START_SUPERVISOR]);
    step.env(names::PROGRAM, program).env(STUB_SOCKET, knock.socket);
    raw::start_with_signals(
        step.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()),
    );
    let mut step = step.spawn().context("cannot run srun")?;
    step.stdin.take().context("srun has no pipe")?.write_all(&serde_json::to_vec(origin)?)?;
    let said = text::from_bytes(step.wait_with_output()?.stderr.trim_ascii());
    Ok(format!("its supervisor's step did not start: {said}"))
}
