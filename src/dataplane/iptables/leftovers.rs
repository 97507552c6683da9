//! What kube-proxy's IPVS and nftables modes leave behind. It is reported, never removed.

use super::evidence::Evidence;
use super::fingerprint;
use crate::config::Backend;
use crate::host::addresses;

/// Each kind of leftover, and the command that removes it.
pub fn find(evidence: &Evidence) -> Vec<(String, String)> {
    let mut found = Vec::new();
    let has_interface =
        addresses::links().is_ok_and(|links| links.iter().any(|link| link.name == "kube-ipvs0"));
    if has_interface
        || Backend::BOTH.into_iter().any(|backend| evidence.has(backend, |t| t.ipvs_leftovers))
    {
        let what =
            "kube-proxy's IPVS mode has left state behind, which may capture Service traffic";
        found.push((
            what.into(),
            "kube-proxy --cleanup, or: ipvsadm --clear; ip link delete kube-ipvs0".into(),
        ));
    }
    for (family, _) in fingerprint::nft_tables()
        .unwrap_or_default()
        .iter()
        .filter(|(_, name)| name == "kube-proxy")
    {
        let what = format!(
            "kube-proxy's nftables mode has left its {family} table behind, which may capture Service traffic"
        );
        found.push((what, format!("nft delete table {} kube-proxy", family.pick("ip", "ip6"))));
    }
    found
}
