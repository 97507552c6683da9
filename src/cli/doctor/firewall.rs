//! Checks of the kernel's features, the backends, other proxies, and the rules themselves.

use std::time::Duration;

use control::engine::is_ours_alone;
use control::problems::{self, SPLIT_FIX};
use control::{Origin, Reason};
use model::Cluster;
use model::firewall::{Context, Engine, Fault, ScanMode, Store, Tables};
use model::kernel::Feature;
use model::net::{Family, Protocol};
use model::settings::Backend;
use rules::iptables::Planner;
use rules::nftables::{GUARD_TABLE, NAT_PREROUTING, SERVICES, TABLE, TablePlanner};

use super::drop_rule::DropRule;
use super::{CheckContext, Report, Severity};
use crate::cli::inspection::{Inspection, ProbedEngine};
use crate::cli::sources::Sources;
use crate::dataplane::HostFirewall;
use crate::dataplane::native::Kernel;
use crate::host::addresses;
use crate::status::other_proxy;

const START: &str = "systemctl enable --now edge-kube-proxy";

/// The command that shows the running proxy's log.
pub fn read_log(sources: &Sources) -> &'static str {
    match &sources.running {
        Some(proxy) if proxy.is_in_pod || proxy.is_in_other_mount_ns => {
            "read the log of the proxy's pod with `kubectl -n kube-system logs`"
        }
        _ => "journalctl -u edge-kube-proxy -n 50",
    }
}

pub async fn check(context: &CheckContext, report: &mut Report) {
    let (settings, running) = (&context.sources.settings, context.sources.running.as_ref());
    let (firewall, in_use) = (&context.firewall, running.and_then(|proxy| proxy.engine));
    let system = &firewall.iptables.0;
    if running.is_some_and(|proxy| proxy.is_in_other_mount_ns)
        && lacks_its_tools(context, in_use).await
    {
        let why = "that takes the iptables tools of the proxy's pod; run doctor there too";
        report.untested.push(format!("the kernel's features and the rules, because {why}"));
        return match &context.other_proxy {
            Some(other_proxy) => report_standby(other_proxy, report),
            None => own_problems(context, true, report),
        };
    }
    let scan_mode = in_use.map_or(ScanMode::WithoutTools, Engine::scan_mode);
    let mut inspection = Inspection::new(firewall, scan_mode).await;
    let choice = match inspection.probe_engine(settings, in_use).await {
        Ok(choice) => choice,
        Err(error @ Fault::NoPermission) => {
            return report.latent_error("permission", error, "sudo edge-kube-proxy doctor");
        }
        Err(error @ Fault::Locked) => {
            return report.latent_error("lock", error, "fuser -v /run/xtables.lock");
        }
        Err(fault) => return report.latent_error("iptables", &fault, fix_for(&fault)),
    };
    kernel_gaps(context, &choice, report);
    let (facts, engine) = (&inspection.facts, choice.chosen.engine);
    if let Some(split) = engine.backend().and_then(|ours| problems::split_backends(facts, ours)) {
        report.warning("split-backends", split, SPLIT_FIX);
    }

    for family in context.families_in_use() {
        for tables in Backend::BOTH.map(|backend| Tables { backend, family }) {
            if facts.rules(tables.into()).forward_is_closed {
                system.find_tools().await;
                let drop_rule = DropRule::forward_policy(system.command(tables));
                let problem = format!(
                    "{drop_rule} has no exception for connections to pods, so Services, Local load balancers and hostPorts may fail"
                );
                let fix = drop_rule.fix(&context.ranges_to_admit(family, None));
                report.warning("forward-policy", problem, fix);
            }
        }
    }
    if let Some(other_proxy) = &context.other_proxy {
        if running.is_none() && Store::all().any(|store| is_ours_alone(facts, store)) {
            let problem = "rules of edge-kube-proxy are left behind, and may capture traffic that kube-proxy does not serve";
            report.warning("leftovers", problem, "edge-kube-proxy cleanup");
        }
        return report_standby(other_proxy, report);
    }
    if let Some(pid) = other_proxy::kube_proxy_process() {
        let problem =
            format!("kube-proxy is running as process {pid}, so two proxies serve this node");
        report.warning("other-proxy", problem, "stop one of them; docs/install.md says how");
    }
    // A running proxy removes these leftovers itself, and reports a problem if it cannot.
    if running.is_none() {
        let fix = "start the proxy, or: edge-kube-proxy cleanup";
        if facts.any(Engine::Native, |rules| rules.kube_proxy_rules) {
            let problem = "kube-proxy's nftables mode has left its table behind, so a deleted Service may still answer";
            report.warning("leftovers", problem, fix);
        }
        if addresses::read().is_ok_and(|host| host.ipvs_footprint > 0) {
            let problem = "kube-proxy's IPVS mode has left state behind, so a deleted Service may still answer";
            report.warning("leftovers", problem, fix);
        }
        let problem =
            "no proxy is running, so the rules no longer follow changes to Services and pods";
        report.latent_error("not-running", problem, START);
    }
    own_problems(context, false, report);
    for family in context.families_in_use() {
        let capabilities = running
            .map_or(choice.probes[family].capabilities(), |proxy| proxy.capabilities[family]);
        let rule_context =
            Context { node_config: context.node_configs[family].clone(), capabilities };
        let store = Store { engine, family };
        if capabilities.can_serve()
            && let Err(fault) = rules(context, store, rule_context, report).await
        {
            report.latent_error("iptables", &fault, fix_for(&fault));
        }
    }
}

async fn lacks_its_tools(context: &CheckContext, in_use: Option<Engine>) -> bool {
    let (system, settings) = (&context.firewall.iptables.0, &context.sources.settings);
    if in_use == Some(Engine::Native) {
        return false;
    }
    system.find_tools().await;
    let has_tools = |backend| system.has_tool(Tables { backend, family: Family::V4 });
    let backend = in_use.and_then(Engine::backend).or(settings.backend);
    !backend.map_or(Backend::BOTH.into_iter().any(has_tools), has_tools)
}

fn report_standby(other_proxy: &str, report: &mut Report) {
    let fix = "to switch, turn kube-proxy off as docs/install.md says";
    let problem = format!("{other_proxy}, so edge-kube-proxy writes no rules");
    report.warning("other-proxy", problem, fix);
}

/// Reports the problems that the running proxy itself has found.
fn own_problems(context: &CheckContext, with_gaps: bool, report: &mut Report) {
    let Some(proxy) = &context.sources.running else { return };
    let log = read_log(&context.sources);
    for (reason, message) in proxy.problems() {
        let (check, fix) = match reason {
            Reason::SyncFailing => ("sync", log),
            Reason::KernelFeatureMissing if with_gaps => {
                ("kernel", "run `edge-kube-proxy probe` in the proxy's pod")
            }
            Reason::ServiceRefused => ("refused-service", "dmesg | tail"),
            Reason::ModeNotInUse => {
                ("mode", "none is needed; `edge-kube-proxy probe --proxy-mode=nftables` tells more")
            }
            Reason::FirewallInTheWay => ("firewall", "install the iptables package"),
            Reason::ProxyLeftovers => ("leftovers", log),
            Reason::PortInUse => ("port", "ss -ltnp"),
            Reason::SnapshotFailing => {
                ("snapshot", "free or remount the disk, or change --state-dir")
            }
            Reason::ConfigRejected => ("config", "mend the file before the next restart"),
            Reason::LocalhostClosed => ("sysctl", "sysctl -w net.ipv4.conf.all.route_localnet=1"),
            Reason::RulesDisturbed => {
                ("disturbed", "stop the firewall service from flushing the proxy's rules")
            }
            _ => continue,
        };
        let severity = match reason {
            Reason::SyncFailing => Severity::LatentError,
            Reason::KernelFeatureMissing if !proxy.capabilities[Family::V4].can_serve() => {
                Severity::Error
            }
            _ => Severity::Warning,
        };
        report.add(severity, check, message, fix);
    }
}

fn fix_for(fault: &Fault) -> &'static str {
    match fault {
        Fault::Aborted { .. } | Fault::Netlink(_) | Fault::RejectsEverything(_) => {
            "see `dmesg`; the node may be short of memory"
        }
        _ => "reinstall the iptables package",
    }
}

/// Reports the missing kernel features that matter to this cluster and host.
fn kernel_gaps(context: &CheckContext, choice: &ProbedEngine, report: &mut Report) {
    let services = || context.cluster.iter().flat_map(Cluster::services);
    let families: Vec<Family> = context.families_in_use().collect();
    for family in families.iter().copied() {
        for (feature, gap) in choice.probes[family].reportable() {
            let said_already =
                family != families[0] && choice.probes[families[0]].gaps.contains_key(&feature);
            let matters = match feature {
                Feature::Sctp => {
                    services().flat_map(|s| &s.ports).any(|port| port.protocol == Protocol::Sctp)
                }
                Feature::BridgeNetfilter => {
                    !context.node_configs[family].unfiltered_bridges.is_empty()
                }
                _ => feature.is_expected(),
            };
            if matters && !said_already {
                let severity =
                    if feature.is_essential() { Severity::Error } else { Severity::Warning };
                let problem = gap.problem(feature, (family == Family::V6).then_some(family));
                report.add(severity, "kernel", problem, &gap.fix);
            }
        }
    }
}

/// Whether the installed rules match `cluster`; without a cluster, any rules do. Returns `None` if
/// the kernel has no Service rules at all.
async fn are_right(
    firewall: &HostFirewall,
    store: Store,
    rule_context: &Context,
    cluster: Option<&Cluster>,
) -> Result<Option<bool>, Fault> {
    let Some(tables) = store.tables() else {
        let mut planner =
            cluster.map(|cluster| TablePlanner::of(rule_context, cluster)).unwrap_or_default();
        let listing = firewall.native.list(store.family, TABLE, Some(planner.chains()))?;
        // An earlier release's table is not compared. It serves until the proxy can replace it.
        if !listing.chains.contains_key(NAT_PREROUTING) {
            let guard_table = firewall.native.list(store.family, GUARD_TABLE, None)?;
            return Ok(guard_table.chains.contains_key(SERVICES).then_some(true));
        }
        planner.record_listing(listing);
        return Ok(Some(cluster.is_none() || planner.is_in_sync()));
    };
    let listing = firewall.iptables.list(tables).await?;
    let is_right = |cluster| {
        let mut planner = Planner::of(rule_context.clone(), cluster);
        // Only the running proxy knows which buckets of sticky clients are in use.
        for (name, mut rules) in planner.with_held_buckets(&listing, &|_, _, _| true) {
            planner.exchange(&name, &mut rules);
        }
        planner.edits_from(&listing).is_empty()
    };
    Ok(listing.scan_result().proxy_rules.then(|| cluster.is_none_or(is_right)))
}

async fn rules(
    context: &CheckContext,
    store: Store,
    rule_context: Context,
    report: &mut Report,
) -> Result<(), Fault> {
    let (Store { engine, family }, firewall) = (store, &context.firewall);
    let running = context.sources.running.as_ref();
    // In these states the rules are meant to differ from the objects.
    let differs_on_purpose = running.is_some_and(|proxy| {
        matches!(proxy.origin, Origin::Snapshot { .. })
            || proxy.problems().any(|(reason, _)| reason == Reason::ServiceRefused)
    });
    let fix = if running.is_some() { read_log(&context.sources) } else { START };
    let cluster = context.cluster.as_ref().filter(|_| !differs_on_purpose);
    let verdict = are_right(firewall, store, &rule_context, cluster).await?;
    if verdict.is_none() {
        let problem = format!("there are no {family} Service rules in the {engine} backend");
        report.error("rules", problem, fix);
    } else if verdict == Some(false) {
        // A running proxy may be in the middle of an update, so compare a few more times.
        let ask = || Sources::find(&Default::default()).ok()?.take_running_cluster();
        for _ in 0..3 {
            let Some((cluster, _)) = running.and_then(|_| ask()) else { break };
            if are_right(firewall, store, &rule_context, Some(&cluster)).await? == Some(true) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(600)).await;
        }
        let problem = format!("the {family} rules differ from what the Services call for");
        report.latent_error("rules", problem, fix);
    }
    Ok(())
}
