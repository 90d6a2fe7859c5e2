//! Slurm's host lists, expanded in Slurm's own order, on which ranks depend.

use crate::text::quoted;
use crate::{Result, refuse};

pub const MAX_HOSTS: usize = 65_536;
const MAX_NAME: usize = 255;

/// `gpu[01-02,07],login` → `gpu01`, `gpu02`, `gpu07`, `login`.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    let mut inside = false;
    let separator = |c: char| {
        inside = (inside || c == '[') && c != ']';
        !inside && (c == ',' || c.is_whitespace())
    };
    for pattern in list.split(separator).filter(|pattern| !pattern.is_empty()) {
        match expand_pattern(pattern, MAX_HOSTS - hosts.len()) {
            Some(names) => hosts.extend(names),
            None => refuse!("{} is not a list of at most {MAX_HOSTS} hosts", quoted(list)),
        }
    }
    Ok(hosts)
}

fn expand_pattern(pattern: &str, room: usize) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((prefix, tail)) = rest.split_once('[') {
        let (ranges, tail) = tail.split_once(']')?;
        let numbers = numbers(ranges, room / names.len())?;
        if prefix.contains(']') || names[0].len() + prefix.len() > MAX_NAME {
            return None;
        }
        let join = |name: &String, number: &String| format!("{name}{prefix}{number}");
        // In Slurm the last range varies fastest, and then the others from the left.
        names = if tail.contains('[') {
            numbers.iter().flat_map(|number| names.iter().map(|name| join(name, number))).collect()
        } else {
            names.iter().flat_map(|name| numbers.iter().map(|number| join(name, number))).collect()
        };
        rest = tail;
    }
    if rest.contains(']') || rest.len() > MAX_NAME || names.len() > room {
        return None;
    }
    Some(names.into_iter().map(|name| name + rest).collect())
}

fn numbers(ranges: &str, room: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        if width > 10 || last.checked_sub(first)? as usize >= room - numbers.len() {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// Per-node counts as Slurm writes them: `4(x2),1` → 4, 4, 1.
pub fn expand_counts(list: &str) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for entry in list.split(',') {
        let (count, times) = entry.trim_end_matches(')').split_once("(x").unwrap_or((entry, "1"));
        let times = times.parse().ok().filter(|times| *times <= MAX_HOSTS - counts.len())?;
        counts.extend(std::iter::repeat_n(count.parse::<u32>().ok()?, times));
    }
    Some(counts)
}
