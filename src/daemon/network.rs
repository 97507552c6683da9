//! Reads the host's addresses, and sets our Service routes.

use std::io;

use model::net::Family;
use model::{Cluster, Host, RouteSource};

use crate::host::addresses::{self, Monitor};
use crate::host::routes::Routes;

pub struct Network {
    monitor: Monitor,
    /// This is `None` until the addresses have been read since their last change.
    host: Option<Host>,
}

impl Network {
    pub fn open() -> io::Result<Network> {
        Ok(Network { monitor: Monitor::open()?, host: None })
    }

    /// Returns `None` if nothing has changed since the last call.
    pub fn read(&mut self) -> io::Result<Option<Host>> {
        if self.monitor.saw_change() {
            self.host = None;
        }
        let Some(host) = &mut self.host else {
            self.host = Some(addresses::read()?);
            return Ok(self.host.clone());
        };
        Ok(addresses::read_sysctls(host)?.then(|| host.clone()))
    }
}

/// Updates our Service routes, and returns how many there were before and how many there are now.
pub fn route(
    family: Family,
    from: Option<RouteSource>,
    cluster: &Cluster,
) -> io::Result<(usize, usize)> {
    let mut routes = Routes::read(family)?;
    let before = routes.count();
    if !routes.needs_none() {
        routes.update(cluster.cluster_ips(family), from)?;
    }
    Ok((before, routes.count()))
}
