//! libFuzzer's entry point. `TARGET` names one of `targets.rs`.
#![no_main]

mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = std::env::var("TARGET").expect("TARGET");
    let (_, seed, target) =
        targets::ALL.iter().find(|target| target.0 == name).expect("a known TARGET");
    std::fs::write(format!("corpus/{name}/seed"), seed).expect("the corpus folder");
    *target
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |data: &[u8]| TARGET(data));
