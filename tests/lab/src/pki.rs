//! Keys and certificates, made by the `openssl` command in the lab's folder.

use crate::{DIR, sh};

pub const P256: &str = "ecparam -name prime256v1 -genkey -noout";

/// Writes `NAME.key` and a self-signed `NAME.crt`.
pub fn authority(name: &str) {
    sh(&format!(
        "cd {DIR}; openssl {P256} >{name}.key; openssl req -x509 -new -key {name}.key -subj /CN={name} -days 3650 -out {name}.crt"
    ));
}

/// Writes `NAME.key` with the given openssl arguments, and `NAME.crt`, signed by `authority`.
/// Without `extensions` the certificate is X.509 v1, up to OpenSSL 3.1.
pub fn certificate(
    name: &str,
    authority: &str,
    key: &str,
    subject: &str,
    extensions: &str,
    days: u32,
) {
    let file = if extensions.is_empty() { String::new() } else { format!("-extfile {name}.ext") };
    sh(&format!(
        "cd {DIR}; openssl {key} >{name}.key; echo '{extensions}' >{name}.ext
         openssl req -new -key {name}.key -subj '{subject}' |
         openssl x509 -req -CA {authority}.crt -CAkey {authority}.key -days {days} {file} -out {name}.crt"
    ));
}

/// A client certificate for the user that holds `system:node-proxier`.
pub fn proxy_certificate(name: &str, key: &str, days: u32) {
    certificate(name, "ca", key, "/CN=system:kube-proxy", "extendedKeyUsage=clientAuth", days);
}

pub fn base64(file: &str) -> String {
    sh(&format!("base64 -w0 {DIR}/{file}"))
}

/// A kubeconfig with the given fields, in YAML's flow style, for its cluster and user.
pub fn kubeconfig(cluster: &str, user: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: lab\n\
         contexts:\n- name: lab\n  context: {{cluster: lab, user: proxy}}\n\
         clusters:\n- name: lab\n  cluster: {{{cluster}}}\n\
         users:\n- name: proxy\n  user: {{{user}}}\n"
    )
}
