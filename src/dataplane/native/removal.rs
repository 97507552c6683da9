//! Takes a proxy's chains and sets out of the native tables.

use model::firewall::{Fault, Removal};
use model::net::Family;
use rules::nftables::{
    Change, GUARD_TABLE, LOCALNET_GUARD, Objects, TABLE, guard_chains, replace_table, split_changes,
};

use super::{Kernel, USUAL_LIMIT};

/// Returns how many chains were deleted.
pub fn run(kernel: &impl Kernel, family: Family, removal: Removal) -> Result<usize, Fault> {
    let listing = kernel.list(family, TABLE, None)?;
    let ours = listing.removal(removal.spares_kube_proxy);
    ours.iter().try_for_each(|objects| delete(kernel, family, objects))?;
    if listing.exists && !(removal.spares_kube_proxy && listing.has_kube_proxy()) {
        match kernel.commit(family, TABLE, &[Change::DeleteEmptyTable]) {
            // Another program has something in it.
            Err(Fault::Rejected(_)) => {}
            outcome => outcome?,
        }
    }
    let chains: usize = ours.iter().map(|objects| objects.chains.len()).sum();
    Ok(chains + clear_guard_table(kernel, family, removal)?)
}

/// Deletes these from the table `kube-proxy`.
pub(super) fn delete(kernel: &impl Kernel, family: Family, objects: &Objects) -> Result<(), Fault> {
    let (changes, limit) = (objects.deletion(), kernel.limit(USUAL_LIMIT).min(USUAL_LIMIT));
    split_changes(&changes, limit).iter().try_for_each(|piece| kernel.commit(family, TABLE, piece))
}

/// Returns how many chains were deleted.
fn clear_guard_table(
    kernel: &impl Kernel,
    family: Family,
    removal: Removal,
) -> Result<usize, Fault> {
    let listing = kernel.list(family, GUARD_TABLE, None)?;
    let is_needed = !removal.takes_localnet_guard && kernel.routes_localnet();
    let mut kept = guard_chains(family);
    kept.retain(|name, _| {
        is_needed && &**name == LOCALNET_GUARD && listing.chains.contains_key(name)
    });
    let removed = listing.chains.len() - kept.len();
    if kept.is_empty() && listing.exists {
        kernel.commit(family, GUARD_TABLE, &[Change::DeleteTable])?;
    } else if removed > 0 {
        kernel.commit(family, GUARD_TABLE, &replace_table(&kept))?;
    }
    Ok(removed)
}
