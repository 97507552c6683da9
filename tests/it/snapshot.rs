//! The snapshot: what it serves after a boot without the API server, and what it costs the disk.

use edge_kube_proxy::api::file;
use edge_kube_proxy::api::snapshot::{Snapshot, Store};
use lab::random::Random;
use lab::*;
use model::Cluster;
use model::failover::{Held, Memo};
use model::objects::{Object, PodId};
use serde_json::json;

const STATE: &str = "/run/lab/state";
const SNAPSHOT: &str = "/run/lab/state/snapshot";

fn read(bytes: &[u8]) -> std::io::Result<Snapshot> {
    Snapshot::read(&mut &bytes[..])
}

pub fn saved() -> Snapshot {
    read(&std::fs::read(SNAPSHOT).unwrap()).unwrap()
}

fn edit_snapshot(edit: impl FnOnce(&mut Snapshot)) {
    let mut snapshot = saved();
    edit(&mut snapshot);
    Store::new(STATE.into()).save(snapshot, true).unwrap();
}

fn start_offline(lab: &Lab) -> Proxy {
    sh("ip link set api0 down");
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_answer(200);
    proxy
}

/// A reboot empties /run and the kernel.
pub fn reboot(lab: &Lab) {
    edit_snapshot(|snapshot| snapshot.header.boot_id = "an earlier boot".into());
    sh("rm -f /run/edge-kube-proxy.boot");
    lab.flush();
}

fn reboot_offline(lab: &Lab) -> Proxy {
    reboot(lab);
    start_offline(lab)
}

#[test]
fn a_boot_without_the_server_is_served_from_the_snapshot() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let mut proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([B, X, NODE1]));
    let trip = lab.from(A).to(web.cluster_ip());
    proxy.stop();
    assert_eq!(sh(&format!("stat -c %a {SNAPSHOT}")), "600\n");
    let saved = std::fs::read(SNAPSHOT).unwrap();

    // Rules that stand may be newer than the snapshot, which only repairs them.
    lab.write(&web.clone().on([Y]));
    drop(lab.start(Kind::Ours, &["--state-dir="]));
    let mut proxy = start_offline(&lab);
    trip.reaches([Y]);
    lab.backend.flush();
    trip.comes_to_reach(X);
    trip.reaches([B, X, NODE1]);
    proxy.stop();
    assert!(std::fs::read(SNAPSHOT).unwrap() == saved, "only fresh data may be saved");

    edit_snapshot(|snapshot| snapshot.header.boot_id = "an earlier boot".into());
    // A disk that has been read-only since before this boot leaves such a snapshot too.
    drop(start_offline(&lab));
    trip.reaches([B, X, NODE1]);
    // A real reboot empties /run, though a firewall service may bring the old rules back.
    sh("rm /run/edge-kube-proxy.boot");
    let proxy = start_offline(&lab);
    trip.reaches([X, NODE1]);
    assert!(proxy.log().contains("have changed with the reboot"));
    sh("ip link set api0 up");
    trip.comes_to_reach(Y);
}

#[test]
fn a_withdrawal_is_appended_and_survives_a_power_cut() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let shop = Service::new("shop", 10).with_load_balancer("VIP").on([X, Y]);
    lab.write(&shop);
    let proxy = lab.start(Kind::Ours, &[]);
    lab.from(OUTSIDE).to(shop.load_balancer()).reaches([X, Y]);
    eventually("the first snapshot", || std::fs::exists(SNAPSHOT).unwrap());
    let first = std::fs::read(SNAPSHOT).unwrap();

    let ranges = json!({"loadBalancerSourceRanges": ["198.51.100.0/24", "2001:db8:9::/48"]});
    lab.deploy(shop.clone().spec(ranges).on([X]));
    // A routine write would come only after this wait has run out.
    eventually("the withdrawals to be saved", || {
        let text = serde_json::to_string(&saved().objects).unwrap();
        text.contains("198.51.100.0/24") && !text.contains("2.12\"") && !text.contains("2::12\"")
    });
    assert!(std::fs::read(SNAPSHOT).unwrap().starts_with(&first), "it was written anew");
    drop(proxy);
    let _proxy = reboot_offline(&lab);
    lab.from(A).to(shop.cluster_ip()).reaches([X]);
    lab.from(OUTSIDE).to(shop.load_balancer()).gets_no_answer();
}

#[test]
fn after_a_week_no_pods_address_is_used() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let nameless = |host| Endpoint::from(host).without_node();
    let web = Service::new("web", 10).on([X.into(), nameless(Y), nameless(NODE2), NODE1.into()]);
    lab.write(&web);
    lab.start(Kind::Ours, &[]).stop();
    let trip = lab.from(A).to(web.cluster_ip());
    edit_snapshot(|snapshot| snapshot.header.current_at -= 6 * 86_400);
    drop(reboot_offline(&lab));
    trip.reaches([X, Y, NODE1, NODE2]);
    edit_snapshot(|snapshot| snapshot.header.current_at -= 2 * 86_400);
    let proxy = reboot_offline(&lab);
    trip.reaches([NODE1, NODE2]);
    assert!(proxy.log().contains("8 days old, without any pods"), "{}", proxy.log());
}

#[test]
fn a_rotation_of_the_authority_keeps_the_snapshot() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let web = Service::new("web", 10).on([X]);
    lab.write(&web);
    lab.start(Kind::Ours, &[]).stop();
    // Format 1 has only the hash of the whole bundle.
    edit_snapshot(|snapshot| {
        let words: Vec<_> = snapshot.header.cluster.split(' ').take(2).collect();
        snapshot.header.cluster = words.join(" ");
    });
    pki::authority("next");
    sh(&format!("cd {DIR}; cat next.crt ca.crt | sed 's/$/\\r/' >both; mv both ca.crt"));
    drop(reboot_offline(&lab));
    lab.from(A).to(web.cluster_ip()).reaches([X]);

    sh(&format!("cd {DIR}; cp next.crt ca.crt"));
    lab.launch(Kind::Ours, &[]).comes_to_log("it belongs to another cluster");
}

#[test]
fn an_unwritable_snapshot_is_a_warning_and_goes_only_if_it_has_what_was_withdrawn() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    sh(&format!("mkdir {STATE}; mount -t tmpfs -o size=64k disk {STATE}"));
    let web = Service::new("web", 10).on([X]);
    lab.write(&web);
    lab.start(Kind::Ours, &[]).stop();
    let saved = std::fs::read(SNAPSHOT).unwrap();
    let start_and_stop = || {
        let mut proxy = lab.launch(Kind::Ours, &[]);
        proxy.comes_to_log(&format!("cannot write the snapshot: {SNAPSHOT}"));
        proxy.comes_to_answer(200);
        assert_eq!(proxy.stop(), 0);
    };
    sh(&format!("cat /dev/zero >{STATE}/filler || true"));
    lab.write(&web.clone().on([X, Y]));
    start_and_stop();
    sh(&format!("mount -o remount,bind,ro {STATE}"));
    lab.write(&web.on([Y]));
    start_and_stop();
    assert!(std::fs::read(SNAPSHOT).unwrap() == saved);
    sh(&format!("mount -o remount,bind,rw {STATE}"));
    start_and_stop();
    // Its removal makes room for a new one.
    assert!(!std::fs::read_to_string(SNAPSHOT).unwrap_or_default().contains("10.244.2.11"));
}

#[test]
fn a_damaged_or_foreign_snapshot_is_a_warning() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    lab.start(Kind::Ours, &[]).stop();
    let saved = std::fs::read(SNAPSHOT).unwrap();
    sh("ip link set api0 down");
    lab.backend.flush();
    let is_refused = |warning: &str| {
        let proxy = lab.launch(Kind::Ours, &[]);
        proxy.comes_to_log(&format!("snapshot {SNAPSHOT}: {warning}"));
        proxy.comes_to_answer(503);
        assert!(lab.backend.rules().is_empty());
    };
    edit_snapshot(|snapshot| snapshot.header.cluster = "another".into());
    is_refused("it belongs to another cluster");
    replace_file(SNAPSHOT, &saved[..saved.len() - 80]);
    is_refused("damaged");
    replace_file(SNAPSHOT, String::from_utf8(saved).unwrap().replace("10.96.0.1", "10.96.0.2"));
    is_refused("damaged: wrong checksum");
}

fn objects_of(objects: impl IntoIterator<Item = serde_json::Value>) -> Vec<Object> {
    let list = json!({"kind": "List", "items": Vec::from_iter(objects)});
    replace_file(OBJECTS_FILE, list.to_string());
    let mut objects = Cluster::of(file::read(OBJECTS_FILE.as_ref(), "node1").unwrap()).objects();
    for object in &mut objects {
        if let Object::Slice(slice) = object {
            std::sync::Arc::make_mut(slice).triggered_at = None;
        }
    }
    objects
}

fn snapshot_at(seconds: u64, objects: &[Object], memos: &[Memo]) -> Snapshot {
    let mut snapshot = Snapshot::new("cluster".into(), "node1", objects.into());
    (snapshot.header.current_at, snapshot.memos) = (seconds, memos.into());
    snapshot
}

#[test]
fn each_save_reads_back_and_one_that_is_cut_short_leaves_the_last() {
    sys::isolate_thread();
    let (mut random, mut store) = (Random::new(1), Store::new(STATE.into()));
    let (mut before, mut rewrites) = (Vec::new(), 0);
    for round in 0..120 {
        let numbers = Vec::from_iter((1..12).filter(|_| !random.one_in(4)));
        let services = numbers.iter().flat_map(|it| Service::random(*it, &mut random).objects());
        let (objects, ip) = (objects_of(services), X.ip(false));
        let answered =
            |port: &u8| Memo::Answered { ip, port: (*port).into(), pod: None, accepted: true };
        let memos = Vec::from_iter(numbers.iter().map(answered));
        store.save(snapshot_at(round, &objects, &memos), false).unwrap();
        assert_eq!(saved(), snapshot_at(round, &objects, &memos));

        let now = std::fs::read(SNAPSHOT).unwrap();
        if round > 0 && now.starts_with(&before) {
            let cut = before.len() + random.below(now.len() - before.len() - 1);
            let torn = [&now[..cut], &vec![0; random.below(2) * 4096]].concat();
            assert_eq!(read(&torn).unwrap(), read(&before).unwrap());
            let mut altered = now.clone();
            altered[before.len() + 2] ^= 1;
            assert!(read(&altered).unwrap_err().to_string().starts_with("damaged"));
        } else {
            rewrites += 1;
        }
        before = now;
    }
    assert!((2..10).contains(&rewrites), "{rewrites}");
}

#[test]
fn a_quiet_cluster_costs_one_small_write_an_hour_and_never_looks_old() {
    sys::isolate_thread();
    let objects = objects_of((0..50).flat_map(|index| objects::bulk(index, 5)));
    let mut store = Store::new(STATE.into());
    let mut save =
        |minute: u64| store.save(snapshot_at(minute * 60, &objects, &[]), false).unwrap();
    let whole = save(0);
    let writes = Vec::from_iter((1..=1440).map(&mut save).filter(|bytes| *bytes > 0));
    assert!(writes.len() == 23 && writes.iter().all(|bytes| *bytes < 120), "{writes:?}");
    assert!(saved().header.current_at >= 23 * 3600);
    std::fs::remove_file(SNAPSHOT).unwrap();
    assert!(save(1441) >= whole);
}

/// A release's snapshot must open in every later one. Never regenerate these files.
#[test]
fn both_formats_still_open_whole() {
    let open = |name| read(&std::fs::read(crate::checkout(name)).unwrap()).unwrap();
    let mut objects = open("tests/data/snapshot-v1").objects;
    let expected = file::read(&crate::checkout("tests/data/snapshot-v1.yaml"), "node1").unwrap();
    assert_eq!(objects.len(), expected.len());
    let stored = objects.iter().map(|object| object.clone().into_item().content);
    stored.zip(expected).for_each(|(stored, expected)| assert_eq!(stored, expected.content));

    // This one began with the same objects. The appended changes delete the Node, and name a pod.
    let (ip, pod) = (X.ip(false), PodId::of("0b5e7a52-5c1d-4f6e-8a9b-0c1d2e3f4a5b"));
    objects.retain(|object| !matches!(object, Object::Node(_)));
    for object in &mut objects {
        if let Object::Slice(slice) = object {
            std::sync::Arc::make_mut(slice).groups[0].endpoints[0].pod = pod;
        }
    }
    let held = Held { service: "default/web".into(), ip, pod, is_local: false };
    let memos = [Memo::Answered { ip, port: 8080, pod, accepted: true }, Memo::Held(held.into())];
    let second = open("tests/data/snapshot-v2");
    assert_eq!((second.objects, second.memos), (objects, memos.into()));
    assert_eq!(second.header.current_at, 1_798_182_186);
}
