groups:
  - name: edge-kube-proxy
    rules:
      - alert: EdgeKubeProxyDataStale
        expr: edge_kube_proxy_data_age_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot follow the API server, so its rules may be out of date."
      - alert: EdgeKubeProxySyncFailing
        expr: edge_kube_proxy_problems{reason="SyncFailing"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its rules. `edge-kube-proxy status` says why."
      - alert: EdgeKubeProxyEndpointsLeftOut
        expr: edge_kube_proxy_failover_endpoints{state="left_out"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} leaves out endpoints that are ready but do not answer."
      - alert: EdgeKubeProxyCredentialExpiring
        # kubelet renews a pod's token in good time, so only a credential that has not changed counts.
        expr: >-
          edge_kube_proxy_credential_expiry_timestamp_seconds - time() < 14 * 86400
          and edge_kube_proxy_credential_expiry_timestamp_seconds == edge_kube_proxy_credential_expiry_timestamp_seconds offset 2h
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The credential of {{ $labels.instance }} expires within two weeks."
      - alert: EdgeKubeProxyPodNotRunning
        # This metric is kube-state-metrics'. It also covers a pod whose image cannot be pulled.
        expr: kube_daemonset_status_number_unavailable{daemonset="edge-kube-proxy"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A pod of edge-kube-proxy is not ready, so its node may be without a proxy."
