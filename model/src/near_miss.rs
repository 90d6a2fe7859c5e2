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
        .map(|other| (distance(typed.as_bytes(), other.to_ascii_lowercase().as_bytes()), other))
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

/// Levenshtein's.
fn distance(from: &[u8], to: &[u8]) -> usize {
    let mut row: Vec<usize> = (0..=to.len()).collect();
    for (i, a) in from.iter().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, b) in to.iter().enumerate() {
            let best = (diagonal + usize::from(a != b)).min(row[j] + 1).min(row[j + 1] + 1);
            diagonal = std::mem::replace(&mut row[j + 1], best);
        }
    }
    row[to.len()]
}
