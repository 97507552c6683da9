//! A node that is short of something: memory, time, descriptors, threads, or a reader of the log.
//! The proxy must never leave it worse off than one that did nothing.

use std::process::{Command, Stdio};
use std::time::Duration;

use lab::wrappers::{FLAG, Wrappers};
use lab::*;
use serde_json::json;

on_both_backends!(Lab::with_file:
    failing_restores_move_nothing_and_lose_nothing,
    a_start_among_failing_restores_stays_on_its_backend,
    a_backend_that_works_again_gets_the_rules_back,
    a_refused_service_keeps_its_endpoints_over_a_restart,
    trials_in_place_leave_nothing_behind,
);

const FAILURES: &str = "kubeproxy_sync_proxy_rules_iptables_restore_failures_total";
const KILLED: &str = "kill -KILL $$";

fn balancer(number: u8) -> Service {
    Service::new(&format!("lb-{number}"), number).with_load_balancer("VIP").externally_local()
}

/// kubelet's hint and Docker's policy, with plain `iptables` speaking for the other backend.
fn host_on(backend: Backend) -> Wrappers {
    backend.hint("-N");
    sh("iptables -w -P FORWARD DROP; ip6tables -w -P FORWARD DROP");
    Wrappers::install(backend.other())
}

fn failing_restores_move_nothing_and_lose_nothing(lab: &Lab) {
    let tools = host_on(lab.backend);
    let proxy = lab.start(Kind::Ours, &[FLAG]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
    let trip = lab.from(OUTSIDE).to(web.node_port());
    let load = trip.clone().keep_busy();
    for (fault, host) in [
        (KILLED, Y),
        ("echo 'line 3: RULE_APPEND failed (Cannot allocate memory)' >&2; exit 4", X),
        ("echo 'error while loading shared libraries: libxtables.so.12' >&2; exit 127", Y),
        // Legacy says no more than this when it runs out of memory.
        ("[ \"$1\" = --version ] || { echo 'iptables-restore: line 2 failed' >&2; exit 1; }", X),
    ] {
        let before = proxy.metric(FAILURES);
        tools.set("always", fault);
        lab.write(&web.clone().on([host]));
        eventually("retries", || proxy.metric(FAILURES) >= before + 8.0);
        assert_eq!(proxy.health(), 200);
        tools.set("always", "");
        trip.comes_to_reach(host);
    }
    load.lost_nothing();
    assert_eq!((proxy.times_logged("using the"), proxy.times_logged("refuses")), (1, 0));
    assert!(
        !proxy.log().contains("nat table is missing") && !lab.backend.other().has_proxy_rules()
    );
}

fn a_start_among_failing_restores_stays_on_its_backend(lab: &Lab) {
    let tools = host_on(lab.backend);
    let web = Service::new("web", 10).with_node_port().on([X]);
    lab.write(&web);
    drop(lab.start(Kind::Ours, &[FLAG]));
    let load = lab.from(OUTSIDE).to(web.node_port()).keep_busy();
    tools.set("always", &format!("[[ $tool != *{} ]] || {KILLED}", lab.backend.name()));
    let proxy = lab.launch(Kind::Ours, &[FLAG]);
    proxy.comes_to_log("cannot probe the kernel");
    // The simulator's case of this name lets the fault last for longer.
    tools.set("always", "");
    lab.settle();
    load.lost_nothing();
    assert!(!proxy.log().contains("is missing") && !lab.backend.other().has_proxy_rules());
}

fn a_backend_that_works_again_gets_the_rules_back(lab: &Lab) {
    let tools = host_on(lab.backend);
    sh("iptables -w -P FORWARD ACCEPT; ip6tables -w -P FORWARD ACCEPT");
    tools.refuse(&[&format!("tables-{} .*-j DNAT", lab.backend.name())]);
    let proxy = lab.start(Kind::Ours, &[FLAG]);
    assert!(proxy.log().contains("because the other backend failed a test"));
    tools.refuse(&[]);
    eventually("the move", || {
        lab.backend.has_proxy_rules() && !lab.backend.other().has_proxy_rules()
    });
}

#[test]
fn hung_restores_earn_no_longer_wait_and_a_slow_tool_is_waited_for() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let tools = Wrappers::install(lab.backend);
    let web = Service::new("web", 10).families(&[false]).on([X]);
    lab.write(&web);
    let proxy = lab.launch(Kind::Ours, &[FLAG]);
    let trip = lab.from(A).to(web.cluster_ip()).by([Way::TCP4]);
    proxy.comes_to_log("IPv4 rules are in force");
    // With waits that double, there would be no fifth attempt within the lab's timeout.
    tools.set("always", "exec sleep 600");
    lab.write(&web.clone().on([Y]));
    eventually("five attempts", || proxy.metric(FAILURES) >= 5.0);
    tools.set("always", "");
    trip.comes_to_reach(Y);
    drop(proxy);

    let proxy = lab.launch(Kind::Ours, &[FLAG]);
    proxy.comes_to_answer(200);
    tools.set("always", "[ \"$1\" = --version ] || sleep 4");
    lab.write(&web.clone().on([B]));
    trip.comes_to_reach(B);
}

#[test]
fn health_outlasts_a_held_lock_until_a_change_is_overdue_or_the_rules_are_gone() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let web = balancer(10).on([B]);
    lab.write(&web);
    let lock = std::fs::File::create("/run/xtables.lock").unwrap();
    let answers = || {
        [(10256, "/livez"), (web.health_check_port(), "/")]
            .map(|(port, path)| local_get(port, path).0)
    };
    let other = Service::new("other", 11);

    let proxy = lab.start(Kind::Ours, &[]);
    lock.lock().unwrap();
    lab.write(&other.clone().on([X]));
    eventually("two attempts", || {
        assert_eq!(answers(), [200; 2]);
        proxy.metric(FAILURES) >= 3.0
    });
    sh("printf '*nat\\nCOMMIT\\n' | XTABLES_LOCKFILE=/run/lab/lock iptables-restore");
    eventually("the loss to show", || answers() == [503; 2]);
    lock.unlock().unwrap();
    eventually("health", || answers() == [200; 2]);
    drop(proxy);

    let _proxy = lab.start(Kind::Ours, &["--iptables-sync-period=2s"]);
    lock.lock().unwrap();
    lab.write(&other.on([Y]));
    eventually("the change to be overdue", || answers() == [503; 2]);
}

#[test]
fn health_checks_never_take_the_descriptors_that_writing_needs() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let port = |index: u16| 32_000 + index;
    let crowd = (0..510).flat_map(|index: u16| {
        let ips =
            [format!("10.96.{}.{}", 1 + index / 256, index % 256), format!("fd00:96::1:{index}")];
        let spec =
            json!({"clusterIP": ips[0], "clusterIPs": ips, "healthCheckNodePort": port(index)});
        balancer(10)
            .with(json!({"metadata": {"name": format!("lb{index}")}, "spec": spec}))
            .on([B])
            .objects()
    });
    lab.put_all(crowd);
    for (limits, answered) in [("1024:4096", 2 * 510), ("1024:1024", 800)] {
        let proxy = lab.launch_under(&["prlimit", &format!("--nofile={limits}")], &[]);
        lab.settle();
        proxy.comes_to_answer(200);
        let addresses = [Way::TCP4, Way::TCP6]
            .map(|way| (0..510).map(move |n| Frontend::at(NODE1, port(n)).address(way)));
        let passing =
            addresses.into_iter().flatten().filter(|address| http_get(*address, "/").0 == 200);
        assert_eq!(passing.count(), answered);
        assert_eq!(proxy.log().contains("LimitNOFILE"), answered < 2 * 510);
        lab.settle();
    }
}

#[test]
fn no_new_thread_is_needed_once_it_runs() {
    let lab = Lab::new(crate::DYNAMIC_BINARY, Backend::Nft);
    // The limit on processes does not bind root, and would deny iptables too.
    let shim = "#define _GNU_SOURCE\n#include <dlfcn.h>\n#include <errno.h>\n#include <unistd.h>\n\
        int pthread_create(void *a, void *b, void *c, void *d) {
            int (*real)(void *, void *, void *, void *) = dlsym(RTLD_NEXT, \"pthread_create\");
            return access(\"/run/lab/no-threads\", F_OK) ? real(a, b, c, d) : EAGAIN; }";
    replace_file("/run/lab/shim.c", shim);
    sh("cd /run/lab; cc -shared -fPIC -o shim.so shim.c");
    sh("mv /run/lab/kubeconfig /run/lab/later");
    let mut proxy =
        Proxy::spawn(lab.proxy_command(Kind::Ours).env("LD_PRELOAD", "/run/lab/shim.so"));
    proxy.comes_to_answer(503);
    sh("touch /run/lab/no-threads; mv /run/lab/later /run/lab/kubeconfig");

    let dns = lab.deploy(Service::new("dns", 10).on([B]));
    let trip = lab.from(A).to(dns.cluster_ip()).within(Duration::from_millis(200));
    let mut flow = trip.open(Way::UDP4).unwrap();
    eventually("an answer", || flow.ask().pod() == Some("b"));
    lab.write(&dns.on([X]));
    eventually("the flow to move", || flow.ask().pod() == Some("x"));
    // This one is worth an event, whose thread cannot be had.
    lab.backend.flush();
    proxy.comes_to_log("another program changed");
    assert_eq!(proxy.stop(), 0);
    assert!(sh("cat /run/lab/state/snapshot").contains("10.244.2.11"));
}

#[test]
fn a_log_that_nobody_reads_stops_nothing() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    lab.put_all((0..400).flat_map(|index| objects::bulk(index, 5)));
    let mut command = lab.proxy_command(Kind::Ours);
    sys::die_with_this_thread(&mut command);
    // At this level the first restore alone fills the pipe and the proxy's own queue.
    let mut proxy = command.arg("--v=5").stderr(Stdio::piped()).spawn().unwrap();
    for host in [X, Y, B] {
        lab.backend.flush();
        let web = lab.deploy(Service::new("web", 10).on([host]));
        lab.from(A).to(web.cluster_ip()).reaches([host]);
        eventually("health", || local_get(10256, "/healthz").0 == 200);
    }
    let lines = std::io::BufRead::lines(std::io::BufReader::new(proxy.stderr.take().unwrap()));
    assert!(
        lines.map_while(Result::ok).any(|line| line.contains("lines of this log were dropped"))
    );
    proxy.kill().and_then(|()| proxy.wait()).unwrap();
}

#[test]
fn an_edit_of_equal_size_is_found_within_the_period_however_many_the_rules() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let wide = Service::new("wide", 10).families(&[false]).with_ports(12_000).on([X]);
    lab.write(&wide);
    // Stretched by the number of rules, this period would outlast the lab's timeout.
    let proxy = lab.launch(Kind::Ours, &["--iptables-sync-period=4s"]);
    proxy.comes_to_log("IPv4 rules are in force");
    sh(
        "iptables-save -t nat | sed '0,/10.244.2.11:8080/s//10.244.2.12:8080/' | iptables-restore -w",
    );
    eventually("the repair", || proxy.metric("edge_kube_proxy_repairs_total") == 1.0);
    assert!(!lab.backend.save().contains("10.244.2.12"));
}

fn a_refused_service_keeps_its_endpoints_over_a_restart(lab: &Lab) {
    let kernel = Wrappers::install(lab.backend);
    let web = balancer(10).on([B]);
    lab.write(&web);
    let mut proxy = lab.start(Kind::Ours, &[FLAG]);
    let trip = lab.from(OUTSIDE).to(web.load_balancer()).within(Duration::from_millis(500));
    let (load, mut flow) = (trip.clone().keep_busy(), trip.open(Way::UDP4).unwrap());
    assert_eq!(flow.ask().pod(), Some("b"));
    let local_endpoints = || {
        let body = local_get(web.health_check_port(), "/").2;
        serde_json::from_str::<serde_json::Value>(&body).unwrap()["localEndpoints"].clone()
    };

    kernel.refuse(&["10.244.2.12:8080"]);
    lab.write(&web.clone().on([A, B, Y]));
    for _restart in 0..2 {
        proxy.comes_to_log("It is served without its new endpoints");
        lab.settle();
        trip.clone().by(Way::IPV4).reaches([B]);
        assert_eq!((local_endpoints(), flow.ask().pod()), (json!(1), Some("b")));
        assert_eq!(proxy.metric("kubeproxy_conntrack_reconciler_deleted_entries_total"), 0.0);
        assert_eq!(proxy.metric("edge_kube_proxy_repairs_total"), 0.0);
        proxy.stop();
        proxy = lab.start(Kind::Ours, &[FLAG, "--iptables-sync-period=300ms"]);
    }
    kernel.refuse(&[]);
    lab.comes_to_hold_fresh_rules();
    eventually("the health check to follow", || local_endpoints() == 2);
    load.lost_nothing();
}

fn trials_in_place_leave_nothing_behind(lab: &Lab) {
    let kernel = Wrappers::install(lab.backend);
    kernel.refuse(&["-m recent", "10.244.2.12:8080"]);
    let flags = [FLAG, "--iptables-backend", lab.backend.name()];
    let probe = Command::new(AS_UNDER_THE_UNIT[0])
        .args(&AS_UNDER_THE_UNIT[1..])
        .args([crate::BINARY, "probe"])
        .args(flags)
        .output();
    assert!(String::from_utf8_lossy(&probe.unwrap().stdout).contains("degraded"));
    assert_eq!(lab.backend.rules(), [""; 0]);

    let proxy = lab.launch_under(&AS_UNDER_THE_UNIT, &[FLAG, "--iptables-sync-period=200ms"]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
    lab.deploy(web.clone().on([X, Y]));
    proxy.comes_to_log("Service default/web: the kernel refuses");
    lab.from(A).to(web.cluster_ip()).by(Way::IPV4).reaches([X]);
    lab.deploy(web.on([B]));
    let fresh = lab.fresh_rules(&["--without=xt_recent"]);
    eventually("the rules of a fresh start", || lab.backend.rules() == fresh);
    assert_eq!(proxy.metric("edge_kube_proxy_repairs_total"), 0.0);
}

#[test]
fn a_gap_that_cannot_close_is_probed_ever_less_until_the_tools_change() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let tools = Wrappers::install(lab.backend);
    tools.lack(&["random-fully"]);
    let proxy = lab.start(Kind::Ours, &[FLAG, "--iptables-sync-period=1s"]);
    let trials = || {
        tools.calls().iter().filter(|call| call.starts_with("iptables-legacy-restore -w")).count()
    };
    let before = trials();
    let audits = || {
        proxy.metric("kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family=\"IPv4\"")
    };
    eventually("a dozen audits", || audits() >= 12.0);
    assert!(trials() <= before + 4, "{:?}", tools.calls());
    tools.lack(&[]);
    proxy.comes_to_log("recovered: xt_MASQUERADE (IPv4 random-fully)");
}
