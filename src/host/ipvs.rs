//! Reads and deletes what kube-proxy's IPVS mode has left behind: virtual servers, and the link
//! `kube-ipvs0` with its addresses. Without that link, nothing is read and nothing is touched.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;
use model::net::{Family, Protocol};
use model::{IpvsFilter, IpvsState, VirtualServer};

use super::netlink::{self, Attributes, DUMP, Netlink, push_attribute};
use super::{addresses, links};

/// kube-proxy puts every Service address on this link, so that the node takes it for its own.
pub const LINK: &str = "kube-ipvs0";

// From linux/ip_vs.h. A virtual server is called a service there, and a real server a destination.
const DELETE_SERVICE: u8 = 3;
const DELETE_DESTINATION: u8 = 7;
const SERVICE: u16 = 1;
const SERVICE_FAMILY: u16 = 1;
const SERVICE_PROTOCOL: u16 = 2;
const SERVICE_ADDRESS: u16 = 3;
const SERVICE_PORT: u16 = 4;
const DESTINATION: u16 = 2;
const DESTINATION_ADDRESS: u16 = 1;
const DESTINATION_PORT: u16 = 2;

// From linux/netfilter/ipset/ip_set.h.
const LIST_SET: u16 = 0x607;
const SET_PROTOCOL_VERSION: u16 = 1;
const SET_NAME: u16 = 2;
const SET_ENTRIES: u16 = 8;
const ENTRY_IP: u16 = 1;
const ENTRY_PORT: u16 = 4;
const ENTRY_PROTOCOL: u16 = 7;

/// The size of the fixed header, both of generic netlink and of netfilter's.
const HEADER: usize = 4;

/// kube-proxy's ipsets of the ports that can be on the node's own addresses, without their prefix.
/// The entries of the first two do not name their protocol.
const IPSETS: [(&str, Option<Protocol>); 6] = [
    ("NODE-PORT-TCP", Some(Protocol::Tcp)),
    ("NODE-PORT-UDP", Some(Protocol::Udp)),
    ("NODE-PORT-SCTP-HASH", None),
    ("EXTERNAL-IP", None),
    ("EXTERNAL-IP-LOCAL", None),
    ("LOAD-BALANCER", None),
];

/// Deletes what `filter` does not keep. If there was any, returns a sentence that says what.
pub fn prune(filter: &IpvsFilter) -> io::Result<Option<String>> {
    let Some(link) = links::read()?.into_iter().find(|link| link.name == LINK) else {
        return Ok(None);
    };
    let mut state = IpvsState {
        addresses: addresses::of_link(link.index)?,
        servers: read_servers()?,
        ..IpvsState::default()
    };
    if !state.servers.is_empty() {
        read_ipsets(&mut state)?;
    }
    let stale = filter.stale(&state);

    let real_servers = stale.real_servers.iter().map(|(server, real)| (*server, Some(*real)));
    delete_servers(real_servers.chain(stale.servers.iter().map(|it| (*it, None))).collect())?;
    let mut routing = Netlink::routing()?;
    if stale.link {
        // This takes the addresses along, and is much faster than deleting each.
        let message = [[0; 4], link.index.to_ne_bytes(), [0; 4], [0; 4]].concat();
        delete(&mut routing, libc::RTM_DELLINK, &message)?;
    } else {
        for address in &stale.addresses {
            delete(&mut routing, libc::RTM_DELADDR, &address_message(link.index, *address))?;
        }
    }

    let mut removed = Vec::new();
    for (count, what, plural) in [
        (stale.addresses.len(), "address", "es"),
        (stale.servers.len(), "virtual server", "s"),
        (stale.real_servers.len(), "real server", "s"),
    ] {
        let ending = if count == 1 { "" } else { plural };
        removed.extend((count > 0).then(|| format!("{count} {what}{ending}")));
    }
    removed.extend(stale.link.then(|| format!("the link {LINK}")));
    let mut report = format!("removed what kube-proxy's IPVS mode left: {}", removed.join(", "));
    if !stale.maybe_foreign.is_empty() {
        let names: Vec<_> = stale.maybe_foreign.iter().map(ToString::to_string).collect();
        report += "; kept these virtual servers, which may be another program's: ";
        report += &names.join(", ");
    }
    Ok((!removed.is_empty()).then_some(report))
}

/// A request over netlink would load the module `ip_vs`. This file is simply absent without it.
fn read_servers() -> io::Result<Vec<VirtualServer>> {
    match File::open("/proc/net/ip_vs") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        file => parse_servers(BufReader::new(file?)),
    }
}

fn parse_servers(text: impl BufRead) -> io::Result<Vec<VirtualServer>> {
    // `None` stands for a heading, or for a virtual server that goes by firewall mark.
    let mut servers: Vec<Option<VirtualServer>> = Vec::new();
    for line in text.lines() {
        let line = line?;
        let mut words = line.split_whitespace();
        let (Some(kind), address) = (words.next(), words.next().and_then(parse_address)) else {
            continue;
        };
        if kind != "->" {
            let protocol =
                Protocol::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(kind));
            servers.push(protocol.zip(address).map(|(protocol, address)| VirtualServer {
                protocol,
                address,
                real_servers: Vec::new(),
                uses_nat: true,
            }));
        } else if let Some(Some(server)) = servers.last_mut() {
            server.real_servers.extend(address);
            server.uses_nat &= words.next() == Some("Masq");
        }
    }
    Ok(servers.into_iter().flatten().collect())
}

/// `0A600001:01BB`, or `[fd00:0096:0000:0000:0000:0000:0000:0001]:01BB`.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.rsplit_once(':')?;
    let ip = match ip.strip_prefix('[') {
        Some(ip) => IpAddr::V6(ip.strip_suffix(']')?.parse().ok()?),
        None => Ipv4Addr::from_bits(u32::from_str_radix(ip, 16).ok()?).into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

fn read_ipsets(state: &mut IpvsState) -> io::Result<()> {
    let mut netfilter = Netlink::netfilter()?;
    for (name, implied_protocol) in IPSETS {
        let mut note_entries = |reply: &[u8]| {
            let entries = Attributes::after(HEADER, reply).list(SET_ENTRIES);
            state.ipset_entries.extend(entries.filter_map(|it| parse_entry(it, implied_protocol)));
        };
        for prefix in ["KUBE-", "KUBE-6-"] {
            let mut message = vec![0; HEADER];
            push_attribute(&mut message, SET_PROTOCOL_VERSION, &[6]);
            netlink::push_text(&mut message, SET_NAME, &format!("{prefix}{name}"));
            match netfilter.request(LIST_SET, DUMP, &message, &mut note_entries) {
                Err(error) if !netlink::means_absent(&error) => return Err(error),
                _ => {}
            }
        }
    }
    Ok(())
}

fn parse_entry(
    entry: Attributes,
    implied_protocol: Option<Protocol>,
) -> Option<(Protocol, Option<IpAddr>, u16)> {
    let is_named = |it: &Protocol| entry.get(ENTRY_PROTOCOL) == Some(&[it.number()]);
    let protocol = implied_protocol.or(Protocol::ALL.into_iter().find(is_named))?;
    let ip = entry.nested(ENTRY_IP).and_then(|ip| netlink::ip_from(ip.iter().next()?.1));
    Some((protocol, ip, u16::from_be_bytes(*entry.get(ENTRY_PORT)?.first_chunk()?)))
}

/// Deletes each virtual server, or only the real server that is named with it.
fn delete_servers(servers: Vec<(&VirtualServer, Option<SocketAddr>)>) -> io::Result<()> {
    if servers.is_empty() {
        return Ok(());
    }
    let mut generic = Netlink::open(libc::NETLINK_GENERIC)?;
    let kind = generic_family(&mut generic, "IPVS")?;
    let push_address = |message: &mut Vec<u8>, [ip, port]: [u16; 2], address: SocketAddr| {
        let mut octets = netlink::octets(address.ip());
        octets.resize(16, 0);
        push_attribute(message, ip, &octets);
        push_attribute(message, port, &address.port().to_be_bytes());
    };
    for (server, real_server) in servers {
        let command = if real_server.is_some() { DELETE_DESTINATION } else { DELETE_SERVICE };
        let mut message = vec![command, 1, 0, 0];
        netlink::push_nested(&mut message, SERVICE, &|message| {
            let family = netlink::family_code(Family::of(server.address.ip()));
            let protocol = server.protocol.number();
            push_attribute(message, SERVICE_FAMILY, &u16::from(family).to_ne_bytes());
            push_attribute(message, SERVICE_PROTOCOL, &u16::from(protocol).to_ne_bytes());
            push_address(message, [SERVICE_ADDRESS, SERVICE_PORT], server.address);
        });
        if let Some(real_server) = real_server {
            netlink::push_nested(&mut message, DESTINATION, &|message| {
                push_address(message, [DESTINATION_ADDRESS, DESTINATION_PORT], real_server);
            });
        }
        delete(&mut generic, kind, &message)?;
    }
    Ok(())
}

/// The message type that the kernel has assigned to a family of generic netlink.
fn generic_family(generic: &mut Netlink, name: &str) -> io::Result<u16> {
    let (mut message, mut id) = (vec![libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0], None);
    netlink::push_text(&mut message, libc::CTRL_ATTR_FAMILY_NAME as u16, name);
    generic.request(libc::GENL_ID_CTRL as u16, 0, &message, &mut |reply| {
        let bytes = Attributes::after(HEADER, reply).get(libc::CTRL_ATTR_FAMILY_ID as u16);
        id = bytes.and_then(|bytes| netlink::u16_at(bytes, 0));
    })?;
    id.ok_or(io::ErrorKind::InvalidData.into())
}

fn address_message(link: u32, address: IpNet) -> Vec<u8> {
    let family = netlink::family_code(Family::of(address.addr()));
    let mut message = [[family, address.prefix_len(), 0, 0], link.to_ne_bytes()].concat();
    netlink::push_ip(&mut message, libc::IFA_LOCAL, address.addr());
    message
}

/// It is no failure if someone else has deleted the thing first.
fn delete(netlink: &mut Netlink, kind: u16, message: &[u8]) -> io::Result<()> {
    let gone = [libc::ESRCH, libc::ENOENT, libc::ENODEV, libc::EADDRNOTAVAIL].map(Some);
    match netlink.send(kind, 0, message) {
        Err(error) if gone.contains(&error.raw_os_error()) => Ok(()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_list_of_virtual_servers_is_read() {
        let text = "IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
TCP  0A60000A:0050 rr persistent 2700000 FFFFFFFF
  -> 0AF4010C:1F90      Masq    1      0          0
FWM  00000001 rr
  -> C0000209:0050      Route   1      0          0
UDP  [fd00:0096:0000:0000:0000:0000:0000:0010]:0035 rr
  -> [fd00:0244:0000:0000:0000:0000:0000:0012]:0035      Route   1      0          0
";
        let describe = |it: &VirtualServer| format!("{it} {:?} {}", it.real_servers, it.uses_nat);
        let servers: Vec<_> =
            parse_servers(text.as_bytes()).unwrap().iter().map(describe).collect();
        let expected = [
            "tcp 10.96.0.10:80 [10.244.1.12:8080] true",
            "udp [fd00:96::10]:53 [[fd00:244::12]:53] false",
        ];
        assert_eq!(servers, expected);
    }
}
