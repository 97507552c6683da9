//! Splitting the API server's replies into objects.

use std::io::{self, BufReader, Read};

use edge_kube_proxy::api::stream::{MAX_OBJECT_BYTES, Splitter};

fn items(input: impl Read, chunk: usize) -> Result<Vec<String>, String> {
    let mut items = Vec::new();
    let result = Splitter::new(BufReader::with_capacity(chunk, input)).list(&mut |raw| {
        items.push(
            raw.exceeded_limit.map_or(String::from_utf8_lossy(raw.json).into(), String::from),
        );
        Ok(())
    });
    result.map(|_| items).map_err(|error| error.to_string())
}

const LIST: &str =
    r#" {"kind":"L", "items" : [ {"a":"}\"\\"} , {"b":[{},1]},null ],"metadata":{}}"#;

#[test]
fn items_are_the_same_however_the_bytes_arrive() {
    for chunk in 1..LIST.len() {
        assert_eq!(
            items(LIST.as_bytes(), chunk).unwrap(),
            [r#"{"a":"}\"\\"}"#, r#"{"b":[{},1]}"#, "null"]
        );
    }
}

#[test]
fn no_prefix_of_a_list_passes_for_a_list() {
    for length in 0..LIST.len() {
        assert!(items(&LIST.as_bytes()[..length], 8).is_err(), "{length}");
    }
    for other in ["{}", "<html>", r#"{"kind":"Status"}"#, r#"{"items":5}"#, r#"{"items":[,]}"#] {
        assert!(items(other.as_bytes(), 8).is_err(), "{other}");
    }
}

#[test]
fn an_object_over_a_limit_is_skipped_and_an_endless_one_refused() {
    let (deep, large) = ("[".repeat(99_999) + &"]".repeat(99_999), "x".repeat(MAX_OBJECT_BYTES));
    let list = format!(r#"{{"items":[{deep},"{large}",1]}}"#);
    let expected = [&deep, "larger than the limit of 16 MiB", "1"];
    assert_eq!(items(list.as_bytes(), 4096).unwrap(), expected);
    let endless = br#"{"items":[{"a":""#.chain(io::repeat(b'x'));
    assert!(items(endless, 65536).unwrap_err().contains("does not end"));
}
