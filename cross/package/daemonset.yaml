# edge-kube-proxy as a DaemonSet, on the nodes that have the label edge-kube-proxy=pod. It takes its
# settings from the ConfigMap that kubeadm made for kube-proxy. docs/install.md has the steps.
# `make update` generates this file from the Helm chart.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: edge-kube-proxy-pod
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edge-kube-proxy-pod
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-proxier
subjects:
  - kind: ServiceAccount
    name: edge-kube-proxy-pod
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edge-kube-proxy
  namespace: kube-system
  labels: {k8s-app: edge-kube-proxy}
spec:
  selector:
    matchLabels: {k8s-app: edge-kube-proxy}
  template:
    metadata:
      labels: {k8s-app: edge-kube-proxy}
    spec:
      nodeSelector: {"kubernetes.io/os":"linux"}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: edge-kube-proxy, operator: In, values: [pod]}]
              # With this label the pod starts while kube-proxy still runs, so a missing image costs nothing.
              - matchExpressions: [{key: edge-kube-proxy-standby, operator: In, values: ["true"]}]
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      hostNetwork: true
      # kubelet renews this account's token, and the proxy reads it again for each connection.
      serviceAccountName: edge-kube-proxy-pod
      enableServiceLinks: false
      containers:
        - name: edge-kube-proxy
          image: localhost/edge-kube-proxy:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - --config=/var/lib/kube-proxy/config.conf
            - --hostname-override=$(NODE_NAME)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources: {"requests":{"cpu":"10m","memory":"24Mi"}}
          # Both probes expect the default addresses. It is ready once the rules are in force.
          readinessProbe:
            httpGet: {host: localhost, port: 10256, path: /livez}
            periodSeconds: 5
            timeoutSeconds: 5
          # Alive while the process answers. A restart would cure no fault of the kernel or the link.
          livenessProbe:
            httpGet: {host: localhost, port: 10249, path: /healthz}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              # NET_ADMIN is for rules, routes and conntrack; NET_RAW for iptables-legacy. SYS_MODULE
              # is for modprobe, and can go if the host loads br_netfilter itself.
              add: [NET_ADMIN, NET_RAW, SYS_MODULE]
          volumeMounts:
            - {name: config, mountPath: /var/lib/kube-proxy, readOnly: true}
            - {name: snapshot, mountPath: /var/lib/edge-kube-proxy}
            - {name: run, mountPath: /run}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            # A pod's own /proc/sys is read-only, so the network's sysctls are set through this.
            - {name: sysctls, mountPath: /host/proc/sys/net}
            # From these two, failover learns a pod's new address while the API server is away.
            - {name: cni-cache, mountPath: /var/lib/cni/results, readOnly: true}
            - {name: pod-networks, mountPath: /var/run/netns, readOnly: true}
      volumes:
        - name: config
          configMap: {name: kube-proxy}
        - name: snapshot
          hostPath: {path: /var/lib/edge-kube-proxy, type: DirectoryOrCreate}
        - name: run
          emptyDir: {medium: Memory}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: modules
          hostPath: {path: /lib/modules}
        - name: sysctls
          hostPath: {path: /proc/sys/net, type: Directory}
        - name: cni-cache
          hostPath: {path: /var/lib/cni/results, type: DirectoryOrCreate}
        - name: pod-networks
          hostPath: {path: /var/run/netns, type: DirectoryOrCreate}
