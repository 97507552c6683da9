# An identity for edge-kube-proxy, with kube-proxy's role and nothing else.
# edge-kube-proxy-kubeconfig applies this, and gives each node a token of its own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: edge-kube-proxy
  namespace: kube-system
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edge-kube-proxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-proxier
subjects:
  - kind: ServiceAccount
    name: edge-kube-proxy
    namespace: kube-system
