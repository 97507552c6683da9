//! Reads where this node's pods are now, from the results that libcni keeps for the container runtime.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use ipnet::IpNet;
use model::Sort;
use model::failover::PodAddress;
use model::objects::PodId;
use serde_json::Value;

use crate::document::{self, MIB};

const RESULTS: &str = "/var/lib/cni/results";
const NAMESPACES: &str = "/var/run/netns";
const MAX_FILES: usize = 8192;

pub type Stamp = [Option<SystemTime>; 2];

/// This changes when a pod's network is made or removed.
pub fn stamp() -> Stamp {
    [RESULTS, NAMESPACES].map(|folder| fs::metadata(folder).and_then(|it| it.modified()).ok())
}

/// Returns the addresses of the running pods, sorted. A file that cannot be read tells nothing.
pub fn read(node_name: &str) -> Vec<PodAddress> {
    let mut addresses = Vec::new();
    for file in fs::read_dir(RESULTS).into_iter().flatten().flatten().take(MAX_FILES) {
        let text = document::read_text(&file.path(), MIB).unwrap_or_default();
        let entry: Value = serde_json::from_str(&text).unwrap_or_default();
        addresses.extend(addresses_in(&entry, node_name).into_iter().flatten());
    }
    addresses.order();
    addresses
}

fn addresses_in(entry: &Value, node_name: &str) -> Option<impl Iterator<Item = PodAddress>> {
    let list = |value| Value::as_array(value).into_iter().flatten();
    let argument = |name: &str| list(&entry["cniArgs"]).find(|pair| pair[0] == name)?[1].as_str();
    // The API server knows a static pod by another UID.
    let is_static =
        argument("K8S_POD_NAME").is_some_and(|it| it.ends_with(&format!("-{node_name}")));
    let pod = argument("K8S_POD_UID").filter(|_| !is_static).and_then(PodId::of);
    let result = &entry["result"];
    // Files outlive their pods, but network namespaces do not.
    let sandboxes = list(&result["interfaces"]).map(|interface| &interface["sandbox"]);
    let mut namespaces = sandboxes.chain([&entry["netns"]]).filter_map(Value::as_str);
    let is_running = namespaces.any(|path| Path::new(path).exists());
    let is_primary = entry["ifName"].as_str().is_none_or(|name| name == "eth0");
    let address = move |ip: &Value| {
        let ip = ip["address"].as_str()?.parse::<IpNet>().ok()?.addr();
        // The loopback plugin has a result of its own.
        (!ip.is_loopback()).then_some(PodAddress { pod, ip, is_primary })
    };
    (entry["kind"] == "cniCacheV1" && is_running).then(|| list(&result["ips"]).filter_map(address))
}
