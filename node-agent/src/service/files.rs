//! The files and folders of the script's node that a server's command names.

use super::listing;
use crate::host::os::{self, env, mounts};
use crate::invocation::call::Call;
use sha2::{Digest, Sha256};
use slurm_vllm_plan::service::paths::mentions;
use slurm_vllm_plan::text;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

const ADAPTER_CONFIG: &str = "adapter_config.json";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Adapter,
    /// A container's image or bound file, which is read outside the container.
    OfTheHost,
    Other,
}

/// A file or a folder that the server reads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Source {
    pub path: PathBuf,
    pub kind: Kind,
}

impl Source {
    /// `None` if there is nothing at `path` that could be copied.
    pub fn at(path: PathBuf) -> Option<Self> {
        let is_pseudo = ["/proc", "/sys", "/dev"].iter().any(|root| path.starts_with(root))
            && !path.starts_with("/dev/shm");
        let kind = if path.join(ADAPTER_CONFIG).is_file() { Kind::Adapter } else { Kind::Other };
        (!is_pseudo && (path.is_file() || path.is_dir())).then_some(Self { path, kind })
    }

    /// The name of its copy's folder. It is the same in every job, as vLLM's compile cache goes by
    /// the model's path.
    pub fn id(&self) -> String {
        let hash = Sha256::digest(format!(
            "{:?} {}",
            self.kind == Kind::OfTheHost,
            text::from_os(&self.path)
        ));
        os::hex(&hash[..8])
    }

    pub fn copy_in(&self, root: &str) -> String {
        format!("{root}/{}/{}", self.id(), text::from_os(listing::copy_name(&self.path)))
    }
}

/// Each source with the word that names it.
#[derive(Clone, Default)]
pub struct Named {
    pub by_server: BTreeMap<String, Source>,
    pub by_container: BTreeMap<String, Source>,
    /// Folders that have to exist, though they may be empty.
    pub folders: Vec<String>,
}

impl Named {
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.by_server.values().chain(self.by_container.values())
    }
}

pub fn named_by(call: &Call) -> Named {
    let mut named = Named::default();
    for mention in mentions(&call.flags) {
        // A model may be named anywhere, as a draft model is inside JSON.
        let is_read = |source: &Source| {
            mention.takes_folder
                || source.kind == Kind::Adapter
                || source.path.is_file()
                || source.path.join("config.json").is_file()
        };
        let source = Source::at(call.host_path(&mention.path)).filter(is_read);
        named.by_server.extend(source.map(|source| (mention.path, source)));
    }

    let on_host = |word: &str| -> PathBuf { call.cwd.join(env::path(word)).components().collect() };
    let binds = call.container.iter().flat_map(|it| it.start.binds(&it.origin.env));
    let binds = Vec::from_iter(binds.map(|(source, _)| source));
    let image = call.container.as_ref().and_then(|container| container.start.image());
    for word in image.into_iter().chain(binds.iter().map(String::as_str)) {
        let file = Source::at(on_host(word)).filter(|source| source.path.is_file());
        named
            .by_container
            .extend(file.map(|file| (word.into(), Source { kind: Kind::OfTheHost, ..file })));
    }
    let temporary =
        ["TMPDIR", "VLLM_RPC_BASE_PATH"].into_iter().filter_map(|name| call.variable(name));
    let temporary = temporary.map(String::from).chain(call.host_env().get("TMPDIR").cloned());
    let folders = BTreeSet::from_iter(temporary.chain(binds));
    named.folders = folders.into_iter().filter(|word| on_host(word).is_dir()).collect();
    named
}

/// The paths inside that a copy of the server's container must have too, as no copy of ours can
/// stand in for them: its packages, and what the server names in the container's own layers.
pub fn expected_in_copies(call: &Call) -> BTreeMap<String, String> {
    let Some(container) = &call.container else { return BTreeMap::new() };
    let program = call.server.entry.iter().filter(|word| word.starts_with('/')).cloned();
    let named = mentions(&call.flags).into_iter().map(|mention| mention.path).chain(program);
    let own = named.chain(call.flags.config_path().map(String::from)).filter(|path| {
        let on_host = container.host_path(path);
        mounts::is_containers_own(&on_host) && on_host.exists()
    });
    let own = own.map(|path| (text::from_os(container.cwd.join(env::path(&path))), String::new()));
    own.chain(container.running.iter().flat_map(|it| it.installed.clone())).collect()
}
