//! The variables of a launch.

use super::builder::{Builder, GroupNetwork};
use super::engine::PATIENCE_SECONDS;
use super::{Cache, Launch, Node, Planner, Request, Setting, Vendor, Workload};
use crate::ids::NodeId;
use crate::network::{self, NcclView, bypass_proxy};
use crate::values::Backend;
use crate::vllm::command::Verb;
use crate::vllm::version::Feature;
use std::collections::BTreeMap;

/// Changes to the script's environment; `None` removes a variable.
pub type Env = BTreeMap<String, Option<String>>;

/// vLLM reads these for its own ranks and ports, whatever the script meant by them.
const MISREAD: [&str; 6] = [
    "VLLM_PORT",
    "VLLM_DP_SIZE",
    "VLLM_DP_RANK",
    "VLLM_DP_RANK_LOCAL",
    "VLLM_DP_MASTER_IP",
    "VLLM_DP_MASTER_PORT",
];
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";
/// Slurm sets several of these. One that stayed would filter the GPUs again, on top of ours.
pub(super) const GPU_LISTS: [&str; 5] = [CUDA, HIP, ROCR, LEVEL_ZERO, "GPU_DEVICE_ORDINAL"];
const GLOO: &str = "GLOO_SOCKET_IFNAME";
const NCCL: &str = "NCCL_SOCKET_IFNAME";
const HOST_IP: &str = "VLLM_HOST_IP";
pub(super) const CACHE_ROOT: &str = "VLLM_CACHE_ROOT";
/// A Unix socket's path has 107 bytes, of which vLLM's name for it takes 37.
const LONGEST_SOCKET_FOLDER: usize = 70;

/// The folder with the engines' `sitecustomize`, which agents write.
pub fn python_path(scratch: &str) -> String {
    format!("{scratch}/python")
}

pub fn set(env: &mut Env, name: &str, value: impl ToString) {
    env.insert(name.into(), Some(value.to_string()));
}

/// A variable as the script gives it to its server, which may be through `env NAME=VALUE`.
fn script_variable<'a>(
    workload: &'a Workload,
    setting: &'a Setting,
    name: &str,
) -> Option<&'a str> {
    let mut words = workload.runner().iter().rev();
    let assigned = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    assigned.or(setting.env.get(name).map(String::as_str)).filter(|value| !value.is_empty())
}

/// The script's value, or else the site's.
fn chosen<'a>(workload: &'a Workload, setting: &'a Setting, name: &str) -> Option<&'a str> {
    script_variable(workload, setting, name).or(setting.site_env.get(name).map(String::as_str))
}

fn is_on(value: Option<&str>) -> bool {
    value.map(str::trim).is_some_and(|value| {
        value.eq_ignore_ascii_case("true") || value.parse().is_ok_and(|number: i64| number != 0)
    })
}

impl Planner {
    /// Whether the server takes calls that load weights or adapters while it runs.
    pub fn weights_can_change(&self) -> bool {
        match self.workload.server() {
            Some(request) if request.server.verb == Verb::Llm => {
                request.flags.all().iter().any(|(name, _)| name == "enable-lora")
            }
            Some(request) if request.server.verb == Verb::RunBatch => false,
            _ => ["VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
                .into_iter()
                .any(|name| is_on(chosen(&self.workload, &self.setting, name))),
        }
    }
}

impl GroupNetwork {
    pub(super) fn of(workload: &Workload, setting: &Setting, members: &[&Node]) -> Self {
        let nodes = Vec::from_iter(members.iter().map(|node| &node.report.interfaces[..]));
        let addresses = Vec::from_iter(members.iter().map(|node| node.address().to_string()));
        let own =
            |name| chosen(workload, setting, name).filter(|_| workload.options().iface.is_none());
        Self {
            keeps_gloo: own(GLOO).is_some_and(|value| network::suits_gloo(value, &nodes)),
            keeps_nccl: own(NCCL).is_some_and(|value| network::suits_nccl(value, &nodes)),
            nccl: NcclView::of(&nodes),
            no_proxy: bypass_proxy(&setting.env, &addresses.join(",")),
        }
    }
}

impl Builder<'_> {
    pub(super) fn script_variable(&self, name: &str) -> Option<&str> {
        script_variable(self.workload, self.setting, name)
    }

    pub(super) fn chosen(&self, name: &str) -> Option<&str> {
        chosen(self.workload, self.setting, name)
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        is_on(self.chosen(name))
    }

    /// A Ray cluster runs the user's programs.
    fn gives_python_hook(&self) -> bool {
        self.workload.server().is_some() && self.setting.software.has_torch
    }

    /// What every process gets, wherever it runs.
    pub(super) fn base_env(&self) -> Env {
        let site =
            self.setting.site_env.iter().filter(|(name, _)| self.script_variable(name).is_none());
        let mut env: Env = site.map(|(name, value)| (name.clone(), Some(value.clone()))).collect();
        // Through a pipe Python would hold back the lines that scripts wait for.
        set(&mut env, "PYTHONUNBUFFERED", "1");
        if self.gives_python_hook() {
            let own = self.chosen("PYTHONPATH");
            let ours = python_path(&self.setting.scratch);
            let path = own.map_or(ours.clone(), |own| format!("{ours}:{own}"));
            set(&mut env, "PYTHONPATH", path);
        }
        let ready_timeout = "VLLM_ENGINE_READY_TIMEOUT_S";
        if self.setting.software.vllm.has(Feature::EngineReadyTimeout)
            && self.chosen(ready_timeout).is_none()
        {
            set(&mut env, ready_timeout, PATIENCE_SECONDS);
        }
        let folders = ["VLLM_RPC_BASE_PATH", "TMPDIR", "TEMP", "TMP"];
        let sockets = folders.into_iter().find_map(|name| self.chosen(name));
        // vLLM hands the first of them to Ray's workers, so it has to exist on every node.
        let is_unfit = |path: &str| {
            path.len() > LONGEST_SOCKET_FOLDER
                || !path.starts_with('/')
                || self.setting.moved.spare.values().any(|lacks| lacks.contains_key(path))
        };
        if sockets.is_some_and(is_unfit) {
            set(&mut env, folders[0], &self.setting.scratch);
        }
        env
    }

    /// What a process gets that runs on `node` with `gpus`.
    pub(super) fn node_env(&self, node: NodeId, gpus: &[String], backend: Backend) -> Env {
        let node = &self.pool[&node];
        let mut env = self.base_env();
        env.extend(MISREAD.into_iter().chain(GPU_LISTS).map(|name| (name.into(), None)));
        let numbers = self.driver_numbers(node, gpus);
        if numbers.is_some() {
            set(&mut env, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
        }
        for name in self.gpu_variables(backend) {
            set(&mut env, name, numbers.as_deref().unwrap_or(gpus).join(","));
        }
        self.set_network(&mut env, node, backend);
        for (name, hosts) in &self.network.no_proxy {
            set(&mut env, name, hosts);
        }
        env
    }

    /// Releases that cannot read UUIDs get the driver's numbers, in the driver's own order.
    fn driver_numbers(&self, node: &Node, gpus: &[String]) -> Option<Vec<String>> {
        if self.setting.software.vllm.has(Feature::GpuUuids) || !gpus.first()?.starts_with("GPU-") {
            return None;
        }
        gpus.iter().map(|gpu| Some(node.report.device(gpu)?.index.clone())).collect()
    }

    /// AMD's runtime reads two variables, and vLLM dies if they differ. So only that one is set
    /// which will be narrowed further: vLLM narrows `CUDA_` for each rank, and Ray `HIP_`.
    fn gpu_variables(&self, backend: Backend) -> &'static [&'static str] {
        let is_set = |name| self.script_variable(name).is_some();
        let seems_amd = is_set(HIP) || is_set(ROCR) && !is_set(CUDA);
        match (self.setting.software.vendor.or(seems_amd.then_some(Vendor::Amd)), backend) {
            (Some(Vendor::Amd), Backend::Ray) => &[HIP],
            (Some(Vendor::Intel), _) => &[LEVEL_ZERO],
            // By default Slurm sets every vendor's, so this one may be meant or not.
            (None, _) if is_set(LEVEL_ZERO) => &[CUDA, LEVEL_ZERO],
            _ => &[CUDA],
        }
    }

    /// The user's own settings stay where they can work for the whole group, unless `iface` is
    /// given. Without any, vLLM follows the default route and Gloo the host's name, which may lead
    /// to no other node; NCCL looks for the fastest network, and is best left to it.
    fn set_network(&self, env: &mut Env, node: &Node, backend: Backend) {
        let is_forced = self.workload.options().iface.is_some();
        let is_here = |address: &str| {
            node.report.interfaces.iter().any(|interface| address.parse() == Ok(interface.address))
        };
        let keeps_address = !is_forced && self.chosen(HOST_IP).is_some_and(is_here);
        // Ray knows a node by the address that we start it with.
        if !(keeps_address && self.members.len() == 1 && backend == Backend::Mp) {
            set(env, HOST_IP, node.address());
        }
        if !self.network.keeps_gloo {
            set(env, GLOO, &node.interface.name);
        }
        if !self.network.keeps_nccl {
            let ours = vec![node.interface.name.as_str()];
            let names = match self.network.nccl.correction(&node.report.interfaces) {
                _ if is_forced => Some(ours),
                Some(sound) if sound.is_empty() => Some(ours),
                correction => correction,
            };
            if names.is_some() || self.chosen(NCCL).is_some() {
                let list = names.map(|names| network::nccl_list(&names, &node.report.interfaces));
                env.insert(NCCL.into(), list);
            }
        }
    }

    /// Replicas would all compile into the same folder, at the same time. Each node of the group
    /// gets a folder with the same path, since vLLM hands its own to Ray's workers.
    pub(super) fn give_own_caches(&self, request: &Request, launches: &mut [Launch]) {
        let Some(folder) = self.own_cache() else { return };
        let model = request.flags.model().unwrap_or("");
        let shape =
            [request.shape.tp, request.pp, self.group.instances.len() as u32, request.ep.into()];
        for (position, launch) in
            launches.iter_mut().filter(|launch| !launch.gpus.is_empty()).enumerate()
        {
            // Nodes hold different ranks' graphs, so each position in the group has its own key.
            let key = format!("{model} {} {shape:?} {position}", self.setting.software.vllm);
            launch.stale.push(folder.clone());
            launch.cache = Some(Cache { folder: folder.clone(), key });
        }
    }

    pub(super) fn set_cache(&self, env: &mut Env) {
        if let Some(folder) = self.own_cache().or_else(|| self.cache_below_the_users()) {
            set(env, CACHE_ROOT, folder);
        }
    }

    fn own_cache(&self) -> Option<String> {
        let setting = self.setting;
        let is_wanted = (self.group.is_replica() || setting.own_caches)
            && self.workload.server().is_some()
            && !self.own_ray;
        let is_free = self.script_variable(CACHE_ROOT).is_none() && !setting.scratch_is_noexec;
        (is_wanted && is_free).then(|| format!("{}/cache-{}", setting.scratch, self.group.id))
    }

    /// Where ours cannot be used, the first replica has the user's cache, and each other one a
    /// folder in it.
    fn cache_below_the_users(&self) -> Option<String> {
        let default = || format!("{}/vllm", self.chosen("XDG_CACHE_HOME").unwrap_or("~/.cache"));
        let root = self.chosen(CACHE_ROOT).map_or_else(default, String::from);
        (self.group.id.0 > 0).then(|| format!("{root}/replica-{}", self.group.id))
    }

    /// vLLM copies its own variables to Ray's workers, unless a file in its configuration folder
    /// lists them. Returns that file, in a folder of ours.
    pub(super) fn keep_node_variables_from_workers(&self, env: &mut Env) -> (String, String) {
        let folder = format!("{}/config", self.setting.scratch);
        set(env, "VLLM_CONFIG_ROOT", &folder);
        let ours = [HOST_IP, GLOO, NCCL].into_iter().chain(GPU_LISTS);
        let users = self.setting.kept_from_ray_workers.iter().map(String::as_str);
        let names: Vec<String> = ours.chain(users).map(|name| format!("{name:?}")).collect();
        (format!("{folder}/ray_non_carry_over_env_vars.json"), format!("[{}]\n", names.join(", ")))
    }

    /// `command` behind the script's runner, on a node that may lack the script's `TMPDIR`.
    pub(super) fn through_runner(
        &self,
        node: NodeId,
        command: Vec<String>,
        env: &mut Env,
    ) -> Vec<String> {
        let spare = |path: &String| self.setting.moved.spare.get(&node)?.get(path);
        if let Some(folder) = self.setting.env.get("TMPDIR").and_then(spare) {
            set(env, "TMPDIR", folder);
        }
        [self.workload.runner(), &command].concat()
    }
}
