//! Checks the values of flags and fields, and makes [`Settings`] of them.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;

use ipnet::IpNet;
use model::net::{self, Family};
use model::settings::{
    Backend, ConntrackTuning, NodePortAddresses, PodDetection, Settings, Traffic,
};

use super::{Error, Values};

/// The settings in effect, with the flags and fields that they were made from.
#[derive(Clone, Debug)]
pub struct Config {
    pub values: Values,
    pub settings: Settings,
}

impl Deref for Config {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.settings
    }
}

impl Config {
    pub fn new(values: Values, warnings: &mut Vec<String>) -> Result<Config, Error> {
        let v = &values;
        let bind_address = net::parse_ip(v.text("bind-address"))
            .ok_or_else(|| not(v, "bind-address", "an IP address"))?;
        let family = Family::of(bind_address);
        match v.text("proxy-mode") {
            "" | "iptables" | "nftables" => {}
            mode @ ("ipvs" | "userspace") => warnings.push(format!(
                "proxy mode {mode} is not implemented; using iptables rules instead"
            )),
            _ => return Err(not(v, "proxy-mode", "iptables, ipvs or nftables")),
        }
        if v.duration("iptables-sync-period").is_zero() {
            return Err(v.error("iptables-sync-period", Error::Zero));
        }
        let settings = Settings {
            node_name: node_name(v)?,
            from_file: v.path("from-file"),
            kubeconfig: v.path("kubeconfig"),
            master: Some(v.text("master").to_owned()).filter(|url| !url.is_empty()),
            traffic: traffic(v, bind_address, warnings)?,
            min_sync_period: v.duration("iptables-min-sync-period"),
            sync_period: v.duration("iptables-sync-period"),
            healthz_address: listen_address(v, "healthz", family.unspecified())?,
            metrics_address: listen_address(v, "metrics", family.loopback())?,
            bind_hard_fail: v.switch("bind-address-hard-fail"),
            conntrack: ConntrackTuning {
                max_per_core: count(v, "conntrack-max-per-core", i32::MAX)?.into(),
                min: count(v, "conntrack-min", i32::MAX)?.into(),
                tcp_established: v.duration("conntrack-tcp-timeout-established"),
                tcp_close_wait: v.duration("conntrack-tcp-timeout-close-wait"),
                tcp_be_liberal: v.switch("conntrack-tcp-be-liberal"),
                udp: v.duration("conntrack-udp-timeout"),
                udp_stream: v.duration("conntrack-udp-timeout-stream"),
            },
            oom_score_adj: v.integer("oom-score-adj", -1000..=1000)?,
            verbosity: count(v, "v", i32::MAX)?,
            json_logs: match v.text("logging-format") {
                "text" => false,
                "json" => true,
                _ => return Err(not(v, "logging-format", "text or json")),
            },
            prefers_native: v.text("proxy-mode") == "nftables",
            backend: match v.text("iptables-backend") {
                "auto" => None,
                "legacy" => Some(Backend::Legacy),
                "nft" => Some(Backend::Nft),
                _ => return Err(not(v, "iptables-backend", "auto, legacy or nft")),
            },
            iptables_dir: v.path("iptables-dir"),
            state_dir: v.path("state-dir"),
            service_routes: v.switch("service-routes"),
            failover: v.switch("failover"),
            ipvs_excluded: ranges_or_addresses(v, "ipvs-exclude-cidrs")?,
        };
        Ok(Config { values, settings })
    }
}

fn not(values: &Values, key: &str, expected: &str) -> Error {
    values.invalid(key, values.text(key), expected)
}

fn count(values: &Values, key: &str, most: i32) -> Result<u32, Error> {
    values.integer(key, 0..=most).map(i32::unsigned_abs)
}

fn node_name(values: &Values) -> Result<String, Error> {
    let name = match values.text("hostname-override") {
        "" => std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default(),
        name => name.to_owned(),
    };
    Some(name.trim().to_lowercase())
        .filter(|name| !name.is_empty())
        .ok_or_else(|| values.error("hostname-override", Error::NoHostName))
}

/// The feature gates that change what is served. All are on by default.
pub(super) const GATES: [&str; 2] = ["AllowServiceExternalIPs", "PreferSameTrafficDistribution"];

/// Whether each of [`GATES`] is on.
fn gates(values: &Values, warnings: &mut Vec<String>) -> Result<[bool; 2], Error> {
    let (key, mut are_on, mut others) = ("feature-gates", [true; 2], Vec::new());
    for gate in values.list(key) {
        let (name, value) = gate.split_once('=').unwrap_or((gate, ""));
        let name = name.trim().trim_start_matches("kube:");
        match GATES.iter().position(|known| *known == name) {
            Some(index) => {
                let is_on = crate::document::parse_switch(value);
                are_on[index] = is_on.ok_or_else(|| values.invalid(key, gate, "true or false"))?;
            }
            None => others.push(name),
        }
    }
    if !others.is_empty() {
        warnings.push(format!("these feature gates have no effect here: {}", others.join(", ")));
    }
    Ok(are_on)
}

fn traffic(v: &Values, bind_address: IpAddr, warnings: &mut Vec<String>) -> Result<Traffic, Error> {
    let [serves_external_ips, follows_node_hints] = gates(v, warnings)?;
    let cluster_cidrs = cidrs(v, "cluster-cidr")?;
    let in_family =
        |family: Family| cluster_cidrs.iter().filter(|c| family.holds(c.addr())).count();
    if Family::BOTH.into_iter().any(|family| in_family(family) > 1) {
        return Err(v.error("cluster-cidr", Error::TwoRanges));
    }
    Ok(Traffic {
        node_address: Some(bind_address).filter(|address| !address.is_unspecified()),
        cluster_cidrs,
        pod_detection: match v.text("detect-local-mode") {
            "" | "ClusterCIDR" => PodDetection::ClusterCidr,
            "NodeCIDR" => PodDetection::NodeCidr,
            "BridgeInterface" => interface(v, "pod-bridge-interface", "")?,
            "InterfaceNamePrefix" => interface(v, "pod-interface-name-prefix", "+")?,
            _ => {
                let modes = "ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix";
                return Err(not(v, "detect-local-mode", modes));
            }
        },
        masquerade_all: v.switch("masquerade-all"),
        masquerade_mark: 1 << count(v, "iptables-masquerade-bit", 31)?,
        node_port_addresses: node_port_addresses(v)?,
        localhost_node_ports: v.switch("iptables-localhost-nodeports"),
        serves_external_ips,
        follows_node_hints,
    })
}

fn node_port_addresses(values: &Values) -> Result<NodePortAddresses, Error> {
    let key = "nodeport-addresses";
    // In nftables mode kube-proxy defaults to `primary`. Do the same, so that switching to this
    // proxy opens no node port on further addresses.
    let primary = values.list(key).next().is_none() && values.text("proxy-mode") == "nftables";
    let mut addresses = NodePortAddresses { ranges: Vec::new(), primary };
    for text in values.list(key) {
        match text {
            "primary" => addresses.primary = true,
            "localhost" => addresses.ranges.extend(Family::BOTH.map(Family::loopback_range)),
            "all" => addresses
                .ranges
                .extend(Family::BOTH.into_iter().flat_map(|it| IpNet::new(it.unspecified(), 0))),
            _ => {
                let expected = "primary, localhost, all, or a range such as 192.168.0.0/16";
                let invalid = || values.invalid(key, text, expected);
                addresses.ranges.push(net::parse_cidr(text).ok_or_else(invalid)?);
            }
        }
    }
    Ok(addresses)
}

fn cidrs(values: &Values, key: &str) -> Result<Vec<IpNet>, Error> {
    let invalid = |text| values.invalid(key, text, "a range such as 10.244.0.0/16");
    values.list(key).map(|text| net::parse_cidr(text).ok_or_else(|| invalid(text))).collect()
}

/// kube-proxy checks this list only in IPVS mode, so a config may have a bare address in it.
fn ranges_or_addresses(values: &Values, key: &str) -> Result<Vec<IpNet>, Error> {
    let parse = |text| net::parse_cidr(text).or_else(|| net::parse_ip(text).map(IpNet::from));
    let invalid = |text| values.invalid(key, text, "a range such as 10.244.0.0/16");
    values.list(key).map(|text| parse(text).ok_or_else(|| invalid(text))).collect()
}

/// Checks an interface name. It is the only free text that is written into a rule, so few
/// characters are allowed.
fn interface(values: &Values, key: &str, wildcard: &str) -> Result<PodDetection, Error> {
    let name = format!("{}{wildcard}", values.text(key));
    if name == wildcard {
        let mode = values.text("detect-local-mode");
        return Err(values.error(key, Error::NeededToDetect(mode.into())));
    }
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+@".contains(&byte));
    if !plain || name.starts_with('-') || name.len() > 15 {
        return Err(not(values, key, "an interface name"));
    }
    Ok(PodDetection::Interface(name.into()))
}

fn listen_address(v: &Values, server: &str, default: IpAddr) -> Result<Option<SocketAddr>, Error> {
    let key = format!("{server}-bind-address");
    let port = count(v, &format!("{server}-port"), 65535)? as u16;
    let text = v.text(&key);
    let address = if !v.is_given(&key) {
        SocketAddr::new(default, port)
    } else if text.is_empty() {
        return Ok(None);
    } else if let Some(ip) = net::parse_ip(text.trim_matches(['[', ']'])) {
        SocketAddr::new(ip, port)
    } else {
        text.parse().map_err(|_| not(v, &key, "an IP address with an optional port"))?
    };
    Ok(Some(address).filter(|address| port != 0 && address.port() != 0))
}
