//! Puts a service's state into words, and into its state file.

use super::failure::{Culprit, Diagnosis};
use super::group::{GroupState, Phase};
use super::state::{Ending, State};
use super::usage::{self, Tally};
use slurm_vllm_control::record::log_name;
use slurm_vllm_control::record::{Condition, Place, Rank, Record};
use slurm_vllm_plan::service::{Plan, Request, Role};
use slurm_vllm_plan::text::count;
use slurm_vllm_plan::values::{Backend, Layout};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

const BAR_WIDTH: usize = 20;

/// What does not change while a service runs.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub job: u32,
    pub service: String,
    pub nodes: Vec<String>,
    pub log_dir: PathBuf,
    pub patience: Duration,
    pub idle_timeout: Option<Duration>,
    /// How old vLLM's counters can be.
    pub sampling: Duration,
    /// vLLM's `--shutdown-timeout`.
    pub drain: Duration,
    /// Whether the head's output is passed on, as that of the script's own `vllm serve` is.
    pub shows_output: bool,
    /// What to change so that the service outlives a lost node, if anything would do that.
    pub lost_node_fix: Option<String>,
}

impl Facts {
    fn log(&self, group: &GroupState, launch: usize) -> String {
        let launch = &group.plan.launches[launch];
        log_name(self.job, &self.service, &self.nodes[launch.node], &launch.label)
    }

    /// "ranks 4-7 on n2", "replica 3 on n2", "Ray on n2".
    fn who(&self, group: &GroupState, launch: usize) -> String {
        let launch = &group.plan.launches[launch];
        let here =
            |rank: &usize| group.plan.instances[*rank].iter().any(|(node, _)| *node == launch.node);
        let ranks: Vec<usize> = (0..group.plan.instances.len()).filter(here).collect();
        let what = match (launch.role, group.plan.seed, &ranks[..]) {
            (Role::Ray | Role::RayCheck, None, _) => "Ray".into(),
            (Role::Ray | Role::RayCheck, Some(_), _) => format!("the Ray of {}", group.plan.name),
            (_, Some(_), _) => group.plan.name.clone(),
            (_, None, [first, .., last]) if !launch.gpus.is_empty() => {
                format!("the server of ranks {first}-{last}")
            }
            (_, None, [only]) if !launch.gpus.is_empty() => format!("rank {only}"),
            _ => "the server".into(),
        };
        format!("{what} on {}", self.nodes[launch.node])
    }

    /// "rank 1 on n2 exited with status 1".
    pub fn headline(&self, group: &GroupState, diagnosis: &Diagnosis) -> String {
        let node_of = |rank: usize| &self.nodes[group.plan.instances[rank][0].0];
        let who = match diagnosis.culprit {
            Culprit::Rank(rank) if group.usage.len() > 1 => {
                format!("rank {rank} on {}", node_of(rank))
            }
            Culprit::Server if group.usage.len() > 1 => format!("the server on {}", node_of(0)),
            _ => self.who(group, diagnosis.launch),
        };
        format!("{who} {}", diagnosis.what)
    }

    /// The one report for all the `groups` that a node has taken with it.
    pub fn lost_node(
        &self,
        groups: &[&GroupState],
        node: usize,
        reason: &str,
        goes_on: bool,
    ) -> String {
        let name = &self.nodes[node];
        let what = match groups {
            [only] => {
                let there = only.plan.launches.iter().position(|launch| launch.node == node);
                format!("{} was lost with its node", self.who(only, there.unwrap_or(0)))
            }
            _ => {
                let numbers: Vec<usize> = groups.iter().map(|group| group.index).collect();
                format!("replicas {} on {name} were lost with their node", ranges(&numbers))
            }
        };
        let advice = match (goes_on, &self.lost_node_fix) {
            (true, _) => "; once it is down, Slurm ends a job that has no --no-kill".into(),
            (false, Some(fix)) => format!("; {fix}"),
            (false, None) => String::new(),
        };
        format!("{what}: {reason}\n  fix: see why with `sinfo -R -n {name}`{advice}")
    }

    pub fn failure(&self, group: &GroupState, diagnosis: &Diagnosis) -> String {
        let mut lines = vec![self.headline(group, diagnosis)];
        lines.extend(diagnosis.error.as_ref().map(|error| format!("  it said: {error}")));
        lines.extend(diagnosis.fix.map(|fix| format!("  fix: {fix}")));
        lines.push(format!(
            "  log: {}",
            self.log_dir.join(self.log(group, diagnosis.launch)).display()
        ));
        lines.join("\n")
    }
}

/// "0-3, 6".
fn ranges(numbers: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(", ")
}

/// Advice only for a service that could have been replicas, and is not.
pub fn lost_node_fix(request: &Request, plan: &Plan) -> Option<String> {
    let flag = request.options.flag("layout");
    let instances = plan.groups.iter().map(|group| group.instances.len()).sum::<usize>();
    match plan.layout {
        _ if instances == 1 || request.ep || request.options.ray => None,
        Layout::Dp => Some(format!("with {flag}=replicas, a lost node costs only its share")),
        Layout::Replicas => None,
    }
}

/// "8 instances of TP 2 on 2 nodes, data parallel".
pub fn shape(request: &Request, plan: &Plan) -> String {
    let nodes: BTreeSet<usize> = plan
        .groups
        .iter()
        .flat_map(|group| group.instances.iter().flatten())
        .map(|(node, _)| *node)
        .collect();
    if request.options.ray {
        return format!("Ray on {}", count(nodes.len(), "node"));
    }
    let instances: usize = plan.groups.iter().map(|group| group.instances.len()).sum();
    let pp = if request.pp > 1 { format!(" x PP {}", request.pp) } else { String::new() };
    let mut words = vec![format!(
        "{} of TP {}{pp} on {}",
        count(instances, "instance"),
        request.shape.tp,
        count(nodes.len(), "node")
    )];
    words.extend(
        (instances > 1)
            .then(|| if plan.layout == Layout::Dp { "data parallel" } else { "replicas" }.into()),
    );
    words.extend(request.ep.then(|| "expert parallel".into()));
    words.extend((plan.backend == Backend::Ray).then(|| "on Ray".into()));
    words.join(", ")
}

impl State {
    /// How far the start has come, with the slowest named, and a bar for it.
    pub fn progress(&self) -> Option<(String, String)> {
        let starting = self.groups.iter().filter(|group| group.phase == Phase::Starting);
        let (group, (launch, stage)) = starting
            .filter_map(|group| Some((group, group.slowest()?)))
            .min_by_key(|(_, (_, stage))| *stage)?;
        let doing = if group.plan.launches[launch].role == Role::Head
            || group.plan.launches[launch].role == Role::Headless
        {
            stage.to_string()
        } else {
            "joining".into()
        };
        let several = self.groups.len() > 1 || group.members.len() > 1;
        let line = match several {
            true if self.opened && self.groups.len() > 1 => format!(
                "starting: {doing} (slowest: {}); {} of {} serve",
                self.facts.who(group, launch),
                self.serving().count(),
                self.groups.len()
            ),
            true => format!("starting: {doing} (slowest: {})", self.facts.who(group, launch)),
            false => format!("starting: {doing}"),
        };
        let filled = (stage.fraction() * BAR_WIDTH as f64) as usize;
        Some((line, format!("[{}{}]", "#".repeat(filled), "-".repeat(BAR_WIDTH - filled))))
    }

    /// What the instances have done, as far as that is known for sure.
    pub fn summary(&self) -> Vec<String> {
        let is_counted = self.groups.iter().all(|group| group.uncounted_runs == 0);
        let tally = |group: &GroupState, rank: usize| Tally {
            node: self.facts.nodes[group.plan.instances[rank][0].0].clone(),
            requests: if is_counted { group.usage[rank].requests } else { group.sent.unwrap_or(0) },
            tokens: is_counted
                .then(|| (group.usage[rank].prompt_tokens, group.usage[rank].generated_tokens)),
            has_served: group.has_served,
            has_failed: group.phase == Phase::Failed,
            restarts: group.restarts.count,
        };
        let groups = self.groups.iter();
        let mut lines = if is_counted {
            let ranks = groups.flat_map(|group| (0..group.usage.len()).map(move |at| (group, at)));
            usage::summary(&ranks.map(|(group, rank)| tally(group, rank)).collect::<Vec<_>>())
        } else if self.groups.iter().all(|group| group.sent.is_some()) {
            // A gateway cannot tell the ranks of a group apart.
            usage::summary(&groups.map(|group| tally(group, 0)).collect::<Vec<_>>())
        } else {
            Vec::new()
        };
        let restarts: u32 = self.groups.iter().map(|group| group.restarts.count).sum();
        lines.extend((restarts > 0).then(|| format!("it needed {}", count(restarts, "restart"))));
        lines
    }

    /// Brings the parts of `record` up to date that change while the service runs.
    pub fn describe(&self, record: &mut Record) {
        record.state = match &self.ending {
            Some(Ending::Failed(report, _)) => {
                record.failure = Some(report.clone());
                Condition::Failed
            }
            Some(_) if self.is_over() => Condition::Stopped,
            Some(_) => Condition::Stopping,
            None if self.serving().any(|group| !group.is_sleeping) => Condition::Serving,
            None if self.serving().next().is_some() => Condition::Sleeping,
            None if self.opened => Condition::Restarting,
            None => Condition::Starting,
        };
        record.ranks.clear();
        for group in &self.groups {
            let state = match group.phase {
                Phase::Starting if group.has_served => Condition::Restarting,
                Phase::Starting => Condition::Starting,
                Phase::Restarting(_) => Condition::Restarting,
                Phase::Serving if group.is_sleeping => Condition::Sleeping,
                Phase::Serving => Condition::Serving,
                Phase::Stopping { .. } => Condition::Stopping,
                Phase::Stopped => Condition::Stopped,
                Phase::Failed => Condition::Failed,
            };
            let mut by_node: std::collections::HashMap<usize, Vec<usize>> = Default::default();
            group
                .plan
                .launches
                .iter()
                .enumerate()
                .for_each(|(index, launch)| by_node.entry(launch.node).or_default().push(index));
            let launches_on = |node: &usize| by_node.get(node).into_iter().flatten().copied();
            for (shares, usage) in group.plan.instances.iter().zip(&group.usage) {
                let stages = shares.iter().filter_map(|(node, _)| {
                    launches_on(node).map(|launch| group.members[launch].stage).max()
                });
                let place = |(node, gpus): &(usize, Vec<String>)| Place {
                    node: self.facts.nodes[*node].clone(),
                    gpus: gpus.clone(),
                    logs: launches_on(node).map(|launch| self.facts.log(group, launch)).collect(),
                };
                record.ranks.push(Rank {
                    rank: record.ranks.len(),
                    state,
                    progress: stages
                        .min()
                        .filter(|_| group.phase == Phase::Starting)
                        .map(|stage| stage.to_string()),
                    nodes: shares.iter().map(place).collect(),
                    seed: group.plan.seed,
                    restarts: group.restarts.count,
                    requests: group.sent_instead().unwrap_or(usage.requests),
                    prompt_tokens: usage.prompt_tokens,
                    generated_tokens: usage.generated_tokens,
                    tokens_per_second: if state == Condition::Serving {
                        usage.tokens_per_second
                    } else {
                        0.0
                    },
                });
            }
        }
    }
}
