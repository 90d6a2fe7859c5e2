//! The options and the script's own flags, merged. An option beats a flag, and a note says so.

use crate::Result;
use crate::layout::Demand;
use crate::options::Options;
use crate::shape::{Shape, Sizes};
use crate::values::{Instances, Layout, Range};
use crate::vllm::command::{ServerCommand, Verb};
use crate::vllm::flags::Flags;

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
    pub origin: Origin,
    pub notes: Vec<String>,
}

/// Why the server runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The script calls it, and the options shape it.
    Called,
    /// The script calls it, but the `only` option leaves it out, so it runs as written.
    LeftOut,
    /// The `model` option starts it for the script, always behind the gateway.
    Managed,
}

/// Where the script expects the server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Endpoint {
    Tcp {
        host: Option<String>,
        port: u16,
    },
    Unix(String),
    /// Offline work takes no requests.
    Absent,
}

impl Request {
    /// `flags` are those of `server`, with their configuration file read.
    pub fn new(server: ServerCommand, flags: Flags, options: &Options) -> Result<Self> {
        let missed = options.only.as_deref().filter(|only| !flags.is_named(only));
        let mut options =
            if missed.is_some() { options.for_another_server()? } else { options.clone() };
        if let (Verb::Llm, Some(range)) = (server.verb, options.range()) {
            // The first instance is the script's own.
            options.instances = Some(Instances::Between(Range { min: range.min.max(1), ..range }));
        }
        let Sizes { shape, pp, mut notes } = Sizes::of(&flags, &options)?;
        if let Some(only) = missed {
            let flag = options.flag("only");
            let fix = flags.short_name().map(|name| format!("; {flag}={name} would"));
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
        let ep = options.ep || flags.expert_parallel();
        if server.verb == Verb::Llm && options.layout.replace(Layout::Replicas) == Some(Layout::Dp)
        {
            notes.push("vLLM has no data parallel in LLM(), so the instances are replicas".into());
        }
        let endpoint = match flags.value("uds") {
            _ if server.verb.is_offline() => Endpoint::Absent,
            Some(path) => Endpoint::Unix(path.into()),
            None => Endpoint::Tcp {
                host: flags.value("host").filter(|host| !host.is_empty()).map(String::from),
                port: flags.number("port")?.unwrap_or(crate::vllm::flags::DEFAULT_PORT),
            },
        };
        Ok(Self {
            shape,
            pp,
            ep,
            seed: flags.value("seed").and_then(|seed| seed.parse().ok()).unwrap_or(0),
            endpoint,
            origin: match (missed, &options.model) {
                (Some(_), _) => Origin::LeftOut,
                (None, Some(_)) => Origin::Managed,
                (None, None) => Origin::Called,
            },
            notes,
            server,
            flags,
            options,
        })
    }

    pub fn demand(&self) -> Demand<'_> {
        Demand { options: &self.options, flags: &self.flags, shape: self.shape }
    }
}
