//! Chains of certificates, each judged by kubectl and by us.
//!
//! A chain starts with its authority and ends with the server's certificate. Each certificate is
//! given by its extensions, in openssl's words and separated by `|`. These words are the test's own:
//! `CA` and `NAMED` abbreviate an extension, `@-3d` issues it then, `-sha1` is an option for the
//! signing, and `pinned` makes the kubeconfig trust this certificate in place of the first.

use std::process::Command;

use lab::pki::{self, P256};
use lab::*;

const TRUSTED: &str = "";
const PAGE_WAS_READ: &str = "expected a JSON list object";
const HOST: &str = "api.lab.test";

/// A chain, and a part of our message if it is refused.
type Case<'a> = (&'a [&'a str], &'a str);

/// Writes `NUMBER.crt` and `NUMBER.key` for each certificate, and `trusted.crt`.
fn issue(chain: &[&str], faketime: &std::path::Path) {
    let mut script = format!("cd {DIR}\n");
    for (number, words) in chain.iter().enumerate() {
        let (mut clock, mut options, mut extensions) = (String::new(), String::new(), Vec::new());
        let mut is_trusted = number == 0;
        for word in words.split('|').filter(|word| !word.is_empty()) {
            match word {
                "pinned" => is_trusted = true,
                "CA" => extensions.push("basicConstraints=critical,CA:TRUE"),
                "NAMED" => extensions.push("subjectAltName=DNS:api.lab.test,IP:127.0.0.1"),
                _ if word.starts_with('@') => {
                    clock = format!("LD_PRELOAD={} FAKETIME={}", faketime.display(), &word[1..])
                }
                _ if word.starts_with('-') => options += word,
                _ => extensions.push(word),
            }
        }
        if !extensions.is_empty() {
            replace_file(&format!("{DIR}/{number}.ext"), extensions.join("\n"));
            options += &format!(" -extfile {number}.ext");
        }
        let signer = match number.checked_sub(1) {
            Some(above) => format!("-CA {above}.crt -CAkey {above}.key"),
            None => "-key 0.key".into(),
        };
        script += &format!(
            "test -e {number}.key || openssl req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
                -keyout {number}.key -subj /CN=c{number} -out {number}.csr
             {clock} openssl x509 -req -in {number}.csr {signer} -days 1 {options} -out {number}.crt\n"
        );
        if is_trusted {
            script += &format!("cp {number}.crt trusted.crt\n");
        }
    }
    sh(&script);
}

/// Serves a web page with the chain that was issued last, and writes a kubeconfig for it.
fn serve(length: usize, host: &str) -> process::Process {
    let last = length - 1;
    let mut server = Command::new("openssl");
    let arguments = format!(
        "s_server -www -accept 4431 -cert {last}.crt -key {last}.key -cipher ALL:@SECLEVEL=0"
    );
    server.current_dir(DIR).args(arguments.split(' '));
    if last > 1 {
        sh(&format!("cd {DIR}; cat $(seq -f %g.crt {} -1 1) >between.crt", last - 1));
        server.args(["-cert_chain", "between.crt"]);
    }
    let server = process::Process::start(&mut server, "openssl");
    eventually("the server", || std::net::TcpStream::connect("127.0.0.1:4431").is_ok());
    let cluster = format!(
        "server: 'https://127.0.0.1:4431', certificate-authority: trusted.crt, tls-server-name: '{host}'"
    );
    replace_file(KUBECONFIG, pki::kubeconfig(&cluster, "token: t"));
    server
}

/// kubectl's refusal and ours.
fn verdicts(lab: &Lab, length: usize, host: &str) -> [Option<String>; 2] {
    let _server = serve(length, host);
    // A kubectl in PATH may be too old to check policies.
    let installed = Some(tools::kubernetes().join("kubectl")).filter(|path| path.exists());
    let mut kubectl = Command::new(installed.unwrap_or_else(|| tools::require("kubectl")));
    let theirs =
        process::run(kubectl.env("HOME", DIR).args(["get", "--raw=/", "--kubeconfig", KUBECONFIG]));
    let said = lab.command(&["render", "--kubeconfig", KUBECONFIG]).stderr;
    let has_read_the_page = said.contains(PAGE_WAS_READ);
    [(theirs.code != 0).then_some(theirs.stderr), (!has_read_the_page).then_some(said)]
}

/// Describes the verdicts, unless both are as expected.
fn disagreement([theirs, ours]: [Option<String>; 2], expected: &str) -> Option<String> {
    let is_right = match (&theirs, &ours) {
        (None, None) => expected == TRUSTED,
        (Some(theirs), Some(ours)) => {
            theirs.contains("certificate") && expected != TRUSTED && ours.contains(expected)
        }
        _ => false,
    };
    (!is_right).then(|| format!("kubectl: {theirs:?}, we: {ours:?}"))
}

#[track_caller]
fn judge(host: &str, cases: &[Case]) {
    let Some(faketime) = tools::faketime() else { return };
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let wrong = cases.iter().filter_map(|(chain, expected)| {
        issue(chain, &faketime);
        Some(format!("{chain:?}: {}", disagreement(verdicts(&lab, chain.len(), host), expected)?))
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[rustfmt::skip]
fn an_authority_is_judged_as_by_go() {
    judge(HOST, &[
        (&["CA", "NAMED"], TRUSTED),
        (&["CA|@-3d", "NAMED"], "the certificate-authority expired at"),
        (&["CA|@+3d", "NAMED"], "set the clock"),
        (&["basicConstraints=CA:FALSE", "NAMED"], "CA:TRUE"),
        (&["keyUsage=keyCertSign", "NAMED"], "CA:TRUE"),
        (&["CA|keyUsage=digitalSignature", "NAMED"], "keyCertSign"),
        (&["CA|keyUsage=decipherOnly", "NAMED"], "keyCertSign"),
        (&["CA|keyUsage=critical,keyCertSign", "NAMED"], TRUSTED),
        (&["CA|extendedKeyUsage=clientAuth", "NAMED"], "serverAuth"),
        (&["CA|extendedKeyUsage=anyExtendedKeyUsage", "NAMED"], TRUSTED),
        (&["CA|1.2.3.4=critical,DER:0500", "NAMED"], "critical extension"),
        (&["CA|1.2.3.4=DER:0500", "NAMED"], TRUSTED),
        (&["CA|subjectKeyIdentifier=critical,hash", "NAMED"], "critical extension"),
        (&["CA|certificatePolicies=critical,1.2.3", "NAMED"], TRUSTED),
        (&["CA|2.5.29.15=DER:0500", "NAMED"], "malformed"),
        (&["CA|-set_serial -5", "NAMED"], "negative serial"),
        (&["CA|-sha1", "NAMED"], TRUSTED),
        (&["basicConstraints=CA:TRUE,pathlen:0", "NAMED|CA"], TRUSTED),
        (&["basicConstraints=CA:TRUE,pathlen:0", "CA", "NAMED"], "pathlen"),
        (&["basicConstraints=CA:TRUE,pathlen:1", "CA", "NAMED"], TRUSTED),
        (&["CA|@-3d", "CA|pinned", "NAMED"], TRUSTED),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_pinned_certificate_and_those_below_an_authority_are_judged_as_by_go() {
    judge(HOST, &[
        (&["NAMED|CA"], TRUSTED),
        (&["NAMED|basicConstraints=CA:FALSE|keyUsage=digitalSignature"], TRUSTED),
        (&["CA|@-3d", "NAMED|pinned"], TRUSTED),
        (&["NAMED|@-3d"], "the server's certificate expired at"),
        (&["NAMED|extendedKeyUsage=clientAuth"], "serverAuth"),
        (&["NAMED|1.2.3.4=critical,DER:0500"], "critical extension"),
        (&["subjectAltName=DNS:other.test"], "is for other.test, and not for api.lab.test"),
        (&["CA", "NAMED|@+3d"], "set the clock"),
        (&["CA", "NAMED|-sha1"], "SHA-256"),
        (&["CA", "NAMED|-badsig"], "not signed by"),
        (&["CA", "NAMED|extendedKeyUsage=1.2.3.4"], "serverAuth"),
        (&["CA", "NAMED|1.2.3.4=critical,DER:0500"], "critical extension"),
        (&["CA", "CA|-badsig", "NAMED"], "not signed by"),
        (&["CA", "CA|@-3d", "NAMED"], "an intermediate certificate of the server expired"),
        (&["CA", "", "NAMED"], "CA:TRUE"),
        (&["CA", "basicConstraints=CA:FALSE", "NAMED"], "CA:TRUE"),
        (&["CA", "CA|keyUsage=cRLSign", "NAMED"], "keyCertSign"),
        (&["CA", "CA|extendedKeyUsage=clientAuth", "NAMED"], "serverAuth"),
        (&["CA", "CA|extendedKeyUsage=anyExtendedKeyUsage", "NAMED"], TRUSTED),
        (&["CA", "basicConstraints=CA:TRUE,pathlen:0", "CA", "NAMED"], "pathlen"),
        (&["CA|policyConstraints=critical,requireExplicitPolicy:0", "NAMED"], TRUSTED),
        (&["CA", "CA|policyConstraints=requireExplicitPolicy:1", "NAMED"], "policy"),
        (&["CA", "CA|policyConstraints=requireExplicitPolicy:2", "NAMED"], TRUSTED),
        (&["CA", "CA|policyConstraints=requireExplicitPolicy:0|certificatePolicies=1.2.3", "NAMED|certificatePolicies=1.2.4"], "policy"),
        (&["CA", "CA|policyConstraints=requireExplicitPolicy:0|certificatePolicies=2.5.29.32.0", "NAMED|certificatePolicies=1.2.4"], TRUSTED),
    ]);
}

#[test]
#[rustfmt::skip]
fn name_constraints_are_judged_as_by_go() {
    const MORE: &str = "subjectAltName=DNS:api.lab.test,email:me@lab.test,URI:spiffe://id.lab.test/a";
    judge(HOST, &[
        (&["CA|nameConstraints=critical,permitted;DNS:LAB.test", "NAMED"], TRUSTED),
        (&["CA|nameConstraints=permitted;DNS:.lab.test", "NAMED"], TRUSTED),
        (&["CA|nameConstraints=permitted;DNS:.api.lab.test", "NAMED"], "forbid api.lab.test"),
        (&["CA|nameConstraints=permitted;DNS:ab.test", "NAMED"], "forbid api.lab.test"),
        (&["CA|nameConstraints=excluded;DNS:test", "NAMED"], "forbid api.lab.test"),
        (&["CA|nameConstraints=excluded;DNS:api.lab.test", "subjectAltName=DNS:*.lab.test"], "forbid *.lab.test"),
        (&["CA|nameConstraints=permitted;IP:127.0.0.0/255.0.0.0", "NAMED"], TRUSTED),
        (&["CA|nameConstraints=permitted;IP:10.0.0.0/255.0.0.0", "NAMED"], "forbid 127.0.0.1"),
        (&["CA|nameConstraints=permitted;IP:::/::", "NAMED"], "forbid 127.0.0.1"),
        (&["CA|nameConstraints=permitted;IP:127.0.0.1/255.0.0.255", "NAMED"], "malformed"),
        (&["CA", "CA|nameConstraints=excluded;IP:127.0.0.0/255.0.0.0", "NAMED"], "forbid 127.0.0.1"),
        (&["CA|nameConstraints=permitted;DNS:lab.test", "CA|subjectAltName=DNS:other", "NAMED"], "forbid other"),
        (&["CA|nameConstraints=permitted;email:me@lab.test,permitted;URI:.lab.test", MORE], TRUSTED),
        (&["CA|nameConstraints=permitted;email:you@lab.test", MORE], "forbid me@lab.test"),
        (&["CA|nameConstraints=excluded;email:lab.test", MORE], "forbid me@lab.test"),
        (&["CA|nameConstraints=permitted;URI:other.test", MORE], "forbid spiffe://"),
        (&["CA|nameConstraints=permitted;RID:1.2.3", "NAMED"], TRUSTED),
        (&["CA|nameConstraints=critical,permitted;RID:1.2.3", "NAMED"], "critical extension"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_servers_name_is_matched_as_by_go() {
    judge("API.lab.test.", &[
        (&["NAMED"], TRUSTED),
        (&["subjectAltName=DNS:*.lab.test"], TRUSTED),
        (&["subjectAltName=DNS:*.test,DNS:a*.lab.test,DNS:api.*.test,DNS:*.api.lab.test"], "tls-server-name"),
        (&["subjectAltName=email:api.lab.test"], "subjectAltName"),
    ]);
    judge("127.0.0.1", &[
        (&["NAMED"], TRUSTED),
        (&["subjectAltName=IP:::ffff:127.0.0.1"], TRUSTED),
        (&["subjectAltName=DNS:127.0.0.1,IP:127.0.0.2"], "tls-server-name"),
    ]);
}

#[test]
fn a_bundle_is_judged_as_by_go() {
    let Some(faketime) = tools::faketime() else { return };
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    // These all have the authority's name, and all but the impostor have its key.
    for (name, authority) in [("expired", "CA|@-3d"), ("v1", ""), ("renewed", "CA")] {
        issue(&[authority, "NAMED|authorityKeyIdentifier=none"], &faketime);
        sh(&format!("cd {DIR}; cp 0.crt {name}"));
    }
    sh(&format!(
        "cd {DIR}; openssl {P256} >other.key; openssl req -x509 -key other.key -subj /CN=c0 -out impostor"
    ));
    // From 3.2 on, OpenSSL makes no X.509 v1 unless it is told to.
    let is_v1 = sh(&format!("openssl x509 -text -in {DIR}/v1")).contains("Version: 1");
    for (bundle, expected) in [
        ("expired impostor renewed", TRUSTED),
        ("impostor expired", "expired at"),
        ("impostor", "not signed by"),
        ("v1", if is_v1 { TRUSTED } else { "CA:TRUE" }),
    ] {
        sh(&format!("cd {DIR}; cat {bundle} >trusted.crt"));
        assert_eq!(disagreement(verdicts(&lab, 2, HOST), expected), None, "{bundle}");
    }
}

#[test]
fn a_resumed_session_ends_with_its_authority() {
    let Some(faketime) = tools::faketime() else { return };
    let _lab = Lab::with_file(crate::DYNAMIC_BINARY, Backend::Nft);
    // The authority has an hour left, and the server's session tickets last for two.
    issue(&["CA|@-23h", "NAMED"], &faketime);
    let _server = serve(2, HOST);
    replace_file("/run/lab/clock", "+0");
    let mut command = Command::new(crate::DYNAMIC_BINARY);
    command.args(["--kubeconfig", KUBECONFIG, "--state-dir="]).env("LD_PRELOAD", faketime);
    command.env("FAKETIME_TIMESTAMP_FILE", "/run/lab/clock");
    let proxy = Proxy::spawn(command.env("FAKETIME_NO_CACHE", "1").env("DONT_FAKE_MONOTONIC", "1"));
    proxy.comes_to_log(PAGE_WAS_READ);
    replace_file("/run/lab/clock", "+90m");
    proxy.comes_to_log("the certificate-authority expired at");
}
