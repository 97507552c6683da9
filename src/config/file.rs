//! Reads a KubeProxyConfiguration file. As in kube-proxy, the file overrides most flags.

use serde_json::Value;

use super::flags::nearest;
use super::table::{self, SETTINGS, Setting, ValueType};
use super::{Error, Values, duration};
use crate::document;

pub(super) const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub(super) const KIND: &str = "KubeProxyConfiguration";

const NFTABLES_EQUIVALENTS: [(&str, &str); 4] = [
    ("nftables.masqueradeAll", "masquerade-all"),
    ("nftables.masqueradeBit", "iptables-masquerade-bit"),
    ("nftables.minSyncPeriod", "iptables-min-sync-period"),
    ("nftables.syncPeriod", "iptables-sync-period"),
];

pub(super) fn apply(
    flags: &Values,
    text: &str,
    warnings: &mut Vec<String>,
) -> Result<Values, Error> {
    let path = flags.text("config");
    let in_file = |cause: Error| cause.within(path);
    let mut document = find_configuration(text).map_err(in_file)?;
    set_fields(flags, &mut document)?;

    let mut values = flags.clone();
    let mut dropped = Vec::new();
    let with_port = |setting: &Setting| setting.flag.ends_with("-port");
    for setting in SETTINGS.iter().filter(|s| !s.overrides_file && flags.is_given(s.key())) {
        if !setting.field.is_empty() || with_port(setting) {
            values.remove(setting.key());
            dropped.extend((!setting.is_ignored()).then(|| format!("--{}", setting.flag)));
        }
    }
    if !dropped.is_empty() {
        warnings.push(format!(
            "ignoring these flags, because the config file {path} takes precedence: {}",
            dropped.join(", ")
        ));
    }

    read_fields("", &document, &mut values, &mut |warning| {
        warnings.push(format!("{path}: {warning}"))
    })
    .map_err(in_file)?;
    if values.text("proxy-mode") == "nftables" {
        for (field, flag) in NFTABLES_EQUIVALENTS {
            values.remove(flag);
            if let Some(equivalent) = table::find(flag).filter(|_| values.is_given(field)) {
                let text = values.text(field).to_owned();
                values.set(equivalent, &text).map_err(in_file)?;
                values.note_from_file(flag);
            }
        }
    }
    Ok(values)
}

/// Applies `--set`. A part without `=` continues the list before it.
fn set_fields(flags: &Values, document: &mut Value) -> Result<(), Error> {
    let mut fields: Vec<(&str, String)> = Vec::new();
    for part in flags.list("set") {
        let is_field = |name: &str| SETTINGS.iter().any(|it| it.field == name && !name.is_empty());
        match (part.split_once('='), fields.last_mut()) {
            (Some((field, value)), _) if is_field(field) => fields.push((field, value.into())),
            (None, Some((_, list))) => *list += &format!(",{part}"),
            _ => return Err(flags.invalid("set", part, "FIELD=VALUE with a known field")),
        }
    }
    for (field, value) in fields {
        *slot(document, field) = value.into();
    }
    Ok(())
}

/// The place of a dotted field, which is made if need be.
pub(super) fn slot<'a>(document: &'a mut Value, field: &str) -> &'a mut Value {
    field.split('.').fold(document, |parent, name| {
        if !parent.is_object() {
            *parent = Value::Null;
        }
        &mut parent[name]
    })
}

/// Finds the KubeProxyConfiguration among the file's documents. A kubeadm config file holds
/// several.
fn find_configuration(text: &str) -> Result<Value, Error> {
    let mut documents = document::to_mappings(text)?;
    let at = documents.iter().position(|document| document["kind"] == KIND).ok_or_else(|| {
        match documents[0]["kind"].as_str() {
            Some("ConfigMap") => Error::ConfigMap,
            Some(kind) => Error::WrongKind(kind.into()),
            None => Error::NoKind,
        }
    })?;
    let document = documents.swap_remove(at);
    match document["apiVersion"].as_str().map(str::trim) {
        Some(API_VERSION) => Ok(document),
        Some(other) => Err(Error::WrongVersion(other.into())),
        None => Err(Error::NoVersion),
    }
}

fn read_fields(
    prefix: &str,
    mapping: &Value,
    values: &mut Values,
    warn: &mut dyn FnMut(String),
) -> Result<(), Error> {
    for (name, value) in mapping.as_object().into_iter().flatten() {
        let field = format!("{prefix}{name}");
        let section = format!("{field}.");
        if let Some(setting) = SETTINGS.iter().find(|s| s.field == field && !field.is_empty()) {
            read_field(setting, value, values).map_err(|cause| cause.within(&field))?;
        } else if SETTINGS.iter().any(|setting| setting.field.starts_with(&section)) {
            if !value.is_object() {
                return Err(Error::Expected("a mapping").within(field));
            }
            read_fields(&section, value, values, warn)?;
        } else if !["apiVersion", "kind", "metadata", "logging.vmodule"].contains(&field.as_str()) {
            let hint = nearest(&field, SETTINGS.iter().map(|setting| setting.field))
                .map_or(String::new(), |known| format!("; did you mean {known}?"));
            warn(format!("ignoring unknown field {field:?}{hint}"));
        }
    }
    Ok(())
}

fn read_field(setting: &Setting, value: &Value, values: &mut Values) -> Result<(), Error> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        _ => Err(Error::Expected("a single value")),
    };
    let text = match (setting.kind, value) {
        (ValueType::List(_), Value::Array(items)) => {
            items.iter().map(scalar).collect::<Result<Vec<_>, _>>()?.join(",")
        }
        (ValueType::Gates, Value::Object(gates)) => gates
            .iter()
            .map(|(gate, on)| format!("{gate}={}", scalar(on).unwrap_or_default()))
            .collect::<Vec<_>>()
            .join(","),
        // kube-proxy accepts a bare number of nanoseconds for this duration only.
        (ValueType::Duration, Value::Number(count)) if setting.flag == "log-flush-frequency" => {
            format!("{count}ns")
        }
        _ => scalar(value)?,
    };
    let is_zero = match setting.kind {
        ValueType::Duration => duration::parse(&text).is_ok_and(|duration| duration.is_zero()),
        ValueType::Integer | ValueType::Number => document::parse_integer(&text) == Some(0),
        _ => false,
    };
    let means_default = text.is_empty() || (is_zero && !setting.keeps_zero);
    let flag_wins = values.is_given(setting.key()) && !values.text(setting.key()).is_empty();
    if !means_default && !flag_wins {
        values.set(setting, &text)?;
        values.note_from_file(setting.key());
    }
    Ok(())
}
