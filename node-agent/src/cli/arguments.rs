//! The command line, as types. A doc comment on a command or an argument is its help text.

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, Parser, Subcommand};
use slurm_vllm_plan::options::{Options, Spec, Spelling, TABLE};
use slurm_vllm_plan::submission::command_line::PREFIX;
use slurm_vllm_plan::text;

/// Takes a word that is not UTF-8 as well, which clap's parser for a `String` would refuse.
fn any_bytes() -> impl TypedValueParser<Value = String> {
    OsStringValueParser::new().map(text::from_os)
}

fn option(spec: &Spec, prefix: &str) -> Arg {
    let option = Arg::new(spec.name).long(format!("{}{}", &prefix[2..], spec.name)).help(spec.help);
    match spec.value {
        Some(name) => option.value_name(name).value_parser(any_bytes()).allow_hyphen_values(true),
        None => option.action(ArgAction::SetTrue),
    }
}

/// Runs vLLM across the nodes of a Slurm job
#[derive(Parser)]
#[command(name = "slurm-vllm", version)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run sbatch with the --vllm options, where there is no plugin
    Sbatch(FrontEnd),
    /// Run srun with the --vllm options, where there is no plugin
    Srun(FrontEnd),
    /// Run salloc with the --vllm options, where there is no plugin
    Salloc(FrontEnd),
    /// Run a vLLM server across the nodes of the current job
    Serve(Serve),
    /// Show what would run where, without running it
    Plan(Plan),
    /// Show a job's services, or all of yours
    Status(Status),
    /// Print a service's base URL
    Url(Url),
    /// Print a service's logs
    Logs(Logs),
    /// Stop a job's services
    Stop(Stop),
    /// Change how many instances a service with a range may have
    Scale(Scale),
    /// Check the installation, and say how to mend it
    Doctor(Doctor),
    #[command(hide = true)]
    Submit(Submit),
    #[command(hide = true)]
    Table(Table),
    #[command(hide = true)]
    Address(Address),
    #[command(hide = true)]
    Generate(Generate),
}

// Only for the help, the man pages and completions: the words are read as Slurm reads them.
#[derive(Args)]
#[command(disable_help_flag = true, args = TABLE.iter().map(|spec| option(spec, PREFIX)))]
pub struct FrontEnd {
    /// Slurm's own options, then the script or the command
    #[arg(value_name = "WORDS", allow_hyphen_values = true, trailing_var_arg = true)]
    words: Vec<String>,
}

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Serve {
    #[command(flatten)]
    pub options: ServiceOptions,
    /// the server's command, after --
    #[arg(value_name = "COMMAND", trailing_var_arg = true, value_parser = any_bytes())]
    pub words: Vec<String>,
}

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Plan {
    /// such as 2x8, or 8,8,4 for uneven nodes (default: the grown job's, or the current one's)
    #[arg(long, value_name = "NODESxGPUS", value_parser = any_bytes())]
    pub cluster: Option<String>,
    /// plan for this release (default: the installed one, else the newest)
    #[arg(long, value_name = "VERSION", value_parser = any_bytes())]
    pub vllm_version: Option<String>,
    /// one GPU's memory, such as 80G: checks that the model fits, and suggests TP and PP
    #[arg(long, value_name = "SIZE", value_parser = any_bytes())]
    pub gpu_memory: Option<String>,
    /// print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub options: ServiceOptions,
    /// a job script, which sbatch's options may precede; or the server's command, after --
    #[arg(value_name = "SCRIPT|COMMAND", trailing_var_arg = true, value_parser = any_bytes())]
    pub words: Vec<String>,
}

// What the commands that report on a job's services have in common.
#[derive(Args)]
pub struct Selection {
    /// a job id, or a service's name (default: the job that this runs in)
    #[arg(value_name = "JOB|NAME")]
    pub job: Option<String>,
    /// only the service with this name
    #[arg(long, value_parser = any_bytes())]
    pub name: Option<String>,
    /// print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub selection: Selection,
    /// show them again as they change
    #[arg(long)]
    pub watch: bool,
}

#[derive(Args)]
pub struct Url {
    #[command(flatten)]
    pub selection: Selection,
    /// wait until it serves
    #[arg(long)]
    pub wait: bool,
    /// wait for every replica, and fail if one does not start
    #[arg(long, requires = "wait")]
    pub all: bool,
    /// fail if it does not serve within this time
    #[arg(long, value_name = "DURATION", requires = "wait", value_parser = any_bytes())]
    pub timeout: Option<String>,
}

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    pub selection: Selection,
    /// only this instance's
    #[arg(long, value_name = "N")]
    pub rank: Option<usize>,
    /// only this node's
    #[arg(long, value_parser = any_bytes())]
    pub node: Option<String>,
    /// keep printing until the service ends
    #[arg(short, long)]
    pub follow: bool,
}

#[derive(Args)]
pub struct Stop {
    #[command(flatten)]
    pub selection: Selection,
    /// only those of this host
    #[arg(long, hide = true)]
    pub here: bool,
}

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub struct Scale {
    #[command(flatten)]
    pub selection: Selection,
    /// the new number of instances, or the new range
    #[arg(value_name = "N|MIN-MAX", value_parser = any_bytes())]
    pub range: String,
}

#[derive(Args)]
pub struct Doctor {
    /// also run a small job on these nodes, or on all of a partition
    #[arg(long, value_name = "LIST", value_parser = any_bytes())]
    #[arg(num_args = 0..=1, default_missing_value = "")]
    pub nodes: Option<String>,
    /// the partition for --nodes (default: the default one)
    #[arg(long, value_name = "NAME", requires = "nodes", value_parser = any_bytes())]
    pub partition: Option<String>,
    /// print JSON
    #[arg(long)]
    pub json: bool,
    #[arg(long, hide = true)]
    pub in_job: bool,
}

// The plugin runs this in place of a Slurm command; `submit::Interrupted` explains the fields.
#[derive(Args)]
pub struct Submit {
    #[arg(long, value_name = "NAME")]
    pub client: slurm_vllm_plan::submission::Client,
    #[arg(long, value_name = "PATH", value_parser = any_bytes())]
    pub program: String,
    #[arg(long)]
    pub option_words: usize,
    #[arg(long, value_name = "NAME=VALUE", value_parser = any_bytes())]
    pub current: Vec<String>,
    #[arg(long)]
    pub unreadable: bool,
    #[arg(value_name = "COMMAND", trailing_var_arg = true, value_parser = any_bytes())]
    pub words: Vec<String>,
}

#[derive(Args)]
pub struct Table {
    #[arg(long)]
    pub job: u32,
    #[arg(long)]
    pub check: bool,
}

#[derive(Args)]
pub struct Address {
    #[arg(long, value_name = "NAME", value_parser = any_bytes())]
    pub iface: Option<String>,
    #[arg(long, value_name = "HOST", value_parser = any_bytes())]
    pub towards: Option<String>,
}

#[derive(Args)]
pub struct Generate {
    #[arg(long, value_name = "DIR", value_parser = any_bytes())]
    pub into: String,
}

/// The options of [`TABLE`] that were typed, with their values. The table checks them and clap
/// does not, so that a mistake gets the same message here as on `sbatch`.
pub struct ServiceOptions(Vec<(&'static str, String)>);

impl ServiceOptions {
    /// A name that was typed here is this very service's, and gets no number.
    pub fn name(&self) -> Option<String> {
        self.0.iter().rfind(|(option, _)| *option == "name").map(|(_, name)| name.trim().into())
    }

    /// As they are written on sbatch.
    pub fn as_slurm_words(&self) -> Vec<String> {
        let is_switch =
            |name: &str| TABLE.iter().any(|spec| spec.name == name && spec.value.is_none());
        let word = |(name, value): &(&str, String)| match is_switch(name) {
            true => format!("{PREFIX}{name}"),
            false => format!("{PREFIX}{name}={value}"),
        };
        self.0.iter().map(word).collect()
    }

    /// These options over the job's. A size or a place typed here makes it another service, which
    /// inherits neither from the job.
    pub fn over(&self, job: Options) -> slurm_vllm_plan::Result<Options> {
        let mut typed = Options::spelled(Spelling::Own);
        self.0.iter().try_for_each(|(name, value)| typed.set(name, value))?;
        let is_another = typed.names_a_size() || typed.nodes.is_some() || typed.starts_first();
        let options = typed.over(&if is_another { job.for_another_server()? } else { job })?;
        options.check()?;
        Ok(options)
    }
}

impl Args for ServiceOptions {
    fn augment_args(command: clap::Command) -> clap::Command {
        let either = |spec: &Spec| option(spec, "--").alias(format!("vllm-{}", spec.name));
        command.args(TABLE.iter().map(either))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for ServiceOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let typed = TABLE.iter().filter_map(|spec| {
            let value = match spec.value {
                Some(_) => matches.get_one::<String>(spec.name).cloned(),
                None => matches.get_flag(spec.name).then(String::new),
            };
            Some((spec.name, value?))
        });
        Ok(Self(typed.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|later| self.0.extend(later.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    fn serve(words: &[&str]) -> Serve {
        let words = ["slurm-vllm", "serve"].iter().chain(words).map(|word| text::to_os(word));
        match CommandLine::try_parse_from(words).unwrap().command {
            Command::Serve(serve) => serve,
            _ => panic!("another command was parsed"),
        }
    }

    #[test]
    fn the_definition_is_consistent() {
        CommandLine::command().debug_assert();
    }

    #[test]
    fn the_servers_words_are_kept_byte_for_byte() {
        let odd = text::from_bytes(b"caf\xe9");
        let serve = serve(&["--name", &odd, "vllm", "serve", "--tp", "", &odd]);
        assert_eq!(serve.words, ["vllm", "serve", "--tp", "", &odd]);
        assert_eq!(serve.options.name(), Some(odd));
    }

    #[test]
    fn the_last_value_wins_and_a_typed_size_drops_the_jobs() {
        let over_job = |words| {
            let job = Options::decode("tp=4 instances=2 log-dir=logs").unwrap();
            serve(words).options.over(job).unwrap().encode()
        };
        let encoded = |line| Options::decode(line).unwrap().encode();
        assert_eq!(over_job(&["--ep"]), encoded("tp=4 instances=2 log-dir=logs ep"));
        assert_eq!(over_job(&["--tp=8", "--tp", "2"]), encoded("tp=2 log-dir=logs"));
    }
}
