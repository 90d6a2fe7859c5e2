//! Puts a service's state into words, and into its state file.

use super::failure::{Culprit, Diagnosis};
use super::group::{GroupState, Phase, Presence};
use super::nodes::SILENT_AFTER;
use super::usage::{self, Tally};
use super::{Ending, Endpoint, Facts, State};
use crate::record::{Condition, NodeGpus, Place, Rank, Record, log_name};
use crate::scaling::Scaler;
use slurm_vllm_plan::ids::{GroupId, NodeId};
use slurm_vllm_plan::service::{Part, Role};
use slurm_vllm_plan::text::count;
use slurm_vllm_plan::values::{Layout, NEVER, show_duration};
use std::collections::BTreeMap;
use std::time::Duration;

const BAR_WIDTH: usize = 20;

impl Facts {
    pub(super) fn name(&self, node: NodeId) -> &str {
        &self.hosts[&node].name
    }

    pub(super) fn no_room(&self, replicas: &[GroupId]) -> String {
        let numbers = ranges(&Vec::from_iter(replicas.iter().map(|id| id.index())));
        let which = if replicas.len() == 1 { "replica" } else { "replicas" };
        format!(
            "the nodes that came late have too few free GPUs for {which} {numbers}; `slurm-vllm status` shows which services hold them"
        )
    }

    fn log(&self, state: &GroupState, launch: usize) -> String {
        let launch = &state.launches[launch];
        log_name(self.job, &self.service, self.name(launch.node), &launch.label)
    }

    /// "ranks 4-7 on n2", "replica 3 on n2", "Ray on n2".
    fn who(&self, state: &GroupState, launch: usize) -> String {
        let launch = &state.launches[launch];
        let here =
            |rank: &usize| state.group.instances[*rank].iter().any(|part| part.node == launch.node);
        let ranks: Vec<usize> = (0..state.group.instances.len()).filter(here).collect();
        let what = match (launch.role, state.group.seed, &ranks[..]) {
            (Role::Ray | Role::RayCheck, None, _) => "Ray".into(),
            (Role::Ray | Role::RayCheck, Some(_), _) => format!("the Ray of {}", state.group.name),
            (_, Some(_), _) => state.group.name.clone(),
            (_, None, [first, .., last]) if !launch.gpus.is_empty() => {
                format!("the server of ranks {first}-{last}")
            }
            (_, None, [only]) if !launch.gpus.is_empty() => format!("rank {only}"),
            _ => "the server".into(),
        };
        format!("{what} on {}", self.name(launch.node))
    }

    /// "rank 1 on n2 exited with status 1".
    pub(super) fn headline(&self, state: &GroupState, diagnosis: &Diagnosis) -> String {
        let node_of = |rank: usize| self.name(state.group.instances[rank][0].node);
        let who = match diagnosis.culprit {
            Culprit::Rank(rank) if state.usage.len() > 1 => {
                format!("rank {rank} on {}", node_of(rank))
            }
            Culprit::Server if state.usage.len() > 1 => format!("the server on {}", node_of(0)),
            _ => self.who(state, diagnosis.launch),
        };
        format!("{who} {}", diagnosis.what)
    }

    /// The one report for all the `groups` that a node has taken with it.
    pub(super) fn lost_node(
        &self,
        groups: &[&GroupState],
        node: NodeId,
        reason: &str,
        goes_on: bool,
        fix: Option<String>,
    ) -> String {
        let name = self.name(node);
        let what = match groups {
            [only] => {
                let there = only.launches.iter().position(|launch| launch.node == node);
                format!("{} was lost with its node", self.who(only, there.unwrap_or(0)))
            }
            _ => {
                let numbers: Vec<usize> =
                    groups.iter().map(|state| state.group.id.index()).collect();
                format!("replicas {} on {name} were lost with their node", ranges(&numbers))
            }
        };
        let advice = match (goes_on, fix) {
            (true, _) => "; once it is down, Slurm ends a job that has no --no-kill".into(),
            (false, Some(fix)) => format!("; {fix}"),
            (false, None) => String::new(),
        };
        format!("{what}: {reason}\n  fix: see why with `sinfo -R -n {name}`{advice}")
    }

    pub(super) fn failure(&self, state: &GroupState, diagnosis: &Diagnosis) -> String {
        let mut lines = vec![self.headline(state, diagnosis)];
        lines.extend(diagnosis.error.as_ref().map(|error| format!("  it said: {error}")));
        lines.extend(diagnosis.fix.map(|fix| format!("  fix: {fix}")));
        lines.push(format!(
            "  log: {}",
            self.log_dir.join(self.log(state, diagnosis.launch)).display()
        ));
        lines.join("\n")
    }
}

/// The warning for `number` nodes that have just gone silent, and are waited for up to `limit`.
pub(super) fn silence(names: &str, number: usize, has_replicas: bool, limit: Duration) -> String {
    let (have, their) = if number == 1 { ("has", "its") } else { ("have", "their") };
    let requests = match has_replicas {
        true => format!(", so {their} replicas take no requests"),
        false => String::new(),
    };
    let wait = match limit {
        limit if limit >= NEVER => "waiting for as long as it takes".into(),
        limit => format!("waiting until that is {}", show_duration(limit)),
    };
    format!(
        "warning: {names} {have} been silent for {}{requests}; {wait}",
        show_duration(SILENT_AFTER)
    )
}

pub fn bar(fraction: f64) -> String {
    let filled = (fraction * BAR_WIDTH as f64) as usize;
    format!("[{}{}]", "#".repeat(filled), "-".repeat(BAR_WIDTH - filled))
}

/// "0-3, 6".
fn ranges(numbers: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(", ")
}

impl State {
    /// What to change so that the service outlives a lost node, if anything would do that.
    pub(super) fn lost_node_fix(&self) -> Option<String> {
        let request = self.inspection.as_ref()?.planner.workload.server()?;
        let is_data_parallel = self.arrangement.as_ref()?.layout == Some(Layout::Dp)
            && self.groups[0].group.instances.len() > 1;
        (is_data_parallel && !request.ep).then(|| {
            let flag = request.options.flag("layout");
            format!("with {flag}=replicas, a lost node costs only its share")
        })
    }

    /// How far the start has come, with the slowest named, and a bar for it.
    pub fn progress(&self) -> Option<(String, String)> {
        let starting = self.groups.iter().filter(|state| state.phase == Phase::Starting);
        let (state, (launch, stage)) = starting
            .filter_map(|state| Some((state, state.slowest()?)))
            .min_by_key(|(_, (_, stage))| *stage)?;
        let doing = if state.launches[launch].role == Role::Head
            || state.launches[launch].role == Role::Headless
        {
            stage.to_string()
        } else {
            "joining".into()
        };
        let several = self.groups.len() > 1 || state.members.len() > 1;
        let line = match several {
            true if self.has_served() && self.groups.len() > 1 => format!(
                "starting: {doing} (slowest: {}); {} of {} serve",
                self.facts.who(state, launch),
                self.serving().count(),
                self.groups.iter().filter(|it| self.scaler.is_none() || !it.is_over()).count()
            ),
            true => format!("starting: {doing} (slowest: {})", self.facts.who(state, launch)),
            false => format!("starting: {doing}"),
        };
        Some((line, bar(stage.fraction())))
    }

    /// What the instances have done, as far as that is known for sure.
    pub fn summary(&self) -> Vec<String> {
        let is_counted = self.groups.iter().all(|state| state.uncounted_runs == 0);
        let tally = |state: &GroupState, rank: usize| Tally {
            node: self.facts.name(state.group.instances[rank][0].node).into(),
            requests: if is_counted { state.usage[rank].requests } else { state.sent.unwrap_or(0) },
            tokens: is_counted
                .then(|| (state.usage[rank].prompt_tokens, state.usage[rank].generated_tokens)),
            has_served: state.has_served,
            has_failed: state.phase == Phase::Failed,
            restarts: state.restarts.count,
        };
        let (groups, is_fixed) = (self.groups.iter(), self.scaler.is_none());
        let mut lines = if is_counted {
            let ranks = groups.flat_map(|state| (0..state.usage.len()).map(move |at| (state, at)));
            usage::summary(
                &ranks.map(|(state, rank)| tally(state, rank)).collect::<Vec<_>>(),
                is_fixed,
            )
        } else if self.groups.iter().all(|state| state.sent.is_some()) {
            // A gateway cannot tell the ranks of a group apart.
            usage::summary(&groups.map(|state| tally(state, 0)).collect::<Vec<_>>(), is_fixed)
        } else {
            Vec::new()
        };
        let restarts: u32 = self.groups.iter().map(|state| state.restarts.count).sum();
        lines.extend((restarts > 0).then(|| format!("it needed {}", count(restarts, "restart"))));
        lines.extend(self.scaler.as_ref().map(Scaler::summary));
        lines
    }

    /// Brings the parts of `record` up to date that change while the service runs.
    pub fn describe(&self, record: &mut Record) {
        let is_out_of_reach =
            |state: &GroupState| state.phase == Phase::Serving && state.presence != Presence::Here;
        record.state = match &self.ending {
            Some(Ending::Failed(report, _)) => {
                record.failure = Some(report.clone());
                Condition::Failed
            }
            Some(_) if self.is_over() => Condition::Stopped,
            Some(_) => Condition::Stopping,
            None if self.serving().any(|state| !state.is_sleeping) => Condition::Serving,
            None if self.serving().next().is_some() => Condition::Sleeping,
            None if self.scaler.is_some() && self.has_served() => Condition::Standby,
            None if self.groups.iter().any(is_out_of_reach) => Condition::Unreachable,
            None if self.has_served() => Condition::Restarting,
            None => Condition::Starting,
        };
        record.scaling = self.scaler.as_ref().map(Scaler::describe);
        if let Some(scaling) = record.scaling.as_mut().filter(|_| self.is_over()) {
            scaling.jobs.clear();
        }
        // Before that, the arrangement may still change.
        let is_settled = self.ticket > 0 || self.endpoint > Endpoint::Closed;
        let Some(arrangement) = self.arrangement.as_ref().filter(|_| is_settled) else { return };
        (record.layout, record.backend) = (arrangement.layout, Some(arrangement.backend));
        let gpus = self.home_nodes().filter_map(|(id, node)| {
            let gpus = node.gpus.clone()?;
            Some(NodeGpus { node: self.facts.name(*id).into(), gpus })
        });
        record.job_gpus = gpus.collect();
        record.ranks.clear();
        for state in &self.groups {
            let job = Some(state.group.head()).filter(|head| !self.is_home(*head)).map(|it| it.job);
            if job.zip(self.scaler.as_ref()).is_some_and(|(job, scaler)| !scaler.shows(job)) {
                continue;
            }
            let condition = match state.phase {
                Phase::Unplaced | Phase::Placed | Phase::Planned { .. } => Condition::Starting,
                Phase::Serving if is_out_of_reach(state) => Condition::Unreachable,
                Phase::Starting if state.has_served => Condition::Restarting,
                Phase::Starting => Condition::Starting,
                Phase::Restarting(_) => Condition::Restarting,
                Phase::Serving if state.is_sleeping => Condition::Sleeping,
                Phase::Serving => Condition::Serving,
                Phase::Stopping { .. } => Condition::Stopping,
                Phase::Stopped => Condition::Stopped,
                Phase::Failed => Condition::Failed,
            };
            let mut by_node: BTreeMap<NodeId, Vec<usize>> = BTreeMap::new();
            state
                .launches
                .iter()
                .enumerate()
                .for_each(|(index, launch)| by_node.entry(launch.node).or_default().push(index));
            let launches_on = |node: &NodeId| by_node.get(node).into_iter().flatten().copied();
            for (parts, usage) in state.group.instances.iter().zip(&state.usage) {
                let stages = parts.iter().filter_map(|Part { node, .. }| {
                    launches_on(node).map(|launch| state.members[launch].stage).max()
                });
                let place = |Part { node, gpus }: &Part| Place {
                    node: self.facts.name(*node).into(),
                    // An unplaced group holds none yet.
                    gpus: if self.pool.contains_key(node) { gpus.clone() } else { Vec::new() },
                    logs: launches_on(node).map(|launch| self.facts.log(state, launch)).collect(),
                };
                record.ranks.push(Rank {
                    rank: record.ranks.len().max(state.group.id.index()),
                    job,
                    state: condition,
                    progress: stages
                        .min()
                        .filter(|_| state.phase == Phase::Starting)
                        .map(|stage| stage.to_string()),
                    nodes: parts.iter().map(place).collect(),
                    seed: state.group.seed,
                    restarts: state.restarts.count,
                    requests: state.sent_instead().unwrap_or(usage.requests),
                    prompt_tokens: usage.prompt_tokens,
                    generated_tokens: usage.generated_tokens,
                    tokens_per_second: if condition == Condition::Serving {
                        usage.tokens_per_second
                    } else {
                        0.0
                    },
                });
            }
        }
    }
}
