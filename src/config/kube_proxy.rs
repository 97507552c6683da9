//! Reads kube-proxy's own settings, from its `/configz` or its config file, as flags of ours.

use serde_json::{Value, json};

use super::file::{self, API_VERSION, KIND};
use super::settings::GATES;
use super::table::{Role, SETTINGS, Setting};
use super::{Error, Values};

/// These concern one process or its pod, or have a better default here.
const NOT_TAKEN_OVER: [&str; 7] = [
    "kubeconfig",
    "iptables-min-sync-period",
    "iptables-sync-period",
    "bind-address-hard-fail",
    "oom-score-adj",
    "v",
    "logging-format",
];

/// Where kube-proxy's internal struct has had fields since 1.31, besides under `Linux`.
const MOVED: [(&str, &str); 3] = [
    ("iptables.masqueradeAll", "Linux.MasqueradeAll"),
    ("nftables.masqueradeAll", "Linux.MasqueradeAll"),
    ("clusterCIDR", "DetectLocal.ClusterCIDRs"),
];

/// Most versions print their internal struct, under Go's names.
pub fn from_configz(configz: &Value) -> Result<Values, Error> {
    let find = |path: &str| {
        let found =
            path.split('.').try_fold(&configz["kubeproxy.config.k8s.io"], |parent, name| {
                Some(parent.as_object()?.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1)
            });
        found.filter(|value| !value.is_null())
    };
    let mut document = json!({"apiVersion": API_VERSION, "kind": KIND});
    let is_read = |it: &&Setting| is_taken_over(it) || it.field.starts_with("nftables.masq");
    for field in SETTINGS.iter().filter(is_read).map(|setting| setting.field) {
        let moved = MOVED.iter().find(|(old, _)| *old == field).and_then(|(_, new)| find(new));
        if let Some(value) = moved.or(find(field)).or(find(&format!("Linux.{field}"))) {
            let items =
                value.as_array().map(|it| Vec::from_iter(it.iter().filter_map(Value::as_str)));
            *file::slot(&mut document, field) =
                items.map_or(value.clone(), |it| it.join(",").into());
        }
    }
    match find("mode") {
        Some(_) => from_config_file(&document.to_string()),
        None => Err(Error::Expected("a KubeProxyConfiguration")),
    }
}

pub fn from_config_file(text: &str) -> Result<Values, Error> {
    Ok(from_flags(&file::apply(&Values::default(), text, &mut Vec::new())?))
}

/// Keeps the flags that we take over.
pub fn from_flags(flags: &Values) -> Values {
    let mut kept = Values::default();
    for setting in SETTINGS.iter().filter(|it| is_taken_over(it) && flags.is_given(it.flag)) {
        let has_effect = |gate: &&str| GATES.iter().any(|known| gate.contains(known));
        let text = match (setting.flag, flags.text(setting.flag)) {
            ("proxy-mode", mode) if mode != "nftables" => "iptables".into(),
            (key @ "feature-gates", _) => {
                Vec::from_iter(flags.list(key).filter(has_effect)).join(",")
            }
            (_, text) => text.to_owned(),
        };
        let _was_valid_before = kept.set(setting, &text);
    }
    kept
}

fn is_taken_over(setting: &Setting) -> bool {
    setting.role == Role::Upstream
        && !setting.field.is_empty()
        && !NOT_TAKEN_OVER.contains(&setting.flag)
}
