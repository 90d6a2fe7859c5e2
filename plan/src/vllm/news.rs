//! Tells the lines that show a start's progress from those that it prints again and again.

use std::collections::HashMap;

/// Bounds the memory that a talkative process can take.
const MAX_REMEMBERED: usize = 4096;
const MAX_WORDS: usize = 48;
/// In a line with one of these, `3/10` counts tries and not work.
const RETRY_WORDS: &[&str] = &["try", "trying", "tries", "attempt", "attempts", "waiting"];
const RETRY_STEMS: &[&str] = &["retry", "retrie", "reconnect"];

/// The lines of one process so far: the words of each, and how far it said that its work had come.
#[derive(Debug, Default)]
pub struct News(HashMap<String, Option<String>>);

impl News {
    /// Whether the line has new words, or is a progress bar that has moved. Other numbers are no
    /// news, since time stamps, process ids and counts of tries change while nothing happens.
    pub fn is_in(&mut self, line: &str) -> bool {
        let is_number = |word: &&str| {
            word.contains(|c: char| c.is_ascii_digit())
                || word.chars().all(|c| c.is_ascii_hexdigit())
        };
        // What follows a bar's percentage is only its drawing, count and speed.
        let words = line.split("%|").next().unwrap_or(line).split(|c: char| !c.is_alphanumeric());
        let words: Vec<String> =
            words.filter(|word| !is_number(word)).take(MAX_WORDS).map(str::to_lowercase).collect();
        let is_retry = words.iter().any(|word| {
            RETRY_WORDS.contains(&word.as_str())
                || RETRY_STEMS.iter().any(|stem| word.starts_with(stem))
        });
        let reading = (!is_retry).then(|| reading(line));
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        self.0.insert(words.join(" "), reading.clone()) != Some(reading)
    }
}

/// The line's percentages and fractions, as in `30% | 57/191` or `1.2G/4.9G`.
fn reading(line: &str) -> String {
    let amount = |text: &str| {
        let number = text.trim_end_matches(['k', 'K', 'M', 'G', 'T', 'i', 'B']);
        number.starts_with(|c: char| c.is_ascii_digit()) && number.parse::<f64>().is_ok()
    };
    let is_reading = |word: &&str| match word.split_once('/') {
        Some((done, all)) => amount(done) && amount(all),
        None => word.strip_suffix('%').is_some_and(amount),
    };
    let words = line.split([' ', '|', '[', ']', '(', ')', ',', ':']);
    words.map(|word| word.trim_end_matches('.')).filter(is_reading).collect::<Vec<_>>().join(" ")
}
