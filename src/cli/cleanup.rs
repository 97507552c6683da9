//! `cleanup`: removes a proxy's rules from both backends and families, and our routes.

use super::{Error, inspection, terminal};
use crate::config::{Backend, Settings};
use crate::dataplane::iptables::Iptables;
use crate::dataplane::iptables::rules::reconcile;
use crate::dataplane::iptables::system::{Loading, System};
use crate::dataplane::{DataPlane, Fault, Firewall, Removal, Tables};
use crate::host::routes::Routes;
use crate::host::sysctl;
use crate::net::Family;
use crate::status::{rival, socket};

const LOCK_ATTEMPTS: usize = 10;

pub async fn run(settings: &Settings) -> Result<(), Error> {
    let refusal = |who: String| {
        Error::Failed(format!("a proxy is running ({who}); stop it first. Nothing was removed"))
    };
    let unknown = |error| Error::Failed(format!("cannot tell whether a proxy is running: {error}"));
    if socket::is_taken().map_err(unknown)? {
        return Err(refusal("edge-kube-proxy".into()));
    }
    if let Some(rival) = rival::Addresses::of(settings, &[]).find().await.map_err(unknown)? {
        return Err(refusal(rival.to_string()));
    }
    if let Some(pid) = rival::kube_proxy_process() {
        return Err(refusal(format!("kube-proxy, pid {pid}")));
    }
    let firewall = inspection::open(settings, Loading::Never);
    let system = &firewall.0;
    if !system.is_privileged() {
        return Err(Error::Failed(Fault::NoPermission.to_string()));
    }
    system.find_tools().await;
    if !Backend::BOTH
        .into_iter()
        .any(|backend| system.has_tool(Tables { backend, family: Family::V4 }))
    {
        return Err(Error::Failed(format!(
            "there is no iptables-restore in {}",
            system.searched()
        )));
    }
    let (mut report, mut failures) = (String::new(), Vec::new());
    for family in Family::BOTH {
        for backend in Backend::BOTH {
            match clean(&firewall, Tables { backend, family }).await {
                Ok(0) | Err(Fault::NoTool(_)) => {}
                Ok(chains) => {
                    report +=
                        &format!("removed {chains} {family} chains from the {backend} backend\n")
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        let removed = Routes::read(family).and_then(|mut routes| {
            let count = routes.count();
            routes.update(std::iter::empty(), None).map(|()| count)
        });
        match removed {
            Ok(0) => {}
            Ok(count) => report += &format!("removed {count} {family} routes\n"),
            Err(error) => failures.push(format!("cannot remove the {family} routes: {error}")),
        }
    }
    terminal::print(if report.is_empty() && failures.is_empty() {
        "nothing to remove\n"
    } else {
        &report
    })?;
    if failures.is_empty() { Ok(()) } else { Err(Error::Failed(failures.join("; "))) }
}

/// Returns how many chains went.
async fn clean(firewall: &Iptables<System>, tables: Tables) -> Result<usize, Fault> {
    // The guard may go only once the door that it guards is shut.
    let takes_localnet_guard = reconcile::guard_is_ours_alone(&firewall.list(tables).await?)
        && sysctl::set(sysctl::ROUTE_LOCALNET, 0).is_ok();
    let (plane, removal) =
        (firewall.open(tables), Removal { takes_localnet_guard, spares_forwarding: false });
    // A second attempt is made more warily, and the lock is worth many.
    let mut attempts = 0;
    loop {
        attempts += 1;
        match plane.remove(removal).await {
            Err(Fault::Locked) if attempts < LOCK_ATTEMPTS => {}
            Err(_) if attempts == 1 => {}
            outcome => return outcome,
        }
    }
}
