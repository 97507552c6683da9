//! Reading a kubeconfig.

use std::path::Path;

use edge_kube_proxy::api::AccessError;
use edge_kube_proxy::api::kubeconfig::{Access, parse};
use serde_json::Value;

fn read(cluster: &str, user: &str) -> Result<Access, AccessError> {
    let text = format!(
        "current-context: c\ncontexts: [{{name: c, context: {{cluster: k, user: u}}}}]\n\
         clusters: [{{name: k, cluster: {{{cluster}}}}}]\nusers: [{{name: u, user: {{{user}}}}}]"
    );
    parse(&text, Path::new("/etc/none/kubeconfig"), None)
}

#[test]
fn a_server_without_a_scheme_follows_the_tls_settings() {
    assert_eq!(read("server: 'a:80/'", "").unwrap().server, "http://a:80");
    assert_eq!(
        read("server: 'a:1', insecure-skip-tls-verify: yes", "").unwrap().server,
        "https://a:1"
    );
}

#[test]
fn a_plugin_is_told_of_the_cluster_as_by_kubectl() {
    let cluster = "server: 'https://a', tls-server-name: b, proxy-url: 'http://c', disable-compression: true, \
        extensions: [{name: other, extension: 1}, {name: client.authentication.k8s.io/exec, extension: {audience: d}}]";
    let exec = read(cluster, "exec: {command: x, provideClusterInfo: true}").unwrap().exec.unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(&exec.request).unwrap()["spec"]["cluster"],
        serde_json::json!({"server": "https://a", "tls-server-name": "b", "proxy-url": "http://c",
            "disable-compression": true, "config": {"audience": "d"}})
    );
}

#[test]
fn mistakes_are_named_without_showing_secrets() {
    for (cluster, user, expected) in [
        ("server: 'ftp://a'", "", "not an http or https URL"),
        ("server: 'https://u:s3cret@a:port'", "", "not an http or https URL"),
        ("", "", "no server"),
        ("server: a", "client-key-data: s3cret!", "client-key-data is not base64"),
        ("server: a", "client-key: k, client-key-data: aa==", "both set"),
        ("server: a", "tokenFile: t", "/etc/none/t: No such file"),
        ("server: a", "token: \"s3cret\\nx\"", "not one line"),
        (
            "server: a, insecure-skip-tls-verify: true, certificate-authority-data: YQ==",
            "",
            "combined",
        ),
    ] {
        let error = read(cluster, user).err().unwrap().to_string();
        assert!(error.contains(expected) && !error.contains("s3cret"), "{error}");
    }
}
