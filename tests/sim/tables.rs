//! One family's tables as iptables keeps them, refusing what it refuses. `tests/it/fake.rs` holds
//! this against the real tools.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

pub type Rules = Rc<Vec<String>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// Each rule as it follows `-A CHAIN`.
    pub chains: BTreeMap<String, Rules>,
    pub forward_drops: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tables(pub BTreeMap<String, Table>);

pub fn is_built_in(chain: &str) -> bool {
    ["INPUT", "OUTPUT", "FORWARD", "PREROUTING", "POSTROUTING"].contains(&chain)
}

pub fn target(rule: &str) -> &str {
    // The searcher of `rsplit_once` takes longer to set up than this takes to run.
    let jump = rule.as_bytes().windows(4).rposition(|bytes| bytes == b" -j ");
    jump.and_then(|at| rule[at..].split_ascii_whitespace().nth(1)).unwrap_or_default()
}

/// The parts of a restore text that are committed one by one.
pub fn blocks(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive("COMMIT\n")
}

impl Table {
    fn new(name: &str) -> Table {
        let built_in: &[&str] = match name {
            "filter" => &["INPUT", "FORWARD", "OUTPUT"],
            "nat" => &["PREROUTING", "INPUT", "OUTPUT", "POSTROUTING"],
            _ => &["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"],
        };
        let chains = built_in.iter().map(|chain| (chain.to_string(), Rules::default())).collect();
        Table { chains, forward_drops: false }
    }

    /// Returns the chain that the line is about.
    fn apply<'a>(&mut self, line: &'a str) -> Option<&'a str> {
        if let Some(declaration) = line.strip_prefix(':') {
            let (chain, policy) = declaration.split_once(' ')?;
            match chain {
                "FORWARD" => self.forward_drops = policy.starts_with("DROP"),
                _ if is_built_in(chain) => {}
                _ => drop(self.chains.insert(chain.into(), Rules::default())),
            }
            return Some(chain);
        }
        let (command, rest) = line.split_once(' ')?;
        let (chain, rule) = rest.split_at(rest.find(' ').unwrap_or(rest.len()));
        let target = target(rule);
        let is_verdict =
            ["", "ACCEPT", "DROP", "RETURN", "REJECT", "MARK", "DNAT", "SNAT", "MASQUERADE"];
        (is_verdict.contains(&target) || self.chains.contains_key(target)).then_some(())?;
        match command {
            "-N" => self.chains.insert(chain.into(), Rules::default()).is_none().then_some(())?,
            "-X" => {
                let is_used = self
                    .chains
                    .values()
                    .any(|rules| rules.iter().any(|r| self::target(r) == chain));
                (self.chains.remove(chain)?.is_empty() && !is_used).then_some(())?;
            }
            _ => edit(Rc::make_mut(self.chains.get_mut(chain)?), command, rule)?,
        }
        Some(chain)
    }
}

fn edit(rules: &mut Vec<String>, command: &str, rule: &str) -> Option<()> {
    match command {
        "-A" => rules.push(rule.into()),
        "-D" => drop(rules.remove(rules.iter().position(|held| held == rule)?)),
        "-I" => {
            let number = rule.split(' ').nth(1).filter(|word| word.parse::<usize>().is_ok());
            let at =
                number.map_or(Some(0), |number| number.parse::<usize>().ok()?.checked_sub(1))?;
            let rule = &rule[number.map_or(0, |number| number.len() + 1)..];
            (at <= rules.len()).then(|| rules.insert(at, rule.into()))?;
        }
        _ => return None,
    }
    Some(())
}

impl Tables {
    /// Commits one block as `--noflush` does: wholly or not at all. Returns the chains that it
    /// names, or the line that is refused.
    pub fn commit<'a>(&mut self, block: &'a str) -> Result<BTreeSet<&'a str>, &'a str> {
        let mut lines = block.lines();
        let name = lines.next().and_then(|line| line.strip_prefix('*')).ok_or(block)?;
        let mut table = self.0.get(name).cloned().unwrap_or_else(|| Table::new(name));
        let touched =
            lines.filter(|line| *line != "COMMIT").map(|line| table.apply(line).ok_or(line));
        let touched = touched.collect::<Result<_, _>>()?;
        self.0.insert(name.into(), table);
        Ok(touched)
    }

    /// What `iptables-save` prints.
    pub fn save(&self) -> String {
        let mut text = String::new();
        for (name, table) in &self.0 {
            text += &format!("*{name}\n");
            for chain in table.chains.keys() {
                let drops = chain == "FORWARD" && table.forward_drops;
                let policy = if drops {
                    "DROP"
                } else if is_built_in(chain) {
                    "ACCEPT"
                } else {
                    "-"
                };
                text += &format!(":{chain} {policy} [0:0]\n");
            }
            for (chain, rules) in &table.chains {
                text.extend(rules.iter().flat_map(|rule| ["-A ", chain, rule, "\n"]));
            }
            text += "COMMIT\n";
        }
        text
    }

    /// A legacy table's entries: its rules, two for each chain, and one for each policy and the end.
    pub fn entries(&self, name: &str) -> u32 {
        let of = |table: &Table| {
            let entries = table
                .chains
                .iter()
                .map(|(chain, rules)| rules.len() + 2 - usize::from(is_built_in(chain)));
            1 + entries.sum::<usize>() as u32
        };
        self.0.get(name).map_or_else(|| of(&Table::new(name)), of)
    }
}
