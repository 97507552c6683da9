//! The static ARM binaries that `make dist` builds, under qemu-user.

use std::process::Command;

use lab::random::Random;
use lab::*;

#[test]
fn aarch64() {
    smoke_test("aarch64", "qemu-aarch64-static");
}

#[test]
#[ignore = "its build takes minutes; `make test-dist` runs it"]
fn armv7() {
    smoke_test("armv7", "qemu-arm-static");
}

fn smoke_test(arch: &str, emulator: &str) {
    let binary = tools::optional(
        "the ARM binary",
        Some(crate::checkout(&format!("dist/edge-kube-proxy-{arch}"))),
    );
    let (Some(binary), Some(emulator)) = (binary, tools::optional(emulator, tools::find(emulator)))
    else {
        return;
    };
    let elf = std::fs::read(&binary).unwrap();
    assert!(elf.len() <= 3_000_000, "{} bytes", elf.len());
    assert_static_and_aligned(&elf);

    let (lab, mut random) = (Lab::new(crate::BINARY, Backend::Nft), Random::new(1));
    (10..40).for_each(|number| lab.write(&Service::random(number, &mut random)));
    for (page_size, without) in [
        ("4096", "--without="),
        ("16384", "--without=xt_recent,xt_statistic"),
        ("65536", "--without=xt_mark"),
    ] {
        let render = |command: &mut Command| {
            process::run(command.args(["render", without]).args(lab.flags())).ok()
        };
        let expected = render(&mut Command::new(crate::BINARY));
        assert!(expected.contains("KUBE-SVC-0"));
        assert_eq!(
            render(Command::new(&emulator).env("QEMU_PAGESIZE", page_size).arg(&binary)),
            expected
        );
    }
}

/// Every loaded segment must suit 64K pages, and no interpreter may be asked for.
fn assert_static_and_aligned(elf: &[u8]) {
    let number = |at: usize, width: usize| {
        elf[at..at + width].iter().rev().fold(0, |sum, byte| sum << 8 | *byte as usize)
    };
    let (word, table, entry_size, count) = match elf[4] {
        1 => (4, number(28, 4), number(42, 2), number(44, 2)),
        _ => (8, number(32, 8), number(54, 2), number(56, 2)),
    };
    let segments = (0..count).map(|index| table + index * entry_size);
    let kinds_and_alignments: Vec<_> =
        segments.map(|at| (number(at, 4), number(at + entry_size - word, word))).collect();
    assert!(kinds_and_alignments.contains(&(1, 65536)), "{kinds_and_alignments:?}");
    assert!(
        kinds_and_alignments
            .iter()
            .all(|(kind, alignment)| *kind != 3 && (*kind != 1 || *alignment >= 65536))
    );
}
