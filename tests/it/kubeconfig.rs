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
fn the_servers_url_is_split_as_by_go() {
    for (url, server, authorization) in [
        ("HTTPS://a:1/clusters/me@b/", "https://a:1/clusters/me@b", None),
        ("https://a?me@b", "https://a", None),
        ("https://a/c#me@b", "https://a/c", None),
        ("https://[fd00::1]:/", "https://[fd00::1]", None),
        ("https://u:p%40@a/c@b", "https://a/c@b", Some("Basic dTpwQA==")),
    ] {
        let access = read(&format!("server: '{url}'"), "").unwrap();
        let found = (&*access.server, access.credential.authorization.as_deref());
        assert_eq!(found, (server, authorization));
    }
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
        ("server: 'https://u:s3cret/x@a'", "", "not an http or https URL"),
        ("server: 'https://a:65536'", "", "not an http or https URL"),
        ("", "", "no server"),
        ("server: a, certificate-authority: [a]", "", "certificate-authority holds a list"),
        ("server: a", "as: [me]", "as holds a list"),
        ("server: a", "as: \"me\\nx\"", "as holds something other than names"),
        ("server: a", "as: me, as-groups: [{a: b}]", "as-groups holds something other"),
        ("server: a", "as: me, as-user-extra: [a]", "as-user-extra is not a mapping"),
        ("server: a", "as-groups: [ours]", "need `as`"),
        ("server: a", "as-uid: 7", "need `as`"),
        ("server: a", "token: s3cret, username: me", "a token and a username"),
        ("server: a", "exec: {command: x, interactiveMode: Always}", "has no terminal"),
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
