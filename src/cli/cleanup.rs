//! `cleanup`: removes a proxy's rules from both backends, our native tables, and our routes.

use control::{Evidence, is_replaced};
use model::firewall::{Engine, Fault, Removal, ScanMode, ScanResult, Stale, Store, Tables};
use model::net::{Family, PerFamily};
use model::settings::{Backend, Settings};
use rules::iptables::reconcile;

use super::inspection::{self, Inspection};
use super::{Error, terminal};
use crate::dataplane::iptables::system::Loading;
use crate::dataplane::native::Kernel;
use crate::dataplane::{Firewall, HostFirewall};
use crate::host::routes::Routes;
use crate::host::sysctl;
use crate::status::{other_proxy, socket};

const LOCK_ATTEMPTS: usize = 10;

#[derive(Default)]
struct Tally {
    report: String,
    failures: Vec<String>,
}

pub async fn run(settings: &Settings) -> Result<(), Error> {
    let refusal = |who: &str| {
        Error::Failed(format!("a proxy is running ({who}); stop it first. Nothing was removed"))
    };
    let unknown = |error| Error::Failed(format!("cannot tell whether a proxy is running: {error}"));
    // One in a pod shows only by its process.
    if socket::is_taken().map_err(unknown)? || !matches!(socket::ask(), Ok(None)) {
        return Err(refusal("edge-kube-proxy"));
    }
    let other_proxy = other_proxy::find(settings).await.map_err(unknown)?;
    let (firewall, mut tally) = (inspection::open(settings, Loading::Never), Tally::default());
    if let Some(other_proxy) = other_proxy.map(|it| it.to_string()) {
        // kube-proxy takes our iptables rules over, but knows nothing of a native table.
        let evidence = Inspection::of(&firewall, ScanMode::Bare).await.evidence;
        let replaced = replaced_families(&firewall, &evidence, &mut tally);
        remove_native(&firewall, &replaced, false, &mut tally).await;
        if tally.report.is_empty() && tally.failures.is_empty() {
            return Err(refusal(&other_proxy));
        }
        tally.report += "kube-proxy is running, so nothing else was removed\n";
    } else if firewall.iptables.0.is_privileged() {
        remove_iptables(&firewall, &mut tally).await;
        remove_native(&firewall, &Family::BOTH, true, &mut tally).await;
        remove_routes(&mut tally);
    } else {
        return Err(Error::Failed(Fault::NoPermission.to_string()));
    }
    let Tally { report, failures } = tally;
    terminal::print(if report.is_empty() && failures.is_empty() {
        "nothing to remove\n"
    } else {
        &report
    })?;
    if failures.is_empty() { Ok(()) } else { Err(Error::Failed(failures.join("; "))) }
}

impl Tally {
    fn add(&mut self, Store { engine, family }: Store, removed: Result<usize, Fault>) {
        match removed {
            Ok(0) => {}
            Ok(chains) => {
                self.report +=
                    &format!("removed {chains} {family} chains from the {engine} backend\n")
            }
            Err(fault) => self.failures.push(fault.to_string()),
        }
    }
}

/// The families in which a running kube-proxy has made our native table needless.
fn replaced_families(
    firewall: &HostFirewall,
    evidence: &Evidence,
    tally: &mut Tally,
) -> Vec<Family> {
    let shows = |sign: fn(ScanResult) -> bool| {
        PerFamily::new(|family| {
            let is_in = |backend| sign(evidence.of(Tables { backend, family }));
            evidence.nftables_mode[family] || Backend::BOTH.into_iter().any(is_in)
        })
    };
    if !shows(|scan_result| scan_result.kube_proxy_rules).0.contains(&true) {
        return Vec::new();
    }
    let may_go = |family: &Family| {
        let ours = firewall.native.0.list(*family, &Default::default());
        let has_services = !ours.is_ok_and(|listing| listing.elements.is_empty());
        let may_go = is_replaced(*family, has_services, shows(ScanResult::kube_proxy_serves));
        if !may_go && evidence.native[*family] {
            tally.failures.push(format!(
                "kube-proxy has not written its {family} rules yet, so ours stay; try again when it has"
            ));
        }
        may_go
    };
    Family::BOTH.into_iter().filter(may_go).collect()
}

async fn remove_iptables(firewall: &HostFirewall, tally: &mut Tally) {
    for family in Family::BOTH {
        for tables in Backend::BOTH.map(|backend| Tables { backend, family }) {
            let removed = match clean(firewall, tables).await {
                // A missing tool matters only if there is something for it to remove.
                Err(Fault::NoTool(_))
                    if !firewall
                        .iptables
                        .sketch(tables)
                        .await
                        .is_ok_and(|it| it.scan_result().proxy_rules) =>
                {
                    Ok(0)
                }
                removed => removed,
            };
            tally.add(tables.into(), removed);
        }
    }
}

/// Returns how many chains went.
async fn clean(firewall: &HostFirewall, tables: Tables) -> Result<usize, Fault> {
    // The guard may go only once the door that it guards is shut.
    let takes_localnet_guard =
        reconcile::guard_is_ours_alone(&firewall.iptables.list(tables).await?)
            && sysctl::set(sysctl::ROUTE_LOCALNET, 0).is_ok();
    let removal = Removal { takes_localnet_guard, spares_forwarding: false };
    // A second attempt is made more warily, and the lock is worth many.
    let mut attempts = 0;
    loop {
        attempts += 1;
        match firewall.remove(Stale::In(tables.into()), removal).await {
            Err(Fault::Locked) if attempts < LOCK_ATTEMPTS => {}
            Err(_) if attempts == 1 => {}
            outcome => return outcome,
        }
    }
}

async fn remove_native(
    firewall: &HostFirewall,
    families: &[Family],
    may_shut_localhost: bool,
    tally: &mut Tally,
) {
    let takes_localnet_guard =
        Inspection::of(firewall, ScanMode::Bare).await.evidence.guards_localnet();
    let has_guard =
        firewall.native.0.list(Family::V4, &Default::default()).is_ok_and(|it| it.exists);
    if has_guard && !takes_localnet_guard && may_shut_localhost {
        let _else_the_guard_stays = sysctl::set(sysctl::ROUTE_LOCALNET, 0);
    }
    for store in families.iter().map(|&family| Store { engine: Engine::Native, family }) {
        let removal = Removal { takes_localnet_guard, spares_forwarding: false };
        tally.add(store, firewall.remove(Stale::In(store), removal).await);
    }
}

fn remove_routes(tally: &mut Tally) {
    for family in Family::BOTH {
        let removed = Routes::read(family).and_then(|mut routes| {
            let count = routes.count();
            routes.update(std::iter::empty(), None).map(|()| count)
        });
        match removed {
            Ok(0) => {}
            Ok(count) => tally.report += &format!("removed {count} {family} routes\n"),
            Err(error) => {
                tally.failures.push(format!("cannot remove the {family} routes: {error}"))
            }
        }
    }
}
