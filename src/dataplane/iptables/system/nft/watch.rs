//! Hears from the kernel which table and chain each commit has changed, so that a neighbour's
//! writes to chains of its own cost us no listing.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::{
    CHAIN_NAME, Decoded, HEADER, IPTABLES_TABLES, KUBE_PROXY_TABLE, RULE_CHAIN, SUBSYSTEM, TABLE,
    family_of, fault, generation,
};
use crate::dataplane::Fault;
use crate::dataplane::iptables::fingerprint::Transactions;
use crate::dataplane::iptables::rules::{BUILT_IN, KUBELET_MARKS, Meaning, Table};
use crate::host::netlink::{self, Attributes, Message};
use crate::host::sys;
use crate::net::{Family, PerFamily};

/// Room for a second of a busy neighbour's messages. The kernel uses only what is queued.
const QUEUE_BYTES: i32 = 1 << 20;
/// Added to a count when messages were lost, so that no write of ours can explain it.
const UNKNOWN: u32 = 1 << 16;
/// A neighbour that writes faster than we read must not keep us here.
const MAX_READS: usize = 10_000;

// From linux/netfilter/nf_tables.h: the new, delete and destroy messages of each kind.
const TABLE_CHANGES: [u16; 3] = [0, 2, 26];
const CHAIN_CHANGES: [u16; 3] = [3, 5, 27];
const RULE_CHANGES: [u16; 3] = [6, 8, 28];
const NEW_SET_ELEMENT: u16 = 12;
const END_OF_COMMIT: u16 = 15;

const CROWD: usize = 4;
const CROWD_WITHIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub tables: PerFamily<Transactions>,
    /// Changes to the tables of kube-proxy's nftables mode.
    pub kube_proxy: u32,
    /// Deletions of those tables.
    pub kube_proxy_removals: u32,
}

#[derive(Default)]
pub struct Watch {
    link: Link,
    counts: Counts,
    /// How close the commit that is being read has come.
    closest: PerFamily<Option<Reach>>,
    muted: usize,
    /// When the last few commits were read that touched no chain of ours.
    foreign_commits: VecDeque<Instant>,
}

#[derive(Default)]
enum Link {
    #[default]
    Unopened,
    Open(Socket),
    /// Each question would make the kernel run modprobe, so none is asked until the module shows.
    Absent {
        has_module: bool,
    },
}

/// Whose chain a commit has touched.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Other,
    Shared,
    Ours,
}

fn has_module() -> bool {
    Path::new("/sys/module/nf_tables").exists()
}

impl Watch {
    /// Whether the kernel has nf_tables.
    pub fn is_available(&mut self) -> Result<bool, Fault> {
        match self.link {
            Link::Open(_) => Ok(true),
            Link::Absent { has_module: had } if had == has_module() => Ok(false),
            _ => self.ask_again(),
        }
    }

    pub fn ask_again(&mut self) -> Result<bool, Fault> {
        if matches!(self.link, Link::Open(_)) {
            return Ok(true);
        }
        match generation().and_then(|_| subscribe()) {
            Ok(socket) => self.link = Link::Open(socket),
            Err(error) if netlink::means_absent(&error) => {
                self.link = Link::Absent { has_module: has_module() };
                return Ok(false);
            }
            Err(error) => return Err(fault(error)),
        }
        self.lose_track();
        Ok(true)
    }

    pub fn counts(&mut self) -> Counts {
        if self.is_available() == Ok(true) {
            self.drain();
        }
        self.counts
    }

    /// Whether other programs commit several times a second.
    pub fn is_crowded(&mut self) -> bool {
        self.counts();
        self.foreign_commits.get(CROWD - 1).is_some_and(|at| at.elapsed() < CROWD_WITHIN)
    }

    /// Stops listening during a large write of ours, which would be echoed rule by rule. It is to
    /// make `commits` of them in `family`; if there were others, everything is in doubt.
    pub fn mute(watch: &RefCell<Watch>, family: Family, commits: usize) -> Muted<'_> {
        let (before, mut this) = (generation().ok(), watch.borrow_mut());
        this.muted += 1;
        this.set_membership(false);
        this.drain();
        // A commit between the two readings may have been missed, or counted.
        let before = before.filter(|before| generation().ok() == Some(*before));
        Muted { watch, family, commits: commits as u32, before }
    }

    fn set_membership(&mut self, is_member: bool) {
        if let Link::Open(socket) = &self.link
            && sys::set_netlink_membership(socket, libc::NFNLGRP_NFTABLES, is_member).is_err()
        {
            self.link = Link::Unopened;
        }
    }

    fn lose_track(&mut self) {
        for counts in &mut self.counts.tables.0 {
            counts.in_our_chains = counts.in_our_chains.wrapping_add(UNKNOWN);
        }
    }

    fn drain(&mut self) {
        let mut buffer = Vec::new();
        for _ in 0..MAX_READS {
            let Link::Open(socket) = &mut self.link else { return };
            // Nearly always there is nothing, which needs no buffer.
            let is_quiet = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
            if buffer.is_empty() {
                match socket.peek(&mut []) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                    Err(_) => return self.overflowed(),
                    Ok(_) => buffer.resize(netlink::BUFFER_BYTES, 0),
                }
            }
            match socket.read(&mut buffer).map_err(is_quiet) {
                Ok(length) => {
                    netlink::messages(&buffer[..length]).for_each(|message| match message {
                        Ok(message) => self.note(&message),
                        Err(_) => self.lose_track(),
                    })
                }
                Err(true) => return,
                Err(false) => return self.overflowed(),
            }
        }
    }

    /// What is still queued is older than what was lost, so a new socket is the quickest way on.
    fn overflowed(&mut self) {
        self.link = subscribe().map_or(Link::Unopened, Link::Open);
        self.closest = PerFamily::default();
        self.lose_track();
        // The first write of kube-proxy's nftables mode is one that overflows.
        let has_its_table =
            |all: Vec<(Family, String)>| all.iter().any(|(_, name)| name == KUBE_PROXY_TABLE);
        let is_suspect = super::tables().is_ok_and(has_its_table);
        self.counts.kube_proxy = self.counts.kube_proxy.wrapping_add(is_suspect.into());
        self.counts.kube_proxy_removals = self.counts.kube_proxy_removals.wrapping_add(1);
    }

    fn note(&mut self, message: &Message) {
        let (kind, object) = (message.kind ^ SUBSYSTEM, Attributes::after(HEADER, message.payload));
        if kind == END_OF_COMMIT {
            if !self.closest.0.contains(&Some(Reach::Ours)) {
                self.foreign_commits.push_front(Instant::now());
                self.foreign_commits.truncate(CROWD);
            }
            return Family::BOTH.into_iter().for_each(|family| self.count(family));
        }
        let (Some(family), Some(table)) = (family_of(message.payload), object.text(TABLE)) else {
            return;
        };
        // Its deletion is an operator's clean-up, and begins with the rules and sets in it.
        let is_addition =
            [TABLE_CHANGES[0], CHAIN_CHANGES[0], RULE_CHANGES[0], NEW_SET_ELEMENT].contains(&kind);
        if table == KUBE_PROXY_TABLE && is_addition {
            self.counts.kube_proxy = self.counts.kube_proxy.wrapping_add(1);
        }
        if table == KUBE_PROXY_TABLE && TABLE_CHANGES[1..].contains(&kind) {
            self.counts.kube_proxy_removals = self.counts.kube_proxy_removals.wrapping_add(1);
        }
        if IPTABLES_TABLES.contains(&table) && self.closest[family] != Some(Reach::Ours) {
            self.closest[family] = self.closest[family].max(reach(kind, family, table, object));
        }
    }

    fn count(&mut self, family: Family) {
        let counts = &mut self.counts.tables[family];
        let count = match self.closest[family].take() {
            Some(Reach::Ours) => &mut counts.in_our_chains,
            Some(Reach::Shared) => &mut counts.in_shared_chains,
            Some(Reach::Other) => &mut counts.in_other_chains,
            None => return,
        };
        *count = count.wrapping_add(1);
    }
}

fn reach(kind: u16, family: Family, table: &str, object: Attributes) -> Option<Reach> {
    let written = Table::BOTH.into_iter().find(|ours| ours.name() == table);
    let is_ours =
        |chain: &str| written.is_some_and(|table| table.owns(chain) || chain == "KUBE-FIREWALL");
    let is_rule = RULE_CHANGES.contains(&kind);
    let chain = match kind {
        // Each chain that goes with a table has a message of its own.
        _ if TABLE_CHANGES.contains(&kind) => return Some(Reach::Other),
        _ if CHAIN_CHANGES.contains(&kind) => object.text(CHAIN_NAME)?,
        _ if is_rule => object.text(RULE_CHAIN)?,
        _ => return None,
    };
    let is_hook = || is_rule && is_ours(Meaning::of(&Decoded::of(family, object).text).target);
    Some(match written.is_some() && BUILT_IN.contains(&chain) {
        _ if is_ours(chain) => Reach::Ours,
        true if is_hook() => Reach::Ours,
        true => Reach::Shared,
        false if KUBELET_MARKS.contains(&chain) => Reach::Ours,
        false => Reach::Other,
    })
}

fn subscribe() -> io::Result<Socket> {
    subscribe_to(libc::NFNLGRP_NFTABLES)
}

pub(super) fn subscribe_to(group: i32) -> io::Result<Socket> {
    let socket = netlink::socket(libc::NETLINK_NETFILTER)?;
    sys::join_netlink_groups(&socket, 1 << (group - 1))?;
    sys::enlarge_receive_buffer(&socket, QUEUE_BYTES)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

pub struct Muted<'a> {
    watch: &'a RefCell<Watch>,
    family: Family,
    commits: u32,
    before: Option<u32>,
}

impl Drop for Muted<'_> {
    fn drop(&mut self) {
        let mut watch = self.watch.borrow_mut();
        watch.muted -= 1;
        let is_last = watch.muted == 0;
        watch.set_membership(is_last);
        let made = self.before.zip(generation().ok()).map(|(before, now)| now.wrapping_sub(before));
        let counts = &mut watch.counts.tables[self.family];
        counts.in_our_chains = counts.in_our_chains.wrapping_add(self.commits);
        if made != Some(self.commits) {
            watch.lose_track();
        }
    }
}
