//! GPU counts in Slurm's many spellings.

/// So many GPUs, perhaps of one type.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpus {
    pub kind: Option<String>,
    pub count: u32,
}

impl Gpus {
    /// The value of `--gpus` and its relatives: `[TYPE:]COUNT`.
    pub fn parse(text: &str) -> Option<Self> {
        let (kind, count) = match text.rsplit_once([':', '=']) {
            Some((kind, count)) => (Some(kind.to_owned()), count),
            None => (None, text),
        };
        Some(Self { kind, count: count.parse().ok()? })
    }

    /// One entry of a GRES list, such as `gres/gpu:h100:2(IDX:0-1)`, if it is of GPUs.
    pub fn from_entry(entry: &str) -> Option<Self> {
        let entry = bare(entry.split('(').next()?);
        let Some(rest) = entry.strip_prefix("gpu")?.strip_prefix([':', '=']) else {
            return (entry == "gpu").then_some(Self { kind: None, count: 1 });
        };
        Self::parse(rest).or_else(|| Some(Self { kind: Some(rest.into()), count: 1 }))
    }

    /// `[TYPE:]COUNT` for another count of the same type.
    pub fn spell(kind: Option<&str>, count: u32) -> String {
        kind.map_or(count.to_string(), |kind| format!("{kind}:{count}"))
    }
}

/// An entry without the prefix that Slurm adds when it reads one back.
pub fn bare(entry: &str) -> &str {
    entry.strip_prefix("gres:").or(entry.strip_prefix("gres/")).unwrap_or(entry)
}

/// The entries of a GRES list; commas inside parentheses separate nothing.
pub fn entries(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |c| {
        inside = (inside || c == '(') && c != ')';
        c == ',' && !inside
    })
    .filter(|entry| !entry.is_empty())
}

pub fn gpus_in(list: &str) -> Vec<Gpus> {
    entries(list).filter_map(Gpus::from_entry).collect()
}

/// How many of `gpus` are of `kind`; all of them for `None`.
pub fn total(gpus: &[Gpus], kind: Option<&str>) -> u32 {
    let of_kind = |gpus: &&Gpus| {
        kind.is_none_or(|kind| gpus.kind.as_deref().is_some_and(|k| k.eq_ignore_ascii_case(kind)))
    };
    gpus.iter().filter(of_kind).fold(0, |sum, gpus| sum.saturating_add(gpus.count))
}
