//! What a proxy and its children use: CPU and memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lab::*;

fn task_files(pid: u32, name: &str) -> impl Iterator<Item = String> {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    tasks.filter_map(move |task| std::fs::read_to_string(task.path().join(name)).ok())
}

/// Milliseconds used so far.
pub struct Cpu {
    pub own: f64,
    children: f64,
}

impl Cpu {
    pub fn of(proxy: &Proxy) -> Cpu {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", proxy.pid()))
            .expect("a running proxy");
        let ticks =
            stat.rsplit(") ").next().into_iter().flat_map(|rest| rest.split(' ')).skip(13).take(2);
        Cpu {
            own: sys::cpu_time(proxy.pid()).as_secs_f64() * 1000.0,
            children: ticks.filter_map(|field| field.parse::<f64>().ok()).sum::<f64>() * 10.0,
        }
    }

    pub fn total(&self) -> f64 {
        self.own + self.children
    }
}

pub struct Children {
    pub count: usize,
    pub peak_mib: f64,
}

/// Looks at the proxy's children every 3 ms, so it can miss the very shortest.
pub fn with_children_watched<T>(pid: u32, work: impl FnOnce() -> T) -> (T, Children) {
    let done = AtomicBool::new(false);
    let watch = || {
        let (mut seen, mut peak) = (std::collections::BTreeSet::new(), 0.0f64);
        while !done.load(Ordering::Relaxed) {
            for child in task_files(pid, "children").collect::<String>().split_whitespace() {
                let status =
                    std::fs::read_to_string(format!("/proc/{child}/status")).unwrap_or_default();
                // Before its exec, a child still shows the proxy's own memory.
                let is_tool =
                    ["Name:\tip", "Name:\tnft"].iter().any(|name| status.starts_with(name));
                let kib = status.lines().find_map(|line| {
                    line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok()
                });
                peak = peak.max(kib.filter(|_| is_tool).unwrap_or(0.0));
                seen.insert(child.to_owned());
            }
            std::thread::sleep(Duration::from_millis(3));
        }
        Children { count: seen.len(), peak_mib: peak / 1024.0 }
    };
    std::thread::scope(|scope| {
        let watcher = scope.spawn(watch);
        let result = work();
        done.store(true, Ordering::Relaxed);
        (result, watcher.join().expect("the watcher"))
    })
}
