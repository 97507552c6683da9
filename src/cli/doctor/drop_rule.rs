//! A rule or policy that drops pods' packets: its name, and the command that lets them through.

use std::fmt;

use rules::iptables::Table;

/// The prefixes of the tables and chains in which network plugins enforce NetworkPolicies.
const NETWORK_POLICIES: [&str; 10] = [
    "cali-fw-",
    "cali-tw-",
    "cali-pi-",
    "cali-po-",
    "cali-pr",
    "KUBE-POD-FW",
    "KUBE-NWPLCY",
    "WEAVE-NPC",
    "kube-network-policies",
    "kindnet",
];

pub struct DropRule {
    pub tool: Tool,
    pub table: String,
    pub chain: String,
    /// `None` if it is the chain's policy that drops the packets.
    pub rule: Option<Rule>,
}

pub enum Tool {
    /// Holds the name of the iptables command, which shows the backend.
    Iptables(String),
    /// Holds the family of the nftables table.
    Nft(&'static str),
}

pub struct Rule {
    /// Its position in the chain, counted from 1.
    pub position: usize,
    pub is_last: bool,
    /// Its nftables handle, or 0 in iptables-legacy.
    pub handle: u64,
    /// The rule's text, which is empty if no installed tool can print it.
    pub text: String,
}

impl fmt::Display for DropRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let DropRule { table, chain, .. } = self;
        match (&self.rule, &self.tool) {
            (Some(rule), _) => write!(f, "rule {} of the chain {chain}", rule.position),
            (None, Tool::Iptables(_)) => write!(f, "the DROP policy of the chain {chain}"),
            (None, Tool::Nft(_)) => write!(f, "the drop policy of the chain {chain}"),
        }?;
        match &self.tool {
            Tool::Iptables(command) => write!(f, " in the {table} table of {command}"),
            Tool::Nft(family) => write!(f, " in the nftables table {family} {table}"),
        }?;
        let text = self.rule.as_ref().map(|rule| &rule.text).filter(|text| !text.is_empty());
        text.map_or(Ok(()), |text| write!(f, " (`{text}`)"))
    }
}

impl DropRule {
    pub fn forward_policy(command: String) -> DropRule {
        let (table, chain) = ("filter".into(), "FORWARD".into());
        DropRule { tool: Tool::Iptables(command), table, chain, rule: None }
    }

    /// Whether it enforces a NetworkPolicy, and so drops the packets on purpose.
    pub fn is_network_policy(&self) -> bool {
        let starts = |start: &&str| {
            self.chain.trim_start_matches("filter-").starts_with(start)
                || self.table.starts_with(start)
        };
        // In nftables mode, Calico prefixes each chain's name with that of an iptables table.
        NETWORK_POLICIES.iter().any(starts)
    }

    pub fn is_ours(&self) -> bool {
        Table::Filter.owns(&self.chain)
            || [rules::nftables::TABLE, rules::nftables::GUARD_TABLE].contains(&&*self.table)
    }

    /// A shell command that lets pods through. A chain's policy, its last rule and a rule in an
    /// input chain also keep other traffic out, so they stay, and pods are accepted just before
    /// them. Any other rule is deleted, since an accept there would skip the rules below it.
    /// `ranges` are the pod ranges, and the first is in the family of the dropped packets.
    pub fn fix(&self, ranges: &[String]) -> String {
        let pods = ranges.first().map_or("POD_CIDR", String::as_str);
        let (table, chain) = (quoted(&self.table), quoted(&self.chain));
        // The commands accept connections from pods, to pods, and to any Service or hostPort. In an
        // input chain, only the first kind occurs.
        let is_input = self.chain.to_lowercase().contains("input");
        let commands: Vec<String> = match &self.tool {
            Tool::Iptables(command) => {
                let option =
                    if self.table == "filter" { String::new() } else { format!(" -t {table}") };
                let place = match &self.rule {
                    None => format!("-A {chain}"),
                    Some(rule) if rule.is_last || is_input => {
                        format!("-I {chain} {}", rule.position)
                    }
                    // Delete by text where that needs no quoting, since the position may shift
                    // before the command is run.
                    Some(rule)
                        if !rule.text.is_empty()
                            && rule.text.split(' ').all(|word| quoted(word) == word) =>
                    {
                        return format!("{command}{option} -D {chain} {}", rule.text);
                    }
                    Some(rule) => return format!("{command}{option} -D {chain} {}", rule.position),
                };
                [format!("-s {pods}"), format!("-d {pods}"), "-m conntrack --ctstate DNAT".into()]
                    .iter()
                    .take(if is_input { 1 } else { 3 })
                    .map(|matches| format!("{command}{option} {place} {matches} -j ACCEPT"))
                    .collect()
            }
            Tool::Nft(table_family) => {
                let chain = format!("{table_family} {table} {chain}");
                let place = match &self.rule {
                    None => format!("add rule {chain}"),
                    Some(rule) if rule.is_last || is_input => {
                        format!("insert rule {chain} position {}", rule.handle)
                    }
                    Some(rule) => return format!("nft delete rule {chain} handle {}", rule.handle),
                };
                let has_one_family = table_family.starts_with("ip");
                let ranges = ranges.iter().take(if has_one_family { 1 } else { ranges.len() });
                let sides = &["saddr", "daddr"][..if is_input { 1 } else { 2 }];
                let by_address = ranges.flat_map(|range| {
                    let ip = if range.contains(':') { "ip6" } else { "ip" };
                    sides.iter().map(move |side| format!("{ip} {side} {range}"))
                });
                let tracks = table_family.starts_with('i') && !is_input;
                let all = by_address.chain(tracks.then(|| "ct status dnat".into()));
                all.map(|matches| format!("nft {place} {matches} accept")).collect()
            }
        };
        commands.join(" && ")
    }
}

/// Quotes a name that another program has chosen, so that a shell takes it as one word.
pub fn quoted(name: &str) -> String {
    let is_plain =
        |character: char| character.is_ascii_alphanumeric() || "-_./:,".contains(character);
    if name.chars().all(is_plain) {
        name.into()
    } else {
        format!("'{}'", name.replace('\'', r"'\''"))
    }
}
