//! What a job has to hold: its servers' instances, on the GPUs that its script leaves to them.

use super::Ask;
use super::hints::{Hints, Server, SrunStep};
use crate::layout::{Conditions, Demand, Spread};
use crate::options::Options;
use crate::placement;
use crate::shape::{Shape, Sizes};
use crate::text::{count, quoted};
use crate::values::{Instances, Layout, MAX_COUNT, NodeChoice};
use crate::vllm::flags::Flags;

/// A sized job must be sure to hold its instances, and nothing here shows that Ray is installed.
const HAS_RAY: bool = false;

#[derive(Debug, Clone)]
pub struct Need {
    options: Options,
    /// Of the largest server that the options apply to.
    pub shape: Shape,
    flags: Flags,
    /// The flags and the shape of every server that the options apply to.
    chosen: Vec<(Flags, Shape)>,
    assumptions: Vec<String>,
    pub nodes: Option<NodeChoice>,
    /// Whether more GPUs a node would change what the script does, so that nodes are added first.
    pub keeps_shape: bool,
    pub tp_follows_gpus: bool,
    /// The servers that run at one time, for each such time; none if `shape` says it all.
    rounds: Vec<Vec<ServerNeed>>,
    claimed: Vec<u32>,
    /// The nodes and the GPUs a node that the script asked for; `None` is all that the job has.
    own_nodes: Option<u32>,
    own_gpus: Option<u32>,
}

/// What one of the script's servers takes.
#[derive(Debug, Clone)]
struct ServerNeed {
    flags: Flags,
    shape: Shape,
    pin: Option<Vec<u32>>,
    step: Option<SrunStep>,
    /// Left out by the `only` option.
    bystander: bool,
    /// It leaves room on its GPUs for another server.
    shares_gpus: bool,
}

impl Need {
    pub fn new(options: &Options, hints: &Hints, ask: &Ask) -> Self {
        let script_gpus = ask.gpus_a_node();
        let unseen = [Server::default()];
        let (servers, chosen) = chosen_servers(options, &hints.servers);
        let (servers, chosen) =
            if servers.is_empty() { (&unseen[..], vec![true]) } else { (servers, chosen) };
        let own_nodes = ask.nodes_before();

        let (mut rounds, mut ports) = (Vec::<Vec<ServerNeed>>::new(), Vec::new());
        let mut largest = None::<(Shape, Flags, Vec<String>)>;
        let (mut shapes, mut is_changed) = (Vec::new(), options.model.is_some());
        for (server, is_chosen) in servers.iter().zip(&chosen) {
            let (own, _) = server.shape(&Options::default(), script_gpus);
            let (mut shape, assumptions) = server.shape(options, script_gpus);
            let flags = server.flags();
            if *is_chosen {
                shapes.push((flags.clone(), shape));
                if largest.as_ref().is_none_or(|(most, ..)| gpus_of(&shape) > gpus_of(most)) {
                    largest = Some((shape, flags.clone(), assumptions));
                }
            } else {
                shape = own;
            }
            is_changed |= shape != own;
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
                round.push(ServerNeed {
                    flags: flags.clone(),
                    shape: Shape { instances: Instances::Exactly(shape.least()), ..shape },
                    pin: server.pin.clone(),
                    step: server
                        .step
                        .filter(|step| step.nodes < own_nodes && options.nodes.is_none()),
                    bystander: !is_chosen,
                    shares_gpus: memory.is_some_and(|part: f64| part <= 0.5),
                })
            });
        }
        let (shape, flags, assumptions) =
            largest.unwrap_or((Sizes::of_options(options).shape, Flags::default(), Vec::new()));
        let is_plain = |round: &Vec<ServerNeed>| match &round[..] {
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
        let tp_follows_gpus = options.tp.is_none()
            && servers
                .iter()
                .zip(chosen)
                .any(|(server, is_chosen)| is_chosen && server.computes_tp());
        Self {
            options: options.clone(),
            shape,
            flags,
            chosen: shapes,
            assumptions,
            tp_follows_gpus,
            nodes: options.nodes.clone(),
            keeps_shape: hints.counts_gpus
                || ask.ntasks_per_gpu.is_some()
                || tp_follows_gpus
                || rounds.iter().flatten().any(|server| server.step.is_some()),
            rounds,
            claimed: hints.claimed.iter().copied().collect(),
            own_nodes: Some(own_nodes),
            own_gpus: (!ask.exclusive).then_some(script_gpus.unwrap_or(0)),
        }
    }

    /// For a job that asks for everything itself, so that none of its GPUs counts as added.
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

    /// Whether the largest server fits on nodes with these numbers of GPUs.
    pub fn fits_on(&self, gpus: &[u32]) -> bool {
        let demand = Demand { options: &self.options, flags: &self.flags, shape: self.shape };
        demand.place(gpus, HAS_RAY).is_ok()
    }

    /// Whether the job will run replicas and no data-parallel group, as far as is known before it
    /// starts. `gpus` is the number on each node, if that is known.
    pub fn runs_replicas(&self, nodes: u32, gpus: Option<u32>, site: Option<Layout>) -> bool {
        let conditions =
            Conditions { site_layout: site, own_ray: self.options.ray, ..Conditions::default() };
        let nodes = self.nodes.as_ref().map_or(nodes, |choice| choice.extent().0);
        let mut has_replicas = false;
        for (flags, shape) in &self.chosen {
            let spread = foreseen_spread(shape, nodes, gpus);
            let demand = Demand { options: &self.options, flags, shape: *shape };
            match demand.layout(&conditions, spread).0 {
                Layout::Replicas => has_replicas = true,
                Layout::Dp if spread.several => return false,
                Layout::Dp => {}
            }
        }
        has_replicas
    }

    /// Whether every server finds room on `nodes` of `gpus` each, by the rule of the running job.
    pub fn fits(&self, nodes: u32, gpus: u32) -> bool {
        self.rounds.iter().all(|round| {
            let mut free: Vec<Vec<u32>> = vec![(0..gpus).collect(); nodes as usize];
            round.iter().all(|server| self.take_gpus(server, round, &mut free))
        })
    }

    /// Takes the server's GPUs out of each node's `free` ones, if they are there.
    fn take_gpus(&self, server: &ServerNeed, round: &[ServerNeed], free: &mut [Vec<u32>]) -> bool {
        let all: Vec<usize> = (0..free.len()).collect();
        let own_nodes = self.own_nodes.map_or(all.len(), |own| all.len().min(own as usize));
        let nodes = match (server.step, self.nodes.as_ref().filter(|_| !server.bystander)) {
            (Some(step), _) => {
                let count = own_nodes.min(step.nodes as usize);
                let first = if step.is_placed { own_nodes - count } else { 0 };
                [&all[first..first + count], &all[own_nodes..]].concat()
            }
            // Nodes that are chosen by name have no known position.
            (None, Some(choice)) => choice.choose(&all, |_| "").unwrap_or(all),
            (None, None) => all,
        };
        let home = if server.step.is_some() { nodes.first().copied() } else { Some(0) };
        let may_use = |node: usize, gpu: &u32| {
            let is_added = self.own_gpus.is_some_and(|own| *gpu >= own);
            let is_anothers = || {
                round
                    .iter()
                    .flat_map(|other| other.pin.iter().flatten())
                    .any(|pinned| pinned == gpu)
            };
            let is_left =
                server.pin.as_ref().map_or_else(|| !is_anothers(), |pin| pin.contains(gpu));
            (Some(node) != home || is_added || is_left) && (node > 0 || !self.claimed.contains(gpu))
        };
        let usable: Vec<Vec<u32>> = nodes
            .iter()
            .map(|node| free[*node].iter().copied().filter(|gpu| may_use(*node, gpu)).collect())
            .collect();
        let counts: Vec<u32> = usable.iter().map(|gpus| gpus.len() as u32).collect();
        let none = Options::default();
        let options = if server.bystander { &none } else { &self.options };
        let demand = Demand { options, flags: &server.flags, shape: server.shape };
        let at_home = server.bystander.then(|| demand.place(counts.get(..1)?, HAS_RAY).ok());
        let Some(instances) = at_home.flatten().or_else(|| demand.place(&counts, HAS_RAY).ok())
        else {
            return false;
        };
        for part in instances.iter().flatten().filter(|_| !server.shares_gpus) {
            let taken = &usable[part.node][part.gpus.start as usize..part.gpus.end as usize];
            free[nodes[part.node]].retain(|gpu| !taken.contains(gpu));
        }
        true
    }

    /// "8 instances of 2 GPUs need 16 GPUs", with what was assumed and what else takes room.
    pub fn describe(&self) -> String {
        let gpus = count(self.shape.width, "GPU");
        let mut text = match self.shape.instances {
            Instances::Auto => format!("each instance needs {gpus}"),
            _ => match self.shape.least() {
                1 => format!("1 instance needs {gpus}"),
                number => {
                    format!("{number} instances of {gpus} need {} GPUs", gpus_of(&self.shape))
                }
            },
        };
        if self.assumes() {
            text += &format!(" (assuming {})", self.assumptions.join("; "));
        }
        let most = self.rounds.iter().map(Vec::len).max().unwrap_or(0);
        let keeps_gpus = |server: &ServerNeed| {
            let narrows = |pin: &Vec<u32>| {
                self.own_gpus.is_none_or(|own| (0..own).any(|gpu| !pin.contains(&gpu)))
            };
            !self.claimed.is_empty() || server.pin.as_ref().is_some_and(narrows)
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
        self.rounds.iter().flatten().any(|server| server.step.is_some())
    }
}

fn foreseen_spread(shape: &Shape, nodes: u32, gpus: Option<u32>) -> Spread {
    let holds_two = |gpus: u32| {
        let two = Shape { instances: Instances::Exactly(2), ..*shape };
        let free = vec![gpus.min(MAX_COUNT); nodes.min(MAX_COUNT) as usize];
        placement::place(&two, &free, false).is_ok()
    };
    Spread {
        several: match shape.instances {
            Instances::Exactly(_) | Instances::Between(_) => shape.least() > 1,
            Instances::Auto => gpus.is_some_and(holds_two),
        },
        spans: gpus.is_some_and(|gpus| gpus < shape.width),
        on_one_node: nodes == 1,
        on_slices: false,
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
