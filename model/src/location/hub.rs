//! The hub client's cache, found as that client finds it.

use std::path::{Path, PathBuf};

use crate::json;
use crate::location::Query;

pub fn is_on(value: &str) -> bool {
    ["1", "on", "yes", "true"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// The variable that switches the hub off, if one does.
pub fn offline_variable(query: &Query) -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| query.env.get(*name).is_some_and(|value| !value.is_empty()))
        .filter(|name| is_on(&query.env[*name]))
}

pub fn is_valid_id(id: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_name = |name: &str| {
        name.len() <= 96
            && name.starts_with(is_word)
            && name.ends_with(is_word)
            && name.chars().all(|c| is_word(c) || c == '-' || c == '.')
    };
    id.splitn(2, '/').all(is_name)
        && !id.contains("--")
        && !id.contains("..")
        && !id.ends_with(".git")
}

/// None when it depends on a home folder that the environment does not name.
pub fn cache(query: &Query) -> Option<PathBuf> {
    let places = [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ];
    let (root, below) =
        places.iter().find_map(|(name, below)| Some((query.env.get(*name)?, below)))?;
    Some(expand(root, query)?.join(below))
}

/// Expands `~`, `$NAME` and `${NAME}`; as in Python, an unset name stays as it is.
pub fn expand(path: &str, query: &Query) -> Option<PathBuf> {
    let path = match path.strip_prefix('~') {
        None => path.to_owned(),
        Some(rest) if rest.is_empty() || rest.starts_with('/') => {
            format!("{}{rest}", query.env.get("HOME")?)
        }
        Some(_) => return None,
    };
    let mut pieces = path.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let (name, rest) = piece
            .strip_prefix('{')
            .and_then(|braced| braced.split_once('}'))
            .unwrap_or(piece.split_at(end.unwrap_or(piece.len())));
        match query.env.get(name) {
            Some(value) => expanded.extend([value, rest]),
            None => expanded.extend(["$", piece]),
        }
    }
    Some(query.cwd.join(expanded))
}

pub fn folder_name(id: &str) -> String {
    format!("models--{}", id.replace('/', "--"))
}

pub fn id_of_folder(name: &str) -> Option<String> {
    Some(name.strip_prefix("models--")?.replace("--", "/"))
}

/// The cached folder of a branch, tag or commit.
pub fn snapshot(cache: &Path, id: &str, revision: &str) -> Option<PathBuf> {
    let is_commit = |text: &str| text.len() == 40 && text.bytes().all(|c| c.is_ascii_hexdigit());
    let repository = cache.join(folder_name(id));
    let commit = if is_commit(revision) {
        revision.to_owned()
    } else {
        json::read_text(&repository.join("refs").join(revision), 256).ok()?
    };
    Some(repository.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
}
