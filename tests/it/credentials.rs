//! Kubeconfigs as the distributions write them, against a real API server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;

use lab::api_server::{ADMIN_TOKEN, ApiServer, CLUSTER, POWERLESS_TOKEN, PROXY_TOKEN, URL};
use lab::pki::{self, P256};
use lab::*;
use serde_json::json;

fn new_lab() -> Lab {
    Lab::new(crate::BINARY, Backend::Nft)
}

fn render(cluster: &str, user: &str, flags: &[&str], environment: &[(&str, &str)]) -> Output {
    replace_file(KUBECONFIG, pki::kubeconfig(cluster, user));
    let mut command = Command::new(crate::BINARY);
    process::run(
        command
            .args(["render", "--kubeconfig", KUBECONFIG])
            .args(flags)
            .env_clear()
            .envs(environment.iter().copied()),
    )
}

#[track_caller]
fn lists(output: Output) {
    assert!(output.ok().contains("--to-destination 198.18.0.1:6443"));
}

fn token() -> String {
    format!("token: {PROXY_TOKEN}")
}

#[test]
fn every_kind_of_client_credential_connects() {
    let _lab = new_lab();
    pki::proxy_certificate("sec1", P256, 1);
    pki::proxy_certificate("pkcs1", "genrsa -traditional 2048", 1);
    pki::proxy_certificate("pkcs8", "genpkey -algorithm ed25519", 1);
    pki::certificate("v1", "ca", "genrsa 2048", "/CN=system:kube-proxy", "", 1);
    let status = json!({"kind": "ExecCredential", "status": {"token": "TOKEN"}}).to_string();
    replace_file(
        "/run/lab/plugin.txt",
        format!(
            "#!/bin/sh\n[ -n \"$KUBERNETES_EXEC_INFO\" ] && echo '{status}' | sed s/TOKEN/$1$END/"
        ),
    );
    sh(&format!(
        "cd {DIR}; cat sec1.crt sec1.key >both.pem; printf '{PROXY_TOKEN}\\r\\n' >token; install plugin.txt plugin"
    ));

    let files =
        |name: &str| format!("client-certificate: {name}.crt, client-key: {DIR}/{name}.key");
    let inline = format!(
        "client-certificate-data: {}, client-key-data: {}",
        pki::base64("sec1.crt"),
        pki::base64("sec1.key")
    );
    let plugin = "exec: {apiVersion: client.authentication.k8s.io/v1, command: ./plugin, args: [proxy-], env: [{name: END, value: s3cret}]}";
    let others = [
        &token(),
        "tokenFile: token, token: stale",
        "client-certificate: both.pem, client-key: both.pem",
        &inline,
        plugin,
    ];
    for user in ["sec1", "pkcs1", "pkcs8", "v1"].map(files).iter().map(String::as_str).chain(others)
    {
        lists(render(CLUSTER, user, &[], &[]));
    }
}

#[test]
fn the_server_is_verified_unless_the_kubeconfig_says_otherwise() {
    let lab = new_lab();
    pki::authority("other");
    replace_file("/run/lab/server.crt", lab.api().sh("cat server.crt"));
    lab.api().sh("ip addr replace 198.18.0.9 dev lo");
    let unnamed = "server: 'https://198.18.0.9:6443', certificate-authority: ca.crt";
    for cluster in [
        format!("server: '{URL}', certificate-authority-data: {}", pki::base64("ca.crt")),
        format!("server: '{URL}', certificate-authority: server.crt"),
        format!("server: '{URL}/', insecure-skip-tls-verify: true"),
        format!("{unnamed}, tls-server-name: kubernetes"),
    ] {
        lists(render(&cluster, &token(), &[], &[]));
    }
    lists(render(unnamed, &token(), &["--master", URL], &[]));
    for (cluster, warning) in [
        (
            format!("server: '{URL}', certificate-authority: other.crt"),
            "not signed by the kubeconfig's",
        ),
        (format!("server: '{URL}'"), "not signed by"),
        (unnamed.into(), "tls-server-name"),
    ] {
        let refusal = render(&cluster, &token(), &[], &[]);
        assert!(refusal.code == 1 && refusal.stderr.contains(warning), "{refusal:?}");
    }
}

#[test]
fn a_wrong_credential_is_named_and_never_shown() {
    let _lab = new_lab();
    pki::proxy_certificate("good", P256, 1);
    pki::proxy_certificate("other", P256, 1);
    pki::proxy_certificate("weak", "genrsa 1024", 1);
    sh(&format!("cd {DIR}; head -c 200 good.crt >cut.crt"));
    for (user, code, warning) in [
        (
            "client-certificate: good.crt, client-key: other.key",
            2,
            "/run/lab/other.key: not the key of",
        ),
        (
            "client-certificate: weak.crt, client-key: weak.key",
            2,
            "/run/lab/weak.key: the private key is damaged, or",
        ),
        (
            "client-certificate: cut.crt, client-key: good.key",
            2,
            "/run/lab/cut.crt: the PEM text is damaged",
        ),
        (
            "client-certificate: good.key, client-key: good.key",
            2,
            "/run/lab/good.key: holds no PEM certificate",
        ),
        (
            "client-certificate: good.crt, client-key: absent.key",
            2,
            "/run/lab/absent.key: No such file",
        ),
        ("token: wrong-s3cret", 1, "401 Unauthorized"),
        (&format!("token: {POWERLESS_TOKEN}"), 1, "system:node-proxier"),
        ("exec: {command: /bin/false}", 1, "exec plugin /bin/false: exit status: 1"),
        ("exec: {command: ./absent, installHint: Ask Kim.}", 1, "no such program. Ask Kim."),
    ] {
        let refusal = render(CLUSTER, user, &["--v=9"], &[]);
        assert!(
            refusal.code == code
                && refusal.stderr.contains(warning)
                && !refusal.stderr.contains("s3cret"),
            "{refusal:?}"
        );
    }
}

#[test]
fn it_acts_as_the_user_that_the_kubeconfig_names() {
    let lab = new_lab();
    let acting =
        |token: &str, fields: &str| render(CLUSTER, &format!("token: {token}, {fields}"), &[], &[]);
    lists(acting(ADMIN_TOKEN, "as: 'system:kube-proxy'"));
    lists(acting(ADMIN_TOKEN, "as: zoë, as-groups: [guests, 'system:masters']"));
    let refusal = acting(ADMIN_TOKEN, "as: zoë, as-groups: [guests]");
    assert!(refusal.code == 1 && refusal.stderr.contains("zoë"), "{refusal:?}");

    // The server names the first part of the identity that the token may not take on.
    let version = "rbac.authorization.k8s.io/v1";
    let rule = json!({"apiGroups": [""], "resources": ["users"], "verbs": ["impersonate"]});
    let metadata = json!({"name": "actor"});
    let role = json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": [rule]});
    let binding = json!({"apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"kind": "ClusterRole", "name": "actor"}, "subjects": [{"kind": "User", "name": "nobody"}]});
    lab.put_all([role, binding.clone()]);
    eventually("the role", || acting(POWERLESS_TOKEN, "as: 'system:kube-proxy'").code == 0);
    for (field, named) in
        [("as-uid: u7", "uids"), ("as-user-extra: {'a.io/b%': [c]}", "userextras/a.io/b%")]
    {
        let refusal = acting(POWERLESS_TOKEN, &format!("as: 'system:kube-proxy', {field}"));
        assert!(refusal.code == 1 && refusal.stderr.contains(named), "{refusal:?}");
    }
    lab.remove(&binding);
}

#[test]
fn a_renewed_certificate_shows_while_the_watches_stay_open() {
    let lab = new_lab();
    pki::proxy_certificate("client", P256, 10);
    let user = "client-certificate: client.crt, client-key: client.key";
    replace_file(KUBECONFIG, pki::kubeconfig(CLUSTER, user));
    let proxy = lab.start(Kind::Ours, &[]);
    let expiry = || proxy.metric("edge_kube_proxy_credential_expiry_timestamp_seconds");
    let warns = || lab.command(&["doctor"]).stdout.contains("credential expires at");
    eventually("the warning", warns);
    let before = expiry();
    pki::proxy_certificate("client", P256, 100);
    eventually("the new expiry", || expiry() > before + 89.0 * 86_400.0);
    assert!(!warns());
}

/// An HTTP and SOCKS5 proxy that tunnels to the API server, and reports each greeting.
fn start_proxy() -> mpsc::Receiver<String> {
    let (listener, (report, greetings)) =
        (TcpListener::bind("127.0.0.1:3128").unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        for mut client in listener.incoming().take(12).map(Result::unwrap) {
            let mut reader = BufReader::new(client.try_clone().unwrap());
            if reader.fill_buf().unwrap()[0] == 5 {
                reader.read_exact(&mut [0; 3]).and(client.write_all(&[5, 0])).unwrap();
                let mut request = [0; 10];
                reader
                    .read_exact(&mut request)
                    .and(client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]))
                    .unwrap();
                report.send(format!("socks {:?}", &request[4..8])).unwrap();
            } else {
                let head: Vec<_> = reader
                    .by_ref()
                    .lines()
                    .map(Result::unwrap)
                    .take_while(|line| !line.is_empty())
                    .collect();
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
                report.send(head.join("|")).unwrap();
            }
            let mut server = TcpStream::connect("198.18.0.1:6443").unwrap();
            let mut back = server.try_clone().unwrap();
            std::thread::spawn(move || std::io::copy(&mut back, &mut client));
            std::thread::spawn(move || {
                std::io::copy(&mut reader, &mut server)
                    .and(server.shutdown(std::net::Shutdown::Both))
            });
        }
    });
    greetings
}

#[test]
fn proxies_are_used_as_go_uses_them() {
    let (_lab, greetings) = (new_lab(), start_proxy());
    let greeting = || greetings.try_iter().last().unwrap_or_default();
    let variable = ("HTTPS_PROXY", "HTTP://user:pass@127.0.0.1:3128/a@b");
    lists(render(CLUSTER, &token(), &[], &[variable, ("no_proxy", "example.com, 198.18.0.0/15")]));
    assert_eq!(greeting(), "");
    lists(render(CLUSTER, &token(), &[], &[variable]));
    assert_eq!(
        greeting(),
        "CONNECT 198.18.0.1:6443 HTTP/1.1|Host: 198.18.0.1:6443|Proxy-Authorization: Basic dXNlcjpwYXNz"
    );
    lists(render(
        &format!("{CLUSTER}, proxy-url: 'socks5://127.0.0.1:3128'"),
        &token(),
        &[],
        &[variable],
    ));
    assert_eq!(greeting(), "socks [198, 18, 0, 1]");
}

#[test]
fn a_pod_uses_its_service_account_and_explains_the_loop() {
    let lab = new_lab();
    let account = "/var/run/secrets/kubernetes.io/serviceaccount";
    sh(&format!(
        "mkdir -p {account}; cp {DIR}/ca.crt {account}; echo {PROXY_TOKEN} >{account}/token"
    ));
    let in_pod = |host: &str, port: &str| {
        let environment = [("KUBERNETES_SERVICE_HOST", host), ("KUBERNETES_SERVICE_PORT", port)];
        process::run(Command::new(crate::BINARY).arg("render").env_clear().envs(environment))
    };
    lists(in_pod("198.18.0.1", "6443"));
    assert!(
        in_pod("10.96.0.1", "443")
            .stderr
            .contains("give --kubeconfig with the API server's real address")
    );
    let _proxy = lab.start(Kind::Ours, &[]);
    lists(in_pod("10.96.0.1", "443"));
}

#[test]
fn a_cluster_without_endpoint_slices_is_served_from_endpoints() {
    let program = Some(tools::cache().join("kubernetes-1.17.5/bin/kube-apiserver"));
    let Some(program) = tools::optional("kube-apiserver 1.17.5", program) else { return };
    let lab = Lab::build(crate::BINARY, Backend::Legacy, Some(ApiServer::old(program)));
    let metadata = json!({"name": "web", "namespace": "default"});
    let spec = json!({"clusterIP": "10.96.0.10", "ports": [{"port": 80, "targetPort": 8080}]});
    lab.api().create(
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}),
    );
    let address = |host: Host| json!({"ip": host.ip(false), "nodeName": host.node().name});
    let endpoints = |ready: &[Host]| {
        let ready: Vec<_> = ready.iter().copied().map(address).collect();
        let subset = json!({"addresses": ready, "notReadyAddresses": [address(C)], "ports": [{"port": 8080}]});
        json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [subset]})
    };
    lab.api().create(&endpoints(&[B, X]));
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_answer(200);
    let trip = lab.from(A).to(Service::new("web", 10).cluster_ip()).by([Way::TCP4]);
    trip.reaches([B, X]);
    lab.api().request("PUT", "/api/v1/namespaces/default/endpoints/web", &endpoints(&[Y]));
    trip.comes_to_reach(Y);
}
