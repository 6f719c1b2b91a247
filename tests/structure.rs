//! The shape of the source: its layers, its imports and its words; and the promises that the
//! compiler can check.

mod structure {
    pub mod features;
    pub mod imports;
    pub mod source;
    pub mod words;
}

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use structure::{features, imports, words};

const ARCHITECTURE: &str = "docs/internals/architecture.md";

fn files(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(path) } else { vec![path] }).collect()
}

/// The text of each Rust file of the library and the tool, by its path.
fn sources() -> BTreeMap<String, String> {
    let paths = files("src").into_iter().map(|path| path.display().to_string());
    let read = |path: String| (path.clone(), fs::read_to_string(path).unwrap());
    let sources: BTreeMap<_, _> = paths.filter(|path| path.ends_with(".rs")).map(read).collect();
    assert!(sources.contains_key("src/lib.rs") && sources.contains_key("src/bin/xskit/main.rs"));
    sources
}

/// The top-level module that the file at `path` belongs to, if that is part of a layer.
fn module_of(path: &str) -> Option<&str> {
    path.split(['/', '.']).nth(1).filter(|module| !["bin", "lib", "manual"].contains(module))
}

/// Looks up a module's row in the architecture page's table of layers, where the highest is first.
fn layers() -> impl Fn(&str) -> usize {
    let page = fs::read_to_string(ARCHITECTURE).unwrap();
    move |module| {
        let mut rows = page.lines().filter_map(|line| line.strip_prefix("| `")?.split('|').next());
        let row = rows.position(|row| row.split('`').any(|name| name == module));
        row.unwrap_or_else(|| panic!("`{module}` is no module of {ARCHITECTURE}"))
    }
}

/// Fails with a list of what `check` finds, when given each file's path and text.
#[track_caller]
fn assert_none_found(check: impl Fn(&str, &str) -> Vec<&'static str>) {
    let mut report = String::new();
    for (path, text) in sources() {
        report.extend(check(&path, &text).iter().map(|found| format!("\n{path}: {found}")));
    }
    assert!(report.is_empty(), "{report}");
}

#[test]
fn no_files_import_each_other() {
    let circles = imports::circles(&sources());
    assert!(circles.is_empty(), "\n{}", circles.join("\n"));
}

#[test]
fn no_module_names_the_feature_of_a_higher_layer() {
    let row_of = layers();
    assert_none_found(|path, text| {
        module_of(path).map_or(Vec::new(), |module| features::misplaced(module, text, &row_of))
    });
}

#[test]
fn no_retired_word_is_used() {
    assert_none_found(|_, text| words::retired(text));
}

#[test]
fn no_comment_says_as_there() {
    assert_none_found(|_, text| Vec::from_iter(words::says_as_there(text).then_some("As there")));
}

#[test]
fn no_module_uses_a_higher_layer() {
    let row_of = layers();
    for (path, source) in sources() {
        let Some(module) = module_of(&path) else { continue };
        // Links in comments may point anywhere, and `$crate` in a macro is the user's path.
        for line in source
            .lines()
            .filter(|line| !line.trim_start().starts_with("//") && !line.contains("$crate"))
        {
            for rest in line.split("crate::").skip(1) {
                let used = rest
                    .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
                    .next()
                    .unwrap();
                // An exported macro lives at the root.
                let is_macro = rest[used.len()..].starts_with('!');
                assert!(is_macro || row_of(used) >= row_of(module), "{path}: {line}");
            }
        }
    }
}

/// A private field can take these away unnoticed, and users rely on them.
#[test]
fn public_types_keep_their_auto_traits() {
    use xskit::*;
    macro_rules! are {
        ($bounds:path: $($name:ty),+) => {{
            fn check<T: $bounds + Send + Unpin + std::fmt::Debug + 'static>() {}
            $(check::<$name>();)+
        }};
    }
    are!(Sync: Error, Refused<Frame>, Umem, Batch, Batch<MultiBuffer>, Frame, FillQueue, CompQueue, RxQueue, TxQueue);
    are!(Sync: Socket, Port, Program, CustomProgram, SocketMap, DryRun, UnboundSocket, Membership, executor::Executor, Counters, Classifier, dump::Listener);
    are!(Sync: tokio::AsyncSocket, net::UdpSocket, net::BlockingUdpSocket, net::LocalUdpSocket, net::Datagrams, testing::MemoryKernel, net::smoltcp::PortDevice);
    are!(Clone: UmemBuilder, SocketOptions, Binding, PortBuilder, ProgramBuilder, Filter, Match, Device, executor::Handle, Counters);
}
