//! The options and the script's own flags, merged. An option beats a flag, and a note says so.

use crate::options::Options;
use crate::placement::Shape;
use crate::text::base_name;
use crate::values::{Backend, Instances, MAX_COUNT};
use crate::vllm::command::ServerCommand;
use crate::vllm::flags::Flags;
use crate::{Result, refuse};

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub server: ServerCommand,
    pub flags: Flags,
    pub options: Options,
    pub shape: Shape,
    pub pp: u32,
    pub ep: bool,
    pub seed: u64,
    pub endpoint: Endpoint,
    /// Started for the script, and always behind the gateway.
    pub managed: bool,
    /// Left out by the `only` option: it runs as written.
    pub bystander: bool,
    pub notes: Vec<String>,
}

/// Where the script expects the server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Endpoint {
    Tcp { host: Option<String>, port: u16 },
    Unix(String),
}

/// How large a server is.
pub(crate) struct Sizes {
    pub shape: Shape,
    pub pp: u32,
    /// The script's flags that options replaced.
    pub notes: Vec<String>,
}

impl Request {
    /// `flags` are those of `server`, with their configuration file read.
    pub fn new(server: ServerCommand, flags: Flags, options: &Options) -> Result<Self> {
        let missed = options.only.as_deref().filter(|only| !Self::is_named(&flags, only));
        let options =
            if missed.is_some() { options.for_another_server()? } else { options.clone() };
        let Sizes { shape, pp, mut notes } = Self::sizes(&flags, &options)?;
        if let Some(only) = missed {
            let flag = options.flag("only");
            let fix = Self::short_name(&flags).map(|name| format!("; {flag}={name} would"));
            notes.push(format!(
                "this server runs as written, since {flag}={only} does not match it{}",
                fix.unwrap_or_default()
            ));
        }
        if options.ep && flags.has("no-enable-expert-parallel") {
            notes.push(format!(
                "{} replaces the script's --no-enable-expert-parallel",
                options.flag("ep")
            ));
        }
        let endpoint = match flags.value("uds") {
            Some(path) => Endpoint::Unix(path.into()),
            None => Endpoint::Tcp {
                host: flags.value("host").filter(|host| !host.is_empty()).map(String::from),
                port: flags.number("port")?.unwrap_or(8000),
            },
        };
        Ok(Self {
            shape,
            pp,
            ep: options.ep || flags.expert_parallel(),
            seed: flags.value("seed").and_then(|seed| seed.parse().ok()).unwrap_or(0),
            endpoint,
            managed: false,
            bystander: missed.is_some(),
            notes,
            server,
            flags,
            options,
        })
    }

    /// The one computation of a server's size, for planning and for sizing its job.
    pub(crate) fn sizes(flags: &Flags, options: &Options) -> Result<Sizes> {
        let mut notes = Vec::new();
        let mut size = |option: &str, given: Option<String>, flag: &str| -> Result<u32> {
            let Some(given) = given else {
                return match flags.number(flag)? {
                    Some(number @ 1..=MAX_COUNT) => Ok(number),
                    Some(number) => {
                        refuse!("vLLM's --{flag} cannot be {number}; give 1 to {MAX_COUNT}")
                    }
                    None => Ok(1),
                };
            };
            if let Some(own) = flags.values(flag).filter(|own| own.concat() != given) {
                notes.push(format!(
                    "{}={given} replaces the script's --{flag} {}",
                    options.flag(option),
                    own.concat()
                ));
            }
            Ok(given.parse().unwrap_or(0))
        };
        let tp = size("tp", options.tp.map(|n| n.to_string()), "tensor-parallel-size")?;
        let pp = size("pp", options.pp.map(|n| n.to_string()), "pipeline-parallel-size")?;
        let pcp = size("", None, "prefill-context-parallel-size")?;
        let given = options.instances.map(|instances| match instances {
            Instances::Exactly(number) => number.to_string(),
            Instances::Auto => "auto".into(),
        });
        let dp = size("instances", given, "data-parallel-size")?;
        let instances = options.instances.unwrap_or(Instances::Exactly(dp));
        let width = tp.saturating_mul(pp).saturating_mul(pcp);
        Ok(Sizes { shape: Shape { tp, width, instances }, pp, notes })
    }

    /// Whether `only` names this server: by model, the model's last component, or a served name.
    pub(crate) fn is_named(flags: &Flags, only: &str) -> bool {
        let served = flags.values("served-model-name").unwrap_or_default();
        let only = only.trim_end_matches('/');
        flags.model().into_iter().chain(served.iter().map(String::as_str)).any(|name| {
            name.trim_end_matches('/').eq_ignore_ascii_case(only)
                || base_name(name).eq_ignore_ascii_case(only)
        })
    }

    /// A value of `only` that names this server.
    pub(crate) fn short_name(flags: &Flags) -> Option<&str> {
        flags.value("served-model-name").or(flags.model().map(base_name))
    }

    /// The backend that the script's own flags name.
    pub(super) fn script_backend(&self) -> Option<Backend> {
        match (
            self.flags.value("data-parallel-backend"),
            self.flags.value("distributed-executor-backend"),
        ) {
            (Some("ray"), _) | (_, Some("ray")) => Some(Backend::Ray),
            (_, Some("mp")) => Some(Backend::Mp),
            _ => None,
        }
    }
}
