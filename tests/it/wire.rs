//! Parsing single API objects.

use edge_kube_proxy::api::Resource;
use edge_kube_proxy::api::wire::{Parser, unreadable};
use model::objects::{Object, Policy, Service};
use model::source::{Content, Item};
use serde_json::{Value, json};

fn parse(resource: Resource, object: Value) -> Item {
    Parser::default().parse(resource, object.to_string().as_bytes())
}

fn service(spec: Value) -> Item {
    parse(Resource::Services, json!({"metadata": {"name": "web"}, "spec": spec}))
}

fn served(item: &Item) -> &Service {
    match &item.content {
        Content::Object(Object::Service(service)) => service,
        other => panic!("not a Service: {other:?}"),
    }
}

#[test]
fn omitted_and_null_fields_take_the_api_defaults() {
    let item = service(json!({
        "clusterIP": "10.96.0.1", "ports": [{"port": 80, "name": null}], "externalIPs": null,
        "sessionAffinity": "ClientIP", "externalTrafficPolicy": "Local", "future": {"a": [1]},
    }));
    let service = served(&item);
    assert_eq!((&*service.name, &item.warning), ("default/web", &None));
    assert_eq!(service.ports[0].protocol, model::net::Protocol::Tcp);
    assert_eq!(service.affinity_seconds, Some(10_800));
    assert_eq!(service.external_policy, Policy::Cluster, "it has no external address");
}

#[test]
fn a_bad_item_costs_only_itself() {
    let item = service(json!({
        "clusterIP": "10.96.0.1", "externalIPs": ["nonsense", "192.0.2.7"],
        "ports": [{"name": "a", "port": 70000}, {"name": "b", "port": 1, "protocol": "QUIC"}, {"port": "80"}],
    }));
    assert_eq!(served(&item).external_ips.len(), 1);
    assert_eq!(served(&item).ports.iter().map(|port| port.port).collect::<Vec<_>>(), [80]);
    assert_eq!(item.warning.unwrap(), "skipping external IP \"nonsense\": not an IP address");
}

#[test]
fn unusable_source_ranges_close_the_service_rather_than_open_it() {
    let item = service(json!({"clusterIP": "10.96.0.1", "loadBalancerSourceRanges": ["oops"]}));
    assert_eq!(served(&item).source_ranges.as_deref(), Some(&[][..]));
}

#[test]
fn an_unreadable_object_is_still_named() {
    for spec in [json!({"ports": "80"}), json!({"clusterIP": "10.96.0"}), json!(7)] {
        let item = service(spec);
        assert_eq!((&*item.name, item.content), ("default/web", Content::Unreadable));
    }
    let cut = br#"{"metadata":{"namespace":"a","name":"b","annotations":{"x":"yyyy"#;
    assert_eq!(&*unreadable(Resource::Services, cut, "too large").name, "a/b");
}

#[test]
fn what_kube_proxy_ignores_is_ignored() {
    let labelled = |label: &str| {
        let metadata = json!({"name": "web", "labels": {label: ""}});
        parse(Resource::Services, json!({"metadata": metadata, "spec": {"clusterIP": "10.96.0.1"}}))
    };
    let fqdn = json!({
        "metadata": {"name": "s", "labels": {"kubernetes.io/service-name": "web"}}, "addressType": "FQDN",
    });
    for item in [
        service(json!({"clusterIP": "None"})),
        service(json!({"type": "ExternalName"})),
        labelled("service.kubernetes.io/service-proxy-name"),
        parse(Resource::EndpointSlices, fqdn),
        parse(
            Resource::EndpointSlices,
            json!({"metadata": {"name": "unowned"}, "addressType": "IPv4"}),
        ),
    ] {
        assert_eq!((item.content, item.warning), (Content::Ignored, None));
    }
    assert!(matches!(labelled("service.kubernetes.io/headless").content, Content::Object(_)));
}
