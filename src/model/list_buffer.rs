//! Buffers each list until it is complete, so that rules are never made from a partial list.

use std::collections::BTreeMap;

use super::Cluster;
use crate::objects::{Kind, Name};
use crate::source::{Content, Item, Update};

#[derive(Default)]
pub struct ListBuffer {
    /// Indexed by [`Kind`].
    lists: [Option<List>; 3],
    complete: bool,
}

#[derive(Default)]
struct List {
    /// `None` marks an object that the cluster already holds, so a relist makes no second copy.
    items: BTreeMap<Name, Option<Item>>,
    ended: bool,
}

impl ListBuffer {
    /// Whether all three kinds have been listed whole at least once.
    pub fn is_complete(&self) -> bool {
        self.complete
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
            Update::Watching(_) | Update::CredentialExpiry(_) => {}
        }
    }

    /// Applies the buffered lists once all have ended. The first time, all three kinds are needed.
    fn commit(&mut self, cluster: &mut Cluster) {
        if !self.lists.iter().all(|list| list.as_ref().map_or(self.complete, |list| list.ended)) {
            return;
        }
        self.complete = true;
        for (kind, list) in Kind::ALL.into_iter().zip(&mut self.lists) {
            let Some(list) = list.take() else { continue };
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
