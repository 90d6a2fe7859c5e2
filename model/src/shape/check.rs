//! Whether a shape can serve a model.

use crate::config::Model;
use crate::shape::memory::{gpus_text, weights_text};

/// vLLM's default `--gpu-memory-utilization`, which must hold the KV cache too.
const USABLE: f64 = 0.9;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Use {
    pub tp: u32,
    pub pp: u32,
    /// The instances of one data-parallel group, which share out the experts; 1 for replicas.
    pub instances: u32,
    pub ep: bool,
    pub gpu_memory_bytes: Option<u64>,
    pub dtype: Option<String>,
    pub quantization: Option<String>,
    pub offloads: bool,
    /// vLLM was given another configuration or implementation than we read, so nothing is sure.
    pub overridden: bool,
}

impl Default for Use {
    fn default() -> Use {
        Use {
            tp: 1,
            pp: 1,
            instances: 1,
            ep: false,
            gpu_memory_bytes: None,
            dtype: None,
            quantization: None,
            offloads: false,
            overridden: false,
        }
    }
}

/// One sentence with the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    /// vLLM is certain to fail.
    Refuse(String),
    Warn(String),
}

pub fn check(model: &Model, usage: &Use) -> Vec<Finding> {
    [heads, stages, experts, memory]
        .iter()
        .filter_map(|rule| rule(model, usage))
        .map(|finding| match finding {
            Finding::Refuse(text) if usage.overridden => Finding::Warn(text),
            other => other,
        })
        .collect()
}

fn finding(sure: bool, text: String) -> Option<Finding> {
    Some(if sure { Finding::Refuse(text) } else { Finding::Warn(text) })
}

impl Model {
    /// KV heads are either shared out or copied evenly.
    pub(crate) fn allows_tp(&self, tp: u32) -> bool {
        self.heads.is_none_or(|heads| heads.is_multiple_of(tp))
            && self.kv_heads.is_none_or(|kv| kv.is_multiple_of(tp) || tp.is_multiple_of(kv))
    }
}

fn heads(model: &Model, usage: &Use) -> Option<Finding> {
    let (name, tp, heads) = (&model.name, usage.tp.max(1), model.heads?);
    if model.allows_tp(tp) {
        return None;
    }
    let mut allowed: Vec<String> =
        (1..=64).filter(|&tp| model.allows_tp(tp)).map(|tp| tp.to_string()).collect();
    let last = allowed.pop()?;
    let choices =
        if allowed.is_empty() { last } else { format!("{} or {last}", allowed.join(", ")) };
    let fix = format!("use tp {choices}, and pp or instances for more GPUs");
    if !heads.is_multiple_of(tp) {
        let cause = format!("tp {tp} does not divide the {heads} attention heads of {name}");
        return finding(true, format!("{cause}; {fix}"));
    }
    let kv = model.kv_heads?;
    let cause = format!("tp {tp} neither divides nor is a multiple of the {kv} KV heads of {name}");
    finding(model.known_layout, format!("{cause}; {fix}"))
}

/// vLLM itself does not refuse this: it makes stages with no layer.
fn stages(model: &Model, usage: &Use) -> Option<Finding> {
    let layers = model.layers.filter(|&layers| usage.pp > layers)?;
    Some(Finding::Warn(format!(
        "pp {} leaves stages empty, since {} has only {layers} layers; use pp {layers} or less",
        usage.pp, model.name
    )))
}

fn experts(model: &Model, usage: &Use) -> Option<Finding> {
    if !usage.ep || !model.looks_dense {
        return None;
    }
    let has = if model.known_layout { "has" } else { "seems to have" };
    let cause = format!("ep needs a mixture-of-experts model, and {} {has} no experts", model.name);
    finding(model.known_layout, format!("{cause}; leave ep out"))
}

pub(crate) fn is_too_large(model: &Model, usage: &Use) -> bool {
    memory(model, usage).is_some()
}

/// Only ever a warning: vLLM has ever more ways to leave weights out, shrink them or keep them
/// elsewhere, and some GPUs share the host's memory.
fn memory(model: &Model, usage: &Use) -> Option<Finding> {
    let memory = usage.gpu_memory_bytes.filter(|&bytes| bytes > 0 && !usage.offloads)?;
    let quantizing = !model.quantized && usage.quantization.is_some();
    let scale = match (usage.quantization.as_deref(), usage.dtype.as_deref()) {
        (Some(method), _) if quantizing => {
            if method.contains('8') {
                0.5
            } else {
                0.25
            }
        }
        (_, Some("float32" | "float")) if !model.quantized => 2.0,
        _ => 1.0,
    };
    let total = model.weight_bytes? as f64 * scale;
    let gpus = u64::from(usage.tp.max(1)) * u64::from(usage.pp.max(1));
    // With or without ep, a data-parallel group holds each expert once.
    let held = 1.0 - model.expert_share * (1.0 - 1.0 / f64::from(usage.instances.max(1)));
    let room = gpus as f64 * memory as f64;
    if total * held <= room * USABLE {
        return None;
    }
    let verdict = match total * held > room {
        true => "are unlikely to fit in",
        false => "leave little or no room for the KV cache in",
    };
    let share = if held < 1.0 {
        format!(", {} for each instance", weights_text(total * held))
    } else {
        String::new()
    };
    let needed = (total * held / (memory as f64 * crate::shape::advise::WEIGHT_SHARE)).ceil();
    let cause = format!(
        "the weights of {} (about {}{share}) {verdict} {} (tp {} x pp {})",
        model.name,
        weights_text(total),
        gpus_text(gpus, memory),
        usage.tp,
        usage.pp
    );
    Some(Finding::Warn(format!(
        "{cause}; raise tp x pp to {needed} or more, or use a quantized model"
    )))
}
