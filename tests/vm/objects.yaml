kind: List
items:
  - kind: Service
    metadata: {name: web}
    spec:
      type: NodePort
      clusterIPs: [10.96.0.10, "fd00:96::10"]
      ports:
        - {name: tcp, port: 80, nodePort: 30010}
        - {name: sctp, protocol: SCTP, port: 90, nodePort: 30090}
  - kind: Endpoints
    metadata: {name: web}
    subsets:
      - ports: [{name: tcp, port: 8080}]
        addresses: [{ip: 10.244.1.12}, {ip: 10.244.1.13}, {ip: "fd00:244::12"}]
      - ports: [{name: sctp, protocol: SCTP, port: 9090}]
        addresses: [{ip: 10.244.1.12}]
  - kind: Service
    metadata: {name: sticky}
    spec: {clusterIP: 10.96.0.11, sessionAffinity: ClientIP, ports: [{port: 80}]}
  - kind: Endpoints
    metadata: {name: sticky}
    subsets: [{ports: [{port: 8080}], addresses: [{ip: 10.244.1.12}, {ip: 10.244.1.13}]}]
  - kind: Service
    metadata: {name: hairpin}
    spec: {clusterIP: 10.96.0.12, ports: [{name: tcp, port: 80}, {name: udp, protocol: UDP, port: 53}]}
  - kind: Endpoints
    metadata: {name: hairpin}
    subsets:
      - ports: [{name: tcp, port: 8080}, {name: udp, protocol: UDP, port: 5353}]
        addresses: [{ip: 10.244.1.11}]
  - kind: Service
    metadata: {name: empty}
    spec: {clusterIP: 10.96.0.13, ports: [{port: 80}]}
  - kind: Service
    metadata: {name: failover}
    spec: {clusterIP: 10.96.0.14, ports: [{port: 80}]}
  - kind: Endpoints
    metadata: {name: failover}
    subsets:
      - ports: [{port: 8081}]
        addresses: [{ip: 10.244.1.12, nodeName: board}, {ip: 10.244.1.13, nodeName: other}]
