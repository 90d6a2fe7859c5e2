//! The values that options take, read the way people write them.

use crate::{Result, refuse};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;

/// No size or count may be larger.
pub const MAX_COUNT: u32 = 65_536;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Instances {
    Exactly(u32),
    /// As many as fit.
    Auto,
    /// The least are in the script's own job, and the others in extra jobs.
    Between(Range),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub min: u32,
    pub max: u32,
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.min, self.max)
    }
}

impl fmt::Display for Instances {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exactly(number) => write!(f, "{number}"),
            Self::Auto => f.write_str("auto"),
            Self::Between(range) => range.fmt(f),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Dp,
    Replicas,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Ray,
    Mp,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Dp => "dp",
            Self::Replicas => "replicas",
        })
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Ray => "ray",
            Self::Mp => "mp",
        })
    }
}

pub fn whole_number(text: &str, least: u32, most: u32) -> Result<u32> {
    match text.parse() {
        Ok(number) if (least..=most).contains(&number) => Ok(number),
        _ => refuse!("give a whole number from {least} to {most}"),
    }
}

pub fn instances(text: &str) -> Result<Instances> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(Instances::Auto);
    }
    if text.find(DASHES).is_some_and(|at| at > 0) {
        return match range(text)? {
            Range { max: 0, .. } => refuse!("the most must be 1 or more"),
            range => Ok(Instances::Between(range)),
        };
    }
    match whole_number(text, 1, MAX_COUNT) {
        Ok(number) => Ok(Instances::Exactly(number)),
        Err(advice) => refuse!("{advice}, a range such as 0-4, or auto"),
    }
}

/// Text that is pasted from a page may have the second.
const DASHES: [char; 2] = ['-', '–'];

/// `MIN-MAX`, or one number for both.
pub fn range(text: &str) -> Result<Range> {
    let (min, max) = text.split_once(DASHES).unwrap_or((text, text));
    match [min, max].map(|number| whole_number(number.trim(), 0, MAX_COUNT)) {
        [Ok(min), Ok(max)] if min <= max => Ok(Range { min, max }),
        [Ok(min), Ok(max)] => refuse!("write the range as {max}-{min}"),
        _ => refuse!("give a number or a range of them, such as 4 or 0-4, up to {MAX_COUNT}"),
    }
}

pub const MAX_NAME: usize = 48;

pub fn is_in_a_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

/// A service's name, which is a part of the names of its files.
pub fn name(text: &str) -> Result<String> {
    if !(1..=MAX_NAME).contains(&text.len()) || !text.chars().all(is_in_a_name) {
        refuse!("give up to {MAX_NAME} letters, digits, dots and dashes");
    }
    Ok(text.into())
}

pub fn layout(text: &str) -> Result<Layout> {
    match text.to_ascii_lowercase().as_str() {
        "dp" => Ok(Layout::Dp),
        "replicas" | "replica" => Ok(Layout::Replicas),
        _ => refuse!("give dp or replicas"),
    }
}

/// `None` is `auto`.
pub fn backend(text: &str) -> Result<Option<Backend>> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(None),
        "ray" => Ok(Some(Backend::Ray)),
        "mp" => Ok(Some(Backend::Mp)),
        _ => refuse!("give auto, ray or mp"),
    }
}

pub fn words(text: &str) -> Result<Vec<String>> {
    match shell_words::split(text) {
        Ok(words) => Ok(words),
        Err(_) => refuse!("a quote is not closed; write the words as a shell would read them"),
    }
}

/// `90s`, `1h30m`, `1.5 hours`, or Slurm's own forms, where a bare number means minutes.
pub fn duration(text: &str) -> Result<Duration> {
    const YEAR: f64 = 365.0 * 86_400.0;
    let text = text.to_ascii_lowercase();
    match slurm_seconds(&text).or_else(|| seconds_with_units(&text)) {
        Some(seconds) if (0.001..=YEAR).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => refuse!("give a time above zero and up to a year, such as 90s, 30m, 2h or 1:30:00"),
    }
}

/// What `off` stands for: longer than any job, and small enough to add and multiply.
pub const NEVER: Duration = Duration::from_secs(10 * 365 * 86_400);

/// The time after which something is given up, or [`NEVER`] for `off`.
pub fn limit(text: &str) -> Result<Duration> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(NEVER);
    }
    duration(text).or_else(|advice| refuse!("{advice}, or off"))
}

/// Permissions in octal, as for `chmod`.
pub fn file_mode(text: &str) -> Result<u32> {
    match u32::from_str_radix(text, 8) {
        Ok(mode) if mode & !0o066 == 0o600 => Ok(mode),
        _ => refuse!("give a mode such as 600 (you alone), 640 (your group too) or 644 (everyone)"),
    }
}

fn slurm_seconds(text: &str) -> Option<f64> {
    let number = |text: &str| text.parse::<u32>().ok().map(f64::from);
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(number(days)?), clock),
        None => (None, text),
    };
    let parts: Vec<f64> = clock.split(':').map(number).collect::<Option<_>>()?;
    let units: &[f64] = match (days, parts.len()) {
        (_, 4..) => return None,
        (None, 1 | 2) => &[60.0, 1.0],
        _ => &[3600.0, 60.0, 1.0],
    };
    let clock: f64 = parts.iter().zip(units).map(|(n, unit)| n * unit).sum();
    Some(days.unwrap_or(0.0) * 86_400.0 + clock)
}

fn seconds_with_units(text: &str) -> Option<f64> {
    let mut rest = text;
    let mut seconds = 0.0;
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let tail = tail.trim_start();
        let end = tail.find(|c: char| !c.is_ascii_alphabetic());
        let (unit, tail) = tail.split_at(end.unwrap_or(tail.len()));
        let unit = match unit {
            "ms" => 0.001,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            _ => return None,
        };
        seconds += number.parse::<f64>().ok()? * unit;
        rest = tail.trim_start();
    }
    Some(seconds)
}

/// A duration as messages show it: `0.4 s`, `45 s`, `30 min`, `2 h 5 min`.
pub fn show_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, ..10) => format!("{:.1} s", duration.as_secs_f64()),
        (0, 0, seconds) => format!("{seconds} s"),
        (0, minutes, 0) => format!("{minutes} min"),
        (0, minutes, seconds) => format!("{minutes} min {seconds} s"),
        (hours, 0, _) => format!("{hours} h"),
        (hours, minutes, _) => format!("{hours} h {minutes} min"),
    }
}

/// `nodes=LIST`: names, host ranges and positions in the job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeChoice {
    /// As it was written, since its ranges can expand to far more text.
    text: String,
    picks: Vec<NodePick>,
}

impl fmt::Display for NodeChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum NodePick {
    Positions(usize, usize),
    Name(String),
}

impl NodeChoice {
    pub fn parse(text: &str) -> Result<Self> {
        let Ok(words) = crate::slurm::hostlist::expand(text) else {
            refuse!("give node names or positions, such as gpu[01-02] or 0-1");
        };
        let mut picks = Vec::new();
        for word in words {
            let (first, last) = word.split_once('-').unwrap_or((&word, &word));
            picks.push(match (first.parse(), last.parse()) {
                (Ok(first), Ok(last)) if first <= last => NodePick::Positions(first, last),
                (Ok(first), Ok(last)) => refuse!("write the range as {last}-{first}"),
                _ => NodePick::Name(word),
            });
        }
        if picks.is_empty() {
            refuse!("name at least one node");
        }
        Ok(Self { text: text.into(), picks })
    }

    /// The chosen ones of the job's nodes, in the job's order.
    pub fn choose<T: Clone>(&self, all: &[T], name: impl Fn(&T) -> &str) -> Result<Vec<T>> {
        let nodes: Vec<&str> = all.iter().map(name).collect();
        let mut chosen = std::collections::BTreeSet::new();
        for pick in &self.picks {
            match pick {
                NodePick::Positions(_, last) if *last >= nodes.len() => refuse!(
                    "the nodes option names position {last}, but the job has {}, counted from 0",
                    crate::text::count(nodes.len(), "node")
                ),
                NodePick::Positions(first, last) => chosen.extend(*first..=*last),
                NodePick::Name(name) => match nodes.iter().position(|node| node == name) {
                    Some(position) => drop(chosen.insert(position)),
                    None => refuse!(
                        "the nodes option names {name}, which is not in the job; choose from {}",
                        nodes.join(",")
                    ),
                },
            }
        }
        Ok(chosen.into_iter().map(|position| all[position].clone()).collect())
    }

    /// How many nodes are chosen, and the fewest that a job needs to have them all.
    pub fn extent(&self) -> (u32, u32) {
        let (mut ranges, mut names) = (Vec::new(), std::collections::BTreeSet::new());
        for pick in &self.picks {
            match pick {
                NodePick::Positions(first, last) => ranges.push((*first, last.saturating_add(1))),
                NodePick::Name(name) => drop(names.insert(name)),
            }
        }
        ranges.sort_unstable();
        let (mut chosen, mut reach) = (names.len(), 0);
        for (first, end) in ranges {
            chosen = chosen.saturating_add(end.saturating_sub(first.max(reach)));
            reach = reach.max(end);
        }
        let bounded = |number: usize| number.min(MAX_COUNT as usize) as u32;
        (bounded(chosen), bounded(reach.max(chosen)))
    }
}
