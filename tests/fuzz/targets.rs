//! Every parser of ours, as a function that must not panic. libFuzzer drives these in `make fuzz`,
//! and `make test` runs them on seeded mutations of the samples.

use edge_kube_proxy::api::snapshot::Snapshot;
use edge_kube_proxy::api::stream::{self, Splitter};
use edge_kube_proxy::api::{Resource, file, kubeconfig, wire, x509};
use edge_kube_proxy::config::{self, Invocation};
use edge_kube_proxy::dataplane::iptables::system::legacy;
use edge_kube_proxy::dataplane::native::Reader;
use edge_kube_proxy::host::kconfig::KernelConfig;
use edge_kube_proxy::host::xtables::Decoded;
use edge_kube_proxy::host::{netlink, nftables};
use edge_kube_proxy::status::http;
use edge_kube_proxy::{clock, document};
use model::firewall::Context;
use model::kernel::{Capabilities, Feature};
use model::net::Family;
use model::{Cluster, Host, NodeConfig};
use rules::iptables::{Listing, Planner, reconcile, restore_text};
use rules::nftables::{Set, TABLE, TablePlanner, Transaction};
use strum::IntoEnumIterator;

/// A name, a sample of good input, and the target.
pub type Target = (&'static str, &'static [u8], fn(&[u8]));

const LIST: &[u8] = br#"{"metadata":{"resourceVersion":"1"},"items":[{"metadata":{"name":"a\"","labels":{"kubernetes.io/service-name":"a"}},"spec":{"clusterIP":"10.0.0.1","ports":[{"port":80}]},"endpoints":[{"addresses":["::1"]}]}]}"#;
const KUBECONFIG: &[u8] = b"current-context: c\ncontexts: [{name: c, context: {cluster: k, user: u}}]\n\
    clusters: [{name: k, cluster: {server: 'https://[::1]:6443', certificate-authority-data: YQ==}}]\n\
    users: [{name: u, user: {token: t, exec: {command: a/b, args: [1], env: [{name: a, value: b}]}}}]";

pub const ALL: [Target; 13] = [
    ("objects", include_bytes!("../data/snapshot-v1.yaml"), objects),
    ("replies", LIST, replies),
    ("config", include_bytes!("../data/kubeadm-config.conf"), |data| {
        let flags = Invocation::parse(["--config=f"]).expect("good flags").flags;
        let _ = config::combine(&flags, Some(&document::decode(data))).map(|(settings, _)| settings.to_yaml());
    }),
    ("flags", b"explain a/b -v2 --iptables-sync-period 1h2.5m --cluster-cidr=010.0.0.0/8 --healthz-bind-address=[::]:1", |data| {
        let text = String::from_utf8_lossy(data);
        let _ = Invocation::parse(text.split(' ')).and_then(|invocation| config::combine(&invocation.flags, None));
    }),
    ("kubeconfig", KUBECONFIG, |data| {
        // The fuzzer must not make us read files of its choosing.
        let text = document::decode(data).replace('/', "_").replace(":__", "://").replace('\\', "");
        let _ = kubeconfig::parse(&text, "/nonexistent/kubeconfig".as_ref(), None);
    }),
    ("snapshot", include_bytes!("../data/snapshot-v2"), |mut data| drop(Snapshot::read(&mut data))),
    ("listing", include_bytes!("../data/full.rules"), |data| {
        let listing = Listing::parse(&String::from_utf8_lossy(data));
        restore_text(&reconcile::removal(&listing, model::firewall::Removal { spares_kube_proxy: false, takes_localnet_guard: true, spares_forwarding: true }));
        Planner::new(context(Family::V4, &Cluster::default(), &[])).edits_from(&listing);
    }),
    ("netlink", include_bytes!("../data/nft-rules.netlink"), |data| {
        for message in netlink::messages(data).flatten() {
            for family in Family::BOTH {
                let rule = Decoded::of(family, netlink::Attributes::after(4, message.payload));
                assert!(!rule.text.contains('\n'), "one rule must stay one line");
            }
        }
    }),
    ("native", include_bytes!("../data/native.netlink"), native),
    ("legacy", include_bytes!("../data/legacy.entries"), legacy_table),
    ("kconfig", include_bytes!("../../kernel-config/proxy.config"), |data| {
        if let Ok(config) = KernelConfig::parse(data.into(), "x-4.9", None) {
            for feature in Feature::iter() {
let _ = config.feature_state(feature, Family::V6);
}
        }
    }),
    ("certificate", include_bytes!("../data/certificate.der"), certificate),
    ("text", b"GET /healthz?a HTTP/1.1\r\nDate: 2026-01-02T03:04:05.5+01:00\r\n\r\n", |data| {
        http::parse_head(data);
        String::from_utf8_lossy(data).split_whitespace().for_each(|word| drop(clock::parse_rfc3339(word).map(clock::rfc3339)));
    }),
];

/// The certificate is its own authority, so that its extensions are read without a good signature.
fn certificate(data: &[u8]) {
    let now = x509::Certificate::parse(data).map_or(0.0, |it| it.not_before);
    let verdict = x509::verify(data, &[], &[data.into()], "api.example", now, &[]);
    let _ = verdict.map_err(|refusal| refusal.to_string());
}

fn context(family: Family, cluster: &Cluster, lacking: &[Feature]) -> Context {
    let flags = Invocation::parse(["--hostname-override=node1", "--cluster-cidr=10.244.0.0/16"]);
    let settings = config::load(&flags.expect("good flags").flags).expect("good settings").0;
    let node_config = NodeConfig::new(family, &settings, cluster, &Host::default());
    Context { node_config, capabilities: Capabilities::without(lacking.iter().copied()) }
}

/// Parses objects and renders their rules. No text of the input may appear in those rules.
fn objects(data: &[u8]) {
    let mut reader = file::Reader::new("node1");
    if reader.add(&document::decode(data)).is_err() {
        return;
    }
    let cluster = Cluster::of(reader.finish());
    for (family, lacking) in
        [(Family::V4, &[Feature::Recent, Feature::Statistic, Feature::Mark][..]), (Family::V6, &[])]
    {
        let context = context(family, &cluster, &[lacking, &[Feature::Comment]].concat());
        let text = restore_text(&Planner::of(context, &cluster).edits_from(&Listing::default()));
        assert!(
            text.bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b" \n*:-[]./,!".contains(&byte)),
            "{text}"
        );
    }
}

/// Parses the kernel's replies about the native table, and plans the changes that would repair it.
fn native(data: &[u8]) {
    for family in Family::BOTH {
        let mut planner =
            TablePlanner::of(&context(family, &Cluster::default(), &[]), &Cluster::default());
        let mut reader = Reader::new(family, TABLE, planner.chains());
        for message in netlink::messages(data).flatten().filter(|it| it.outcome().is_none()) {
            let object = netlink::Attributes::after(nftables::HEADER, message.payload);
            match message.kind {
                nftables::NEW_TABLE => reader.table(object),
                nftables::NEW_CHAIN => reader.chain(object),
                nftables::NEW_SET => reader.set(object),
                nftables::NEW_RULE => reader.rule(object),
                _ => Set::iter()
                    .filter(|set| object.text(2) == Some(set.name()))
                    .for_each(|set| reader.elements(set, object)),
            }
        }
        let listing = reader.listing;
        planner.record_listing(listing);
        Transaction::of(&planner, &planner.tasks());
    }
}

/// Prints a legacy table, and cuts the proxy's rules and one of the table's chains out of it.
fn legacy_table(data: &[u8]) {
    let built_in = [None, Some((0, 0)), Some((152, 304)), Some((456, 456)), None];
    for family in Family::BOTH {
        let table = legacy::RawTable { family, built_in, bytes: data.into() };
        let (mut listing, mut last_chain) = (Listing::parse("*filter\n:KUBE-SERVICES -"), None);
        table.print(&mut |line| {
            assert!(!line.contains('\n'), "one rule must stay one line");
            listing.read_line(line);
            let name = line.strip_prefix(':').and_then(|rest| rest.split(' ').next());
            last_chain = name.map(String::from).or(last_chain.take());
        });
        let removal = model::firewall::Removal {
            takes_localnet_guard: true,
            spares_forwarding: false,
            spares_kube_proxy: false,
        };
        for mut edit in reconcile::removal(&listing, removal) {
            edit.emptied.extend(last_chain.clone());
            if let Ok((rest, kept)) = table.without(&edit) {
                assert!(rest.bytes.len() <= data.len() && kept.is_sorted());
                rest.print(&mut |_| {});
            }
        }
    }
}

fn replies(data: &[u8]) {
    let mut parser = wire::Parser::default();
    let _ = Splitter::new(data).list(&mut |piece| {
        for resource in
            [Resource::Services, Resource::EndpointSlices, Resource::Endpoints, Resource::Nodes]
        {
            parser.parse(resource, piece.json);
        }
        Ok(())
    });
    let mut events = Splitter::new(data);
    while let Ok(Some(event)) = events.next_object() {
        wire::metadata_field(stream::field(event.json, "items").unwrap_or(event.json), "name");
    }
}
