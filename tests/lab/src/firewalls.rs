//! Debian's ufw, firewalld and nftables, run on node1 from the root file system that
//! `tests/setup.sh` unpacks. They share the lab's network and `/run`, and have a throwaway `/etc`.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::{self, Output, Process};
use crate::{DIR, Lab, eventually, sh, tools};

/// Debian's own configuration of the bus would switch to a user that the lab may not have.
const BUS: &str = r#"<busconfig><listen>unix:path=/run/bus</listen><policy context="default">
    <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"#;

pub struct Firewalls {
    root: PathBuf,
}

impl Firewalls {
    /// Their `iptables` is the lab's backend. `None` if they are not unpacked.
    #[track_caller]
    pub fn mount(lab: &Lab) -> Option<Firewalls> {
        let root = tools::optional("the firewalls' root", Some(tools::cache().join("firewalls")))?;
        sh(&format!(
            "cd '{root}'; cp -r etc {DIR}/etc; mount --bind {DIR}/etc etc
             for dir in dev proc run; do mount --rbind /$dir $dir; done
             for dir in tmp var/log; do mount -t tmpfs lab $dir; done
             for tool in iptables ip6tables; do for job in '' -save -restore; do
             ln -s /usr/sbin/xtables-{backend}-multi etc/alternatives/$tool$job; done; done",
            root = root.display(),
            backend = lab.backend.name()
        ));
        Some(Firewalls { root })
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new(tools::require("chroot"));
        command.arg(&self.root).args(["/bin/sh", "-ec", script]).env_clear();
        command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/bus");
        command
    }

    pub fn try_run(&self, script: &str) -> Output {
        process::run(&mut self.command(script))
    }

    /// Runs a shell script that must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) {
        self.try_run(script).ok();
    }

    /// Starts a daemon in the foreground, as its unit would.
    pub fn start(&self, name: &str, arguments: &str) -> Process {
        Process::start(&mut self.command(&format!("exec {name} {arguments}")), name)
    }

    /// Starts a system bus of the lab's own, which firewalld cannot do without.
    pub fn start_bus(&self) -> Process {
        std::fs::write("/run/bus.conf", BUS).expect("a file");
        let bus = self.start("dbus-daemon", "--nofork --config-file=/run/bus.conf");
        eventually("the bus", || Path::new("/run/bus").exists());
        bus
    }
}
