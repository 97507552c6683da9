//! `cleanup`: removes a proxy's rules from all three engines, our routes, and what kube-proxy's
//! IPVS mode has left.

use control::engine::{Facts, Progress, Successor, is_ours_alone, removable};
use control::{OtherProxy, timers};
use model::firewall::{Engine, Fault, Removal, ScanMode, Store, Tables};
use model::net::Family;
use model::settings::{Backend, Settings};
use model::{Cluster, IpvsFilter, NodeConfig};
use rules::iptables::reconcile;

use super::inspection::{self, Inspection};
use super::{Error, terminal};
use crate::config::Config;
use crate::dataplane::iptables::system::Loading;
use crate::dataplane::{Firewall, HostFirewall};
use crate::host::service_routes::ServiceRoutes;
use crate::host::{addresses, ipvs, sysctl};
use crate::status::{other_proxy, socket};

const LOCK_ATTEMPTS: usize = 10;

#[derive(Default)]
struct Tally {
    is_dry_run: bool,
    report: String,
    failures: Vec<String>,
}

pub async fn run(settings: &Config) -> Result<(), Error> {
    let refusal = |who: &str| {
        Error::Failed(format!("a proxy is running ({who}); stop it first. Nothing was removed"))
    };
    let unknown = |error| Error::Failed(format!("cannot tell whether a proxy is running: {error}"));
    // A proxy in a pod has its socket under another /run, which only `ask` can find.
    if socket::is_taken().map_err(unknown)? || !matches!(socket::ask(), Ok(None)) {
        return Err(refusal("edge-kube-proxy"));
    }
    let other_proxy = other_proxy::find(settings).await.map_err(unknown)?;
    let firewall = inspection::open(settings, Loading::Never);
    let mut tally = Tally { is_dry_run: settings.values.switch("dry-run"), ..Tally::default() };
    if other_proxy == Some(OtherProxy::Twin) {
        return Err(refusal("edge-kube-proxy"));
    } else if let Some(other_proxy) = other_proxy.map(|it| it.to_string()) {
        remove_beside_kube_proxy(&firewall, &mut tally).await;
        if tally.is_empty() {
            return Err(refusal(&other_proxy));
        }
        tally.report += "kube-proxy is running, so nothing else is removed\n";
    } else if firewall.iptables.0.is_privileged() {
        remove_all(&firewall, &mut tally).await;
        remove_routes(&mut tally);
        if settings.values.switch("cleanup-ipvs")
            && let Err(error) = remove_ipvs(settings, &mut tally)
        {
            let failure = format!("cannot remove what kube-proxy's IPVS mode has left: {error}");
            tally.failures.push(failure);
        }
    } else {
        return Err(Error::Failed(Fault::NoPermission.to_string()));
    }
    terminal::print(if tally.is_empty() { "nothing to remove\n" } else { &tally.report })?;
    let failures = tally.failures;
    if failures.is_empty() { Ok(()) } else { Err(Error::Failed(failures.join("; "))) }
}

impl Tally {
    fn is_empty(&self) -> bool {
        self.report.is_empty() && self.failures.is_empty()
    }

    async fn remove(&mut self, firewall: &HostFirewall, store: Store, removal: Removal) {
        let Store { engine, family } = store;
        if self.is_dry_run {
            self.report += &format!("would remove the {family} rules from the {engine} backend\n");
            return;
        }
        match remove(firewall, store, removal).await {
            Ok(0) => {}
            Ok(chains) => {
                self.report +=
                    &format!("removed {chains} {family} chains from the {engine} backend\n")
            }
            Err(fault) => self.failures.push(fault.to_string()),
        }
    }
}

/// Removes those of our rules that a running kube-proxy has not taken over, once its own serve.
async fn remove_beside_kube_proxy(firewall: &HostFirewall, tally: &mut Tally) {
    let mut inspection = Inspection::new(firewall, ScanMode::WithoutTools).await;
    let is_unclear = |facts: &Facts| {
        let progress = Successor::KubeProxy.progress(facts);
        let awaits = |store: Store| {
            progress[store.family] == Progress::NotBegun && is_ours_alone(facts, store)
        };
        progress.0.contains(&Progress::Serving) && Store::all().any(awaits)
    };
    while is_unclear(&inspection.facts) && inspection.facts.served_for < timers::OTHER_FAMILY_WITHIN
    {
        if inspection.facts.served_for.is_zero() {
            log::warn!(
                "kube-proxy serves only one family; waiting 30 s to see whether it writes the other"
            );
        }
        tokio::time::sleep(timers::POLL_EVERY).await;
        inspection.facts.served_for += timers::POLL_EVERY;
        inspection.scan(ScanMode::WithoutTools).await;
    }
    let facts = &inspection.facts;
    let due = removable(facts, Successor::KubeProxy);
    for (store, removal) in &due {
        tally.remove(firewall, *store, *removal).await;
    }
    let stays =
        |store: &Store| is_ours_alone(facts, *store) && due.iter().all(|(other, _)| other != store);
    if Store::all().any(|store| facts.rules(store).kube_proxy_rules) {
        tally.failures.extend(Store::all().filter(stays).map(|Store { family, .. }| {
            format!("kube-proxy has not written its {family} rules yet, so ours stay; try again when it has")
        }));
    }
}

async fn remove_all(firewall: &HostFirewall, tally: &mut Tally) {
    let facts = Inspection::new(firewall, ScanMode::WithoutTools).await.facts;
    // A localnet guard may go only once `route_localnet` is off. If kubelet has a guard too, the
    // sysctl is not ours to change.
    let is_shut = !tally.is_dry_run
        && has_only_our_guards(firewall, &facts).await
        && sysctl::set(sysctl::ROUTE_LOCALNET, 0).is_ok();
    for (store, mut removal) in removable(&facts, Successor::Nobody) {
        removal.takes_localnet_guard |= is_shut;
        tally.remove(firewall, store, removal).await;
    }
}

/// Whether a proxy has left a localnet guard, and no other program has a stake in one.
async fn has_only_our_guards(firewall: &HostFirewall, facts: &Facts) -> bool {
    let mut has_any = facts.any(Engine::Native, |rules| rules.own_rules || rules.guards_localnet);
    for tables in Backend::BOTH.map(|backend| Tables { backend, family: Family::V4 }) {
        if facts.rules(tables.into()).guards_localnet {
            let listing = firewall.iptables.list_without_tools(tables).await;
            if !listing.is_ok_and(|it| reconcile::guard_is_ours_alone(&it)) {
                return false;
            }
            has_any = true;
        }
    }
    has_any
}

/// Returns how many chains went. Any failure gets a second attempt, and a held lock gets many.
async fn remove(firewall: &HostFirewall, store: Store, removal: Removal) -> Result<usize, Fault> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        match firewall.remove(store, removal).await {
            Err(Fault::Locked) if attempts < LOCK_ATTEMPTS => {}
            Err(_) if attempts == 1 => {}
            outcome => return outcome,
        }
    }
}

fn remove_routes(tally: &mut Tally) {
    for family in Family::BOTH {
        let mut routes = ServiceRoutes::new(family);
        let (verb, count) = match tally.is_dry_run {
            true => ("would remove", routes.count()),
            false => ("removed", routes.update(&[], None).map(|(before, _)| before)),
        };
        match count {
            Ok(0) => {}
            Ok(count) => tally.report += &format!("{verb} {count} {family} routes\n"),
            Err(error) => {
                tally.failures.push(format!("cannot remove the {family} routes: {error}"))
            }
        }
    }
}

fn remove_ipvs(settings: &Settings, tally: &mut Tally) -> std::io::Result<()> {
    let host = addresses::read()?;
    if tally.is_dry_run {
        let line = "would remove what kube-proxy's IPVS mode has left\n";
        tally.report.extend((host.ipvs_footprint > 0).then_some(line));
        return Ok(());
    }
    for family in Family::BOTH {
        // The filter of a cluster without Services keeps nothing.
        let node_config = NodeConfig::new(family, settings, &Cluster::default(), &host);
        let filter = IpvsFilter::new(&Cluster::default(), &node_config, &settings.ipvs_excluded);
        let removed = ipvs::prune(&filter)?;
        tally.report.extend(removed.map(|description| description + "\n"));
    }
    Ok(())
}
