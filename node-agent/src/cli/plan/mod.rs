//! `slurm-vllm plan`: what a server's command or a whole job script would run.

mod nodes;
mod output;
pub mod script;

use super::arguments;
use super::{print, print_json};
use crate::host::site::Site;
use crate::host::{Redactor, say};
use crate::invocation::call::Call;
use crate::invocation::flag_check::{self, FlagCheck};
use crate::invocation::{model, software};
use anyhow::{Context, Result, anyhow, bail, ensure};
use nodes::Nodes;
use serde_json::{Value, json};
use slurm_vllm_model::Location;
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::{Planner, Pool, Setting, Software, Territory};
use slurm_vllm_plan::text::quoted;
use slurm_vllm_plan::vllm::version::Version;

/// Assumed for a suggestion when no cluster is given.
const USUAL_GPUS: u32 = 8;

/// One service to plan.
struct Subject {
    call: Call,
    options: Options,
    nodes: Option<Nodes>,
    territory: Territory,
    /// Whether the call's words lead to the vLLM that will run.
    is_at_hand: bool,
    /// Whether a script runs first, which may yet fetch the model.
    is_in_script: bool,
}

/// `slurm_words` are the options of sbatch that stood among `plan`'s own.
pub fn run(arguments: &arguments::Plan, slurm_words: Vec<String>) -> Result<i32> {
    let site = Site::load()?;
    let given = arguments.cluster.as_deref().map(nodes::parse_cluster).transpose()?;
    let given = given.map(nodes::numbered);
    if script::is_named(&arguments.words) {
        return script::run(arguments, slurm_words, given, &site);
    }
    if let Some(word) = slurm_words.first() {
        bail!(
            "{} is an option of sbatch, so it needs a job script; name one, or drop it",
            quoted(word)
        );
    }
    let mut options = arguments.options.over(super::job_options()?)?;
    site.complete(&mut options);
    let subject = Subject {
        call: Call::from_options(&options, &arguments.words)?,
        options,
        nodes: given.map_or_else(nodes::of_own_job, |nodes| Ok(Some(nodes)))?,
        territory: Territory::default(),
        is_at_hand: true,
        is_in_script: false,
    };
    let described = describe(subject, arguments, &site)?;
    if arguments.json {
        print_json(&described)?;
    }
    Ok(0)
}

/// The vLLM to plan for. One that is at hand must accept the server's flags.
fn checked_software(subject: &Subject, arguments: &arguments::Plan) -> Result<Software> {
    let call = &subject.call;
    if let Some(text) = &arguments.vllm_version {
        let version = Version::parse(text).with_context(|| {
            format!("--vllm-version cannot be {}: give one such as 0.11.2", quoted(text))
        })?;
        return Ok(Software::assumed(Some(version), call.server.interpreter()));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let installed =
        subject.is_at_hand.then(|| runtime.block_on(software::inspect(call, true)).ok());
    let found = installed.flatten().map(|found| found.software);
    let software = found.unwrap_or_else(|| Software::assumed(None, call.server.interpreter()));
    let check = match software.vllm.is_known() {
        _ if subject.options.ray || call.server.verb.is_offline() => return Ok(software),
        true => runtime.block_on(flag_check::run(call, &software.python)),
        false if subject.is_in_script => {
            FlagCheck::Unchecked("its vLLM is not at hand here".into())
        }
        false => return Ok(software),
    };
    let redacted = |why| Redactor::new(&call.secrets()).text(why);
    match check {
        FlagCheck::Accepted if subject.is_in_script && !arguments.json => {
            print(&format!("vLLM {} accepts the server's flags.", software.vllm))?
        }
        FlagCheck::Accepted => {}
        FlagCheck::Unchecked(why) => {
            say(&format!("the server's flags are not checked: {}", redacted(why)))
        }
        FlagCheck::Refused(why) => bail!(
            "vLLM {} refuses the server's flags: {}; correct them, or give --vllm-version if the job runs another vLLM",
            software.vllm,
            redacted(why)
        ),
    }
    Ok(software)
}

/// Prints the plan as text, unless JSON is asked for. Returns that.
fn describe(subject: Subject, arguments: &arguments::Plan, site: &Site) -> Result<Value> {
    let Subject { call, options, nodes, .. } = &subject;
    call.check_container(options)?;
    let workload = call.workload(options)?;
    let memory = arguments.gpu_memory.as_ref().map(|text| {
        slurm_vllm_model::parse_memory(text)
            .map_err(|advice| anyhow!("--gpu-memory cannot be {}: {advice}", quoted(text)))
    });
    let memory = memory.transpose()?;
    let location = model::locate(call);
    if let Location::Missing(reason) = &location
        && memory.is_none_or(|_| {
            !call.host_path(call.flags.model().unwrap_or("")).join("config.json").exists()
        })
    {
        ensure!(subject.is_in_script, "{reason}");
        say(&format!("warning: {reason} (unless the script fetches it)"));
    }
    let found = model::read(call, &location);
    let most = nodes.iter().flatten().map(|(_, gpus)| *gpus).max();
    let gpus_a_node = most.filter(|gpus| *gpus > 0).unwrap_or(USUAL_GPUS);
    let without_any = workload.server().filter(|request| request.shape.least() == 0);
    let extra = without_any.map(|request| nodes::of_extra_job(request.shape.width, gpus_a_node));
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
    let Some(mut nodes) = extra.clone().or(nodes.clone()).filter(|_| is_sized || advice.is_none())
    else {
        ensure!(
            advice.is_some(),
            "this is not a job; describe the nodes with --cluster, such as --cluster 2x8"
        );
        if let (Some(found), Some(request), true) = (&found, workload.server(), is_sized) {
            model::check_unplanned(found, request, memory)?.iter().for_each(|warning| say(warning));
        }
        return Ok(json!({ "advice": advice_json }));
    };

    let first = nodes[0].0.clone();
    if let Some(choice) = workload.options().nodes.as_ref().filter(|_| extra.is_none()) {
        nodes = choice.choose(&nodes, |(name, _)| name)?;
    }
    // The job's other nodes are taken to have the same kind of GPUs as this one.
    let on_slices = arguments.cluster.is_none()
        && call.variable("CUDA_VISIBLE_DEVICES").is_some_and(|gpus| gpus.starts_with("MIG-"));
    let prefix = if on_slices { "MIG-" } else { "" };
    let id = |index| NodeId { job: 0, index };
    let setting = Setting {
        script_node: (nodes[0].0 == first && extra.is_none()).then_some(id(0)),
        env: call.env.clone(),
        container: call.container.as_ref().map(|it| it.for_plan(Default::default())),
        site_env: site.env.clone(),
        site_layout: site.layout,
        own_caches: site.cache_dir.is_some(),
        ..Setting::new(
            checked_software(&subject, arguments)?,
            format!("{}/slurm-XXXXXXXXXXXX", site.tmp_dir().display()),
        )
    };
    let node = |(index, node)| (id(index), nodes::imagined(index, node, prefix, memory));
    let (pool, vllm) = (Pool::from_iter((0..).zip(nodes).map(node)), setting.software.vllm);
    let model = model::fit(found, &workload, vllm);
    let planner = Planner { workload, setting, territory: subject.territory.clone(), model };
    let (preview, redactor) = (planner.preview(&pool)?, Redactor::new(&call.secrets()));
    if !as_json {
        output::print_text(&preview, vllm, &pool, &redactor)?;
        return Ok(Value::Null);
    }
    let mut described = output::as_json(&preview, &pool, &redactor);
    described["advice"] = json!(advice_json);
    Ok(described)
}
