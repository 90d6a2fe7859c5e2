//! Guesses what a mistyped name was meant to be.

use std::path::{Path, PathBuf};

use crate::weights::names_in;

/// The candidate that is a few slips away from `name`, ignoring case.
pub fn closest(name: &str, candidates: impl IntoIterator<Item = String>) -> Option<String> {
    let typed = name.to_ascii_lowercase();
    let slips = (typed.len() / 2).min(2);
    candidates
        .into_iter()
        .filter(|other| other != name && other.len().abs_diff(name.len()) <= slips)
        .map(|other| (strsim::levenshtein(&typed, &other.to_ascii_lowercase()), other))
        .filter(|(distance, _)| *distance <= slips)
        .min()
        .map(|(_, other)| other)
}

/// A path that exists, and differs from `path` by a near miss in its first absent component.
pub fn sibling(path: &Path) -> Option<PathBuf> {
    let absent = path.ancestors().take_while(|part| !part.exists()).last()?;
    let parent = absent.parent()?;
    let mut guess = parent.join(closest(absent.file_name()?.to_str()?, names_in(parent))?);
    guess.extend(path.strip_prefix(absent).ok()?);
    guess.exists().then_some(guess)
}
