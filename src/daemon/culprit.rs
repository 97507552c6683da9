//! Finds the Services whose rules the kernel refuses, by halving.

use std::collections::BTreeMap;

use crate::api::Name;
use crate::dataplane::iptables::rules::{ServiceRules, trial};
use crate::dataplane::iptables::tool::{Error, Iptables};

/// For each refused Service among `suspects`, what was said of its first refused rule.
pub async fn find<'a>(
    tool: &Iptables,
    suspects: impl Iterator<Item = (&'a Name, &'a ServiceRules)>,
) -> Result<BTreeMap<Name, String>, Error> {
    let rules: Vec<_> =
        suspects.flat_map(|(name, piece)| piece.rules().map(move |rule| (name, rule))).collect();
    let (mut culprits, mut batches) = (BTreeMap::new(), vec![rules.as_slice()]);
    while let Some(batch) = batches.pop() {
        let untried =
            batch.iter().filter(|(name, _)| !culprits.contains_key(*name)).map(|(_, rule)| *rule);
        let text = trial::text(untried);
        match (if text.is_empty() { Ok(()) } else { tool.try_out(&text).await }, batch) {
            (Ok(()), _) => {}
            (Err(Error::Refused(said)), [(name, (_, chain, rule))]) => {
                let said = said.split(" (at `").next().unwrap_or_default();
                culprits.insert(Name::clone(name), format!("`-A {chain}{rule}`: {said}"));
            }
            (Err(Error::Refused(_)), _) => {
                let (first, second) = batch.split_at(batch.len() / 2);
                batches.extend([second, first]);
            }
            (Err(other), _) => return Err(other),
        }
    }
    Ok(culprits)
}
