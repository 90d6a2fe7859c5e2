//! Gets a model's weights to the nodes sooner: from the hub once, and into the page cache early.
//! On any fault the ranks read them as they always would.

use super::arrange::Homework;
use super::files::{Kind, Source};
use super::links::Links;
use super::{Service, download};
use anyhow::Result;
use slurm_vllm_control::messages::{ToAgent, Warm};
use slurm_vllm_model::Location;
use slurm_vllm_plan::service::{Inventory, Plan};
use slurm_vllm_plan::text;
use slurm_vllm_plan::vllm::version::Feature;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

/// Downloads the model where several processes would. True if they can now all stay offline.
pub async fn download(
    service: &Service,
    links: &mut Links,
    homework: &mut Homework,
) -> Result<bool> {
    let several_readers = links.hosts.len() > 1 || service.request.shape.least() > 1;
    let mut offline = false;
    if homework.installation.has_hub_client
        && several_readers
        && matches!(homework.location, Location::Download)
    {
        let python = &homework.installation.software.python;
        offline = links
            .meanwhile(download::once(&service.call, python, service.patience, &service.console))
            .await?;
        let call = service.call.clone();
        let look = move || {
            let location = crate::invocation::model::locate(&call);
            (crate::invocation::model::read(&call, &location), location)
        };
        (homework.model, homework.location) = links.beside(look).await?;
    }
    let Location::Folder(snapshot) = &homework.location else {
        return Ok(false);
    };
    // A hub cache on the script's node alone would leave offline ranks with nothing to load.
    let needs_snapshot = offline
        || service.call.variable("HF_HUB_OFFLINE").is_some()
        || service.site.scratch_dir.is_some();
    if let (Some(model), true) = (service.call.flags.model(), needs_snapshot) {
        let source = Source { path: snapshot.clone(), kind: Kind::Other };
        homework.files.by_server.entry(model.into()).or_insert(source);
    }
    Ok(offline)
}

/// The model's folder, if vLLM will read its weight files in the ordinary way.
pub fn plainly_loaded<'a>(service: &Service, location: &'a Location) -> Option<&'a Path> {
    let flags = &service.request.flags;
    let plain = flags
        .value("load-format")
        .is_none_or(|format| ["auto", "safetensors", "hf"].contains(&format));
    match location {
        Location::Folder(folder) if plain && !flags.has("safetensors-load-strategy") => {
            Some(folder)
        }
        _ => None,
    }
}

/// Has each node warm its page cache with the pipeline stages that it runs.
pub async fn read_ahead(
    service: &Service,
    links: &mut Links,
    plan: &Plan,
    inventory: &Inventory,
    location: &Location,
) -> Result<()> {
    let is_copied =
        service.call.flags.model().is_some_and(|model| inventory.moved.paths.contains_key(model));
    let Some(folder) = plainly_loaded(service, location).filter(|_| !is_copied) else {
        return Ok(());
    };
    let request = &service.request;
    let folder = folder.to_owned();
    let files: Vec<_> = links
        .beside(move || slurm_vllm_model::weight_files(&folder))
        .await?
        .into_iter()
        .map(|(path, size)| (text::from_os(path), size))
        .collect();
    let stage_width = (request.shape.width / request.pp) as usize;
    let mut stages: BTreeMap<usize, Range<u32>> = BTreeMap::new();
    for instance in plan.groups.iter().flat_map(|group| &group.instances) {
        let mut rank = 0;
        for (node, gpus) in instance {
            let own = (rank / stage_width) as u32..(rank + gpus.len()).div_ceil(stage_width) as u32;
            stages
                .entry(*node)
                .and_modify(|all| *all = all.start.min(own.start)..all.end.max(own.end))
                .or_insert(own);
            rank += gpus.len();
        }
    }
    let vllm_prefetches = inventory.software.vllm.has(Feature::Prefetch);
    for (node, stages) in stages {
        let memory_bytes = links.hosts[node].memory_mb << 20;
        links.send(
            node,
            ToAgent::Warm(Box::new(Warm {
                files: files.clone(),
                stages,
                pp: request.pp,
                memory_bytes,
                vllm_prefetches,
            })),
        );
    }
    Ok(())
}
