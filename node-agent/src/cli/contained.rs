//! The supervisor of a server that is called in a container.

use super::catch::{self, Verdict};
use crate::host::os::env::{self, Environment};
use crate::host::os::{private_dir, raw};
use crate::host::site::Site;
use crate::invocation::call::Call;
use crate::invocation::container::link::Link;
use crate::invocation::container::stub::Stub;
use crate::invocation::container::{self, Origin, carry, relay};
use crate::service;
use anyhow::{Context, Result, bail};
use nix::unistd::Pid;
use slurm_vllm_plan::names;
use slurm_vllm_plan::runtime::{Start, pyxis};
use slurm_vllm_plan::values::{NEVER, show_duration};
use slurm_vllm_plan::vllm::command::ServerCommand;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

/// What a supervisor in a step of its own takes from its stub's step, for which it acts.
const OF_THE_STUBS_STEP: [&str; 4] =
    ["SLURM_STEP_ID", "SLURM_STEP_NODELIST", "SLURM_STEP_GPUS", "SLURM_STEP_TASKS_PER_NODE"];

/// For a stub that has called a relay. Standard input is the stub, or in a step its origin.
pub fn called() -> Result<i32> {
    raw::set_command_line(&[relay::SUPERVISOR, "called"]);
    let _ = nix::sys::prctl::set_name(c"slurm-service");
    let input = raw::duplicate(0)?;
    raw::replace_descriptor(0, File::open("/dev/null")?.as_fd())?;
    let (link, of_step) = match env::get(relay::STUB_SOCKET) {
        Some(name) => {
            (Link::to_own(&name)?, Some(serde_json::from_reader(std::io::BufReader::new(input))?))
        }
        None => (Link::new(OwnedFd::from(input).into()), None),
    };
    let Some(mut stub) = Stub::greet(link)? else { return Ok(0) };
    let origin = match of_step {
        Some(origin) => in_stubs_step(origin, &stub.hello.env),
        None => carry::origin(&stub.hello.container)?,
    };
    // This process goes on as if the script had started it in the container's place.
    raw::replace_environment(&origin.env);
    let _ = std::env::set_current_dir(env::path(&origin.cwd));
    let (program, server) =
        (stub.hello.words.first().cloned(), ServerCommand::of_process(&stub.hello.words));
    let call = |server| Call::in_container(server, &mut stub, origin);
    match catch::judge(&program.unwrap_or_default(), server, call)? {
        Verdict::Serve(call, options) => stub.serve(|| service::serve(*call, *options, None)),
        Verdict::Pass(variables) => {
            stub.pass(&variables);
            Ok(0)
        }
        Verdict::Failed => Ok(1),
    }
}

/// `origin` is that of an `srun`, on another node or outside any job.
fn in_stubs_step(mut origin: Origin, inside: &Environment) -> Origin {
    let is_the_nodes =
        |name: &str| ["SLURM_JOB_ID", "SLURMD_NODENAME", "SLURM_CONF"].contains(&name);
    origin.env.extend(env::current().into_iter().filter(|(name, _)| is_the_nodes(name)));
    origin.env.retain(|name, _| {
        name != names::HOOKS && !slurm_vllm_plan::tasks::GPU_VARIABLES.contains(&name.as_str())
    });
    let given = OF_THE_STUBS_STEP.into_iter().filter_map(|name| inside.get_key_value(name));
    origin.env.extend(given.map(|(name, value)| (name.clone(), value.clone())));
    origin
}

/// For `slurm-vllm serve` and a service that starts first: starts the container at `at` in
/// `words`, and serves what is called in it.
pub fn start(
    words: &[String],
    (at, start): (usize, Start),
    patience: Duration,
    serve: impl FnOnce(Call) -> Result<i32>,
) -> Result<i32> {
    let private = private_dir::fill(Site::load()?.tmp_dir(), |_| Ok(()))?.marked();
    let mut environment = env::current();
    let origin = Origin::here(start.own_words(&words[at..]), environment.clone());
    let hooked = carry::hooks_in(private.path(), &start, &words[at..], &mut environment)?;
    let step_flags = if pyxis::is_step(&start) { service::own_step_flags()? } else { Vec::new() };
    let (hooked, environment) =
        container::on_this_node(hooked, (environment, &origin.cwd), &step_flags)?;
    let calls = carry::listen(private.path())?;
    let mut command = env::command(&[&words[..at], &hooked].concat(), &environment);
    raw::start_in_new_session(&mut command);
    let mut child = command.spawn().with_context(|| format!("cannot run {}", words[0]))?;
    let closer = socket2::Socket::from(OwnedFd::from(calls.try_clone()?));
    closer.set_read_timeout(Some(patience).filter(|patience| *patience != NEVER))?;
    let runtime = Pid::from_raw(child.id() as i32);
    let ended = std::thread::spawn(move || {
        let status = child.wait();
        // This ends the wait for a call.
        let _ = closer.shutdown(std::net::Shutdown::Both);
        status
    });
    let own_output = [raw::duplicate(1)?, raw::duplicate(2)?];
    loop {
        let stream = match calls.accept() {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                raw::send_signal(runtime, libc::SIGTERM);
                bail!(
                    "the {} container has started no server in {}; pull its image first, or raise the timeout option",
                    start.name(),
                    show_duration(patience)
                );
            }
            Err(_) => break,
        };
        stream.set_read_timeout(None)?;
        let Some(mut stub) = Stub::greet(Link::new(stream))? else { continue };
        let Some(server) = ServerCommand::of_process(&stub.hello.words) else {
            stub.pass(&Environment::new());
            continue;
        };
        let call = Call::in_container(server, &mut stub, origin)?;
        let status = stub.serve(|| serve(call));
        stub.release();
        // A runtime waits until nobody can write to its container's output.
        for (number, own) in (1..).zip(&own_output) {
            raw::replace_descriptor(number, own.as_fd())?;
        }
        let _ = ended.join();
        return status;
    }
    let status = ended.join().ok().and_then(Result::ok).map(|status| format!(" ({status})"));
    bail!(
        "the {} container has ended{} and started no server; see its output above, and end the command with `vllm serve MODEL …`",
        start.name(),
        status.unwrap_or_default()
    )
}
