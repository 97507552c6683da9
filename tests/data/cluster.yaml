# A small cluster with one of everything, for the golden rule sets and the README's examples.
apiVersion: v1
kind: Node
metadata: {name: node1}
spec: {podCIDRs: [10.244.1.0/24]}
status:
  addresses: [{type: InternalIP, address: 192.0.2.1}]
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  type: NodePort
  clusterIPs: [10.96.0.10, "fd00:96::10"]
  ports: [{name: http, port: 80, nodePort: 30010}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web-4, namespace: shop, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: http, port: 8080}]
endpoints:
  - {addresses: [10.244.1.12], nodeName: node1}
  - {addresses: [10.244.1.13], nodeName: node1, conditions: {ready: false}}
  - {addresses: [10.244.2.11], nodeName: node2}
  - {addresses: [10.244.2.12], nodeName: node2}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web-6, namespace: shop, labels: {kubernetes.io/service-name: web}}
addressType: IPv6
ports: [{name: http, port: 8080}]
endpoints:
  - {addresses: ["fd00:244:0:2::11"], nodeName: node2}
---
apiVersion: v1
kind: Service
metadata: {name: checkout, namespace: shop}
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.11
  externalTrafficPolicy: Local
  healthCheckNodePort: 31011
  loadBalancerSourceRanges: [198.51.100.0/24]
  sessionAffinity: ClientIP
  ports: [{port: 443, nodePort: 30011}]
status:
  loadBalancer:
    ingress: [{ip: 203.0.113.11}]
---
apiVersion: v1
kind: Endpoints
metadata: {name: checkout, namespace: shop}
subsets:
  - ports: [{port: 8080}]
    addresses:
      - {ip: 10.244.1.11, nodeName: node1}
      - {ip: 10.244.2.11, nodeName: node2}
---
apiVersion: v1
kind: Service
metadata: {name: syslog}
spec:
  clusterIP: 10.96.0.12
  externalIPs: [198.51.100.12]
  ports: [{port: 514, protocol: UDP}]
