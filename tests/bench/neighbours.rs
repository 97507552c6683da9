//! What another program's writes to the firewall cost us.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use lab::*;
use serde_json::Value;

use crate::contender::{Contender, Stage, time_until_served, time_update};
use crate::report::{self, Samples};
use crate::usage::Cpu;

const WRITE_RATE: &str = "neighbour's writes a second";
const OWN_CPU: &str = "neighbour's CPU, % of a core";
const CPU: &str = "CPU with children, % of a core";
const WATCHED: Duration = Duration::from_secs(30);

/// One long-lived program, so that starting it for each write does not take a core from us.
pub struct Neighbour {
    pub name: &'static str,
    pub backend: Backend,
    pub mode: Mode,
    program: &'static [&'static str],
    setup: &'static str,
    /// Taken in turn.
    writes: [&'static str; 2],
    per_second: u32,
}

const OWN_CHAIN: &str = "*filter\n:f2b - [0:0]\nCOMMIT\n";
const IN_OWN_CHAIN: [&str; 2] =
    ["*filter\n-A f2b -s 192.0.2.9 -j DROP\nCOMMIT\n", "*filter\n-F f2b\nCOMMIT\n"];

const IN_OWN_TABLE: Neighbour = Neighbour {
    name: "nft, its own table",
    backend: Backend::Nft,
    mode: Mode::Iptables,
    program: &["nft", "-i"],
    setup: "add table inet other; add set inet other banned { type ipv4_addr; }\n",
    writes: ["add element inet other banned { 192.0.2.9 }\n", "flush set inet other banned\n"],
    per_second: 100,
};

const fn nobody(name: &'static str, backend: Backend) -> Neighbour {
    Neighbour {
        name,
        backend,
        mode: Mode::Iptables,
        program: &["cat"],
        setup: "",
        writes: [""; 2],
        per_second: 1,
    }
}

pub const ALL: [Neighbour; 7] = [
    nobody("legacy, alone", Backend::Legacy),
    Neighbour {
        name: "legacy, its own chain",
        backend: Backend::Legacy,
        mode: Mode::Iptables,
        program: &["iptables-legacy-restore", "-w", "-n"],
        setup: OWN_CHAIN,
        // The chain only grows, or a look each second could find the table at the same size.
        writes: [IN_OWN_CHAIN[0]; 2],
        per_second: 20,
    },
    nobody("nft, alone", Backend::Nft),
    IN_OWN_TABLE,
    Neighbour {
        name: "nft, its own chain",
        backend: Backend::Nft,
        mode: Mode::Iptables,
        program: &["iptables-nft-restore", "-n"],
        setup: OWN_CHAIN,
        writes: IN_OWN_CHAIN,
        per_second: 100,
    },
    Neighbour {
        name: "nft, its own chain, by `nft`",
        backend: Backend::Nft,
        mode: Mode::Iptables,
        program: &["nft", "-i"],
        setup: "add table ip filter; add chain ip filter f2b\n",
        writes: ["add rule ip filter f2b ip saddr 192.0.2.9 drop\n", "flush chain ip filter f2b\n"],
        per_second: 100,
    },
    Neighbour { name: "native, its own table", mode: Mode::Nftables, ..IN_OWN_TABLE },
];

impl Neighbour {
    /// Writes until told to stop, and returns how many writes a second the program took, and its CPU.
    fn write_until(&self, is_done: &AtomicBool) -> [f64; 2] {
        let mut command = Command::new(tools::find(self.program[0]).expect("a neighbour"));
        command.args(&self.program[1..]).stdin(Stdio::piped()).stdout(Stdio::null());
        let mut program = command.spawn().expect("a neighbour");
        let mut input = program.stdin.take().expect("its input");
        input.write_all(self.setup.as_bytes()).expect("its input");
        let (started, mut count) = (Instant::now(), 0u32);
        while !is_done.load(Ordering::Relaxed) {
            input.write_all(self.writes[count as usize % 2].as_bytes()).expect("its input");
            count += 1;
            let due = Duration::from_secs(count.into()) / self.per_second;
            std::thread::sleep(due.saturating_sub(started.elapsed()));
        }
        let busy = sys::cpu_time(program.id()).as_secs_f64();
        drop(input);
        assert!(program.wait().expect("a neighbour").success());
        let count = if self.setup.is_empty() { 0 } else { count };
        [f64::from(count), busy * 100.0].map(|total| total / started.elapsed().as_secs_f64())
    }

    pub fn run(&self, stage: &Stage, ours: Contender, services: &[Vec<Value>], out: &mut Samples) {
        ours.on_fresh_node(stage, |lab| {
            let is_done = AtomicBool::new(false);
            std::thread::scope(|scope| {
                let writer = scope.spawn(|| self.write_until(&is_done));
                measure(lab, ours, services, out);
                is_done.store(true, Ordering::Relaxed);
                let [rate, cpu] = writer.join().expect("a neighbour");
                out.add(WRITE_RATE, Some(rate));
                out.add(OWN_CPU, Some(cpu));
            });
        });
    }
}

fn measure(lab: &Lab, ours: Contender, services: &[Vec<Value>], out: &mut Samples) -> Option<()> {
    std::thread::sleep(Duration::from_millis(500));
    let (started, proxy) = (Instant::now(), ours.launch(lab));
    out.add(report::START, time_until_served(lab, services, started))?;
    std::thread::sleep(Duration::from_secs(3));
    let before = Cpu::of(&proxy);
    std::thread::sleep(WATCHED);
    out.add(CPU, Some((Cpu::of(&proxy).total() - before.total()) / WATCHED.as_secs_f64() / 10.0));
    for round in 0..40 {
        out.add(report::UPDATE, time_update(lab, &services[round / 2], round % 2 == 0))?;
        std::thread::sleep(Duration::from_millis(63));
    }

    Some(())
}
