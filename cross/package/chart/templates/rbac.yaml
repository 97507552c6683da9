apiVersion: v1
kind: ServiceAccount
metadata:
  name: edge-kube-proxy-pod
  namespace: {{ .Release.Namespace }}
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
    namespace: {{ .Release.Namespace }}
