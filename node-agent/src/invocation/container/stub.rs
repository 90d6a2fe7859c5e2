//! Our end of the stub: the Python process that a script in a container takes for its server.

use super::door::Door;
use super::link::{End, Link};
use super::{Container, Origin, Running};
use crate::host::os::env::{self, Environment};
use crate::host::os::{mounts, processes, raw};
use anyhow::{Context, Result};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::json;
use slurm_vllm_plan::runtime::Start;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;

/// The stub's first message. Its three standard files and a socket of its network come with it.
#[derive(Deserialize)]
pub struct Hello {
    pub container: String,
    pub words: Vec<String>,
    pub env: Environment,
    cwd: String,
    python: Vec<String>,
    installed: BTreeMap<String, String>,
}

pub struct Stub {
    link: Link,
    door: Door,
    pub hello: Hello,
}

impl Stub {
    /// From here on, this process reads and writes where the stub would. `None` if the stub is gone.
    pub fn greet(mut link: Link) -> Result<Option<Self>> {
        let Some(hello) = link.receive().filter(|_| link.descriptors.len() == 4) else {
            return Ok(None);
        };
        for (own, given) in (0..).zip(link.descriptors.drain(..3)) {
            raw::replace_descriptor(own, given.as_fd())?;
        }
        Ok(Some(Self { link, door: Door::new(), hello }))
    }

    pub fn container(&mut self, origin: Origin) -> Result<Container> {
        let (stub, hello) = (self.link.peer()?, &self.hello);
        let is_private = processes::has_other_namespace(stub, "net");
        let running = Running {
            stub,
            door: self.door.clone(),
            python: hello.python.clone(),
            installed: hello.installed.clone(),
            private_network: self.link.descriptors.pop().filter(|_| is_private).map(Into::into),
        };
        Ok(Container {
            start: Start::read(&origin.words)
                .context("the container's start was not understood")?,
            origin,
            cwd: env::path(&hello.cwd),
            mounts: mounts::of(stub),
            running: Some(Arc::new(running)),
        })
    }

    /// Lets the command run as it is written, with these changes to its variables.
    pub fn pass(self, variables: &Environment) {
        let _ = self.link.send(&json!({ "Pass": variables }), &[]);
    }

    /// Runs `service` in the stub's place: it gets the stub's signals, and the stub its status.
    pub fn serve(&self, service: impl FnOnce() -> Result<i32>) -> Result<i32> {
        self.door.open(&self.link, &BTreeMap::new())?;
        let mut signals = Link::new(self.link.stream.try_clone()?);
        std::thread::spawn(move || {
            // Nothing is left for the service to do once its stub has been killed.
            let numbers = std::iter::from_fn(|| signals.receive()).chain([libc::SIGTERM]);
            let stops = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];
            numbers
                .filter(|it| stops.contains(it))
                .for_each(|it| raw::send_signal(Pid::this(), it));
        });
        let status = service();
        let _ = self.link.send(&End::Status(*status.as_ref().unwrap_or(&1)), &[]);
        status
    }

    /// Lets the stub end before this process does.
    pub fn release(self) {
        let _ = self.link.stream.shutdown(std::net::Shutdown::Write);
    }
}

/// A stub keeps its source open, as its command line is that of the server.
pub fn is_stub(pid: Pid) -> bool {
    processes::open_files(pid).iter().any(|file| file.target.ends_with(super::carry::STUB_FILE))
}
