//! Both data planes, as one firewall.

use std::path::Path;
use std::rc::Rc;

use model::PortPlan;
use model::firewall::*;
use model::kernel::Probe;
use model::net::{Family, PerFamily};
use model::objects::Name;

use super::iptables::system::Loading;
use super::iptables::{self, Iptables};
use super::{DataPlane, Firewall, native};

pub struct Netfilter<I, N> {
    pub iptables: Iptables<I>,
    pub native: Rc<N>,
}

pub type HostFirewall = Netfilter<iptables::system::System, native::System>;

impl HostFirewall {
    /// `tools_in` is the one folder in which to look for iptables.
    pub fn new(tools_in: Option<&Path>, loading: Loading) -> HostFirewall {
        let events = Rc::default();
        let iptables = iptables::system::System::new(tools_in, loading, Rc::clone(&events));
        let native = native::System::new(events);
        Netfilter { iptables: Iptables(iptables.into()), native: native.into() }
    }
}

pub enum Plane<I, N> {
    Iptables(Box<iptables::Plane<I>>),
    Native(Box<native::Plane<N>>),
}

/// Does the same with either plane.
macro_rules! either {
    ($self:ident, $plane:ident => $call:expr) => {
        match $self {
            Plane::Iptables($plane) => $call,
            Plane::Native($plane) => $call,
        }
    };
}

impl<I: iptables::Kernel, N: native::Kernel> DataPlane for Plane<I, N> {
    fn stage(&self, request: &SyncRequest, service: &Name, ports: &[PortPlan]) {
        either!(self, plane => plane.stage(request, service, ports));
    }

    async fn commit(&self, request: SyncRequest) -> Result<Commit, SyncError> {
        either!(self, plane => plane.commit(request).await)
    }

    fn drift(&self) -> Drift {
        either!(self, plane => plane.drift())
    }

    async fn audit(&self) -> Result<Audit, Fault> {
        either!(self, plane => plane.audit().await)
    }

    fn leave(&self) {
        either!(self, plane => plane.leave());
    }

    fn describe(&self) -> Description {
        either!(self, plane => plane.describe())
    }
}

impl<I: iptables::Kernel, N: native::Kernel> Firewall for Netfilter<I, N> {
    type Plane = Plane<I, N>;

    fn open(&self, store: Store) -> Plane<I, N> {
        match store.tables() {
            Some(tables) => {
                Plane::Iptables(iptables::Plane::new(self.iptables.0.clone(), tables).into())
            }
            None => Plane::Native(native::Plane::new(self.native.clone(), store.family).into()),
        }
    }

    async fn scan(&self, engine: Engine, mode: ScanMode) -> Result<Scan, Fault> {
        if let Engine::Iptables(backend) = engine {
            return self.iptables.scan(backend, mode).await;
        }
        let activity = native::activity(&*self.native);
        let [ipv4, ipv6] = Family::BOTH.map(|family| native::scan(&*self.native, family));
        Ok(Scan { families: PerFamily([ipv4?, ipv6?]), activity, ..Scan::default() })
    }

    async fn probe(&self, store: Store, scope: ProbeScope) -> Result<Probe, Fault> {
        match store.tables() {
            Some(tables) => iptables::probe::run(&*self.iptables.0, tables, scope).await,
            None => native::probe::run(&*self.native, store.family, scope).await,
        }
    }

    async fn remove(&self, store: Store, removal: Removal) -> Result<usize, Fault> {
        match store.tables() {
            Some(tables) => self.iptables.remove(tables, removal).await,
            None => native::removal::run(&*self.native, store.family, removal),
        }
    }

    fn poll(&self, except: Option<Engine>, mode: ScanMode) -> PollResult {
        let activity = |engine| match engine {
            _ if Some(engine) == except => None,
            Engine::Iptables(backend) => Some(self.iptables.activity(backend, mode)),
            Engine::Native => Some(native::activity(&*self.native)),
        };
        PollResult { activity: Engine::ALL.map(activity), installed: self.iptables.0.installed() }
    }

    async fn foreign_change(&self) {
        let before = native::activity(&*self.native);
        while native::activity(&*self.native) == before {
            self.native.wait_for_events().await;
        }
    }
}
