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
use super::native::{self, Native};
use super::{DataPlane, Firewall};

pub struct Netfilter<I, N> {
    pub iptables: Iptables<I>,
    pub native: Native<N>,
}

pub type HostFirewall = Netfilter<iptables::system::System, native::System>;

impl HostFirewall {
    /// `tools_in` is the one folder in which to look for iptables.
    pub fn new(tools_in: Option<&Path>, loading: Loading) -> HostFirewall {
        let events = Rc::default();
        let iptables = iptables::system::System::new(tools_in, loading, Rc::clone(&events));
        Netfilter {
            iptables: Iptables(iptables.into()),
            native: Native(native::System::new(events).into()),
        }
    }
}

pub enum Plane<I, N> {
    Iptables(Box<iptables::Plane<I>>),
    Native(Box<TwoTables<N>>),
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
    fn stage(&self, context: &Context, service: &Name, ports: &[PortPlan]) {
        either!(self, plane => plane.stage(context, service, ports));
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

    fn describe(&self) -> Description {
        either!(self, plane => plane.describe())
    }
}

impl<I: iptables::Kernel, N: native::Kernel> Firewall for Netfilter<I, N> {
    type Plane = Plane<I, N>;

    fn open(&self, store: Store) -> Plane<I, N> {
        match store.tables() {
            Some(tables) => Plane::Iptables(self.iptables.open(tables).into()),
            None => Plane::Native(Box::new(TwoTables {
                ours: self.native.open(store.family),
                kernel: self.native.0.clone(),
                family: store.family,
                seen_writes: None.into(),
            })),
        }
    }

    async fn scan(&self, engine: Engine, mode: ScanMode) -> Result<Scan, Fault> {
        if let Engine::Iptables(backend) = engine {
            return self.iptables.scan(backend, mode).await;
        }
        let activity = self.native_activity();
        let [ipv4, ipv6] = Family::BOTH.map(|family| scan_native(&*self.native.0, family));
        Ok(Scan { families: PerFamily([ipv4?, ipv6?]), activity, ..Scan::default() })
    }

    async fn probe(&self, store: Store, scope: ProbeScope) -> Result<Probe, Fault> {
        match store.tables() {
            Some(tables) => self.iptables.probe(tables, scope).await,
            None => self.native.probe(store.family, scope).await,
        }
    }

    async fn remove(&self, store: Store, removal: Removal) -> Result<usize, Fault> {
        match store.tables() {
            Some(tables) => self.iptables.remove(tables, removal).await,
            None if removal.spares_kube_proxy => self.native.remove(store.family, removal),
            None => Ok(self.native.remove(store.family, removal)?
                + self.native.0.remove_kube_proxy_table(store.family)?),
        }
    }

    fn poll(&self, except: Option<Engine>, mode: ScanMode) -> PollResult {
        let activity = |engine| match engine {
            _ if Some(engine) == except => None,
            Engine::Iptables(backend) => Some(self.iptables.activity(backend, mode)),
            Engine::Native => Some(self.native_activity()),
        };
        PollResult { activity: Engine::ALL.map(activity), installed: self.iptables.0.installed() }
    }

    async fn disturbance(&self) {
        self.native.disturbance().await;
    }
}

impl<I, N: native::Kernel> Netfilter<I, N> {
    fn native_activity(&self) -> Activity {
        let count =
            self.native.disturbances().wrapping_add(self.native.0.kube_proxy_writes()).into();
        Activity { any: count, by_kubernetes: count }
    }
}

fn scan_native(kernel: &impl native::Kernel, family: Family) -> Result<ScanResult, Fault> {
    let (own_rules, theirs) = (kernel.is_hooked(family)?, kernel.kube_proxy_table(family)?);
    Ok(ScanResult {
        proxy_rules: own_rules || theirs.is_some(),
        own_rules,
        kube_proxy_rules: theirs.is_some(),
        is_hooked: theirs.is_some(),
        is_filled: theirs.is_some(),
        kube_proxy_digest: theirs.unwrap_or_default().into(),
        ..ScanResult::default()
    })
}

/// Our native table and that of kube-proxy's nftables mode, as one engine.
pub struct TwoTables<N> {
    ours: native::Plane<N>,
    kernel: Rc<N>,
    family: Family,
    seen_writes: std::cell::Cell<Option<u32>>,
}

impl<N: native::Kernel> TwoTables<N> {
    fn scan(&self) -> Result<ScanResult, Fault> {
        self.seen_writes.set(Some(self.kernel.kube_proxy_writes()));
        scan_native(&*self.kernel, self.family)
    }
}

impl<N: native::Kernel> DataPlane for TwoTables<N> {
    fn stage(&self, context: &Context, service: &Name, ports: &[PortPlan]) {
        self.ours.stage(context, service, ports);
    }

    async fn commit(&self, request: SyncRequest) -> Result<Commit, SyncError> {
        let failure = |fault| SyncError { fault, audit: None, partial_failed: false };
        let takes_table = !request.spares_kube_proxy;
        let commit = self.ours.commit(request).await?;
        if takes_table && !commit.is_adopted {
            self.kernel.remove_kube_proxy_table(self.family).map_err(failure)?;
        }
        if commit.audit.is_some() {
            self.seen_writes.set(None);
        }
        Ok(commit)
    }

    fn drift(&self) -> Drift {
        match self.seen_writes.get() == Some(self.kernel.kube_proxy_writes()) {
            true => self.ours.drift(),
            false => Drift::Likely,
        }
    }

    async fn audit(&self) -> Result<Audit, Fault> {
        let (audit, scan_result) = (self.ours.audit().await?, self.scan()?);
        let least = if scan_result.kube_proxy_rules { Damage::Litter } else { Damage::None };
        Ok(Audit { damage: audit.damage.max(least), scan_result })
    }

    fn describe(&self) -> Description {
        self.ours.describe()
    }
}
