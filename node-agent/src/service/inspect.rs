//! Finds out on the script's node, while the agents start, all that planning needs from there.

use super::files::{self, Kind, Named, Source};
use super::offline::{self, Offline};
use super::{Service, download, own_ray};
use crate::host::lease::{self, Lease, Owner};
use crate::host::os::{env, mounts, private_dir};
use crate::invocation::software::{self, Installation};
use crate::invocation::{call::Call, model};
use anyhow::{Context, Result, bail};
use slurm_vllm_control::service::Inspection;
use slurm_vllm_model::{Location, Model};
use slurm_vllm_plan::service::{Planner, Request, Setting, Workload};
use slurm_vllm_plan::text;
use slurm_vllm_plan::vllm::command::Verb;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

pub struct Inspected {
    pub inspection: Inspection,
    pub files: ScriptFiles,
    /// Services of one script plan one at a time, so that each sees what the others have taken.
    pub turn: Option<Lease>,
    pub offline: Option<Offline>,
}

/// The files that other nodes may need copies of.
#[derive(Clone, Default)]
pub struct ScriptFiles {
    pub named: Named,
    /// Whether the model may be copied even from shared storage, so that it is read once.
    pub may_spread: bool,
    /// Whether the folder of the copies must exist from the start.
    pub needs_root: bool,
}

/// The script's model, as far as this node can see it.
struct FoundModel {
    location: Location,
    model: Option<Model>,
}

impl FoundModel {
    fn of(call: &Call) -> Self {
        let location = model::locate(call);
        Self { model: model::read(call, &location), location }
    }
}

struct Found {
    installation: Installation,
    needs_bytecode: bool,
    model: FoundModel,
    named: Named,
    own_ray: bool,
    kept_from_ray_workers: Vec<String>,
    refuses_statistics: bool,
}

/// `None` if the service has nothing left to do.
pub async fn run(service: &Arc<Service>) -> Result<Option<Inspected>> {
    let source = offline::Source::open(service).await?;
    // It runs the script's Python, which may hang as the server would have.
    let mut found = tokio::time::timeout(service.patience, look(service)).await.ok().context(
        "the script's Python or its files did not answer in time; check their file system",
    )??;
    let request = service.workload.server();
    let is_offline = match request {
        Some(request) => download(service, request, &mut found).await?,
        None => false,
    };
    let mut offline = None;
    if let Some(source) = source {
        let (model, vllm) = (found.model.location.clone(), found.installation.software.vllm);
        offline = Offline::start(service, source, model, vllm).await?;
        if offline.is_none() {
            return Ok(None);
        }
    }
    let folder = request.and_then(|request| plainly_loaded(request, &found.model.location));
    let is_plain = folder.is_some();
    let weights = spawn_blocking(move || {
        let files = folder.iter().flat_map(|folder| slurm_vllm_model::weight_files(folder));
        files.map(|(path, size)| (text::from_os(path), size)).collect()
    });
    let Found { installation, named, own_ray, .. } = found;
    let vllm = installation.software.vllm;
    let setting = Setting {
        script_node: service.script_node,
        env: service.call.env.clone(),
        container: service
            .call
            .container
            .as_ref()
            .map(|it| it.for_plan(service.step_flags.clone())),
        site_env: service.engine_variables(
            vllm,
            is_offline,
            found.refuses_statistics,
            found.needs_bytecode,
        ),
        site_layout: service.site.layout,
        scratch_is_noexec: env::path(&service.scratch).parent().is_some_and(private_dir::is_noexec),
        own_caches: service.site.cache_dir.is_some(),
        own_ray,
        kept_from_ray_workers: found.kept_from_ray_workers,
        worker_job: offline.as_ref().map(|it| it.worker_job.clone()).unwrap_or_default(),
        ..Setting::new(installation.software, service.scratch.clone())
    };
    let planner = Planner {
        model: model::fit(found.model.model, &service.workload, vllm),
        workload: service.workload.clone(),
        territory: service.territory.clone(),
        setting,
    };
    let in_container = service.call.container.is_some();
    let files = ScriptFiles {
        may_spread: is_plain && !in_container && !own_ray,
        // A running container can be given no further bind.
        needs_root: in_container && planner.weights_can_change(),
        named,
    };
    let inspection = Inspection {
        planner,
        software: installation.paths,
        folders: files.named.folders.clone(),
        weights: weights.await?,
        note: installation.note,
    };
    let waiting = Owner::new("another service that is starting");
    waiting.announce_stop();
    let turn = waiting.take(&lease::job_name(service.job, "planning")).await.ok();
    Ok(Some(Inspected { inspection, files, turn, offline }))
}

async fn look(service: &Service) -> Result<Found> {
    let (call, job) = (service.call.clone(), service.job);
    let is_server = matches!(service.workload, Workload::Server(_));
    let looking = spawn_blocking(move || {
        let own_ray = is_server && own_ray::exists(job, &call);
        let config = (own_ray::kept_from_workers(&call), own_ray::refuses_statistics(&call));
        (FoundModel::of(&call), files::named_by(&call), own_ray, config)
    });
    // It looks at the script's files too, before it first waits.
    let call = service.call.clone();
    let inspecting = spawn_blocking(move || {
        let installation = Handle::current().block_on(software::inspect(&call, is_server))?;
        let needs_bytecode =
            installation.package.as_deref().is_some_and(slurm_vllm_warmup::cache::needs_bytecode);
        anyhow::Ok((installation, needs_bytecode))
    });
    let (installation, needs_bytecode) = inspecting.await??;
    if !is_server && installation.software.ray.is_none() {
        bail!(
            "Ray is not installed in this Python; install it, or name the environment with {}=ENV/bin/vllm",
            service.workload.options().flag("command")
        );
    }
    let (model, named, own_ray, (kept_from_ray_workers, refuses_statistics)) = looking.await?;
    if let Location::Missing(reason) = &model.location
        && (installation.has_hub_client || service.call.flags.model().is_some_and(model::is_path))
    {
        bail!("{reason}");
    }
    Ok(Found {
        installation,
        needs_bytecode,
        model,
        named,
        own_ray,
        kept_from_ray_workers,
        refuses_statistics,
    })
}

/// Downloads the model where several processes would. True if they can now all stay offline.
/// On any other fault than a sure one, the ranks read it as they always would.
async fn download(service: &Service, request: &Request, found: &mut Found) -> Result<bool> {
    let several_readers =
        service.hosts.len() > 1 || request.shape.least() > 1 || request.options.range().is_some();
    // A batch has to know its model before it can tell which earlier answers hold.
    let is_needed = several_readers || request.server.verb == Verb::RunBatch;
    let mut offline = false;
    if found.installation.has_hub_client
        && is_needed
        && matches!(found.model.location, Location::Download)
    {
        let (python, call) = (&found.installation.software.python, service.call.clone());
        offline = download::once(&call, python, service.patience, &service.console).await?;
        found.model = spawn_blocking(move || FoundModel::of(&call)).await?;
    }
    let snapshot = match &found.model.location {
        Location::Folder(folder) if !mounts::is_containers_own(folder) => folder,
        _ => return Ok(false),
    };
    // A hub cache on the script's node alone would leave offline ranks with nothing to load.
    let needs_snapshot = offline
        || service.call.variable("HF_HUB_OFFLINE").is_some()
        || service.site.scratch_dir.is_some();
    if let (Some(model), true) = (service.call.flags.model(), needs_snapshot) {
        let source = Source { path: snapshot.clone(), kind: Kind::Other };
        found.named.by_server.entry(model.into()).or_insert(source);
    }
    Ok(offline)
}

/// The model's folder, if vLLM will read its weight files in the ordinary way.
fn plainly_loaded(request: &Request, location: &Location) -> Option<PathBuf> {
    let flags = &request.flags;
    let plain = flags
        .value("load-format")
        .is_none_or(|format| ["auto", "safetensors", "hf"].contains(&format));
    match location {
        Location::Folder(folder) if plain && !flags.has("safetensors-load-strategy") => {
            Some(folder.clone()).filter(|folder| !mounts::is_containers_own(folder))
        }
        _ => None,
    }
}
