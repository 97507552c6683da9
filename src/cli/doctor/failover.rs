//! Reports what the running proxy's failover has found.

use std::net::{IpAddr, SocketAddr};

use super::{CheckContext, Report};
use crate::clock;

const CHECK: &str = "failover";
const MAX_NAMED: usize = 5;

/// With a `service`, only its endpoints are reported.
pub fn check(context: &CheckContext, service: Option<&str>, report: &mut Report) {
    let Some(proxy) = &context.sources.running else { return };
    let matters = |ip: IpAddr| {
        service.zip(context.cluster.as_ref()).is_none_or(|(name, cluster)| {
            let groups = cluster.slices_of(name).iter().flat_map(|slice| &slice.groups);
            groups.flat_map(|group| &group.endpoints).any(|endpoint| endpoint.ip == ip)
        })
    };
    for found in proxy.findings.iter().filter(|it| matters(it.finding.ip)) {
        let problem = format!("since {}, {}", clock::rfc3339(found.since), found.description);
        report.warning(
            CHECK,
            problem,
            "mend the pod, its node or the link; this then ends by itself",
        );
    }
    let mut unprobeable = proxy.unprobeable.iter().filter(|address| matters(address.ip()));
    let named = Vec::from_iter(unprobeable.by_ref().take(MAX_NAMED).map(SocketAddr::to_string));
    if !named.is_empty() {
        let more = match unprobeable.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        let problem = format!(
            "these endpoints cannot be probed, so failover leaves them out only when their whole node is dead: {}{more}",
            named.join(", ")
        );
        report.warning(CHECK, problem, "if a NetworkPolicy guards them, let it admit the nodes");
    }
}
