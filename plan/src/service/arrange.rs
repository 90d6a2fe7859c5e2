//! Decides a service's layout, and puts its groups on nodes.

use super::builder::{Builder, GroupNetwork, Ports};
use super::offer::{self, Offer, Territory};
use super::{Group, Launch, Origin, Part, Plan, Pool, Request, Setting, Workload, checks};
use crate::ids::{GroupId, NodeId};
use crate::layout::{self, Conditions, Experts};
use crate::placement::{self, Instance};
use crate::shape::Shape;
use crate::text::count;
use crate::values::{Backend, Instances, Layout, Range};
use crate::vllm::command::Verb;
use crate::vllm::version::Feature;
use crate::{Result, refuse};

/// How often a replica is started again, unless the `restarts` option says otherwise.
const REPLICA_RESTARTS: u32 = 3;

/// What the model's files say about a shape. `instances` share the model's experts, and
/// `gpu_memory` is the bytes of the smallest GPU, where that is known.
pub trait ModelFit: Send {
    fn has_experts(&self) -> bool;
    /// Whether the experts fit only when they are cut over the instances.
    fn must_be_cut(&self, instances: u32, gpu_memory: Option<u64>) -> bool;
    /// Fails on what is certain, and returns warnings for the rest.
    fn check(&self, instances: u32, gpu_memory: Option<u64>) -> Result<Vec<String>>;
}

pub struct Planner {
    pub workload: Workload,
    pub setting: Setting,
    pub territory: Territory,
    pub model: Option<Box<dyn ModelFit>>,
}

/// What holds for all groups of a service.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Arrangement {
    /// A Ray cluster has none.
    pub layout: Option<Layout>,
    pub backend: Backend,
    pub has_gateway: bool,
    /// How often a group that had been serving is started again.
    pub restarts: u32,
    /// "8 instances of TP 2 on 2 nodes, data parallel".
    pub summary: String,
    /// Lines for the job's output.
    pub notes: Vec<String>,
    /// Whether it runs on a Ray cluster that the script has started.
    own_ray: bool,
}

#[derive(Debug)]
pub struct Preview {
    pub arrangement: Arrangement,
    pub groups: Vec<Group>,
    /// One for each group.
    pub plans: Vec<Plan>,
}

impl Preview {
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.plans.iter().flat_map(|plan| &plan.launches)
    }
}

impl Planner {
    pub fn arrange(&self, pool: &Pool) -> Result<(Arrangement, Vec<Group>)> {
        let Some(request) = self.workload.server() else { return Ok(arrange_ray(pool)) };
        let model = self.model.as_deref();
        if request.shape.least() == 0 {
            return self.arrange_none(request);
        }
        let with_experts = model.filter(|model| model.has_experts());
        let experts = if with_experts.is_some() { Experts::Whole } else { Experts::None };
        let (mut arrangement, mut groups) = self.arrange_fitting(request, pool, experts)?;
        let memory = checks::gpu_memory_bytes(&groups, pool);
        if with_experts.is_some_and(|model| model.must_be_cut(groups.len() as u32, memory)) {
            (arrangement, groups) = self.arrange_fitting(request, pool, Experts::TooLarge)?;
        }
        if request.server.verb == Verb::Llm && self.setting.script_node != Some(groups[0].head()) {
            refuse!(
                "the first instance of LLM() is the script's own, and this node has no free GPU for it; run the script on a node of the job, as with srun"
            );
        }
        if let Some(model) = model {
            let memory = checks::gpu_memory_bytes(&groups, pool);
            arrangement.notes.extend(model.check(groups[0].instances.len() as u32, memory)?);
        }
        Ok((arrangement, groups))
    }

    /// A home with no instance of its own.
    fn arrange_none(&self, request: &Request) -> Result<(Arrangement, Vec<Group>)> {
        let notes = self.model.as_ref().map(|model| model.check(1, None)).transpose()?;
        let decision = layout::Arrangement {
            layout: Layout::Replicas,
            backend: Backend::Mp,
            instances: Vec::new(),
            notes: notes.unwrap_or_default(),
        };
        let offer = Offer { nodes: Vec::new(), gpus: Vec::new(), note: None };
        Ok(self.divide(request, decision, &offer, false, GroupId::FIRST))
    }

    /// Arranges the nodes of an extra job: as many replicas as fit, numbered from `first`.
    pub fn arrange_extra(&self, pool: &Pool, first: GroupId) -> Result<(Arrangement, Vec<Group>)> {
        let Some(request) = self.workload.server() else { refuse!("Ray has no extra jobs") };
        let shape = Shape { instances: Instances::Auto, ..request.shape };
        self.arrange_server(&Request { shape, ..request.clone() }, pool, Experts::None, first)
    }

    /// Puts replicas of an arranged service on `pool`, and returns as many of them as fit.
    pub fn place(&self, arrangement: &Arrangement, waiting: &[&Group], pool: &Pool) -> Vec<Group> {
        let (Some(request), Some(first)) = (self.workload.server(), waiting.first()) else {
            return Vec::new();
        };
        // The backend was chosen for instances that span nodes, or for ones that do not.
        let spans = first.instances[0].len() > 1;
        let choices = self.choices(request, pool, arrangement.own_ray);
        let fitting = |instances: Instances| {
            let shape = Shape { instances, ..request.shape };
            self.offers(request, pool, &choices, arrangement.own_ray).filter_map(move |offer| {
                let free = Vec::from_iter(offer.gpus.iter().map(|gpus| gpus.len() as u32));
                let uneven = arrangement.backend == Backend::Ray;
                let placed = placement::place(&shape, &free, uneven).ok()?;
                (spans || placed[0].len() == 1).then(|| parts(&placed, &offer))
            })
        };
        let all = fitting(Instances::Exactly(waiting.len() as u32)).next();
        let placed = all.or_else(|| fitting(Instances::Auto).max_by_key(Vec::len));
        let moved = |(group, instance): (&&Group, _)| Group {
            instances: vec![instance],
            ..(*group).clone()
        };
        waiting.iter().zip(placed.unwrap_or_default()).map(moved).collect()
    }

    /// Fails on a node that cannot run its part, and returns warnings about those that may not.
    pub fn check(&self, groups: &[&Group], pool: &Pool) -> Result<Vec<String>> {
        checks::check_nodes(groups, pool)
    }

    /// The launches of one group. `pool` needs only the group's own nodes.
    pub fn plan(
        &self,
        arrangement: &Arrangement,
        group: &Group,
        pool: &Pool,
        ports: &mut Ports,
    ) -> Plan {
        let members = Vec::from_iter(group.nodes().iter().map(|node| &pool[node]));
        let mut builder = Builder {
            workload: &self.workload,
            setting: &self.setting,
            network: GroupNetwork::of(&self.workload, &self.setting, &members),
            members,
            own_ray: arrangement.own_ray,
            pool,
            ports,
            group,
        };
        match &self.workload {
            Workload::Server(request) => builder.server(request, arrangement),
            Workload::Ray(_) => builder.ray_cluster(),
        }
    }

    /// Arranges and plans a whole service at once, with numbers that stand in for its ports. For a
    /// home with no instance, `pool` is that of an extra job.
    pub fn preview(&self, pool: &Pool) -> Result<Preview> {
        let ((mut arrangement, mut groups), mut ports) = (self.arrange(pool)?, Ports::default());
        if groups.is_empty() {
            let (extra, replicas) = self.arrange_extra(pool, GroupId::FIRST)?;
            (arrangement.backend, groups) = (extra.backend, replicas);
        }
        let plans = groups.iter().map(|group| self.plan(&arrangement, group, pool, &mut ports));
        Ok(Preview { plans: plans.collect(), arrangement, groups })
    }

    /// The script's node, if the script decides which of its GPUs the server gets.
    fn pinned_node(&self, request: &Request, pool: &Pool, own_ray: bool) -> Option<NodeId> {
        // Ray places a server among its own GPUs, whatever the server itself can see.
        let is_placed_by_ray =
            own_ray && request.flags.value("distributed-executor-backend") == Some("ray");
        self.setting.script_node.filter(|node| !is_placed_by_ray && pool.contains_key(node))
    }

    fn choices(&self, request: &Request, pool: &Pool, own_ray: bool) -> Vec<Vec<String>> {
        match self.pinned_node(request, pool, own_ray) {
            Some(own) => offer::choices(&self.territory, &pool[&own].report),
            None => vec![Vec::new()],
        }
    }

    fn offers<'a>(
        &self,
        request: &'a Request,
        pool: &'a Pool,
        choices: &'a [Vec<String>],
        own_ray: bool,
    ) -> impl Iterator<Item = Offer> + use<'a> {
        let is_at_home = pool.keys().next().copied() == self.setting.script_node;
        let own = self.pinned_node(request, pool, own_ray);
        offer::offers(request, pool, own, choices, is_at_home, own_ray)
    }

    /// Offline work gets done on fewer instances too, only later.
    fn arrange_fitting(
        &self,
        request: &Request,
        pool: &Pool,
        experts: Experts,
    ) -> Result<(Arrangement, Vec<Group>)> {
        let arrange =
            |request: &Request| self.arrange_server(request, pool, experts, GroupId::FIRST);
        arrange(request).or_else(|refusal| {
            if !request.server.verb.is_offline() || request.shape.least() == 1 {
                return Err(refusal);
            }
            let shape = Shape { instances: Instances::Auto, ..request.shape };
            let fewer = arrange(&Request { shape, ..request.clone() });
            let is_fewer = |groups: &[Group]| {
                groups.iter().flat_map(|it| &it.instances).count() < request.shape.least() as usize
            };
            let Some(mut fewer) = fewer.ok().filter(|(_, groups)| is_fewer(groups)) else {
                return Err(refusal);
            };
            fewer
                .0
                .notes
                .insert(0, format!("warning: going on with fewer instances, as {refusal}"));
            Ok(fewer)
        })
    }

    fn arrange_server(
        &self,
        request: &Request,
        pool: &Pool,
        experts: Experts,
        first: GroupId,
    ) -> Result<(Arrangement, Vec<Group>)> {
        let is_outgrown = self.setting.own_ray && offer::outgrows_own_ray(request, &self.territory);
        let own_ray = self.setting.own_ray && !is_outgrown;
        let choices = self.choices(request, pool, own_ray);
        let conditions = Conditions {
            vllm: self.setting.software.vllm,
            has_ray: self.setting.software.ray.is_some(),
            // A slow or dead replica holds up no other's rows.
            site_layout: match request.server.verb {
                Verb::Serve => self.setting.site_layout,
                Verb::RunBatch | Verb::Llm => Some(Layout::Replicas),
            },
            all2all_backend: self.setting.env.get("VLLM_ALL2ALL_BACKEND").map(String::as_str),
            own_ray,
            experts,
        };
        let mut refusal = None;
        for offer in self.offers(request, pool, &choices, own_ray) {
            let gpus = Vec::from_iter(offer.gpus.iter().map(Vec::as_slice));
            match layout::arrange(&request.demand(), &conditions, &gpus) {
                Ok(decision) => {
                    let (mut arrangement, groups) =
                        self.divide(request, decision, &offer, own_ray, first);
                    arrangement.notes.extend(is_outgrown.then(|| {
                        "the script's own Ray cluster was made for its own shape, so the service does not use it".into()
                    }));
                    arrangement.notes.extend(offer.note);
                    return Ok((arrangement, groups));
                }
                Err(why) => refusal = Some(why),
            }
        }
        let Some(refusal) = refusal else { refuse!("there are no GPUs to plan with") };
        if !placement::is_for_lack_of_room(&refusal) {
            return Err(refusal);
        }
        let own = self.pinned_node(request, pool, own_ray);
        let kept = own.zip(choices.last()).map(|(own, left)| (&pool[&own], left));
        refuse!("{refusal}; {}", offer::advice(request, &self.territory, kept, pool))
    }

    /// Divides the placed instances into groups.
    fn divide(
        &self,
        request: &Request,
        decision: layout::Arrangement,
        offer: &Offer,
        own_ray: bool,
        first: GroupId,
    ) -> (Arrangement, Vec<Group>) {
        let layout::Arrangement { layout, backend, instances, notes } = decision;
        let mut notes = [request.notes.clone(), notes].concat();
        let (vllm, instances) = (self.setting.software.vllm, parts(&instances, offer));
        let size = if layout == Layout::Replicas { 1 } else { instances.len() };
        let are_replicas = instances.len() > size || request.options.range().is_some();
        let group = |(members, number): (&[Vec<Part>], u32)| Group {
            id: GroupId(number),
            name: if are_replicas { format!("replica {number}") } else { "vllm".into() },
            instances: members.to_vec(),
            addressable_ranks: if vllm.has(Feature::RankHeader) { size as u32 } else { 1 },
            seed: are_replicas.then(|| request.seed.saturating_add(number.into())),
        };
        let groups = Vec::from_iter(instances.chunks(size).zip(first.0..).map(group));
        if let [Group { seed: Some(first), .. }, .., Group { seed: Some(last), .. }] = &groups[..] {
            notes.push(format!(
                "the replicas use seeds {first} to {last}, so that their samples differ"
            ));
        }
        let is_managed = request.origin == Origin::Managed;
        if is_managed && !vllm.has(Feature::UnixSocket) {
            notes.push(format!(
                "warning: vLLM {vllm} cannot listen on a private socket, so other users of its nodes can reach its routes outside /v1; upgrade to {} or use --exclusive",
                Feature::UnixSocket.since()
            ));
        }
        // Only a gateway sees the calls before which the other nodes' files have to be refreshed.
        let may_refresh = || self.weights_can_change() && groups[0].nodes().len() > 1;
        let is_remote = || self.setting.script_node != Some(groups[0].head());
        let is_offline = request.server.verb.is_offline();
        if are_replicas && request.flags.has("enable-metrics") {
            notes.push("--enable-metrics shows the first instance alone".into());
        }
        let restarts_freely = layout == Layout::Replicas || is_offline;
        let by_default = if restarts_freely { REPLICA_RESTARTS } else { 0 };
        let arrangement = Arrangement {
            layout: Some(layout),
            backend,
            has_gateway: !is_offline
                && (are_replicas || is_remote() || is_managed || may_refresh()),
            restarts: request.options.restarts.unwrap_or(by_default),
            summary: summary(request, layout, backend, &instances),
            notes,
            own_ray,
        };
        (arrangement, groups)
    }
}

/// Gives the GPUs of a placement their nodes and names.
fn parts(instances: &[Instance], offer: &Offer) -> Vec<Vec<Part>> {
    let parts = |instance: &Instance| {
        Vec::from_iter(instance.iter().map(|part| Part {
            node: offer.nodes[part.node],
            gpus: offer.gpus[part.node][part.gpus.start as usize..part.gpus.end as usize].into(),
        }))
    };
    instances.iter().map(parts).collect()
}

fn summary(request: &Request, layout: Layout, backend: Backend, all: &[Vec<Part>]) -> String {
    let nodes = std::collections::BTreeSet::from_iter(all.iter().flatten().map(|part| part.node));
    let pp = if request.pp > 1 { format!(" x PP {}", request.pp) } else { String::new() };
    let (instances, nodes) = (count(all.len(), "instance"), count(nodes.len(), "node"));
    let mut words = format!("{instances} of TP {}{pp} on {nodes}", request.shape.tp);
    if let Some(range) = request.options.range() {
        let (Range { min, max }, tp) = (range, request.shape.tp);
        return format!("{min} to {max} instances of TP {tp}{pp}, with {} in this job", all.len());
    }
    let traits = [
        (all.len() > 1 && layout == Layout::Dp, ", data parallel"),
        (all.len() > 1 && layout == Layout::Replicas, ", replicas"),
        (request.ep, ", expert parallel"),
        (backend == Backend::Ray, ", on Ray"),
    ];
    words.extend(traits.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text));
    words
}

/// One cluster on every node, with the GPUs that no other service holds.
fn arrange_ray(pool: &Pool) -> (Arrangement, Vec<Group>) {
    let parts = pool.iter().map(|(id, node)| {
        let free = node.report.gpus.iter().filter(|gpu| !node.report.holders.contains_key(*gpu));
        Part { node: *id, gpus: free.cloned().collect() }
    });
    let group = Group {
        id: GroupId::FIRST,
        name: "ray".into(),
        instances: vec![parts.collect()],
        addressable_ranks: 0,
        seed: None,
    };
    let arrangement = Arrangement {
        layout: None,
        backend: Backend::Ray,
        has_gateway: false,
        restarts: 0,
        summary: format!("Ray on {}", count(pool.len(), "node")),
        notes: Vec::new(),
        own_ray: false,
    };
    (arrangement, vec![group])
}
