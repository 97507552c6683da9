use std::rc::Rc;

use model::firewall::{Audit, Commit, Damage, Drift, Fault, ProbeScope, Refusal, SyncError};
use model::kernel::{Absence, Feature, Probe};
use model::net::{Family, Protocol};
use model::objects::{Object, Service, ServicePort};
use model::{Cluster, Effects, Host, NodeConfig, PortPlan};

use super::{LEGACY, lacking, settings, step};
use crate::sync::{FamilySyncer, Inputs};
use crate::{Action, FirewallAction, HostAction, Origin};

#[derive(Clone, Debug)]
enum Input {
    Nothing,
    /// A Service changes. It has one port of this protocol.
    Changes(Protocol),
    Committed,
    /// The commit succeeded, but for the Service.
    Refused,
    CommitFails(Fault, Damage),
    Polled(Drift),
    Audited(Damage),
    AuditFails,
    Probed(Probe),
    Swept(bool),
}

use Input::*;

fn rejected() -> Input {
    CommitFails(Fault::Rejected(Default::default()), Damage::None)
}

fn killed(damage: Damage) -> Input {
    CommitFails(Fault::Netlink("no memory".into()), damage)
}

fn describe(action: &Action) -> Option<&'static str> {
    Some(match action {
        Action::Firewall(FirewallAction::Commit(request, _)) if request.bisect => "bisect",
        Action::Firewall(FirewallAction::Commit(request, _)) if request.is_whole => "write all",
        Action::Firewall(FirewallAction::Commit(request, _)) if request.repair => "repair",
        Action::Firewall(FirewallAction::Commit(..)) => "write",
        Action::Firewall(FirewallAction::Audit(_)) => "audit",
        Action::Firewall(FirewallAction::Probe(_, ProbeScope::Gaps(_))) => "probe gaps",
        Action::Firewall(FirewallAction::Probe(..)) => "probe",
        Action::Host(HostAction::Sweep(..)) => "sweep",
        _ => return None,
    })
}

/// Starts after the first sync, at time 0. Each row is a time, what happens then, and in words what
/// must follow: the actions, the reasons of the problems, and `503` if the rules are not in force.
#[track_caller]
fn play(probe: Probe, rows: &[(f64, Input, &str)]) {
    let (settings, mut cluster) = (settings(), Cluster::default());
    let node_config = NodeConfig::new(Family::V4, &settings, &Cluster::default(), &Host::default());
    let mut syncer = FamilySyncer::new(Family::V4);
    syncer.open(LEGACY, Some(Rc::new(probe)), &mut step(0.0));
    let (first_sync, mut port, mut is_listing) =
        ([(0.0, Nothing, "write all 503"), (0.0, Committed, "")], 0, true);
    for (now, input, wanted) in first_sync.iter().chain(rows) {
        let step = &mut step(*now);
        let audit = |damage| Audit { damage, ..Audit::default() };
        match input.clone() {
            Nothing => {}
            Changes(protocol) => {
                port += 1;
                let ports =
                    [ServicePort { name: "".into(), protocol, port, node_port: None }].into();
                let cluster_ips = [[10, 96, 0, 1].into()].into();
                let service =
                    Service { name: "a/b".into(), cluster_ips, ports, ..Service::default() };
                cluster.put(Object::Service(service.into()).into_item());
                syncer.writing.take_in(&cluster.take_changes(), 1, step.now);
            }
            Committed | Refused => {
                let plans = PortPlan::all(&cluster, "a/b", &node_config);
                let is_udp = plans.iter().any(|plan| plan.port.protocol == Protocol::Udp);
                let reduction = model::Reduction::NoEndpoints;
                let refusal = || Refusal { service: "a/b".into(), why: "".into(), reduction };
                let commit = Commit {
                    effects: Vec::from_iter(is_udp.then(|| ("a/b".into(), Effects::of(&plans)))),
                    refused: Vec::from_iter(matches!(input, Refused).then(refusal)),
                    audit: is_listing.then(|| audit(Damage::None)),
                    has_changed: true,
                    ..Commit::default()
                };
                syncer.committed(Ok(commit), &settings, step);
            }
            CommitFails(fault, damage) => {
                let error = SyncError { fault, audit: Some(audit(damage)), partial_failed: false };
                syncer.committed(Err(error), &settings, step);
            }
            Polled(drift) => syncer.auditing.polled(drift, step.now),
            Audited(damage) => syncer.audited(Ok(audit(damage)), &settings, step),
            AuditFails => syncer.audited(Err(Fault::Locked), &settings, step),
            Probed(probe) => drop(syncer.probed(Ok(probe), step.now)),
            Swept(has_worked) => {
                let outcome =
                    if has_worked { Ok(1) } else { Err(std::io::ErrorKind::OutOfMemory.into()) };
                syncer.sweeping.swept(Family::V4, outcome, &mut syncer.served, step);
            }
        }
        let inputs = Inputs {
            cluster: &cluster,
            origin: Origin::Live,
            node_config: Some(&node_config),
            other_writes_since: None,
            spares_kube_proxy: true,
        };
        syncer.advance(&inputs, step);
        let (mut words, mut problems) =
            (Vec::from_iter(step.actions.iter().filter_map(describe)), Vec::new());
        if let Some(commit) =
            words.iter().find(|it| ["write", "write all", "repair", "bisect"].contains(it))
        {
            is_listing = *commit != "write";
        }
        syncer.problems(step.now, &mut problems);
        let reasons = Vec::from_iter(problems.iter().map(|problem| problem.reason.to_string()));
        words.extend(reasons.iter().map(String::as_str));
        words.extend((!syncer.writing.is_in_force(step.now, &settings)).then_some("503"));
        assert_eq!(words.join(" "), *wanted, "after {input:?} at {now}");
    }
}

const CHANGES: Input = Changes(Protocol::Tcp);

#[test]
fn a_change_is_written_at_once_and_only_churn_earns_a_rest() {
    play(
        Probe::default(),
        &[
            (1.0, CHANGES, "write"),
            (1.5, Committed, ""),
            (1.5, CHANGES, "write"),
            (1.6, CHANGES, ""),
            (2.0, Committed, ""),
            (2.4, Nothing, ""),
            (2.5, Nothing, "write"),
        ],
    );
}

#[test]
fn a_failed_write_is_retried_and_fails_health_only_if_the_rules_are_gone_or_long_overdue() {
    play(
        Probe::default(),
        &[
            (1.0, CHANGES, "write"),
            (1.0, killed(Damage::None), "SyncFailing"),
            (1.1, Nothing, "write SyncFailing"),
            (1.1, killed(Damage::Gone), "SyncFailing 503"),
            (1.2, Nothing, "SyncFailing 503"),
            (1.3, Nothing, "write SyncFailing 503"),
            (1.3, killed(Damage::None), "SyncFailing"),
            (60.9, Nothing, "write SyncFailing"),
            (61.0, Nothing, "SyncFailing 503"),
            (61.0, Committed, "audit"),
        ],
    );
}

#[test]
fn a_rejected_write_leads_to_a_probe_and_then_to_a_fallback_or_a_bisection() {
    let rejection = [(1.0, CHANGES, "write"), (1.0, rejected(), "probe"), (5.0, Nothing, "")];
    let fallback = [(6.0, Probed(lacking(Feature::Comment, Absence::NotBuilt)), "write all")];
    play(Probe::default(), &[&rejection[..], &fallback].concat());
    let bisection = [
        (6.0, Probed(Probe::default()), "bisect"),
        (6.0, Refused, "ServiceRefused"),
        (6.1, Nothing, "write ServiceRefused"),
        (6.1, Refused, "ServiceRefused"),
        (6.2, Nothing, "ServiceRefused"),
        (6.3, Nothing, "write ServiceRefused"),
        (6.3, Committed, ""),
    ];
    play(Probe::default(), &[&rejection[..], &bisection].concat());
}

#[test]
fn a_missing_feature_is_probed_for_less_and_less_often() {
    let gap = || lacking(Feature::Recent, Absence::NotBuilt);
    play(
        gap(),
        &[
            (1.9, Nothing, ""),
            (2.0, Nothing, "probe gaps"),
            (2.0, Probed(gap()), ""),
            (5.9, Nothing, ""),
            (6.0, Nothing, "probe gaps"),
            (6.0, Probed(Probe::default()), "write all"),
        ],
    );
}

#[test]
fn audits_follow_drift_and_the_sync_period_and_never_overlap_a_write() {
    play(
        Probe::default(),
        &[
            (1.0, Polled(Drift::None), ""),
            (2.0, Polled(Drift::Likely), "audit"),
            (2.0, CHANGES, ""),
            (2.0, Audited(Damage::Gone), "repair"),
            (2.0, Polled(Drift::Likely), ""),
            (2.0, Committed, "RulesDisturbed"),
            (31.9, Nothing, ""),
            (32.0, Nothing, "audit"),
            (32.0, CHANGES, ""),
            (35.0, AuditFails, "write SyncFailing"),
            (35.1, Committed, "SyncFailing"),
            (38.0, Nothing, "audit SyncFailing"),
            (38.0, Audited(Damage::None), ""),
        ],
    );
}

#[test]
fn stale_udp_flows_are_swept_after_the_commit_and_again_after_a_failure() {
    play(
        Probe::default(),
        &[
            (1.0, Changes(Protocol::Udp), "write"),
            (1.0, Committed, "sweep"),
            (1.0, Swept(false), "ConntrackFailing"),
            (1.1, Nothing, "sweep ConntrackFailing"),
            (1.1, Swept(true), ""),
        ],
    );
}

#[test]
fn a_sweep_spares_the_flows_to_an_endpoint_that_is_written_while_it_runs() {
    use model::objects::{Endpoint, Group, Slice, SlicePort};
    let (settings, protocol, ip) =
        (settings(), Protocol::Udp, |last| std::net::IpAddr::from([10, 0, 0, last]));
    let ports = [ServicePort { name: "".into(), protocol, port: 53, node_port: None }].into();
    let (name, cluster_ips) = ("a/b".into(), [ip(1)].into());
    let service =
        Object::Service(Service { name, cluster_ips, ports, ..Service::default() }.into());
    let slice = |last| {
        let (ready, serving, terminating, node, hints, pod) = (true, true, false, None, None, None);
        let endpoints = [Endpoint { ip: ip(last), ready, serving, terminating, node, hints, pod }];
        let ports = [SlicePort { name: "".into(), protocol, port: 53 }].into();
        let groups = [Group { ports, endpoints: endpoints.into() }].into();
        let (name, service) = ("a/b-1".into(), "a/b".into());
        Object::Slice(Slice { name, service, groups, triggered_at: None }.into()).into_item()
    };
    // The next commit begins after the sweep, or in the same step and just before it.
    for begins_later in [true, false] {
        let mut cluster = Cluster::of([service.clone().into_item(), slice(2)]);
        let node_config =
            NodeConfig::new(Family::V4, &settings, &Cluster::default(), &Host::default());
        let (mut syncer, step) = (FamilySyncer::new(Family::V4), &mut step(0.0));
        syncer.open(LEGACY, Some(Rc::default()), step);
        let advance = |syncer: &mut FamilySyncer, cluster: &Cluster, step: &mut _| {
            let (origin, node_config) = (Origin::Live, Some(&node_config));
            let (other_writes_since, spares_kube_proxy) = (None, true);
            let inputs =
                Inputs { cluster, origin, node_config, other_writes_since, spares_kube_proxy };
            syncer.advance(&inputs, step);
        };
        advance(&mut syncer, &cluster, step);
        let effects = Effects::of(&PortPlan::all(&cluster, "a/b", &node_config));
        let (effects, audit) = (vec![("a/b".into(), effects)], Some(Audit::default()));
        syncer.committed(Ok(Commit { effects, audit, ..Commit::default() }), &settings, step);
        if begins_later {
            advance(&mut syncer, &cluster, step);
        }
        cluster.put(slice(3));
        syncer.writing.take_in(&cluster.take_changes(), 1, step.now);
        advance(&mut syncer, &cluster, step);
        let mut actions = step.actions.iter();
        let Some(Action::Host(HostAction::Sweep(_, sweep))) =
            actions.find(|it| describe(it) == Some("sweep"))
        else {
            panic!("no sweep began");
        };
        let is_stale = |last| {
            let (sent_to, leads_to) = ((ip(1), 53).into(), (ip(last), 53).into());
            sweep.is_stale(model::Flow { sent_to, leads_to, is_answered: true }, &|_| false)
        };
        assert_eq!([2, 3, 4].map(is_stale), [false, false, true], "{begins_later}");
    }
}
