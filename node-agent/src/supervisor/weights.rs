//! Gets a model's weights to the nodes sooner: from the hub once, from shared storage once, and
//! into the page cache early. On any fault the ranks read them as they always would.

use super::arrange::Homework;
use super::links::Links;
use super::{Service, download, files};
use crate::os::private_dir;
use crate::wire::{FromAgent, Share, ToAgent, Warm};
use anyhow::Result;
use slurm_vllm_model::Location;
use slurm_vllm_plan::service::{Inventory, Plan};
use slurm_vllm_plan::text::{self, count};
use slurm_vllm_plan::vllm::version::Feature;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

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
            let location = crate::model::locate(&call);
            (crate::model::read(&call, &location), location)
        };
        (homework.model, homework.location) = links.beside(look).await?;
    }
    let Location::Folder(snapshot) = &homework.location else {
        return Ok(false);
    };
    // A hub cache on the script's node alone would leave offline ranks with nothing to load.
    let repository =
        snapshot.parent().filter(|parent| parent.ends_with("snapshots")).and_then(Path::parent);
    if let (Some(repository), true) =
        (repository, offline || service.call.variable("HF_HUB_OFFLINE").is_some())
    {
        let (call, more) = (service.call.clone(), vec![snapshot.clone(), repository.join("refs")]);
        homework.files = links.beside(move || files::named_by(&call, more)).await?;
    }
    Ok(offline)
}

/// The model's folder, if vLLM will read its weight files in the ordinary way.
fn plainly_loaded<'a>(service: &Service, location: &'a Location) -> Option<&'a Path> {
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

/// The weights that vLLM will load, and the small files beside them.
fn files_to_copy(folder: &Path) -> Option<Vec<(String, u64)>> {
    const SMALL: u64 = 256 << 20;
    let weights = slurm_vllm_model::weight_files(folder);
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder).ok()? {
        let path = entry.ok()?.path();
        let (name, metadata) = (text::from_os(path.file_name()?), path.metadata().ok()?);
        // Some models keep their modules in folders of their own, which would be left behind.
        if metadata.is_dir() && name.starts_with(|c: char| c.is_ascii_digit()) {
            return None;
        }
        if metadata.is_file()
            && (metadata.len() < SMALL || weights.iter().any(|(weight, _)| *weight == path))
        {
            files.push((name, metadata.len()));
        }
    }
    files.sort();
    let all_are_listed = weights.iter().all(|(weight, _)| weight.parent() == Some(folder));
    (all_are_listed && !weights.is_empty()).then_some(files)
}

/// Has each of `nodes` read a share of the model and pass it to the others, where the site has
/// named a scratch folder. Returns the path of the copies.
pub async fn share(
    service: &Service,
    links: &mut Links,
    inventory: &Inventory,
    nodes: &[usize],
    location: &Location,
) -> Result<Option<String>> {
    let applies = nodes.len() > 1 && !service.call.server.in_container() && !inventory.own_ray;
    let (Some(scratch), Some(model), true) =
        (&service.site.scratch_dir, plainly_loaded(service, location), applies)
    else {
        return Ok(None);
    };
    let source = model.to_owned();
    let Some(files) = links.beside(move || files_to_copy(&source)).await? else {
        return Ok(None);
    };
    let folder = text::from_os(private_dir::fresh_name(scratch));
    for (own_index, node) in nodes.iter().enumerate() {
        let (model, files, folder) = (text::from_os(model), files.clone(), folder.clone());
        links.send(
            *node,
            ToAgent::Share(Box::new(Share {
                model,
                files,
                folder,
                own_index,
                node_count: nodes.len(),
            })),
        );
    }
    let console = &service.console;
    let as_port = |message| if let FromAgent::Seeding(port) = message { Some(port) } else { None };
    let ports = links.gather(nodes.iter().copied(), service.patience, console, as_port).await?;
    let address = |(node, port): (usize, Result<u16, String>)| match port {
        Ok(port) => Ok(SocketAddr::new(inventory.nodes[node].address, port)),
        Err(why) => Err(format!("{}: {why}", inventory.nodes[node].name)),
    };
    let outcome = match ports.into_iter().map(address).collect::<Result<Vec<_>, _>>() {
        Err(why) => Err(why),
        Ok(peers) => {
            console.say(&format!(
                "reading the model once for {}, into {folder}",
                count(nodes.len(), "node")
            ));
            nodes.iter().for_each(|node| {
                links.send(
                    *node,
                    ToAgent::Fetch { peers: peers.clone(), patience: service.patience },
                )
            });
            // Each agent gives up by itself when its copy stops growing.
            let as_outcome = |message| {
                if let FromAgent::Fetched(outcome) = message { Some(outcome) } else { None }
            };
            links
                .gather(nodes.iter().copied(), Duration::MAX, console, as_outcome)
                .await?
                .into_values()
                .collect()
        }
    };
    nodes.iter().for_each(|node| links.send(*node, ToAgent::EndShare { keep: outcome.is_ok() }));
    match outcome {
        Ok(()) => Ok(Some(folder)),
        Err(why) => {
            console.say(&format!(
                "every node reads the model from shared storage, as it could not be copied: {why}"
            ));
            Ok(None)
        }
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
    let Some(folder) =
        plainly_loaded(service, location).filter(|_| inventory.local_model.is_none())
    else {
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
