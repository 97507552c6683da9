# The objects in snapshot-v1, with every field that format 1 stores.
kind: Node
metadata: {name: node1, labels: {topology.kubernetes.io/zone: here}}
spec: {podCIDRs: [10.244.1.0/24], taints: [{key: ToBeDeletedByClusterAutoscaler}]}
status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}
---
kind: Service
metadata: {name: web}
spec:
  type: LoadBalancer
  clusterIPs: [10.96.0.10, "fd00:96::10"]
  externalIPs: [198.51.100.10]
  internalTrafficPolicy: Local
  externalTrafficPolicy: Local
  healthCheckNodePort: 31010
  loadBalancerSourceRanges: [192.0.2.0/24]
  sessionAffinity: ClientIP
  ports: [{name: a, port: 80, nodePort: 30010}, {name: b, port: 53, protocol: UDP}, {name: c, port: 9, protocol: SCTP}]
status: {loadBalancer: {ingress: [{ip: 203.0.113.10}]}}
---
kind: EndpointSlice
metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: a, port: 8080}]
endpoints:
  - {addresses: [10.244.1.11], nodeName: node1, hints: {forNodes: [{name: node1}], forZones: [{name: here}]}}
  - {addresses: [10.244.2.11], conditions: {ready: false, terminating: true}}
