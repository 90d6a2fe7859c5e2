//! The container runtime that a server can run in, as data, and the reading of its command line.

use crate::text::base_name;

pub struct Runtime {
    /// The names of its program. The preload hook must hand each of them over.
    pub programs: &'static [&'static str],
    /// The verbs that run something in an image.
    pub verbs: &'static [&'static str],
    /// The options that take the next word as their value.
    pub options_with_value: &'static [&'static str],
    /// A variable with such a prefix is set inside, without the prefix. The first prefix wins.
    pub variable_prefixes: [&'static str; 2],
    /// The variables that list a container's binds.
    pub bind_variables: [&'static str; 4],
    /// The variables by which a process can tell that it is inside.
    pub inside_variables: [&'static str; 2],
}

/// Apptainer, and Singularity, which takes the same commands.
pub const APPTAINER: Runtime = Runtime {
    programs: &["apptainer", "singularity"],
    verbs: &["exec", "run"],
    options_with_value: &[
        "-B",
        "--bind",
        "--mount",
        "--env",
        "--env-file",
        "-H",
        "--home",
        "--pwd",
        "--cwd",
        "-W",
        "--workdir",
        "-S",
        "--scratch",
        "-o",
        "--overlay",
        "--app",
        "--hostname",
        "--network",
        "--network-args",
        "--dns",
        "--no-mount",
        "--security",
        "--add-caps",
        "--drop-caps",
        "--apply-cgroups",
        "--cpus",
        "--cpuset-cpus",
        "--cpuset-mems",
        "--cpu-shares",
        "--memory",
        "--memory-swap",
        "--pids-limit",
        "--fusemount",
        "--pem-path",
        "--authfile",
        "--device",
        "--cdi-dirs",
        "--netns-path",
        "--docker-host",
        "--memory-reservation",
        "--blkio-weight",
        "--blkio-weight-device",
        "--runscript-timeout",
    ],
    variable_prefixes: ["APPTAINERENV_", "SINGULARITYENV_"],
    bind_variables: [
        "APPTAINER_BIND",
        "APPTAINER_BINDPATH",
        "SINGULARITY_BIND",
        "SINGULARITY_BINDPATH",
    ],
    inside_variables: ["APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"],
};

pub fn is_container_runtime(word: &str) -> bool {
    APPTAINER.programs.contains(&base_name(word))
}

/// `apptainer [flags] exec|run [options] IMAGE …`: the positions of the verb and of the image.
pub fn container_parts(words: &[String]) -> Option<(usize, usize)> {
    let runtime = words.iter().position(|word| is_container_runtime(word))?;
    let verb = runtime
        + words[runtime..].iter().position(|word| APPTAINER.verbs.contains(&word.as_str()))?;
    let mut at = verb + 1;
    while words.get(at)?.starts_with('-') {
        at += 1 + usize::from(matches!(container_option(&words[at]).last(), Some((_, None))));
    }
    Some((verb, at))
}

/// The options in one word, with their values: `""` for a switch, `None` if it is the next word.
fn container_option(word: &str) -> Vec<(String, Option<&str>)> {
    let takes_value = |name: &str| APPTAINER.options_with_value.contains(&name);
    if word.starts_with("--") {
        return vec![match word.split_once('=') {
            Some((name, value)) => (name.into(), Some(value)),
            None => (word.into(), (!takes_value(word)).then_some("")),
        }];
    }
    let mut options = Vec::new();
    for (at, letter) in word.char_indices().skip(1) {
        let (name, rest) = (format!("-{letter}"), &word[at + letter.len_utf8()..]);
        if takes_value(&name) {
            options.push((name, (!rest.is_empty()).then(|| rest.trim_start_matches('='))));
            break;
        }
        options.push((name, Some("")));
    }
    options
}

/// The values of Apptainer's options that have one of `names`; a switch gives an empty one.
pub fn container_options<'a>(words: &'a [String], names: &[&str]) -> Vec<&'a str> {
    let options = container_parts(words).map_or(&[][..], |(verb, image)| &words[verb + 1..image]);
    let (mut options, mut values) = (options.iter(), Vec::new());
    while let Some(word) = options.next() {
        for (name, value) in container_option(word) {
            let value = value.or_else(|| options.next().map(String::as_str));
            values.extend(value.filter(|_| names.contains(&name.as_str())));
        }
    }
    values
}
