//! What a model's configuration and files say about it.

mod count;
mod family;

use std::path::Path;

use serde_json::Value;

use crate::config::count::Count;
use crate::config::family::Family;
use crate::{json, weights};

const LONGEST_CONFIG: u64 = 16 << 20;

/// Whatever the configuration does not tell is None, and is then not checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub name: String,
    /// Of the language model, without a vision tower.
    pub parameters: Option<u64>,
    /// In GPU memory, with vLLM's default dtype.
    pub weight_bytes: Option<u64>,
    pub heads: Option<u32>,
    pub kv_heads: Option<u32>,
    pub layers: Option<u32>,
    pub experts: Option<u32>,
    pub has_experts: bool,
    /// The intermediate size of one expert.
    pub(crate) expert_size: Option<u32>,
    /// The rows that share a scale, in a checkpoint with block-wise FP8.
    pub(crate) fp8_block: Option<u32>,
    /// The experts' part of the weights, from 0 to 1.
    pub(crate) expert_share: f64,
    pub(crate) known_layout: bool,
    /// No key or value speaks of experts, even under a name that is not known.
    pub(crate) looks_dense: bool,
    pub(crate) quantized: bool,
    stored_in_32_bits: bool,
}

/// The configuration file in a folder, in Hugging Face's format or else Mistral's.
pub(crate) fn config_file(folder: &Path) -> Option<std::path::PathBuf> {
    ["config.json", "params.json"].iter().map(|name| folder.join(name)).find(|path| path.exists())
}

/// The language model's part of a configuration.
fn text_config(config: &Value) -> &Value {
    ["thinker_config", "text_config", "llm_config", "language_config"]
        .iter()
        .map(|key| &config[key])
        .find(|part| part.is_object())
        .map_or(config, text_config)
}

impl Model {
    /// Reads the text of a `config.json`, or of Mistral's `params.json`.
    pub fn from_config(name: &str, json: &str) -> Result<Model, String> {
        let broken =
            |why: String| format!("the configuration of {name} {why}; mend it or fetch it again");
        let root =
            json::parse(json).map_err(|error| broken(format!("is not valid JSON ({error})")))?;
        if !root.is_object() {
            return Err(broken("is not a JSON object".into()));
        }
        let text = text_config(&root);
        let setting = |keys: &[&str]| {
            [text, &root]
                .into_iter()
                .flat_map(|part| keys.iter().map(move |key| &part[key]))
                .find(|value| !value.is_null())
        };

        let experts = count::experts(text);
        let mistral_format = text["dim"].is_number() && text["hidden_dim"].is_number();
        let model_type = match text["model_type"].as_str() {
            Some(model_type) => model_type,
            None if mistral_format && experts.is_some() => "mixtral",
            None if mistral_format => "mistral",
            None => "",
        };
        // A family's class may supply experts that the file leaves out.
        let known_layout = match Family::of(model_type) {
            Family::Gated | Family::Plain => experts.is_none(),
            Family::Experts => experts.is_some(),
            Family::Other => false,
        };
        let words = format!("{text} {}", root["architectures"]).to_ascii_lowercase();
        let looks_dense = Family::of(model_type) != Family::Experts
            && !words.contains("expert")
            && !words.contains("moe");

        let tied = setting(&["tie_word_embeddings", "tied_embeddings"]).and_then(Value::as_bool);
        let quantization = setting(&["quantization_config", "compression_config", "quantization"]);
        let count = Count::of(text, model_type, tied);
        let bytes = count.as_ref().and_then(|count| count.bytes(quantization));
        let expert_share = match bytes.as_ref().or(count.as_ref()) {
            Some(parts) if experts.is_some() => parts.experts / parts.total(),
            // Experts that cannot be counted may be nearly everything.
            _ => f64::from(!looks_dense),
        };
        let weight_bytes = bytes.map(|bytes| bytes.total() as u64);
        let has_experts = experts.map_or(Family::of(model_type) == Family::Experts, |n| n > 1);
        let fp8_block = quantization
            .filter(|scheme| scheme["quant_method"] == "fp8" && scheme["expert_dtype"] != "fp4")
            .and_then(|scheme| u32::try_from(scheme["weight_block_size"][0].as_u64()?).ok());
        Ok(Model {
            has_experts,
            expert_size: count::expert_size(text).filter(|_| has_experts),
            fp8_block: fp8_block.filter(|block| *block > 0),
            name: name.to_owned(),
            parameters: count.map(|count| count.total() as u64),
            weight_bytes,
            heads: count::heads(text),
            kv_heads: count::kv_heads(text),
            layers: count::layers(text),
            experts,
            expert_share,
            known_layout,
            looks_dense,
            quantized: quantization.is_some(),
            stored_in_32_bits: setting(&["dtype", "torch_dtype"]).is_some_and(|t| t == "float32"),
        })
    }

    /// Reads the configuration in `folder`, and takes the weights' size from their files.
    pub fn read(name: &str, folder: &Path) -> Result<Model, String> {
        let path = config_file(folder).unwrap_or_else(|| folder.join("config.json"));
        let text = json::read_text(&path, LONGEST_CONFIG).map_err(|error| {
            format!("cannot read {}: {error}; check the model's folder", path.display())
        })?;
        let mut model = Model::from_config(name, &text)?;
        let quantized_elsewhere =
            ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
                .iter()
                .any(|file| folder.join(file).exists());
        model.quantized |= quantized_elsewhere;
        let found = weights::survey(folder);
        if found.is_complete() {
            model.measure(found.files.iter().fold(0, |sum, (_, size)| size.saturating_add(sum)));
        }
        Ok(model)
    }

    fn measure(&mut self, file_bytes: u64) {
        let plain = self.weight_bytes.filter(|_| self.known_layout && !self.quantized);
        // Many 32-bit checkpoints do not say so, and some 16-bit ones claim it.
        let halved = match plain {
            Some(estimate) => file_bytes / 9 > estimate / 5,
            None => self.stored_in_32_bits && !self.quantized,
        };
        let loaded = if halved { file_bytes / 2 } else { file_bytes };
        // No quantization saves this much: these are pointers, as a clone without Git LFS leaves.
        if self.weight_bytes.is_some_and(|estimate| loaded < estimate / 20) {
            return;
        }
        self.weight_bytes = Some(loaded);
    }
}
