//! `make demo`: a Service on a real API server, served by the proxy, scaled down, and a dead node.
//! Everything lives in private namespaces, and goes when this process does.

use std::collections::BTreeMap;
use std::time::Duration;

use lab::steady::{Request, Steady};
use lab::*;

const REQUESTS: usize = 300;

fn main() {
    let binary = std::env::args().nth(1).expect("usage: demo BINARY");
    let has_server =
        ["etcd", "kube-apiserver"].iter().all(|program| tools::find(program).is_some());
    let lab = if has_server {
        step("Starting etcd and kube-apiserver; laying out two nodes and their pods");
        Lab::new(&binary, Backend::Nft)
    } else {
        step(
            "No etcd and kube-apiserver could be had, so the objects come from a file (--from-file)",
        );
        Lab::with_file(&binary, Backend::Nft)
    };
    let web = Service::new("web", 10).families(&[false]).only_port(80);
    lab.write(&web.clone().on([B, X, Y]));

    step("Starting the proxy on node1");
    let proxy = lab.start(Kind::Ours, &["--oom-score-adj=0"]);
    show_log(proxy.log().lines());

    step(&format!("Service web has three pods. Pod a sends {REQUESTS} requests to 10.96.0.10:80"));
    show_spread(&lab, &web, 3);
    step("Scaling down to two pods");
    lab.deploy(web.clone().on([B.into(), X.into(), Endpoint::terminating(Y)]));
    show_spread(&lab, &web, 2);

    step("Pulling the plug of node2, which has pod x. Nobody tells the API server");
    // Both pods, and in each family the one that the lab uses to follow the proxy.
    proxy.comes_to_have_probed(4);
    show_outage(&lab, &web);
    show_log(proxy.log().lines().filter(|line| line.contains("left out")));

    step("edge-kube-proxy explain default/web");
    let explanation = lab.command(&["explain", "default/web"]).ok();
    explanation.lines().take_while(|line| !line.is_empty()).for_each(|line| println!("   {line}"));
    step(&format!(
        "The proxy's peak memory was {:.1} MiB. Nothing is left behind",
        proxy.status("VmHWM") as f64 / 1024.0
    ));
}

fn step(text: &str) {
    println!("\n=> {text}");
}

fn show_log<'a>(lines: impl Iterator<Item = &'a str>) {
    lines.for_each(|line| {
        println!("   {}", line.split_once(' ').map_or(line, |(_time, rest)| rest))
    });
}

/// One mark for each request, and one line for each second.
fn show_outage(lab: &Lab, web: &Service) {
    let trip = lab.from(A).to(web.cluster_ip()).within(TIMEOUT);
    let client = Steady::start(move || trip.once(Way::TCP4).pod().is_some());
    lab.unplug(NODE2);
    std::thread::sleep(Duration::from_millis(3950));
    let requests = client.finish();
    for second in requests.0.chunk_by(|a, b| a.began.as_secs() == b.began.as_secs()) {
        let mark = |request: &Request| match request.is_answered {
            true if request.took < Duration::from_millis(500) => '.',
            true => 'w',
            false => 'X',
        };
        println!(
            "   {} s  {}",
            second[0].began.as_secs(),
            String::from_iter(second.iter().map(mark))
        );
    }
    println!("   (. answered at once, w waited, X failed)  {requests}");
    assert_eq!(requests.failed(), 0);
}

fn show_spread(lab: &Lab, web: &Service, expected_pods: usize) {
    let (trip, mut counts) = (lab.from(A).to(web.cluster_ip()), BTreeMap::new());
    for _ in 0..REQUESTS {
        *counts
            .entry(trip.once(Way::TCP4).pod().expect("a request failed").to_owned())
            .or_insert(0) += 1;
    }
    for (pod, count) in &counts {
        println!("   pod {pod}  {count:>3}  {}", "#".repeat(count / 4));
    }
    assert_eq!(counts.len(), expected_pods);
}
