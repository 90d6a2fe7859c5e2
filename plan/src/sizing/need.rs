//! What a job has to hold: its servers' instances, on the GPUs that its script leaves to them.

use super::Ask;
use super::hints::{Hints, Server, Step};
use crate::options::Options;
use crate::placement::place;
use crate::shape::{Shape, Sizes};
use crate::text::{count, quoted};
use crate::values::{Backend, Instances, NodeChoice};

#[derive(Debug, Clone)]
pub struct Need {
    /// Of the largest server that the options apply to.
    pub shape: Shape,
    assumptions: Vec<String>,
    pub nodes: Option<NodeChoice>,
    pub uneven: bool,
    /// Whether more GPUs a node would change what the script does, so that nodes are added first.
    pub keeps_shape: bool,
    pub tp_follows_gpus: bool,
    /// Whether a server's own flags choose data parallel, which beats the site's layout.
    pub chooses_dp: bool,
    /// The servers that run at one time, for each such time; none if `shape` says it all.
    rounds: Vec<Vec<Tenant>>,
    claimed: Vec<u32>,
    /// The nodes and the GPUs a node that the script asked for; `None` is all that the job has.
    own_nodes: Option<u32>,
    own_gpus: Option<u32>,
}

#[derive(Debug, Clone)]
struct Tenant {
    shape: Shape,
    pin: Option<Vec<u32>>,
    step: Option<Step>,
    /// Left out by the `only` option.
    bystander: bool,
    /// It leaves room on its GPUs for another server.
    shares: bool,
}

impl Need {
    pub fn new(options: &Options, hints: &Hints, ask: &Ask) -> Self {
        let script_gpus = ask.gpus_a_node();
        let unseen = [Server::default()];
        let (servers, chosen) = chosen_servers(options, &hints.servers);
        let (servers, chosen) =
            if servers.is_empty() { (&unseen[..], vec![true]) } else { (servers, chosen) };
        let own_nodes = ask.nodes_before();

        let (mut rounds, mut ports) = (Vec::<Vec<Tenant>>::new(), Vec::new());
        let (mut largest, mut is_changed) = (None::<(Shape, Vec<String>)>, options.model.is_some());
        for (server, is_chosen) in servers.iter().zip(&chosen) {
            let (own, _) = server.shape(&Options::default(), script_gpus);
            let (mut shape, assumptions) = server.shape(options, script_gpus);
            if !is_chosen {
                shape = own;
            } else if largest.as_ref().is_none_or(|(most, _)| gpus_of(&shape) > gpus_of(most)) {
                largest = Some((shape, assumptions));
            }
            is_changed |= shape != own;
            let flags = server.flags();
            if flags.reason_to_pass().is_some() {
                continue;
            }
            let port = flags.value("uds").or(flags.value("port")).unwrap_or("8000").to_owned();
            // Two servers on one port never run together, but a computed port may be any.
            let port = (server.pin.clone().filter(|_| !super::script::is_known(&port)), port);
            if server.follows_a_stop || rounds.is_empty() || ports.contains(&port) {
                rounds.push(Vec::new());
                ports.clear();
            }
            ports.push(port);
            let memory = flags.value("gpu-memory-utilization").and_then(|part| part.parse().ok());
            rounds.last_mut().into_iter().for_each(|round| {
                round.push(Tenant {
                    shape: Shape { instances: Instances::Exactly(shape.least()), ..shape },
                    pin: server.pin.clone(),
                    step: server
                        .step
                        .filter(|step| step.nodes < own_nodes && options.nodes.is_none()),
                    bystander: !is_chosen,
                    shares: memory.is_some_and(|part: f64| part <= 0.5),
                })
            });
        }
        let (shape, assumptions) =
            largest.unwrap_or((Sizes::of_options(options).shape, Vec::new()));
        let is_plain = |round: &Vec<Tenant>| match &round[..] {
            [only] => {
                only.pin.is_none()
                    && only.step.is_none()
                    && hints.claimed.is_empty()
                    && only.shape.width == shape.width
                    && only.shape.least() <= shape.least()
            }
            _ => false,
        };
        // Servers that keep their own sizes fit as they did without us.
        rounds.retain(|round| is_changed && !is_plain(round));
        let chooses_dp = servers.iter().zip(&chosen).any(|(server, is_chosen)| {
            let flags = server.flags();
            *is_chosen && (flags.asks_for_data_parallel() || flags.expert_parallel())
        });
        let tp_follows_gpus = options.tp.is_none()
            && servers
                .iter()
                .zip(chosen)
                .any(|(server, is_chosen)| is_chosen && server.computes_tp());
        Self {
            shape,
            assumptions,
            tp_follows_gpus,
            chooses_dp,
            nodes: options.nodes.clone(),
            uneven: options.backend == Some(Backend::Ray),
            keeps_shape: hints.counts_gpus
                || ask.ntasks_per_gpu.is_some()
                || tp_follows_gpus
                || rounds.iter().flatten().any(|tenant| tenant.step.is_some()),
            rounds,
            claimed: hints.claimed.iter().copied().collect(),
            own_nodes: Some(own_nodes),
            own_gpus: (!ask.exclusive).then_some(script_gpus.unwrap_or(0)),
        }
    }

    /// For a job that asks for everything itself: nothing in it counts as added.
    pub fn with_nothing_added(&self) -> Self {
        Self { own_nodes: None, own_gpus: None, ..self.clone() }
    }

    /// As if the largest server had the job to itself.
    pub fn alone(&self) -> Self {
        Self { rounds: Vec::new(), ..self.clone() }
    }

    pub fn is_alone(&self) -> bool {
        self.rounds.is_empty()
    }

    pub fn assumes(&self) -> bool {
        !self.assumptions.is_empty()
    }

    /// Whether every server finds room on `nodes` of `gpus` each, by the rule of the running job.
    pub fn fits(&self, nodes: u32, gpus: u32) -> bool {
        self.rounds.iter().all(|round| {
            let mut free: Vec<Vec<u32>> = vec![(0..gpus).collect(); nodes as usize];
            round.iter().all(|tenant| self.seat(tenant, round, &mut free))
        })
    }

    /// Takes the tenant's GPUs out of each node's `free` ones, if they are there.
    fn seat(&self, tenant: &Tenant, round: &[Tenant], free: &mut [Vec<u32>]) -> bool {
        let all: Vec<usize> = (0..free.len()).collect();
        let own_nodes = self.own_nodes.map_or(all.len(), |own| all.len().min(own as usize));
        let nodes = match (tenant.step, self.nodes.as_ref().filter(|_| !tenant.bystander)) {
            (Some(step), _) => {
                let count = own_nodes.min(step.nodes as usize);
                let first = if step.is_placed { own_nodes - count } else { 0 };
                [&all[first..first + count], &all[own_nodes..]].concat()
            }
            // Nodes that are chosen by name have no known position.
            (None, Some(choice)) => choice.choose(&all, |_| "").unwrap_or(all),
            (None, None) => all,
        };
        let home = if tenant.step.is_some() { nodes.first().copied() } else { Some(0) };
        let may_use = |node: usize, gpu: &u32| {
            let is_added = self.own_gpus.is_some_and(|own| *gpu >= own);
            let is_anothers = || {
                round
                    .iter()
                    .flat_map(|other| other.pin.iter().flatten())
                    .any(|pinned| pinned == gpu)
            };
            let is_left =
                tenant.pin.as_ref().map_or_else(|| !is_anothers(), |pin| pin.contains(gpu));
            (Some(node) != home || is_added || is_left) && (node > 0 || !self.claimed.contains(gpu))
        };
        let usable: Vec<Vec<u32>> = nodes
            .iter()
            .map(|node| free[*node].iter().copied().filter(|gpu| may_use(*node, gpu)).collect())
            .collect();
        let counts: Vec<u32> = usable.iter().map(|gpus| gpus.len() as u32).collect();
        let at_home = tenant.bystander.then(|| place(&tenant.shape, counts.get(..1)?, false).ok());
        let Some(instances) =
            at_home.flatten().or_else(|| place(&tenant.shape, &counts, self.uneven).ok())
        else {
            return false;
        };
        for share in instances.iter().flatten().filter(|_| !tenant.shares) {
            let taken = &usable[share.node][share.gpus.start as usize..share.gpus.end as usize];
            free[nodes[share.node]].retain(|gpu| !taken.contains(gpu));
        }
        true
    }

    /// "8 instances of 2 GPUs need 16 GPUs", with what was assumed and what else takes room.
    pub fn describe(&self) -> String {
        let gpus = count(self.shape.width, "GPU");
        let mut text = match self.shape.instances {
            Instances::Auto => format!("each instance needs {gpus}"),
            Instances::Exactly(1) => format!("1 instance needs {gpus}"),
            Instances::Exactly(number) => {
                format!("{number} instances of {gpus} need {} GPUs", gpus_of(&self.shape))
            }
        };
        if self.assumes() {
            text += &format!(" (assuming {})", self.assumptions.join("; "));
        }
        let most = self.rounds.iter().map(Vec::len).max().unwrap_or(0);
        let keeps_gpus = |tenant: &Tenant| {
            let narrows = |pin: &Vec<u32>| {
                self.own_gpus.is_none_or(|own| (0..own).any(|gpu| !pin.contains(&gpu)))
            };
            !self.claimed.is_empty() || tenant.pin.as_ref().is_some_and(narrows)
        };
        let others = [
            (most > 1, count(most.saturating_sub(1), "other server")),
            (
                self.rounds.iter().flatten().any(keeps_gpus),
                "the GPUs that the script's pins keep from it".into(),
            ),
            (self.is_in_a_step(), "the script's nodes outside the server's srun".into()),
        ];
        let others: Vec<String> =
            others.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect();
        if !others.is_empty() {
            text += &format!(" beside {}", others.join(" and "));
        }
        text
    }

    pub fn is_in_a_step(&self) -> bool {
        self.rounds.iter().flatten().any(|tenant| tenant.step.is_some())
    }
}

fn gpus_of(shape: &Shape) -> u64 {
    u64::from(shape.least()) * u64::from(shape.width)
}

/// The servers, with whether the options apply to each; none if they apply to none.
fn chosen_servers<'a>(options: &Options, servers: &'a [Server]) -> (&'a [Server], Vec<bool>) {
    let Some(only) = &options.only else {
        return (servers, vec![true; servers.len()]);
    };
    let mut chosen: Vec<bool> =
        servers.iter().map(|server| server.flags().is_named(only)).collect();
    // Failing a sure match, the first server whose name is computed stands for the one meant.
    let computed = servers.iter().position(|server| !server.has_known_names());
    match (chosen.contains(&true), computed) {
        (true, _) => {}
        (false, Some(position)) => chosen[position] = true,
        (false, None) => return (&[], Vec::new()),
    }
    (servers, chosen)
}

/// The warning for an `only` option that matches none of the script's servers.
pub fn unmatched(options: &Options, hints: &Hints) -> Option<String> {
    let only =
        options.only.as_ref().filter(|_| chosen_servers(options, &hints.servers).0.is_empty())?;
    let flag = options.flag("only");
    let mut names: Vec<String> = hints
        .servers
        .iter()
        .filter_map(|server| Some(format!("{flag}={}", server.flags().short_name()?)))
        .collect();
    names.dedup();
    (!names.is_empty()).then(|| {
        format!(
            "{flag} is {}, which matches no server in the script, so the GPUs for it would idle; write {}",
            quoted(only),
            names.join(" or ")
        )
    })
}
