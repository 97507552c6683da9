//! Reading YAML and JSON files.

use edge_kube_proxy::document::{Error, decode, to_json, to_mapping, to_mappings};
use serde_json::json;

#[test]
fn files_as_people_save_them_read_alike() {
    let clean = "a: 1\nb: [x, true]\n";
    let utf16: Vec<u8> =
        "\u{feff}".encode_utf16().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let utf16_big_endian: Vec<u8> = utf16.chunks(2).flat_map(|it| [it[1], it[0]]).collect();
    for bytes in [
        clean.as_bytes(),
        &utf16,
        &utf16_big_endian,
        b"---\n{a: 1, b: [x, true],}",
        b"\xef\xbb\xbfa: 1\r\nb:\r\n- x\r\n- True\r\n",
        b"# caf\xe9\n---\n<<: {a: 5, b: &b [x]}\na: 1\nb: [x, true]\nc: null\n---\n",
        b"{\n\t\"a\": 1, \"b\": [\"x\", true], \"c\": null\n}",
        b"a: 0\na: 1\nb: [x, true]",
    ] {
        let read = to_mapping(&decode(bytes));
        assert_eq!(read, Ok(json!({"a": 1, "b": ["x", true]})), "{}", bytes.escape_ascii());
    }
}

#[test]
fn files_joined_with_cat_may_each_have_a_byte_order_mark() {
    for joined in ["\u{feff}a: 1\n---\n\u{feff}b: 2\n", "\u{feff}---\na: 1\n\u{feff}---\nb: 2\n"] {
        let read = to_mappings(&decode(joined.as_bytes()));
        assert_eq!(read, Ok(vec![json!({"a": 1}), json!({"b": 2})]), "{joined:?}");
    }
}

#[test]
fn broken_json_is_refused_with_its_line() {
    for text in ["{\n// a note\n\"a\": 1}", "{\"a\": 1,\n}", "{\na: 1}"] {
        let error = to_mapping(text).unwrap_err().to_string();
        assert!(error.starts_with("not valid JSON") && error.contains("line 2"), "{error}");
    }
}

#[test]
fn a_no_break_space_is_refused_where_it_would_hide_a_field() {
    for text in ["spec:\n\u{a0}\u{a0}a: 1\n", "b: 1\nspec: {a:\u{a0}1}", "b: 1\na:\u{a0}1\nc: 2"] {
        let error = to_json(text).unwrap_err().to_string();
        assert!(error.contains("line 2 has a no-break space"), "{text:?}: {error}");
    }
    assert_eq!(to_mapping("# a\u{a0}b\na: 1\u{a0}m"), Ok(json!({"a": "1\u{a0}m"})));
}

#[test]
fn an_invalid_byte_is_refused_where_it_would_hide_a_field() {
    assert_eq!(to_json(&decode(b"spec:\n\xa0\xa0a: 1\n")), Err(Error::NotUtf8(2)));
}

#[test]
fn a_field_may_be_nested_to_any_depth() {
    let flow = "[{\"]\": ".repeat(50_000) + "1" + &"}]".repeat(50_000);
    let aliases: String =
        (1..300).map(|level| format!("a{level}: &a{level} [*a{}]\n", level - 1)).collect();
    for text in [
        format!("{{\"deep\": {flow}, \"b\": [2]}}"),
        format!("deep: {flow}\nb: [2]"),
        format!("deep:\n{}x\nb: [2]", "- ".repeat(100_000)),
        format!("a0: &a0 x\n{aliases}<<: {{deep: *a299, b: [2]}}"),
    ] {
        assert_eq!(to_mapping(&text).unwrap()["b"], json!([2]), "{}", &text[..20]);
    }
}

#[test]
fn hostile_documents_are_refused_by_cause() {
    assert!(matches!(to_json(&"- ".repeat(300_000)), Err(Error::Yaml(_))));
    assert!(matches!(to_json("kind: A\nkind: B\n"), Err(Error::RepeatedKey { line: 2, .. })));
    let mut bomb = "a0: &a0 [x]\n".to_owned();
    for level in 1..12 {
        bomb += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9));
    }
    assert!(to_json(&bomb).is_err());
}

#[test]
fn an_error_names_the_cause_and_shows_no_neighbouring_line() {
    let error = to_mapping("token: s3cret\nuser:\n\tname: x\n").unwrap_err().to_string();
    assert!(
        error.contains("tab") && error.contains("line 3") && !error.contains("s3cret"),
        "{error}"
    );
}
