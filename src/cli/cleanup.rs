//! `cleanup`: removes a proxy's rules from both backends and families, and our routes.

use super::{Error, terminal};
use crate::config::{Backend, Settings};
use crate::dataplane::iptables::fingerprint;
use crate::dataplane::iptables::rules::reconcile;
use crate::dataplane::iptables::tool::{self, Iptables};
use crate::dataplane::iptables::toolbox::Toolbox;
use crate::host::routes::Routes;
use crate::host::sysctl;
use crate::net::Family;
use crate::status::rival::{self, Rival};
use crate::status::socket;

const LOCK_ATTEMPTS: usize = 10;

pub async fn run(settings: &Settings) -> Result<(), Error> {
    let refusal = |who: String| {
        Error::Failed(format!("a proxy is running ({who}); stop it first. Nothing was removed"))
    };
    if socket::is_taken() {
        return Err(refusal("edge-kube-proxy".into()));
    }
    if let Some(rival) = Rival::find(settings).await {
        return Err(refusal(rival.to_string()));
    }
    if let Some(pid) = rival::kube_proxy_process() {
        return Err(refusal(format!("kube-proxy, pid {pid}")));
    }
    if !fingerprint::is_privileged() {
        return Err(Error::Failed(tool::Error::NoPermission.to_string()));
    }
    let toolbox = Toolbox::discover(settings.iptables_dir.as_deref()).await;
    if Backend::BOTH.into_iter().all(|backend| toolbox.get(backend, Family::V4).is_none()) {
        return Err(Error::Failed(format!("there is no iptables-restore in {}", toolbox.searched)));
    }
    let (mut report, mut failures) = (String::new(), Vec::new());
    for family in Family::BOTH {
        for tool in Backend::BOTH.into_iter().filter_map(|backend| toolbox.usable(backend, family))
        {
            match clean(tool).await {
                Ok(0) => {}
                Ok(chains) => {
                    report += &format!(
                        "removed {chains} {family} chains from the {} backend\n",
                        tool.backend
                    )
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
async fn clean(tool: &Iptables) -> Result<usize, tool::Error> {
    for _ in 0..LOCK_ATTEMPTS {
        let listing = tool.list().await?;
        if listing.has_unreadable_table() {
            let cause = "iptables cannot list a table that holds native nftables rules";
            return Err(tool::Error::Broken(format!(
                "{cause}; remove the KUBE- chains with nft, or reboot"
            )));
        }
        // The guard may go only once the door that it guards is shut.
        let with_guard = reconcile::guard_is_ours_alone(&listing)
            && sysctl::set(sysctl::ROUTE_LOCALNET, 0).is_ok();
        let edits = reconcile::removal(&listing, with_guard);
        if edits.is_empty() {
            return Ok(0);
        }
        match tool.apply(&edits).await {
            Err(tool::Error::Locked) => {}
            result => return result.map(|()| edits.iter().map(|edit| edit.chain_count()).sum()),
        }
    }
    Err(tool::Error::Locked)
}
