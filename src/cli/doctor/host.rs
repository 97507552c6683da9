//! Checks of sysctls, routes and the conntrack table.

use super::{CheckContext, Report, Severity};
use crate::host::{routes, sysctl};

pub fn check(context: &CheckContext, report: &mut Report) {
    let settings = &context.sources.settings;
    let switch_on = |path| format!("sysctl -w {}=1", sysctl::dotted(path));
    for family in context.families_in_use() {
        if sysctl::read(sysctl::forwarding(family)) == Some(0) {
            let problem =
                format!("{family} forwarding is off, so pods and outside clients reach no Service");
            report.error("forwarding", problem, switch_on(sysctl::forwarding(family)));
        }
        if !context.node_configs[family].unfiltered_bridges.is_empty()
            && sysctl::read(sysctl::bridge_filter(family)) == Some(0)
        {
            let problem = format!(
                "bridged {family} pods bypass iptables, so they lose each other's addresses through Services"
            );
            report.warning("br_netfilter", problem, switch_on(sysctl::bridge_filter(family)));
        }
        let mut cluster_ips =
            context.cluster.iter().flat_map(|cluster| cluster.cluster_ips(family));
        let running = context.sources.running.as_ref();
        // A family that the kernel cannot serve gets no routes, and has a finding of its own.
        let can_serve = running.is_none_or(|proxy| proxy.capabilities[family].can_serve());
        if let Some(ip) = cluster_ips.find(|ip| can_serve && !routes::reaches(*ip)) {
            let problem = format!(
                "no route covers ClusterIP {ip}, so this node's programs get \"network is unreachable\""
            );
            let by_hand = format!("ip route add {ip} dev INTERFACE");
            let fix = if context.node_configs[family].local_ips.is_empty() {
                format!("give this node an {family} address")
            } else if !settings.service_routes {
                format!("run the proxy with --service-routes=true, or: {by_hand}")
            } else if running.is_none_or(|proxy| proxy.standby.is_some()) {
                format!("the proxy adds a route once it is at work; until then: {by_hand}")
            } else {
                format!("the proxy's log says why it has added no route; by hand: {by_hand}")
            };
            report.error("route", problem, fix);
        }
    }
    if let (Some(count), Some(limit)) =
        (sysctl::read(sysctl::CONNTRACK_COUNT), sysctl::read(sysctl::CONNTRACK_MAX))
        && limit > 0
        && count >= limit - limit / 10
    {
        let severity =
            if count >= limit - limit / 100 { Severity::Error } else { Severity::Warning };
        let problem = format!(
            "the conntrack table holds {count} of {limit} flows; when full, new connections are dropped"
        );
        let fix = format!("sysctl -w {}={}", sysctl::dotted(sysctl::CONNTRACK_MAX), limit * 2);
        report.add(severity, "conntrack", problem, fix);
    }
    // Only an active proxy has tried to set the conntrack sysctls.
    if context.sources.running.as_ref().is_some_and(|proxy| proxy.standby.is_none()) {
        for (path, wanted) in sysctl::conntrack_changes(&settings.conntrack) {
            let name = sysctl::dotted(&path);
            let problem = format!("{name} is not {wanted}; it is read-only here, or was changed");
            report.warning("sysctl", problem, format!("on the host: echo {wanted} > {path}"));
        }
    }
}
