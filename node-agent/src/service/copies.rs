//! Decides which of the script's files the nodes need copies of, and keeps those up to date.

use super::Service;
use super::files::{Kind, Source};
use super::holders::{ByNode, Holder, Holders};
use super::inspect::ScriptFiles;
use super::transfer::{Survey, Transfers, explain};
use crate::host::os::{self, env, place};
use anyhow::{Result, bail, ensure};
use sha2::{Digest, Sha256};
use slurm_vllm_control::service::Copied;
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::service::paths::Moved;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

/// How many copies of each kind are kept of what clients have named. The checkpoint before the
/// last stays because the call that named the last may fail.
const KEPT_CHECKPOINTS: usize = 2;
const KEPT_ADAPTERS: usize = 256;
/// How long an NFS client may go on showing a folder that was replaced. No event marks the end.
const NFS_CACHE_TIME: Duration = Duration::from_secs(65);
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Empty for a service that runs on the script's node alone.
#[derive(Clone, Default)]
pub struct Copies(Option<Arc<Shared>>);

struct Shared {
    kept: Mutex<Kept>,
    /// The script's paths, at which a node looks before it may hold the others up.
    paths: Vec<PathBuf>,
    patience: Duration,
    attendance: Arc<Attendance>,
}

/// Each node of the service, with the token that leaves it behind once it has been given files.
/// It has a lock of its own, since a copy may be waiting for the very node that has gone silent.
#[derive(Default)]
struct Attendance(std::sync::Mutex<ByNode<Option<CancellationToken>>>);

impl Attendance {
    fn nodes(&self) -> MutexGuard<'_, ByNode<Option<CancellationToken>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Kept {
    transfers: Transfers,
    attendance: Arc<Attendance>,
    scratch_dir: Option<PathBuf>,
    tmp_dir: PathBuf,
    files: ScriptFiles,
    model: Option<Source>,
    /// The copies that the servers' command names.
    first: Vec<Source>,
    /// Those that clients have named since, the latest last.
    later: Vec<Source>,
    /// By the name of each copy, the nodes that have it as it was last made.
    current: BTreeMap<String, BTreeSet<NodeId>>,
    /// The nodes of which it is known whether they see the script's files.
    known: BTreeSet<NodeId>,
    /// Whether extra jobs may bring nodes that are not known yet.
    may_grow: bool,
}

impl Copies {
    /// `nodes` are all that the service expects to use.
    pub fn new(service: &Service, files: ScriptFiles, nodes: BTreeSet<NodeId>) -> Self {
        let may_grow = service.workload.range().is_some();
        if !may_grow && nodes.iter().all(|node| Some(*node) == service.script_node) {
            return Self::default();
        }
        let model = service.call.flags.model().and_then(|word| files.named.by_server.get(word));
        let owner =
            format!("{} {}", nix::unistd::getuid(), model.map(Source::id).unwrap_or_default());
        let attendance = Arc::<Attendance>::default();
        attendance.nodes().extend(nodes.into_iter().map(|node| (node, None)));
        let paths = files.named.sources().map(|source| source.path.clone()).collect();
        let kept = Kept {
            transfers: Transfers {
                holders: Holders::new(ByNode::new(), service.patience),
                call: service.call.clone(),
                console: service.console.clone(),
                owner: service.owner.clone(),
                ports: service.site.ports(),
                keys: service.keys.clone(),
                stem: format!("slurm-copies-{}", os::hex(&Sha256::digest(owner)[..6])),
                root: None,
                rooted: BTreeSet::new(),
                twins: BTreeMap::new(),
            },
            attendance: attendance.clone(),
            scratch_dir: service.site.scratch_dir.clone(),
            tmp_dir: service.site.tmp_dir().into(),
            model: model.cloned(),
            files,
            first: Vec::new(),
            later: Vec::new(),
            current: BTreeMap::new(),
            known: BTreeSet::new(),
            may_grow,
        };
        let (kept, patience) = (Mutex::new(kept), service.patience);
        Self(Some(Arc::new(Shared { kept, paths, patience, attendance })))
    }

    /// Gives new nodes the files that they cannot see, and returning ones what they have missed.
    pub fn give(
        &self,
        holders: ByNode<Holder>,
        may_leave: bool,
    ) -> impl Future<Output = Vec<(Vec<NodeId>, Copied)>> + use<> {
        let shared = self.0.clone();
        let tokens = holders.iter().map(|(id, holder)| (*id, Some(holder.behind.clone())));
        if let Some(shared) = &shared {
            shared.attendance.nodes().extend(tokens);
        }
        async move {
            let given = match shared {
                Some(shared) => shared.give(holders.clone(), may_leave).await,
                None => Ok(Moved::default()),
            };
            let (behind, present) =
                holders.keys().partition(|id| holders[*id].behind.is_cancelled());
            let outcome = given.map_or_else(|it| Copied::Failed(format!("{it:#}")), Copied::Done);
            vec![(present, outcome), (behind, Copied::LeftBehind)]
        }
    }

    /// Copies go on without the node, until it is [given](Self::give) its files again.
    pub fn leave_behind(&self, node: NodeId) {
        let token =
            self.0.as_ref().and_then(|shared| shared.attendance.nodes().get(&node).cloned());
        token.flatten().iter().for_each(CancellationToken::cancel);
    }

    /// The node will not be back.
    pub fn forget(&self, node: NodeId) {
        self.leave_behind(node);
        self.0.iter().for_each(|shared| drop(shared.attendance.nodes().remove(&node)));
    }

    /// Makes every node's copy of `paths`, or with none of the model, equal to the files on the
    /// script's node as they are now. Returns the paths to give the servers in their place.
    pub async fn refresh(&self, paths: &[String]) -> Result<Vec<String>> {
        let (Some(shared), mut paths) = (self.0.clone(), paths.to_vec()) else {
            return Ok(paths.to_vec());
        };
        // A task of its own, so that a caller who goes away leaves no copy half replaced.
        let refreshing = tokio::spawn(async move {
            let mut kept = shared.kept.lock().await;
            kept.concern_all();
            kept.drop_unneeded().await?;
            if paths.is_empty() {
                kept.refresh_model().await?;
            }
            for path in &mut paths {
                if let Some(copy) = kept.refresh(path).await? {
                    *path = copy;
                }
            }
            kept.drop_unneeded().await.map(|()| paths)
        });
        refreshing.await?
    }
}

impl Shared {
    async fn give(&self, nodes: ByNode<Holder>, may_leave: bool) -> Result<Moved> {
        let mut holders = Holders { may_leave, ..Holders::new(nodes, self.patience) };
        holders.look(self.paths.clone()).await?;
        let mut kept = self.kept.lock().await;
        // One that has been left behind meanwhile may already be back, with a newer token.
        holders.nodes.retain(|_, holder| !holder.behind.is_cancelled());
        let nodes = BTreeSet::from_iter(holders.nodes.keys().copied());
        let is_first = kept.transfers.holders.nodes.is_empty();
        kept.transfers.holders.nodes.extend(holders.nodes);
        kept.transfers.holders.may_leave = may_leave && is_first;
        let given = kept.give(nodes, is_first).await;
        kept.transfers.holders.may_leave = false;
        given.map(|()| kept.moved())
    }
}

impl Kept {
    fn concern_all(&mut self) {
        let holders = &mut self.transfers.holders;
        holders.concerned = holders.nodes.keys().copied().collect();
    }

    /// Whether some node of the service cannot be asked just now.
    fn misses_a_node(&self) -> bool {
        let holders = &self.transfers.holders.nodes;
        let is_missing = |id| holders.get(id).is_none_or(|holder| holder.behind.is_cancelled());
        self.may_grow || self.attendance.nodes().keys().any(is_missing)
    }

    /// Notes that the concerned nodes have the copy as it now is.
    fn mark_current(&mut self, source: &Source) {
        self.current.entry(source.id()).or_default().extend(self.transfers.holders.present());
    }

    /// Notes that only the concerned nodes have the copy as it now is.
    fn mark_renewed(&mut self, source: &Source) {
        self.current.remove(&source.id());
        self.mark_current(source);
    }

    fn moved(&self) -> Moved {
        let Some(root) = &self.transfers.root else { return Moved::default() };
        let moved = |words: &BTreeMap<String, Source>| {
            let copied = words.iter().filter(|(_, source)| self.first.contains(source));
            copied.map(|(word, source)| (word.clone(), source.copy_in(root))).collect()
        };
        Moved {
            root: Some(root.clone()),
            paths: moved(&self.files.named.by_server),
            host_paths: moved(&self.files.named.by_container),
            ..Moved::default()
        }
    }

    async fn give(&mut self, nodes: BTreeSet<NodeId>, is_first: bool) -> Result<()> {
        self.transfers.holders.concerned = &nodes - &self.known;
        if let Some(model) = self.model.clone().filter(|_| is_first)
            && self.spread(&model).await?
        {
            self.first.push(model);
        }
        for source in Vec::from_iter(self.files.named.sources().cloned()) {
            if !self.first.contains(&source) && !self.transfers.is_shared(&source).await? {
                self.first.push(source);
            }
        }
        self.known.extend(self.transfers.holders.present());

        // A copy is at the same path on every node, so the earlier nodes get a new one too.
        let mut surveys = Vec::new();
        for source in Vec::from_iter(self.first.iter().chain(&self.later).cloned()) {
            self.concern_all();
            let current = self.current.get(&source.id());
            self.transfers.holders.concerned.retain(|id| current.is_none_or(|it| !it.contains(id)));
            let lacking = BTreeSet::from_iter(self.transfers.holders.present());
            if !lacking.is_empty() {
                surveys.push((self.transfers.survey(&source).await?, source, lacking));
            }
        }
        self.concern_all();
        let lacking = |survey: &Survey| self.transfers.bytes_lacking(survey);
        let bytes = surveys.iter().map(|(survey, ..)| lacking(survey)).sum();
        if let Some((_, largest, _)) = surveys.iter().max_by_key(|(survey, ..)| lacking(survey)) {
            let parents = self.parents(Some(largest));
            explain(self.transfers.take_root(&parents, bytes).await, &largest.path)?;
        } else if self.files.needs_root || self.transfers.root.is_some() {
            // Without one, only a call that needs a copy fails.
            let parents = self.parents(None);
            let _ = self.transfers.take_root(&parents, 0).await;
        }
        for (survey, source, lacking) in surveys {
            self.transfers.holders.concerned = lacking;
            explain(self.transfers.send(&survey).await, &source.path)?;
            self.mark_current(&source);
        }
        Ok(())
    }

    /// Where the folder of the copies may be, best first. The disk of the original comes last.
    fn parents(&self, source: Option<&Source>) -> Vec<PathBuf> {
        let above = source.iter().flat_map(|source| source.path.ancestors().skip(1));
        let above =
            Vec::from_iter(above.filter(|folder| folder.parent().is_some()).map(PathBuf::from));
        let temporary = [self.tmp_dir.clone(), "/var/tmp".into()];
        self.scratch_dir.iter().cloned().chain(temporary).chain(above.into_iter().rev()).collect()
    }

    /// Copies the model from shared storage, where the site asks for that. False if it was not.
    async fn spread(&mut self, model: &Source) -> Result<bool> {
        let spreads = self.files.may_spread && self.transfers.holders.present().count() > 1;
        let Some(scratch) = self.scratch_dir.clone().filter(|_| spreads) else {
            return Ok(false);
        };
        let survey = self.transfers.survey(model).await?;
        if !survey.is_seen_by_all() {
            return Ok(false);
        }
        let mut outcome = self.transfers.take_root(&[scratch], survey.bytes()).await.map(drop);
        if outcome.is_ok() {
            outcome = self.transfers.spread(&survey).await;
        }
        match &outcome {
            Ok(()) => self.mark_renewed(model),
            Err(why) => self.transfers.console.say(&format!(
                "every node reads the model from shared storage, as it could not be copied: {why:#}"
            )),
        }
        Ok(outcome.is_ok())
    }

    /// Returns the path of the copy.
    async fn copy(&mut self, source: &Source) -> Result<String> {
        if self.model.as_ref() == Some(source) && self.spread(source).await? {
            return Ok(source.copy_in(self.transfers.root.as_deref().unwrap_or_default()));
        }
        let survey = self.transfers.survey(source).await?;
        let (parents, bytes) = (self.parents(Some(source)), self.transfers.bytes_lacking(&survey));
        let root = explain(self.transfers.take_root(&parents, bytes).await, &source.path)?;
        explain(self.transfers.send(&survey).await, &source.path)?;
        self.mark_renewed(source);
        Ok(source.copy_in(&root))
    }

    /// `None` if the servers can be given `path` itself.
    async fn refresh(&mut self, path: &str) -> Result<Option<String>> {
        if self.transfers.root.as_ref().is_some_and(|root| env::path(path).starts_with(root)) {
            return Ok(None);
        }
        let on_host = self.transfers.call.host_path(path);
        let source = spawn_blocking(|| Source::at(on_host)).await?.filter(|_| !path.is_empty());
        let Some(source) = source else {
            // Another node may have an older one, which its server would load.
            let (_, theirs) =
                self.transfers.holders.look(vec![self.transfers.call.host_path(path)]).await?;
            let is_elsewhere = theirs.values().flatten().any(Option::is_some);
            ensure!(
                path.is_empty() || !is_elsewhere,
                "{path} does not exist on the script's node; write it there"
            );
            return Ok(None);
        };
        if self.first.contains(&source) {
            return self.copy(&source).await.map(Some);
        }
        if !self.later.contains(&source) && self.is_seen_by_all(&source).await? {
            return Ok(None);
        }
        let copy = self.copy(&source).await?;
        self.later.retain(|other| *other != source);
        self.later.push(source);
        Ok(Some(copy))
    }

    /// A node that cannot be asked is sure to see only what is on a network file system.
    async fn is_seen_by_all(&self, source: &Source) -> Result<bool> {
        let is_shared = self.transfers.is_shared(source).await?;
        if !is_shared || !self.misses_a_node() {
            return Ok(is_shared);
        }
        let path = source.path.clone();
        let place = spawn_blocking(|| place::places(&[path]).remove(0)).await?;
        Ok(place.is_some_and(|place| place.is_on_network()))
    }

    /// The servers cannot be given another path for it, so a shared model has to stay shared.
    async fn refresh_model(&mut self) -> Result<()> {
        let Some(model) = self.model.clone() else { return Ok(()) };
        let (path, began) = (model.path.clone(), Instant::now());
        let Some(place) = spawn_blocking(|| place::places(&[path]).remove(0)).await? else {
            bail!(
                "{} is gone from the script's node; name the new weights with weights_path",
                model.path.display()
            );
        };
        if self.first.contains(&model) {
            return self.copy(&model).await.map(drop);
        }
        while !self.transfers.is_shared(&model).await? {
            if !place.is_on_network() || began.elapsed() > NFS_CACHE_TIME {
                bail!(
                    "{} no longer leads to the same files on every node; name it with weights_path, so that it is copied",
                    model.path.display()
                );
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
        Ok(())
    }

    async fn drop_unneeded(&mut self) -> Result<()> {
        let later = self.later.clone();
        for source in
            spawn_blocking(move || unneeded(&later, |source| source.path.exists())).await?
        {
            self.later.retain(|other| *other != source);
            self.current.remove(&source.id());
            self.transfers.remove(&source).await?;
        }
        Ok(())
    }
}

/// Those of `later` that newer ones have crowded out, or whose original is gone.
fn unneeded(later: &[Source], exists: impl Fn(&Source) -> bool) -> Vec<Source> {
    let (mut adapters, mut checkpoints) = (0..KEPT_ADAPTERS, 0..KEPT_CHECKPOINTS);
    let is_unneeded = |source: &&Source| {
        let places = if source.kind == Kind::Adapter { &mut adapters } else { &mut checkpoints };
        !exists(source) || places.next().is_none()
    };
    later.iter().rev().filter(is_unneeded).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_copies_of_what_still_exists_are_kept() {
        let source = |kind, number: usize| Source { path: number.to_string().into(), kind };
        let checkpoints = (0..4).map(|number| source(Kind::Other, number));
        let adapters = (10..=10 + KEPT_ADAPTERS).map(|number| source(Kind::Adapter, number));
        let later = Vec::from_iter(checkpoints.chain(adapters));
        let dropped = unneeded(&later, |it| *it != later[3]);
        assert_eq!(dropped, [4, 3, 0].map(|at| later[at].clone()));
    }
}
