//! Gets one family's planned rules into the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::culprit;
use crate::api::Name;
use crate::dataplane::iptables::evidence::Traces;
use crate::dataplane::iptables::fingerprint::Sentinel;
use crate::dataplane::iptables::rules::{Context, Edit, Planner, ServiceRules, reconcile};
use crate::dataplane::iptables::tool::{Error, Iptables};
use crate::model::{Cluster, PortPlan};
use crate::model::{Effects, Served};

/// What we know of the kernel's rules.
#[derive(Clone, Copy, PartialEq)]
pub enum Knowledge {
    /// Nothing: the next write starts from a listing.
    None,
    /// They are the last edits written, so the next write needs only the change.
    InStep,
    /// We serve from a snapshot, which may be older than the rules that stand. Those are left
    /// alone while they keep this digest.
    Adopted(Option<u64>),
}

pub enum Setback {
    Iptables(Error),
    /// kube-proxy has written its rules since we last looked.
    KubeProxyIsBack,
}

impl From<Error> for Setback {
    fn from(error: Error) -> Setback {
        Setback::Iptables(error)
    }
}

#[derive(Default)]
pub struct Written {
    pub from_listing: bool,
    /// A table could not be listed, so it was rewritten whether it needed that or not.
    pub blind: bool,
    /// Indexed by `Table`.
    pub rules: [usize; 2],
    pub edits: usize,
    pub chains: usize,
}

impl Written {
    pub fn found_differences(&self) -> bool {
        self.edits > 0 && !self.blind
    }
}

/// A Service that keeps its old rules, because the kernel will not take the new ones.
pub struct Refused {
    wanted: ServiceRules,
    pub why: String,
}

pub struct Writer {
    tool: Rc<Iptables>,
    pub planner: Planner,
    pub ledger: Served,
    pub knowledge: Knowledge,
    pub refused: BTreeMap<Name, Refused>,
    /// Whether a refused Service has changed, and so deserves another trial at once.
    pub refused_changed: bool,
    /// For each Service changed since the last successful write, the rules that it had then.
    undo: BTreeMap<Name, ServiceRules>,
}

impl Writer {
    pub fn new(
        tool: Rc<Iptables>,
        context: Context,
        cluster: &Cluster,
        knowledge: Knowledge,
    ) -> Writer {
        let (planner, (ledger, refused, undo)) = (Planner::new(context), Default::default());
        let mut writer =
            Writer { tool, planner, ledger, knowledge, refused, refused_changed: false, undo };
        cluster.services().for_each(|service| writer.plan_service(cluster, &service.name));
        writer
    }

    pub fn plan(&mut self, cluster: &Cluster, changed: &BTreeSet<Name>, context: Context) {
        if *self.planner.context() != context {
            self.planner.set_context(context);
            cluster.services().for_each(|service| self.plan_service(cluster, &service.name));
        }
        changed.iter().for_each(|name| self.plan_service(cluster, name));
    }

    fn plan_service(&mut self, cluster: &Cluster, name: &Name) {
        let context = self.planner.context();
        let ports = PortPlan::all(cluster, name, &context.site);
        self.ledger.update(name, Effects::of(&ports));
        let piece = ServiceRules::new(context, &ports);
        match self.refused.get_mut(name) {
            // Tried on its own later, so that it cannot fail the others' batch again.
            Some(refused) if !piece.is_empty() => {
                self.refused_changed |= refused.wanted != piece;
                refused.wanted = piece;
            }
            _ => self.admit(name, piece),
        }
    }

    fn admit(&mut self, name: &Name, piece: ServiceRules) {
        self.refused.remove(name);
        if let Some(old) = self.planner.replace(name, piece) {
            self.undo.entry(name.clone()).or_insert(old);
        }
    }

    /// Writes the change alone if that is safe, and else all that differs from a listing.
    pub async fn write(
        &mut self,
        sentinel: &mut Sentinel,
        traces: &mut Traces,
    ) -> Result<Written, Setback> {
        if self.knowledge != Knowledge::InStep {
            return self.reconcile(sentinel, traces).await;
        }
        let edits = self.planner.take_edits();
        self.apply(edits, sentinel).await
    }

    pub async fn reconcile(
        &mut self,
        sentinel: &mut Sentinel,
        traces: &mut Traces,
    ) -> Result<Written, Setback> {
        if self.knowledge == Knowledge::InStep {
            self.knowledge = Knowledge::None;
        }
        sentinel.forget(self.tool.family);
        let listing = self.tool.list().await?;
        if listing.kube_proxy_rules && !traces.kube_proxy_rules {
            return Err(Setback::KubeProxyIsBack);
        }
        *traces = Traces::from(&listing);
        if let Knowledge::Adopted(digest) = self.knowledge
            && digest.is_none_or(|digest| digest == listing.digest())
            && reconcile::looks_intact(self.planner.context(), &listing)
        {
            self.knowledge = Knowledge::Adopted(Some(listing.digest()));
            return Ok(Written { from_listing: true, ..Written::default() });
        }
        let edits = self.planner.edits_from(&listing);
        let blind_hooks = reconcile::blind_hooks(self.planner.context(), &listing);
        drop(listing);
        let written = self.apply(edits, sentinel).await?;
        for attempts in &blind_hooks {
            self.restore_one_of(attempts)
                .await
                .inspect_err(|_| self.knowledge = Knowledge::None)?;
            sentinel.account_for_commit();
        }
        (traces.proxy_rules, traces.kube_proxy_rules) = (true, false);
        if written.edits > 0 {
            self.ledger.udp.suspect_all();
        }
        Ok(Written { from_listing: true, blind: !blind_hooks.is_empty(), ..written })
    }

    async fn apply(
        &mut self,
        mut edits: Vec<Edit>,
        sentinel: &mut Sentinel,
    ) -> Result<Written, Setback> {
        let mut written = Written::default();
        // Tables commit one by one, so after a failure either may be old or new.
        self.knowledge = Knowledge::None;
        loop {
            if !edits.is_empty() {
                sentinel.look();
                self.tool.apply(&edits).await?;
                sentinel.account_for(self.tool.family, &edits);
            }
            for edit in &edits {
                written.rules[edit.table as usize] += edit.rules_written();
                written.chains += edit.chain_count();
                written.edits += 1;
            }
            if !self.planner.retire() {
                break;
            }
            edits = self.planner.take_edits();
        }
        self.knowledge = Knowledge::InStep;
        self.undo.clear();
        Ok(written)
    }

    async fn restore_one_of(&self, attempts: &[String]) -> Result<(), Error> {
        let mut outcome = Ok(());
        for text in attempts {
            outcome = self.tool.restore(text).await;
            if !matches!(outcome, Err(Error::Refused(_))) {
                break;
            }
        }
        outcome
    }

    /// After a refusal: gives each Service at fault its old rules back. False if none is.
    pub async fn set_culprits_aside(&mut self) -> Result<bool, Error> {
        let pieces = self.planner.services();
        let changed = |(name, _): &(&Name, &ServiceRules)| self.undo.contains_key(*name);
        let mut culprits = culprit::find(&self.tool, pieces.iter().filter(changed)).await?;
        if culprits.is_empty() {
            culprits =
                culprit::find(&self.tool, pieces.iter().filter(|piece| !changed(piece))).await?;
        }
        let found = !culprits.is_empty();
        for (name, why) in culprits {
            let old = self.undo.remove(&name).unwrap_or_default();
            let wanted = self.planner.replace(&name, old).unwrap_or_default();
            self.refused.entry(name).or_insert(Refused { wanted, why });
        }
        Ok(found)
    }

    /// Admits the refused Services that the kernel now takes. True if there are any.
    pub async fn retry_refused(&mut self) -> Result<bool, Error> {
        self.refused_changed = false;
        let suspects = self.refused.iter().map(|(name, refused)| (name, &refused.wanted));
        let mut still_refused = culprit::find(&self.tool, suspects).await?;
        let count = self.refused.len();
        for (name, Refused { wanted, .. }) in std::mem::take(&mut self.refused) {
            match still_refused.remove(&name) {
                Some(why) => drop(self.refused.insert(name, Refused { wanted, why })),
                None => self.admit(&name, wanted),
            }
        }
        if self.refused.len() < count {
            self.ledger.udp.suspect_all();
        }
        Ok(self.refused.len() < count)
    }
}
