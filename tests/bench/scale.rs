//! How our first load grows with Services that need chains of their own, and whether `/livez` goes on
//! answering through the largest pieces of work. The objects come from a file.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use lab::*;
use serde_json::{Value, json};

use crate::contender::{self, Contender};
use crate::report::{Results, Samples};

const STICKY_CLIENTS: u32 = 250_000;

pub fn run(binary: &str, folder: &Path) {
    let (mut results, native) = (Results::default(), Contender::ALL[Contender::NATIVE]);
    let ranges = json!({"type": "LoadBalancer", "loadBalancerSourceRanges": ["10.0.0.0/8"]});
    for (name, spec) in
        [("affinity", json!({"sessionAffinity": "ClientIP"})), ("source ranges", ranges)]
    {
        let samples =
            results.scenario("A first load of native rules", Contender { name, ..native });
        for _ in 0..3 {
            let [small, large] =
                [400, 4000].map(|count| on_node(binary, native, |lab| load_cpu(lab, count, &spec)));
            samples.add("CPU for 400 Services, ms", Some(small));
            samples.add("CPU for 4,000 Services, ms", Some(large));
            samples.add("the second over the first; the target is 15", Some(large / small));
        }
    }
    for ours in Contender::ALL.into_iter().filter(Contender::is_ours) {
        let samples = results.scenario("The longest wait for /livez", ours);
        on_node(binary, ours, |lab| load_and_restart(lab, samples));
        if ours == native {
            on_node(binary, ours, |lab| remove_a_sticky_endpoint(lab, samples));
        }
    }
    println!("{}", results.publish_scenarios(&folder.join("performance.md"), "scale"));
}

fn on_node<T: Send>(binary: &str, ours: Contender, work: impl FnOnce(&Lab) -> T + Send) -> T {
    let on_own_thread = || {
        let lab = Lab::with_file(binary, ours.backend).in_mode(ours.mode);
        lab.serve_bulk_endpoints();
        work(&lab)
    };
    std::thread::scope(|scope| scope.spawn(on_own_thread).join().expect("a measurement failed"))
}

/// The fields that no proxy reads are left out, so that 20,000 Services fit into one file.
fn service(index: usize, spec: &Value) -> Vec<Value> {
    let mut objects = objects::bulk(index, 5);
    spec.as_object()
        .into_iter()
        .flatten()
        .for_each(|(name, it)| objects[0]["spec"][name] = it.clone());
    let balancer = format!("198.19.{}.{}", index / 250 % 250, 1 + index % 250);
    objects[0]["status"] = json!({"loadBalancer": {"ingress": [{"ip": balancer}]}});
    objects[1]["metadata"]["ownerReferences"] = Value::Null;
    objects[1]["endpoints"]
        .as_array_mut()
        .into_iter()
        .flatten()
        .for_each(|it| it["targetRef"] = Value::Null);
    objects
}

fn is_live() -> bool {
    try_http_get(([127, 0, 0, 1], 10256).into(), "/livez").is_ok_and(|answer| answer.0 == 200)
}

fn load_cpu(lab: &Lab, count: usize, spec: &Value) -> f64 {
    lab.put_all((0..count).flat_map(|index| service(index, spec)));
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_log("IPv4 rules are in force");
    let of_threads = sh(&format!("cat /proc/{}/task/*/schedstat", proxy.pid()));
    of_threads.lines().filter_map(|line| line.split(' ').next()?.parse::<f64>().ok()).sum::<f64>()
        / 1e6
}

/// In milliseconds, of the requests that are made one after another while `work` runs.
fn longest_wait(work: impl FnOnce()) -> f64 {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let asker = scope.spawn(|| {
            let mut longest = Duration::ZERO;
            while !is_done.load(Ordering::Relaxed) {
                let began = Instant::now();
                is_live();
                longest = longest.max(began.elapsed());
                std::thread::sleep(Duration::from_millis(5));
            }
            longest.as_secs_f64() * 1000.0
        });
        work();
        is_done.store(true, Ordering::Relaxed);
        asker.join().expect("the client of /livez")
    })
}

fn load_and_restart(lab: &Lab, samples: &mut Samples) {
    lab.put_all((0..20_000).flat_map(|index| service(index, &Value::Null)));
    for measure in ["a first load of 20,000 Services, ms", "a restart with them, ms"] {
        let (mut proxy, mut took) = (None, None);
        let wait = longest_wait(|| {
            proxy = Some(lab.launch(Kind::Ours, &[]));
            took = contender::time_until(Instant::now(), is_live);
            std::thread::sleep(Duration::from_secs(3));
        });
        samples.add(measure, took.map(|_| wait));
    }
}

fn remove_a_sticky_endpoint(lab: &Lab, samples: &mut Samples) {
    let (sticky, other) = (Service::new("sticky", 12).sticky(3600), Service::new("other", 13));
    lab.put_all(
        sticky
            .clone()
            .on([A, B, C, X, Y])
            .objects()
            .into_iter()
            .chain(other.clone().on([B]).objects()),
    );
    let _proxy = lab.start(Kind::Ours, &[]);
    let rules = sh(
        "nft list table ip kube-proxy | grep @sticky | grep -o '| 0x[0-9a-f]*' | cut -c3- | sort -u",
    );
    let (ids, first) = (Vec::from_iter(rules.lines()), u32::from_be_bytes([100, 64, 0, 0]));
    let client = |number: u32| {
        format!(
            "{} . {} timeout 1h,",
            std::net::Ipv4Addr::from(first + number),
            ids[number as usize % ids.len()]
        )
    };
    let clients = String::from_iter((0..STICKY_CLIENTS).map(client));
    replace_file("/run/lab/clients", format!("add element ip kube-proxy sticky {{ {clients} }}"));
    sh("nft -f /run/lab/clients");
    lab.settle();
    let mut update = None;
    let wait = longest_wait(|| {
        lab.deploy(sticky.on([A, B, X, Y]));
        let (began, trip) = (Instant::now(), lab.from(A).to(other.cluster_ip()));
        lab.write(&other.on([X]));
        update = contender::time_until(began, || trip.once(Way::TCP4).pod() == Some(X.name));
        std::thread::sleep(Duration::from_secs(20));
    });
    samples.add("removing an endpoint of 250,000 sticky clients, ms", Some(wait));
    samples.add("another Service's update meanwhile, with the file's poll of 500, ms", update);
}
