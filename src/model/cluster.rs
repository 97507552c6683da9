//! The current API objects, and the Services that their changes affect.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::failover::{Finding, facts_about};
use crate::net::Family;
use crate::objects::{Endpoint, Kind, Name, Node, Object, Service, ServiceCidr, Slice};
use crate::source::{Content, Item};
use crate::{NodeConfig, PortPlan};

#[derive(Default)]
pub struct Cluster {
    services: BTreeMap<Name, Arc<Service>>,
    slices: BTreeMap<Name, Arc<Slice>>,
    slices_by_service: BTreeMap<Name, Vec<Arc<Slice>>>,
    node: Option<Arc<Node>>,
    service_cidrs: BTreeMap<Name, Arc<ServiceCidr>>,
    warnings: BTreeMap<(Kind, Name), String>,
    /// Sorted.
    findings: Vec<Finding>,
    changes: Changes,
    revision: u64,
    withdrawals: u64,
}

/// What has happened since the last [`Cluster::take_changes`].
#[derive(Debug, Default)]
pub struct Changes {
    /// The Services whose rules may differ.
    pub services: BTreeSet<Name>,
    /// Whether the Node or a ServiceCIDR has changed, which every Service's rules depend on.
    pub node_config: bool,
    /// Whether failover has caused any of it, so that clients are waiting.
    pub is_urgent: bool,
    pub service_count: u64,
    pub slice_count: u64,
    /// When each change to an EndpointSlice was triggered, in seconds since 1970.
    pub triggered_at: Vec<f64>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.services.is_empty() && !self.node_config
    }
}

impl Cluster {
    pub fn of(items: impl IntoIterator<Item = Item>) -> Cluster {
        let mut cluster = Cluster::default();
        items.into_iter().for_each(|item| cluster.put(item));
        cluster
    }

    pub fn put(&mut self, item: Item) {
        let Item { kind, name, content, warning } = item;
        match warning {
            Some(text) => self.warnings.insert((kind, name.clone()), text),
            None => self.warnings.remove(&(kind, name.clone())),
        };
        let new = if let Content::Object(new) = &content { Some(new) } else { None };
        let old = self.object(kind, &name).filter(|_| content != Content::Unreadable);
        self.withdrawals += u64::from(old.is_some_and(|old| old.is_withdrawn_by(new)));
        match (content, kind) {
            (Content::Unreadable, _) => {}
            (Content::Object(Object::Service(service)), _) => self.set_service(name, Some(service)),
            (Content::Object(Object::Slice(slice)), _) => self.set_slice(name, Some(slice)),
            (Content::Object(Object::Node(node)), _) => self.set_node(Some(node)),
            (Content::Object(Object::ServiceCidr(new)), _) => {
                self.set_service_cidr(name, Some(new))
            }
            (Content::Ignored, Kind::ServiceCidr) => self.set_service_cidr(name, None),
            (Content::Ignored, Kind::Service) => self.set_service(name, None),
            (Content::Ignored, Kind::Slice) => self.set_slice(name, None),
            (Content::Ignored, Kind::Node) => self.set_node(None),
        }
    }

    fn object(&self, kind: Kind, name: &Name) -> Option<Object> {
        match kind {
            Kind::Service => self.services.get(name).cloned().map(Object::Service),
            Kind::Slice => self.slices.get(name).cloned().map(Object::Slice),
            Kind::Node => self.node.clone().map(Object::Node),
            Kind::ServiceCidr => self.service_cidrs.get(name).cloned().map(Object::ServiceCidr),
        }
    }

    /// Whether putting `item` would change nothing.
    pub(super) fn holds(&self, item: &Item) -> bool {
        let same = match &item.content {
            Content::Object(Object::Service(service)) => {
                self.services.get(&item.name) == Some(service)
            }
            Content::Object(Object::Slice(slice)) => self.slices.get(&item.name) == Some(slice),
            _ => false,
        };
        same && self.warnings.get(&(item.kind, item.name.clone())) == item.warning.as_ref()
    }

    fn set_service(&mut self, name: Name, service: Option<Arc<Service>>) {
        if self.services.get(&name) == service.as_ref() {
            return;
        }
        match service {
            Some(service) => self.services.insert(name.clone(), service),
            None => self.services.remove(&name),
        };
        self.revision += 1;
        self.changes.service_count += 1;
        self.changes.services.insert(name);
    }

    fn set_slice(&mut self, name: Name, slice: Option<Arc<Slice>>) {
        if self.slices.get(&name) == slice.as_ref() {
            return;
        }
        self.revision += 1;
        self.changes.slice_count += 1;
        if let Some(old) = self.slices.remove(&name) {
            let siblings = self.slices_by_service.entry(old.service.clone()).or_default();
            siblings.retain(|sibling| sibling.name != name);
            if siblings.is_empty() {
                self.slices_by_service.remove(&old.service);
            }
            self.changes.services.insert(old.service.clone());
        }
        if let Some(slice) = slice {
            let siblings = self.slices_by_service.entry(slice.service.clone()).or_default();
            // Most Services have one slice.
            siblings.reserve_exact(1);
            // Slices are sorted by name, so that nothing depends on the order of their arrival.
            siblings.insert(siblings.partition_point(|sibling| sibling.name < name), slice.clone());
            self.changes.services.insert(slice.service.clone());
            self.changes.triggered_at.extend(slice.triggered_at);
            self.slices.insert(name, slice);
        }
    }

    fn set_node(&mut self, node: Option<Arc<Node>>) {
        let node = self.node().map(|old| old.followed_by(node.as_deref()).into()).or(node);
        self.revision += u64::from(self.node != node);
        self.changes.node_config |= self.node != node;
        self.node = node;
    }

    fn set_service_cidr(&mut self, name: Name, new: Option<Arc<ServiceCidr>>) {
        let old = self.service_cidrs.remove(&name);
        self.revision += u64::from(old != new);
        self.changes.node_config |= old != new;
        self.service_cidrs.extend(new.map(|new| (name, new)));
    }

    /// Replaces what failover has found. `findings` must be sorted.
    pub fn set_findings(&mut self, findings: Vec<Finding>) {
        let old = std::mem::replace(&mut self.findings, findings);
        let differs = |endpoint: &Endpoint| {
            facts_about(endpoint, &old).ne(facts_about(endpoint, &self.findings))
        };
        for slice in self.slices.values() {
            if slice.groups.iter().flat_map(|group| &group.endpoints).any(differs) {
                self.changes.services.insert(slice.service.clone());
                self.changes.is_urgent = true;
            }
        }
    }

    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// A number that grows with every change to an object.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// A number that grows with every change that may stop serving something.
    pub fn withdrawals(&self) -> u64 {
        self.withdrawals
    }

    pub fn changes(&self) -> &Changes {
        &self.changes
    }

    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    pub fn service(&self, name: &str) -> Option<&Service> {
        self.services.get(name).map(Arc::as_ref)
    }

    pub fn services(&self) -> impl ExactSizeIterator<Item = &Service> {
        self.services.values().map(Arc::as_ref)
    }

    pub fn cluster_ips(&self, family: Family) -> impl Iterator<Item = IpAddr> {
        self.services().filter_map(move |service| family.first(&service.cluster_ips))
    }

    pub fn service_cidrs(&self, family: Family) -> impl Iterator<Item = IpNet> {
        self.service_cidrs.values().flat_map(move |it| family.ranges(&it.cidrs))
    }

    /// The ports of all Services that have a ClusterIP in the family of `node_config`.
    pub fn ports<'a>(&'a self, node_config: &'a NodeConfig) -> impl Iterator<Item = PortPlan<'a>> {
        self.services.keys().flat_map(|name| PortPlan::all(self, name, node_config))
    }

    /// All slices, sorted by their Service.
    pub fn slices(&self) -> impl Iterator<Item = &Arc<Slice>> {
        self.slices_by_service.values().flatten()
    }

    pub fn slices_of(&self, service: &str) -> &[Arc<Slice>] {
        self.slices_by_service.get(service).map_or(&[], Vec::as_slice)
    }

    /// Our Node, as it was last seen. It may since have been deleted.
    pub fn node(&self) -> Option<&Node> {
        self.node.as_deref()
    }

    /// For each object with something wrong: its kind and name, and what is wrong.
    pub fn warnings(&self) -> impl Iterator<Item = (String, &str)> {
        self.warnings.iter().map(|((kind, name), text)| (format!("{kind} {name}"), text.as_str()))
    }

    /// The names of all known objects of this kind, including those that only have a warning.
    pub(super) fn names(&self, kind: Kind) -> Vec<Name> {
        let mut names: Vec<Name> = match kind {
            Kind::Service => self.services.keys().cloned().collect(),
            Kind::Slice => self.slices.keys().cloned().collect(),
            Kind::Node => self.node.iter().map(|node| node.name.clone()).collect(),
            Kind::ServiceCidr => self.service_cidrs.keys().cloned().collect(),
        };
        names.extend(self.warnings.keys().filter(|key| key.0 == kind).map(|key| key.1.clone()));
        names
    }

    /// The Node, the Services, the slices and the ServiceCIDRs, each sorted by name.
    pub fn objects(&self) -> Vec<Object> {
        (self.node.iter().cloned().map(Object::Node))
            .chain(self.services.values().cloned().map(Object::Service))
            .chain(self.slices.values().cloned().map(Object::Slice))
            .chain(self.service_cidrs.values().cloned().map(Object::ServiceCidr))
            .collect()
    }
}
