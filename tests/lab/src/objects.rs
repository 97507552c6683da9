//! Builders for API objects. A Service is dual-stack, with port 80 in TCP and UDP, unless told
//! otherwise, so that every test covers all four ways.

use serde_json::{Value, json};

use crate::random::Random;
use crate::{A, B, C, Frontend, Host, NODE1, NODE2, Y};

pub fn node(host: Host) -> Value {
    let address = |ipv6| json!({"type": "InternalIP", "address": host.ip(ipv6)});
    let number = if host == NODE1 { 1 } else { 2 };
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": host.name, "labels": {"topology.kubernetes.io/zone": "here"}},
        "spec": {"podCIDRs": [format!("10.244.{number}.0/24"), format!("fd00:244:0:{number}::/64")]},
        "status": {"addresses": [address(false), address(true)]},
    })
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    host: Host,
    fields: Value,
}

impl From<Host> for Endpoint {
    fn from(host: Host) -> Endpoint {
        Endpoint {
            host,
            fields: json!({"nodeName": host.node().name, "conditions": {"ready": true}}),
        }
    }
}

impl Endpoint {
    fn with(mut self, fields: Value) -> Endpoint {
        merge(&mut self.fields, fields);
        self
    }

    pub fn unready(host: Host) -> Endpoint {
        Endpoint::from(host).with(json!({"conditions": {"ready": false, "serving": false}}))
    }

    pub fn terminating(host: Host) -> Endpoint {
        Endpoint::from(host)
            .with(json!({"conditions": {"ready": false, "serving": true, "terminating": true}}))
    }

    pub fn for_zone(self, zone: &str) -> Endpoint {
        self.with(json!({"hints": {"forZones": [{"name": zone}]}}))
    }

    pub fn for_node(self, node: Host) -> Endpoint {
        self.with(json!({"hints": {"forNodes": [{"name": node.name}]}}))
    }

    /// Names the pod, as the EndpointSlice controller does.
    pub fn of_pod(self, uid: &str) -> Endpoint {
        self.with(json!({"targetRef": {"kind": "Pod", "name": "pod", "uid": uid}}))
    }

    pub fn without_node(mut self) -> Endpoint {
        self.fields.as_object_mut().map(|fields| fields.remove("nodeName"));
        self
    }
}

#[derive(Clone, Debug)]
pub struct Service {
    pub object: Value,
    /// Its addresses and node port all end in this.
    number: u8,
    port: u16,
    endpoints: Vec<Endpoint>,
}

impl Service {
    /// `name` may be `namespace/name`.
    pub fn new(name: &str, number: u8) -> Service {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        let port = |name: &str| json!({"name": name, "protocol": name.to_uppercase(), "port": 80, "targetPort": 8080});
        let object = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": namespace, "name": name},
            "spec": {"ports": [port("tcp"), port("udp")]},
        });
        Service { object, number, port: 80, endpoints: Vec::new() }.families(&[false, true])
    }

    /// `false` is IPv4 and `true` IPv6; the first is the primary one.
    pub fn families(self, ipv6: &[bool]) -> Service {
        let ips: Vec<_> =
            ipv6.iter().map(|ipv6| self.cluster_ip().ips[usize::from(*ipv6)]).collect();
        let names: Vec<_> = ipv6.iter().map(|ipv6| if *ipv6 { "IPv6" } else { "IPv4" }).collect();
        let policy = if ipv6.len() == 2 { "RequireDualStack" } else { "SingleStack" };
        self.spec(json!({"clusterIP": ips[0], "clusterIPs": ips, "ipFamilies": names, "ipFamilyPolicy": policy}))
    }

    pub fn on<E: Into<Endpoint>>(self, endpoints: impl IntoIterator<Item = E>) -> Service {
        Service { endpoints: endpoints.into_iter().map(Into::into).collect(), ..self }
    }

    /// Merges fields into the object.
    pub fn with(mut self, fields: Value) -> Service {
        merge(&mut self.object, fields);
        self
    }

    pub fn spec(self, fields: Value) -> Service {
        self.with(json!({"spec": fields}))
    }

    fn each_port(mut self, edit: impl Fn(&mut Value)) -> Service {
        self.object["spec"]["ports"].as_array_mut().into_iter().flatten().for_each(edit);
        self
    }

    pub fn on_port(self, port: u16) -> Service {
        Service { port, ..self.each_port(|entry| entry["port"] = port.into()) }
    }

    pub fn to_port(self, port: u16) -> Service {
        self.each_port(|entry| entry["targetPort"] = port.into())
    }

    /// One TCP port, named after its number, so that only a new slice can serve it.
    pub fn only_port(self, port: u16) -> Service {
        let only = json!({"name": format!("p{port}"), "protocol": "TCP", "port": port, "targetPort": 8080});
        Service { port, ..self.spec(json!({"ports": [only]})) }
    }

    /// So many TCP ports, from 1 up.
    pub fn with_ports(self, count: u16) -> Service {
        let port =
            |n| json!({"name": format!("p{n}"), "protocol": "TCP", "port": n, "targetPort": 8080});
        self.spec(json!({"ports": (1..=count).map(port).collect::<Value>()}))
    }

    pub fn with_node_port(self) -> Service {
        let port = self.node_port().port;
        self.each_port(|entry| entry["nodePort"] = port.into()).spec(json!({"type": "NodePort"}))
    }

    pub fn with_external_ip(self) -> Service {
        let ips = self.external_ip().ips;
        self.spec(json!({"externalIPs": ips}))
    }

    /// `mode` is `VIP` or `Proxy`.
    pub fn with_load_balancer(self, mode: &str) -> Service {
        let ingress = self.load_balancer().ips.map(|ip| json!({"ip": ip, "ipMode": mode}));
        self.with_node_port().with(json!({"spec": {"type": "LoadBalancer"}, "status": {"loadBalancer": {"ingress": ingress}}}))
    }

    pub fn internally_local(self) -> Service {
        self.spec(json!({"internalTrafficPolicy": "Local"}))
    }

    pub fn externally_local(self) -> Service {
        let (port, is_balancer) =
            (self.health_check_port(), self.object["spec"]["type"] == "LoadBalancer");
        let local = self.spec(json!({"externalTrafficPolicy": "Local"}));
        if is_balancer { local.spec(json!({"healthCheckNodePort": port})) } else { local }
    }

    pub fn sticky(self, seconds: u32) -> Service {
        self.spec(json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": seconds}}}))
    }

    fn frontend(&self, v4: &str, v6: &str) -> Frontend {
        Frontend::new(
            &format!("{v4}.{}", self.number),
            &format!("{v6}::{}", self.number),
            self.port,
        )
    }

    pub fn cluster_ip(&self) -> Frontend {
        self.frontend("10.96.0", "fd00:96")
    }

    pub fn external_ip(&self) -> Frontend {
        self.frontend("198.51.100", "2001:db8:1")
    }

    pub fn load_balancer(&self) -> Frontend {
        self.frontend("203.0.113", "2001:db8:2")
    }

    pub fn node_port(&self) -> Frontend {
        Frontend::at(NODE1, 30_000 + u16::from(self.number))
    }

    pub fn health_check_port(&self) -> u16 {
        31_000 + u16::from(self.number)
    }

    /// The Service, and a slice for each family.
    pub fn objects(&self) -> [Value; 3] {
        [self.object.clone(), self.slice(false), self.slice(true)]
    }

    pub fn slice(&self, ipv6: bool) -> Value {
        let (metadata, family) = (&self.object["metadata"], if ipv6 { "IPv6" } else { "IPv4" });
        let name = metadata["name"].as_str().unwrap_or_default();
        let port = |port: &Value| json!({"name": port["name"], "protocol": port["protocol"], "port": port["targetPort"]});
        let endpoint = |endpoint: &Endpoint| {
            endpoint.clone().with(json!({"addresses": [endpoint.host.ip(ipv6)]})).fields
        };
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family,
            "metadata": {
                "namespace": metadata["namespace"], "name": format!("{name}-{}", family.to_lowercase()),
                "labels": {"kubernetes.io/service-name": name},
            },
            "ports": self.object["spec"]["ports"].as_array().into_iter().flatten().map(port).collect::<Value>(),
            "endpoints": self.endpoints.iter().map(endpoint).collect::<Value>(),
        })
    }

    /// A Service of any type, policies, conditions and hints.
    pub fn random(number: u8, random: &mut Random) -> Service {
        let families: [&[bool]; 4] = [&[false, true], &[true, false], &[false], &[true]];
        // A Service's primary family can never change, so it follows from the number.
        let mut service = Service::new(&format!("random-{number}"), number)
            .families(families[usize::from(number % 4)]);
        service = match random.below(5) {
            0 => service,
            1 => service.with_node_port(),
            2 => service.with_load_balancer(random.pick(&["VIP", "Proxy"])),
            3 => service.with_load_balancer("VIP"),
            _ => {
                let v4 = random.pick(&[
                    "192.0.2.100/32",
                    "192.0.2.0/24",
                    "10.244.0.0/16",
                    "198.51.100.0/24",
                ]);
                let v6 = random.pick(&[
                    "fd00:1::100/128",
                    "fd00:1::/64",
                    "fd00:244::/48",
                    "2001:db8:9::/48",
                ]);
                service
                    .with_load_balancer("VIP")
                    .spec(json!({"loadBalancerSourceRanges": [v4, v6]}))
            }
        };
        let has_external_ip = random.one_in(3);
        let is_external = has_external_ip || !service.object["spec"]["type"].is_null();
        type Trait = fn(Service) -> Service;
        let options: [(bool, Trait); 4] = [
            (has_external_ip, Service::with_external_ip),
            (is_external && random.one_in(2), Service::externally_local),
            (random.one_in(4), Service::internally_local),
            (random.one_in(6), |service| service.sticky(600)),
        ];
        options
            .into_iter()
            .filter(|(chosen, _)| *chosen)
            .fold(service, |service, (_, option)| option(service))
            .on_random(random)
    }

    pub fn on_random(self, random: &mut Random) -> Service {
        let (hints, mut endpoints) = (random.below(5), Vec::new());
        for host in [A, B, C, Y, NODE2] {
            let mut endpoint = match random.below(9) {
                0..=2 => Endpoint::from(host),
                3 => Endpoint::unready(host),
                4 => Endpoint::terminating(host),
                _ => continue,
            };
            if hints < 2 && !random.one_in(8) {
                endpoint = endpoint.for_zone(random.pick(&["here", "there"]));
            }
            if (hints == 1 || hints == 2) && !random.one_in(8) {
                endpoint = endpoint.for_node(random.pick(&[NODE1, NODE2]));
            }
            endpoints.push(if random.one_in(10) { endpoint.without_node() } else { endpoint });
        }
        self.on(endpoints)
    }
}

/// One of many plain IPv4 Services, with endpoints on other nodes, and slices shaped as the
/// controller writes them. Addresses are scattered as the allocator scatters them.
pub fn bulk(index: usize, endpoints: usize) -> Vec<Value> {
    let (name, scattered) = (format!("bulk-{index}"), 256 + index * 40_507 % 65_003);
    let mut objects = vec![json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": {"namespace": "default", "name": name, "labels": {"app": name}},
        "spec": {
            "clusterIP": format!("10.96.{}.{}", scattered / 256, scattered % 256), "selector": {"app": name},
            "ports": [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": 8080}],
        },
    })];
    let uid = |number: usize| format!("{number:08x}-1c2d-4e5f-8a9b-0c1d2e3f4a5b");
    let endpoint = |number: usize| {
        json!({
            "addresses": [format!("10.244.{}.{}", 3 + number / 250 % 250, 1 + number % 250)],
            "conditions": {"ready": true, "serving": true, "terminating": false},
            "nodeName": format!("worker-{}", number % 50),
            "targetRef": {"kind": "Pod", "namespace": "default", "name": format!("{name}-6d4cf56db6-{number:05}"), "uid": uid(number)},
        })
    };
    for first in (0..endpoints).step_by(100) {
        objects.push(json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {
                "namespace": "default", "name": format!("{name}-{first:05}"), "generateName": format!("{name}-"),
                "labels": {
                    "app": name, "kubernetes.io/service-name": name,
                    "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
                },
                "annotations": {"endpoints.kubernetes.io/last-change-trigger-time": "2026-01-01T00:00:00Z"},
                "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": uid(index), "controller": true, "blockOwnerDeletion": true}],
            },
            "ports": [{"name": "http", "protocol": "TCP", "port": 8080}],
            "endpoints": (first..endpoints.min(first + 100)).map(|n| endpoint(index * 5 + n)).collect::<Value>(),
        }));
    }
    objects
}

fn merge(into: &mut Value, fields: Value) {
    match fields {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(name, value)| merge(&mut into[name], value))
        }
        other => *into = other,
    }
}
