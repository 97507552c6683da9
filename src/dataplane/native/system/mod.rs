//! This host's nf_tables, through one netlink socket.

pub(super) mod read;
mod write;

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use model::firewall::{Fault, Rejection};
use model::kernel::{Absence, Feature, Gap};
use model::net::Family;
use rules::nftables::{Chains, Change, GUARD_TABLE, Listing, Set, Spelled, TABLE};
use tokio::io::Interest;

use super::{Kernel, StickyClient};
use crate::dataplane::NetlinkEvents;
use crate::host::kconfig::{self, KernelConfig, NATIVE_SINCE, Version};
use crate::host::netlink::Netlink;
use crate::host::nftables::{Batch, Objection, Table};
use crate::host::{self, gap, modules, sysctl};

const TRIAL_TABLE: &str = "edge-kube-proxy-trial";
/// The size of the messages that begin and end a batch.
const MARK_BYTES: usize = 40;
/// A batch of so many sticky clients fits the smallest usual socket buffer.
const CLIENTS_PER_BATCH: usize = 500;
/// However often other programs commit, netlink events are read no more often than this.
const STIR_PAUSE: Duration = Duration::from_millis(100);

pub struct System {
    /// The socket stays open, because closing one after a commit waits for the kernel to free old
    /// objects.
    link: RefCell<Option<Link>>,
    events: Rc<RefCell<NetlinkEvents>>,
    config: OnceCell<KernelConfig>,
    has_just_stirred: Cell<bool>,
}

struct Link {
    netlink: Netlink,
    /// How many bytes of changes one batch can have, as last measured.
    room: usize,
}

impl Link {
    /// Commits a batch for which it does not matter which message the kernel refuses.
    fn commit(&mut self, batch: Batch) -> io::Result<()> {
        batch.commit(&mut self.netlink)?.map_err(|objection| objection.error)
    }
}

impl System {
    pub fn new(events: Rc<RefCell<NetlinkEvents>>) -> System {
        System {
            link: None.into(),
            events,
            config: OnceCell::new(),
            has_just_stirred: false.into(),
        }
    }

    /// Runs `request` on the socket. After an error that may hold half an answer, so it is then
    /// closed.
    fn with<T>(&self, errand: impl FnOnce(&mut Link) -> io::Result<T>) -> Result<T, Fault> {
        let mut link = self.link.take().map_or_else(|| self.connect(), Ok)?;
        let result = errand(&mut link)?;
        self.link.replace(Some(link));
        Ok(result)
    }

    fn connect(&self) -> io::Result<Link> {
        let netlink = Netlink::netfilter()?;
        self.events.borrow_mut().ignore(netlink.identify()?)?;
        Ok(Link { netlink, room: 0 })
    }

    fn has_nf_tables(&self) -> Result<bool, Fault> {
        self.events.borrow_mut().is_available()
    }

    fn send(
        &self,
        family: Family,
        table: &str,
        changes: &[Change],
        ends: bool,
    ) -> Result<(), Fault> {
        let batch = write::batch(Table::new(family, table), family, changes);
        let verdict = self.with(|Link { netlink, .. }| match ends {
            true => batch.commit(netlink),
            false => batch.try_out(netlink),
        })?;
        verdict.map_err(|Objection { to, error }| {
            let change = to.and_then(|label| changes.get(label as usize));
            match (error.kind(), change) {
                (io::ErrorKind::PermissionDenied, None) => Fault::NoPermission,
                _ => Fault::Rejected(Rejection {
                    said: match error.raw_os_error() {
                        Some(libc::ENFILE) => "the set is full".into(),
                        _ => error.to_string(),
                    },
                    place: change.map(|change| format!("`{}`", Spelled(family, change))),
                }),
            }
        })
    }
}

impl Kernel for System {
    fn commit(&self, family: Family, table: &str, changes: &[Change]) -> Result<(), Fault> {
        changes
            .iter()
            .for_each(|change| log::trace!("{family} {table}: {}", Spelled(family, change)));
        self.send(family, table, changes, true)
    }

    fn room(&self, wanted: usize) -> usize {
        let room = self.with(|link| {
            if link.room < wanted {
                link.room = link.netlink.make_room(wanted + MARK_BYTES)?.saturating_sub(MARK_BYTES);
            }
            Ok(link.room)
        });
        // The commit will meet the same error, and report it.
        room.unwrap_or(wanted)
    }

    async fn pause(&self) {
        tokio::task::yield_now().await;
    }

    fn try_out(&self, family: Family, changes: &[Change]) -> Result<(), Fault> {
        self.send(family, TRIAL_TABLE, changes, false)
    }

    fn list(&self, family: Family, table: &str, known: Option<&Chains>) -> Result<Listing, Fault> {
        match self.has_nf_tables()? {
            // A proxy on iptables lists too, and should not be left with the socket.
            true => Ok(read::list(&mut Netlink::netfilter()?, family, table, known)?),
            false => Ok(Listing::default()),
        }
    }

    fn recent_list(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/thread-self/net/xt_recent/{name}"))
            .unwrap_or_default()
    }

    fn released_clients(&self, family: Family) -> Result<Vec<StickyClient>, Fault> {
        let table = Table::new(family, GUARD_TABLE);
        self.with(|link| read::sticky_clients(&mut link.netlink, table, &|_| true))
    }

    fn stick(&self, family: Family, clients: &[StickyClient]) -> Result<(), Fault> {
        self.commit(family, TABLE, &[Change::Table, Change::Set(Set::Sticky)])?;
        let table = Table::new(family, TABLE);
        let mut batches = clients.chunks(CLIENTS_PER_BATCH).map(|some| write::stick(table, some));
        self.with(|link| batches.try_for_each(|batch| link.commit(batch)))
    }

    fn unstick(&self, family: Family, remaining: &[u32]) -> Result<(), Fault> {
        let (table, is_stale) =
            (Table::new(family, TABLE), |id| remaining.binary_search(&id).is_err());
        self.with(|link| {
            let stale = read::sticky_clients(&mut link.netlink, table, &is_stale)?;
            stale
                .chunks(CLIENTS_PER_BATCH)
                .try_for_each(|some| link.commit(write::unstick(table, some)))
        })
    }

    fn disturbances(&self, family: Family) -> u32 {
        self.events.borrow_mut().counts().native[family]
    }

    async fn stir(&self) {
        if self.has_just_stirred.replace(!self.has_just_stirred.get()) {
            return tokio::time::sleep(STIR_PAUSE).await;
        }
        // tokio's `UdpSocket` is the one safe wrapper that takes any datagram socket.
        let doorbell = self.events.borrow().doorbell();
        match doorbell.map(|socket| tokio::net::UdpSocket::from_std(socket.into())) {
            Some(Ok(doorbell)) => drop(doorbell.ready(Interest::READABLE | Interest::ERROR).await),
            _ => tokio::time::sleep(STIR_PAUSE * 10).await,
        }
    }

    fn routes_localnet(&self) -> bool {
        sysctl::read(sysctl::ROUTE_LOCALNET) != Some(0)
    }

    fn obstacle(&self, family: Family) -> Result<Option<Gap>, Fault> {
        if !host::may_configure_network() {
            return Err(Fault::NoPermission);
        }
        if Version::parse(&modules::release()).is_some_and(|running| running < NATIVE_SINCE) {
            return Ok(Some(gap::too_old_for_native()));
        }
        if !self.events.borrow_mut().ask_again()? {
            return Ok(Some(self.explain(
                family,
                Feature::NatTable,
                "the kernel has no nf_tables",
            )));
        }
        Ok(gap::of_family(family))
    }

    fn offers(&self, family: Family, feature: Feature) -> Result<bool, Fault> {
        Ok(host::offers(family, feature)?)
    }

    fn explain(&self, family: Family, feature: Feature, said: &str) -> Gap {
        let config = self.config.get_or_init(KernelConfig::running);
        let absent = kconfig::native_needs(feature, family)
            .filter_map(|symbol| gap::of_module(symbol, config));
        // The kernel loads installed modules by itself, so one that is merely not loaded is the
        // least likely cause.
        absent.min_by_key(|gap| gap.cause == Absence::NotLoaded).unwrap_or_else(|| {
            let why = format!("the kernel should have it, but a test rule failed: {said}");
            gap::of_symbol(
                kconfig::native_symbol(feature, family, config),
                Absence::Refused,
                &why,
                "see `dmesg`",
            )
        })
    }
}
