//! Tests whether the kernel accepts rules, without putting them to use. They are written into
//! chains that no packet reaches, and deleted again in the same run.

use std::collections::BTreeSet;
use std::fmt::Write;

use model::kernel::Feature;
use model::net::{Family, Protocol};

use super::{Chain, Match, Rule, Table, Target};

const SHARED_TRIAL_CHAIN: &str = "KUBE-SVC-TRIAL";
/// Hashes have no `-`, so no real chain ends like this.
const TRIAL_SUFFIXES: [&str; 2] = ["-T", "-U"];

/// Restore text that succeeds only if the kernel accepts the rules under test. The default has no
/// rules, and only tests whether the tool runs.
#[derive(Default)]
pub struct Trial {
    /// Each table is cleaned up before the next one begins, so a rejection leaves nothing behind.
    pub text: String,
    /// Cleans up after a run that was killed.
    pub undo: String,
    /// Whether to test the NAT hook separately. On nft, a chain that nothing jumps to does not need
    /// one.
    pub needs_nat_hook: bool,
}

impl Trial {
    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    pub fn of_features(
        features: &[Feature],
        family: Family,
        has: impl Fn(Feature) -> bool,
    ) -> Trial {
        let forms: Vec<_> = features.iter().flat_map(|f| forms(*f, family, &has)).collect();
        Trial::of(forms.iter().map(|(table, rule)| (*table, Chain::Services, rule)))
    }

    pub fn of<'a>(rules: impl Iterator<Item = (Table, Chain, &'a Rule)> + Clone) -> Trial {
        let mut trial = Trial::default();
        // The nat table goes first. A family without one is never audited, so nothing would remove
        // what a killed trial left in its filter table.
        for table in [Table::Nat, Table::Filter] {
            let (mut chains, mut lines) = (BTreeSet::new(), String::new());
            for (_, chain, rule) in rules.clone().filter(|(of, ..)| *of == table) {
                let [holder, jump_target] = trial_chains(chain);
                let mut line = format!("-A {holder}{rule}");
                chains.insert(holder);
                if let Target::Jump(target) = rule.target {
                    line.truncate(line.len() - target.to_string().len());
                    line += &jump_target;
                    chains.insert(jump_target);
                }
                let _infallible = writeln!(lines, "{line}");
            }
            if !chains.is_empty() {
                let each = |before: &str, after: &str| -> String {
                    chains.iter().flat_map(|chain| [before, chain, after]).collect()
                };
                let head = format!("*{}\n{}", table.name(), each(":", " - [0:0]\n"));
                let undo = format!("{head}{}COMMIT\n", each("-X ", "\n"));
                trial.text += &format!("{head}{lines}COMMIT\n{undo}");
                trial.undo += &undo;
            }
        }
        trial
    }
}

pub fn is_trial_chain(chain: &str) -> bool {
    chain.starts_with(SHARED_TRIAL_CHAIN) || TRIAL_SUFFIXES.iter().any(|end| chain.ends_with(end))
}

/// The names of the trial chain that holds a rule, and of the one that the rule jumps to. No other
/// chain jumps to these, so the leftovers of a killed trial cannot keep the next trial from
/// deleting its chains. We and kube-proxy both delete chains with these prefixes as stale.
fn trial_chains(chain: Chain) -> [String; 2] {
    match chain.is_of_one_service() {
        true => TRIAL_SUFFIXES.map(|suffix| format!("{chain}{suffix}")),
        false => [SHARED_TRIAL_CHAIN.into(), format!("{SHARED_TRIAL_CHAIN}-TO")],
    }
}

/// Sample rules that use `feature` as the real rules do. There are none for a feature that rules do
/// not use.
fn forms(feature: Feature, family: Family, has: impl Fn(Feature) -> bool) -> Vec<(Table, Rule)> {
    let ip = family.address(family.pick(0xc000_0201, 0x2001_0db8 << 96 | 1));
    let nat = |matches: &[Match], target| vec![(Table::Nat, Rule::new(matches.to_vec(), target))];
    let matching = |matches: &[Match]| nat(matches, Target::Return);
    let list = super::chain::Hash::of(b"trial");
    match feature {
        Feature::NatTable => matching(&[]),
        Feature::Dnat => nat(&Match::port(Protocol::Tcp, 1), Target::Dnat(ip, 1)),
        Feature::Conntrack => matching(&[
            Match::State("DNAT"),
            Match::OriginalDestination(ip.into()),
            Match::OriginalPorts(1, 2),
        ]),
        Feature::FilterTable => vec![(Table::Filter, Rule::new([], Target::Return))],
        Feature::Masquerade => nat(&[], Target::Masquerade { random_fully: false }),
        Feature::RandomFully if has(Feature::Masquerade) => {
            nat(&[], Target::Masquerade { random_fully: true })
        }
        Feature::RandomFully => nat(&[], Target::Snat { to: ip, random_fully: true }),
        Feature::Mark => {
            [nat(&[Match::NotMarked(1)], Target::SetMark(1)), nat(&[], Target::FlipMark(1))]
                .concat()
        }
        Feature::Comment => matching(&[Match::Comment("a trial")]),
        Feature::AddrType => matching(&[Match::LocalDestination]),
        Feature::Statistic => matching(&[Match::Chance(1, 2)]),
        Feature::Recent => {
            [matching(&[Match::Recent(list, 1)]), matching(&[Match::Remember(list)])].concat()
        }
        Feature::Reject => {
            vec![(Table::Filter, Rule::new(Match::port(Protocol::Tcp, 1), Target::Reject))]
        }
        Feature::Sctp => matching(&Match::port(Protocol::Sctp, 1)),
        Feature::BridgeNetfilter | Feature::ConntrackNetlink | Feature::ConntrackEvents => {
            Vec::new()
        }
    }
}
