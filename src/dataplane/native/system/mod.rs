//! This host's nf_tables, through one netlink socket.

pub(super) mod read;
mod sticky;
mod write;

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use model::firewall::{Fault, Rejection};
use model::kernel::{Absence, Feature, Gap};
use model::net::Family;
use rules::nftables::{Chains, Change, GUARD_TABLE, NftSyntax, Set, TABLE, TableListing};
use tokio::io::Interest;

use super::{Kernel, StickyClient};
use crate::dataplane::events::{NetlinkEvents, Writer};
use crate::host::kconfig::{self, KernelConfig, NATIVE_SINCE};
use crate::host::netlink::Netlink;
use crate::host::nftables::{BatchError, Table};
use crate::host::{self, gap, modules, sysctl};

const TRIAL_TABLE: &str = "edge-kube-proxy-trial";
/// The size of the messages that begin and end a batch.
const MARK_BYTES: usize = 40;
/// A packet passes the rules in microseconds, unless it is preempted on its way.
const PACKETS_PASS_WITHIN: Duration = Duration::from_millis(20);
/// However often other programs commit, netlink events are read no more often than this.
const EVENT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct System {
    /// The socket stays open, because closing one after a commit waits for the kernel to free old
    /// objects.
    netlink: RefCell<Option<Netlink>>,
    events: Rc<RefCell<NetlinkEvents>>,
    /// Its thread is started when it is first needed.
    pruner: RefCell<Option<sticky::Pruner>>,
    config: OnceCell<KernelConfig>,
    has_just_woken: Cell<bool>,
}

impl System {
    pub fn new(events: Rc<RefCell<NetlinkEvents>>) -> System {
        System { events, ..System::default() }
    }

    /// Runs `request` on the socket. After an error the socket may hold half an answer, so it is
    /// then closed.
    fn with<T>(&self, request: impl FnOnce(&mut Netlink) -> io::Result<T>) -> Result<T, Fault> {
        let mut netlink = self.netlink.take().map_or_else(|| self.connect(Writer::Plane), Ok)?;
        let result = request(&mut netlink)?;
        self.netlink.replace(Some(netlink));
        Ok(result)
    }

    fn connect(&self, writer: Writer) -> io::Result<Netlink> {
        let netlink = Netlink::netfilter()?;
        self.events.borrow_mut().ignore(writer, netlink.bind()?)?;
        Ok(netlink)
    }

    fn send(
        &self,
        family: Family,
        table: &str,
        changes: &[Change],
        ends: bool,
    ) -> Result<(), Fault> {
        let batch = write::batch(Table::new(family, table), family, changes);
        let verdict = self.with(|netlink| batch.send(netlink, ends))?;
        verdict.map_err(|BatchError { label, error }| {
            let change = label.and_then(|label| changes.get(label as usize));
            match (error.kind(), change) {
                (io::ErrorKind::PermissionDenied, None) => Fault::NoPermission,
                _ => Fault::Rejected(Rejection {
                    said: match error.raw_os_error() {
                        Some(libc::ENFILE) => "the set is full".into(),
                        _ => error.to_string(),
                    },
                    place: change.map(|change| format!("`{}`", NftSyntax(family, change))),
                }),
            }
        })
    }
}

impl Kernel for System {
    fn commit(&self, family: Family, table: &str, changes: &[Change]) -> Result<(), Fault> {
        changes
            .iter()
            .for_each(|change| log::trace!("{family} {table}: {}", NftSyntax(family, change)));
        self.send(family, table, changes, true)
    }

    fn limit(&self, wanted: usize) -> usize {
        let room = self.with(|netlink| netlink.grow_send_buffer(wanted + MARK_BYTES));
        // After an error, the commit will meet the same one and report it.
        room.map_or(wanted, |bytes| bytes.saturating_sub(MARK_BYTES))
    }

    async fn pause(&self) {
        tokio::task::yield_now().await;
    }

    async fn let_packets_pass(&self) {
        tokio::time::sleep(PACKETS_PASS_WITHIN).await;
    }

    fn dry_run(&self, family: Family, changes: &[Change]) -> Result<(), Fault> {
        self.send(family, TRIAL_TABLE, changes, false)
    }

    fn list(
        &self,
        family: Family,
        table: &str,
        known: Option<&Chains>,
    ) -> Result<TableListing, Fault> {
        match self.events.borrow_mut().is_available()? {
            // This uses a socket of its own, so that a proxy on iptables does not keep one open.
            true => Ok(read::list(&mut Netlink::netfilter()?, family, table, known)?),
            false => Ok(TableListing::default()),
        }
    }

    fn recent_list(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/thread-self/net/xt_recent/{name}"))
            .unwrap_or_default()
    }

    fn released_clients(&self, family: Family) -> Result<Vec<StickyClient>, Fault> {
        let (table, mut clients) = (Table::new(family, GUARD_TABLE), Vec::new());
        self.with(|netlink| sticky::list(netlink, table, &mut |client, _| clients.push(client)))?;
        Ok(clients)
    }

    fn add_sticky_clients(&self, family: Family, clients: &[StickyClient]) -> Result<(), Fault> {
        self.commit(family, TABLE, &[Change::Table, Change::Set(Set::Sticky)])?;
        self.with(|netlink| sticky::add(netlink, Table::new(family, TABLE), clients))
    }

    fn prune_sticky_clients(&self, family: Family, endpoints: Vec<(u32, u32)>) {
        let start = || sticky::Pruner::start(self.connect(Writer::Pruner)?);
        match self.pruner.take().map_or_else(start, Ok) {
            Ok(pruner) => self.pruner.borrow_mut().insert(pruner).request(family, endpoints),
            Err(error) => log::debug!("sticky clients are left to time out: {error}"),
        }
    }

    fn foreign_changes(&self, family: Family) -> u32 {
        self.events.borrow_mut().counts().native[family]
    }

    async fn wait_for_events(&self) {
        if self.has_just_woken.replace(!self.has_just_woken.get()) {
            return tokio::time::sleep(EVENT_PAUSE).await;
        }
        // tokio's `UdpSocket` is the one safe wrapper that takes any datagram socket.
        let event_socket = self.events.borrow().event_socket();
        match event_socket.map(|socket| tokio::net::UdpSocket::from_std(socket.into())) {
            Some(Ok(event_socket)) => {
                drop(event_socket.ready(Interest::READABLE | Interest::ERROR).await)
            }
            _ => tokio::time::sleep(EVENT_PAUSE * 10).await,
        }
    }

    fn routes_localnet(&self) -> bool {
        sysctl::read(sysctl::ROUTE_LOCALNET) != Some(0)
    }

    fn missing_prerequisite(&self, family: Family) -> Result<Option<Gap>, Fault> {
        if !host::may_configure_network() {
            return Err(Fault::NoPermission);
        }
        if modules::kernel_is_older_than(NATIVE_SINCE) {
            return Ok(Some(gap::too_old_for_native()));
        }
        if !self.events.borrow_mut().recheck_availability()? {
            let gap = self.explain(family, Feature::NatTable, "the kernel has no nf_tables");
            return Ok(Some(gap));
        }
        Ok(gap::of_family(family))
    }

    fn has_feature(&self, family: Family, feature: Feature) -> Result<bool, Fault> {
        Ok(host::has_feature(family, feature)?)
    }

    fn explain(&self, family: Family, feature: Feature, said: &str) -> Gap {
        let config = self.config.get_or_init(KernelConfig::running);
        if feature == Feature::ConntrackEvents {
            return gap::of_conntrack_events(config);
        }
        let absent = kconfig::native_needs(feature, family)
            .filter_map(|symbol| gap::of_module(symbol, config));
        // The kernel loads installed modules by itself, so one that is merely not loaded is the
        // least likely cause.
        absent.min_by_key(|gap| gap.cause == Absence::NotLoaded).unwrap_or_else(|| {
            gap::refused(kconfig::native_symbol(feature, family, config), said, "see `dmesg`")
        })
    }
}
