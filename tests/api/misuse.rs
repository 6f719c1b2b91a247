//! Programs that must not compile. Beside each one in `compile_fail/` is what the compiler says.
//!
//! This calls rustc itself, since trybuild would compile every dependency a second time.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// The library's metadata, which is all that rustc needs to check a program.
fn library() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo.args(["check", "--lib", "--message-format=json"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>() {
        let message = message.unwrap();
        if message["target"]["name"] == "xskit"
            && let Some(file) = message["filenames"][0].as_str()
        {
            return file.into();
        }
    }
    panic!("cargo named no file for the library");
}

fn errors_of(program: &Path, library: &Path) -> String {
    let output = Command::new("rustc")
        .args(["--edition=2024", "--emit=metadata", "--cap-lints=allow", "--color=never"])
        .args(["--out-dir", env!("CARGO_TARGET_TMPDIR")])
        .arg(format!("--extern=xskit={}", library.display()))
        .arg(format!("-Ldependency={}", library.parent().unwrap().display()))
        .arg(program)
        .output()
        .unwrap();
    let messages = String::from_utf8(output.stderr).unwrap();
    let Some((errors, _)) = messages.split_once("\nerror: aborting") else {
        panic!("{} compiles: {messages}", program.display());
    };
    errors.to_owned()
}

#[test]
fn the_compiler_refuses_misuse() {
    let library = library();
    let files = fs::read_dir("tests/compile_fail").unwrap().map(|file| file.unwrap().path());
    let programs: Vec<_> = files.filter(|file| file.extension().unwrap() == "rs").collect();
    assert!(!programs.is_empty());
    for program in programs {
        let expected = fs::read_to_string(program.with_extension("stderr")).unwrap();
        let errors = errors_of(&program, &library);
        assert!(errors == expected, "{} now gives:\n{errors}", program.display());
    }
}
