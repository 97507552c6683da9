//! The Helm chart, and the manifest that is made from it. The cluster test installs the chart.

use edge_kube_proxy::document::to_mappings;
use lab::*;
use serde_json::Value;

use crate::checkout;

const HEAD: &str = "\
# edge-kube-proxy as a DaemonSet, on the nodes that have the label edge-kube-proxy=pod. It takes its
# settings from the ConfigMap that kubeadm made for kube-proxy. docs/install.md has the steps.
# `make update` generates this file from the Helm chart.
";

fn template(values: &str) -> Option<Output> {
    let mut helm = std::process::Command::new(tools::optional("helm", tools::find("helm"))?);
    helm.args(["template", "-n", "kube-system", "--set", values])
        .arg(checkout("cross/package/chart"));
    Some(process::run(&mut helm))
}

#[test]
fn the_manifest_is_in_step_with_the_chart() {
    let Some(output) = template("failover=true") else { return };
    let text = output.ok();
    let lines = text.lines().filter(|line| !line.starts_with("# Source:") && !line.is_empty());
    let manifest = lines.fold(HEAD.to_owned(), |text, line| text + line + "\n");
    crate::assert_matches_file("cross/package/daemonset.yaml", &manifest);
}

#[test]
fn each_value_reaches_the_proxy() {
    let _lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let all = "mode=nftables,failover=false,podMonitor.enabled=true,alerts.enabled=true,clusterCIDR=10.9.0.0/16";
    for (more, has_config_map) in
        [("", true), (",talos=true", false), (",apiServer.host=192.0.2.9", false)]
    {
        let Some(output) = template(&format!("{all}{more}")) else { return };
        let objects = to_mappings(&output.ok()).unwrap();
        let of_kind = |kind: &str| objects.iter().find(|it| it["kind"] == kind).expect(kind);
        assert!(
            of_kind("PodMonitor").is_object()
                && of_kind("PrometheusRule")["spec"]["groups"].is_array()
        );
        let pod = &of_kind("DaemonSet")["spec"]["template"]["spec"];
        assert_eq!(pod.to_string().contains("configMap"), has_config_map, "{more}");
        assert_eq!(pod.to_string().contains("SYS_MODULE"), !more.contains("talos"), "{more}");

        let config = checkout("tests/data/kubeadm-config.conf");
        let arguments =
            pod["containers"][0]["args"].as_array().unwrap().iter().filter_map(Value::as_str);
        let arguments = arguments
            .map(|it| it.replace("/var/lib/kube-proxy/config.conf", config.to_str().unwrap()));
        let arguments =
            Vec::from_iter(arguments.chain([format!("--write-config-to={DIR}/config")]));
        let run = crate::run(&Vec::from_iter(arguments.iter().map(String::as_str)));
        assert!(
            run.code == 0
                && run.stderr.is_empty()
                && arguments.contains(&"--failover=false".into()),
            "{run:?}"
        );
        let written = sh(&format!("cat {DIR}/config"));
        for field in [
            r#"mode: "nftables""#,
            r#"metricsBindAddress: "0.0.0.0:10249""#,
            r#"clusterCIDR: "10.9.0.0/16""#,
        ] {
            assert!(written.contains(field), "{more}: {written}");
        }
    }
    assert!(template("mode=ipvs").unwrap().stderr.contains("mode must be"));
    assert!(template("talos=true").unwrap().stderr.contains("clusterCIDR must be set"));
}

#[test]
fn each_alert_fires_for_its_cause_alone() {
    let Some(promtool) = tools::optional("promtool", tools::find("promtool")) else { return };
    let tests = checkout("tests/data/alerts-test.yaml");
    assert!(
        sh(&format!("{} test rules {}", promtool.display(), tests.display())).contains("SUCCESS")
    );
}
