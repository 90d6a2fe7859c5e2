//! Tells the gateway whether a server that starts now would load what the others did.

use super::copies::Copies;
use crate::invocation::call::Call;
use slurm_vllm_gateway::{Files, Version};
use slurm_vllm_model::Location;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::pin::Pin;

type Later<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The files as the script's node sees them, which the other nodes share or have copies of.
pub struct Originals {
    pub call: Call,
    pub copies: Copies,
}

impl Files for Originals {
    fn adapters(&self) -> Vec<(String, String)> {
        let modules = self.call.flags.values("lora-modules").into_iter().flatten();
        modules.filter_map(|module| name_and_path(module)).collect()
    }

    fn version<'a>(&'a self, path: Option<&'a str>) -> Later<'a, Version> {
        let (call, path) = (self.call.clone(), path.map(String::from));
        let looking = tokio::task::spawn_blocking(move || match path {
            Some(path) => version_of(&call.host_path(&path)),
            None => match crate::invocation::model::locate(&call) {
                Location::Folder(folder) => version_of(&folder),
                _ => version_of(&call.host_path(call.flags.model()?)),
            },
        });
        Box::pin(async { looking.await.ok().flatten() })
    }

    fn share<'a>(&'a self, path: Option<&'a str>) -> Later<'a, Result<Option<String>, String>> {
        Box::pin(async move {
            let paths = Vec::from_iter(path.map(String::from));
            let shared = self.copies.refresh(&paths).await.map_err(|error| format!("{error:#}"))?;
            Ok(shared.into_iter().next())
        })
    }
}

/// One value of `--lora-modules`: `NAME=PATH`, or JSON.
fn name_and_path(module: &str) -> Option<(String, String)> {
    let json: Option<serde_json::Value> = serde_json::from_str(module).ok();
    let (name, path) = match &json {
        Some(json) => json["name"].as_str().zip(json["path"].as_str())?,
        None => module.split_once('=')?,
    };
    Some((name.into(), path.into()))
}

/// Of the weights alone, since a trainer keeps its logs and checkpoints beside them.
fn version_of(path: &Path) -> Version {
    let real = path.canonicalize().ok()?;
    let weights = slurm_vllm_model::weight_files(&real).into_iter().map(|(file, _)| file);
    let mut hasher = DefaultHasher::new();
    real.hash(&mut hasher);
    // A link that has moved and moved back is another link.
    let link = path.is_symlink().then(|| path.symlink_metadata());
    let files = weights.chain(real.is_file().then(|| real.clone())).map(std::fs::metadata);
    for file in files.chain(link) {
        file.ok().map(|it| (it.len(), it.modified().ok(), it.created().ok())).hash(&mut hasher);
    }
    Some(hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn a_version_follows_the_weights_and_the_link_but_not_what_lies_beside_them() {
        let root = tempfile::tempdir().unwrap();
        let (latest, weights) = (root.path().join("latest"), root.path().join("a/m.safetensors"));
        for name in ["a", "b"] {
            fs::create_dir(root.path().join(name)).unwrap();
            fs::write(root.path().join(name).join("m.safetensors"), "1").unwrap();
        }
        assert_eq!(version_of(&latest), None);
        std::os::unix::fs::symlink("a", &latest).unwrap();
        let first = version_of(&latest);
        fs::write(latest.join("train.log"), "step 1").unwrap();
        fs::create_dir(latest.join("checkpoint-1")).unwrap();
        assert_eq!(version_of(&latest), first);

        let file = fs::File::options().write(true).open(weights).unwrap();
        file.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
        let rewritten = version_of(&latest);
        fs::remove_file(&latest).unwrap();
        std::os::unix::fs::symlink("b", &latest).unwrap();
        assert!(first != rewritten && ![first, rewritten, None].contains(&version_of(&latest)));
    }

    #[test]
    fn an_adapter_is_named_in_either_form() {
        let expected = Some(("a".into(), "/x=1".into()));
        assert_eq!(name_and_path("a=/x=1"), expected);
        assert_eq!(name_and_path(r#"{"name": "a", "path": "/x=1"}"#), expected);
    }
}
