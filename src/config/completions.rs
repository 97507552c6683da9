//! Completions for bash, zsh and fish, from the tables of commands and settings.

use super::Error;
use super::flags::COMMANDS;
use super::table::{Role, SETTINGS, Setting, ValueType};

const SHELLS: &str = "bash zsh fish";

pub fn completions(shell: &str) -> Result<String, Error> {
    match shell {
        "bash" => Ok(bash()),
        "zsh" => Ok(zsh()),
        "fish" => Ok(fish()),
        _ => Err(Error::not(shell, "bash, zsh or fish")),
    }
}

enum Argument {
    None,
    Path,
    /// The values that it can take, which may be none that we know.
    OneOf(&'static str),
}

fn argument(setting: &Setting) -> Argument {
    match (setting.kind, setting.flag) {
        (ValueType::Switch, _) => Argument::None,
        (ValueType::Text("FILE" | "PATH" | "DIR"), _) => Argument::Path,
        (_, "proxy-mode") => Argument::OneOf("iptables nftables"),
        (_, "iptables-backend") => Argument::OneOf("auto legacy nft"),
        (_, "logging-format") => Argument::OneOf("text json"),
        (_, "family") => Argument::OneOf("ipv4 ipv6"),
        (_, "for") => Argument::OneOf("flannel calico weave kube-router nftables"),
        (_, "detect-local-mode") => {
            Argument::OneOf("ClusterCIDR NodeCIDR BridgeInterface InterfaceNamePrefix")
        }
        _ => Argument::OneOf(""),
    }
}

/// The options of one command. Without a command, the proxy's own flags, which all commands take too.
fn flags_of(command: Option<&str>) -> impl Iterator<Item = &'static Setting> {
    SETTINGS.iter().filter(move |setting| match setting.role {
        Role::For(commands) => command.is_some_and(|it| commands.contains(&it)),
        _ => command.is_none() && !setting.is_ignored(),
    })
}

fn command_names() -> String {
    COMMANDS.map(|(name, ..)| name).join(" ")
}

/// The first sentence, without the characters that some shell would read.
fn summary(help: &str) -> String {
    help.split(". ")
        .next()
        .unwrap_or(help)
        .trim_end_matches('.')
        .replace(['\'', '`', '[', ']', ':'], "")
}

fn bash() -> String {
    let words = |command| String::from_iter(flags_of(command).map(|it| format!(" --{}", it.flag)));
    let values = SETTINGS.iter().filter(|it| !it.is_ignored()).map(|it| match argument(it) {
        Argument::None => String::new(),
        Argument::Path => format!("        --{}) return ;;\n", it.flag),
        Argument::OneOf(values) => format!("        --{}) words='{values}' ;;\n", it.flag),
    });
    let options = COMMANDS
        .map(|(name, ..)| format!("            {name}) words='{}' ;;\n", words(Some(name))));
    format!(
        r#"_edge_kube_proxy() {{
    local word=${{COMP_WORDS[COMP_CWORD]#=}} before=$((COMP_CWORD - 1)) words
    [[ ${{COMP_WORDS[before]}} != = ]] || before=$((before - 1))
    case ${{COMP_WORDS[before]}} in
{}        completions) words='{SHELLS}' ;;
        *) case ${{COMP_WORDS[1]}} in
{}            *) words='{}' ;;
        esac
        words+=' --help{}' ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}}
complete -o default -F _edge_kube_proxy edge-kube-proxy
"#,
        String::from_iter(values),
        options.concat(),
        command_names(),
        words(None),
    )
}

fn zsh() -> String {
    let spec = |setting: &Setting| {
        let (flag, help) = (setting.flag, summary(setting.help));
        match argument(setting) {
            Argument::None => format!(" '--{flag}[{help}]'"),
            Argument::Path => format!(" '--{flag}=[{help}]:path:_files'"),
            Argument::OneOf(values) => format!(" '--{flag}=[{help}]:value:({values})'"),
        }
    };
    let specs = |command| String::from_iter(flags_of(command).map(spec));
    let options = COMMANDS.map(|(name, ..)| {
        let shells = if name == "completions" { SHELLS } else { "" };
        format!("        {name}) own=({} '2::argument:({shells})') ;;\n", specs(Some(name)))
    });
    format!(
        r#"#compdef edge-kube-proxy
_edge-kube-proxy() {{
    local -a own
    case $words[2] in
{}    esac
    _arguments $own '1::command:({})' '--help[Print the help]'{}
}}
if [[ $funcstack[1] = _edge-kube-proxy || $funcstack[2] = _edge-kube-proxy ]]; then
    _edge-kube-proxy "$@"
else
    compdef _edge-kube-proxy edge-kube-proxy
fi
"#,
        options.concat(),
        command_names(),
        specs(None),
    )
}

fn fish() -> String {
    let mut lines =
        vec!["-f".into(), format!("-n '__fish_seen_subcommand_from completions' -a '{SHELLS}'")];
    let line = |condition: &str, setting: &Setting| {
        let takes = match argument(setting) {
            Argument::None => String::new(),
            Argument::Path => " -r -F".into(),
            Argument::OneOf(values) => format!(" -x -a '{values}'"),
        };
        format!("{condition}-l {} -d '{}'{takes}", setting.flag, summary(setting.help))
    };
    lines.extend(flags_of(None).map(|setting| line("", setting)));
    for (name, _, purpose) in COMMANDS {
        lines.push(format!("-n __fish_use_subcommand -a {name} -d '{}'", summary(purpose)));
        let condition = format!("-n '__fish_seen_subcommand_from {name}' ");
        lines.extend(flags_of(Some(name)).map(|setting| line(&condition, setting)));
    }
    lines.iter().map(|line| format!("complete -c edge-kube-proxy {line}\n")).collect()
}
