{{- if not (has .Values.mode (list "" "iptables" "nftables")) }}
{{- fail "mode must be iptables or nftables" }}
{{- end }}
{{- $usesConfigMap := not (or .Values.apiServer.host .Values.talos) }}
{{- if not (or $usesConfigMap .Values.clusterCIDR) }}
{{- fail "clusterCIDR must be set with apiServer.host or talos" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edge-kube-proxy
  namespace: {{ .Release.Namespace }}
  labels: {k8s-app: edge-kube-proxy}
spec:
  selector:
    matchLabels: {k8s-app: edge-kube-proxy}
  template:
    metadata:
      labels: {k8s-app: edge-kube-proxy}
    spec:
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- if not .Values.allNodes }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: edge-kube-proxy, operator: In, values: [pod]}]
              # With this label the pod starts while kube-proxy still runs, so a missing image costs nothing.
              - matchExpressions: [{key: edge-kube-proxy-standby, operator: In, values: ["true"]}]
      {{- end }}
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      hostNetwork: true
      # kubelet renews this account's token, and the proxy reads it again for each connection.
      serviceAccountName: edge-kube-proxy-pod
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: edge-kube-proxy
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- if $usesConfigMap }}
            - --config=/var/lib/kube-proxy/config.conf
            {{- end }}
            - --hostname-override=$(NODE_NAME)
            {{- with .Values.clusterCIDR }}
            - {{ ternary "--set=clusterCIDR" "--cluster-cidr" $usesConfigMap }}={{ . }}
            {{- end }}
            {{- with .Values.mode }}
            - {{ ternary "--set=mode" "--proxy-mode" $usesConfigMap }}={{ . }}
            {{- end }}
            {{- if .Values.podMonitor.enabled }}
            - {{ ternary "--set=metricsBindAddress" "--metrics-bind-address" $usesConfigMap }}=0.0.0.0:10249
            {{- end }}
            {{- if not .Values.failover }}
            - --failover=false
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- if not $usesConfigMap }}
            - name: KUBERNETES_SERVICE_HOST
              value: {{ .Values.apiServer.host | default "localhost" | quote }}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ ternary 7445 .Values.apiServer.port (empty .Values.apiServer.host) | quote }}
            {{- end }}
          resources: {{ toJson .Values.resources }}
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
              add: [NET_ADMIN, NET_RAW{{ if not .Values.talos }}, SYS_MODULE{{ end }}]
          volumeMounts:
            {{- if $usesConfigMap }}
            - {name: config, mountPath: /var/lib/kube-proxy, readOnly: true}
            {{- end }}
            - {name: snapshot, mountPath: /var/lib/edge-kube-proxy}
            - {name: run, mountPath: /run}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            {{- if not .Values.talos }}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            {{- end }}
            # A pod's own /proc/sys is read-only, so the network's sysctls are set through this.
            - {name: sysctls, mountPath: /host/proc/sys/net}
            # From these two, failover learns a pod's new address while the API server is away.
            - {name: cni-cache, mountPath: /var/lib/cni/results, readOnly: true}
            - {name: pod-networks, mountPath: /var/run/netns, readOnly: true}
      volumes:
        {{- if $usesConfigMap }}
        - name: config
          configMap: {name: kube-proxy}
        {{- end }}
        - name: snapshot
          hostPath: {path: /var/lib/edge-kube-proxy, type: DirectoryOrCreate}
        - name: run
          emptyDir: {medium: Memory}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        {{- if not .Values.talos }}
        - name: modules
          hostPath: {path: /lib/modules}
        {{- end }}
        - name: sysctls
          hostPath: {path: /proc/sys/net, type: Directory}
        - name: cni-cache
          hostPath: {path: /var/lib/cni/results, type: DirectoryOrCreate}
        - name: pod-networks
          hostPath: {path: /var/run/netns, type: DirectoryOrCreate}
