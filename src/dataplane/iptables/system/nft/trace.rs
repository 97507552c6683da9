//! Finds the nf_tables rule or policy that drops one connection's packets. The kernel traces only
//! packets that a rule has flagged, so a temporary table flags them.

use std::io::{self, Read};
use std::net::SocketAddr;

use model::net::Family;
use rules::nftables::Hook;

use crate::host::netlink::{self, Attributes, Fill, Netlink};
use crate::host::nftables::*;
use crate::host::xtables::Decoded;

// From linux/netfilter/nf_tables.h.
/// Since Linux 5.13, the kernel deletes a table with this flag when the socket that created it
/// closes.
const OWNED: u32 = 2;
const TRACE_KIND: u16 = 4;
const TRACE_VERDICT: u16 = 5;
const TRACE_POLICY: u16 = 16;
const OF_POLICY: u32 = 1;
const OF_RULE: u32 = 3;
/// This priority comes before any table that a firewall is likely to have.
const PRIORITY: i32 = -1000;
/// A reply may have the client's address only after NAT, so the later hooks flag packets too.
const HOOKS: [(&str, i32); 4] = [
    ("prerouting", libc::NF_INET_PRE_ROUTING),
    ("forward", libc::NF_INET_FORWARD),
    ("output", libc::NF_INET_LOCAL_OUT),
    ("postrouting", libc::NF_INET_POST_ROUTING),
];

/// Where a packet was dropped.
#[derive(Debug)]
pub struct Dropped {
    /// The table's family, as `nft` names it.
    pub family: &'static str,
    pub table: String,
    pub chain: String,
    /// `None` if it was the chain's policy.
    pub rule: Option<TracedRule>,
}

#[derive(Debug)]
pub struct TracedRule {
    pub handle: u64,
    /// The rule's number in its chain, from 1.
    pub position: usize,
    pub is_last: bool,
    /// The rule in iptables' syntax, as far as it can be decoded.
    pub text: String,
}

/// Follows the packets from and to `client` while `connect` runs.
pub fn find_drop(client: SocketAddr, connect: impl FnOnce()) -> io::Result<Option<Dropped>> {
    let mut reports = subscribe(libc::NFNLGRP_NFTRACE)?;
    let marker = Marker::add(client)?;
    connect();
    drop(marker);
    let mut buffer = vec![0; netlink::BUFFER_BYTES];
    while let Ok(length) = reports.read(&mut buffer) {
        let messages = netlink::messages(&buffer[..length]).flatten();
        let mut traces = messages.filter(|message| message.kind == TRACE);
        if let Some(dropped) = traces.find_map(|trace| read(trace.payload)) {
            return Ok(Some(dropped));
        }
    }
    Ok(None)
}

fn read(payload: &[u8]) -> Option<Dropped> {
    let (code, report) = (*payload.first()?, Attributes::after(HEADER, payload));
    let (table, chain) = (report.text(TABLE)?, report.text(RULE_CHAIN)?);
    // The upper bits may hold a reason.
    let is_drop = |verdict: Option<u32>| verdict.is_some_and(|verdict| verdict & 0xff == 0);
    let rule = match report.number(TRACE_KIND)? {
        OF_POLICY if is_drop(report.number(TRACE_POLICY)) => None,
        OF_RULE if is_drop(report.nested(TRACE_VERDICT)?.number(1)) => {
            Some(look_up(code, table, chain, report.number64(RULE_HANDLE)?)?)
        }
        _ => return None,
    };
    let family = match i32::from(code) {
        libc::NFPROTO_IPV4 => "ip",
        libc::NFPROTO_IPV6 => "ip6",
        libc::NFPROTO_BRIDGE => "bridge",
        libc::NFPROTO_NETDEV => "netdev",
        _ => "inet",
    };
    Some(Dropped { family, table: table.into(), chain: chain.into(), rule })
}

fn look_up(code: u8, table: &str, chain: &str, handle: u64) -> Option<TracedRule> {
    let family = family_of(&[code]).unwrap_or(Family::V4);
    let (mut count, mut found) = (0, None);
    let mut note = |rule: Attributes| {
        count += 1;
        if rule.number64(RULE_HANDLE) == Some(handle) {
            found = Some((count, Decoded::of(family, rule).text));
        }
    };
    let table = Table { code, name: table };
    super::each_rule(&mut Netlink::netfilter().ok()?, table, chain, &mut note).ok()?;
    let (position, text) = found?;
    Some(TracedRule { handle, position, is_last: position == count, text })
}

/// The table that marks the packets.
struct Marker {
    netlink: Netlink,
    family: Family,
    name: String,
}

impl Marker {
    fn add(client: SocketAddr) -> io::Result<Marker> {
        let (family, name) =
            (Family::of(client.ip()), format!("edge-kube-proxy-doctor-{}", client.port()));
        let mut marker = Marker { netlink: Netlink::netfilter()?, family, name };
        marker
            .send(NEW_TABLE, &|table| netlink::push_number(table, TABLE_FLAGS, OWNED))
            .or_else(|_| marker.send(NEW_TABLE, &|_| {}))?;
        for (name, point) in HOOKS {
            marker.send(NEW_CHAIN, &|chain| {
                netlink::push_text(chain, CHAIN_NAME, name);
                write_hook(Hook { is_nat: false, point, priority: PRIORITY }, chain);
            })?;
            for (address_at, port_at) in [(family.pick(12, 8), 0), (family.pick(16, 24), 2)] {
                let (mut expressions, register) = (Expressions::default(), Register(0));
                let (ip, port) = (netlink::octets(client.ip()), client.port().to_be_bytes());
                expressions.load(libc::NFT_PAYLOAD_NETWORK_HEADER, address_at, ip.len(), register);
                expressions.compare(register, true, &ip);
                expressions.load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, port_at, port.len(), register);
                expressions.compare(register, true, &port);
                expressions.put(&[1], register);
                expressions.set_meta(Meta::Trace, register);
                marker.send(NEW_RULE, &|rule| {
                    netlink::push_text(rule, RULE_CHAIN, name);
                    expressions.write(rule);
                })?;
            }
        }
        Ok(marker)
    }

    fn send(&mut self, kind: u16, fill: Fill) -> io::Result<()> {
        let mut batch = Batch::default();
        batch.add(kind, Table::new(self.family, &self.name), fill);
        batch.commit(&mut self.netlink)
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        let _never_made = self.send(DELETE_TABLE, &|_| {});
    }
}
