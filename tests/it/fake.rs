//! Holds the simulator's fake tables against the real iptables and nf_tables, and keeps its subject pure.

#[path = "../sim/table.rs"]
mod table;
#[path = "../sim/tables.rs"]
mod tables;

use edge_kube_proxy::dataplane::iptables::system::legacy;
use edge_kube_proxy::dataplane::native::{Kernel, System};
use lab::random::Random;
use lab::*;
use model::net::{Family, Protocol};
use rules::iptables::ParsedRule;
use rules::nftables::{
    Chain, Chains, Change, Element, ElementValue, Key, Rule, Set, TABLE, TableListing, Term,
};

use tables::{Tables, blocks};

on_both_backends!(Lab::with_file: the_fake_accepts_refuses_and_holds_what_iptables_does);

/// Often wrong in the ways that matter: a missing chain, one in use, a rule that is not there.
fn random_block(random: &mut Random) -> String {
    let table = random.pick(&["nat", "filter"]);
    let mut declared = Vec::from_iter(["A", "B", "C"].into_iter().filter(|_| random.one_in(3)));
    let mut text = format!("*{table}\n");
    declared.iter().for_each(|chain| text += &format!(":{chain} - [0:0]\n"));
    for _ in 0..random.below(3) {
        // Jumps only go forward, since the fake does not look for loops.
        let from = random.below(3);
        let chain = ["OUTPUT", "A", "B"][from];
        let rule = format!(
            " -p udp -m udp --dport {} -j {}",
            1 + random.below(2),
            random.pick(&["A", "B", "C", "ACCEPT"][from..])
        );
        text += &match random.below(8) {
            0..=2 => format!("-A {chain}{rule}\n"),
            3 => format!("-I {chain}{rule}\n"),
            // We give positions only in built-in chains.
            4 if from == 0 => format!("-I {chain} {}{rule}\n", 1 + random.below(3)),
            5 => format!("-D {chain}{rule}\n"),
            6 => format!("-N {}\n", random.pick(&["A", "B", "C"])),
            _ => String::new(),
        };
    }
    // As our own edits do, it deletes only a chain that it has emptied, and last.
    declared.retain(|chain| random.one_in(2) && !text.contains(&format!(" {chain} ")));
    declared.iter().for_each(|chain| text += &format!("-X {chain}\n"));
    text + "COMMIT\n"
}

/// The chains that programs have made, and what each rule means.
fn contents(saved: &str) -> Vec<(String, String, u64)> {
    let (mut table, mut found) = ("", Vec::new());
    for line in saved.lines() {
        table = line.strip_prefix('*').unwrap_or(table);
        let rule = line.strip_prefix("-A ").and_then(|rest| rest.split_once(' '));
        let chain = line
            .strip_prefix(':')
            .and_then(|rest| rest.split_once(" - "))
            .map(|(name, _)| (name, ""));
        found.extend(
            chain
                .or(rule)
                .map(|(chain, rule)| (table.into(), chain.into(), ParsedRule::of(rule).effect)),
        );
    }
    found.sort_by(|a: &(String, String, u64), b| (&a.0, &a.1).cmp(&(&b.0, &b.1)));
    found
}

fn the_fake_accepts_refuses_and_holds_what_iptables_does(lab: &Lab) {
    let (mut fake, mut random, mut accepted) = (Tables::default(), Random::new(1), 0);
    let golden = std::fs::read_to_string(crate::checkout("tests/data/full.rules")).unwrap();
    let golden: String = golden
        .lines()
        .skip(1)
        .take_while(|line| !line.starts_with('#'))
        .flat_map(|line| [line, "\n"])
        .collect();
    let texts = (0..200).map(|_| random_block(&mut random) + &random_block(&mut random));
    for text in texts.chain([golden]) {
        replace_file("/run/lab/text", &text);
        let is_real_accepted =
            sh("iptables-restore -w -n </run/lab/text && echo yes || true") == "yes\n";
        let is_fake_accepted = blocks(&text).all(|block| fake.commit(block).is_ok());
        assert_eq!(is_fake_accepted, is_real_accepted, "{text}");
        assert_eq!(contents(&fake.save()), contents(&sh("iptables-save")), "{text}");
        accepted += usize::from(is_real_accepted);
    }
    assert!((30..170).contains(&accepted), "{accepted} were accepted");
    if lab.backend == Backend::Legacy {
        for name in ["filter", "nat"] {
            assert_eq!(fake.entries(name), legacy::size(Family::V4, name).unwrap().0);
        }
    }
}

#[test]
fn the_fake_accepts_refuses_and_holds_what_nf_tables_does() {
    let _lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let (real, mut fake, mut random) =
        (System::new(Default::default()), table::NativeTable::default(), Random::new(1));
    let ip = |last| [10, 0, 0, last].into();
    let keys = [1, 2].map(|last| Key::Frontend(ip(last), Protocol::Tcp, 80));
    // A listing leaves out the chains of other programs, so these have names of ours.
    let names @ [first, second] = ["edge-a", "services"];
    let sets = [Set::Services, Set::Endpoints, Set::Lead];
    let values = [
        ElementValue::Address(0, ip(8)),
        ElementValue::Address(0, ip(9)),
        ElementValue::Goto(first.into()),
        ElementValue::Goto(second.into()),
    ];
    let rules: [Rule; 3] =
        [[Term::Drop].into(), [Term::Jump(second)].into(), [Term::HasLead, Term::Drop].into()];
    let known: Chains = [(first.into(), Chain { hook: None, rules: rules[..1].into() })].into();
    let mut accepted = 0;
    for _ in 0..600 {
        let change = |_| {
            let (name, element) =
                (random.pick(&names), Element(&keys[random.below(2)], &values[random.below(4)]));
            match random.below(38) {
                0..=2 => Change::Table,
                3 => Change::DeleteTable,
                4..=8 => Change::Set(random.pick(&sets)),
                9..=12 => Change::Chain(name, None),
                13..=14 => Change::Flush(name),
                15..=16 => Change::DeleteChain(name),
                17..=19 => Change::Rule(first, &rules[random.below(3)]),
                20..=25 => Change::Add(element),
                26..=27 => Change::Replace(element),
                28..=29 => Change::Delete(element),
                30 => Change::DeleteEmptyTable,
                31 => Change::FlushSet(random.pick(&sets).name()),
                32 => Change::DeleteSet(random.pick(&sets).name()),
                33..=35 => Change::Lead(random.pick(&[None, Some(600)])),
                _ => Change::ExpectNoChain(name),
            }
        };
        let changes = [0; 2].map(change);
        let is_accepted = real.commit(Family::V4, TABLE, &changes).is_ok();
        assert_eq!(fake.commit(&changes).is_ok(), is_accepted, "{changes:?} on {fake:?}");
        let describe = |mut listing: TableListing| {
            listing.elements.sort();
            format!("{:?}", TableListing { services_handle: 0, ..listing })
        };
        for known in [Some(&known), None] {
            let listed = real.list(Family::V4, TABLE, known).unwrap();
            assert_eq!(describe(fake.list(TABLE, known)), describe(listed), "{changes:?}");
        }
        accepted += usize::from(is_accepted);
    }
    assert!((90..510).contains(&accepted), "{accepted} were accepted");
}
