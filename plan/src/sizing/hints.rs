//! Sizes that a script's text gives away, for the options that were left out.

use crate::options::Options;
use crate::placement::Shape;
use crate::values::{Instances, MAX_COUNT};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Hint {
    Number(u32),
    /// Known only when the script runs, such as `$SLURM_GPUS_ON_NODE`.
    Computed,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Hints {
    tp: Option<Hint>,
    pp: Option<Hint>,
    dp: Option<Hint>,
}

impl Hints {
    /// Where a script names a size more than once, the largest counts.
    pub fn read(script: &str) -> Self {
        let code = script.lines().filter(|line| !line.trim_start().starts_with('#'));
        let words: Vec<&str> = code
            .flat_map(|line| line.split(|c: char| c.is_whitespace() || "=\"',;&()\\".contains(c)))
            .filter(|word| !word.is_empty())
            .collect();
        let find = |long: &str, short: &str| {
            let named = |word: &str| {
                word == short || (word.len() > 12 && long.starts_with(&word.replace('_', "-")))
            };
            let values = words.windows(2).filter(|pair| named(pair[0]));
            values.map(|pair| resolve(pair[1], &words)).max_by_key(|hint| match hint {
                Hint::Number(number) => *number,
                Hint::Computed => u32::MAX,
            })
        };
        Self {
            tp: find("--tensor-parallel-size", "-tp"),
            pp: find("--pipeline-parallel-size", "-pp"),
            dp: find("--data-parallel-size", "-dp"),
        }
    }

    /// The shape to size for, and what was assumed in place of the `tp` option.
    pub(super) fn shape(
        &self,
        options: &Options,
        script_gpus: Option<u32>,
    ) -> (Shape, Option<String>) {
        let number = |hint| match hint {
            Some(Hint::Number(number)) => number,
            _ => 1,
        };
        let (tp, source) = match (options.tp, self.tp, script_gpus) {
            (Some(tp), ..) => (tp, None),
            (None, Some(Hint::Number(tp)), _) => (tp, Some("the script's flag")),
            (None, Some(Hint::Computed), Some(gpus)) => (gpus, Some("the script's GPUs a node")),
            _ => (1, Some("the default")),
        };
        let shape = Shape {
            tp,
            width: tp.saturating_mul(options.pp.unwrap_or(number(self.pp))),
            instances: options.instances.unwrap_or(Instances::Exactly(number(self.dp))),
        };
        let flag = options.flag("tp");
        (shape, source.map(|source| format!("assuming {flag}={tp}, {source}")))
    }
}

/// A number, or a variable that the script sets once, to a number.
fn resolve(value: &str, words: &[&str]) -> Hint {
    let mut text = value;
    if let Some(name) = value.strip_prefix('$') {
        let name = name.trim_matches(['{', '}']);
        let mut settings = words.windows(2).filter(|pair| pair[0] == name);
        if let (Some(only), None) = (settings.next(), settings.next()) {
            text = only[1];
        }
    }
    match text.parse() {
        Ok(number @ 1..=MAX_COUNT) => Hint::Number(number),
        _ => Hint::Computed,
    }
}
