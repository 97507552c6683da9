//! Reading the objects of `--from-file`.

use edge_kube_proxy::api::file::Reader;
use edge_kube_proxy::api::stream;
use model::objects::Object;
use model::source::{Content, Item};

fn names(text: &str) -> Result<Vec<String>, String> {
    let mut reader = Reader::new("me");
    reader.add(text).map_err(|error| error.to_string())?;
    Ok(reader.finish().iter().map(|item| format!("{} {}", item.kind, item.name)).collect())
}

#[test]
fn documents_lists_and_typed_lists_read_alike() {
    for text in [
        "kind: Service\nmetadata: {name: a}\n---\nkind: Deployment\n---\nkind: Node\nmetadata: {name: other}",
        "kind: List\nitems:\n- {kind: Service, metadata: {name: a}}\nmetadata: {resourceVersion: ''}",
        "kind: LIST\nitems: [{kind: Service, metadata: {name: a}}]",
        r#"{"kind": "ServiceList", "items": [{"metadata": {"name": "a"}}]}"#,
        r#"[{"kind": "Service", "metadata": {"name": "a"}}, {"kind": "Service", "apiVersion": "x.dev/v1"}]"#,
    ] {
        assert_eq!(names(text).unwrap(), ["Service default/a"], "{text}");
    }
    for broken in ["kind: List\nitmes: []", "kind: Status\nmessage: forbidden", "kind: Ｎｏｄｅ"]
    {
        assert!(names(broken).is_err(), "{broken}");
    }
    assert!(names("kind: Service\n---\nhello").unwrap_err().starts_with("document 2: not a Kub"));
}

/// Reads a Service that has `filler` in a field that the proxy skips, and then a plain one.
fn read_with(prefix: &str, filler: &str) -> Item {
    let odd = format!(
        r#"{{"a": {filler}, "metadata": {{"name": "odd"}}, "spec": {{"clusterIP": "10.0.0.1"}}, "kind": "Service"}}"#
    );
    let good = r#"{"kind": "Service", "metadata": {"name": "good"}}"#;
    let mut reader = Reader::new("me");
    reader.add(&format!(r#"{prefix}{{"items": [{odd}, {good}], "kind": "List"}}"#)).unwrap();
    let [odd, good] = reader.finish().try_into().unwrap();
    assert_eq!((&*odd.name, &*good.name), ("default/odd", "default/good"));
    odd
}

#[test]
fn an_object_over_the_limit_is_skipped_by_name_wherever_its_kind_stands() {
    let odd = read_with("", &format!("\"{}\"", "x".repeat(stream::MAX_OBJECT_BYTES)));
    assert_eq!(odd.content, Content::Unreadable);
    assert!(odd.warning.unwrap().ends_with("16 MiB"));
}

#[test]
fn a_skipped_field_may_be_nested_to_any_depth() {
    for (prefix, depth) in [("", 1_000_000), ("# YAML\n", 100_000)] {
        let odd = read_with(prefix, &("[".repeat(depth) + &"]".repeat(depth)));
        assert!(matches!(odd.content, Content::Object(_)) && odd.warning.is_none());
    }
}

#[test]
fn a_whole_number_may_be_written_as_a_float() {
    let mut reader = Reader::new("me");
    let affinity =
        "sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 600.0}}";
    reader
        .add(&format!(
            "kind: Service\nmetadata: {{name: a}}\nspec: {{clusterIP: 10.0.0.1, {affinity}}}"
        ))
        .unwrap();
    let Content::Object(Object::Service(service)) = reader.finish().remove(0).content else {
        panic!("refused")
    };
    assert_eq!(service.affinity_seconds, Some(600));
}

#[test]
fn a_misspelt_kind_is_refused_and_a_foreign_one_skipped() {
    for (typo, meant) in [
        ("service", "Service"),
        ("Serivce", "Service"),
        ("Endpoint", "Endpoints"),
        ("EndpointSlices", "EndpointSlice"),
    ] {
        let error = names(&format!("kind: {typo}")).unwrap_err();
        assert!(error.ends_with(&format!("did you mean {meant}?")), "{error}");
    }
    for foreign in ["Pod", "Role", "ServiceAccount", "Secret", "CSINode"] {
        assert_eq!(names(&format!("kind: {foreign}")), Ok(vec![]));
    }
}

#[test]
fn a_port_name_that_no_endpoint_has_is_pointed_out() {
    let mut reader = Reader::new("me");
    let service = "kind: Service\nmetadata: {name: a}\nspec: {clusterIP: 10.0.0.1, ports: [{name: Http, port: 80}]}";
    reader.add(service).unwrap();
    reader
        .add("kind: Endpoints\nmetadata: {name: a}\nsubsets: [{ports: [{name: http, port: 80}]}]")
        .unwrap();
    assert_eq!(
        reader.finish()[0].warning.as_deref(),
        Some("none of its endpoints has a tcp port named \"Http\"")
    );
}

#[test]
fn endpoints_without_their_service_are_pointed_out() {
    for (namespace, expected) in
        [("shop", None), ("SHOP", Some("not used: there is no Service shop/a"))]
    {
        let mut reader = Reader::new("me");
        reader.add("kind: Endpoints\nmetadata: {name: a, namespace: shop}\nsubsets: [{}]").unwrap();
        reader
            .add(&format!("kind: Service\nmetadata: {{name: a, namespace: {namespace}}}"))
            .unwrap();
        assert_eq!(reader.finish()[1].warning.as_deref(), expected);
    }
}

#[test]
fn slices_beat_the_endpoints_of_the_same_service() {
    let endpoints =
        |name| format!("---\nkind: Endpoints\nmetadata: {{name: {name}}}\nsubsets: [{{}}]\n");
    let slice =
        "kind: EndpointSlice\nmetadata: {name: a, labels: {kubernetes.io/service-name: a}}\n";
    let read = names(&format!("{slice}{}{}", endpoints("a"), endpoints("b"))).unwrap();
    assert_eq!(read, ["EndpointSlice default/a", "EndpointSlice default/b (Endpoints)"]);
}

/// Each of these is as large as the limit allows, and makes the most of one kind of value.
#[test]
fn no_file_takes_over_256_mib_to_read_or_refuse() {
    const LIMIT: usize = 48 << 20;
    let fill = |head: &str, part: &str, tail: &str| {
        [head, &part.repeat((LIMIT - head.len() - tail.len()) / part.len()), tail]
            .concat()
            .into_bytes()
    };
    let numbered =
        |line: &dyn Fn(usize) -> String| String::from_iter((0..3_000_000).map(line)).into_bytes();
    let anchors = String::from_iter((0..60).map(|level| format!("&a{level} [")));
    let slice = r#"{"kind":"EndpointSlice","metadata":{"name":"a"},"endpoints":["#;
    let cases: [(&str, &dyn Fn() -> Vec<u8>); 12] = [
        ("expands to more", &|| {
            format!("a: {anchors}{}{}", "x".repeat(12 << 20), "]".repeat(60)).into()
        }),
        ("expands to more", &|| vec![0xff; LIMIT]),
        ("expands to more", &|| numbered(&|it| format!("k{it}: 1\n"))),
        ("expands to more", &|| numbered(&|it| format!("- &a{it} 1\n"))),
        ("expands to more", &|| fill("<<: [", "0,", "0]")),
        ("expands to more", &|| fill("a: \"", "\\0", "\"")),
        ("no `kind`", &|| format!("a: [[{}0]]", "1234567890,".repeat(3_500_000)).into()),
        ("100000 documents", &|| fill("", "{}", "")),
        ("100000 objects", &|| fill("[", r#"{"kind":"Service"},"#, "{}]")),
        ("400000 values", &|| format!("{slice}{}{{}}]}}", "{},".repeat(5_000_000)).into()),
        ("", &|| format!("{slice}{}{{}}]}}", "{},".repeat(399_000)).into()),
        ("", &|| fill(r#"{"kind":"Other","a":""#, "x", r#""}"#)),
    ];
    let path = format!("{}/huge.yaml", env!("CARGO_TARGET_TMPDIR"));
    for (index, (said, text)) in cases.into_iter().enumerate() {
        std::fs::write(&path, text()).unwrap();
        let mut command = std::process::Command::new("prlimit");
        command.arg(format!("--data={}", 256 << 20)).args([
            crate::BINARY,
            "render",
            "--from-file",
            &path,
        ]);
        let output = lab::process::run(&mut command);
        assert!(
            matches!(output.code, 0 | 2) && output.stderr.contains(said),
            "case {index}: {}",
            output.stderr
        );
    }
    std::fs::remove_file(&path).unwrap();
}
