image:
  repository: localhost/edge-kube-proxy
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# iptables or nftables. The default is the mode in kube-proxy's ConfigMap, or else iptables.
mode: ""
# Whether to leave out endpoints that stop answering. See docs/failover.md.
failover: true
extraArgs: []

# The pods run on the nodes with the label edge-kube-proxy=pod or edge-kube-proxy-standby=true.
# With allNodes they run everywhere, and stand by wherever kube-proxy still runs.
allNodes: false
# The nodes must have these labels too.
nodeSelector:
  kubernetes.io/os: linux

# By default the settings and the API server's address come from the ConfigMap that kubeadm made for
# kube-proxy. In a cluster without it, give the server's real address and the range of all pods.
apiServer:
  host: ""
  port: 6443
clusterCIDR: ""

# Talos grants no pod SYS_MODULE, and has no such ConfigMap. Unless apiServer.host is set, the proxy
# then uses KubePrism on localhost:7445. Set clusterCIDR too.
talos: false

# This is enough for 1,000 Services, with iptables-restore. There is no limit, since a restore that is
# killed for memory leaves the rules out of date.
resources:
  requests: {cpu: 10m, memory: 24Mi}

# These two need the Prometheus Operator. The PodMonitor opens the metrics port to the network.
podMonitor:
  enabled: false
  interval: 60s
  labels: {}
alerts:
  enabled: false
  labels: {}
