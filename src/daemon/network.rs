//! Reads the host's addresses, and sets our Service routes.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use model::net::{Family, PerFamily};
use model::{Cluster, Host, RouteSource};

use crate::host::addresses::{self, Monitor};
use crate::host::routes;
use crate::host::service_routes::ServiceRoutes;

pub struct Network {
    monitor: Monitor,
    /// This is `None` until the addresses have been read since their last change.
    host: Option<Host>,
    routes: PerFamily<Arc<Mutex<ServiceRoutes>>>,
}

impl Network {
    pub fn open() -> io::Result<Network> {
        let routes = PerFamily::new(|family| Mutex::new(ServiceRoutes::new(family)).into());
        Ok(Network { monitor: Monitor::open()?, host: None, routes })
    }

    /// Returns `None` if nothing has changed since the last call.
    pub fn read(&mut self) -> io::Result<Option<Host>> {
        // The kernel reports a route that has expired only when it next collects garbage.
        let is_outdated = |host: &Host| routes::uplinks().is_ok_and(|now| now != host.uplinks);
        if self.monitor.saw_change() || self.host.as_ref().is_some_and(is_outdated) {
            self.host = None;
        }
        let Some(host) = &mut self.host else {
            self.host = Some(addresses::read()?);
            return Ok(self.host.clone());
        };
        Ok(addresses::read_sysctls(host)?.then(|| host.clone()))
    }

    /// A task that updates our Service routes, and returns how many there were before and are now.
    pub fn route(
        &self,
        family: Family,
        from: Option<RouteSource>,
        cluster: &Cluster,
    ) -> impl FnOnce() -> io::Result<(usize, usize)> + use<> {
        let (routes, ips) =
            (self.routes[family].clone(), Vec::from_iter(cluster.cluster_ips(family)));
        move || routes.lock().unwrap_or_else(PoisonError::into_inner).update(&ips, from)
    }
}
