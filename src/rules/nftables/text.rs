//! Prints our tables in the syntax of `nft`, for `render`, `explain` and messages.

use std::fmt::{self, Display, Formatter};

use model::net::{Family, Protocol};
use strum::IntoEnumIterator;

use super::{
    Chain, Chains, Change, Element, Field, FieldValue, Flow, GUARD_TABLE, Pick, Rule, Set, TABLE,
    TablePlanner, Term, guard_chains,
};

/// Displays a rule or a change of this family as `nft` would write it.
pub struct NftSyntax<T>(pub Family, pub T);

/// Both tables, as `nft -f` reads them.
pub fn render(family: Family, planner: &TablePlanner) -> String {
    let (ip, sets) = (family.pick("ip", "ip6"), sets(family, planner));
    let [chains, guard] = [planner.chains(), &guard_chains(family)].map(|it| chains(family, it));
    format!("table {ip} {TABLE} {{\n{sets}{chains}}}\ntable {ip} {GUARD_TABLE} {{\n{guard}}}\n")
}

fn block(kind: &str, name: &str, lines: Vec<String>) -> String {
    format!("\t{kind} {name} {{\n\t\t{}\n\t}}\n", lines.join("\n\t\t"))
}

fn sets(family: Family, planner: &TablePlanner) -> String {
    let mut text = String::new();
    for set in Set::iter() {
        let (name, key, value) = set.shape();
        let of = |field: &Field| type_name(family, *field);
        let (key, to) =
            (key.iter().map(of).collect::<Vec<_>>().join(" . "), value.as_ref().map(of));
        let mut lines =
            vec![format!("type {key}{}", to.map_or(String::new(), |to| format!(" : {to}")))];
        if set == Set::Sticky {
            lines.extend([format!("size {}", Set::MOST_STICKY), "flags dynamic,timeout".into()]);
        }
        let all = planner.keys().flat_map(|key| {
            planner.desired_values(key).iter().map(move |value| Element(key, value))
        });
        let mut elements: Vec<_> =
            all.filter(|it| it.set() == set).map(|it| format!("\t{it},")).collect();
        if set == Set::Lead {
            lines.push("flags timeout".into());
            elements.extend(Protocol::ALL.map(|protocol| format!("\t{protocol},")));
        }
        if !elements.is_empty() {
            lines.extend(["elements = {".into()].into_iter().chain(elements).chain(["}".into()]));
        }
        text += &block(if value.is_some() { "map" } else { "set" }, name, lines);
    }
    text
}

fn chains(family: Family, chains: &Chains) -> String {
    let mut text = String::new();
    for (name, Chain { hook, rules }) in chains {
        let declaration = hook.map(|hook| {
            let point =
                ["prerouting", "input", "forward", "output", "postrouting"][hook.point as usize];
            format!("type {} hook {point} priority {}; policy accept;", hook.kind(), hook.priority)
        });
        let rules = rules.iter().map(|rule| NftSyntax(family, rule).to_string());
        text += &block("chain", name, declaration.into_iter().chain(rules).collect());
    }
    text
}

fn type_name(family: Family, field: Field) -> &'static str {
    match field {
        Field::Address => family.pick("ipv4_addr", "ipv6_addr"),
        Field::Protocol => "inet_proto",
        Field::Port => "inet_service",
        Field::Index => "classid",
        Field::Id => "mark",
        Field::Verdict => "verdict",
    }
}

impl Display for FieldValue<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            FieldValue::Address(ip) => ip.fmt(f),
            FieldValue::Protocol(protocol) => protocol.fmt(f),
            FieldValue::Port(port) => port.fmt(f),
            FieldValue::Index(index) => write!(f, "{:x}:{:x}", index >> 16, index & 0xffff),
            FieldValue::Goto(chain) => write!(f, "goto {chain}"),
        }
    }
}

impl Display for Element<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for (index, field_value) in self.key().enumerate() {
            write!(f, "{}{field_value}", if index == 0 { "" } else { " . " })?;
        }
        self.value().map_or(Ok(()), |value| write!(f, " : {value}"))
    }
}

impl Display for NftSyntax<&Change<'_>> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match *self.1 {
            Change::Table => f.write_str("add table"),
            Change::WakeTable => f.write_str("add table { flags 0; }"),
            Change::DeleteTable | Change::DeleteEmptyTable => f.write_str("delete table"),
            Change::FlushSet(name) => write!(f, "flush set {name}"),
            Change::DeleteSet(name) => write!(f, "delete set {name}"),
            Change::Lead(_) => f.write_str("add element lead"),
            Change::ExpectNoChain(name) => write!(f, "create chain {name}"),
            Change::Set(set) => write!(f, "add set {}", set.name()),
            Change::Chain(name, _) => write!(f, "add chain {name}"),
            Change::Flush(name) => write!(f, "flush chain {name}"),
            Change::DeleteChain(name) => write!(f, "delete chain {name}"),
            Change::Rule(name, rule) => write!(f, "add rule {name} {}", NftSyntax(self.0, rule)),
            Change::Add(it) | Change::Replace(it) => {
                write!(f, "add element {} {{ {it} }}", it.set().name())
            }
            Change::Delete(it) => write!(f, "delete element {} {{ {it} }}", it.set().name()),
        }
    }
}

impl Display for NftSyntax<&Rule> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for (index, term) in self.1.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { " " })?;
            write_term(self.0, term, f)?;
        }
        Ok(())
    }
}

fn write_term(family: Family, term: &Term, f: &mut Formatter) -> fmt::Result {
    const TRANSPORT: &str = "meta l4proto . th dport";
    let (ip, not) = (family.pick("ip", "ip6"), |is: &bool| if *is { "" } else { "!= " });
    let client = |id: &u32| format!("{ip} saddr . meta mark & 0 | {id:#x}");
    match term {
        Term::Source(range, is) => write!(f, "{ip} saddr {}{range}", not(is)),
        Term::Destination(range, is) => write!(f, "{ip} daddr {}{range}", not(is)),
        Term::SourceBetween(first, last) => write!(f, "{ip} saddr {first}-{last}"),
        Term::Interface(name, is) => match name.strip_suffix('+') {
            Some(start) => write!(f, "iifname {}\"{start}*\"", not(is)),
            None => write!(f, "iifname {}\"{name}\"", not(is)),
        },
        Term::FromLoopback => f.write_str("iif lo"),
        Term::LocalSource => f.write_str("fib saddr type local"),
        Term::LocalDestination => f.write_str("fib daddr type local"),
        Term::Protocol(protocol) => write!(f, "meta l4proto {protocol}"),
        Term::Flow(Flow::Invalid) => f.write_str("ct state invalid"),
        Term::Flow(Flow::New) => f.write_str("ct state new"),
        Term::Flow(Flow::Established) => f.write_str("ct state established,related"),
        Term::Flow(Flow::Translated) => f.write_str("ct status dnat"),
        Term::Marked(mark) => write!(f, "meta mark & {mark:#x} != 0"),
        Term::OneIn(count) => write!(f, "numgen random mod {count} 0"),
        Term::ToClusterIp => write!(f, "{ip} daddr @closed-ips"),
        Term::HasLead => f.write_str("meta l4proto @lead"),
        Term::Hairpin(bits) if *bits == family.bits() => {
            write!(f, "{ip} saddr . {ip} daddr @hairpins")
        }
        Term::Hairpin(bits) => {
            write!(f, "{ip} saddr & {} . {ip} daddr @hairpins", family.mask(*bits))
        }
        Term::IsSticky(id) => write!(f, "{} @sticky", client(id)),
        Term::UpdateSticky(id, seconds) => {
            write!(f, "update @sticky {{ {} timeout {seconds}s }}", client(id))
        }
        Term::SetMark(mark) => write!(f, "meta mark set meta mark | {mark:#x}"),
        Term::FlipMark(mark) => write!(f, "meta mark set meta mark ^ {mark:#x}"),
        Term::ToService => write!(f, "{ip} daddr . {TRANSPORT} vmap @services"),
        Term::ToPort(map) => write!(f, "{TRANSPORT} vmap @{}", map.name()),
        Term::Pick(Pick { first, count, is_node_port, has_one_port }) => {
            let blank =
                if *is_node_port { format!(" & {}", family.unspecified()) } else { String::new() };
            let frontend = format!("{ip} daddr{blank} . {TRANSPORT}");
            let ports = if *has_one_port {
                "map @target-ports"
            } else {
                ". meta priority map @endpoint-ports"
            };
            write!(
                f,
                "meta priority set numgen random mod {count} offset {first} meta priority set meta priority \
                 dnat to {frontend} . meta priority map @endpoints : {frontend} {ports}"
            )
        }
        Term::Dnat(to) => write!(f, "dnat to {to}"),
        Term::Snat(to) => write!(f, "snat to {to} fully-random"),
        Term::Masquerade => f.write_str("masquerade fully-random"),
        Term::Reject => f.write_str("reject"),
        Term::Drop => f.write_str("drop"),
        Term::Accept => f.write_str("accept"),
        Term::Jump(chain) => write!(f, "jump {chain}"),
        Term::Goto(chain) => write!(f, "goto {chain}"),
    }
}
