//! `slurm-vllm plan`: what `serve` would run, with no Slurm needed.

use super::arguments;
use super::{print, print_json};
use crate::host::Redactor;
use crate::host::say;
use crate::host::site::Site;
use crate::host::slurm::{self, Job};
use crate::invocation::call::Call;
use crate::invocation::model;
use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;
use slurm_vllm_model::Location;
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::network::Interface;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::{
    Device, Host, Launch, Node, NodeReport, Planner, Pool, Preview, Setting, Software, Territory,
};
use slurm_vllm_plan::slurm::records;
use slurm_vllm_plan::text::quoted;
use slurm_vllm_plan::vllm::version::{Build, Version};
use std::net::Ipv4Addr;

const MAX_NODES: usize = 16_384;
const MAX_GPUS: u32 = 64;
/// Assumed for a suggestion when no cluster is given.
const USUAL_GPUS: u32 = 8;

/// `2x8`, or `8,8,4`, or `2x8,4`.
fn parse_cluster(text: &str) -> Result<Vec<u32>> {
    let mut nodes = Vec::new();
    for part in text.split([',', '+']) {
        let (count, gpus) = part.split_once(['x', 'X', '×', '*']).unwrap_or(("1", part));
        match (count.trim().parse::<usize>(), gpus.trim().parse()) {
            (Ok(count @ 1..), Ok(gpus @ 1..=MAX_GPUS)) if count <= MAX_NODES - nodes.len() => {
                nodes.extend(vec![gpus; count])
            }
            _ => bail!(
                "--cluster cannot be {}: give NODESxGPUS such as 2x8, or each node's GPUs such as 8,8,4 (at most {MAX_NODES} nodes of {MAX_GPUS})",
                quoted(text)
            ),
        }
    }
    Ok(nodes)
}

/// Names and GPU counts.
fn cluster(arguments: &arguments::Plan) -> Result<Option<Vec<(String, u32)>>> {
    if let Some(text) = &arguments.cluster {
        return Ok(Some(
            parse_cluster(text)?
                .into_iter()
                .enumerate()
                .map(|(at, gpus)| (format!("node{at}"), gpus))
                .collect(),
        ));
    }
    let Some(job) = slurm::own_job() else {
        return Ok(None);
    };
    let holdings = Job::show(&job.to_string())?.holdings()?;
    Ok(Some(
        records::by_node(&holdings)?.into_iter().map(|(name, held)| (name, held.gpus)).collect(),
    ))
}

/// Addresses, ports and CPU counts stand in for those that the agents would report.
fn imagined(index: u32, (name, gpus): (String, u32), prefix: &str, memory: Option<u64>) -> Node {
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 1).to_bits() + index).into();
    let interface = Interface { name: "eth0".into(), address };
    let names = Vec::from_iter((0..gpus).map(|gpu| format!("{prefix}{gpu}")));
    let device = |name: &String| Device {
        index: name.clone(),
        uuid: String::new(),
        memory_mb: memory.unwrap_or(0) >> 20,
        users: Vec::new(),
    };
    let report = NodeReport {
        interfaces: vec![interface.clone()],
        devices: Some(names.iter().map(device).collect()),
        gpus_wide: names.clone(),
        gpus: names,
        cpus: gpus * 8,
        shared_memory_mb: u64::from(gpus) << 15,
        ..NodeReport::default()
    };
    Node { host: Host { name, gpus, memory_mb: u64::from(gpus) << 16 }, report, interface }
}

fn software(call: &Call, arguments: &arguments::Plan) -> Result<Software> {
    if let Some(text) = &arguments.vllm_version {
        let version = Version::parse(text).with_context(|| {
            format!("--vllm-version cannot be {}: give one such as 0.11.2", quoted(text))
        })?;
        return Ok(Software::assumed(Some(version), call.server.interpreter()));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let installed = runtime
        .block_on(crate::invocation::software::inspect(call, true))
        .map(|found| found.software);
    Ok(installed.unwrap_or_else(|_| Software::assumed(None, call.server.interpreter())))
}

pub fn run(mut options: Options, arguments: &arguments::Plan) -> Result<i32> {
    let site = Site::load()?;
    site.complete(&mut options);
    let call = Call::from_options(&options, &arguments.words)?;
    let workload = call.workload(&options)?;
    let memory = arguments.gpu_memory.as_ref().map(|text| {
        slurm_vllm_model::parse_memory(text)
            .map_err(|advice| anyhow!("--gpu-memory cannot be {}: {advice}", quoted(text)))
    });
    let (memory, nodes) = (memory.transpose()?, cluster(arguments)?);
    let location = model::locate(&call);
    if let Location::Missing(reason) = &location
        && memory.is_none_or(|_| {
            !call.host_path(call.flags.model().unwrap_or("")).join("config.json").exists()
        })
    {
        bail!("{reason}");
    }
    let found = model::read(&call, &location);
    let gpus_a_node = nodes.iter().flatten().map(|(_, gpus)| *gpus).max().unwrap_or(USUAL_GPUS);
    let advice = found
        .as_ref()
        .zip(memory)
        .and_then(|(found, memory)| slurm_vllm_model::advise(found, memory, gpus_a_node));
    let advice_json = advice.as_ref().map(|advice| json!({ "tp": advice.tp, "pp": advice.pp, "gpus": advice.gpus, "weight_bytes": found.as_ref().and_then(|found| found.weight_bytes), "text": advice.text }));
    let as_json = arguments.json;
    match &advice {
        Some(advice) if !as_json => print(&advice.text)?,
        None if memory.is_some() => say(
            "warning: no size can be suggested; that needs the model's config.json on this host",
        ),
        _ => {}
    }
    // With a GPU's memory and no size, the question was only which size to take.
    let is_sized =
        options.names_a_size() || workload.server().is_some_and(|request| request.shape.width > 1);
    let Some(mut nodes) = nodes.filter(|_| is_sized || advice.is_none()) else {
        anyhow::ensure!(
            advice.is_some(),
            "this is not a job; describe the nodes with --cluster, such as --cluster 2x8"
        );
        if let (Some(found), Some(request), true) = (&found, workload.server(), is_sized) {
            model::check_unplanned(found, request, memory)?.iter().for_each(|warning| say(warning));
        }
        return if as_json {
            print_json(&json!({ "advice": advice_json })).map(|()| 0)
        } else {
            Ok(0)
        };
    };

    let first = nodes[0].0.clone();
    if let Some(choice) = &workload.options().nodes {
        nodes = choice.choose(&nodes, |(name, _)| name)?;
    }
    // The job's other nodes are taken to have the same kind of GPUs as this one.
    let on_slices = arguments.cluster.is_none()
        && call.variable("CUDA_VISIBLE_DEVICES").is_some_and(|gpus| gpus.starts_with("MIG-"));
    let prefix = if on_slices { "MIG-" } else { "" };
    let id = |index| NodeId { job: 0, index };
    let setting = Setting {
        script_node: (nodes[0].0 == first).then_some(id(0)),
        env: call.env.clone(),
        site_env: site.env.clone(),
        site_layout: site.layout,
        own_caches: site.cache_dir.is_some(),
        ..Setting::new(
            software(&call, arguments)?,
            format!("{}/slurm-XXXXXXXXXXXX", site.tmp_dir().display()),
        )
    };
    let node = |(index, node)| (id(index), imagined(index, node, prefix, memory));
    let (pool, vllm) = (Pool::from_iter((0..).zip(nodes).map(node)), setting.software.vllm);
    let model = model::fit(found, &workload, vllm);
    let planner = Planner { workload, setting, territory: Territory::default(), model };
    let (preview, redactor) = (planner.preview(&pool)?, Redactor::new(&call.secrets()));
    if as_json {
        let groups = preview.groups.iter().zip(&preview.plans).map(|(group, plan)| {
            let launches = plan.launches.iter().map(|launch| launch_json(launch, &pool, &redactor));
            json!({
                "name": group.name,
                "instances": group.instances.len(),
                "seed": group.seed,
                "launches": Vec::from_iter(launches),
            })
        });
        let arrangement = &preview.arrangement;
        print_json(&json!({
            "summary": arrangement.summary,
            "layout": arrangement.layout,
            "backend": arrangement.backend,
            "gateway": arrangement.has_gateway,
            "restarts": arrangement.restarts,
            "notes": arrangement.notes,
            "advice": advice_json,
            "groups": Vec::from_iter(groups),
        }))?;
    } else {
        print_text(&preview, vllm, &pool, &redactor)?;
    }
    Ok(0)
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
        "env": shown_variables(launch).collect::<std::collections::BTreeMap<_, _>>(),
    })
}

fn print_text(preview: &Preview, vllm: Build, pool: &Pool, redactor: &Redactor) -> Result<()> {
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
    }
    print("\nAddresses, ports and CPU counts are examples; the nodes report the real ones.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn clusters_are_read_in_each_spelling() {
        assert_eq!(parse_cluster("2X8").unwrap(), [8, 8]);
        assert_eq!(parse_cluster("2 x 8, 4").unwrap(), [8, 8, 4]);
        assert!(parse_cluster("99999999999x8").is_err());
    }

    proptest! {
        #![proptest_config(crate::host::seeded())]
        #[test]
        fn any_text_gives_a_bounded_cluster_or_an_error(text in "[0-9x, +]{0,12}") {
            if let Ok(nodes) = parse_cluster(&text) {
                prop_assert!((1..=MAX_NODES).contains(&nodes.len()) && !nodes.contains(&0));
            }
        }
    }
}
