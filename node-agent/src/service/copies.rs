//! Decides which of the script's files the nodes need copies of, and keeps those up to date.

use super::Service;
use super::files::{Kind, Named, Source};
use super::holders::{Holder, Holders};
use super::links::Links;
use super::transfer::{Survey, Transfers, explain};
use crate::host::os::{self, env, place};
use anyhow::{Result, bail, ensure};
use sha2::{Digest, Sha256};
use slurm_vllm_plan::service::{Inventory, weights_can_change};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

/// How many copies of each kind are kept of what clients have named. The checkpoint before the
/// last stays because the call that named the last may fail.
const KEPT_CHECKPOINTS: usize = 2;
const KEPT_ADAPTERS: usize = 256;
/// How long an NFS client may go on showing a folder that was replaced. No event marks the end.
const NFS_CACHE_TIME: Duration = Duration::from_secs(65);
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Empty for a service that runs on the script's node alone.
#[derive(Clone, Default)]
pub struct Copies(Option<Arc<Mutex<Kept>>>);

struct Kept {
    transfers: Transfers,
    scratch_dir: Option<PathBuf>,
    tmp_dir: PathBuf,
    model: Option<Source>,
    /// Whether the model is to be copied even from shared storage, so that it is read once.
    spreads_model: bool,
    /// The copies that the servers' command names.
    first: Vec<Source>,
    /// Those that clients have named since, the latest last.
    later: Vec<Source>,
}

/// Gives `nodes` the files that they cannot see, and notes in `inventory` where those are.
pub async fn make(
    service: &Service,
    links: &mut Links,
    inventory: &mut Inventory,
    nodes: &[usize],
    named: &Named,
    may_spread: bool,
) -> Result<Copies> {
    if nodes.iter().all(|node| Some(*node) == service.territory.script_node) {
        return Ok(Copies::default());
    }
    let holder = |node: &usize| {
        let (link, node) = (links.get(*node)?, &inventory.nodes[*node]);
        let (name, address) = (node.name.clone(), node.address);
        Some(Holder { name, address, our_address: link.our_address, line: link.files.clone() })
    };
    let model = service.call.flags.model().and_then(|word| named.by_server.get(word));
    let owner = format!("{} {}", nix::unistd::getuid(), model.map(Source::id).unwrap_or_default());
    let in_container = service.call.server.in_container();
    let mut kept = Kept {
        transfers: Transfers {
            holders: Holders {
                nodes: nodes.iter().filter_map(holder).collect(),
                patience: service.patience,
            },
            call: service.call.clone(),
            console: service.console.clone(),
            owner: service.owner.clone(),
            ports: service.site.ports(),
            keys: service.keys.clone(),
            stem: format!("slurm-copies-{}", os::hex(&Sha256::digest(owner)[..6])),
            root: None,
            twins: BTreeMap::new(),
        },
        scratch_dir: service.site.scratch_dir.clone(),
        tmp_dir: service.site.tmp_dir().into(),
        model: model.cloned(),
        spreads_model: may_spread && nodes.len() > 1 && !in_container && !inventory.own_ray,
        first: Vec::new(),
        later: Vec::new(),
    };
    // A running container can be given no further bind.
    let needs_root = in_container && weights_can_change(&service.request, inventory);
    links.meanwhile(kept.start(named, needs_root)).await?;

    if let Some(root) = &kept.transfers.root {
        let moved = |words: &BTreeMap<String, Source>| {
            let copied = words.iter().filter(|(_, source)| kept.first.contains(source));
            copied.map(|(word, source)| (word.clone(), source.copy_in(root))).collect()
        };
        inventory.moved.paths = moved(&named.by_server);
        inventory.moved.host_paths = moved(&named.by_container);
        inventory.moved.root = Some(root.clone());
    }
    Ok(Copies(Some(Arc::new(Mutex::new(kept)))))
}

impl Copies {
    /// Makes every node's copy of `paths`, or with none of the model, equal to the files on the
    /// script's node as they are now. Returns the paths to give the servers in their place.
    pub async fn refresh(&self, paths: &[String]) -> Result<Vec<String>> {
        let (Some(kept), mut paths) = (self.0.clone(), paths.to_vec()) else {
            return Ok(paths.to_vec());
        };
        // A task of its own, so that a caller who goes away leaves no copy half replaced.
        let refreshing = tokio::spawn(async move {
            let mut kept = kept.lock().await;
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

impl Kept {
    async fn start(&mut self, named: &Named, needs_root: bool) -> Result<()> {
        if let Some(model) = self.model.clone()
            && self.spread(&model).await?
        {
            self.first.push(model);
        }
        let mut surveys = Vec::new();
        for source in named.by_server.values().chain(named.by_container.values()) {
            if !self.first.contains(source) && !self.transfers.is_shared(source).await? {
                self.first.push(source.clone());
                surveys.push((source, self.transfers.survey(source).await?));
            }
        }
        let lacking = |survey: &Survey| self.transfers.bytes_lacking(survey);
        let bytes = surveys.iter().map(|(_, survey)| lacking(survey)).sum();
        if let Some((largest, _)) = surveys.iter().max_by_key(|(_, survey)| lacking(survey)) {
            let parents = self.parents(Some(largest));
            explain(self.transfers.take_root(&parents, bytes).await, &largest.path)?;
        } else if needs_root {
            // Without one, only a call that needs a copy fails.
            let parents = self.parents(None);
            let _ = self.transfers.take_root(&parents, 0).await;
        }
        for (source, survey) in &surveys {
            explain(self.transfers.send(survey).await, &source.path)?;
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
        let Some(scratch) = self.scratch_dir.clone().filter(|_| self.spreads_model) else {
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
        if let Err(why) = &outcome {
            self.transfers.console.say(&format!(
                "every node reads the model from shared storage, as it could not be copied: {why:#}"
            ));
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
        if !self.later.contains(&source) && self.transfers.is_shared(&source).await? {
            return Ok(None);
        }
        let copy = self.copy(&source).await?;
        self.later.retain(|other| *other != source);
        self.later.push(source);
        Ok(Some(copy))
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
