//! The words after the plugin's path in `plugstack.conf`.

use std::path::{Path, PathBuf};

pub struct Settings {
    words: Vec<String>,
}

impl Settings {
    pub fn new(words: Vec<String>) -> Self {
        Self { words }
    }

    fn value(&self, key: &str) -> Option<&str> {
        self.words.iter().rev().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn config(&self) -> Option<&str> {
        self.value("config")
    }

    /// The `slurm-vllm` program: `agent=`, else the one beside the plugin or in its prefix.
    pub fn agent(&self) -> Result<PathBuf, String> {
        let known = |word: &&String| word.starts_with("agent=") || word.starts_with("config=");
        if let Some(word) = self.words.iter().find(|word| !known(word)) {
            return Err(format!(
                "plugstack.conf has '{word}', but the plugin knows only agent= and config=; ask an administrator to correct it"
            ));
        }
        let candidates: Vec<PathBuf> = match self.value("agent") {
            Some(path) => vec![path.into()],
            None => slurm_vllm_plan::names::program_places(
                &crate::spank::plugin_path().unwrap_or_default(),
            ),
        };
        let usable = |path: &&PathBuf| path.is_absolute() && path.is_file();
        candidates.iter().find(usable).cloned().ok_or_else(|| {
            format!(
                "{} is missing on this host; ask an administrator to install it, or to name its absolute path with agent= in plugstack.conf",
                candidates.first().map_or(Path::new("slurm-vllm"), PathBuf::as_path).display()
            )
        })
    }
}
