//! Reads the netlink events of nf_tables, which say what table and chain each commit has changed.
//! So another program's writes to its own chains cost us no listing. Both data planes share this.

mod owner;

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use model::firewall::Fault;
use model::net::{Family, PerFamily};
use rules::nftables::{GUARD_TABLE, TABLE as SHARED_TABLE};
use socket2::{SockFilter, Socket};

use crate::host::netlink::{self, Attributes, Message};
use crate::host::nftables::{self, *};

use owner::Owner;
pub use owner::Transactions;

/// Added to a count when messages were lost, so that no write of ours can explain it.
const UNKNOWN: u32 = 1 << 16;
/// Ends the reading even if another program writes faster than we read.
const MAX_READS: usize = 10_000;

const BUSY_COMMITS: usize = 4;
const BUSY_WITHIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub tables: PerFamily<Transactions>,
    /// Other programs' changes to the native tables.
    pub native: PerFamily<u32>,
}

#[derive(Default)]
pub struct NetlinkEvents {
    subscription: Subscription,
    counts: Counts,
    /// The most relevant kind of iptables chain that the commit being read has changed so far.
    touched: PerFamily<Option<Owner>>,
    /// The netlink port of each [`Writer`].
    own_ports: [Option<u32>; 2],
    /// The times of the last few commits that touched no iptables chain of ours.
    foreign_commits: VecDeque<Instant>,
}

/// The parts of this process that write to the native tables.
pub enum Writer {
    Plane,
    Pruner,
}

#[derive(Default)]
enum Subscription {
    #[default]
    Unopened,
    Open(Socket),
    /// The kernel has no nf_tables. Each request would make it run modprobe, so none is sent until
    /// the module appears.
    Absent {
        has_module: bool,
    },
}

fn has_module() -> bool {
    Path::new("/sys/module/nf_tables").exists()
}

impl NetlinkEvents {
    /// Whether the kernel has nf_tables.
    pub fn is_available(&mut self) -> Result<bool, Fault> {
        match self.subscription {
            Subscription::Open(_) => Ok(true),
            Subscription::Absent { has_module: had } if had == has_module() => Ok(false),
            _ => self.recheck_availability(),
        }
    }

    pub fn recheck_availability(&mut self) -> Result<bool, Fault> {
        if matches!(self.subscription, Subscription::Open(_)) {
            return Ok(true);
        }
        match nftables::ping().and_then(|()| self.subscribe()) {
            Ok(socket) => self.subscription = Subscription::Open(socket),
            Err(error) if netlink::means_absent(&error) => {
                self.subscription = Subscription::Absent { has_module: has_module() };
                return Ok(false);
            }
            Err(error) => return Err(error.into()),
        }
        self.note_lost_events();
        Ok(true)
    }

    pub fn counts(&mut self) -> Counts {
        if self.is_available() == Ok(true) {
            self.drain();
        }
        self.counts
    }

    /// Has the kernel drop the events of whatever is written from this netlink port.
    pub fn ignore(&mut self, writer: Writer, port: u32) -> io::Result<()> {
        self.own_ports[writer as usize] = Some(port);
        let Subscription::Open(socket) = &self.subscription else { return Ok(()) };
        filter_out(socket, self.own_ports)
    }

    /// A copy of the socket, which becomes readable when there are events.
    pub fn event_socket(&self) -> Option<Socket> {
        if let Subscription::Open(socket) = &self.subscription {
            socket.try_clone().ok()
        } else {
            None
        }
    }

    fn subscribe(&self) -> io::Result<Socket> {
        let socket = nftables::subscribe(libc::NFNLGRP_NFTABLES)?;
        if self.own_ports != [None; 2] {
            filter_out(&socket, self.own_ports)?;
        }
        Ok(socket)
    }

    /// Whether other programs commit several times a second.
    pub fn has_busy_neighbour(&mut self) -> bool {
        self.counts();
        self.foreign_commits.get(BUSY_COMMITS - 1).is_some_and(|at| at.elapsed() < BUSY_WITHIN)
    }

    fn note_lost_events(&mut self) {
        for counts in &mut self.counts.tables.0 {
            counts.in_our_chains = counts.in_our_chains.wrapping_add(UNKNOWN);
        }
        self.counts.native.0.iter_mut().for_each(|count| *count = count.wrapping_add(UNKNOWN));
    }

    fn drain(&mut self) {
        let mut buffer = Vec::new();
        for _ in 0..MAX_READS {
            let Subscription::Open(socket) = &mut self.subscription else { return };
            // Nearly always there is no event, and then no buffer is allocated.
            let received = socket.peek(&mut []).and_then(|_| {
                buffer.resize(netlink::BUFFER_BYTES, 0);
                socket.read(&mut buffer)
            });
            let length = match received {
                Ok(length) => length,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => return self.overflowed(),
            };
            for message in netlink::messages(&buffer[..length]) {
                match message {
                    Ok(message) => self.note(&message),
                    Err(_) => self.note_lost_events(),
                }
            }
        }
    }

    /// Events were lost, so all tables must be listed again. A new socket is quicker than reading
    /// what is still queued.
    fn overflowed(&mut self) {
        self.subscription = self.subscribe().map_or(Subscription::Unopened, Subscription::Open);
        self.touched = PerFamily::default();
        self.note_lost_events();
    }

    fn note(&mut self, message: &Message) {
        let (kind, object) = (message.kind, Attributes::after(HEADER, message.payload));
        if kind == END_OF_COMMIT {
            if !self.touched.0.contains(&Some(Owner::Ours)) {
                self.foreign_commits.push_front(Instant::now());
                self.foreign_commits.truncate(BUSY_COMMITS);
            }
            return Family::BOTH.into_iter().for_each(|family| self.count(family));
        }
        let (Some(family), Some(table)) = (family_of(message.payload), object.text(TABLE)) else {
            return;
        };
        if [SHARED_TABLE, GUARD_TABLE].contains(&table) {
            self.counts.native[family] = self.counts.native[family].wrapping_add(1);
        } else if self.touched[family] != Some(Owner::Ours) {
            self.touched[family] = self.touched[family].max(Owner::of(kind, family, table, object));
        }
    }

    fn count(&mut self, family: Family) {
        let counts = &mut self.counts.tables[family];
        let count = match self.touched[family].take() {
            Some(Owner::Ours) => &mut counts.in_our_chains,
            Some(Owner::Shared) => &mut counts.in_shared_chains,
            Some(Owner::Other) => &mut counts.in_other_chains,
            None => return,
        };
        *count = count.wrapping_add(1);
    }
}

/// All events in a datagram belong to one commit, so the filter checks only the sender of the
/// first.
fn filter_out(socket: &Socket, ports: [Option<u32>; 2]) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    const SENDER_AT: u32 = 12;
    let step = |code: u32, if_not, value| SockFilter::new(code as u16, 0, if_not, value);
    // BPF loads the port as big-endian, though it is stored in the host's byte order.
    let drop = |port: u32| [step(BPF_JMP | BPF_JEQ, 1, port.to_be()), step(BPF_RET, 0, 0)];
    let mut program = vec![step(BPF_LD | BPF_ABS, 0, SENDER_AT)];
    program.extend(ports.into_iter().flatten().flat_map(drop));
    program.push(step(BPF_RET, 0, u32::MAX));
    socket.attach_filter(&program)
}
