//! Prometheus' text format: reading samples, and merging the replicas' pages into one.

use std::collections::HashMap;
use std::fmt::Write;

#[derive(Debug, PartialEq)]
pub struct Sample<'a> {
    pub name: &'a str,
    /// What stands between the braces.
    labels: &'a str,
    /// The value, and the time stamp if there is one.
    rest: &'a str,
}

impl<'a> Sample<'a> {
    pub fn parse(line: &'a str) -> Option<Sample<'a>> {
        let line = line.trim();
        let (name, after) = line.split_at(line.find(['{', ' ', '\t'])?);
        let (labels, rest) = match after.trim_start().strip_prefix('{') {
            Some(inside) => inside.rsplit_once('}')?,
            None if after.contains('}') => return None,
            None => ("", after),
        };
        let sample = Sample { name, labels: labels.trim(), rest: rest.trim() };
        (!name.is_empty() && !name.starts_with('#') && sample.value().is_some()).then_some(sample)
    }

    pub fn value(&self) -> Option<f64> {
        self.rest.split_whitespace().next()?.parse().ok()
    }

    /// The label's value, still escaped.
    pub fn label(&self, wanted: &str) -> Option<&'a str> {
        let mut labels = self.labels;
        loop {
            let (name, after) = labels.split_once("=\"")?;
            let mut escaped = false;
            let end = after.bytes().position(|byte| {
                let closes = byte == b'"' && !escaped;
                escaped = byte == b'\\' && !escaped;
                closes
            })?;
            if name.trim_matches([',', ' ']) == wanted {
                return Some(&after[..end]);
            }
            labels = &after[end + 1..];
        }
    }
}

/// The format wants all samples of a metric together, under one description.
#[derive(Default)]
struct Family<'a> {
    help: Option<&'a str>,
    kind: Option<&'a str>,
    samples: String,
}

pub fn merge<'a>(pages: impl IntoIterator<Item = (usize, &'a str)>) -> String {
    let mut order = Vec::new();
    let mut families: HashMap<&str, Family<'_>> = HashMap::new();
    for (replica, page) in pages {
        let mut described = None;
        for line in page.lines() {
            let sample = Sample::parse(line);
            let description = line.strip_prefix("# HELP ").or(line.strip_prefix("# TYPE "));
            let name = if let Some(sample) = &sample {
                described.filter(|family| sample.name.starts_with(family)).unwrap_or(sample.name)
            } else if let Some(name) = description.and_then(|text| text.split(' ').next()) {
                *described.insert(name)
            } else {
                continue;
            };
            let family = families.entry(name).or_insert_with(|| {
                order.push(name);
                Family::default()
            });
            match sample {
                Some(Sample { name, labels, rest }) => {
                    let comma = if labels.is_empty() { "" } else { "," };
                    let _ = writeln!(
                        family.samples,
                        "{name}{{replica=\"{replica}\"{comma}{labels}}} {rest}"
                    );
                }
                None if line.starts_with("# HELP") => family.help = Some(line),
                None => family.kind = Some(line),
            }
        }
    }
    let mut merged = String::new();
    for family in order.iter().map(|name| &families[name]) {
        merged.extend(family.help.into_iter().chain(family.kind).flat_map(|line| [line, "\n"]));
        merged.push_str(&family.samples);
    }
    merged
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded::config())]

        #[test]
        fn merging_keeps_a_samples_labels_and_value(
            name in "[a-z][a-z_:]{0,12}",
            model in r#"([a{}, =#é]|\\\\|\\"|\\n|engine=\\"9\\"){0,12}"#,
            value in -1e12..1e12f64,
            stamp in "( 17)?",
            replica in 0..999usize,
        ) {
            let page = format!("{name}{{model=\"{model}\",engine=\"3\"}} {value:e}{stamp}\n");
            let merged = merge([(replica, page.as_str())]);
            let sample = Sample::parse(&merged).unwrap();
            prop_assert_eq!((sample.name, sample.value()), (name.as_str(), Some(value)));
            prop_assert_eq!(sample.label("model"), Some(model.as_str()));
            prop_assert_eq!(sample.label("engine"), Some("3"));
            prop_assert_eq!(sample.label("replica").map(str::parse), Some(Ok(replica)));
        }

        #[test]
        fn any_page_keeps_its_number_of_samples(
            page in r#"(# HELP |# TYPE |a|b| 1| |[{}"=\\,é#]|\n){0,60}"#,
        ) {
            let samples = |page: &str| {
                page.lines().filter_map(Sample::parse).filter(|it| it.label("x").is_none()).count()
            };
            let merged = merge([(0, page.as_str()), (1, page.as_str())]);
            prop_assert_eq!(samples(&merged), 2 * samples(&page));
        }
    }

    #[test]
    fn a_histogram_stays_together() {
        let page = "# TYPE h histogram\nh_bucket{le=\"+Inf\"} 1\nh_sum 2\nother NaN\n";
        let merged = merge([(0, page), (1, page)]);
        let names: Vec<_> = merged.lines().filter_map(Sample::parse).map(|it| it.name).collect();
        assert_eq!(names, ["h_bucket", "h_sum", "h_bucket", "h_sum", "other", "other"]);
    }
}
