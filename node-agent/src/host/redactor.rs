//! Blanks secrets out of what is printed or logged.

use std::sync::Arc;

/// A shorter key, such as "k" or "EMPTY", would also blank ordinary words.
const SHORTEST_BARE_SECRET: usize = 8;

#[derive(Clone)]
pub struct Redactor(Arc<[(String, &'static str)]>);

impl Redactor {
    pub fn new(secrets: &[String]) -> Self {
        let mut patterns = Vec::new();
        for secret in secrets.iter().filter(|secret| !secret.is_empty()) {
            match secret.len() >= SHORTEST_BARE_SECRET {
                true => patterns.push((secret.clone(), "***")),
                false => patterns.extend([
                    (format!("'{secret}'"), "'***'"),
                    (format!("\"{secret}\""), "\"***\""),
                ]),
            }
        }
        patterns.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.len()));
        Self(patterns.into())
    }

    pub fn text(&self, text: String) -> String {
        self.0.iter().fold(text, |text, (secret, blank)| {
            if text.contains(secret) { text.replace(secret, blank) } else { text }
        })
    }

    pub fn words(&self, words: &[String]) -> Vec<String> {
        let is_secret = |value: &str| self.text(format!("'{value}'")) == "'***'";
        let blank = |word: &String| match word.split_once('=') {
            _ if is_secret(word) => "***".into(),
            Some((flag, value)) if is_secret(value) => format!("{flag}=***"),
            _ => self.text(word.clone()),
        };
        words.iter().map(blank).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Redactor;

    #[test]
    fn long_keys_go_everywhere_and_short_ones_only_as_values() {
        let redactor = Redactor::new(&["sk-0123456789".into(), "k".into()]);
        assert_eq!(
            redactor.text("{'api_key': ['k', 'sk-0123456789']} rank ok".into()),
            "{'api_key': ['***', '***']} rank ok"
        );
        let words = ["vllm", "--api-key", "k", "--api-key=k", "rank"].map(String::from);
        assert_eq!(redactor.words(&words), ["vllm", "--api-key", "***", "--api-key=***", "rank"]);
    }
}
