//! Faults on the node: someone else's flush, the lock, refusals, hangs and SIGKILL.

use lab::random::Random;
use lab::wrappers::{FLAG, Wrappers};
use lab::*;

on_both_backends!(Lab::with_file:
    damage_to_the_rules_is_repaired,
    a_flush_under_churn_is_not_missed,
    a_refused_service_costs_only_itself,
    a_refused_service_serves_nothing_that_was_withdrawn,
    a_failing_restore_is_named_counted_and_retried,
    a_hung_child_is_killed_and_blocks_no_port,
    sigkill_at_any_moment_loses_nothing,
);

fn damage_to_the_rules_is_repaired(lab: &Lab) {
    let proxy = lab.start(Kind::Ours, &["--iptables-sync-period=1h"]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([B, X]));
    let right = lab.comes_to_hold_fresh_rules();
    let picking_chain = "$(iptables-save -t nat | sed -n 's|.*-d 10.96.0.10/32 -p tcp.* -j ||p')";
    for damage in [
        "iptables -w -t nat -F; iptables -w -t nat -X",
        "ip6tables -w -t nat -F",
        "iptables -w -F",
        &format!("iptables -w -t nat -F {picking_chain}"),
        "iptables -w -t nat -D PREROUTING 1",
        "iptables -w -t nat -I KUBE-SERVICES -j RETURN",
        "iptables -w -F KUBE-FIREWALL",
    ] {
        sh(damage);
        eventually(damage, || lab.backend.rules() == right);
    }
    lab.from(OUTSIDE).to(web.node_port()).reaches([B, X]);
    assert!(proxy.metric("edge_kube_proxy_repairs_total") >= 7.0);
    drop(proxy);

    // An edit of equal size changes no legacy fingerprint; the slow audit finds it.
    let _proxy = lab.launch(Kind::Ours, &["--iptables-sync-period=1s"]);
    _proxy.comes_to_answer(200);
    sh(&format!(
        "iptables -w -t nat -R {picking_chain} 3 -p tcp -j DNAT --to-destination 10.244.2.12:8080"
    ));
    eventually("the audit", || lab.backend.rules() == right);
}

fn a_flush_under_churn_is_not_missed(lab: &Lab) {
    let tools = Wrappers::install(lab.backend);
    let proxy = lab.start(Kind::Ours, &[FLAG, "--iptables-sync-period=1h"]);
    let busy = lab.deploy(Service::new("busy", 10).on([X]));
    // The damage lands between our last look and our own write, which itself succeeds.
    tools.set("before", "iptables -w -t nat -F PREROUTING; rm /run/lab/wrappers/before");
    lab.write(&busy.clone().on([Y]));
    lab.from(A).to(busy.cluster_ip()).comes_to_reach(Y);

    // Here the write fails, for want of a chain that it jumps to.
    let repairs = || proxy.metric("edge_kube_proxy_repairs_total{ip_family=\"IPv4\"");
    eventually("the first repair to be counted", || repairs() == 1.0);
    tools
        .set("before", "iptables -w -t nat -F; iptables -w -t nat -X; rm /run/lab/wrappers/before");
    lab.write(&busy.clone().on([B]));
    lab.from(A).to(busy.cluster_ip()).comes_to_reach(B);
    eventually("the second repair to be counted", || repairs() >= 2.0);
}

fn a_refused_service_costs_only_itself(lab: &Lab) {
    let kernel = Wrappers::install(lab.backend);
    (0..20).flat_map(|index| objects::bulk(index, 2)).for_each(|object| lab.put(&object));
    let (odd, never) = (Service::new("odd", 10).on([X]), Service::new("never", 12).on([Y]));
    [&odd, &never].into_iter().for_each(|service| lab.write(service));
    kernel.refuse(&["10.244.2.12:8080"]);
    let proxy = lab.start(Kind::Ours, &[FLAG, "--iptables-sync-period=2s"]);
    proxy.comes_to_log("Service default/never: the kernel refuses `-A KUBE-SVC-");

    lab.write(&odd.clone().on([X, Y]));
    let other = lab.deploy(Service::new("other", 11).on([B]));
    lab.from(A).to(other.cluster_ip()).reaches([B]);
    lab.from(A).to(odd.cluster_ip()).by(Way::IPV4).reaches([X]);
    assert_eq!((proxy.health(), proxy.metric("edge_kube_proxy_refused_services")), (200, 2.0));
    assert_eq!(proxy.times_logged("Service default/odd: the kernel refuses"), 1);

    lab.write(&odd.clone().on([B]));
    lab.from(A).to(odd.cluster_ip()).comes_to_reach(B);
    kernel.refuse(&[]);
    lab.from(A).to(never.cluster_ip()).comes_to_reach(Y);
    lab.comes_to_hold_fresh_rules();
}

fn a_refused_service_serves_nothing_that_was_withdrawn(lab: &Lab) {
    let kernel = Wrappers::install(lab.backend);
    let proxy = lab.start(Kind::Ours, &[FLAG]);
    let web = lab.deploy(Service::new("web", 10).with_load_balancer("VIP").on([B, C, X]));
    let (inside, outside) = (
        lab.from(A).to(web.cluster_ip()).by(Way::IPV4),
        lab.from(OUTSIDE).to(web.load_balancer()).by(Way::IPV4),
    );
    outside.reaches([B, C, X]);
    let only_from = |range: &str| serde_json::json!({"loadBalancerSourceRanges": [range]});

    kernel.refuse(&["--seconds 600 "]);
    let web = lab.deploy(web.sticky(600).spec(only_from("203.0.113.0/25")).on([B, X]));
    proxy.comes_to_log("It is served without affinity;");
    inside.reaches([B, X]);
    outside.gets_no_answer();

    kernel.refuse(&["--seconds 600 ", "10.244.2.12:8080"]);
    let web = lab.deploy(web.on([X, Y]));
    inside.reaches([X]);

    kernel.refuse(&["--seconds 600 ", "-s 203.0.113.128/25"]);
    let web = lab.deploy(web.spec(only_from("203.0.113.128/25")).on([Y]));
    inside.reaches([Y]);
    outside.is_refused();

    kernel.refuse(&["10.244.2.11:8080"]);
    let web = lab.deploy(web.on([X]));
    inside.is_refused();

    kernel.refuse(&[]);
    inside.comes_to_reach(X);
    kernel.refuse(&["10.244.2.12:8080", "-d 10.96.0.10/32"]);
    lab.deploy(web.on([Y]));
    inside.gets_no_answer();
    kernel.refuse(&[]);
    lab.comes_to_hold_fresh_rules();
}

fn a_failing_restore_is_named_counted_and_retried(lab: &Lab) {
    let kernel = Wrappers::install(lab.backend);
    kernel.refuse(&["^iptables.*-A KUBE-POSTROUTING"]);
    let proxy = lab.launch(Kind::Ours, &[FLAG]);
    eventually("retries", || {
        proxy.try_metric("kubeproxy_sync_proxy_rules_iptables_restore_failures_total") >= Some(3.0)
    });
    assert_eq!((proxy.health(), proxy.times_logged("cannot write the IPv4 rules")), (503, 1));
    // Legacy names only the COMMIT. A Service's rule is then found by halving; this is none.
    let place = if lab.backend == Backend::Nft {
        "-A KUBE-POSTROUTING -m mark"
    } else {
        "the COMMIT of table nat"
    };
    assert!(proxy.log().contains(place), "{}", proxy.log());
    kernel.refuse(&[]);
    proxy.comes_to_log("recovered: writing the IPv4 rules works again");
    lab.settle();
    // Each failed attempt had committed the filter table.
    lab.comes_to_hold_fresh_rules();
    proxy.comes_to_answer(200);
}

fn a_hung_child_is_killed_and_blocks_no_port(lab: &Lab) {
    let tools = Wrappers::install(lab.backend);
    let mut proxy = lab.start(Kind::Ours, &[FLAG]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let load = lab.from(A).to(web.cluster_ip()).keep_busy();
    let hang_on = |host: Host| {
        tools.set("hang", "DNAT");
        lab.write(&web.clone().on([host]));
        eventually("the hang", || !std::path::Path::new("/run/lab/wrappers/hang").exists());
    };
    hang_on(Y);
    assert_eq!(proxy.health(), 200);
    lab.from(A).to(web.cluster_ip()).comes_to_reach(Y);
    assert!(proxy.log().contains("and was killed"));

    hang_on(B);
    let children = sh(&format!("cat /proc/{0}/task/{0}/children", proxy.pid()));
    let is_running = |pid| std::fs::read_link(format!("/proc/{pid}/exe")).is_ok();
    assert!(children.split_whitespace().any(is_running), "no child hangs");
    assert_eq!(proxy.stop(), 0);
    eventually("the child to go", || !children.split_whitespace().any(is_running));
    load.lost_nothing();
}

fn sigkill_at_any_moment_loses_nothing(lab: &Lab) {
    if !tools::can_write_many_rules(lab) {
        return;
    }
    let (steady, mut random) =
        (Service::new("steady", 200).with_node_port().on([B, X]), Random::new(3));
    lab.write(&steady);
    drop(lab.start(Kind::Ours, &[]));
    let load = lab.from(OUTSIDE).to(steady.node_port()).keep_busy();
    for _ in 0..25 {
        (0..4).for_each(|_| lab.write(&Service::random(random.below(40) as u8, &mut random)));
        let _killed = lab.launch(Kind::Ours, &[]);
        std::thread::sleep(std::time::Duration::from_millis(random.below(300) as u64));
    }
    let _proxy = lab.start(Kind::Ours, &[]);
    lab.comes_to_hold_fresh_rules();
    load.lost_nothing();
}

#[test]
fn a_held_lock_is_waited_for_and_is_no_missing_module() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let lock = std::fs::File::create("/run/xtables.lock").unwrap();
    lock.lock().unwrap();
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_log("holds the xtables lock");
    assert_eq!(proxy.health(), 503);
    lock.unlock().unwrap();
    let web = lab.deploy(Service::new("web", 10).on([X]));

    lock.lock().unwrap();
    let failures = || proxy.metric("kubeproxy_sync_proxy_rules_iptables_restore_failures_total");
    let before = failures();
    lab.write(&web.clone().on([Y]));
    eventually("an attempt", || failures() > before);
    lab.from(A).to(web.cluster_ip()).reaches([X]);
    lock.unlock().unwrap();
    lab.from(A).to(web.cluster_ip()).comes_to_reach(Y);
    assert_eq!(proxy.times_logged("is missing") + proxy.times_logged("refuses"), 0);
}
