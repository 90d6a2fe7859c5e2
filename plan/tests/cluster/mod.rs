//! Made-up nodes to plan on.
#![allow(dead_code, reason = "each test program uses a part")]

use slurm_vllm_plan::Result;
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::layout::Experts;
use slurm_vllm_plan::network::Interface;
use slurm_vllm_plan::service::{
    Host, ModelFit, Node, NodeReport, Planner, Pool, Preview, Request, Setting, Software,
    Territory, Workload,
};
use slurm_vllm_plan::vllm::version::Version;

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub setting: Setting,
    pub experts: Experts,
}

pub fn id(index: u32) -> NodeId {
    NodeId { job: 7, index }
}

struct Model(Experts);

impl ModelFit for Model {
    fn has_experts(&self) -> bool {
        self.0 != Experts::None
    }

    fn must_be_cut(&self, _: u32, _: Option<u64>) -> bool {
        self.0 == Experts::TooLarge
    }

    fn check(&self, _: u32, _: Option<u64>) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

impl Cluster {
    /// Nodes with these numbers of GPUs, the script's first.
    pub fn new(gpus: &[u32], release: &str) -> Self {
        let node = |(at, &gpus): (u8, &u32)| {
            let interface = Interface { name: "eth0".into(), address: [10, 0, 0, at + 1].into() };
            let report = NodeReport {
                interfaces: vec![interface.clone()],
                gpus: (0..gpus).map(|gpu| format!("GPU-{at}-{gpu}")).collect(),
                cpus: 32,
                shared_memory_mb: 1 << 17,
                ..NodeReport::default()
            };
            Node {
                host: Host { name: format!("n{at}"), gpus, memory_mb: 1 << 18 },
                report,
                interface,
            }
        };
        let software = Software::assumed(Version::parse(release), vec!["python3".into()]);
        Self {
            nodes: (0..).zip(gpus).map(node).collect(),
            setting: Setting {
                script_node: Some(id(0)),
                ..Setting::new(software, "/tmp/s".into())
            },
            experts: Experts::None,
        }
    }

    pub fn pool(&self) -> Pool {
        (0..).map(id).zip(self.nodes.clone()).collect()
    }

    pub fn planner(&self, request: Request) -> Planner {
        Planner {
            workload: Workload::Server(Box::new(request)),
            setting: self.setting.clone(),
            territory: Territory::default(),
            model: Some(Box::new(Model(self.experts))),
        }
    }

    pub fn plan(&self, request: Request) -> Result<Preview> {
        self.planner(request).preview(&self.pool())
    }
}
