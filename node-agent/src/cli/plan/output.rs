//! A service's plan as text and as JSON.

use crate::cli::print;
use crate::host::Redactor;
use anyhow::Result;
use serde_json::json;
use slurm_vllm_plan::service::{Launch, Pool, Preview};
use slurm_vllm_plan::vllm::version::Build;

pub fn as_json(preview: &Preview, pool: &Pool, redactor: &Redactor) -> serde_json::Value {
    let groups = preview.groups.iter().zip(&preview.plans).map(|(group, plan)| {
        let launches = plan.launches.iter().map(|launch| launch_json(launch, pool, redactor));
        json!({
            "name": group.name,
            "instances": group.instances.len(),
            "seed": group.seed,
            "launches": Vec::from_iter(launches),
        })
    });
    let arrangement = &preview.arrangement;
    json!({
                "summary": arrangement.summary,
                "layout": arrangement.layout,
                "backend": arrangement.backend,
                "gateway": arrangement.has_gateway,
                "restarts": arrangement.restarts,
                "notes": arrangement.notes,
                "groups": Vec::from_iter(groups),
    })
}

fn shown_variables(launch: &Launch) -> impl Iterator<Item = (&str, Option<&str>)> {
    launch.env.iter().map(|(name, value)| {
        (
            name.as_str(),
            value
                .as_deref()
                .map(|value| if slurm_vllm_plan::names::is_secret(name) { "***" } else { value }),
        )
    })
}

fn launch_json(launch: &Launch, pool: &Pool, redactor: &Redactor) -> serde_json::Value {
    json!({
        "node": pool[&launch.node].host.name,
        "label": launch.label,
        "role": launch.role,
        "stage": launch.stage,
        "gpus": launch.gpus,
        "argv": redactor.words(&launch.argv),
        "container": launch.container.as_ref().map(|copy| redactor.words(&copy.argv)),
        "env": shown_variables(launch).collect::<std::collections::BTreeMap<_, _>>(),
    })
}

pub fn print_text(preview: &Preview, vllm: Build, pool: &Pool, redactor: &Redactor) -> Result<()> {
    let arrangement = &preview.arrangement;
    let gateway = if arrangement.has_gateway { ", behind the gateway" } else { "" };
    print(&format!("{}{gateway}, for vLLM {vllm}", arrangement.summary))?;
    arrangement.notes.iter().try_for_each(|note| print(note))?;
    for launch in preview.launches() {
        let gpus = if launch.gpus.is_empty() {
            String::new()
        } else {
            format!(" (GPUs {})", launch.gpus.join(","))
        };
        let set: Vec<String> = shown_variables(launch)
            .filter_map(|(name, value)| Some(format!("{name}={}", shell_words::quote(value?))))
            .collect();
        print(&format!(
            "\n{}: {}{gpus}\n  {}\n  {}",
            pool[&launch.node].host.name,
            launch.label,
            set.join(" "),
            shell_words::join(redactor.words(&launch.argv))
        ))?;
        if let Some(copy) = &launch.container {
            print(&format!(
                "  in the container of: {}",
                shell_words::join(redactor.words(&copy.argv))
            ))?;
        }
    }
    print("\nAddresses, ports and CPU counts are examples; the nodes report the real ones.")
}
