//! Walks a packet from outside through the fake tables. It shares no code with the planner.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use model::net::Protocol;
use rules::nftables::{ElementValue, Key, NAT_PREROUTING, Term};

use crate::table::{NativeTable, chain_of};
use crate::tables::{Table, Tables, target};

type Destination = (Protocol, SocketAddr);

/// Where a connection to `to` can end up. `None` if it may go untranslated.
pub fn endpoints(tables: &Tables, to: Destination) -> Option<BTreeSet<SocketAddr>> {
    let mut found = BTreeSet::new();
    (!walk(tables.0.get("nat")?, "PREROUTING", to, &mut found)).then_some(found)
}

/// The same for a native table.
pub fn native_endpoints(
    table: &NativeTable,
    (protocol, to): Destination,
) -> Option<BTreeSet<SocketAddr>> {
    let key = Key::Frontend(to.ip(), protocol, to.port());
    let element = |like: ElementValue| table.elements.get(&(key, like.slot()));
    let terms_of =
        |chain: &str| table.chains.get(chain).into_iter().flat_map(|it| &it.rules).flatten();
    let is_entered = terms_of(NAT_PREROUTING).any(|term| *term == Term::Jump("services"))
        && terms_of("services").any(|term| *term == Term::ToService);
    let chain = element(ElementValue::Goto("".into()))
        .and_then(ElementValue::chain)
        .filter(|_| is_entered)?;
    let chain = terms_of(chain).filter_map(chain_of).next_back().unwrap_or(chain);
    let mut picks =
        terms_of(chain).filter_map(|it| if let Term::Pick(pick) = it { Some(pick) } else { None });
    let pick = picks.next_back()?;
    let endpoint = |index| {
        let port = if pick.has_one_port {
            ElementValue::TargetPort(0)
        } else {
            ElementValue::Port(index, 0)
        };
        match (element(ElementValue::Address(index, to.ip()))?, element(port)?) {
            (
                ElementValue::Address(_, ip),
                ElementValue::TargetPort(port) | ElementValue::Port(_, port),
            ) => Some((*ip, *port).into()),
            _ => None,
        }
    };
    (pick.first..pick.first + pick.count).map(endpoint).collect()
}

/// Whether a policy of DROP lets Service traffic pass.
pub fn is_forwarded(tables: &Tables) -> bool {
    let Some(filter) = tables.0.get("filter").filter(|filter| filter.forward_drops) else {
        return true;
    };
    filter.chains["FORWARD"].iter().any(|rule| target(rule) == "KUBE-FORWARD")
        && filter.chains["KUBE-FORWARD"].iter().any(|rule| target(rule) == "ACCEPT")
}

/// True if some packets get to the end of the chain.
fn walk(nat: &Table, chain: &str, to: Destination, found: &mut BTreeSet<SocketAddr>) -> bool {
    for rule in nat.chains[chain].iter() {
        let Some(takes_all) = matches(rule, to) else { continue };
        let goes_on = match target(rule) {
            "DNAT" => {
                found.insert(
                    value(rule, "--to-destination").and_then(|it| it.parse().ok()).expect(rule),
                );
                false
            }
            "RETURN" => return true,
            next if nat.chains.contains_key(next) => walk(nat, next, to, found),
            _ => true,
        };
        if takes_all && !goes_on {
            return false;
        }
    }
    true
}

fn value<'a>(rule: &'a str, option: &str) -> Option<&'a str> {
    rule.split_ascii_whitespace().skip_while(|word| *word != option).nth(1)
}

/// `Some(true)` if it matches every such packet, and `Some(false)` if some.
fn matches(rule: &str, (protocol, to): Destination) -> Option<bool> {
    let covers = |range: &str, ip: IpAddr| range.parse::<IpNet>().expect(rule).contains(&ip);
    let in_ports = |ports: &str| {
        let (first, last) = ports.split_once(':').unwrap_or((ports, ports));
        (first.parse().expect(rule)..=last.parse().expect(rule)).contains(&to.port())
    };
    let is_match = !rule.contains("--dst-type LOCAL")
        && value(rule, "-d").is_none_or(|range| covers(range, to.ip()) != rule.contains("! -d"))
        && value(rule, "-p").is_none_or(|name| name == protocol.name())
        && value(rule, "--dport").is_none_or(in_ports);
    let by_chance = [" -s ", "--probability", "--sport", "--update"];
    is_match.then(|| !by_chance.iter().any(|option| rule.contains(option)))
}
