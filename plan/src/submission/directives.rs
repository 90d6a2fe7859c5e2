//! A batch script's `#SBATCH` lines, read as sbatch reads them.

use super::Client;
use super::command_line::{self, Boundary, CommandLine};
use crate::options::Options;
use crate::{Result, refuse};
use std::ops::Range;

pub struct Directives<'a> {
    /// The comments and empty lines before the first command. sbatch reads no further.
    header: &'a str,
    words: Vec<Word>,
    pub line: CommandLine,
}

struct Word {
    text: String,
    /// Its bytes in the header.
    span: Range<usize>,
    has_open_quote: bool,
}

/// C's `isspace`.
fn is_space(character: char) -> bool {
    matches!(character, ' ' | '\t'..='\r')
}

impl<'a> Directives<'a> {
    pub fn read(script: &'a str) -> Self {
        let (mut words, mut end) = (Vec::new(), 0);
        for line in script.split_inclusive('\n') {
            if line.trim_start_matches(is_space).starts_with(|first| first != '#') {
                break;
            }
            if let Some(mark) = ["#SBATCH", "#SLURM"].iter().find(|mark| line.starts_with(**mark)) {
                let mut start = end + mark.len();
                let line_end = end + line.trim_end_matches('\n').len();
                while let Some(word) = next_word(&script[..line_end], start) {
                    start = word.span.end;
                    words.push(word);
                }
            }
            end += line.len();
        }
        let texts = Vec::from_iter(words.iter().map(|word| word.text.clone()));
        let line = command_line::scan(Client::Sbatch, &texts, Boundary::Known(texts.len()));
        Self { header: &script[..end], words, line }
    }

    pub fn has_word(&self, wanted: &str) -> bool {
        self.words.iter().any(|word| word.text.eq_ignore_ascii_case(wanted))
    }

    fn our_words(&self) -> impl Iterator<Item = &Word> {
        self.line.ours().flat_map(|given| &self.words[given.words.clone()])
    }

    /// Sets those of our options that the lines give.
    pub fn apply(&self, options: &mut Options) -> Result<()> {
        if let Some(word) = self.our_words().find(|word| word.has_open_quote) {
            let number = self.header[..word.span.start].matches('\n').count() + 1;
            refuse!("line {number} of the script has a quote that is not closed; close it");
        }
        self.line.apply(options)
    }

    /// The header without our options and those of Slurm's in `dropped`. Each line keeps its number.
    pub fn header_without(&self, dropped: &[&str]) -> String {
        let (mut kept, mut start) = (String::new(), 0);
        let options = self.line.options.iter().filter(|given| given.is_ours_or(dropped));
        for word in options.flat_map(|given| &self.words[given.words.clone()]) {
            kept.push_str(&self.header[start..word.span.start]);
            start = word.span.end;
        }
        kept + &self.header[start..]
    }
}

/// The first word of `text` from `start` on. Quotes and `\` work, and a bare `#` ends the line.
fn next_word(text: &str, start: usize) -> Option<Word> {
    let start = text.len() - text[start..].trim_start_matches(is_space).len();
    let (mut word, mut quote, mut end) = (String::new(), None, text.len());
    let mut characters = text[start..].char_indices().peekable();
    while let Some((at, character)) = characters.next() {
        match (character, quote) {
            ('\\', _) => {
                let is_kept = |next: char| quote.is_some() || next == ' ' || !is_space(next);
                word.extend(characters.next_if(|(_, next)| is_kept(*next)).map(|(_, next)| next))
            }
            (_, Some(open)) if character == open => quote = None,
            ('"' | '\'', None) => quote = Some(character),
            (_, None) if character == '#' || is_space(character) => {
                end = start + at;
                break;
            }
            _ => word.push(character),
        }
    }
    (!word.is_empty()).then(|| Word {
        text: word,
        span: start..end,
        has_open_quote: quote.is_some(),
    })
}
