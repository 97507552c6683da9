//! Text that is generated from the table of settings: `--help`, `/configz` and `--write-config-to`.

use std::fmt::Write;

use serde_json::{Map, Value, json};

use super::Config;
use super::file::{API_VERSION, KIND, slot};
use super::flags::COMMANDS;
use super::table::{Role, SETTINGS, Setting, ValueType};
use crate::document::parse_switch;

const HELP_WIDTH: usize = 96;
const HELP_INDENT: usize = 34;

/// The help of one command. If there is no such command, it is the help of the whole program.
pub fn help(command: &str) -> String {
    let mut out = String::new();
    if let Some((name, argument, purpose)) = COMMANDS.iter().find(|(name, ..)| *name == command) {
        let words = [*name, argument].join(" ");
        let _ = writeln!(out, "{purpose}\n\nUsage: edge-kube-proxy {} [flags]\n", words.trim_end());
        list_flags(&mut out, |role| matches!(role, Role::For(commands) if commands.contains(name)));
        return out + "The proxy's own flags apply too; see edge-kube-proxy --help.\n";
    }
    out += concat!(env!("CARGO_PKG_DESCRIPTION"), ".\n\nUsage:\n");
    out += "  edge-kube-proxy [flags]     Run the proxy.\n";
    for (name, _, purpose) in COMMANDS {
        let _ = writeln!(out, "  edge-kube-proxy {name:<11} {purpose}");
    }
    out += "\nFlags of its own:\n";
    list_flags(&mut out, |role| role == Role::Own);
    out += "Flags shared with kube-proxy:\n";
    list_flags(&mut out, |role| role == Role::Upstream);
    out += "Flags of the commands (see COMMAND --help):\n";
    list_flags(&mut out, |role| matches!(role, Role::For(_)));
    out += "Flags of kube-proxy that are accepted, but ignored with a warning:\n ";
    let ignored = SETTINGS.iter().filter(|it| it.is_ignored() && !it.flag.is_empty());
    let ignored: Vec<_> = ignored.map(|setting| format!("--{}", setting.flag)).collect();
    wrap(&mut out, 1, &ignored.join(", "));
    out + "\nExit codes: 0 success, even with kernel fallbacks; 1 failure; 2 bad usage or configuration.\n"
}

fn list_flags(out: &mut String, wanted: impl Fn(Role) -> bool) {
    for setting in SETTINGS.iter().filter(|setting| wanted(setting.role)) {
        let usage = format!("  {}", setting.usage());
        *out += &usage;
        let gap = HELP_INDENT.checked_sub(usage.len() + 1);
        *out += &gap.map_or(format!("\n{:HELP_INDENT$}", ""), |gap| " ".repeat(gap + 1));
        match setting.default {
            "" | "false" => wrap(out, HELP_INDENT, setting.help),
            default => wrap(out, HELP_INDENT, &format!("{} [{default}]", setting.help)),
        }
    }
    out.push('\n');
}

fn wrap(out: &mut String, indent: usize, text: &str) {
    let mut column = indent;
    for word in text.split(' ') {
        if column + word.len() >= HELP_WIDTH {
            let _ = write!(out, "\n{:indent$}", "");
            column = indent;
        }
        let _ = write!(out, " {word}");
        column += word.len() + 1;
    }
    out.push('\n');
}

impl Config {
    /// The configuration in effect, as a KubeProxyConfiguration without its type fields.
    pub fn configuration(&self) -> Value {
        let mut root = json!({});
        for setting in SETTINGS.iter().filter(|s| !s.field.is_empty() && s.role != Role::Removed) {
            *slot(&mut root, setting.field) = self.field_value(setting);
        }
        root
    }

    fn field_value(&self, setting: &Setting) -> Value {
        let (values, key) = (&self.values, setting.key());
        let address =
            |at: Option<std::net::SocketAddr>| at.map_or(String::new(), |at| at.to_string());
        match setting.kind {
            _ if key == "healthz-bind-address" => address(self.healthz_address).into(),
            _ if key == "metrics-bind-address" => address(self.metrics_address).into(),
            ValueType::Switch => values.switch(key).into(),
            ValueType::Integer | ValueType::Number => values.text(key).parse().unwrap_or_default(),
            ValueType::Text(_) | ValueType::Duration => values.text(key).into(),
            _ if key == "nodeport-addresses"
                && self.traffic.node_port_addresses.primary
                && values.list(key).next().is_none() =>
            {
                json!(["primary"])
            }
            ValueType::List(_) if values.list(key).next().is_none() => Value::Null,
            ValueType::List(_) => values.list(key).collect(),
            ValueType::Gates => {
                let gates = values.list(key).filter_map(|gate| gate.split_once('='));
                gates.map(|(gate, on)| (gate, parse_switch(on.trim()) == Some(true))).collect()
            }
        }
    }

    /// The text for `--write-config-to`.
    pub fn to_yaml(&self) -> String {
        let mut out = format!("apiVersion: {API_VERSION}\nkind: {KIND}\n");
        if let Value::Object(fields) = self.configuration() {
            write_yaml(&mut out, 0, &fields);
        }
        out
    }
}

fn write_yaml(out: &mut String, indent: usize, fields: &Map<String, Value>) {
    for (name, value) in fields {
        let _ = write!(out, "{:indent$}{name}:", "");
        match value {
            Value::Object(inner) if !inner.is_empty() && name != "featureGates" => {
                out.push('\n');
                write_yaml(out, indent + 2, inner);
            }
            // Any JSON value is valid YAML.
            _ => *out += &format!(" {value}\n"),
        }
    }
}
