# For `promtool test rules`. Each alert fires for the instance `bad`, and not for `good`.
rule_files: [../../cross/package/chart/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'edge_kube_proxy_data_age_seconds{instance="bad"}', values: 0+60x180}
      - {series: 'edge_kube_proxy_data_age_seconds{instance="good"}', values: 0x177 400 0 0}
      - {series: 'edge_kube_proxy_problems{instance="bad",reason="SyncFailing"}', values: 1x180}
      - {series: 'edge_kube_proxy_problems{instance="good",reason="SysctlRefused"}', values: 1x180}
      - {series: 'edge_kube_proxy_failover_endpoints{instance="bad",state="left_out"}', values: 2x180}
      - {series: 'edge_kube_proxy_failover_endpoints{instance="good",state="left_out"}', values: 0x177 1 1 1}
      - {series: 'edge_kube_proxy_credential_expiry_timestamp_seconds{instance="bad"}', values: 600000x180}
      - {series: 'edge_kube_proxy_credential_expiry_timestamp_seconds{instance="good"}', values: 9000000x180}
      - {series: 'edge_kube_proxy_credential_expiry_timestamp_seconds{instance="pod"}', values: 3600+60x180}
      - {series: 'kube_daemonset_status_number_unavailable{daemonset="edge-kube-proxy"}', values: 1x180}
      - {series: 'kube_daemonset_status_number_unavailable{daemonset="other"}', values: 1x180}
    promql_expr_test:
      - expr: count by (alertname, instance, daemonset) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - {labels: '{alertname="EdgeKubeProxyDataStale",instance="bad"}', value: 1}
          - {labels: '{alertname="EdgeKubeProxySyncFailing",instance="bad"}', value: 1}
          - {labels: '{alertname="EdgeKubeProxyEndpointsLeftOut",instance="bad"}', value: 1}
          - {labels: '{alertname="EdgeKubeProxyCredentialExpiring",instance="bad"}', value: 1}
          - {labels: '{alertname="EdgeKubeProxyPodNotRunning",daemonset="edge-kube-proxy"}', value: 1}
