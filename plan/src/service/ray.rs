//! A Ray cluster that belongs to one group, and the vLLM server on it.

use super::engine::{Added, Server, Shared};
use super::environment::{Env, set};
use super::{Group, Launch, Listener, Planner, Role};
use crate::network::host_in_url;
use crate::placement::{by_node, same_count_on_each_node};
use crate::values::Backend;
use crate::vllm::version::Feature;
use std::collections::BTreeMap;

const CHECK: &str = include_str!("../../python/ray_check.py");
/// Ray's fixed defaults would collide between two clusters on a node, and its random ones race.
const NODE_PORTS: [&str; 6] = [
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
    "dashboard-agent-listen-port",
    "dashboard-agent-grpc-port",
    "metrics-export-port",
];
const SMALLEST_STORE_MB: u64 = 80;
/// vLLM passes tensors over NCCL, so its clusters need little of Ray's object store.
const SERVER_STORE_MB: u64 = 4096;

/// The file with the clusters' token, which agents write; a plan holds no secret of ours.
pub fn token_path(scratch: &str) -> String {
    format!("{scratch}/ray-token")
}

/// The GPUs that a cluster has on each of its nodes, the head's first.
type Members = Vec<(usize, Vec<String>)>;

impl Planner<'_> {
    pub(super) fn on_ray(&mut self, shared: &Shared) -> (Vec<Launch>, Vec<Server>) {
        let mut members = Members::new();
        for share in shared.instances.iter().flatten() {
            let gpus = self.gpus(share.node, share.gpus.clone());
            match members.last_mut().filter(|(node, _)| *node == share.node) {
                Some((_, held)) => held.extend(gpus),
                None => members.push((share.node, gpus)),
            }
        }
        let head = members[0].0;
        let mut extra = Env::new();
        let added = self.ray_flags(shared, &mut extra);
        let label = format!("{}head", shared.prefix);
        if self.inventory.own_ray {
            // The script's cluster has its own addresses and GPUs, which must stay as they are.
            let mut env = self.base_env();
            env.extend(extra);
            let check = self.check_launch(shared, head, 0, &members, env.clone());
            return (vec![check], vec![Server { label, node: head, gpus: Vec::new(), added, env }]);
        }
        let (mut launches, _) = self.cluster(shared, &members, SERVER_STORE_MB, &extra);
        let env = launches[0].env.clone();
        // vLLM waits for the GPUs of one instance, but counts those for data parallel only once.
        if shared.instances.len() > 1 {
            launches.push(self.check_launch(shared, head, 1, &members, env.clone()));
        }
        (launches, vec![Server { label, node: head, gpus: Vec::new(), added, env }])
    }

    pub(super) fn ray_only(&mut self) -> Group {
        let nodes = self.inventory.nodes.iter().enumerate();
        let members: Members = nodes.map(|(index, node)| (index, node.gpus.clone())).collect();
        self.begin_group(0..members.len());
        let shared = Shared { instances: &[], prefix: String::new(), index: 0 };
        let (mut launches, address) = self.cluster(&shared, &members, u64::MAX, &Env::new());
        launches.push(self.check_launch(&shared, 0, 1, &members, launches[0].env.clone()));
        Group {
            name: "ray".into(),
            instances: vec![members],
            addressable_ranks: 0,
            seed: None,
            listener: Listener::Ray(address),
            launches,
        }
    }

    fn ray_flags(&mut self, shared: &Shared, env: &mut Env) -> Added {
        let executor = ("distributed-executor-backend", "ray".to_owned());
        if shared.instances.len() == 1 {
            return vec![executor];
        }
        let version = self.inventory.software.vllm;
        let head = shared.instances[0][0].node;
        let mut added = vec![
            ("data-parallel-backend", "ray".into()),
            ("data-parallel-rpc-port", self.port(head).to_string()),
        ];
        if !self.inventory.own_ray {
            added.push(("data-parallel-address", self.inventory.nodes[head].address.to_string()));
        }
        // Each Ray node has exactly its planned GPUs, so filling them gives any uneven split.
        let strategy = match (shared.instances[0].len(), same_count_on_each_node(shared.instances))
        {
            (1, true) => "strict",
            (1, false) => "fill",
            _ => "span",
        };
        if strategy == "span" {
            added.push(executor);
        } else {
            let on_head = by_node(shared.instances).next().map_or(1, <[_]>::len);
            added.push(("data-parallel-size-local", on_head.to_string()));
            if self.request.flags.has("distributed-executor-backend") {
                added.push(executor);
            }
        }
        // The script knows better than we do how its own cluster's GPUs lie.
        let variable = "VLLM_RAY_DP_PACK_STRATEGY";
        let script_fills =
            self.inventory.own_ray && strategy != "span" && self.chosen(variable) == Some("fill");
        if version.has(Feature::RayDpPackStrategy) && !script_fills {
            set(env, variable, strategy);
        }
        if version.has(Feature::RayActorNameCollision) {
            set(env, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", 0);
        }
        added
    }

    /// `ray start` on every member, all at once: workers retry until the head answers.
    fn cluster(
        &mut self,
        shared: &Shared,
        members: &Members,
        most_store_mb: u64,
        extra: &Env,
    ) -> (Vec<Launch>, String) {
        let inventory = self.inventory;
        let head = members[0].0;
        let port = self.port(head);
        let address = format!("{}:{port}", host_in_url(inventory.nodes[head].address));
        let mut launches = Vec::new();
        for (index, gpus) in members {
            let node = &inventory.nodes[*index];
            let share = |amount: u64| match gpus.len() as u64 {
                0 => amount,
                gpus => amount * gpus / u64::from(node.job_gpus.max(1)),
            };
            // Ray data parallel reserves a CPU for each instance.
            let cpus = share(node.cpus.into()).max(gpus.len() as u64).max(1);
            let room = if node.memory_mb == 0 { node.shared_memory_mb } else { node.memory_mb };
            let store = share(room * 3 / 10)
                .min(share(node.shared_memory_mb) * 8 / 10)
                .clamp(SMALLEST_STORE_MB, most_store_mb);
            let temp = format!("{}/r{}-{index}", inventory.scratch, shared.index);

            let mut command = inventory.software.ray.clone().unwrap_or_default();
            command.extend(["start", "--block", "--disable-usage-stats"].map(String::from));
            if *index == head {
                command.extend([
                    "--head".into(),
                    format!("--port={port}"),
                    "--include-dashboard=false".into(),
                ]);
                if inventory.software.ray_client {
                    command.push(format!("--ray-client-server-port={}", self.port(head)));
                }
            } else {
                command.push(format!("--address={address}"));
            }
            command.extend([
                format!("--node-ip-address={}", node.address),
                format!("--num-cpus={cpus}"),
                format!("--num-gpus={}", gpus.len()),
                format!("--object-store-memory={}", store << 20),
                format!("--temp-dir={temp}"),
                // The kernel picks each worker's port, so no range has to be free.
                "--min-worker-port=0".into(),
                "--max-worker-port=0".into(),
            ]);
            command.extend(NODE_PORTS.map(|name| format!("--{name}={}", self.port(*index))));

            // Ray's workers inherit from `ray start`, so it gets all that an engine needs.
            let mut env = self.node_env(*index, gpus, Backend::Ray);
            env.extend(extra.clone());
            set(&mut env, "RAY_ADDRESS", &address);
            set(&mut env, "RAY_AUTH_MODE", "token");
            set(&mut env, "RAY_AUTH_TOKEN_PATH", token_path(&inventory.scratch));
            env.insert("RAY_AUTH_TOKEN".into(), None);
            self.set_cache(&mut env, shared);
            launches.push(Launch {
                label: format!("{}ray", shared.prefix),
                node: *index,
                role: Role::Ray,
                stage: 0,
                gate: None,
                argv: self.through_runner(*index, command, &mut env),
                env,
                gpus: gpus.clone(),
                files: BTreeMap::new(),
                stale: vec![temp],
                cache: None,
            });
        }
        (launches, address)
    }

    fn check_launch(
        &self,
        shared: &Shared,
        node: usize,
        stage: u32,
        members: &Members,
        mut env: Env,
    ) -> Launch {
        let script = format!("{}/ray_check.py", self.inventory.scratch);
        let gpus: usize = members.iter().map(|(_, gpus)| gpus.len()).sum();
        let nodes = if self.inventory.own_ray { 1 } else { members.len() };
        let mut command = self.inventory.software.python.clone();
        command.extend([script.clone(), nodes.to_string(), gpus.to_string()]);
        Launch {
            label: format!("{}ray-check", shared.prefix),
            node,
            role: Role::RayCheck,
            stage,
            gate: None,
            argv: self.through_runner(node, command, &mut env),
            env,
            gpus: Vec::new(),
            files: BTreeMap::from([(script, CHECK.into())]),
            stale: Vec::new(),
            cache: None,
        }
    }
}
