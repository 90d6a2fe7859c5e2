//! The variables of a launch, and how they get past a container's walls.

use super::engine::{PATIENCE_SECONDS, Shared};
use super::{Cache, Launch, Planner};
use crate::network::bypass_proxy;
use crate::vllm::command::container_parts;
use crate::vllm::version::Feature;
use std::collections::{BTreeMap, BTreeSet};

/// Changes to the script's environment; `None` removes a variable.
pub type Env = BTreeMap<String, Option<String>>;

/// vLLM reads these for its own ranks and ports, whatever the script meant by them.
const MISREAD: [&str; 7] = [
    "VLLM_PORT",
    "VLLM_DP_SIZE",
    "VLLM_DP_RANK",
    "VLLM_DP_RANK_LOCAL",
    "VLLM_DP_MASTER_IP",
    "VLLM_DP_MASTER_PORT",
    "RAY_ADDRESS",
];
/// These would filter the GPUs a second time, on top of the ones that we set.
const SECOND_FILTERS: [&str; 2] = ["ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];
const GPU_LISTS: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"];
const INTERFACES: [&str; 2] = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"];

/// Whether a variable's value must stay out of command lines and of what is printed.
pub fn is_secret(name: &str) -> bool {
    ["KEY", "TOKEN", "SECRET", "PASSWORD"].iter().any(|word| name.ends_with(word))
}

/// The folder with the engines' `sitecustomize`, which agents write.
pub fn python_path(scratch: &str) -> String {
    format!("{scratch}/python")
}

pub fn set(env: &mut Env, name: &str, value: impl ToString) {
    env.insert(name.into(), Some(value.to_string()));
}

impl Planner<'_> {
    fn script_variable(&self, name: &str) -> Option<&str> {
        self.inventory.env.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(super) fn list_addresses(&mut self, nodes: impl Iterator<Item = usize>) {
        let addresses: BTreeSet<String> =
            nodes.map(|node| self.inventory.nodes[node].address.to_string()).collect();
        self.addresses = Vec::from_iter(addresses).join(",");
    }

    /// A container has a PYTHONPATH of its own, and `--vllm-ray` runs the user's programs.
    fn gives_python_hook(&self) -> bool {
        let is_plain_server = !self.request.server.in_container() && !self.request.options.ray;
        is_plain_server && self.inventory.software.has_torch
    }

    /// Where a server waits for its Ray cluster, if our hook is sure to make it wait.
    pub(super) fn gate(&self, label: &str, env: &mut Env) -> Option<String> {
        (self.gives_python_hook() && self.inventory.software.runs_hooks)
            .then(|| format!("{}/{label}.gate", self.inventory.scratch))
            .inspect(|path| set(env, "SLURM_VLLM_RAY_GATE", path))
    }

    /// What every process gets, wherever it runs.
    pub(super) fn base_env(&self) -> Env {
        let site =
            self.inventory.site_env.iter().filter(|(name, _)| self.script_variable(name).is_none());
        let mut env: Env = site.map(|(name, value)| (name.clone(), Some(value.clone()))).collect();
        if self.request.server.in_container() {
            for (name, value) in env.clone().into_iter().filter(|(name, _)| is_secret(name)) {
                env.extend(
                    ["APPTAINERENV_", "SINGULARITYENV_"]
                        .map(|prefix| (format!("{prefix}{name}"), value.clone())),
                );
            }
        }
        // Through a pipe Python would hold back the lines that scripts wait for.
        set(&mut env, "PYTHONUNBUFFERED", "1");
        if self.gives_python_hook() {
            let own = self
                .script_variable("PYTHONPATH")
                .or(env.get("PYTHONPATH").and_then(Option::as_deref));
            let ours = python_path(&self.inventory.scratch);
            let path = own.map_or(ours.clone(), |own| format!("{ours}:{own}"));
            set(&mut env, "PYTHONPATH", path);
        }
        let ready_timeout = "VLLM_ENGINE_READY_TIMEOUT_S";
        if self.inventory.software.vllm.has(Feature::EngineReadyTimeout)
            && self.script_variable(ready_timeout).is_none()
        {
            set(&mut env, ready_timeout, PATIENCE_SECONDS);
        }
        env
    }

    /// What a process gets that runs on `node` with `gpus`.
    pub(super) fn node_env(&self, node: usize, gpus: &[String]) -> Env {
        let node = &self.inventory.nodes[node];
        let mut env = self.base_env();
        env.extend(MISREAD.into_iter().chain(SECOND_FILTERS).map(|name| (name.into(), None)));
        for name in GPU_LISTS {
            set(&mut env, name, gpus.join(","));
        }
        set(&mut env, "VLLM_HOST_IP", node.address);
        for name in INTERFACES {
            let own = self.script_variable(name).or(self
                .inventory
                .site_env
                .get(name)
                .map(String::as_str));
            let usable = own.is_some_and(|own| names_an_interface(own, &node.interfaces));
            if self.request.options.iface.is_some() || !usable {
                set(&mut env, name, &node.interface);
            }
        }
        for (name, hosts) in bypass_proxy(&self.inventory.env, &self.addresses) {
            set(&mut env, &name, hosts);
        }
        env
    }

    /// Replicas would all compile into the same folder, at the same time. Each node of the group
    /// gets a folder with the same path, since vLLM hands its own to Ray's workers.
    pub(super) fn give_own_caches(&self, launches: &mut [Launch], shared: &Shared) {
        let Some(folder) = self.own_cache(shared) else { return };
        let request = self.request;
        let model = request.flags.model().unwrap_or("");
        let shape =
            [request.shape.tp, request.pp, shared.instances.len() as u32, request.ep.into()];
        for (position, launch) in
            launches.iter_mut().filter(|launch| !launch.gpus.is_empty()).enumerate()
        {
            // Nodes hold different ranks' graphs, so each position in the group has its own key.
            let key = format!("{model} {} {shape:?} {position}", self.inventory.software.vllm);
            launch.stale.push(folder.clone());
            launch.cache = Some(Cache { folder: folder.clone(), key });
        }
    }

    pub(super) fn own_cache(&self, shared: &Shared) -> Option<String> {
        let is_replica = !shared.prefix.is_empty();
        let by_site =
            self.inventory.own_caches && self.script_variable("VLLM_CACHE_ROOT").is_none();
        let applies =
            (is_replica || by_site) && !shared.instances.is_empty() && !self.inventory.own_ray;
        applies.then(|| format!("{}/cache-{}", self.inventory.scratch, shared.index))
    }

    /// vLLM copies its own variables to Ray's workers, unless a file in its configuration folder
    /// lists them. Returns that file, in a folder of ours.
    pub(super) fn keep_node_variables_from_workers(&self, env: &mut Env) -> (String, String) {
        let folder = format!("{}/config", self.inventory.scratch);
        set(env, "VLLM_CONFIG_ROOT", &folder);
        let ours = ["VLLM_HOST_IP"].into_iter().chain(GPU_LISTS).chain(INTERFACES);
        let users = self.inventory.kept_from_ray_workers.iter().map(String::as_str);
        let names: Vec<String> = ours.chain(users).map(|name| format!("{name:?}")).collect();
        (format!("{folder}/ray_non_carry_over_env_vars.json"), format!("[{}]\n", names.join(", ")))
    }

    /// `command` behind the script's runner. A container may drop or override the host's
    /// variables, so there they are set again from inside, and the scratch folder is bound.
    pub(super) fn through_runner(&self, command: Vec<String>, env: &Env) -> Vec<String> {
        let mut argv = self.request.server.runner.clone();
        if let Some((verb, _)) = container_parts(&argv) {
            argv.splice(verb + 1..verb + 1, ["--bind".into(), self.inventory.scratch.clone()]);
            argv.push("env".into());
            for name in env.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| name) {
                argv.extend(["-u".into(), name.clone()]);
            }
            argv.extend(
                env.iter()
                    .filter(|(name, _)| !is_secret(name))
                    .filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?))),
            );
        }
        argv.extend(command);
        argv
    }
}

/// Whether a value of `NCCL_SOCKET_IFNAME` or Gloo's variable can work between nodes: a list of
/// prefixes, perhaps exact (`=`) or excluding (`^`).
fn names_an_interface(value: &str, interfaces: &[crate::network::Interface]) -> bool {
    let prefixes = value.trim_start_matches('=').split(',').filter(|prefix| *prefix != "lo");
    value.starts_with('^')
        || prefixes
            .into_iter()
            .any(|prefix| interfaces.iter().any(|own| own.name.starts_with(prefix)))
}
