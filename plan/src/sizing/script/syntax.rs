//! Cuts a shell script into commands. Any text gives some answer, and nothing is expanded.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum End {
    #[default]
    Plain,
    /// `&&` or `||`.
    Condition,
    /// `;;`.
    Branch,
    Open,
    Close,
}

#[derive(Debug, Clone, Default)]
pub struct Command {
    /// As written, with their quotes.
    pub words: Vec<String>,
    /// The file that standard output goes to, and whether it is appended to.
    pub output: Option<(String, bool)>,
    /// A here-document, and whether the shell expands it.
    pub document: Option<(String, bool)>,
    pub end: End,
}

pub fn commands(script: &str) -> Vec<Command> {
    let script = script.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut rest = script.as_str();
    let (mut commands, mut command) = (Vec::<Command>::new(), Command::default());
    // Here-documents start on the next line: the command's position, and the last line.
    let mut awaited: Vec<(usize, &str)> = Vec::new();
    loop {
        rest = skip_blanks(rest);
        if rest.starts_with('#') {
            rest = &rest[rest.find('\n').unwrap_or(rest.len())..];
        }
        if let Some((operator, after)) = redirection(rest) {
            let target;
            (target, rest) = skip_blanks(after).split_at(word_length(skip_blanks(after)));
            match operator.trim_start_matches(['1', '&']) {
                "<<" | "<<-" => awaited.push((commands.len(), target)),
                ">" | ">|" => command.output = Some((target.into(), false)),
                ">>" => command.output = Some((target.into(), true)),
                _ => {}
            }
            continue;
        }
        let (word, after) = rest.split_at(word_length(rest));
        if !word.is_empty() {
            command.words.push(word.into());
            rest = after;
            continue;
        }
        let (end, length) = match rest.as_bytes() {
            [b'&', b'&', ..] | [b'|', b'|', ..] => (End::Condition, 2),
            [b';', b';', ..] => (End::Branch, 2),
            [b'(', ..] => (End::Open, 1),
            [b')', ..] => (End::Close, 1),
            _ => (End::Plain, 1),
        };
        if end != End::Plain || !command.words.is_empty() {
            commands.push(Command { end, ..std::mem::take(&mut command) });
        }
        let Some((separator, after)) = rest.split_at_checked(length) else {
            return commands;
        };
        rest = after;
        if separator == "\n" {
            for (position, last) in awaited.drain(..) {
                let plain = last.replace(['\'', '"', '\\'], "");
                let text = take_document(&mut rest, &plain);
                if let Some(command) = commands.get_mut(position) {
                    command.document = Some((text, plain == last));
                }
            }
        }
    }
}

/// The name and the body of a function, if the next commands define one.
pub fn take_function<'a>(rest: &mut &'a [Command]) -> Option<(&'a str, Vec<Command>)> {
    let (head, after) = rest.split_first()?;
    let has_parentheses = head.end == End::Open
        && after.first().is_some_and(|next| next.words.is_empty() && next.end == End::Close);
    let (name, words) = match &head.words[..] {
        [keyword, name, words @ ..] if keyword == "function" => (name, words),
        [name] if has_parentheses => (name, &[][..]),
        _ => return None,
    };
    *rest = &after[usize::from(has_parentheses)..];
    let mut body = Vec::new();
    body.extend((!words.is_empty()).then(|| Command { words: words.to_vec(), ..head.clone() }));
    let count = |command: &Command, brace| command.words.iter().filter(|w| *w == brace).count();
    let is_subshell = body.is_empty() && rest.first().is_some_and(|next| next.words.is_empty());
    let opened = |command: &Command| match (is_subshell, command.end) {
        (true, End::Open) => 1,
        (true, End::Close) => -1,
        (true, _) => 0,
        (false, _) => count(command, "{") as i64 - count(command, "}") as i64,
    };
    let mut depth: i64 = body.iter().map(opened).sum();
    while let Some((next, after)) = rest.split_first().filter(|_| body.is_empty() || depth > 0) {
        depth += opened(next);
        body.push(next.clone());
        *rest = after;
    }
    Some((name, body))
}

/// The words between the parentheses of an array.
pub fn elements(list: &str) -> Vec<String> {
    commands(list).into_iter().flat_map(|command| command.words).collect()
}

fn skip_blanks(mut text: &str) -> &str {
    while let Some(rest) = text.strip_prefix([' ', '\t']).or(text.strip_prefix("\\\n")) {
        text = rest;
    }
    text
}

fn redirection(text: &str) -> Option<(&str, &str)> {
    let rest = text.strip_prefix(|c: char| c.is_ascii_digit() || c == '&').unwrap_or(text);
    let operators = ["<<<", "<<-", "<<", ">>", ">&", "<&", ">|", "<", ">"];
    let after = operators.into_iter().find_map(|operator| rest.strip_prefix(operator))?;
    (!after.starts_with('(')).then(|| text.split_at(text.len() - after.len()))
}

fn take_document(rest: &mut &str, last: &str) -> String {
    let mut text = String::new();
    for line in rest.split_inclusive('\n') {
        *rest = &rest[line.len()..];
        let line = line.trim_start_matches('\t');
        if line.trim_end_matches('\n') == last {
            break;
        }
        text += line;
    }
    text
}

fn word_length(text: &str) -> usize {
    let mut at = 0;
    loop {
        at += match &text.as_bytes()[at..] {
            [b'\\', _, ..] => 2,
            [b'\'' | b'"' | b'`', ..] => group_length(&text[at..]),
            [b'(', b'(', ..] => group_length(&text[at..]),
            [b'$', b'(' | b'{', ..] | [b'=' | b'<' | b'>', b'(', ..] => {
                1 + group_length(&text[at + 1..])
            }
            [] | [b' ' | b'\t' | b'\n' | b';' | b'&' | b'|' | b'<' | b'>' | b'(' | b')', ..] => {
                return at;
            }
            _ => 1,
        };
    }
}

/// The length of the quotes or brackets that `text` starts with; all of it if they never close.
pub fn group_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let (mut closers, mut at) = (Vec::new(), 0);
    while let Some(&byte) = bytes.get(at) {
        let before = at.checked_sub(1).map(|at| bytes[at]);
        match (closers.last().copied(), byte) {
            (Some(closer), _) if closer == byte => drop(closers.pop()),
            (Some(b'\'' | b'\n'), _) => {}
            (_, b'\\') => at += 1,
            (Some(b'"'), b'(' | b'{') if before != Some(b'$') => {}
            (Some(b'"'), b'\'') => {}
            (Some(b')'), b'#') if before.is_some_and(|b| b.is_ascii_whitespace()) => {
                closers.push(b'\n')
            }
            (_, b'\'' | b'"' | b'`') => closers.push(byte),
            (_, b'(') => closers.push(b')'),
            (_, b'{') => closers.push(b'}'),
            _ => {}
        }
        at += 1;
        if closers.is_empty() {
            break;
        }
    }
    at.min(text.len())
}
