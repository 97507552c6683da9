//! A slow and lossy path between the two nodes. Not every kernel has netem, so threads relay it.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crate::random::Random;
use crate::{Lab, NODE1, NODE2, sh, sys};

impl Lab {
    /// From now on, IPv4 packets between node1 and node2's pods take this round trip, and one in
    /// `loses_one_in` is lost in each direction. The path lasts until the process ends.
    pub fn slow_down(&self, round_trip: Duration, loses_one_in: usize) {
        let [one, other] = [NODE1, NODE2].map(|node| self.on(node, || sys::open_tun("slow")));
        for (from, to) in [(&one, &other), (&other, &one)] {
            let [from, to] = [from, to].map(|end| end.try_clone().expect("a descriptor"));
            relay(from, to, round_trip / 2, loses_one_in);
        }
        let route =
            |range: &str| sh(&format!("ip link set slow up; ip route replace {range} dev slow"));
        self.on(NODE2, || ["10.244.1.0/24", "192.0.2.1"].map(route));
        route("10.244.2.0/24 src 192.0.2.1");
    }
}

fn relay(mut from: File, mut to: File, delay: Duration, loses_one_in: usize) {
    let (sender, packets) = mpsc::channel();
    std::thread::spawn(move || {
        let (mut random, buffer) = (Random::new(1), &mut [0; 2048]);
        while let Ok(length) = from.read(buffer) {
            if !random.one_in(loses_one_in) {
                sender.send((Instant::now() + delay, buffer[..length].to_vec())).expect("a relay");
            }
        }
    });
    std::thread::spawn(move || {
        for (due, packet) in packets {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let _other_end_may_be_down = to.write(&packet);
        }
    });
}
