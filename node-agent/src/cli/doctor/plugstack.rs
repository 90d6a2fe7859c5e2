//! Finds the plugin's line in `plugstack.conf`, without asking the controller where it can.

use crate::host::os::{self, env};
use crate::host::slurm;
use anyhow::{Context, Result};
use slurm_vllm_plan::{names, text};
use std::path::{Path, PathBuf};

const MAX_BYTES: u64 = 16 << 20;
const MAX_INCLUDE_DEPTH: u32 = 8;

#[derive(Debug, PartialEq)]
pub struct Line {
    pub file: PathBuf,
    pub required: bool,
    pub plugin: PathBuf,
    pub words: Vec<String>,
}

impl Line {
    pub fn value(&self, key: &str) -> Option<PathBuf> {
        let mut words = self.words.iter().rev();
        words.find_map(|word| word.strip_prefix(key)?.strip_prefix('=')).map(env::path)
    }

    /// The program that the plugin runs: `agent=`, else the one beside it or in its prefix.
    pub fn agent(&self) -> Option<PathBuf> {
        let mut near = names::program_places(&self.plugin).into_iter();
        self.value("agent").or_else(|| near.find(|path| path.is_absolute() && path.is_file()))
    }
}

fn read(path: &Path) -> Option<String> {
    os::read_limited(path, MAX_BYTES).ok().map(|bytes| text::from_bytes(&bytes))
}

/// A value from `slurm.conf`, or from `scontrol show config`.
fn setting(config: &str, key: &str) -> Option<PathBuf> {
    let value = config.lines().rev().find_map(|line| {
        let (name, value) = line.split('#').next()?.split_once('=')?;
        name.trim().eq_ignore_ascii_case(key).then(|| value.trim().trim_matches('"'))
    });
    value.filter(|value| *value != "(null)").map(env::path)
}

/// The file that Slurm reads, and the plugin's lines in it and in what it includes.
pub fn find() -> Result<(PathBuf, Vec<Line>)> {
    let places = ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"].map(PathBuf::from);
    let named = env::get("SLURM_CONF").map(|path| env::path(&path));
    let mut local = named.into_iter().chain(places).find_map(|path| Some((read(&path)?, path)));
    // The setting may be in an included file, which the controller has read.
    local.take_if(|(config, path)| {
        setting(config, "PlugStackConfig").is_none()
            && !path.with_file_name("plugstack.conf").exists()
            && config.lines().any(|line| line.to_ascii_lowercase().starts_with("include"))
    });
    let (config, path) = match local {
        Some(found) => found,
        None => {
            let config = slurm::query("scontrol", &["show", "config"])?.answer()?;
            let path = setting(&config, "SLURM_CONF").context("scontrol names no slurm.conf")?;
            (config, path)
        }
    };
    let folder = path.parent().unwrap_or(Path::new("/"));
    let file = folder.join(setting(&config, "PlugStackConfig").unwrap_or("plugstack.conf".into()));
    let mut lines = lines_in(&file, MAX_INCLUDE_DEPTH);
    let plugin_dirs = setting(&config, "PluginDir").map(text::from_os).unwrap_or_default();
    for line in &mut lines {
        let mut places = plugin_dirs.split(':').map(|folder| env::path(folder).join(&line.plugin));
        if let Some(found) = places.find(|path| path.is_absolute() && path.exists()) {
            line.plugin = found;
        }
    }
    Ok((file, lines))
}

fn lines_in(file: &Path, depth: u32) -> Vec<Line> {
    let mut found = Vec::new();
    for line in read(file).unwrap_or_default().lines() {
        let words: Vec<&str> = line.split('#').next().unwrap_or("").split_whitespace().collect();
        match words[..] {
            ["include", pattern, ..] if depth > 0 => {
                let pattern = text::from_os(file.with_file_name("").join(pattern));
                let files = glob::glob(&pattern).into_iter().flatten().flatten();
                found.extend(files.flat_map(|file| lines_in(&file, depth - 1)));
            }
            [kind @ ("optional" | "required"), plugin, ..] if plugin.contains("spank_vllm") => {
                found.push(Line {
                    file: file.into(),
                    required: kind == "required",
                    plugin: env::path(plugin),
                    words: words[2..].iter().map(|word| word.to_string()).collect(),
                });
            }
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_includes_and_skips_comments() {
        let folder = tempfile::tempdir().unwrap();
        let (top, inner) = (folder.path().join("top"), folder.path().join("10-vllm.conf"));
        std::fs::write(&top, "#optional /old/spank_vllm.so\ninclude *.conf\nrequired /x.so\n")
            .unwrap();
        std::fs::write(&inner, "optional\t/a/spank_vllm.so agent=/b # config=/c\n").unwrap();
        let [line] = &lines_in(&top, 8)[..] else { panic!() };
        assert_eq!((&line.file, line.required), (&inner, false));
        assert_eq!((line.agent(), line.value("config")), (Some("/b".into()), None));
    }
}
