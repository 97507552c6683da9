//! Random clusters, served first by kube-proxy and then by us. Every client must find the same
//! endpoints, be seen under the same address, and meet the same refusal at every address.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lab::random::{Random, setting};
use lab::traffic::Trip;
use lab::wrappers::{self, Wrappers};
use lab::*;

const SERVICES: u8 = 8;
const CLIENTS: [Host; 4] = [NODE1, A, X, OUTSIDE];

type Observations = BTreeMap<(Host, Frontend, Way), BTreeSet<Answer>>;

const SETUPS: [(Backend, Mode); 4] = [
    (Backend::Legacy, Mode::Iptables),
    (Backend::Nft, Mode::Iptables),
    (Backend::Nft, Mode::Nftables),
    (Backend::Nft, Mode::WithoutIptables),
];

#[test]
fn on_legacy() {
    compare_clusters(0);
}

#[test]
fn on_nft() {
    compare_clusters(1);
}

#[test]
fn native_against_nftables_mode() {
    compare_clusters(2);
}

#[test]
fn native_without_iptables_against_iptables_mode() {
    compare_clusters(3);
}

/// `CLUSTERS` and `SEED` choose the range of seeds; the setups take them in turn.
fn compare_clusters(setup: usize) {
    let (first, count, (backend, mode)) =
        (setting("SEED", 0), setting("CLUSTERS", 6), SETUPS[setup]);
    let seeds: Vec<u64> =
        (first..first + count).filter(|seed| *seed as usize % SETUPS.len() == setup).collect();
    let (mut compared, mut resamples) = (0, [0; 2]);
    for seed in &seeds {
        let on_own_thread = || compare(*seed, backend, mode, &mut resamples);
        compared += std::thread::scope(|scope| scope.spawn(on_own_thread).join().unwrap());
    }
    let ([theirs, ours], clusters) = (resamples, seeds.len());
    println!(
        "{} in {mode:?}: {clusters} clusters, {compared} pairs of client and address agree; after a lone silence \
         ours was sampled again {ours} times, and kube-proxy {theirs} times",
        backend.name()
    );
    assert!(compared >= clusters, "nothing was compared");
    // Both counts are of rare accidents, so they differ by chance, but not by this much.
    assert!(ours <= 2 * theirs + 5, "ours loses connections that kube-proxy does not");
}

/// `resamples` counts them for kube-proxy and for ours.
fn compare(seed: u64, backend: Backend, mode: Mode, resamples: &mut [usize; 2]) -> usize {
    let (lab, mut random) = (Lab::new(crate::BINARY, backend).in_mode(mode), Random::new(seed));
    let services: Vec<Service> =
        (10..10 + SERVICES).map(|number| Service::random(number, &mut random)).collect();
    services.iter().for_each(|service| lab.write(service));
    route_through_node1(&lab);
    let mut flags = random_flags(&mut random);
    // A deliberate difference: asked for node ports on localhost, we serve them in that mode too.
    flags.extend((mode == Mode::Nftables).then_some("--iptables-localhost-nodeports=false"));

    let oracle = lab.start_and_enter_zone(Kind::KubeProxy, &flags);
    let expected = observe(&lab, &services, None, &mut resamples[0]);
    drop(oracle);
    lab.flush();
    // Some fallbacks promise the very same behaviour, so they are held to the oracle too.
    if mode == Mode::Iptables && random.one_in(3) {
        let detects_by_interface = flags.iter().any(|flag| flag.contains("Interface"));
        let lacking = ["xt_mark", "xt_addrtype", "xt_comment"];
        Wrappers::install(backend)
            .lack(&lacking[usize::from(detects_by_interface)..2 + random.below(2)]);
        flags.push(wrappers::FLAG);
    }
    let _ours = lab.start(Kind::Ours, &flags);
    for (key, answers) in observe(&lab, &services, Some(&expected), &mut resamples[1]) {
        assert_eq!(
            answers, expected[&key],
            "SEED={seed} CLUSTERS=1, ours against kube-proxy's: {key:?} with {flags:?}"
        );
    }
    assert!(
        expected.values().flatten().any(|answer| answer.pod().is_some()),
        "seed {seed} serves nothing"
    );
    println!("seed {seed} agrees");
    expected.len()
}

/// node2 runs no proxy, so its pods' requests and its endpoints' replies must pass through node1.
fn route_through_node1(lab: &Lab) {
    for ipv6 in [false, true] {
        let (ip, node1) = (if ipv6 { "ip -6" } else { "ip" }, NODE1.ip(ipv6));
        lab.on(Y, || sh(&format!("{ip} route add {} via {}", X.ip(ipv6), Y.gateway().ip(ipv6))));
        let default = format!("{ip} route replace default via {node1}");
        lab.on(NODE2, || {
            sh(&format!("{default}; {default} table 9; {ip} rule add sport 8080 table 9"))
        });
    }
}

fn random_flags(random: &mut Random) -> Vec<&'static str> {
    let choices: [&[&[&str]]; 4] = [
        &[
            &[],
            &[],
            &["--cluster-cidr=10.244.0.0/16"],
            &["--detect-local-mode=NodeCIDR"],
            &["--detect-local-mode=BridgeInterface", "--pod-bridge-interface=cni0"],
            &["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=cni"],
        ],
        &[&[], &[], &["--masquerade-all"]],
        &[
            &[],
            &[],
            &["--nodeport-addresses=primary"],
            &["--nodeport-addresses=10.244.0.0/16,127.0.0.0/8"],
        ],
        &[&[], &["--iptables-masquerade-bit=20"], &["--iptables-localhost-nodeports=false"]],
    ];
    choices.iter().flat_map(|choice| random.pick(choice)).copied().collect()
}

fn observe(
    lab: &Lab,
    services: &[Service],
    expected: Option<&Observations>,
    resamples: &mut usize,
) -> Observations {
    let mut trips = Vec::new();
    for (service, client) in
        services.iter().flat_map(|service| CLIENTS.map(|client| (service, client)))
    {
        let node_port = service.node_port();
        let mut frontends =
            vec![service.cluster_ip(), service.external_ip(), service.load_balancer(), node_port];
        frontends.push(Frontend::at(NODE1.gateway(), node_port.port));
        frontends
            .extend((client == NODE1).then(|| Frontend::new("127.0.0.1", "::1", node_port.port)));
        let is_sticky = !service.object["spec"]["sessionAffinity"].is_null();
        trips.extend(
            frontends
                .into_iter()
                .map(|frontend| (client, frontend, lab.from(client).to(frontend), is_sticky)),
        );
    }
    // The first tries mostly wait out drops, so they are made all at once. They also settle every
    // affinity. A UDP answer needs the pods' thread, which a busy machine may hold up.
    let first_try = |trip: &Trip, way: Way| {
        trip.clone().within(Duration::from_millis(if way.udp { 700 } else { 100 })).once(way)
    };
    let firsts: Vec<Answer> = std::thread::scope(|scope| {
        let tries = trips.iter().flat_map(|(_, _, trip, _)| {
            Way::ALL.map(|way| scope.spawn(move || first_try(trip, way)))
        });
        tries.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    });

    let (mut observations, mut firsts) = (Observations::new(), firsts.into_iter());
    for (client, frontend, trip, is_sticky) in &trips {
        for (way, first) in Way::ALL.into_iter().zip(&mut firsts) {
            let key = (*client, *frontend, way);
            // A deliberate difference: we do not drop what goes to a ClusterIP that no Service has.
            let is_vacant = |service: &Service| {
                let (ip, listed) =
                    (frontend.address(way).ip().to_string(), &service.object["spec"]["clusterIPs"]);
                service.cluster_ip() == *frontend
                    && !listed.as_array().unwrap().contains(&ip.into())
            };
            if lab.mode == Mode::Nftables && services.iter().any(is_vacant) {
                continue;
            }
            let is_served = |answer: &Answer| answer.pod().is_some();
            let should_answer =
                is_served(&first) || expected.is_some_and(|all| all[&key].iter().any(is_served));
            observations.insert(
                key,
                if should_answer {
                    answers(trip, way, *is_sticky, resamples)
                } else {
                    [first].into()
                },
            );
        }
    }
    observations
}

/// Samples until a long run shows nothing new.
fn sample_fully(trip: &Trip, way: Way) -> BTreeSet<Answer> {
    let mut answers = trip.sample(way, 24);
    while answers.len() > 1 && answers.iter().all(|answer| answer.pod().is_some()) {
        let more = trip.sample(way, 16 * answers.len());
        if more.is_subset(&answers) {
            break;
        }
        answers.extend(more);
    }
    answers
}

fn answers(trip: &Trip, way: Way, is_sticky: bool, resamples: &mut usize) -> BTreeSet<Answer> {
    let mut answers = sample_fully(trip, way);
    // On a busy machine about one masqueraded connection in a million hangs, under either proxy.
    // A rule that dropped some would show again.
    if answers.contains(&Answer::Silence) {
        *resamples += 1;
        answers = sample_fully(trip, way);
    }
    if is_sticky && answers.len() == 1 && answers.iter().all(|answer| answer.pod().is_some()) {
        // Which endpoint a client sticks to is chance.
        return [Answer::From { pod: "always the same".into(), saw: [0; 4].into() }].into();
    }
    answers
}
