//! The layers of the source, and the promises that the compiler can check.

use std::fs;
use std::path::{Path, PathBuf};

const ARCHITECTURE: &str = "docs/internals/architecture.md";

fn rust_files(directory: &Path, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            rust_files(&path, found);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.push(path);
        }
    }
}

/// The modules in the architecture page's table of layers, each with its row. The highest is first.
fn layers() -> Vec<(String, usize)> {
    let page = fs::read_to_string(ARCHITECTURE).unwrap();
    let (_, section) = page.split_once("\n## Layers\n").unwrap();
    let section = section.split("\n## ").next().unwrap();
    let rows = section.lines().filter(|line| line.starts_with("| `"));
    let mut modules = Vec::new();
    for (row, line) in rows.enumerate() {
        let first_cell = line.split('|').nth(1).unwrap();
        for module in first_cell.split(',') {
            modules.push((module.trim().trim_matches('`').to_owned(), row));
        }
    }
    modules
}

/// The row of the innermost listed module that `path`, such as `ipc::channel::Peer`, lies in.
fn row_of(layers: &[(String, usize)], path: &str) -> usize {
    let mut outer = path;
    loop {
        if let Some((_, row)) = layers.iter().find(|(module, _)| module == outer) {
            return *row;
        }
        match outer.rsplit_once("::") {
            Some((parent, _)) => outer = parent,
            None => panic!("`{path}` is in no module of {ARCHITECTURE}"),
        }
    }
}

#[test]
fn no_module_uses_a_higher_layer() {
    let layers = layers();
    let mut files = Vec::new();
    rust_files(Path::new("src"), &mut files);
    assert!(files.len() > 100);
    for file in files {
        let module = file.strip_prefix("src").unwrap().with_extension("");
        if ["bin", "lib", "manual"].iter().any(|outside| module.starts_with(outside)) {
            continue;
        }
        let own_row = row_of(&layers, &module.to_str().unwrap().replace('/', "::"));
        let source = fs::read_to_string(&file).unwrap();
        // A unit test may use any layer, in a file of its own or at the foot of one.
        if module.ends_with("tests") {
            continue;
        }
        let code = source.split("#[cfg(test)]\nmod tests").next().unwrap();
        for line in code.lines() {
            // Links in comments may point anywhere, and `$crate` in a macro is the user's path.
            if line.trim_start().starts_with("//") || line.contains("$crate") {
                continue;
            }
            for rest in line.split("crate::").skip(1) {
                let is_in_path = |letter: char| letter.is_alphanumeric() || "_:".contains(letter);
                let used = rest.split(|letter| !is_in_path(letter)).next().unwrap();
                // An exported macro lives at the root.
                let is_macro = rest[used.len()..].starts_with('!');
                let is_allowed = is_macro || row_of(&layers, used) >= own_row;
                assert!(is_allowed, "{}: {line}", file.display());
            }
        }
    }
}

/// A private field can take these away unnoticed, and users rely on them.
#[test]
fn public_types_keep_their_auto_traits() {
    use xskit::{bind::*, device::*, error::Refused, filter::Classifier, program::*, umem::*, *};
    // Each type has the given trait, and those that all have.
    macro_rules! are {
        ($bounds:path: $($name:ty),+) => {{
            fn check<T: $bounds + Send + Unpin + std::fmt::Debug + 'static>() {}
            $(check::<$name>();)+
        }};
    }
    are!(Sync: Error, Refused<Frame>, Umem, Batch, Batch<MultiBuffer>, Frame);
    are!(Sync: FillQueue, CompQueue, RxQueue, TxQueue, Socket, Port, UnboundSocket, Membership);
    are!(Sync: Program, CustomProgram, SocketMap, DryRun, Classifier);
    are!(Sync: executor::Executor, Counters, dump::Listener, testing::MemoryKernel);
    #[cfg(feature = "tokio")]
    are!(Sync: tokio::AsyncSocket);
    #[cfg(feature = "net")]
    are!(Sync: net::UdpSocket, net::BlockingUdpSocket, net::LocalUdpSocket, net::Datagrams);
    #[cfg(feature = "smoltcp-0_14")]
    are!(Sync: net::smoltcp::PortDevice);
    are!(Clone: UmemBuilder, SocketOptions, Binding, PortBuilder, ProgramBuilder);
    are!(Sync: filter::AddressSet, filter::PortSet);
    are!(std::panic::RefUnwindSafe: Filter, Match, Classifier, Program);
    are!(Clone: Filter, Match, Device, executor::Handle, Counters);
}
