//! vLLM's command line on each node of a group.

use super::builder::Builder;
use super::environment::Env;
use super::paths::replace_in_server;
use super::{Arrangement, Launch, Listener, Part, Plan, Request, Role};
use crate::ids::{GroupId, NodeId};
use crate::values::Backend;
use crate::vllm::command::Verb;
use crate::vllm::version::Feature;
use std::collections::BTreeMap;

/// Replaces vLLM's own start-up limits, since ours follows progress. It must not vary from job to
/// job: vLLM hashes it into the name of its compile cache.
pub const PATIENCE_SECONDS: &str = "86400";

/// The flags that say where a server runs; the plan decides these.
pub const PLACEMENT: &[&str] = &[
    "tensor-parallel-size",
    "pipeline-parallel-size",
    "data-parallel-size",
    "data-parallel-size-local",
    "data-parallel-rpc-port",
    "data-parallel-backend",
    "enable-expert-parallel",
    "no-enable-expert-parallel",
    "nnodes",
    "node-rank",
    "master-addr",
    "master-port",
    // It counts in the script's list of GPUs, and an engine's list holds only its own.
    "device-ids",
];
/// The flags that describe the endpoint; a gateway takes these over.
const ENDPOINT: &[&str] = &[
    "host",
    "port",
    "uds",
    "ssl-keyfile",
    "ssl-certfile",
    "ssl-ca-certs",
    "ssl-cert-reqs",
    "ssl-ciphers",
    "enable-ssl-refresh",
];
/// A headless node refuses the first, and has no use for the endpoint's keys.
const HEAD_ONLY: &[&str] =
    &["api-server-count", "api-key", "ssl-keyfile", "ssl-certfile", "ssl-ca-certs"];
/// These keep state in one API server, or refuse to start with several.
const ONE_API_SERVER: [&str; 2] =
    ["VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ENABLE_RESPONSES_API_STORE"];
/// What an API server takes, with its tokenizer.
const API_SERVER_MB: u64 = 600;

/// Flags as name and value; a switch has an empty value.
pub type Added = Vec<(&'static str, String)>;

/// One `vllm serve` of a group.
pub struct Server {
    pub label: String,
    pub node: NodeId,
    pub gpus: Vec<String>,
    pub added: Added,
    pub env: Env,
}

/// Instances that each fit a node, cut where the node changes.
pub fn by_node(instances: &[Vec<Part>]) -> impl Iterator<Item = &[Vec<Part>]> {
    instances.chunk_by(|a, b| a[0].node == b[0].node)
}

impl Builder<'_> {
    pub(super) fn server(&mut self, request: &Request, arrangement: &Arrangement) -> Plan {
        let (mut launches, servers) = match arrangement.backend {
            Backend::Ray => self.on_ray(request),
            Backend::Mp if self.group.instances[0].len() > 1 => (Vec::new(), self.spanning()),
            Backend::Mp => (Vec::new(), self.data_parallel(request)),
        };
        let verb = request.server.verb;
        let listener = if verb == Verb::Llm && self.group.id == GroupId::FIRST {
            Listener::Script
        } else if !arrangement.has_gateway && verb == Verb::Serve {
            Listener::Endpoint
        } else if verb.is_offline() || self.setting.software.vllm.has(Feature::UnixSocket) {
            Listener::Unix(format!("{}/{}.sock", self.setting.scratch, self.group.id))
        } else {
            Listener::Loopback(self.ports.take(self.group.head()))
        };
        let stage = launches.iter().map(|launch| launch.stage + 1).max().unwrap_or(0);
        for (position, mut server) in servers.into_iter().enumerate() {
            server.added.splice(0..0, self.common_flags(request));
            self.set_cache(&mut server.env);
            let role = if position == 0 { Role::Head } else { Role::Headless };
            launches.push(self.server_launch(request, server, role, stage, &listener));
        }
        self.give_own_caches(request, &mut launches);
        Plan { listener, launches }
    }

    fn common_flags(&self, request: &Request) -> Added {
        let (instances, seed) = (&self.group.instances, self.group.seed);
        let mut added = vec![("tensor-parallel-size", request.shape.tp.to_string())];
        if request.pp > 1 {
            added.push(("pipeline-parallel-size", request.pp.to_string()));
        }
        if instances.len() > 1 {
            added.push(("data-parallel-size", instances.len().to_string()));
        }
        if request.ep {
            added.push(("enable-expert-parallel", String::new()));
        }
        added.extend(seed.map(|seed| ("seed", seed.to_string())));

        // Ranks on different nodes finish loading far apart, and the first waits for the last.
        let several_nodes = self.members.len() > 1;
        let limits = [
            (several_nodes, Feature::DistributedTimeout, "distributed-timeout-seconds"),
            (several_nodes, Feature::CpuDistributedTimeout, "cpu-distributed-timeout-seconds"),
            (
                instances.len() > 1,
                Feature::CoordinatorTimeout,
                "data-parallel-coordinator-startup-timeout-seconds",
            ),
        ];
        for (applies, feature, flag) in limits {
            if applies && self.setting.software.vllm.has(feature) && !request.flags.has(flag) {
                added.push((flag, PATIENCE_SECONDS.into()));
            }
        }
        added
    }

    /// vLLM's own data parallel: one server a node, each with its instances.
    fn data_parallel(&mut self, request: &Request) -> Vec<Server> {
        let (group, head) = (self.group, self.group.head());
        let several_nodes = by_node(&group.instances).nth(1).is_some();
        let has_port =
            group.instances.len() > 1 && self.setting.software.vllm.has(Feature::Headless);
        let rpc_port = has_port.then(|| self.ports.take(head));
        let mut start = 0;
        let mut servers = Vec::new();
        for local in by_node(&group.instances) {
            let node = local[0][0].node;
            let mut added = Added::new();
            if several_nodes {
                added.push(("data-parallel-size-local", local.len().to_string()));
                added.push(("data-parallel-address", self.pool[&head].address().to_string()));
            }
            added.extend(rpc_port.map(|port| ("data-parallel-rpc-port", port.to_string())));
            // A start rank on the head would select another kind of load balancing.
            if start > 0 {
                added.push(("data-parallel-start-rank", start.to_string()));
            }
            // `uni` runs one worker, whatever size the options give.
            let is_outgrown = request.shape.width > 1
                && request.flags.value("distributed-executor-backend") == Some("uni");
            if is_outgrown || request.flags.backend() == Some(Backend::Ray) {
                added.push(("distributed-executor-backend", "mp".into()));
            }
            let gpus = Vec::from_iter(local.iter().flat_map(|instance| instance[0].gpus.clone()));
            let label = self.label(if start == 0 { "head" } else { "headless" });
            servers.push(Server {
                label,
                node,
                env: self.node_env(node, &gpus, Backend::Mp),
                gpus,
                added,
            });
            start += local.len();
        }
        servers
    }

    /// vLLM's `--nnodes`: one server on each node of instances that span them.
    fn spanning(&mut self) -> Vec<Server> {
        let (group, head) = (self.group, self.group.head());
        let parts = Vec::from_iter(group.parts());
        let mut common = vec![
            ("distributed-executor-backend", "mp".into()),
            ("nnodes", parts.len().to_string()),
            ("master-addr", self.pool[&head].address().to_string()),
            ("master-port", self.ports.take(head).to_string()),
        ];
        if group.instances.len() > 1 {
            common.push(("data-parallel-rpc-port", self.ports.take(head).to_string()));
        }
        let server = |(rank, part): (usize, &&Part)| {
            let gpus = part.gpus.clone();
            Server {
                label: self.label(if rank == 0 { "head" } else { "headless" }),
                node: part.node,
                env: self.node_env(part.node, &gpus, Backend::Mp),
                gpus,
                added: common.iter().cloned().chain([("node-rank", rank.to_string())]).collect(),
            }
        };
        parts.iter().enumerate().map(server).collect()
    }

    fn server_launch(
        &self,
        request: &Request,
        server: Server,
        role: Role,
        stage: u32,
        listener: &Listener,
    ) -> Launch {
        let Server { label, node, gpus, mut added, mut env } = server;
        let mut dropped = PLACEMENT.to_vec();
        let mut stale = Vec::new();
        let is_offline = request.server.verb.is_offline();
        if is_offline {
            dropped.extend(self.withheld_from_worker(role));
        } else if *listener != Listener::Endpoint {
            dropped.extend(ENDPOINT);
        }
        match (role, listener) {
            (Role::Headless, _) => {
                dropped.extend(HEAD_ONLY);
                added.push(("headless", String::new()));
            }
            (_, Listener::Unix(path)) => {
                added.push(("uds", path.clone()));
                stale.push(path.clone());
            }
            (_, Listener::Loopback(port)) => {
                added.extend([("host", "127.0.0.1".into()), ("port", port.to_string())])
            }
            _ => {}
        }
        let ranks = added.iter().find(|(name, _)| *name == "data-parallel-size");
        let has_api = role == Role::Head && !is_offline;
        let ranks = ranks.and_then(|(_, size)| size.parse().ok()).filter(|_| has_api);
        if let Some(count) = ranks.and_then(|ranks| self.api_servers(request, node, ranks)) {
            added.push(("api-server-count", count.to_string()));
        }
        dropped.extend(added.iter().map(|(name, _)| *name));

        let copy = format!("{}/{label}.yaml", self.setting.scratch);
        let (args, config) = request.flags.without(&dropped, &copy);
        let is_in_script = role == Role::Head && *listener == Listener::Script;
        // The script's engine reads the originals, unless Ray passes its paths to other nodes.
        let moved =
            if is_in_script && stage == 0 { &BTreeMap::new() } else { &self.setting.moved.paths };
        let args = replace_in_server(args, &request.flags, &dropped, &mut |mention| {
            moved.get(&mention.path).cloned()
        });
        let renamed = request.flags.model().filter(|model| moved.contains_key(*model));
        if let (Some(model), false) = (renamed, request.flags.has("served-model-name")) {
            added.push(("served-model-name", model.into()));
        }
        let mut files: BTreeMap<String, String> =
            config.map(|text| (copy, text)).into_iter().collect();
        if stage > 0 && !self.own_ray {
            files.extend([self.keep_node_variables_from_workers(&mut env)]);
        }
        let mut command = match is_offline {
            _ if is_in_script => Vec::new(),
            true => self.worker_command(request, &mut files),
            false => {
                [&request.server.python[..], &request.server.entry, &["serve".into()]].concat()
            }
        };
        command.extend(args);
        for (name, value) in added {
            command.push(format!("--{name}"));
            command.extend(Some(value).filter(|value| !value.is_empty()));
        }
        if is_in_script {
            self.fit_to_script(&mut env, &gpus);
        }
        Launch {
            label,
            node,
            role,
            stage,
            argv: self.through_runner(node, command, &mut env),
            container: self.container_copy(node).filter(|_| !is_in_script),
            env,
            gpus,
            files,
            stale,
            cache: None,
        }
    }

    /// How many API servers the head of `ranks` ranks starts, unless vLLM's own number will do.
    fn api_servers(&self, request: &Request, head: NodeId, ranks: u64) -> Option<u64> {
        let (vllm, head) = (self.setting.software.vllm, &self.pool[&head]);
        if !vllm.has(Feature::ApiServerCount) || request.flags.has("api-server-count") {
            return None;
        }
        if ONE_API_SERVER.iter().any(|name| self.is_on(name)) {
            return Some(1);
        }
        // The head's engines keep half of its CPUs and three quarters of its memory.
        let by_memory =
            (head.host.memory_mb > 0).then_some(head.host.memory_mb / 4 / API_SERVER_MB);
        let fitting = u64::from(head.report.cpus / 2).min(by_memory.unwrap_or(u64::MAX)).max(1);
        (fitting < ranks && vllm.has(Feature::ApiServerForEachRank)).then_some(fitting)
    }
}
