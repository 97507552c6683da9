//! Follows the host's addresses and routes, and keeps its sysctls and our Service routes right.

use std::io;
use std::time::{Duration, Instant};

use super::Shared;
use crate::host::addresses::{self, Monitor};
use crate::host::routes::{RouteSource, Routes};
use crate::host::sysctl;
use crate::model::{Changes, Host, Site};
use crate::net::{Family, PerFamily};
use crate::status::problems::Reason;

const SYSCTL_RETRY: Duration = Duration::from_secs(30);

pub struct Network {
    monitor: Monitor,
    host: Host,
    /// Whether addresses or routes have changed since [`Network::sites`] was last called.
    changed: bool,
    sites: Option<PerFamily<Site>>,
    routes_due: bool,
    /// `None` once every sysctl is as wanted.
    tune_at: Option<Instant>,
}

impl Network {
    pub fn new() -> io::Result<Network> {
        let (monitor, host) = (Monitor::open()?, addresses::read()?);
        Ok(Network {
            monitor,
            host,
            changed: true,
            sites: None,
            routes_due: true,
            tune_at: Some(Instant::now()),
        })
    }

    /// Called only once the kernel has been probed, which loads conntrack and br_netfilter.
    pub fn tick(&mut self, shared: &Shared) {
        if self.tune_at.is_some_and(|at| at <= Instant::now()) {
            let refused = sysctl::tune_conntrack(&shared.settings.conntrack);
            self.tune_at = (!refused.is_empty()).then(|| Instant::now() + SYSCTL_RETRY);
            shared.problems().set(Reason::SysctlRefused, refused);
        }
        let mut host = self.host.clone();
        if self.monitor.saw_change() {
            self.routes_due = true;
            host = addresses::read()
                .inspect_err(|error| log::warn!("cannot read the host's addresses: {error}"))
                .unwrap_or(host);
        }
        addresses::read_switches(&mut host);
        self.changed |= host != self.host;
        self.host = host;
        if !self.changed {
            self.update_routes(shared);
        }
    }

    /// Has the next sync look at everything, whatever has changed.
    pub fn start_over(&mut self) {
        self.changed = true;
    }

    pub fn has_changed(&self) -> bool {
        self.changed
    }

    /// What the rules must now be made for.
    pub fn sites(&mut self, shared: &Shared, changes: &Changes) -> PerFamily<Site> {
        let (cluster, settings) = (shared.cluster.borrow(), &shared.settings);
        let sites =
            PerFamily::new(|family| Site::new(family, settings, cluster.node(), &self.host));
        if std::mem::take(&mut self.changed) || changes.node || changes.service_count > 0 {
            self.routes_due = true;
            let (mut unavailable, mut unfiltered) = (Vec::new(), Vec::new());
            for (family, site) in
                sites.iter().filter(|(family, _)| shared.status().families[*family].services > 0)
            {
                let shortcomings = site.shortcomings(settings, cluster.node()).into_iter();
                unavailable.extend(
                    shortcomings.map(|(who, message)| (format!("{family} for the {who}"), message)),
                );
                // Without the module, the probe has said it already.
                if !site.unfiltered_bridges.is_empty()
                    && sysctl::read(sysctl::bridge_filter(family)) == Some(0)
                {
                    let name = sysctl::dotted(sysctl::bridge_filter(family));
                    let effect =
                        "so their Service traffic is masqueraded and loses the client's address";
                    unfiltered.push((
                        name.clone(),
                        format!("bridged pods bypass iptables, {effect}. Fix: sysctl -w {name}=1"),
                    ));
                }
            }
            shared.problems().set(Reason::FamilyUnavailable, unavailable);
            shared.problems().set(Reason::BridgeUnfiltered, unfiltered);
        }
        self.sites.insert(sites).clone()
    }

    pub fn update_routes(&mut self, shared: &Shared) {
        let Some(sites) = self.sites.as_ref().filter(|_| self.routes_due) else { return };
        self.routes_due = false;
        for (family, site) in sites.iter() {
            let subject = format!("routing {family} ClusterIPs");
            match self.update_family(shared, family, site) {
                Ok(()) => shared.problems().recover(Reason::RouteFailed, &subject),
                Err(error) => {
                    // A new IPv6 address cannot be a source for its first second or so.
                    self.routes_due = true;
                    let message = format!(
                        "cannot add a route for an {family} ClusterIP that has none: {error}"
                    );
                    shared.problems().fail(Reason::RouteFailed, &subject, message);
                }
            }
        }
    }

    fn update_family(&self, shared: &Shared, family: Family, site: &Site) -> io::Result<()> {
        let mut routes = Routes::read(family)?;
        let before = routes.count();
        if !routes.needs_none() {
            let from = site.source_ip().and_then(|source| {
                let holder =
                    self.host.addresses.iter().find(|address| address.net.addr() == source)?;
                Some(RouteSource { source, interface: holder.interface })
            });
            let wanted =
                shared.settings.service_routes && shared.status().families[family].can_serve();
            routes.update(shared.cluster.borrow().cluster_ips(family).filter(|_| wanted), from)?;
        }
        if before == 0 && routes.count() > 0 {
            log::info!(
                "no route covers the {family} ClusterIPs; adding one for each, so that this node can reach them"
            );
        }
        shared.status().counters.families[family].routes = routes.count();
        Ok(())
    }
}
