//! vLLM's flags, read as its own parser reads them. Those we do not own stay as they were written.

use super::config::Config;
use crate::text::base_name;
use crate::values::Backend;
use crate::{Result, refuse};

/// vLLM's own.
pub const DEFAULT_PORT: u16 = 8000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Takes {
    Nothing,
    One,
    Many,
}

/// The flags that we read, with their short forms.
const KNOWN: &[(&str, Option<&str>, Takes)] = &[
    ("tensor-parallel-size", Some("-tp"), Takes::One),
    ("pipeline-parallel-size", Some("-pp"), Takes::One),
    ("prefill-context-parallel-size", Some("-pcp"), Takes::One),
    ("data-parallel-size", Some("-dp"), Takes::One),
    ("data-parallel-size-local", Some("-dpl"), Takes::One),
    ("data-parallel-start-rank", Some("-dpr"), Takes::One),
    ("data-parallel-rank", Some("-dpn"), Takes::One),
    ("data-parallel-address", Some("-dpa"), Takes::One),
    ("data-parallel-rpc-port", Some("-dpp"), Takes::One),
    ("data-parallel-backend", Some("-dpb"), Takes::One),
    ("data-parallel-hybrid-lb", Some("-dph"), Takes::Nothing),
    ("data-parallel-external-lb", Some("-dpe"), Takes::Nothing),
    ("data-parallel-multi-port-external-lb", Some("-dpm"), Takes::Nothing),
    ("data-parallel-coordinator-startup-timeout-seconds", None, Takes::One),
    ("enable-expert-parallel", Some("-ep"), Takes::Nothing),
    ("no-enable-expert-parallel", None, Takes::Nothing),
    ("distributed-executor-backend", None, Takes::One),
    ("distributed-timeout-seconds", None, Takes::One),
    ("cpu-distributed-timeout-seconds", None, Takes::One),
    ("all2all-backend", None, Takes::One),
    ("headless", None, Takes::Nothing),
    ("nnodes", Some("-n"), Takes::One),
    ("node-rank", Some("-r"), Takes::One),
    ("master-addr", None, Takes::One),
    ("master-port", None, Takes::One),
    ("api-server-count", Some("-asc"), Takes::One),
    ("api-key", None, Takes::Many),
    ("host", None, Takes::One),
    ("port", None, Takes::One),
    ("uds", None, Takes::One),
    ("ssl-keyfile", None, Takes::One),
    ("ssl-certfile", None, Takes::One),
    ("ssl-ca-certs", None, Takes::One),
    ("ssl-cert-reqs", None, Takes::One),
    ("ssl-ciphers", None, Takes::One),
    ("enable-ssl-refresh", None, Takes::Nothing),
    ("shutdown-timeout", None, Takes::One),
    ("seed", None, Takes::One),
    ("config", None, Takes::One),
    ("model", None, Takes::One),
    ("served-model-name", None, Takes::Many),
    ("tokenizer", None, Takes::One),
    ("chat-template", None, Takes::One),
    ("generation-config", None, Takes::One),
    ("hf-config-path", None, Takes::One),
    ("hf-overrides", None, Takes::One),
    ("hf-token", None, Takes::Many),
    ("lora-modules", None, Takes::Many),
    ("revision", None, Takes::One),
    ("download-dir", None, Takes::One),
    ("load-format", None, Takes::One),
    ("safetensors-load-strategy", None, Takes::One),
    ("dtype", None, Takes::One),
    ("max-num-seqs", None, Takes::One),
    ("quantization", Some("-q"), Takes::One),
    ("kv-transfer-config", None, Takes::One),
    ("weight-transfer-config", None, Takes::One),
    ("gpu-memory-utilization", None, Takes::One),
    ("enable-sleep-mode", None, Takes::Nothing),
    ("device-ids", None, Takes::One),
    ("device-memory-utilization", None, Takes::One),
    ("input-file", Some("-i"), Takes::One),
    ("output-file", Some("-o"), Takes::One),
    ("output-tmp-dir", None, Takes::One),
    ("enable-metrics", None, Takes::Nothing),
    ("grpc", None, Takes::Nothing),
    ("omni", None, Takes::Nothing),
    ("help", Some("-h"), Takes::Nothing),
];

/// A flag with its values, or a word that is none of ours.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Item {
    name: Option<&'static str>,
    values: Vec<String>,
    words: Vec<String>,
}

/// The arguments after `vllm serve`, with the file that `--config` names.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Flags {
    model: Option<String>,
    items: Vec<Item>,
    config: Config,
}

/// The long name that `name` is or abbreviates, if we know it.
pub(crate) fn long_name(name: &str) -> Option<&'static str> {
    let name = name.replace('_', "-");
    let known = || KNOWN.iter().map(|(long, ..)| *long);
    known().find(|long| *long == name).or_else(|| {
        let mut matches = known().filter(|long| long.starts_with(&name));
        matches.next().filter(|_| matches.next().is_none())
    })
}

/// `--name=value`, or a one-letter flag with its value attached, as in `-n2`.
fn name_and_value(word: &str) -> (&str, Option<&str>) {
    if let Some((name, value)) = word.split_once('=') {
        return (name, Some(value));
    }
    match word.split_at_checked(2) {
        Some((name @ ("-n" | "-r" | "-q" | "-i" | "-o"), value)) if !value.is_empty() => {
            (name, Some(value))
        }
        _ => (word, None),
    }
}

fn is_value(word: &str) -> bool {
    !word.starts_with('-')
        || word.parse::<f64>().is_ok()
        || word.contains(' ') && !word.contains('=')
}

impl Flags {
    pub fn parse(args: &[String]) -> Self {
        let mut flags = Self::default();
        let mut words = args.iter().peekable();
        // A word that no flag can take is the model.
        let mut free = true;
        while let Some(word) = words.next() {
            let (name, attached) = name_and_value(word);
            let long = name.strip_prefix("--").filter(|long| !long.is_empty()).and_then(long_name);
            let known =
                KNOWN.iter().find(|(known, short, _)| Some(*known) == long || *short == Some(name));
            let mut item = Item { name: None, values: Vec::new(), words: vec![word.clone()] };
            if let Some((long, _, takes)) = known {
                // vLLM accepts `--config=F` and never reads F.
                item.name = Some(*long).filter(|long| *long != "config" || attached.is_none());
                item.values.extend(attached.map(String::from));
                let most = match takes {
                    Takes::One if attached.is_none() => 1,
                    Takes::Many if attached.is_none() => usize::MAX,
                    _ => 0,
                };
                while let Some(value) =
                    words.next_if(|word| item.values.len() < most && is_value(word))
                {
                    item.values.push(value.clone());
                    item.words.push(value.clone());
                }
                free = true;
            } else if !is_value(word) {
                free = attached.is_some();
            } else if free && flags.model.is_none() {
                flags.model = Some(word.clone());
                continue;
            }
            flags.items.push(item);
        }
        flags
    }

    pub fn config_path(&self) -> Option<&str> {
        self.typed("config")?.first().map(String::as_str)
    }

    pub fn set_config(&mut self, config: Config) {
        self.config = config;
    }

    /// The flags of other words, with the same configuration file.
    pub fn of_other(&self, args: &[String]) -> Self {
        Self { config: self.config.clone(), ..Self::parse(args) }
    }

    fn typed(&self, name: &str) -> Option<&[String]> {
        self.items.iter().rfind(|item| item.name == Some(name)).map(|item| &item.values[..])
    }

    /// A flag's values: the last on the command line, else the configuration file's.
    pub fn values(&self, name: &str) -> Option<&[String]> {
        debug_assert!(long_name(name) == Some(name), "{name} is not in the table");
        self.typed(name).or_else(|| self.config.values(name))
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.values(name)?.first().map(String::as_str)
    }

    /// The port that the server will listen on. `None` if `--port` is no port.
    pub fn port(&self) -> Option<u16> {
        self.number("port").ok().map(|port| port.unwrap_or(DEFAULT_PORT))
    }

    pub fn has(&self, name: &str) -> bool {
        self.values(name).is_some()
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>> {
        let Some(values) = self.values(name) else {
            return Ok(None);
        };
        let Some(value) = values.first().filter(|value| !value.is_empty()) else {
            refuse!("vLLM's --{name} has no value; is the variable after it unset?");
        };
        match value.trim().replace('_', "").parse() {
            Ok(number) => Ok(Some(number)),
            Err(_) => refuse!(
                "vLLM's --{name} cannot be {}; give a whole number in its range",
                crate::text::quoted(value)
            ),
        }
    }

    /// Whether the script itself has chosen data parallel.
    pub fn asks_for_data_parallel(&self) -> bool {
        self.has("data-parallel-size") && self.value("data-parallel-size") != Some("1")
    }

    pub fn has_ray_data_parallel(&self) -> bool {
        self.value("data-parallel-backend") == Some("ray")
    }

    /// The backend that the flags name.
    pub fn backend(&self) -> Option<Backend> {
        match self.value("distributed-executor-backend") {
            _ if self.has_ray_data_parallel() => Some(Backend::Ray),
            Some("ray") => Some(Backend::Ray),
            Some("mp") => Some(Backend::Mp),
            _ => None,
        }
    }

    /// Whether `only` names this server: by model, the model's last component, or a served name.
    pub fn is_named(&self, only: &str) -> bool {
        let served = self.values("served-model-name").unwrap_or_default();
        let only = only.trim_end_matches('/');
        self.model().into_iter().chain(served.iter().map(String::as_str)).any(|name| {
            name.trim_end_matches('/').eq_ignore_ascii_case(only)
                || base_name(name).eq_ignore_ascii_case(only)
        })
    }

    /// A value of the `only` option that names this server.
    pub fn short_name(&self) -> Option<&str> {
        self.value("served-model-name").or(self.model().map(base_name))
    }

    pub fn expert_parallel(&self) -> bool {
        let (on, off) = ("enable-expert-parallel", "no-enable-expert-parallel");
        let last = self
            .items
            .iter()
            .rev()
            .find_map(|item| item.name.filter(|name| [on, off].contains(name)));
        last.map_or(self.has(on), |name| name == on)
    }

    pub fn model(&self) -> Option<&str> {
        self.model.as_deref().or(self.value("model")).or_else(|| self.likely_model())
    }

    /// A model behind flags that are none of ours. Being a guess, it keeps its place.
    fn likely_model(&self) -> Option<&str> {
        let takes_no_more = |word: &str| {
            let switches = ["--enable", "--disable", "--no", "--enforce", "--trust", "--async"];
            is_value(word) || switches.iter().any(|start| word.starts_with(start))
        };
        self.items.windows(2).rev().find_map(|pair| {
            let (before, word) = (&pair[0].words[0], &pair[1].words[0]);
            (is_value(word) && takes_no_more(before)).then_some(word.as_str())
        })
    }

    /// The entries of the configuration file.
    pub(crate) fn configured(&self) -> impl Iterator<Item = (&str, &yaml_rust2::Yaml)> {
        self.config.entries()
    }

    /// Every flag, ours or not, typed or configured, with the words that follow it. Names have no
    /// dashes in front, and no `.key` behind.
    pub fn all(&self) -> Vec<(String, Vec<&str>)> {
        let plain = |name: &str| {
            let name = name.trim_start_matches('-').split('.').next().unwrap_or("");
            name.replace('_', "-")
        };
        let in_full = |name: String| long_name(&name).map_or(name, String::from);
        let mut all: Vec<_> =
            self.config.all().map(|(key, words)| (in_full(plain(key)), words)).collect();
        for item in &self.items {
            let word = item.words[0].as_str();
            let (name, attached) = name_and_value(word);
            let name = match item.name {
                Some(known) => {
                    all.push((known.into(), item.values.iter().map(String::as_str).collect()));
                    continue;
                }
                None if is_value(word) => {
                    all.last_mut().into_iter().for_each(|(_, words)| words.push(word));
                    continue;
                }
                None if name.starts_with("--") => in_full(plain(name)),
                None => plain(name),
            };
            all.push((name, attached.into_iter().collect()));
        }
        all
    }

    /// Whether weights may lie outside the GPUs' memory.
    pub fn offloads_weights(&self) -> bool {
        let is_zero = |word: &&str| word.parse() == Ok(0.0);
        self.all().iter().any(|(name, words)| {
            let is_for_weights = name.contains("offload") && !name.starts_with("kv-");
            is_for_weights && !words.first().is_some_and(is_zero)
        })
    }

    /// Whether a plain request is safe. One half of a disaggregated pair expects each request to
    /// name its peer: `P2pNcclConnector` raises in the worker, and a consumer waits for ever.
    pub fn takes_plain_requests(&self) -> bool {
        const SELF_SUFFICIENT: [&str; 6] = [
            "NixlConnector",
            "OffloadingConnector",
            "SimpleCPUOffloadConnector",
            "LMCacheConnectorV1",
            "LMCacheMPConnector",
            "MultiConnector",
        ];
        let all = self.all();
        let transfers = all.iter().filter(|(name, _)| name.ends_with("-transfer-config"));
        let transfers: Vec<_> = transfers.filter(|(name, _)| !name.starts_with("weight")).collect();
        let words: Vec<&str> = (transfers.iter().flat_map(|(_, words)| words))
            .flat_map(|word| word.split(|c: char| !c.is_alphanumeric() && c != '_'))
            .collect();
        let is_in_doubt = |word: &&str| {
            word.ends_with("_producer")
                || word.ends_with("_consumer")
                || word.contains("Connector") && !SELF_SUFFICIENT.contains(word)
        };
        transfers.is_empty()
            || words.iter().any(|word| SELF_SUFFICIENT.contains(word))
                && !words.iter().any(is_in_doubt)
    }

    /// The flag by which this command places itself, or is no plain server, and must be left alone.
    pub fn reason_to_pass(&self) -> Option<&'static str> {
        let own_placement = [
            "headless",
            "data-parallel-rank",
            "data-parallel-start-rank",
            "data-parallel-address",
            "data-parallel-hybrid-lb",
            "data-parallel-external-lb",
            "data-parallel-multi-port-external-lb",
            "grpc",
            "omni",
            "help",
        ];
        let several_nodes = self.value("nnodes").is_some_and(|nodes| nodes != "1");
        own_placement.into_iter().find(|name| self.has(name)).or(several_nodes.then_some("nnodes"))
    }

    /// The arguments without the flags in `dropped`, the model first. If the configuration file
    /// sets one of them, the second value is its text without those, and `copy` takes its place.
    pub fn without(&self, dropped: &[&str], copy: &str) -> (Vec<String>, Option<String>) {
        let rewritten = self.config.without(dropped);
        let model =
            self.model.as_deref().or_else(|| self.typed("model")?.first().map(String::as_str));
        let mut args: Vec<String> = model.map(String::from).into_iter().collect();
        for item in &self.items {
            match item.name {
                Some("config") if rewritten.is_some() => {
                    args.extend(["--config".into(), copy.into()])
                }
                Some(name) if name == "model" || dropped.contains(&name) => {}
                _ => args.extend(item.words.iter().cloned()),
            }
        }
        (args, rewritten)
    }

    /// The values that must never reach a log.
    pub fn secrets(&self) -> Vec<String> {
        let typed =
            self.items.iter().filter(|item| matches!(item.name, Some("api-key" | "hf-token")));
        let configured =
            ["api-key", "hf-token"].into_iter().filter_map(|name| self.config.values(name));
        typed.map(|item| &item.values[..]).chain(configured).flatten().cloned().collect()
    }
}
