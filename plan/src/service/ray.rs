//! A Ray cluster that belongs to one group, and the vLLM server on it.

use super::builder::Builder;
use super::engine::{Added, Server, by_node};
use super::environment::{Env, set};
use super::{Launch, Listener, Part, Plan, Request, Role};
use crate::ids::NodeId;
use crate::network::host_in_url;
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

impl Builder<'_> {
    pub(super) fn on_ray(&mut self, request: &Request) -> (Vec<Launch>, Vec<Server>) {
        let (group, head) = (self.group, self.group.head());
        // The GPUs that the cluster has on each of its nodes, the head's first.
        let mut members: Vec<Part> = Vec::new();
        for part in group.parts() {
            match members.last_mut().filter(|last| last.node == part.node) {
                Some(last) => last.gpus.extend_from_slice(&part.gpus),
                None => members.push(part.clone()),
            }
        }
        let mut extra = Env::new();
        let added = self.ray_flags(request, &mut extra);
        let label = self.label("head");
        if self.own_ray {
            // The script's cluster has its own addresses and GPUs, which must stay as they are.
            let mut env = self.base_env();
            env.extend(extra);
            let check = self.check_launch(head, 0, &members, env.clone());
            return (vec![check], vec![Server { label, node: head, gpus: Vec::new(), added, env }]);
        }
        let (mut launches, _) = self.cluster(&members, SERVER_STORE_MB, &extra);
        let env = launches[0].env.clone();
        // vLLM waits for the GPUs of one instance, but counts those for data parallel only once.
        if group.instances.len() > 1 {
            launches.push(self.check_launch(head, 1, &members, env.clone()));
        }
        (launches, vec![Server { label, node: head, gpus: Vec::new(), added, env }])
    }

    /// A cluster with no server.
    pub(super) fn ray_cluster(&mut self) -> Plan {
        let (members, head) = (&self.group.instances[0], self.group.head());
        let (mut launches, address) = self.cluster(members, u64::MAX, &Env::new());
        launches.push(self.check_launch(head, 1, members, launches[0].env.clone()));
        Plan { listener: Listener::Ray(address), launches }
    }

    fn ray_flags(&mut self, request: &Request, env: &mut Env) -> Added {
        let (group, head) = (self.group, self.group.head());
        let executor = ("distributed-executor-backend", "ray".to_owned());
        if group.instances.len() == 1 {
            return vec![executor];
        }
        let version = self.setting.software.vllm;
        let mut added = vec![
            ("data-parallel-backend", "ray".into()),
            ("data-parallel-rpc-port", self.ports.take(head).to_string()),
        ];
        if !self.own_ray {
            added.push(("data-parallel-address", self.pool[&head].address().to_string()));
        }
        // Each Ray node has exactly its planned GPUs, so filling them gives any uneven split.
        let on_head = by_node(&group.instances).next().map_or(1, <[_]>::len);
        let is_even = by_node(&group.instances).all(|local| local.len() == on_head);
        let strategy = match (group.instances[0].len(), is_even) {
            (1, true) => "strict",
            (1, false) => "fill",
            _ => "span",
        };
        if strategy == "span" {
            added.push(executor);
        } else {
            added.push(("data-parallel-size-local", on_head.to_string()));
            if request.flags.has("distributed-executor-backend") {
                added.push(executor);
            }
        }
        // The script knows better than we do how its own cluster's GPUs lie.
        let variable = "VLLM_RAY_DP_PACK_STRATEGY";
        let script_fills =
            self.own_ray && strategy != "span" && self.chosen(variable) == Some("fill");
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
        members: &[Part],
        most_store_mb: u64,
        extra: &Env,
    ) -> (Vec<Launch>, String) {
        let (setting, pool, head) = (self.setting, self.pool, members[0].node);
        let port = self.ports.take(head);
        let address = format!("{}:{port}", host_in_url(pool[&head].address()));
        let mut launches = Vec::new();
        for Part { node: id, gpus } in members {
            let node = &pool[id];
            let share = |amount: u64| match gpus.len() as u64 {
                0 => amount,
                gpus => amount * gpus / u64::from(node.host.gpus.max(1)),
            };
            // Ray data parallel reserves a CPU for each instance.
            let cpus = share(node.report.cpus.into()).max(gpus.len() as u64).max(1);
            let room = if node.host.memory_mb == 0 {
                node.report.shared_memory_mb
            } else {
                node.host.memory_mb
            };
            let store = share(room * 3 / 10)
                .min(share(node.report.shared_memory_mb) * 8 / 10)
                .clamp(SMALLEST_STORE_MB, most_store_mb);
            let temp = format!("{}/r{}-{}", setting.scratch, self.group.id, id.index);

            let mut command = setting.software.ray.clone().unwrap_or_default();
            command.extend(["start", "--block", "--disable-usage-stats"].map(String::from));
            if *id == head {
                command.extend([
                    "--head".into(),
                    format!("--port={port}"),
                    "--include-dashboard=false".into(),
                ]);
                if setting.software.ray_client {
                    command.push(format!("--ray-client-server-port={}", self.ports.take(head)));
                }
            } else {
                command.push(format!("--address={address}"));
            }
            command.extend([
                format!("--node-ip-address={}", node.address()),
                format!("--num-cpus={cpus}"),
                format!("--num-gpus={}", gpus.len()),
                format!("--object-store-memory={}", store << 20),
                format!("--temp-dir={temp}"),
                // The kernel picks each worker's port, so no range has to be free.
                "--min-worker-port=0".into(),
                "--max-worker-port=0".into(),
            ]);
            command.extend(NODE_PORTS.map(|name| format!("--{name}={}", self.ports.take(*id))));

            // Ray's workers inherit from `ray start`, so it gets all that an engine needs.
            let mut env = self.node_env(*id, gpus, Backend::Ray);
            env.extend(extra.clone());
            set(&mut env, "RAY_ADDRESS", &address);
            set(&mut env, "RAY_AUTH_MODE", "token");
            set(&mut env, "RAY_AUTH_TOKEN_PATH", token_path(&setting.scratch));
            env.insert("RAY_AUTH_TOKEN".into(), None);
            self.set_cache(&mut env);
            launches.push(Launch {
                label: self.label("ray"),
                node: *id,
                role: Role::Ray,
                stage: 0,
                argv: self.through_runner(*id, command, &mut env),
                container: self.container_copy(*id),
                env,
                gpus: gpus.clone(),
                files: BTreeMap::new(),
                stale: vec![temp],
                cache: None,
            });
        }
        (launches, address)
    }

    fn check_launch(&self, node: NodeId, stage: u32, members: &[Part], mut env: Env) -> Launch {
        let script = format!("{}/ray_check.py", self.setting.scratch);
        let gpus: usize = members.iter().map(|part| part.gpus.len()).sum();
        let nodes = if self.own_ray { 1 } else { members.len() };
        let mut command = self.setting.software.python.clone();
        command.extend([script.clone(), nodes.to_string(), gpus.to_string()]);
        Launch {
            label: self.label("ray-check"),
            node,
            role: Role::RayCheck,
            stage,
            argv: self.through_runner(node, command, &mut env),
            container: self.container_copy(node),
            env,
            gpus: Vec::new(),
            files: BTreeMap::from([(script, CHECK.into())]),
            stale: Vec::new(),
            cache: None,
        }
    }
}
