//! Finds each `cfg` that names a feature of a higher layer.

use super::source::{code, group_length};

/// Each feature, and the module that it switches on.
///
/// `testing` is not here: its in-memory kernel plays the kernel's side of the rings, and so needs
/// entry points in the lowest layers that no other build should have.
const FEATURES: [(&str, &str); 8] = [
    ("metrics-0_25", "metrics"),
    ("tracing", "trace"),
    ("route", "route"),
    ("udp", "net"),
    ("net", "net"),
    ("smoltcp-0_14", "net"),
    ("quinn-0_11", "net"),
    ("tokio", "tokio"),
];

/// `Stream` and `Sink` are implemented for the socket of every runtime, and the feature `tokio` is
/// what brings in the crates that define them.
const STREAM: (&str, &str) = ("async_socket", r#"cfg(feature="tokio")]modstream;"#);

/// The features that `text`, a file of `module`, names although they belong to a module that is
/// not below it. `row_of` numbers the layers from the top.
pub fn misplaced(module: &str, text: &str, row_of: impl Fn(&str) -> usize) -> Vec<&'static str> {
    let tokens = code(text);
    let mut found = Vec::new();
    for at in 0..tokens.len() {
        let condition = match &tokens[at..] {
            ["cfg" | "cfg_attr", "!", rest @ ..] | ["cfg" | "cfg_attr", rest @ ..] => {
                &rest[..group_length(rest)]
            }
            _ => continue,
        };
        if module == STREAM.0 && tokens[at..].concat().starts_with(STREAM.1) {
            continue;
        }
        for (feature, owner) in FEATURES {
            let is_named = condition.concat().contains(&format!("feature=\"{feature}\""));
            if is_named && module != owner && row_of(module) >= row_of(owner) {
                found.push(feature);
            }
        }
    }
    found
}

#[test]
fn a_feature_is_found_only_below_its_layer() {
    let layers = ["net", "tokio", "async_socket", "queue"];
    let row_of = |module: &str| layers.iter().position(|&layer| layer == module).unwrap();
    let stream = "#[cfg(feature = \"tokio\")]\nmod stream;";
    for (module, text, expected) in [
        ("queue", r#"#[cfg(feature = "net")] fn f() {}"#, &["net"][..]),
        ("queue", r#"fn f() -> bool { cfg!(feature = "quinn-0_11") }"#, &["quinn-0_11"]),
        ("tokio", r#"#![cfg_attr(not(feature = "smoltcp-0_14"), x)]"#, &["smoltcp-0_14"]),
        ("queue", "#[cfg(any(\nfeature = \"net\",\nfeature = \"tokio\"))]", &["net", "tokio"]),
        ("queue", stream, &["tokio"]),
        ("async_socket", r#"#[cfg(feature = "tokio")] mod other;"#, &["tokio"]),
        ("async_socket", stream, &[]),
        ("net", r#"#[cfg(all(feature = "net", feature = "tokio"))] fn f() {}"#, &[]),
        ("queue", r#"#[cfg(feature = "testing")] fn f() {} // cfg(feature = "net")"#, &[]),
    ] {
        assert_eq!(misplaced(module, text, row_of), expected, "{module}: {text}");
    }
}
