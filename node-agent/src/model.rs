//! Checks a request against its model, wherever that can be known.

use crate::call::Call;
use anyhow::{Result, bail};
use slurm_vllm_model::{Finding, Location, Model, Query, Use};
use slurm_vllm_plan::service::Request;
use slurm_vllm_plan::text;
use slurm_vllm_plan::values::{Instances, Layout, MAX_COUNT};

pub fn locate(call: &Call) -> Location {
    let Some(model) = call.flags.model() else {
        return Location::Unknown;
    };
    let on_host = call.host_path(model);
    // A container has files and a hub cache of its own.
    if call.server.in_container() && !on_host.exists() {
        return Location::Unknown;
    }
    let model = if call.server.in_container() { text::from_os(on_host) } else { model.to_owned() };
    let (revision, download_dir) = (call.flags.value("revision"), call.flags.value("download-dir"));
    match slurm_vllm_model::locate(&Query {
        model: &model,
        revision,
        download_dir,
        cwd: &call.cwd,
        env: &call.env,
    }) {
        // With these, the folder need hold neither a configuration nor weights.
        Location::Missing(_)
            if call.flags.has("hf-config-path")
                || call.flags.value("load-format") == Some("dummy") =>
        {
            Location::Unknown
        }
        location => location,
    }
}

/// Whether a model is named as a path rather than as a repository on the hub.
pub fn is_path(model: &str) -> bool {
    model.starts_with(['/', '.', '~']) || model.matches('/').count() > 1
}

pub fn read(call: &Call, location: &Location) -> Option<Model> {
    match location {
        Location::Folder(folder) => Model::read(call.flags.model()?, folder).ok(),
        _ => None,
    }
}

/// Fails on what is certain, and returns warnings for the rest. `group` is how many instances
/// share the model's experts.
pub fn check(
    model: &Model,
    request: &Request,
    group: u32,
    gpu_memory_bytes: Option<u64>,
) -> Result<Vec<String>> {
    let flags = &request.flags;
    let usage = Use {
        tp: request.shape.tp,
        pp: request.pp,
        instances: group,
        ep: request.ep,
        gpu_memory_bytes,
        dtype: flags.value("dtype").map(String::from),
        quantization: flags.value("quantization").map(String::from),
        offloads: flags.offloads_weights(),
        overridden: flags.all().iter().any(|(name, _)| {
            ["hf-config-path", "hf-overrides", "config-format"].contains(&name.as_str())
                || name.starts_with("model-")
        }),
    };
    let mut warnings = Vec::new();
    for finding in slurm_vllm_model::check(model, &usage) {
        match finding {
            Finding::Refuse(reason) => bail!(reason),
            Finding::Warn(reason) => warnings.push(format!("warning: {reason}")),
        }
    }
    Ok(warnings)
}

/// The most instances that could come to share the experts, before the nodes are known.
pub fn largest_group(request: &Request) -> u32 {
    match (request.options.layout, request.shape.instances) {
        (Some(Layout::Replicas), _) => 1,
        (_, Instances::Exactly(number)) => number,
        (_, Instances::Auto) => MAX_COUNT / request.shape.width.max(1),
    }
}
