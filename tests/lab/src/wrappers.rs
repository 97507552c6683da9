//! Stand-ins for the iptables tools, for faults that real ones will not produce on demand. They
//! hand over to the real tools; `wrapper.sh` says when they do not.

use std::fs;
use std::process::Command;

use crate::{Backend, DIR, sh, tools};

/// Makes a proxy use the wrappers.
pub const FLAG: &str = "--iptables-dir=/run/lab/wrappers";

pub struct Wrappers;

impl Wrappers {
    /// Wraps both backends' tools, with `plain` as the one under the plain names.
    pub fn install(plain: Backend) -> Wrappers {
        let real = tools::require("iptables-legacy-restore");
        let script = include_str!("wrapper.sh")
            .replace("@REAL@", &real.parent().expect("a folder").display().to_string());
        // Written by a child: a descriptor open for writing here could leak into another
        // test's fork, and make the script "busy".
        fs::write(format!("{DIR}/wrapper.txt"), script.replace("@PLAIN@", plain.name()))
            .expect("a file");
        sh(&format!(
            "mkdir -p {DIR}/wrappers; cd {DIR}/wrappers; install ../wrapper.txt wrapper; : >calls
             for tool in iptables ip6tables; do for backend in '' -legacy -nft; do for job in save restore; do
             ln -sf wrapper $tool$backend-$job; done; done; done"
        ));
        Wrappers
    }

    /// Refuses any line that matches one of these extended regular expressions. Each line is
    /// tested with the tool's full name before it, as in `ip6tables-nft *nat`.
    pub fn refuse(&self, patterns: &[&str]) {
        self.set(
            "refuse",
            &patterns.iter().map(|pattern| format!("{pattern}\n")).collect::<String>(),
        );
    }

    /// Plays a kernel without these modules.
    pub fn lack(&self, modules: &[&str]) {
        let pattern = |module: &&str| match *module {
            "xt_mark" => "-m mark|-j MARK".into(),
            "ipt_REJECT" => "-j REJECT".into(),
            "xt_MASQUERADE" => "-j MASQUERADE".into(),
            "random-fully" => "--random-fully".into(),
            "iptable_nat" => r"\*nat".into(),
            "iptable_filter" => r"\*filter".into(),
            "ip6table_nat" => r"^ip6.* \*nat".into(),
            other => format!("-m {}", other.trim_start_matches("xt_")),
        };
        self.refuse(
            &modules
                .iter()
                .map(pattern)
                .collect::<Vec<String>>()
                .iter()
                .map(String::as_str)
                .collect::<Vec<_>>(),
        );
    }

    /// Makes a program that knows no [`FLAG`], such as kube-proxy, use the wrappers.
    pub fn put_before<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("PATH", format!("{DIR}/wrappers:{}", crate::proxy::path()))
    }

    /// Writes one of the control files that `wrapper.sh` reads.
    pub fn set(&self, name: &str, contents: &str) {
        crate::replace_file(&format!("{DIR}/wrappers/{name}"), contents);
    }

    /// Each call so far, with its arguments.
    pub fn calls(&self) -> Vec<String> {
        fs::read_to_string(format!("{DIR}/wrappers/calls"))
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect()
    }

    pub fn last_restore(&self) -> String {
        fs::read_to_string(format!("{DIR}/wrappers/last")).unwrap_or_default()
    }
}
