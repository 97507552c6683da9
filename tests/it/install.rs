//! What a new user does: install from a download, and make credentials.
//! `tests/vm/systemd.sh` takes the .deb through its life under systemd.

use std::process::Command;

use lab::api_server::{ADMIN_TOKEN, CLUSTER};
use lab::*;

use crate::checkout;

#[test]
fn the_documented_credentials_work_and_can_be_revoked() {
    let Some(manager) =
        tools::optional("kube-controller-manager", tools::find("kube-controller-manager"))
    else {
        return;
    };
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    replace_file("/run/lab/admin", pki::kubeconfig(CLUSTER, &format!("token: {ADMIN_TOKEN}")));
    replace_file("/run/lab/accounts.key", lab.api().sh("cat accounts.key"));
    let mut tokens = Command::new(manager);
    tokens.current_dir(DIR).args([
        "--kubeconfig=admin",
        "--service-account-private-key-file=accounts.key",
        "--root-ca-file=ca.crt",
    ]);
    let _tokens = process::Process::start(
        tokens.args([
            "--controllers=serviceaccount-token",
            "--leader-elect=false",
            "--secure-port=0",
        ]),
        "manager",
    );

    let kubectl = tools::require("kubectl");
    let as_admin = |command: &str| {
        sh(&format!(
            "export HOME={DIR} KUBECONFIG={DIR}/admin PATH=$PATH:{}; {command}",
            kubectl.parent().unwrap().display()
        ))
    };
    let script = checkout("cross/package/edge-kube-proxy-kubeconfig").display().to_string();
    let refused = as_admin(&format!("! {script} nobody 2>&1; kubectl -n kube-system get secrets"));
    assert!(
        refused.contains("no token was issued") && !refused.contains("proxy-nobody"),
        "{refused}"
    );
    let config = checkout("tests/data/kubeadm-config.conf").display().to_string();
    as_admin(&format!(
        "kubectl -n kube-system create configmap kube-proxy --from-file=config.conf={config}
         {script} node1 >{KUBECONFIG}; kubectl -n kube-system delete configmap kube-proxy"
    ));
    assert_eq!(sh(&format!("stat -c %a {KUBECONFIG}")), "600\n");
    let found = lab.command(&["setup", "--dry-run", "--force", "--kubeconfig", KUBECONFIG]).ok();
    for flag in
        ["--cluster-cidr=10.244.0.0/16", "--hostname-override=node1", "--kubeconfig=/etc/edge"]
    {
        assert!(found.contains(flag), "{found}");
    }
    let _proxy = lab.start(Kind::Ours, &[]);
    lab.from(A).to(lab.deploy(Service::new("web", 10).on([X])).cluster_ip()).reaches([X]);

    as_admin("kubectl -n kube-system delete secret edge-kube-proxy-node1");
    eventually("the token to be refused", || {
        lab.command(&["render", "--kubeconfig", KUBECONFIG]).stderr.contains("401")
    });
}

#[test]
fn each_distributions_flags_are_accepted_and_open_no_more_than_its_own_proxy() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let everywhere = "0.0.0.0:10256";
    for (name, health) in [
        ("kubeadm", everywhere),
        ("k0s", everywhere),
        ("k3s", "127.0.0.1:10256"),
        ("rke2", "127.0.0.1:10256"),
        ("microk8s", "127.0.0.1:10256"),
    ] {
        let file = checkout(&format!("cross/package/environment/{name}"));
        let config = sh(&format!(
            ". {}; {} $EDGE_KUBE_PROXY_ARGS --write-config-to={DIR}/config; cat {DIR}/config",
            file.display(),
            lab.binary
        ));
        assert!(config.contains(&format!("healthzBindAddress: \"{health}\"")), "{name}: {config}");
    }
}

#[test]
fn the_microk8s_step_changes_nothing_before_1_29() {
    let _lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let manual = std::fs::read_to_string(checkout("docs/install.md")).unwrap();
    let step = manual.split("\n\n").find(|block| block.contains("echo --init-only")).unwrap();
    let step = step
        .replace("/var/snap/microk8s/current/args", DIR)
        .replace("/snap/microk8s/current/meta", DIR);
    for (version, flags) in
        [("v1.28.15", ""), ("v1.9.0", ""), ("", ""), ("v1.29.0", "--init-only\n")]
    {
        sh(&format!(
            "cd {DIR}; printf 'name: microk8s\\nversion: {version}\\n' >snap.yaml; : >kube-proxy
             sudo() {{ \"$@\"; }}; snap() {{ :; }}\n{step}"
        ));
        assert_eq!(sh(&format!("cat {DIR}/kube-proxy")), flags, "{version}");
    }
}

#[test]
fn the_installed_completions_offer_commands_flags_and_values() {
    let [Some(zsh), Some(fish)] = ["zsh", "fish"].map(|it| tools::optional(it, tools::find(it)))
    else {
        return;
    };
    let _lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let installer = checkout("cross/package/install.sh");
    sh(&format!("DESTDIR={DIR} PREFIX=/usr {} {}", installer.display(), crate::BINARY));
    // zsh completes only at a prompt, so one is given a terminal and the typed line with a tab.
    replace_file(
        "/run/lab/zsh",
        r#"zmodload zsh/zpty; zpty shell zsh -f
           zpty -w shell 'fpath+=(zsh/vendor-completions); autoload compinit; compinit -u -D'
           zpty -w shell 'alias edge-kube-proxy=echo; setopt complete_aliases'
           zpty -w shell "edge-kube-proxy $1"$'\t'' $((6 * 7))'; zpty -r shell output '*[ =] #42*'; print -r $output"#,
    );
    let run = |command: String| {
        sh(&format!(
            "cd {DIR}/usr/share; export HOME={DIR} PATH={DIR}/usr/bin:$PATH; timeout 60 {command}"
        ))
    };
    for (typed, completed) in
        [("doc", "doctor"), ("doctor --base", "--baseline"), ("--proxy-mode nf", "nftables")]
    {
        let in_bash = run(format!(
            r#"bash -c '. bash-completion/completions/*; COMP_WORDS=(x {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
               _edge_kube_proxy; echo "${{COMPREPLY[*]}}"'"#
        ));
        let in_fish = run(format!(
            "{} -c 'source fish/vendor*/*; complete -C \"edge-kube-proxy {typed}\"'",
            fish.display()
        ));
        let in_zsh = run(format!("{} -f -o extendedglob {DIR}/zsh '{typed}'", zsh.display()));
        assert!(
            in_bash.trim() == completed && in_fish.starts_with(completed),
            "{in_bash} {in_fish}"
        );
        assert!(in_zsh.contains(completed), "{in_zsh}");
    }
}

fn serves_after(install: &str) {
    let mut lab = Lab::with_file(crate::BINARY, Backend::Nft);
    sh(&format!(
        "mkdir {DIR}/work; cd {DIR}/work; export DESTDIR={DIR}/root PREFIX=/usr; {install}"
    ));
    lab.binary = format!("{DIR}/root/usr/bin/edge-kube-proxy");
    let _proxy = lab.start(Kind::Ours, &[]);
    lab.from(A).to(lab.deploy(Service::new("web", 10).on([X])).cluster_ip()).reaches([X]);
}

#[test]
fn the_tarball_and_the_deb_serve() {
    let (dist, arch) = (checkout("dist").display().to_string(), std::env::consts::ARCH);
    let binary = checkout(&format!("dist/edge-kube-proxy-{arch}"));
    let Some(_) = tools::optional("this machine's packages", Some(binary)) else { return };
    serves_after(&format!(
        "cd {dist}; sha256sum -c --quiet SHA256SUMS; cd -; tar xf {dist}/*-{arch}.tar.gz; ./*/install.sh"
    ));
    let deb = format!("{dist}/*_$(dpkg --print-architecture).deb");
    serves_after(&format!(
        "[ \"$(ar t {deb} | xargs)\" = 'debian-binary control.tar.gz data.tar.gz' ]; dpkg-deb -x {deb} $DESTDIR"
    ));
}

#[test]
#[ignore = "cargo needs the network, so `make test-dist` installs it and then runs this"]
fn cargo_install_from_git_serves() {
    let root = std::env::var("INSTALLED_FROM_GIT").expect("the --root of cargo install");
    serves_after(&format!("mkdir $DESTDIR; cp -r {root} $DESTDIR/usr"));
}
