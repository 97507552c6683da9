//! Has the kernel report which nf_tables rule or policy drops one connection's packets. It does
//! so for packets that some rule has marked, so a table that only marks them exists meanwhile.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use super::{
    CHAIN_HOOK, CHAIN_NAME, Decoded, HEADER, RULE_CHAIN, RULE_HANDLE, SUBSYSTEM, TABLE, watch,
};
use crate::host::netlink::{self, Attributes, NESTED, Netlink};
use crate::net::Family;

// From linux/netfilter/nf_tables.h.
const NEW_TABLE: u16 = SUBSYSTEM;
const DELETE_TABLE: u16 = SUBSYSTEM | 2;
const NEW_CHAIN: u16 = SUBSYSTEM | 3;
const NEW_RULE: u16 = SUBSYSTEM | 6;
const TRACE: u16 = SUBSYSTEM | 17;
const TABLE_FLAGS: u16 = 2;
/// The kernel deletes such a table when its maker's socket closes. Since Linux 5.13.
const OWNED: u32 = 2;
const CHAIN_TYPE: u16 = 7;
const RULE_EXPRESSIONS: u16 = 4;
const TRACE_KIND: u16 = 4;
const TRACE_VERDICT: u16 = 5;
const TRACE_POLICY: u16 = 16;
const OF_POLICY: u32 = 1;
const OF_RULE: u32 = 3;
const META_TRACE: u32 = 12;
const REGISTER: u32 = 1;
/// Before any table that a firewall is likely to have.
const PRIORITY: i32 = -1000;
/// A reply may have the client's address only after its translation, and so in the second.
const HOOKS: [(&str, i32); 4] = [
    ("prerouting", libc::NF_INET_PRE_ROUTING),
    ("forward", libc::NF_INET_FORWARD),
    ("output", libc::NF_INET_LOCAL_OUT),
    ("postrouting", libc::NF_INET_POST_ROUTING),
];

/// Where a packet was dropped.
#[derive(Debug)]
pub struct Dropped {
    /// As `nft` names it.
    pub family: &'static str,
    pub table: String,
    pub chain: String,
    /// `None` if it was the chain's policy.
    pub rule: Option<TracedRule>,
}

#[derive(Debug)]
pub struct TracedRule {
    pub handle: u64,
    /// From 1.
    pub position: usize,
    pub is_last: bool,
    /// As far as it can be put in iptables' words.
    pub text: String,
}

/// Follows the packets from and to `client` while `connect` runs.
pub fn find_drop(client: SocketAddr, connect: impl FnOnce()) -> io::Result<Option<Dropped>> {
    let mut reports = watch::subscribe_to(libc::NFNLGRP_NFTRACE)?;
    let marker = Marker::add(client)?;
    connect();
    drop(marker);
    let mut buffer = vec![0; netlink::BUFFER_BYTES];
    while let Ok(length) = reports.read(&mut buffer) {
        for message in netlink::messages(&buffer[..length]).flatten() {
            if let Some(dropped) = (message.kind == TRACE).then(|| read(message.payload)).flatten()
            {
                return Ok(Some(dropped));
            }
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
            Some(look_up(code, table, chain, report.get(RULE_HANDLE)?)?)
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

fn look_up(code: u8, table: &str, chain: &str, handle: &[u8]) -> Option<TracedRule> {
    let family = super::family_of(&[code]).unwrap_or(Family::V4);
    let (mut count, mut found) = (0, None);
    let mut note = |rule: Attributes| {
        count += 1;
        if rule.get(RULE_HANDLE) == Some(handle) {
            found = Some((count, Decoded::of(family, rule).text));
        }
    };
    super::each_rule(&mut Netlink::netfilter().ok()?, code, table, chain, &mut note).ok()?;
    let ((position, text), handle) = (found?, u64::from_be_bytes(*handle.first_chunk()?));
    Some(TracedRule { handle, position, is_last: position == count, text })
}

/// The table that marks the packets.
struct Marker {
    netlink: Netlink,
    /// The start of every message about it.
    address: Vec<u8>,
}

impl Marker {
    fn add(client: SocketAddr) -> io::Result<Marker> {
        let family = Family::of(client.ip());
        let mut address = vec![netlink::family_code(family), 0, 0, 0];
        netlink::push_text(
            &mut address,
            TABLE,
            &format!("edge-kube-proxy-doctor-{}", client.port()),
        );
        let mut marker = Marker { netlink: Netlink::netfilter()?, address };
        marker
            .send(NEW_TABLE, &[number(TABLE_FLAGS, OWNED)])
            .or_else(|_| marker.send(NEW_TABLE, &[]))?;
        for (name, hook) in HOOKS {
            let hook = nested(CHAIN_HOOK, &[number(1, hook as u32), number(2, PRIORITY as u32)]);
            marker.send(NEW_CHAIN, &[text(CHAIN_NAME, name), hook, text(CHAIN_TYPE, "filter")])?;
            for (address_at, port_at) in [(family.pick(12, 8), 0), (family.pick(16, 24), 2)] {
                let ip = match client.ip() {
                    IpAddr::V4(ip) => ip.octets().to_vec(),
                    IpAddr::V6(ip) => ip.octets().to_vec(),
                };
                let steps = [
                    holds(libc::NFT_PAYLOAD_NETWORK_HEADER, address_at, &ip),
                    holds(
                        libc::NFT_PAYLOAD_TRANSPORT_HEADER,
                        port_at,
                        &client.port().to_be_bytes(),
                    ),
                    expression("immediate", &[number(1, REGISTER), value(2, &[1])]),
                    expression("meta", &[number(2, META_TRACE), number(3, REGISTER)]),
                ];
                marker
                    .send(NEW_RULE, &[text(RULE_CHAIN, name), nested(RULE_EXPRESSIONS, &steps)])?;
            }
        }
        Ok(marker)
    }

    fn send(&mut self, kind: u16, attributes: &[Vec<u8>]) -> io::Result<()> {
        let flags = if kind == DELETE_TABLE { 0 } else { libc::NLM_F_CREATE as u16 };
        self.netlink.change_nftables(
            kind,
            flags,
            &[self.address.clone(), attributes.concat()].concat(),
        )
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        let _never_made = self.send(DELETE_TABLE, &[]);
    }
}

fn attribute(kind: u16, bytes: &[u8]) -> Vec<u8> {
    let mut attribute = Vec::new();
    netlink::push_attribute(&mut attribute, kind, bytes);
    attribute
}

fn number(kind: u16, number: u32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}

fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &parts.concat())
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, bytes)])
}

fn expression(name: &str, settings: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, settings)])
}

/// Two expressions, which pass a packet that has these bytes so far into one of its headers.
fn holds(header: i32, offset: u32, bytes: &[u8]) -> Vec<u8> {
    let place = [number(2, header as u32), number(3, offset), number(4, bytes.len() as u32)];
    let load = expression("payload", &[number(1, REGISTER), place.concat()]);
    let equals = [number(1, REGISTER), number(2, libc::NFT_CMP_EQ as u32), value(3, bytes)];
    [load, expression("cmp", &equals)].concat()
}
