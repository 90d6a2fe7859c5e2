//! Counts a language model's parameters and bytes from its configuration.
//!
//! Norms, biases and vision towers are left out, so the count errs low. It is done in floating
//! point, where no configuration can overflow it.

use serde_json::Value;

use crate::config::family::{self, Family};
use crate::json::size;

pub struct Count {
    pub embeddings: f64,
    /// Attention, dense MLPs, routers and shared experts.
    pub dense: f64,
    pub experts: f64,
}

pub fn heads(config: &Value) -> Option<u32> {
    size(config, &["num_attention_heads", "n_head", "n_heads"])
}

pub fn layers(config: &Value) -> Option<u32> {
    size(config, &["num_hidden_layers", "n_layer", "n_layers", "num_layers"])
}

/// None where the configuration does not say, or attention is latent and has no KV heads.
pub fn kv_heads(config: &Value) -> Option<u32> {
    if config["kv_lora_rank"].is_number() {
        None
    } else if config["multi_query"] == true && config["new_decoder_architecture"] != true {
        Some(1)
    } else {
        let keys = ["num_key_value_heads", "n_kv_heads", "num_kv_heads", "multi_query_group_num"];
        size(config, &keys)
    }
}

pub fn experts(config: &Value) -> Option<u32> {
    let keys = ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"];
    [config, &config["moe"], &config["ffn_config"]].iter().find_map(|part| size(part, &keys))
}

/// The intermediate size of one expert. A family with a key of its own for it has a default that
/// is not that of its dense layers.
pub fn expert_size(config: &Value) -> Option<u32> {
    let has_one_size = config["num_local_experts"].is_number();
    size(config, &["moe_intermediate_size"])
        .or(size(&config["moe"], &["expert_hidden_dim"]))
        .or(size(config, &["intermediate_size"]).filter(|_| has_one_size))
}

fn number(config: &Value, keys: &[&str]) -> Option<f64> {
    size(config, keys).map(f64::from)
}

/// One layer's attention.
fn attention(config: &Value, width: f64) -> Option<f64> {
    let heads = f64::from(heads(config)?);
    if let Some(latent) = number(config, &["kv_lora_rank"]) {
        let plain = number(config, &["qk_nope_head_dim"])?;
        let rotary = number(config, &["qk_rope_head_dim"])?;
        let value = number(config, &["v_head_dim"])?;
        let queries = heads * (plain + rotary);
        let query = number(config, &["q_lora_rank"])
            .map_or(width * queries, |rank| rank * (width + queries));
        let key_value = width * (latent + rotary) + latent * heads * (plain + value);
        return Some(query + key_value + heads * value * width);
    }
    let head = number(config, &["head_dim", "kv_channels"]).unwrap_or(width / heads);
    Some(2.0 * width * head * (heads + kv_heads(config).map_or(heads, f64::from)))
}

/// How many of the layers have experts.
fn expert_layers(config: &Value, layers: f64) -> f64 {
    let leading = [config, &config["moe"]]
        .iter()
        .find_map(|part| number(part, &["first_k_dense_replace"]))
        .unwrap_or(0.0);
    let step =
        number(config, &["interleave_moe_layer_step", "decoder_sparse_step", "moe_layer_freq"]);
    let listed = config["mlp_only_layers"].as_array().map_or(0, Vec::len) as f64;
    (((layers - leading) / step.unwrap_or(1.0)).floor() - listed).max(0.0)
}

impl Count {
    pub fn of(config: &Value, model_type: &str, tied: Option<bool>) -> Option<Count> {
        let plain = Family::of(model_type) == Family::Plain;
        let width = number(config, &["hidden_size", "n_embd", "n_embed", "d_model", "dim"])?;
        let layers = f64::from(layers(config)?);
        let inner_keys =
            ["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim"];
        let inner = number(config, &inner_keys).or(plain.then_some(4.0 * width))?;
        let mlp = |inner: f64| width * inner * if plain { 2.0 } else { 3.0 };

        let tables = if tied.unwrap_or(family::ties_embeddings(model_type)) { 1.0 } else { 2.0 };
        let positions = number(config, &["n_positions"]).unwrap_or(0.0);
        let vocabulary = number(config, &["vocab_size", "padded_vocab_size"])?;
        let mut count = Count {
            embeddings: width * (vocabulary * tables + positions),
            dense: layers * attention(config, width)?,
            experts: 0.0,
        };

        let mut dense_layers = layers;
        if let Some(experts) = experts(config).map(f64::from) {
            let sparse_layers = expert_layers(config, layers);
            let expert = number(config, &["moe_intermediate_size"])
                .or(number(&config["moe"], &["expert_hidden_dim"]))
                .unwrap_or(inner);
            let always_one = if model_type == "llama4_text" { 1.0 } else { 0.0 };
            let shared = number(config, &["shared_expert_intermediate_size"])
                .unwrap_or(expert * number(config, &["n_shared_experts"]).unwrap_or(always_one));
            count.experts = sparse_layers * experts * mlp(expert);
            count.dense += sparse_layers * (mlp(shared) + width * experts);
            dense_layers -= sparse_layers;
        }
        count.dense +=
            dense_layers * mlp(number(config, &["intermediate_size_mlp"]).unwrap_or(inner));
        Some(count)
    }

    pub fn total(&self) -> f64 {
        self.embeddings + self.dense + self.experts
    }

    /// The bytes of each part once loaded, or None for a quantization that is not known.
    pub fn bytes(&self, quantization: Option<&Value>) -> Option<Count> {
        // Unless told otherwise, vLLM loads even a 32-bit checkpoint in 16 bits.
        let (dense_bits, expert_bits) = match quantization {
            None => (16.0, 16.0),
            Some(scheme) if scheme["quant_method"] == "mxfp4" => (16.0, 4.25),
            Some(scheme) => bits(scheme).map(|bits| (bits, bits))?,
        };
        Some(Count {
            embeddings: self.embeddings * 2.0,
            dense: self.dense * dense_bits / 8.0,
            experts: self.experts * expert_bits / 8.0,
        })
    }
}

/// Bits for each quantized weight; of a mixture, the fewest.
fn bits(scheme: &Value) -> Option<f64> {
    let groups = scheme["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let stated = groups.filter_map(|group| size(&group["weights"], &["num_bits"])).min();
    if let Some(bits) = stated.or(size(scheme, &["bits", "w_bit"])) {
        return Some(f64::from(bits));
    }
    let name = ["quant_algo", "quant_method", "qformat_weight"]
        .iter()
        .find_map(|key| scheme[key].as_str())
        .unwrap_or_default()
        .to_ascii_lowercase();
    if name.contains("fp4") || scheme["load_in_4bit"] == true || scheme["expert_dtype"] == "fp4" {
        Some(4.0)
    } else if name.contains("fp8") || scheme["load_in_8bit"] == true {
        Some(8.0)
    } else {
        None
    }
}
