//! What the snapshot writes in a day. The real writer runs in virtual time, as control would call it.

use std::path::Path;
use std::sync::Arc;

use control::timers::{SNAPSHOT_EVERY, URGENT_SNAPSHOT_EVERY};
use edge_kube_proxy::api::file;
use edge_kube_proxy::api::snapshot::{Snapshot, Store};
use lab::*;
use model::Cluster;
use model::objects::Object;

use crate::HEADLINE;
use crate::contender::Contender;
use crate::report::Results;

/// Each with the seconds between two pods' replacements.
const DAYS: [(&str, u64); 3] =
    [("a quiet cluster", u64::MAX), ("a pod is replaced every minute", 60), ("every second", 1)];

pub fn run(folder: &Path) {
    let lab = Lab::with_file("", Backend::Nft);
    lab.put_all((0..HEADLINE).flat_map(|index| objects::bulk(index, 5)));
    let items = file::read(OBJECTS_FILE.as_ref(), "node1").expect("the objects");
    let (mut objects, mut results) = (Cluster::of(items).objects(), Results::default());
    for (name, every) in DAYS {
        let (mut store, mut writes, mut saved_at) = (Store::new(DIR.into()), Vec::new(), 0);
        let mut has_withdrawn = false;
        for second in 0..86_400 {
            if second % every == every - 1 {
                replace_pod(&mut objects, second);
                has_withdrawn = true;
            }
            let pause = if has_withdrawn { URGENT_SNAPSHOT_EVERY } else { SNAPSHOT_EVERY };
            if second == 0 || second - saved_at >= pause.as_secs() {
                let mut snapshot = Snapshot::new(String::new(), "node1", objects.clone());
                (snapshot.header.current_at, saved_at, has_withdrawn) = (second, second, false);
                writes.push(store.save(snapshot, false).expect("a snapshot"));
            }
        }
        let samples =
            results.scenario("Writes to the disk", Contender { name, ..Contender::ALL[0] });
        let (first, later) = (writes[0] as f64, &writes[1..]);
        samples.add("the whole snapshot, written at each start, KiB", Some(first / 1024.0));
        samples.add(
            "further writes in a day",
            Some(later.iter().filter(|it| **it > 0).count() as f64),
        );
        samples.add("their size together, KiB", Some(later.iter().sum::<u64>() as f64 / 1024.0));
    }
    println!("{}", results.publish_scenarios(&folder.join("performance.md"), "the disk"));
}

fn replace_pod(objects: &mut [Object], number: u64) {
    let index = objects.len() - 1 - number as usize * 7 % HEADLINE;
    let Object::Slice(slice) = &mut objects[index] else { panic!("the slices come last") };
    Arc::make_mut(slice).groups[0].endpoints[0].ip =
        (0x0af5_0000 + number as u32).to_be_bytes().into();
}
