//! The chains that exist whatever the Services, and the jumps into them.
//!
//! Names and comments are kube-proxy's to the letter, because it and kubelet look for that text.

use model::firewall::{LocalAddresses, SnatMode};
use model::kernel::Feature;
use model::net::IPV4_LOOPBACK;

use super::tree::TreeId;
use super::{Chain, Context, Match, Rule, Table, Target};

/// A single rule of ours in a chain that other programs share, such as a jump from FORWARD.
#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub table: Table,
    pub chain: &'static str,
    pub rule: Rule,
}

impl Hook {
    /// Whether it leads to rules that accept packets, and so hide them from all later rules.
    pub(super) fn accepts(&self) -> bool {
        self.table == Table::Filter
            && matches!(self.rule.jumps_to(), Some(Chain::Forward | Chain::NodePorts))
    }
}

const PORTALS: &str = "kubernetes service portals";

/// Table, built-in chains, target, whether only new connections jump, and the comment. Each is
/// inserted at the top, so the last comes first.
#[rustfmt::skip]
const JUMPS: [(Table, &[&str], Chain, bool, &str); 7] = [
    (Table::Filter, &["INPUT", "FORWARD"], Chain::ExternalServices, true, "kubernetes externally-visible service portals"),
    (Table::Filter, &["INPUT"], Chain::NodePorts, false, "kubernetes health check service ports"),
    (Table::Filter, &["FORWARD", "OUTPUT"], Chain::Services, true, PORTALS),
    (Table::Filter, &["FORWARD"], Chain::Forward, false, "kubernetes forwarding rules"),
    (Table::Filter, &["INPUT", "OUTPUT", "FORWARD"], Chain::ProxyFirewall, true, "kubernetes load balancer firewall"),
    (Table::Nat, &["OUTPUT", "PREROUTING"], Chain::Services, false, PORTALS),
    (Table::Nat, &["POSTROUTING"], Chain::Postrouting, false, "kubernetes postrouting rules"),
];

pub fn jumps(with_comments: bool) -> impl Iterator<Item = Hook> {
    JUMPS.into_iter().flat_map(move |(table, chains, target, only_new, comment)| {
        let matches = [
            only_new.then_some(Match::State("NEW")),
            with_comments.then_some(Match::Comment(comment)),
        ];
        let rule = Rule::jump(matches.into_iter().flatten(), target);
        chains.iter().map(move |chain| Hook { table, chain, rule: rule.clone() })
    })
}

/// With `route_localnet` on, only this keeps neighbours away from services on 127.0.0.1.
pub fn localnet_guard(with_comments: bool) -> [Hook; 3] {
    let hook = |chain, rule| Hook { table: Table::Filter, chain, rule };
    let comment = with_comments.then_some(Match::Comment("block incoming localnet connections"));
    let matches = [Match::NotSource(IPV4_LOOPBACK), Match::Destination(IPV4_LOOPBACK)]
        .into_iter()
        .chain(comment)
        .chain([Match::NotState("RELATED,ESTABLISHED,DNAT")]);
    [
        hook("KUBE-FIREWALL", Rule::new(matches, Target::Drop)),
        hook("INPUT", Rule::jump([], Chain::Firewall)),
        hook("OUTPUT", Rule::jump([], Chain::Firewall)),
    ]
}

fn addressed_to(local: LocalAddresses) -> impl Iterator<Item = Match> {
    let (except, to) = match local {
        LocalAddresses::Any { except } => (except, Match::LocalDestination),
        LocalAddresses::Range(range) => (None, Match::Destination(range)),
    };
    except.map(Match::NotDestination).into_iter().chain([to])
}

pub fn has_table(context: &Context, table: Table) -> bool {
    table == Table::Nat || context.has(Feature::FilterTable)
}

pub(super) fn hooks(context: &Context) -> Vec<Hook> {
    let comments = context.has(Feature::Comment);
    let guard = context.serves_localhost().then(|| localnet_guard(comments));
    jumps(comments).chain(guard.into_iter().flatten()).collect()
}

/// Each fixed chain, with the rules that come after the Services' rules in it.
pub(super) fn fixed_chains(context: &Context) -> Vec<(TreeId, Vec<Rule>)> {
    let to_closed_ports = context
        .local_addresses(false)
        .into_iter()
        .map(|local| Rule::jump(addressed_to(local), Chain::ClosedNodePorts));
    let mut chains = vec![
        ((Table::Nat, Chain::Services), to_node_ports(context)),
        ((Table::Nat, Chain::NodePorts), vec![]),
        ((Table::Nat, Chain::Postrouting), postrouting(context)),
        ((Table::Nat, Chain::MarkMasq), mark_masq(context)),
        ((Table::Filter, Chain::Services), vec![]),
        ((Table::Filter, Chain::NodePorts), vec![]),
        ((Table::Filter, Chain::ExternalServices), to_closed_ports.collect()),
        ((Table::Filter, Chain::ClosedNodePorts), vec![]),
        ((Table::Filter, Chain::ProxyFirewall), vec![]),
        ((Table::Filter, Chain::Forward), forward(context)),
    ];
    if !context.has(Feature::Mark) {
        for chain in [Chain::MasqAddresses, Chain::MasqNodePorts, Chain::MasqHairpins] {
            chains.extend(Table::BOTH.map(|table| ((table, chain), vec![])));
        }
    }
    chains.retain(|((table, _), _)| has_table(context, *table));
    chains
}

fn comment(context: &Context, text: &'static str) -> Option<Match> {
    context.has(Feature::Comment).then_some(Match::Comment(text))
}

/// Alternatives that together match any packet from this host.
pub(super) fn local_sources(context: &Context) -> Vec<Match> {
    let source = |local| match local {
        LocalAddresses::Any { .. } => Match::LocalSource,
        LocalAddresses::Range(range) => Match::Source(range),
    };
    context.local_addresses(false).into_iter().map(source).collect()
}

fn to_node_ports(context: &Context) -> Vec<Rule> {
    let note = "kubernetes service nodeports; NOTE: this must be the last rule in this chain";
    let rule =
        |local| Rule::jump(addressed_to(local).chain(comment(context, note)), Chain::NodePorts);
    context.node_port_addresses().into_iter().map(rule).collect()
}

pub(super) fn masquerade(context: &Context) -> Option<Target> {
    let random_fully = context.has(Feature::RandomFully);
    context.snat_mode().map(|snat_mode| match snat_mode {
        SnatMode::Masquerade => Target::Masquerade { random_fully },
        SnatMode::Snat(to) => Target::Snat { to, random_fully },
    })
}

fn mark_masq(context: &Context) -> Vec<Rule> {
    let set_mark = || Rule::new([], Target::SetMark(context.node_config.masquerade_mark));
    context.has(Feature::Mark).then(set_mark).into_iter().collect()
}

fn postrouting(context: &Context) -> Vec<Rule> {
    if !context.has(Feature::Mark) {
        return to_masquerade_trees(context);
    }
    let mark = context.node_config.masquerade_mark;
    let note = comment(context, "kubernetes service traffic requiring SNAT");
    // The mark is cleared first, or a VXLAN packet wrapped around this one would be
    // masqueraded too.
    [Rule::new([Match::NotMarked(mark)], Target::Return), Rule::new([], Target::FlipMark(mark))]
        .into_iter()
        .chain(masquerade(context).map(|target| Rule::new(note, target)))
        .collect()
}

fn forward(context: &Context) -> Vec<Rule> {
    let mut rules = Vec::new();
    if context.node_config.drop_invalid {
        // An invalid packet would miss the reverse translation, and so reset the connection.
        rules.push(Rule::new([Match::State("INVALID")], Target::Drop));
    }
    let accept =
        |text, what| Rule::new(comment(context, text).into_iter().chain([what]), Target::Accept);
    if context.has(Feature::Mark) {
        let marked = Match::Marked(context.node_config.masquerade_mark);
        rules.push(accept("kubernetes forwarding rules", marked));
    }
    rules.push(accept("kubernetes forwarding conntrack rule", Match::State("RELATED,ESTABLISHED")));
    if !context.has(Feature::Mark) {
        rules.extend(to_masquerade_trees(context));
    }
    rules
}

/// Without xt_mark, the decision to masquerade is made again from the original destination.
fn to_masquerade_trees(context: &Context) -> Vec<Rule> {
    let translated = || Match::State("DNAT");
    let node_ports = (context.node_config.local_ranges()).map(|range| {
        Rule::jump([translated(), Match::OriginalDestination(range)], Chain::MasqNodePorts)
    });
    let others =
        [Chain::MasqAddresses, Chain::MasqHairpins].map(|root| Rule::jump([translated()], root));
    others.into_iter().chain(node_ports).collect()
}
