//! The site's settings: one TOML file, read only for jobs that use our options.

use crate::host::os;
use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Deserializer, de::Error};
use slurm_vllm_plan::network::Iface;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::sizing::Policy;
use slurm_vllm_plan::values::{self, Layout};
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const DEFAULT_PATH: &str = "/etc/slurm-vllm/site.toml";
const FORMAT: i64 = 1;
const MAX_BYTES: u64 = 256 * 1024;
/// The first of these that has ports outside the node's ephemeral range is used. The first is
/// above Ray's default worker ports; the last is below those that Slurm and scripts tend to use.
const DEFAULT_PORTS: [RangeInclusive<u16>; 3] = [20_000..=29_999, 61_000..=65_535, 3_100..=4_999];
/// Ray's sockets lie three folders below it, and a socket's path is limited to 107 bytes.
const MAX_TMP: usize = 14;
/// A setting added at the end of a file may land in `[env]`, where it would pass for a variable.
const KEYS: [&str; 13] = [
    "format",
    "sizing",
    "max_added_nodes",
    "max_extra_jobs",
    "outside_jobs",
    "iface",
    "ports",
    "tmp_dir",
    "scratch_dir",
    "cache_dir",
    "command",
    "layout",
    "silence_timeout",
];

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "snake_case")]
pub struct Site {
    #[serde(deserialize_with = "format")]
    format: Option<i64>,
    #[serde(deserialize_with = "sizing")]
    sizing: Sizing,
    max_added_nodes: Option<u32>,
    pub max_extra_jobs: Option<u32>,
    /// Whether a service's home may be outside any job.
    pub outside_jobs: Option<bool>,
    #[serde(deserialize_with = "iface")]
    iface: Option<Iface>,
    #[serde(deserialize_with = "ports")]
    ports: Option<RangeInclusive<u16>>,
    #[serde(deserialize_with = "short_folder")]
    tmp_dir: Option<PathBuf>,
    /// Node-local storage with room for a model.
    #[serde(deserialize_with = "folder")]
    pub scratch_dir: Option<PathBuf>,
    /// Shared storage in which each user gets a folder for compile caches.
    #[serde(deserialize_with = "folder")]
    pub cache_dir: Option<PathBuf>,
    #[serde(deserialize_with = "words")]
    command: Option<Vec<String>>,
    #[serde(deserialize_with = "layout")]
    pub layout: Option<Layout>,
    #[serde(deserialize_with = "limit")]
    silence_timeout: Option<Duration>,
    #[serde(deserialize_with = "variables")]
    pub env: BTreeMap<String, String>,
    pub partitions: BTreeMap<String, PartitionSettings>,
}

/// What happens to a job that is too small for its options.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Sizing {
    /// It gets what it lacks.
    #[default]
    Raise,
    /// It is refused, with the flags that would do.
    Check,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PartitionSettings {
    /// The most GPUs a node that sizing asks for.
    pub gpus: Option<std::num::NonZeroU32>,
    #[serde(deserialize_with = "memory")]
    pub gpu_memory: Option<u64>,
}

impl Site {
    pub fn path() -> Option<PathBuf> {
        let default = Path::new(DEFAULT_PATH);
        os::env::get(names::CONFIG)
            .map(|path| os::env::path(&path))
            .or(default.exists().then(|| default.into()))
    }

    pub fn load() -> Result<Self> {
        let Some(path) = Self::path() else {
            return Ok(Self::default());
        };
        Self::read(&path).with_context(|| {
            format!(
                "ask an administrator to correct the site settings (UTF-8 TOML) in {}",
                path.display()
            )
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&text::from_bytes(&os::read_limited(path, MAX_BYTES)?))
    }

    fn parse(text: &str) -> Result<Self> {
        let located = |error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or("");
            anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message())
        };
        // A later format may have keys that this release lacks; the format is the better message.
        #[derive(Deserialize)]
        struct Header {
            #[serde(default, deserialize_with = "format")]
            format: Option<i64>,
        }
        let header: Header = toml::from_str(text).map_err(located)?;
        let site: Self = toml::from_str(text).map_err(located)?;
        header.format.and(site.format).context("line 1: `format = 1` is missing; put it first")?;
        Ok(site)
    }

    pub fn policy(&self) -> Policy {
        Policy {
            check_only: self.sizing == Sizing::Check,
            max_added_nodes: self.max_added_nodes,
            layout: self.layout,
        }
    }

    /// Refuses a range that needs extra jobs, where there may be none.
    pub fn check_range(&self, options: &Options) -> Result<()> {
        let range = options.range().filter(|range| range.max > range.min);
        if let (Some(range), Some(0)) = (range, self.max_extra_jobs) {
            let flag = options.flag("instances");
            bail!("this site allows no extra jobs; give one number, such as {flag}={}", range.max);
        }
        Ok(())
    }

    pub fn ports(&self) -> RangeInclusive<u16> {
        self.ports.clone().unwrap_or_else(|| default_ports(os::net::ephemeral_ports()))
    }

    /// `None` unless the site has chosen them, perhaps because its firewall closes the others.
    pub fn chosen_ports(&self) -> Option<RangeInclusive<u16>> {
        self.ports.clone()
    }

    pub fn tmp_dir(&self) -> &Path {
        self.tmp_dir.as_deref().unwrap_or(Path::new("/tmp"))
    }

    /// Fills in the options that the user left to the site.
    pub fn complete(&self, options: &mut Options) {
        options.iface = options.iface.take().or(self.iface.clone());
        options.command = options.command.take().or(self.command.clone());
        options.silence_timeout = options.silence_timeout.or(self.silence_timeout);
    }
}

fn default_ports(ephemeral: RangeInclusive<u16>) -> RangeInclusive<u16> {
    let outside = DEFAULT_PORTS.into_iter().flat_map(|ports| {
        let below = *ports.start()..=(*ports.end()).min(ephemeral.start().saturating_sub(1));
        [below, (*ports.start()).max(ephemeral.end().saturating_add(1))..=*ports.end()]
    });
    outside.into_iter().find(|ports| ports.len() >= 1000).unwrap_or(DEFAULT_PORTS[0].clone())
}

/// Reads a string and checks it here, so that an error carries its line.
fn checked<'de, D: Deserializer<'de>, T, E: std::fmt::Display>(
    from: D,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let text = String::deserialize(from)?;
    parse(text.trim()).map(Some).map_err(|advice| {
        D::Error::custom(format!("{} will not do: {advice}", text::quoted(&text)))
    })
}

fn format<'de, D: Deserializer<'de>>(from: D) -> Result<Option<i64>, D::Error> {
    match i64::deserialize(from)? {
        FORMAT => Ok(Some(FORMAT)),
        other => Err(D::Error::custom(format!(
            "this release reads format {FORMAT}, not {other}; upgrade slurm-vllm"
        ))),
    }
}

fn sizing<'de, D: Deserializer<'de>>(from: D) -> Result<Sizing, D::Error> {
    let sizing = checked(from, |text| match text.to_ascii_lowercase().as_str() {
        "raise" => Ok(Sizing::Raise),
        "check" => Ok(Sizing::Check),
        _ => Err("give raise or check"),
    })?;
    Ok(sizing.unwrap_or_default())
}

fn iface<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Iface>, D::Error> {
    checked(from, |text| match text {
        "" => Err("name an interface or a network, or leave the key out".into()),
        _ => Iface::parse(text).map_err(|advice| advice.to_string()),
    })
}

fn layout<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Layout>, D::Error> {
    checked(from, values::layout)
}

fn limit<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    checked(from, values::limit)
}

fn memory<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    checked(from, slurm_vllm_model::parse_memory)
}

fn words<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(checked(from, values::words)?.filter(|words| !words.is_empty()))
}

fn ports<'de, D: Deserializer<'de>>(from: D) -> Result<Option<RangeInclusive<u16>>, D::Error> {
    checked(from, |text| {
        let bound = |text: &str| text.trim().parse::<u16>().ok();
        match text.split_once('-').map(|(first, last)| (bound(first), bound(last))) {
            Some((Some(first @ 1024..), Some(last))) if last.saturating_sub(first) >= 99 => {
                Ok(first..=last)
            }
            _ => Err("give at least 100 ports from 1024 up, such as \"20000-29999\""),
        }
    })
}

/// `NCCL_IB_DISABLE = 1` is what people write, so a whole number counts as its digits.
fn variables<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    #[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
    struct Name(#[serde(deserialize_with = "variable_name")] Option<String>);
    #[derive(Deserialize)]
    struct Value(#[serde(deserialize_with = "variable_value")] String);
    let variables = BTreeMap::<Name, Value>::deserialize(from)?;
    Ok(variables.into_iter().filter_map(|(name, value)| Some((name.0?, value.0))).collect())
}

fn variable_name<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    checked(from, |name| {
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            Err("a variable's name has only letters, digits and _")
        } else if KEYS.contains(&name) {
            Err("it is a setting, so it must stand above the first [section]")
        } else {
            Ok(name.to_owned())
        }
    })
}

fn variable_value<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written {
        Text(String),
        Number(i64),
    }
    match Written::deserialize(from) {
        Ok(Written::Text(text)) if !text.contains('\0') => Ok(text),
        Ok(Written::Number(number)) => Ok(number.to_string()),
        _ => Err(D::Error::custom("give the variable a whole number, or text in quotes")),
    }
}

fn absolute(text: &str) -> Result<PathBuf, String> {
    Some(PathBuf::from(text))
        .filter(|path| path.is_absolute())
        .ok_or("give an absolute path".into())
}

fn folder<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    checked(from, absolute)
}

fn short_folder<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    checked(from, |text| {
        match text.trim_end_matches('/').len() <= MAX_TMP && !text.contains([' ', ':', ',']) {
            true => absolute(text),
            false => Err(format!(
                "give a path of at most {MAX_TMP} bytes with no space, colon or comma, as it holds sockets"
            )),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn error(text: &str) -> String {
        Site::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn reads_a_file_saved_on_windows() {
        let text = "\u{feff}format = 1\r\nsizing = \"Check\"\r\nports = \"21000 - 22000\"\r\n[partitions.gpu]\r\ngpu_memory = \"80 GB\"\r\n";
        let site = Site::parse(text).unwrap();
        assert!(site.policy().check_only);
        assert_eq!(site.ports(), 21_000..=22_000);
        assert_eq!(site.partitions["gpu"].gpu_memory, Some(80 << 30));
    }

    #[test]
    fn a_comment_may_hold_any_bytes_but_utf_16_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (bytes, opens) in [(&b"format = 1 # caf\xe9\n"[..], true), (b"\xff\xfef\0o\0", false)] {
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(Site::read(file.path()).is_ok(), opens);
        }
    }

    #[test]
    fn the_default_ports_avoid_the_ephemeral_ones_where_they_can() {
        assert_eq!(default_ports(32_768..=60_999), 20_000..=29_999);
        assert_eq!(default_ports(25_000..=65_000), 20_000..=24_999);
        assert_eq!(default_ports(10_000..=60_999), 61_000..=65_535);
        assert_eq!(default_ports(9_000..=65_000), 3_100..=4_999);
        assert_eq!(default_ports(1_024..=65_535), 20_000..=29_999);
    }

    /// Never edit this fixture: sites have such files.
    #[test]
    fn reads_format_1() {
        let site = Site::parse(include_str!("../../tests/site-format-1.toml")).unwrap();
        let (policy, mut options) = (site.policy(), Options::default());
        site.complete(&mut options);
        assert!(policy.check_only);
        assert_eq!((policy.max_added_nodes, policy.layout), (Some(15), Some(Layout::Replicas)));
        assert_eq!(options.iface.unwrap().to_string(), "10.1.0.0/16");
        assert_eq!(options.command.unwrap(), ["apptainer", "exec", "/my images/v.sif", "vllm"]);
        assert_eq!((site.ports(), site.tmp_dir()), (21_000..=21_999, Path::new("/local")));
        assert_eq!(site.scratch_dir, Some("/nvme".into()));
        assert_eq!(site.cache_dir, Some("/shared/cache".into()));
        assert_eq!([&site.env["NCCL_IB_HCA"], &site.env["NCCL_CROSS_NIC"]], ["mlx5", "1"]);
        let h100 = &site.partitions["h100"];
        assert_eq!((h100.gpus.map(u32::from), h100.gpu_memory), (Some(4), Some(80 << 30)));
    }

    #[test]
    fn the_silence_timeout_holds_unless_the_user_gives_one() {
        let completed = |setting: &str, given: &str| {
            let site = Site::parse(&format!("format = 1\n{setting}")).unwrap();
            let mut options = Options::decode(given).unwrap();
            site.complete(&mut options);
            options.silence_timeout
        };
        let (minutes, off) = ("silence_timeout = '2m'", "silence_timeout = 'Off'");
        assert_eq!(completed("", ""), None);
        assert_eq!(completed(minutes, ""), Some(Duration::from_secs(120)));
        assert_eq!(completed(off, ""), Some(values::NEVER));
        assert_eq!(completed(off, "silence-timeout=5s"), Some(Duration::from_secs(5)));
        assert!(error("format = 1\nsilence_timeout = 'soon'").starts_with("line 2: 'soon'"));
    }

    #[test]
    fn the_sample_changes_nothing_and_shows_every_key() {
        let sample = include_str!("../../../packaging/site.toml");
        let unchanged = Site { format: Some(FORMAT), ..Site::default() };
        assert_eq!(format!("{:?}", Site::parse(sample).unwrap()), format!("{unchanged:?}"));
        let lines = sample.lines().filter(|line| !line.starts_with("# "));
        let all: Vec<&str> = lines.map(|line| line.trim_start_matches('#')).collect();
        let shown = format!("{:?}", Site::parse(&all.join("\n")).unwrap());
        assert!(!shown.contains("None") && !shown.contains("{}"), "{shown}");
        assert!(KEYS.iter().all(|key| all.iter().any(|line| line.starts_with(key))));
    }

    #[test]
    fn errors_name_their_line() {
        assert!(
            error("format = 1\n\nsizeing = \"check\"\n")
                .starts_with("line 3: unknown field `sizeing`")
        );
        assert!(error("format = 1\nports = \"9-10\"\n").starts_with("line 2: '9-10' will not do"));
        assert!(error("format = 1\n[env]\nA = 1\nB = true\n").starts_with("line 4: "));
        assert!(error("format = 1\n[env]\nA = 1\n\"B=\" = 1\n").starts_with("line 4: "));
        assert!(error("format = 1\n[env]\nsizing = \"check\"\n").contains("above the first"));
        assert!(error("format = 1\niface = \" \"\n").starts_with("line 2: "));
        assert!(error("later_key = 1\nformat = 2\n").contains("reads format 1, not 2"));
        assert!(error("sizing = \"check\"\n").contains("`format = 1` is missing"));
    }

    proptest! {
        #![proptest_config(crate::host::seeded())]
        #[test]
        fn any_value_is_read_or_refused_with_its_line(
            key in "(sizing|iface|ports|tmp_dir|scratch_dir|command|layout)",
            value in "[ -!#-\\[\\]-~é]{0,20}",
        ) {
            if let Err(error) = Site::parse(&format!("format = 1\n{key} = \"{value}\"\n")) {
                prop_assert!(error.to_string().starts_with("line 2: "), "{error}");
            }
        }
    }
}
