//! Every metric: its name, type and help, and where its samples come from.

use std::fmt::Display;

use control::{FINDING_KINDS, FamilyView};
use model::kernel::Feature;
use model::net::Family;
use rules::iptables::Table;

use super::{FamilyCounters, Samples, process};
use crate::histogram::{Buckets, Histogram};
use crate::status::Status;

type Metric = (&'static str, &'static str, &'static str, fn(&mut Samples, &Status));

#[rustfmt::skip]
pub static METRICS: &[Metric] = &[
    ("kubeproxy_sync_proxy_rules_duration_seconds", "histogram", "How long syncs take.",
        |out, s| histogram(out, s, |f| &f.syncs)),
    ("kubeproxy_sync_full_proxy_rules_duration_seconds", "histogram", "Duration of full syncs, which first list the rules in the kernel.",
        |out, s| histogram(out, s, |f| &f.full_syncs)),
    ("kubeproxy_sync_partial_proxy_rules_duration_seconds", "histogram", "Duration of partial syncs, which write only what changed.",
        |out, s| histogram(out, s, |f| &f.partial_syncs)),
    ("kubeproxy_conntrack_reconciler_sync_duration_seconds", "histogram", "How long searches for stale conntrack entries take.",
        |out, s| histogram(out, s, |f| &f.conntrack_cleanups)),
    ("kubeproxy_network_programming_duration_seconds", "histogram", "Time from a pod or Service change until its rules are in the kernel.",
        |out, s| histogram(out, s, |f| &f.programming)),
    ("kubeproxy_sync_proxy_rules_last_timestamp_seconds", "gauge", "When the rules were last written, or checked and found correct.",
        |out, s| by_family(out, s, |f, _| s.wall_time(f.last_updated))),
    ("kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds", "gauge", "When a sync was last asked for.",
        |out, s| by_family(out, s, |f, _| s.wall_time(f.last_queued))),
    ("kubeproxy_sync_proxy_rules_endpoint_changes_pending", "gauge", "Endpoint changes waiting for a sync.",
        |out, s| out.add(&[], s.control.changes().1.slices)),
    ("kubeproxy_sync_proxy_rules_endpoint_changes_total", "counter", "Endpoint changes seen.",
        |out, s| out.add(&[], s.control.changes().0.slices)),
    ("kubeproxy_sync_proxy_rules_service_changes_pending", "gauge", "Service changes waiting for a sync.",
        |out, s| out.add(&[], s.control.changes().1.services)),
    ("kubeproxy_sync_proxy_rules_service_changes_total", "counter", "Service changes seen.",
        |out, s| out.add(&[], s.control.changes().0.services)),
    ("kubeproxy_sync_proxy_rules_iptables_total", "gauge", "Rules that the proxy owns, by table. Native rules and map elements all count as nat.",
        |out, s| pair(out, s, "table", Table::BOTH.map(Table::name), |f, _| f.rules)),
    ("kubeproxy_sync_proxy_rules_iptables_last", "gauge", "Rules written by the last sync, by table.",
        |out, s| pair(out, s, "table", Table::BOTH.map(Table::name), |_, counted| counted.rules_last_written)),
    ("kubeproxy_sync_proxy_rules_iptables_restore_failures_total", "counter", "Failed runs of iptables-restore.",
        |out, s| by_family(out, s, |_, counted| counted.restore_failures)),
    ("kubeproxy_sync_proxy_rules_iptables_partial_restore_failures_total", "counter", "Failed runs of iptables-restore in partial syncs.",
        |out, s| by_family(out, s, |_, counted| counted.partial_restore_failures)),
    ("kubeproxy_sync_proxy_rules_nftables_sync_failures_total", "counter", "Failed writes of the native nftables rules.",
        |out, s| by_family(out, s, |_, counted| counted.native_failures)),
    ("kubeproxy_conntrack_reconciler_deleted_entries_total", "counter", "Stale UDP flows deleted.",
        |out, s| by_family(out, s, |_, counted| counted.flows_deleted)),
    ("kubeproxy_sync_proxy_rules_no_local_endpoints_total", "gauge", "Service ports with traffic policy Local and no local endpoint.",
        |out, s| pair(out, s, "traffic_policy", ["internal", "external"], |f, _| f.without_local_endpoints)),
    ("kubeproxy_proxy_healthz_total", "counter", "Answers of /healthz, by code.",
        |out, s| answers(out, s.health.answers()[0])),
    ("kubeproxy_proxy_livez_total", "counter", "Answers of /livez, by code.",
        |out, s| answers(out, s.health.answers()[1])),
    ("rest_client_requests_total", "counter", "Requests to the API server, by status code, method and host.",
        requests),
    ("rest_client_request_duration_seconds", "histogram", "How long the API server takes to begin its answer, without watches.",
        request_durations),

    ("edge_kube_proxy_build_info", "gauge", "Always 1, with the version and architecture as labels.",
        |out, _| out.add(&[("version", &env!("CARGO_PKG_VERSION")), ("arch", &std::env::consts::ARCH)], 1)),
    ("edge_kube_proxy_backend_info", "gauge", "Always 1, with the backend in use as a label: legacy or nft for iptables, or native.",
        |out, s| s.control.engine().iter().for_each(|backend| out.add(&[("backend", backend)], 1))),
    ("edge_kube_proxy_services", "gauge", "Services with a ClusterIP in each family.",
        |out, s| by_family(out, s, |f, _| f.services)),
    ("edge_kube_proxy_kernel_feature_missing", "gauge", "1 for each feature that the kernel lacks, with its module.",
        missing_features),
    ("edge_kube_proxy_problems", "gauge", "Current problems, by reason; troubleshooting.md lists the reasons.",
        |out, s| s.records.problems.counts().for_each(|(reason, count)| out.add(&[("reason", &reason)], count))),
    ("edge_kube_proxy_data_age_seconds", "gauge", "How long the proxy's copy of the cluster's objects may have been out of date; 0 while all watches are open.",
        |out, s| out.add(&[], s.control.data_age(s.now).as_secs_f64())),
    ("edge_kube_proxy_source_failures_total", "counter", "Failed attempts to read the API server or file.",
        |out, s| out.add(&[], s.control.source_failures())),
    ("edge_kube_proxy_credential_expiry_timestamp_seconds", "gauge", "When the client certificate or token expires, if it states an expiry.",
        |out, s| s.control.credential_expiry().iter().for_each(|expiry| out.add(&[], expiry))),
    ("edge_kube_proxy_repairs_total", "counter", "Times that the rules were repaired after another program changed them.",
        |out, s| by_family(out, s, |_, counted| counted.repairs)),
    ("edge_kube_proxy_refused_services", "gauge", "Services whose newest rules the kernel refuses.",
        |out, s| by_family(out, s, |f, _| f.refused_services)),
    ("edge_kube_proxy_service_routes", "gauge", "Routes added for ClusterIPs.",
        |out, s| by_family(out, s, |f, _| f.routes)),
    ("edge_kube_proxy_snapshot_writes_total", "counter", "Writes to the snapshot.",
        |out, s| out.add(&[], s.control.snapshot_writes().0)),
    ("edge_kube_proxy_snapshot_written_bytes_total", "counter", "Bytes written to the snapshot.",
        |out, s| out.add(&[], s.control.snapshot_writes().1)),
    ("edge_kube_proxy_failover_endpoints", "gauge", "Endpoints that failover has left out, holds, or has found reassigned to another pod or moved to a new address.",
        failover_endpoints),
    ("edge_kube_proxy_failover_probed_endpoints", "gauge", "Endpoints in use that have been probed, by whether they have ever answered.",
        |out, s| [(true, s.control.probed_endpoints()), (false, s.control.unprobeable().count())].iter().for_each(|(is_so, count)| out.add(&[("answered", is_so)], count))),
    ("edge_kube_proxy_failover_changes_total", "counter", "Times that an endpoint was left out, held, found reassigned or found moved.",
        |out, s| FINDING_KINDS.iter().zip(s.control.finding_counts()).for_each(|(state, count)| out.add(&[("state", state)], count))),
    ("edge_kube_proxy_failover_probe_rounds_total", "counter", "Rounds of probes sent to endpoints.",
        |out, s| out.add(&[], s.control.probe_rounds())),
    ("edge_kube_proxy_children_cpu_seconds_total", "counter", "CPU time of the iptables processes.",
        |out, _| out.add(&[], process::children_cpu_seconds())),

    ("process_cpu_seconds_total", "counter", "User and system CPU time.", |out, _| out.add(&[], process::cpu_seconds())),
    ("process_resident_memory_bytes", "gauge", "Resident memory.", |out, _| out.add(&[], process::resident_bytes())),
    ("process_virtual_memory_bytes", "gauge", "Virtual memory.", |out, _| out.add(&[], process::virtual_bytes())),
    ("process_open_fds", "gauge", "Open file descriptors.", |out, _| out.add(&[], process::open_descriptors())),
    ("process_max_fds", "gauge", "The limit on open file descriptors.", |out, _| out.add(&[], process::descriptor_limit())),
    ("process_start_time_seconds", "gauge", "When the process started.", |out, _| out.add(&[], process::start_time())),
];

fn by_family<T: Display>(
    out: &mut Samples,
    status: &Status,
    value: impl Fn(&FamilyView, &FamilyCounters) -> T,
) {
    for (family, view) in status.families() {
        out.add(&[("ip_family", &family)], value(&view, &status.records.counters.families[family]));
    }
}

fn histogram<B: Buckets>(
    out: &mut Samples,
    status: &Status,
    of: fn(&FamilyCounters) -> &Histogram<B>,
) {
    for (family, counters) in status.records.counters.families.iter() {
        out.add_histogram(&[("ip_family", &family)], of(counters));
    }
}

fn pair(
    out: &mut Samples,
    status: &Status,
    label: &str,
    names: [&str; 2],
    of: fn(&FamilyView, &FamilyCounters) -> [usize; 2],
) {
    for (family, view) in status.families() {
        let counters = &status.records.counters.families[family];
        for (name, value) in names.iter().zip(of(&view, counters)) {
            out.add(&[("ip_family", &family), (label, name)], value);
        }
    }
}

fn answers(out: &mut Samples, [passed, failed]: [u64; 2]) {
    out.add(&[("code", &200)], passed);
    out.add(&[("code", &503)], failed);
}

fn requests(out: &mut Samples, status: &Status) {
    for ((host, method), requests) in status.requests.lock().iter() {
        for (code, count) in &requests.by_code {
            let code = code.map_or("<error>".into(), |code| code.to_string());
            out.add(&[("code", &code), ("host", host), ("method", method)], count);
        }
    }
}

fn request_durations(out: &mut Samples, status: &Status) {
    for ((host, method), requests) in status.requests.lock().iter() {
        out.add_histogram(&[("host", host), ("verb", method)], &requests.durations);
    }
}

fn failover_endpoints(out: &mut Samples, status: &Status) {
    for (kind, state) in FINDING_KINDS.iter().enumerate() {
        let entries = status.control.findings().iter().filter(|entry| entry.kind() == kind);
        out.add(&[("state", state)], entries.count());
    }
}

fn missing_features(out: &mut Samples, status: &Status) {
    for family in Family::BOTH {
        for (feature, gap) in
            status.control.probe(family).iter().flat_map(|probe| probe.reportable())
        {
            let name = Feature::name(feature);
            out.add(&[("feature", &name), ("ip_family", &family), ("module", &gap.module)], 1);
        }
    }
}
