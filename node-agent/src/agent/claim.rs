//! Takes what a plan needs on this node, and checks that the plan can run here.

use super::Agent;
use super::launch::write_file;
use crate::channel::tunnel;
use crate::host::hooks::OFFLINE_PACKAGE;
use crate::host::lease::Lease;
use crate::host::os::env;
use crate::host::os::private_dir::{self, PrivateDir};
use crate::invocation::container::carry::STUB;
use anyhow::{Context, Result, bail};
use slurm_vllm_control::messages::{Claim, FromAgent};
use slurm_vllm_plan::service::{WORKER_PROGRAM, copy_program, python_path, token_path};
use std::collections::BTreeMap;
use tokio::task::JoinSet;

const SITECUSTOMIZE: &str = concat!(
    include_str!("../../python/quick_imports.py"),
    include_str!("../../python/make_way.py")
);
const WORKER: &str = include_str!("../../python/slurm_worker.py");

/// Another service took a GPU between the report and the claim.
#[derive(Debug)]
pub struct Contested(String);

impl std::fmt::Display for Contested {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Contested {}

pub struct Held {
    /// The task that accepts tunnels, which ends when this is dropped.
    tunnels: JoinSet<()>,
    leases: Vec<Lease>,
}

impl Held {
    pub async fn release(mut self) {
        for lease in self.leases.drain(..) {
            lease.release().await;
        }
    }
}

impl Agent {
    pub(super) async fn claim(&mut self, claim: Claim) -> Result<FromAgent> {
        let mut leases = Vec::new();
        for gpu in &claim.gpus {
            let name = self
                .hardware
                .free_leases
                .get(gpu)
                .with_context(|| format!("too many services share GPU {gpu}; stop one"))?;
            let lease = self.owner.take(name).await;
            leases.push(
                lease
                    .map_err(|holder| Contested(format!("GPU {gpu} is held by {}", holder.who)))?,
            );
        }
        if let Some((host, port)) = &claim.endpoint {
            leases.push(self.owner.take_endpoint(host.as_deref(), *port).await?);
        }
        let (ports, port_leases): (Vec<u16>, Vec<Lease>) = self
            .owner
            .take_ports(self.setup.ports.clone(), claim.ports.into())?
            .into_iter()
            .unzip();
        leases.extend(port_leases);
        self.open_scratch()?;

        // Shared storage may be slow or dead, and heartbeats must go on.
        let mut held = Held { tunnels: JoinSet::new(), leases };
        let (software, cwd) = (claim.software, self.setup.cwd.clone());
        let mut lacking = [claim.folders, vec![cwd.clone()]].concat();
        let lacking = tokio::task::spawn_blocking(move || {
            lacking.retain(|folder| !env::path(&cwd).join(env::path(folder)).is_dir());
            check_software(&software).map(|()| lacking)
        });
        let spare = self.stand_in_for(lacking.await??);

        let mut agent_port = None;
        if claim.needs_agent_port {
            let (listener, port, lease) = self.owner.listen(self.setup.ports.clone())?;
            held.leases.push(lease);
            held.tunnels.spawn(tunnel::accept(listener, self.keys.clone(), self.servers.clone()));
            agent_port = Some(port);
        }
        self.held = Some(held);
        Ok(FromAgent::Claimed { ports, agent_port, spare })
    }

    /// Names a folder of ours for each of the script's that this node lacks.
    fn stand_in_for(&mut self, lacking: Vec<String>) -> BTreeMap<String, String> {
        let mut spare = BTreeMap::new();
        for folder in lacking {
            let ours = format!("{}/spare-{}", self.setup.scratch, self.spare_folders.len());
            self.spare_folders.push(ours.clone());
            spare.insert(folder, ours);
        }
        if let Some(cwd) = spare.get(&self.setup.cwd) {
            self.setup.cwd = cwd.clone();
        }
        spare
    }

    fn open_scratch(&mut self) -> Result<()> {
        if self.scratch.is_none() {
            let scratch = PrivateDir::open(&env::path(&self.setup.scratch)).context(
                "a small folder on the node is needed; ask an administrator to set `tmp_dir`",
            )?;
            let parent = scratch.path().parent().map(std::path::Path::to_owned);
            tokio::task::spawn_blocking(move || parent.as_deref().map(private_dir::sweep));
            self.scratch = Some(scratch.marked());
        }
        Ok(())
    }

    /// Writes what every launch needs. A cleaner may have taken it since the last one.
    pub(super) fn prepare_scratch(&mut self) -> Result<()> {
        self.scratch.iter_mut().try_for_each(PrivateDir::renew)?;
        self.spare_folders.iter().try_for_each(|folder| private_dir::make(&env::path(folder)))?;
        let token = self.secret.ray_token();
        let hook = format!("{}/sitecustomize.py", python_path(&self.setup.scratch));
        let files = [(token_path(&self.setup.scratch), token.as_str()), (hook, SITECUSTOMIZE)];
        let copy = self.setup.container.as_ref().map(|_| (copy_program(&self.setup.scratch), STUB));
        let worker = OFFLINE_PACKAGE.iter().chain(&[(WORKER_PROGRAM, WORKER)]);
        let worker = worker.filter(|_| self.setup.is_offline);
        let worker = worker
            .map(|(name, text)| (format!("{}/{name}", python_path(&self.setup.scratch)), *text));
        files
            .into_iter()
            .chain(copy)
            .chain(worker)
            .filter(|(path, _)| !env::path(path).exists())
            .try_for_each(|(path, text)| write_file(&path, text))
    }
}

fn check_software(paths: &[String]) -> Result<()> {
    for path in paths {
        if let Err(error) = env::path(path).metadata() {
            bail!(
                "{path} is part of the script's Python environment or container, but here: {error}; the same Python, \
                 vLLM and Ray must be on every node, so put the environment on shared storage, or in an image file"
            );
        }
    }
    Ok(())
}
