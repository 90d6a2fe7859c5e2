//! The files and folders of the script's node that a server's command names.

use super::listing;
use crate::host::os::{self, env};
use crate::invocation::call::Call;
use sha2::{Digest, Sha256};
use slurm_vllm_plan::runtime::{container_options, container_parts};
use slurm_vllm_plan::service::paths::mentions;
use slurm_vllm_plan::text;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const ADAPTER_CONFIG: &str = "adapter_config.json";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Adapter,
    /// A container's image or file of variables, which is read outside the container.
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

    let runner = &call.server.runner;
    let on_host = |word: &str| -> PathBuf { call.cwd.join(env::path(word)).components().collect() };
    let binds = Vec::from_iter(call.binds().into_iter().map(|(source, _)| source));
    let image = container_parts(runner).map(|(_, image)| runner[image].as_str());
    let words = container_options(runner, &["--env-file"]).into_iter().chain(image);
    for word in words.chain(binds.iter().map(String::as_str)) {
        let file = Source::at(on_host(word)).filter(|source| source.path.is_file());
        named
            .by_container
            .extend(file.map(|file| (word.into(), Source { kind: Kind::OfTheHost, ..file })));
    }
    let temporary =
        ["TMPDIR", "VLLM_RPC_BASE_PATH"].into_iter().filter_map(|name| call.variable(name));
    let folders = temporary.map(String::from).chain(binds);
    named.folders = folders.filter(|word| on_host(word).is_dir()).collect();
    named
}

/// The path by which a server in a container reaches a file of the host, if a bind leads to it.
pub fn in_container(call: &Call, file: &Path) -> Option<PathBuf> {
    let through = |(source, target): (String, String)| {
        let rest = file.strip_prefix(call.cwd.join(env::path(&source))).ok()?;
        Some(env::path(&target).join(rest).components().collect::<PathBuf>())
    };
    let mut paths = call.binds().into_iter().filter_map(through);
    paths.find(|path| call.host_path(&text::from_os(path)) == file)
}
