//! The command line. The service's options come from the one table in `plan`.

use super::table;
use crate::host::Redactor;
use crate::host::os::env;
use crate::invocation::call::Call;
use crate::{service, submit, wrapper};
use anyhow::Result;
use clap::builder::ValueParser;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use slurm_vllm_plan::options::{Options, Spelling, TABLE};
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::vllm::flags::Flags;
use slurm_vllm_plan::{names, text};
use std::ffi::OsString;

fn switch(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help).action(ArgAction::SetTrue)
}

fn valued(name: &'static str, value: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).value_name(value).help(help).value_parser(ValueParser::os_string())
}

fn with_service_options(command: Command) -> Command {
    let options = TABLE.iter().map(|spec| match spec.value {
        Some(value) => valued(spec.name, value, spec.help).allow_hyphen_values(true),
        None => switch(spec.name, spec.help),
    });
    command.args_override_self(true).args(options).arg(words("the server's command, after --"))
}

fn words(help: &'static str) -> Arg {
    Arg::new("words")
        .value_name("COMMAND")
        .help(help)
        .num_args(1..)
        .trailing_var_arg(true)
        .value_parser(ValueParser::os_string())
}

fn reporting(name: &'static str, about: &'static str) -> Command {
    Command::new(name).about(about).args([
        Arg::new("job").value_name("JOB").help("a job id (default: the job that this runs in)"),
        valued("name", "NAME", "only the service with this name"),
        switch("json", "print JSON"),
    ])
}

pub fn command() -> Command {
    let serve =
        Command::new("serve").about("Run a vLLM server across the nodes of the current job");
    let plan = Command::new("plan").about("Show what would run where, without running it").args([
        valued(
            "cluster",
            "NODESxGPUS",
            "such as 2x8, or 8,8,4 for uneven nodes (default: the current job's)",
        ),
        valued(
            "vllm-version",
            "VERSION",
            "plan for this release (default: the installed one, else the newest)",
        ),
        valued(
            "gpu-memory",
            "SIZE",
            "one GPU's memory, such as 80G: checks that the model fits, and suggests TP and PP",
        ),
        switch("json", "print JSON"),
    ]);
    Command::new("slurm-vllm")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Runs vLLM across the nodes of a Slurm job")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([
            with_service_options(serve.arg(valued(
                "name",
                "NAME",
                "the service's name (default: the model's)",
            ))),
            with_service_options(plan),
            reporting("status", "Show a job's services, or all of yours")
                .arg(switch("watch", "show them again as they change")),
            reporting("url", "Print a service's base URL").args([
                switch("wait", "wait until it serves"),
                switch("all", "wait for every replica, and fail if one does not start")
                    .requires("wait"),
                valued("timeout", "DURATION", "fail if it does not serve within this time")
                    .requires("wait"),
            ]),
            reporting("logs", "Print a service's logs").args([
                Arg::new("rank")
                    .long("rank")
                    .value_name("N")
                    .help("only this instance's")
                    .value_parser(value_parser!(usize)),
                valued("node", "NODE", "only this node's"),
                switch("follow", "keep printing until the service ends").short('f'),
            ]),
            reporting("stop", "Stop a job's services")
                .arg(switch("here", "only those of this host").hide(true)),
            Command::new("doctor").about("Check the installation, and say how to mend it").args([
                valued(
                    "nodes",
                    "LIST",
                    "also run a small job on these nodes, or on all of a partition",
                )
                .num_args(0..=1)
                .default_missing_value(""),
                valued("partition", "NAME", "the partition for --nodes (default: the default one)")
                    .requires("nodes"),
                switch("json", "print JSON"),
                switch("in-job", "").hide(true),
            ]),
            Command::new("submit").hide(true).args([
                valued("client", "NAME", "").required(true),
                valued("program", "PATH", "").required(true),
                Arg::new("option-words")
                    .long("option-words")
                    .required(true)
                    .value_parser(value_parser!(usize)),
                valued("current", "NAME=VALUE", "").action(ArgAction::Append),
                switch("unreadable", ""),
                words(""),
            ]),
            Command::new("table").hide(true).args([
                Arg::new("job").long("job").required(true).value_parser(value_parser!(u32)),
                switch("check", ""),
            ]),
            Command::new("address")
                .hide(true)
                .args([valued("iface", "NAME", ""), valued("towards", "HOST", "")]),
            Command::new("generate").hide(true).arg(valued("into", "DIR", "").required(true)),
        ])
}

pub fn text_of(matches: &ArgMatches, name: &str) -> Option<String> {
    matches.get_one::<OsString>(name).map(text::from_os)
}

pub fn texts_of(matches: &ArgMatches, name: &str) -> Vec<String> {
    matches.get_many::<OsString>(name).into_iter().flatten().map(text::from_os).collect()
}

/// The options typed here, over the job's. A size typed here starts afresh: it is another service.
fn options(matches: &ArgMatches) -> Result<Options> {
    let mut typed = Options::spelled(Spelling::Own);
    for spec in TABLE {
        let value = match spec.value {
            Some(_) => text_of(matches, spec.name),
            None => matches.get_flag(spec.name).then(String::new),
        };
        value.map_or(Ok(()), |value| typed.set(spec.name, &value))?;
    }
    let mut job = Options::decode(&env::get(names::OPTIONS).unwrap_or_default())?;
    if typed.names_a_size() || typed.nodes.is_some() || typed.starts_first() {
        job = job.for_another_server()?;
    }
    let options = typed.over(&job)?;
    options.check()?;
    Ok(options)
}

pub fn run() -> Result<i32> {
    let words: Vec<String> = std::env::args_os().map(text::from_os).collect();
    let matches = match command().try_get_matches() {
        Err(error) if error.use_stderr() && words.get(1).is_some_and(|verb| verb == "serve") => {
            fail_to_serve(error.to_string().trim_end(), &words);
            return Ok(error.exit_code());
        }
        matches => matches.unwrap_or_else(|error| error.exit()),
    };
    let Some((name, matches)) = matches.subcommand() else {
        return Ok(2);
    };
    match name {
        "serve" => serve(matches).or_else(|error| {
            fail_to_serve(&format!("error: {error:#}"), &words);
            Ok(1)
        }),
        "plan" => super::plan::run(options(matches)?, matches),
        "status" => super::status::run(matches),
        "url" => super::url::run(matches),
        "logs" => super::logs::run(matches),
        "stop" => super::stop::run(matches),
        "doctor" => super::doctor::run(matches),
        "generate" => super::generate::run(matches),
        "submit" => submit::run(matches),
        "table" => table::print(matches),
        _ => table::print_address(matches),
    }
}

/// Takes what it can from words that may not parse, for those who wait for this service.
fn fail_to_serve(report: &str, words: &[String]) {
    let mut split =
        words.iter().flat_map(|word| word.splitn(2, '=')).take_while(|word| *word != "--");
    let name = split.find(|word| *word == "--name").and(split.next()).map(String::from);
    let flags = Flags::parse(
        &ServerCommand::recognise(&words[2..]).map(|server| server.args).unwrap_or_default(),
    );
    service::fail_before_start(&Redactor::new(&flags.secrets()).text(report.into()), name, &flags);
}

fn serve(matches: &ArgMatches) -> Result<i32> {
    let (mut options, words, name) =
        (options(matches)?, texts_of(matches, "words"), text_of(matches, "name"));
    crate::host::slurm::expand_model(&mut options)?;
    if options.starts_first() && !words.is_empty() {
        return wrapper::run_with_service(options, name, &words);
    }
    crate::host::site::Site::load()?.complete(&mut options);
    let call = Call::from_options(&options, &words)?;
    if let Some(flag) = call.flags.reason_to_pass() {
        anyhow::bail!(
            "this command has --{flag}, so it is not a server that can be spread over nodes; run it directly, or drop that flag"
        );
    }
    service::serve(call, options, name)
}
