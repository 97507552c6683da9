{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: edge-kube-proxy
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels: {k8s-app: edge-kube-proxy}
  podMetricsEndpoints:
    # The pod declares no port, since that would claim it on the node and keep kube-proxy's pod away.
    - interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "([0-9.]+)", targetLabel: __address__, replacement: "${1}:10249"}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[${1}]:10249"}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: edge-kube-proxy
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.alerts.labels }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
