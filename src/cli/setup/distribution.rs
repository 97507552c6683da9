//! Which Kubernetes distribution runs this node, and where that keeps what `setup` needs.

use std::fmt;
use std::path::{Path, PathBuf};

use super::files::File;
use super::found::Found;
use super::rancher::Rancher;
use super::{about, read_if_present};
use crate::api::certificates;
use crate::api::kubeconfig::{Location, Pem};
use crate::api::x509::Certificate;
use crate::cli::{Error, environment};
use crate::config::{Invocation, Values, kube_proxy};

pub const GATE: &str = "sudo edge-kube-proxy doctor --wait 60s";
const MICROK8S: &str = "/var/snap/microk8s/current";
const K0S: &str = "/var/lib/k0s";
const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";
const FLANNEL: &str = "/run/flannel/subnet.env";

pub enum Distribution {
    Rancher(Rancher),
    MicroK8s,
    K0s,
    /// Also any other whose kube-proxy is a DaemonSet.
    Kubeadm,
}

impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Distribution::Rancher(it) => {
                write!(f, "{} {}", it.name, if it.is_server { "server" } else { "agent" })
            }
            Distribution::MicroK8s => f.write_str("MicroK8s"),
            Distribution::K0s => f.write_str("k0s"),
            Distribution::Kubeadm => f.write_str("kubeadm"),
        }
    }
}

impl Distribution {
    /// Also returns what shows it.
    pub fn find() -> Result<(Distribution, String), Error> {
        for name in ["k3s", "rke2"] {
            if let Some((rancher, evidence)) = Rancher::find(name)? {
                return Ok((Distribution::Rancher(rancher), evidence));
            }
        }
        let others = [
            (Distribution::MicroK8s, MICROK8S),
            (Distribution::K0s, K0S),
            (Distribution::Kubeadm, KUBELET_CONF),
        ];
        let found = others.into_iter().find(|(_, path)| Path::new(path).exists());
        let found = found.map(|(distribution, path)| (distribution, format!("{path} exists")));
        Ok(found.unwrap_or((
            Distribution::Kubeadm,
            "assumed, since no distribution was recognised".into(),
        )))
    }

    pub fn kubeconfig(&self) -> Option<PathBuf> {
        match self {
            Distribution::Rancher(it) => Some(it.data.join("agent/kubeproxy.kubeconfig")),
            Distribution::MicroK8s => Some(Path::new(MICROK8S).join("credentials/proxy.config")),
            Distribution::K0s | Distribution::Kubeadm => None,
        }
    }

    /// kubelet's certificate is issued to `system:node:NAME`.
    pub fn find_node_name(&self, found: &mut Found) -> Result<(), Error> {
        let path = match self {
            Distribution::Rancher(it) => it.data.join("agent/client-kubelet.crt"),
            Distribution::MicroK8s => Path::new(MICROK8S).join("certs/kubelet.crt"),
            Distribution::K0s => Path::new(K0S).join("kubelet/pki/kubelet-client-current.pem"),
            Distribution::Kubeadm => "/var/lib/kubelet/pki/kubelet-client-current.pem".into(),
        };
        let in_file = read_if_present(&path)?
            .map(|text| Pem { origin: path.display().to_string(), bytes: text.into() });
        let of_kubelet = || {
            Location { kubeconfig: Some(KUBELET_CONF.into()), master: None }
                .read()
                .ok()?
                .credential
                .certificate
        };
        let Some(pem) = in_file.or_else(of_kubelet) else { return Ok(()) };
        let chain =
            certificates::read_all(&pem).map_err(|error| Error::Failed(error.to_string()))?;
        let certificate = Certificate::parse(&chain[0]);
        match certificate.as_ref().and_then(|it| it.common_name()?.strip_prefix("system:node:")) {
            Some(name) => {
                found.set("hostname-override", name, &format!("the name in {}", pem.origin))
            }
            None => Ok(()),
        }
    }

    /// For a node on which kube-proxy cannot be asked.
    pub fn find_kube_proxys_settings(&self, found: &mut Found) -> Result<(), Error> {
        let packaged = match self {
            Distribution::Rancher(_) => include_str!("../../../cross/package/environment/k3s"),
            Distribution::K0s => include_str!("../../../cross/package/environment/k0s"),
            Distribution::MicroK8s | Distribution::Kubeadm => "",
        };
        let mut usual = kube_proxy::from_flags(
            &environment::flags_in(packaged).transpose()?.unwrap_or_default(),
        );
        usual.remove("cluster-cidr");
        found.take(&usual, "the distribution gives it to kube-proxy")?;
        if let Some(text) = read_if_present(FLANNEL)? {
            let lines = text.lines().filter_map(|line| line.split_once('='));
            let ranges = lines
                .filter(|(name, _)| ["FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK"].contains(name));
            set_pod_range(found, ranges.map(|(_, range)| range), FLANNEL)?;
        }
        match self {
            Distribution::Rancher(rancher) => rancher.find_kube_proxys_settings(found),
            Distribution::MicroK8s => {
                let path = format!("{MICROK8S}/args/kube-proxy");
                let text = read_if_present(&path)?.unwrap_or_default();
                let words = text
                    .lines()
                    .filter(|line| !line.starts_with('#'))
                    .flat_map(str::split_whitespace);
                found.take(
                    &kube_proxy_flags(words.map(String::from), &path)?,
                    &format!("from {path}"),
                )
            }
            Distribution::K0s | Distribution::Kubeadm => Ok(()),
        }
    }

    pub fn file_that_disables_kube_proxy(&self) -> Result<File, Error> {
        match self {
            Distribution::Rancher(rancher) if rancher.is_server => {
                Ok(rancher.file_that_disables_kube_proxy())
            }
            _ => Err(Error::Usage(format!(
                "--disable-kube-proxy is for a k3s or RKE2 server, but this node runs {self}"
            ))),
        }
    }

    /// Whether kube-proxy is known to be turned on, although it may not be running now.
    pub fn is_set_to_run_kube_proxy(&self) -> bool {
        matches!(self, Distribution::Rancher(it) if it.is_server && !it.disables_kube_proxy())
    }

    /// `turns_off` is whether this run writes the file that disables kube-proxy.
    pub fn remaining_steps(&self, node: &str, turns_off: bool) -> Vec<String> {
        let switch = match self {
            Distribution::Rancher(rancher) => rancher.remaining_steps(turns_off),
            Distribution::MicroK8s => vec!["Turn kube-proxy off as the section \"MicroK8s\" of docs/install.md says.".into()],
            Distribution::K0s => vec![
                "Once setup has run on every node, set spec.network.kubeProxy.disabled to true in k0s's config.".into(),
            ],
            Distribution::Kubeadm => vec![
                "Once for the cluster, patch kube-proxy's DaemonSet as docs/install.md says.".into(),
                format!("Move kube-proxy off this node: kubectl label node {node} edge-kube-proxy=true"),
            ],
        };
        let check = "Check that a switch would change nothing: sudo edge-kube-proxy doctor";
        let wait = format!("Check that this node has switched: {GATE}");
        [vec![check.into()], switch, vec![wait]].concat()
    }
}

pub fn set_pod_range<'a>(
    found: &mut Found,
    ranges: impl Iterator<Item = &'a str>,
    place: &str,
) -> Result<(), Error> {
    let ranges = Vec::from_iter(ranges.map(str::trim).filter(|range| !range.is_empty()));
    if ranges.is_empty() {
        Ok(())
    } else {
        found.set("cluster-cidr", &ranges.join(","), &format!("from {place}"))
    }
}

/// The flags that we take over, of kube-proxy's command line as `place` has it.
pub fn kube_proxy_flags(words: impl Iterator<Item = String>, place: &str) -> Result<Values, Error> {
    let flags = Invocation::parse(words).map_err(|error| about(place, error))?.flags;
    let Some(path) = flags.path("config") else { return Ok(kube_proxy::from_flags(&flags)) };
    let text = read_if_present(&path)?.unwrap_or_default();
    kube_proxy::from_config_file(&text).map_err(|error| about(&path, error))
}
