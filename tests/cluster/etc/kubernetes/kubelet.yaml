apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# These keep kubelet's hands off the machine.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
protectKernelDefaults: true
oomScoreAdj: 0
failSwapOn: false
localStorageCapacityIsolation: false
volumePluginDir: /var/lib/kubelet/volume-plugins
featureGates: {KubeletInUserNamespace: true}
# The lab has no other user, and the machine's free disk and memory are not its business.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
evictionHard: {}
imageGCHighThresholdPercent: 100
resolvConf: ""
clusterDNS: [10.96.0.10]
