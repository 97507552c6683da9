//! The commands of `docs/install.md`, so that the test runs them as they are written.

use std::cell::RefCell;
use std::collections::BTreeSet;

use lab::cluster::Node;

pub struct Manual {
    blocks: Vec<String>,
    unused: RefCell<BTreeSet<usize>>,
}

impl Manual {
    /// Takes the indented blocks of the sections whose heading speaks of kubeadm.
    pub fn read(text: &str) -> Manual {
        let is_for_kubeadm = |section: &&str| section.starts_with("kubeadm");
        let paragraphs = text.split("\n## ").filter(is_for_kubeadm).flat_map(|it| it.split("\n\n"));
        let blocks: Vec<String> =
            paragraphs.filter(|text| text.starts_with("    ")).map(String::from).collect();
        Manual { unused: RefCell::new((0..blocks.len()).collect()), blocks }
    }

    /// Runs the one block that holds `words`, with this node's name for `NODE`.
    #[track_caller]
    pub fn follow(&self, node: &Node, words: &str) -> String {
        let found: Vec<_> =
            (0..self.blocks.len()).filter(|index| self.blocks[*index].contains(words)).collect();
        let [index] = found[..] else { panic!("{} blocks hold {words:?}", found.len()) };
        self.unused.borrow_mut().remove(&index);
        let script = self.blocks[index].replace("NODE", node.host.name).replace('\'', r"'\''");
        node.sh(&format!("timeout 180 sh -ec '{script}'"))
    }

    pub fn assert_all_followed(&self) {
        let unused: Vec<_> = self.unused.borrow().iter().map(|at| &self.blocks[*at]).collect();
        assert!(unused.is_empty(), "no step runs these commands: {unused:#?}");
    }
}
