//! Builds YAML values from the parser's events. The library's own loader refuses a repeated key,
//! which vLLM allows, and sets no limit on depth or aliases.

use std::collections::BTreeMap;
use yaml_rust2::Yaml;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;
use yaml_rust2::yaml::Hash;

const MAX_DEPTH: usize = 64;
/// Each alias copies what it names, so a few nested ones can fill all memory.
const MAX_ALIASES: usize = 16;

/// An error says what is wrong with the text.
pub fn documents(text: &str) -> Result<Vec<Yaml>, String> {
    let mut loader =
        Loader { parser: Parser::new_from_str(text), anchors: BTreeMap::new(), aliases: 0 };
    std::iter::from_fn(|| loader.next_value(0).transpose()).collect()
}

struct Loader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    anchors: BTreeMap<usize, Yaml>,
    aliases: usize,
}

impl Loader<'_> {
    /// `None` at the end of the enclosing list, map or text.
    fn next_value(&mut self, depth: usize) -> Result<Option<Yaml>, String> {
        if depth > MAX_DEPTH {
            return Err(format!("it nests more than {MAX_DEPTH} deep"));
        }
        let (value, anchor) = loop {
            match self.parser.next_token().map_err(|error| error.to_string())?.0 {
                Event::Nothing | Event::StreamStart | Event::DocumentStart | Event::DocumentEnd => {
                }
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => return Ok(None),
                Event::Alias(anchor) => return self.alias(anchor).map(Some),
                Event::Scalar(text, style, anchor, tag) => {
                    let is_text =
                        style != TScalarStyle::Plain || tag.is_some_and(|tag| tag.suffix == "str");
                    break (
                        if is_text { Yaml::String(text) } else { Yaml::from_str(&text) },
                        anchor,
                    );
                }
                Event::SequenceStart(anchor, _) => {
                    let items = std::iter::from_fn(|| self.next_value(depth + 1).transpose());
                    break (Yaml::Array(items.collect::<Result<_, _>>()?), anchor);
                }
                Event::MappingStart(anchor, _) => break (self.map(depth + 1)?, anchor),
            }
        };
        // The parser numbers anchors from 1.
        if anchor > 0 {
            self.anchors.insert(anchor, value.clone());
        }
        Ok(Some(value))
    }

    /// As in PyYAML, a repeated key keeps its first place and takes its last value.
    fn map(&mut self, depth: usize) -> Result<Yaml, String> {
        let mut map = Hash::new();
        while let Some(key) = self.next_value(depth)? {
            map.replace(key, self.next_value(depth)?.unwrap_or(Yaml::Null));
        }
        Ok(Yaml::Hash(map))
    }

    fn alias(&mut self, anchor: usize) -> Result<Yaml, String> {
        self.aliases += 1;
        if self.aliases > MAX_ALIASES {
            return Err(format!("it has more than {MAX_ALIASES} aliases"));
        }
        Ok(self.anchors.get(&anchor).cloned().unwrap_or(Yaml::BadValue))
    }
}
