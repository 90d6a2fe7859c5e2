//! Checks a request against its model, wherever that can be known.

use crate::invocation::call::Call;
use anyhow::{Result, bail};
use slurm_vllm_model::{Finding, Location, Model, OddBlocks, Query, Use, check_cut, needs_cut};
use slurm_vllm_plan::Refusal;
use slurm_vllm_plan::layout::GroupSize;
use slurm_vllm_plan::service::{ModelFit, Request, Workload};
use slurm_vllm_plan::text;
use slurm_vllm_plan::vllm::version::{Build, Feature};

pub fn locate(call: &Call) -> Location {
    let Some(model) = call.flags.model() else {
        return Location::Unknown;
    };
    let on_host = call.host_path(model);
    // A container has files and a hub cache of its own.
    if call.container.is_some() && !on_host.exists() {
        return Location::Unknown;
    }
    let model = if call.container.is_some() { text::from_os(on_host) } else { model.to_owned() };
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

/// What the planner may ask about a server's model.
pub fn fit(model: Option<Model>, workload: &Workload, vllm: Build) -> Option<Box<dyn ModelFit>> {
    Some(Box::new(Fit { model: model?, request: workload.server()?.clone(), vllm }))
}

struct Fit {
    model: Model,
    request: Request,
    vllm: Build,
}

impl ModelFit for Fit {
    fn has_experts(&self) -> bool {
        self.model.has_experts
    }

    fn must_be_cut(&self, instances: u32, gpu_memory: Option<u64>) -> bool {
        let usage = usage(&self.request, instances, gpu_memory);
        // Memory is an estimate, so it never leads to a cut that is sure to fail.
        let cut = cut(&self.model, &self.request, &usage, Some(self.vllm));
        needs_cut(&self.model, &usage) && !matches!(cut, Some(Finding::Refuse(_)))
    }

    fn check(&self, instances: u32, gpu_memory: Option<u64>) -> Result<Vec<String>, Refusal> {
        let usage = usage(&self.request, instances, gpu_memory);
        let cut = cut(&self.model, &self.request, &usage, Some(self.vllm));
        let findings = slurm_vllm_model::check(&self.model, &usage).into_iter().chain(cut);
        warnings(findings).map_err(|error| Refusal::new(error.to_string()))
    }
}

/// Checks a model before the nodes and the release are known, with the benefit of every doubt.
pub fn check_unplanned(
    model: &Model,
    request: &Request,
    gpu_memory_bytes: Option<u64>,
) -> Result<Vec<String>> {
    let (largest_group, is_sure) = match request.demand().largest_group() {
        GroupSize::Exactly(number) => (number, true),
        GroupSize::AtMost(number) => (number, false),
    };
    let usage = usage(request, largest_group, gpu_memory_bytes);
    let cut = cut(model, request, &usage, None).filter(|_| is_sure);
    warnings(slurm_vllm_model::check(model, &usage).into_iter().chain(cut))
}

fn cut(model: &Model, request: &Request, usage: &Use, vllm: Option<Build>) -> Option<Finding> {
    let odd_blocks = if vllm.is_some_and(|vllm| vllm.surely_lacks(Feature::FinerExpertBlocks)) {
        OddBlocks::Fails
    } else if request
        .flags
        .all()
        .iter()
        .any(|(name, _)| name == "moe-backend" || name.starts_with("kernel-config"))
    {
        OddBlocks::MayPad
    } else {
        OddBlocks::Refines
    };
    let pcp = request.shape.width / request.shape.tp.saturating_mul(request.pp).max(1);
    check_cut(model, usage, pcp, odd_blocks)
}

/// `group` is how many instances share the model's experts.
fn usage(request: &Request, group: u32, gpu_memory_bytes: Option<u64>) -> Use {
    let flags = &request.flags;
    Use {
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
    }
}

fn warnings(findings: impl Iterator<Item = Finding>) -> Result<Vec<String>> {
    let warning = |finding| match finding {
        Finding::Refuse(reason) => bail!(reason),
        Finding::Warn(reason) => Ok(format!("warning: {reason}")),
    };
    findings.map(warning).collect()
}
