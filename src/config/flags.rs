//! The command line, with flags spelled as Go's pflag accepts them.

use std::ffi::OsString;

use lexopt::{Arg, ValueExt};

use super::table::{self, Role, SETTINGS, Setting, ValueType};
use super::{Error, Values};

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Run,
    Setup,
    Status,
    Probe,
    /// Holds the name of the Service to test, if only one is to be tested.
    Doctor(Option<String>),
    Explain(String),
    Render,
    Cleanup,
    /// Holds the name of the shell.
    Completions(String),
    /// Holds the command to describe. An empty name asks for the whole program's help.
    Help(String),
    Version,
}

/// Each command's name, its argument, and its purpose.
pub const COMMANDS: [(&str, &str, &str); 9] = [
    ("setup", "", "Find this node's settings, save them, and start the service."),
    ("status", "", "Show what the running proxy is doing."),
    ("doctor", "[SERVICE]", "Find out why Services fail on this node, or test one Service."),
    ("explain", "TARGET", "Show where connections to a Service, an address or a chain go."),
    ("probe", "", "Show what this kernel lacks, and the fallback for each gap."),
    ("render", "", "Print the rules as text for iptables-restore or nft."),
    ("cleanup", "", "Remove the proxy's rules and routes."),
    ("completions", "SHELL", "Print the completions for bash, zsh or fish."),
    ("version", "", "Print the version."),
];

#[derive(Debug)]
pub struct Invocation {
    pub command: Command,
    pub flags: Values,
}

impl Invocation {
    /// Parses the arguments that follow the program's name.
    pub fn parse(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self, Error> {
        let mut parser = lexopt::Parser::from_args(arguments);
        let (mut flags, mut words) = (Values::default(), Vec::new());
        let (mut help, mut version) = (false, false);
        while let Some(argument) = parser.next()? {
            match argument {
                Arg::Value(word) => words.push(word.string()?),
                Arg::Short('h') | Arg::Long("help") => help = true,
                Arg::Long("version") => {
                    // In kube-proxy, `--version=v1.2.3` overrides the reported version and does not
                    // exit, so it is ignored here.
                    version = parser.optional_value().is_none_or(|to| to == "true" || to == "raw");
                }
                Arg::Short('v') => read_flag("v", &mut parser, &mut flags)?,
                Arg::Short(letter) => {
                    let rest = parser.optional_value().unwrap_or_default();
                    let word = format!("{letter}{}", rest.to_string_lossy());
                    return Err(unknown_flag("-", word.split('=').next().unwrap_or_default()));
                }
                Arg::Long(name) => read_flag(&name.replace('_', "-"), &mut parser, &mut flags)?,
            }
        }
        words.retain(|word| !word.is_empty());
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let command = match words.as_slice() {
            ["help", topic @ ..] => Command::Help(topic.concat()),
            _ if help => Command::Help(words.first().copied().unwrap_or_default().to_owned()),
            _ if version => Command::Version,
            words => command(words, &flags)?,
        };
        Ok(Invocation { command, flags })
    }
}

fn command(words: &[&str], flags: &Values) -> Result<Command, Error> {
    let command = match words {
        // As in kube-proxy, this flag only writes its file, whatever else is asked for.
        [] if flags.path("write-config-to").is_some() => Command::Run,
        [] if flags.switch("cleanup") || flags.switch("cleanup-iptables") => Command::Cleanup,
        [] => Command::Run,
        ["setup"] => Command::Setup,
        ["status"] => Command::Status,
        ["version"] => Command::Version,
        ["completions"] => Command::Completions(String::new()),
        ["completions", shell] => Command::Completions((*shell).to_owned()),
        ["probe"] => Command::Probe,
        ["doctor"] => Command::Doctor(None),
        ["doctor", service] => Command::Doctor(Some((*service).to_owned())),
        ["render"] => Command::Render,
        ["cleanup"] => Command::Cleanup,
        ["explain", target] => Command::Explain((*target).to_owned()),
        ["explain", ..] => return Err(Error::NoTarget),
        [word, .., extra] if COMMANDS.iter().any(|(name, ..)| name == word) => {
            return Err(Error::ExtraArgument(word.to_string(), extra.to_string()));
        }
        ["true" | "false", ..] => return Err(Error::DetachedValue(words[0].into())),
        [word, ..] => {
            let hint = nearest(word, COMMANDS.iter().map(|(name, ..)| *name))
                .map_or("see --help".into(), |name| format!("did you mean {name}?"));
            return Err(Error::UnknownCommand(word.to_string(), hint));
        }
    };
    for setting in SETTINGS.iter().filter(|setting| flags.is_given(setting.key())) {
        if let Role::For(commands) = setting.role
            && !words.first().is_some_and(|word| commands.contains(word))
        {
            return Err(Error::WrongCommand(setting.flag, commands.join(", ")));
        }
    }
    Ok(command)
}

fn read_flag(name: &str, parser: &mut lexopt::Parser, flags: &mut Values) -> Result<(), Error> {
    let setting: &Setting = table::find(name)
        .filter(|setting| !setting.flag.is_empty())
        .ok_or_else(|| unknown_flag("--", name))?;
    let value = match setting.kind {
        ValueType::Switch => parser.optional_value().unwrap_or_else(|| "true".into()),
        _ => parser.value()?,
    };
    flags.set(setting, &value.string()?).map_err(|cause| flags.error(name, cause))
}

fn unknown_flag(dashes: &str, name: &str) -> Error {
    let known = SETTINGS.iter().map(|setting| setting.flag).chain(["help", "version"]);
    let hint = nearest(name, known.filter(|flag| !flag.is_empty()))
        .map_or("see --help".into(), |flag| format!("did you mean --{flag}?"));
    Error::UnknownFlag(format!("{dashes}{name}"), hint)
}

/// The candidate that `word` is most likely a typo or an abbreviation of.
pub(super) fn nearest<'a>(
    word: &str,
    candidates: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    let distance = |candidate: &str| match edit_distance(word, candidate) {
        far if far > 2 && word.len() > 3 && candidate.contains(word) => 2,
        distance => distance,
    };
    let (distance, candidate) = candidates.map(|c| (distance(c), c)).min_by_key(|pair| pair.0)?;
    (distance <= word.len() / 2).then_some(candidate)
}

/// The Levenshtein distance, ignoring ASCII case.
pub fn edit_distance(from: &str, to: &str) -> usize {
    strsim::levenshtein(&from.to_ascii_lowercase(), &to.to_ascii_lowercase())
}
