//! Server certificates in the shapes that people make, on a real API server, with kubectl as the judge.

use lab::api_server::{ApiServer, PROXY_TOKEN, URL};
use lab::pki::{self, P256};
use lab::*;

const NAMED: &str = "subjectAltName=IP:198.18.0.1,IP:127.0.0.1";
const VERIFIED: &str = "certificate-authority: ca.crt";
const INSECURE: &str = "insecure-skip-tls-verify: true";

/// Has the running server take `shape.crt` and `shape.key`.
fn serve_shape(lab: &Lab) {
    let [certificate, key] = ["crt", "key"].map(|ending| sh(&format!("cat {DIR}/shape.{ending}")));
    lab.api().sh(&format!("echo '{key}' >server.key; echo '{certificate}' >server.crt"));
    let line = certificate.lines().nth(1).unwrap();
    let shown =
        "openssl s_client -cipher ALL:@SECLEVEL=0 -connect 198.18.0.1:6443 </dev/null 2>&1 || true";
    eventually("the server to take the certificate", || sh(shown).contains(line));
}

/// Whether kubectl connects, and what we say if we do not.
fn verdicts(lab: &Lab, trust: &str) -> (bool, Option<String>) {
    let cluster = format!("server: '{URL}', {trust}");
    replace_file(KUBECONFIG, pki::kubeconfig(&cluster, &format!("token: {PROXY_TOKEN}")));
    let mut kubectl = std::process::Command::new(tools::require("kubectl"));
    kubectl.env("HOME", DIR).args(["get", "--raw=/version", "--kubeconfig", KUBECONFIG]);
    let ours = lab.command(&["render", "--kubeconfig", KUBECONFIG]);
    (process::run(&mut kubectl).code == 0, (ours.code != 0).then_some(ours.stderr))
}

#[test]
fn what_kubectl_accepts_is_accepted_or_refused_in_plain_words() {
    let lab = Lab::build(crate::BINARY, Backend::Nft, Some(ApiServer::private()));
    pki::authority("stranger");
    let as_ca = format!("{NAMED}\nbasicConstraints=critical,CA:TRUE,pathlen:0");
    pki::certificate("middle", "ca", P256, "/CN=middle", "basicConstraints=critical,CA:TRUE", 1);
    pki::certificate("leaf", "ca", P256, "/CN=leaf", "basicConstraints=CA:FALSE", 1);
    let for_any = format!("{NAMED}\nextendedKeyUsage=critical,anyExtendedKeyUsage");
    let for_clients = format!("{as_ca}\nextendedKeyUsage=clientAuth");
    let elsewhere = "subjectAltName=IP:198.18.0.9\nbasicConstraints=CA:TRUE";
    // The signer, key, extensions and kubeconfig; whether kubectl connects, and our warning.
    let shapes = [
        ("ca", "genrsa 2048", "", INSECURE, true, ""),
        ("ca", P256, "", INSECURE, true, ""),
        ("ca", P256, "", VERIFIED, false, "issue it with a subjectAltName"),
        ("ca", P256, &as_ca, VERIFIED, true, ""),
        ("middle", "genrsa 2048", &as_ca, VERIFIED, true, ""),
        ("stranger", P256, &as_ca, VERIFIED, false, "not signed by"),
        ("leaf", P256, &as_ca, VERIFIED, false, "CA:TRUE"),
        ("ca", P256, elsewhere, VERIFIED, false, "tls-server-name"),
        ("ca", P256, &for_clients, VERIFIED, false, "serverAuth"),
        ("ca", P256, &for_any, VERIFIED, true, ""),
        ("ca", "genpkey -algorithm ed25519", NAMED, VERIFIED, true, ""),
        ("ca", "ecparam -name secp384r1 -genkey -noout", NAMED, VERIFIED, true, ""),
        (
            "ca",
            "ecparam -name secp521r1 -genkey -noout",
            NAMED,
            VERIFIED,
            true,
            "P-256, P-384 or Ed25519",
        ),
        ("ca", "genrsa 1024", NAMED, VERIFIED, true, "under 2048 bits"),
    ];
    for (signer, key, extensions, trust, by_kubectl, warning) in shapes {
        pki::certificate("shape", signer, key, "/CN=server", extensions, 1);
        sh(&format!("cd {DIR}; cat {signer}.crt >>shape.crt"));
        serve_shape(&lab);
        let (kubectl_connects, refusal) = verdicts(&lab, trust);
        let is_right = refusal
            .as_ref()
            .map_or(warning.is_empty(), |it| !warning.is_empty() && it.contains(warning));
        assert!(
            kubectl_connects == by_kubectl && is_right,
            "{signer} {key} {extensions}: {kubectl_connects} {refusal:?}"
        );
    }

    // A certificate for no time at all has expired a second later.
    pki::certificate("shape", "ca", P256, "/CN=server", &as_ca, 0);
    serve_shape(&lab);
    eventually("it to expire", || {
        verdicts(&lab, VERIFIED).1.is_some_and(|it| it.contains("expired at"))
    });
}

#[test]
fn a_v1_certificate_serves_over_tls_1_2_too() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    pki::authority("ca");
    for (port, key) in [(4431, P256), (4432, "genrsa 2048")] {
        pki::certificate("v1", "ca", key, "/CN=server", "", 1);
        let mut server = std::process::Command::new("openssl");
        server
            .current_dir(DIR)
            .args(["s_server", "-www", "-tls1_2", "-cert", "v1.crt", "-key", "v1.key"]);
        let _server =
            process::Process::start(server.arg("-accept").arg(port.to_string()), "openssl");
        replace_file(
            KUBECONFIG,
            pki::kubeconfig(&format!("server: 'https://127.0.0.1:{port}', {INSECURE}"), ""),
        );
        let said = || lab.command(&["render", "--kubeconfig", KUBECONFIG]).stderr;
        eventually("its web page to be read", || said().contains("expected a JSON list object"));
    }
}
