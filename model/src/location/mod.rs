//! Where vLLM will find the model that it is given.

mod hub;
mod near_miss;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::config::config_file;
use crate::weights;

/// vLLM's model argument, and what it is resolved against.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub model: &'a str,
    pub revision: Option<&'a str>,
    pub download_dir: Option<&'a str>,
    pub cwd: &'a Path,
    pub env: &'a BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// A local folder, or a cached snapshot with its configuration and all its weights.
    Folder(PathBuf),
    /// A hub id that is not wholly cached, while the hub may be used.
    Download,
    /// It cannot load: the cause and the fix. `--hf-config-path` and `--load-format dummy` can
    /// do without a configuration and without weights, which is for the caller to weigh.
    Missing(String),
    /// Object storage, GGUF, ModelScope and whatever else cannot be judged from here.
    Unknown,
}

pub fn locate(query: &Query) -> Location {
    let model = query.model;
    let redirected = query.env.get("VLLM_MODEL_REDIRECT_PATH").is_some_and(|map| !map.is_empty());
    if model.contains("://") || model.to_ascii_lowercase().ends_with(".gguf") || redirected {
        return Location::Unknown;
    }
    if model.is_empty() {
        return Location::Missing("the model's name is empty; give a folder or a hub id".into());
    }
    let path: PathBuf = query.cwd.join(model).components().collect();
    let error = match fs::metadata(&path) {
        Ok(found) if found.is_dir() => return in_folder(path),
        Ok(_) => return Location::Unknown,
        Err(error) => error,
    };
    let modelscope = query.env.get("VLLM_USE_MODELSCOPE").is_some_and(|value| hub::is_on(value));
    // `owner/name:Q4_K_M` names a GGUF file on the hub.
    let hub_gguf = model.split_once(':').is_some_and(|(id, _)| hub::is_valid_id(id));
    if hub_gguf || (modelscope && !model.starts_with(['/', '.'])) {
        Location::Unknown
    } else if hub::is_valid_id(model) {
        on_hub(query, &path)
    } else {
        absent(model, &path, &error)
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Location {
    match error.kind() {
        ErrorKind::PermissionDenied => Location::Missing(format!(
            "you may not read {}; ask its owner for access to it and to the folders above it",
            path.display()
        )),
        // A file server's trouble may have passed when the job starts.
        _ => Location::Unknown,
    }
}

fn absent(model: &str, path: &Path, error: &io::Error) -> Location {
    if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
        return unreadable(path, error);
    }
    let cause = if model.starts_with(['/', '.']) {
        format!("the model folder {} does not exist", path.display())
    } else {
        format!("the model {model:?} is neither a folder here nor a valid hub id (owner/name)")
    };
    let fix = match near_miss::sibling(path) {
        Some(guess) => format!("did you mean {}?", guess.display()),
        None if model.starts_with(['~', '$']) => {
            "vLLM expands neither ~ nor variables, so write the whole path".into()
        }
        None if path.is_symlink() => "mend the link, which leads nowhere".into(),
        None => "check its spelling, and that its file system is mounted here".into(),
    };
    Location::Missing(format!("{cause}; {fix}"))
}

fn in_folder(folder: PathBuf) -> Location {
    if let Some(config) = config_file(&folder) {
        return match config.is_file().then(|| File::open(&config)) {
            Some(Err(error)) => unreadable(&config, &error),
            _ => Location::Folder(folder),
        };
    }
    if let Err(error) = fs::metadata(folder.join("config.json"))
        && error.kind() != ErrorKind::NotFound
    {
        return unreadable(&folder, &error);
    }
    let names = weights::names_in(&folder);
    if names.iter().any(|name| name.ends_with(".gguf")) {
        return Location::Unknown;
    }
    let inner = [folder.join("snapshots"), folder.clone()]
        .iter()
        .flat_map(|parent| weights::names_in(parent).into_iter().take(64).map(|n| parent.join(n)))
        .filter(|inner| config_file(inner).is_some())
        .max();
    let fix = match inner {
        Some(inner) => format!("did you mean {}?", inner.display()),
        None if folder.join("config.json").is_symlink() => {
            "that name is a link that leads nowhere, so copy the model again with cp -L".into()
        }
        None if folder.join("adapter_config.json").exists() => {
            "it is an adapter, so serve its base model and give this to --lora-modules".into()
        }
        None => "give the folder that holds the model's configuration and weights".into(),
    };
    Location::Missing(format!("the model folder {} has no config.json; {fix}", folder.display()))
}

fn on_hub(query: &Query, as_path: &Path) -> Location {
    let (id, revision) = (query.model, query.revision.unwrap_or("main"));
    let cache = hub::cache(query);
    let weight_cache = query.download_dir.map_or(cache.clone(), |dir| hub::expand(dir, query));
    let snapshot_in = |cache: &Option<PathBuf>| hub::snapshot(cache.as_ref()?, id, revision);

    let snapshot = snapshot_in(&weight_cache);
    let found = snapshot.as_deref().map(weights::survey).unwrap_or_default();
    if let Some(folder) = snapshot.filter(|folder| config_file(folder).is_some())
        && found.is_complete()
    {
        return Location::Folder(folder);
    }
    let Some(switch) = hub::offline_variable(query) else { return Location::Download };
    let configured = snapshot_in(&cache).is_some_and(|folder| config_file(&folder).is_some());
    let Some(cache) = cache else { return Location::Unknown };
    let download = match query.revision {
        Some(revision) => format!("`hf download {id} --revision {revision}`"),
        None => format!("`hf download {id}`"),
    };
    let fix = format!("run {download} where the hub can be reached, or unset {switch}");
    if configured {
        // Offline, releases differ on --download-dir; and dummy weights need no files at all.
        if query.download_dir.is_some() || found.absent == 0 {
            return Location::Unknown;
        }
        return Location::Missing(format!(
            "the cache {} lacks {} of the weight files of {id}, and {switch} is set; {fix}",
            cache.display(),
            found.absent
        ));
    }
    let cached = weights::names_in(&cache).into_iter().filter_map(|name| hub::id_of_folder(&name));
    let guess = near_miss::closest(id, cached)
        .or_else(|| Some(near_miss::sibling(as_path)?.display().to_string()));
    Location::Missing(format!(
        "the model {id}{} is not in the cache {}, and {switch} is set; {}",
        query.revision.map(|revision| format!(" at {revision}")).unwrap_or_default(),
        cache.display(),
        guess.map_or(fix, |guess| format!("did you mean {guess}?"))
    ))
}
