//! Buffers each list until it is complete, so that rules are never made from a partial list.

use std::collections::BTreeMap;

use super::Cluster;
use crate::objects::{Kind, Name};
use crate::source::{Content, Item, Update};

const SERVICES_AND_SLICES: [Kind; 2] = [Kind::Service, Kind::Slice];

#[derive(Default)]
pub struct ListBuffer {
    /// Indexed by [`Kind`].
    lists: [Option<List>; 4],
    /// Whether a whole list of each kind has taken effect.
    is_listed: [bool; 4],
    /// Whether the first Services may take effect before the Node has.
    skips_node: bool,
}

#[derive(Default)]
struct List {
    /// `None` marks an object that the cluster already holds, so a relist makes no second copy.
    items: BTreeMap<Name, Option<Item>>,
    ended: bool,
}

impl ListBuffer {
    /// Whether the Services and their slices have taken effect.
    pub fn is_complete(&self) -> bool {
        self.is_listed[Kind::Service as usize]
    }

    pub fn has_listed(&self, kind: Kind) -> bool {
        self.is_listed[kind as usize]
    }

    /// Whether the first Services and slices are whole, and are held back only for the Node.
    pub fn awaits_node(&self) -> bool {
        !self.is_complete() && self.are_whole(&SERVICES_AND_SLICES)
    }

    pub fn go_on_without_node(&mut self, cluster: &mut Cluster) {
        self.skips_node = true;
        self.commit(cluster);
    }

    pub fn accept(&mut self, update: Update, cluster: &mut Cluster) {
        match update {
            Update::ListBegins(kind) => self.lists[kind as usize] = Some(List::default()),
            Update::Listed(item) => {
                if let Some(list) = &mut self.lists[item.kind as usize] {
                    list.items.insert(item.name.clone(), (!cluster.holds(&item)).then_some(item));
                }
            }
            Update::ListEnds(kind) => {
                self.lists[kind as usize].iter_mut().for_each(|list| list.ended = true);
                self.commit(cluster);
            }
            Update::Changed(item) => match &mut self.lists[item.kind as usize] {
                Some(list) if item.content == Content::Unreadable => {
                    list.items.entry(item.name.clone()).or_insert(Some(item));
                }
                Some(list) => drop(list.items.insert(item.name.clone(), Some(item))),
                None => cluster.put(item),
            },
            Update::Deleted(kind, name) => match &mut self.lists[kind as usize] {
                Some(list) => drop(list.items.remove(&name)),
                None => cluster.put(absent(kind, name)),
            },
            Update::Failed(kind, _) => {
                self.lists[kind as usize].take_if(|list| !list.ended);
                self.commit(cluster);
            }
            Update::Watching(_) | Update::Stale(..) | Update::CredentialExpiry(_) => {}
        }
    }

    /// Whether each of these kinds has been listed, and has no list under way.
    fn are_whole(&self, kinds: &[Kind]) -> bool {
        let is_whole =
            |at: usize| self.lists[at].as_ref().map_or(self.is_listed[at], |it| it.ended);
        kinds.iter().all(|kind| is_whole(*kind as usize))
    }

    /// Services and slices take effect together. Only their first lists wait for the Node.
    fn commit(&mut self, cluster: &mut Cluster) {
        self.apply(&[Kind::Node], cluster);
        if self.has_listed(Kind::Node) || self.skips_node {
            self.apply(&SERVICES_AND_SLICES, cluster);
        }
        // New ranges have all rules written anew, which must not happen from a snapshot's Services.
        if self.is_complete() {
            self.apply(&[Kind::ServiceCidr], cluster);
        }
    }

    fn apply(&mut self, kinds: &[Kind], cluster: &mut Cluster) {
        if !self.are_whole(kinds) {
            return;
        }
        for &kind in kinds {
            let Some(list) = self.lists[kind as usize].take() else { continue };
            self.is_listed[kind as usize] = true;
            for name in
                cluster.names(kind).into_iter().filter(|name| !list.items.contains_key(name))
            {
                cluster.put(absent(kind, name));
            }
            list.items.into_values().flatten().for_each(|item| cluster.put(item));
        }
    }
}

fn absent(kind: Kind, name: Name) -> Item {
    Item { kind, name, content: Content::Ignored, warning: None }
}
