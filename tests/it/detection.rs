//! What counts as another proxy: only a privileged socket or process, at any local address.

use std::os::unix::process::CommandExt;
use std::process::Command;

use lab::process::Process;
use lab::*;

const STANDBY: &str = "standby: ";
const NOBODY: u32 = 65534;
const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// A user namespace of an ordinary user has no second user. Under CI that is a failure.
fn has_second_user() -> bool {
    let can_switch = Command::new("true").uid(NOBODY).status().is_ok();
    tools::has("a second user, which takes root,", can_switch)
}

/// Starts a program that does what the variable `STAND_IN` says: see [`stand_in`].
fn start_stand_in(launcher: &str, program: &str, task: &str) -> Process {
    let script = format!("exec {launcher} {program} --exact detection::stand_in --nocapture");
    let mut command = Command::new("sh");
    let process = Process::start(command.args(["-c", &script]).env("STAND_IN", task), "stand-in");
    eventually("the stand-in to start", || process.log().contains("the stand-in is ready"));
    process
}

/// A copy of this test program, where every user can run it.
fn copy_of_this_program(name: &str) -> String {
    let path = format!("{DIR}/{name}");
    sh(&format!("install -m 755 {} {path}", std::env::current_exe().unwrap().display()));
    path
}

/// The tests below run this in a process of its own. It has two threads, and either waits, or
/// answers like kube-proxy's health port. As a test, it checks that answer.
#[test]
fn stand_in() {
    use std::io::{Read, Write};
    let serve = |listener: std::net::TcpListener| {
        for mut client in listener.incoming().flatten() {
            let _request = client.read(&mut [0; 512]);
            let _client_left = client.write_all(b"HTTP/1.0 200 OK\r\n\r\n{\"lastUpdated\": \"\"}");
        }
    };
    let Ok(task) = std::env::var("STAND_IN") else {
        sys::isolate_thread();
        let listener = std::net::TcpListener::bind("127.0.0.1:10256").unwrap();
        std::thread::spawn(move || serve(listener));
        let refusal = crate::run(&["cleanup"]).stderr;
        return assert!(refusal.contains("another proxy answers on 127.0.0.1:10256"), "{refusal}");
    };
    let listener = (task == "answer").then(|| std::net::TcpListener::bind("[::]:10256").unwrap());
    std::thread::spawn(move || {
        println!("the stand-in is ready");
        listener.map(serve)
    });
    // A change of user has cancelled the signal that would end this process with its test.
    std::thread::sleep(5 * TIMEOUT);
}

#[test]
fn an_unprivileged_answer_on_the_health_port_is_only_a_port_in_use() {
    if !has_second_user() {
        return;
    }
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let web = Service::new("web", 10).on([X]);
    lab.write(&web);
    let program = copy_of_this_program("server");
    let of_root = start_stand_in("", &program, "answer");
    let mut ours = lab.launch_under(&AS_UNDER_THE_UNIT, &[]);
    ours.comes_to_log("standby: another proxy answers on 127.0.0.1:10256");

    // While we are stopped, the port changes hands without ever looking closed.
    sys::signal(ours.pid(), libc::SIGSTOP);
    drop(of_root);
    let _of_nobody = start_stand_in(AS_NOBODY, &program, "answer");
    sys::signal(ours.pid(), libc::SIGCONT);
    lab.from(A).to(web.cluster_ip()).comes_to_reach(X);
    ours.comes_to_log("cannot listen on 0.0.0.0:10256");
    ours.stop();

    let mut ours = lab.launch_under(&AS_UNDER_THE_UNIT, &[]);
    lab.from(A).to(lab.deploy(web.on([Y])).cluster_ip()).reaches([Y]);
    ours.comes_to_log("cannot listen on 0.0.0.0:10256");
    assert_eq!(ours.times_logged(STANDBY), 0);
    ours.stop();
    lab.command(&["cleanup"]).ok();
    assert!(!lab.backend.has_proxy_rules());
}

#[test]
fn a_process_that_only_has_kube_proxys_name_is_no_proxy() {
    if !has_second_user() {
        return;
    }
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let mut ours = lab.launch_under(&AS_UNDER_THE_UNIT, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let program = copy_of_this_program("kube-proxy");
    sh(&format!("cp /bin/sleep {DIR}/bin/kube-proxy"));
    let _namesakes = [
        Process::start(Command::new(format!("{DIR}/bin/kube-proxy")).arg("600"), "sleep"),
        start_stand_in(AS_NOBODY, &program, "wait"),
        start_stand_in("setpriv --bounding-set=-net_admin", &program, "wait"),
        start_stand_in("unshare --user --map-root-user", &program, "wait"),
        // This is how a setuid program runs.
        start_stand_in("setpriv --ruid=65534", &program, "wait"),
    ];

    // kube-proxy's canary starts a conflict check, during which the metrics port is closed.
    let add_canary = || sh("iptables-nft -w -t nat -N KUBE-PROXY-CANARY");
    add_canary();
    eventually("the conflict check", || local_get(10249, "/healthz").0 == 0);
    eventually("its end", || local_get(10249, "/healthz").0 == 200);
    assert_eq!(ours.times_logged(STANDBY), 0);
    lab.from(A).to(web.cluster_ip()).reaches([X]);
    ours.stop();
    lab.command(&["cleanup"]).ok();
    assert!(!lab.backend.has_proxy_rules());

    // The same program counts once it could write rules.
    let ours = lab.launch_under(&AS_UNDER_THE_UNIT, &[]);
    ours.comes_to_answer(200);
    let privileged = start_stand_in("", &program, "wait");
    add_canary();
    ours.comes_to_log(&format!("standby: kube-proxy is running as process {}", privileged.pid()));
}

#[test]
fn an_embedded_kube_proxy_is_found_on_the_nodes_address() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let ours = lab.start(Kind::Ours, &[]);
    // Under another name, as inside k3s, only its port can give it away.
    sh(&format!("ln -s {} {DIR}/k3s", tools::require("kube-proxy").display()));
    let mut k3s = lab.proxy_command_as(Kind::KubeProxy, format!("{DIR}/k3s").as_ref());
    let _k3s = Proxy::spawn(k3s.arg("--metrics-bind-address=192.0.2.1:10249"));
    ours.comes_to_log("standby: another proxy answers on 192.0.2.1:10249");
}

#[test]
fn our_own_proxy_in_a_pod_is_not_taken_for_kube_proxy() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let own_run = "mkdir -p /run/edge-kube-proxy; mount -t tmpfs pod /run/edge-kube-proxy";
    let script = format!("{own_run}; exec \"$0\" \"$@\"");
    let pod = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", &script];
    let in_pod = lab.launch_under(&pod, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    in_pod.comes_to_answer(200);

    let on_host = lab.launch(Kind::Ours, &[]);
    on_host.comes_to_log("standby: another edge-kube-proxy is running");
    let trip = lab.from(A).to(lab.deploy(web.on([Y])).cluster_ip());
    trip.reaches([Y]);
    drop(in_pod);
    on_host.comes_to_log("taking over");
    trip.reaches([Y]);
}
