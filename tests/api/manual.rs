//! The manual reads the same on a git host and in rustdoc, and all of its snippets are compiled.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const README: &str = "README.md";
const MODULE: &str = "src/manual/mod.rs";
const RUSTDOC_LINKS: &str = "src/manual/links.md";
const RUSTDOC_CHARTS: &str = "src/manual/charts.md";

fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn files(directory: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(path, extension));
        } else if path.extension() == Some(extension.as_ref()) {
            found.push(path);
        }
    }
    found
}

fn pages() -> Vec<PathBuf> {
    files("docs", "md")
}

fn pages_and_readme() -> Vec<PathBuf> {
    let mut all = pages();
    all.push(README.into());
    all
}

/// The text outside of code blocks.
fn prose(page: impl AsRef<Path>) -> String {
    read(page).split("```").step_by(2).collect()
}

/// What stands between each `open` and the next `close`.
fn between<'a>(text: &'a str, open: &'a str, close: char) -> impl Iterator<Item = &'a str> {
    text.split(open).skip(1).filter_map(move |rest| rest.split(close).next())
}

/// The `[label]: target` lines.
fn definitions(text: &str) -> BTreeMap<&str, &str> {
    let mut found = BTreeMap::new();
    for line in text.lines() {
        let Some(rest) = line.strip_prefix('[') else { continue };
        if let Some((label, target)) = rest.split_once("]: ") {
            found.insert(label, target);
        }
    }
    found
}

/// The file that a link on `page` leads to, from the crate's root, and its anchor if any.
fn resolve<'a>(page: &Path, link: &'a str) -> (PathBuf, Option<&'a str>) {
    let (file, anchor) = match link.split_once('#') {
        Some((file, anchor)) => (file, Some(anchor)),
        None => (link, None),
    };
    let target = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    let target = target.canonicalize().unwrap_or_else(|_| panic!("{}: {link}", page.display()));
    let root = fs::canonicalize(".").unwrap();
    (target.strip_prefix(root).unwrap().into(), anchor)
}

/// The anchor that git hosts and rustdoc give to a heading.
fn anchor_of(heading: &str) -> String {
    let kept =
        heading.replace(|letter: char| !letter.is_alphanumeric() && !" -_".contains(letter), "");
    kept.trim().to_lowercase().replace(' ', "-")
}

/// The module in which rustdoc shows `file`.
fn module_of(file: &Path) -> String {
    let name = file.to_str().unwrap();
    // A page is listed by its path within `docs/`, under its directory. Any other file is in `files`.
    let (group, listed_path) = match name.strip_prefix("docs/") {
        Some(page) => (page.split('/').next().unwrap().replace('-', "_"), page),
        None => ("files".to_owned(), name),
    };
    let end_of_entry = format!(" = \"{listed_path}\",");
    for line in read(MODULE).lines() {
        if let Some(item) = line.trim().strip_suffix(&end_of_entry) {
            return format!("crate::manual::{group}::{item}");
        }
    }
    panic!("{MODULE} lacks {name}");
}

#[test]
fn every_page_is_in_the_readme_and_in_rustdoc() {
    for page in pages() {
        let name = page.to_str().unwrap();
        assert!(read(README).contains(&format!("({name})")), "the README does not list {name}");
        let path = name.strip_prefix("docs/").unwrap().strip_suffix(".md").unwrap();
        let expected = format!("crate::manual::{}", path.replace('/', "::").replace('-', "_"));
        assert_eq!(module_of(&page), expected);
    }
}

#[test]
fn every_example_is_in_the_index_and_in_rustdoc() {
    let index = read("docs/start/examples.md");
    for example in files("examples", "rs") {
        let name = example.display();
        assert!(
            index.contains(&format!("][{name}]")),
            "the index of examples does not list {name}"
        );
        assert!(module_of(&example).starts_with("crate::manual::files::"));
    }
}

#[test]
fn every_link_leads_somewhere_on_a_git_host() {
    let mut all = pages_and_readme();
    all.extend(["CHANGELOG.md".into(), "CONTRIBUTING.md".into()]);
    for page in all {
        let text = prose(&page);
        let links = between(&text, "](", ')').chain(definitions(&text).into_values());
        for link in links.filter(|link| !link.starts_with("https://")) {
            if let (target, Some(anchor)) = resolve(&page, link) {
                let is_the_heading =
                    |line: &str| line.starts_with('#') && anchor_of(line) == anchor;
                assert!(prose(target).lines().any(is_the_heading), "{}: {link}", page.display());
            }
        }
    }
}

#[test]
fn pages_link_to_files_only_by_labels_that_they_define() {
    for page in pages() {
        let name = page.display();
        let text = prose(&page);
        for link in between(&text, "](", ')') {
            let works_in_rustdoc = link.starts_with('#') || link.starts_with("https://");
            assert!(works_in_rustdoc, "{name}: link to {link} by label; see {MODULE}");
        }
        let used: BTreeSet<_> = between(&text, "][", ']').collect();
        assert_eq!(used, definitions(&text).into_keys().collect(), "{name}: used and defined");
    }
}

#[test]
fn every_label_leads_to_the_same_place_in_rustdoc() {
    let links = read(RUSTDOC_LINKS);
    let in_rustdoc = definitions(&links);
    let mut unused = in_rustdoc.clone();
    for page in pages() {
        for (label, link) in definitions(&prose(&page)) {
            if link.ends_with(".svg") {
                continue;
            }
            let (file, anchor) = resolve(&page, link);
            let expected = match anchor {
                Some(anchor) => format!("{}#{anchor}", module_of(&file)),
                None => module_of(&file),
            };
            let line = format!("{RUSTDOC_LINKS} needs `[{label}]: {expected}`");
            assert_eq!(
                in_rustdoc.get(label),
                Some(&expected.as_str()),
                "{}: {line}",
                page.display()
            );
            unused.remove(label);
        }
    }
    assert!(unused.is_empty(), "no page uses these lines of {RUSTDOC_LINKS}: {unused:?}");
}

/// The text that a URL's percent-encoding stands for.
fn percent_decoded(encoded: &str) -> String {
    let mut pieces = encoded.split('%');
    let mut text = pieces.next().unwrap().to_owned();
    for piece in pieces {
        let (code, rest) = piece.split_at(2);
        text.push(u8::from_str_radix(code, 16).unwrap().into());
        text += rest;
    }
    text
}

#[test]
fn every_chart_is_shown_and_is_the_same_in_rustdoc() {
    let page = prose("docs/reference/performance.md");
    let embedded = read(RUSTDOC_CHARTS);
    let in_rustdoc = definitions(&embedded);
    let charts = files("docs", "svg");
    assert_eq!(in_rustdoc.len(), charts.len(), "scripts/bench rewrites {RUSTDOC_CHARTS}");
    for chart in charts {
        let name = chart.file_name().unwrap().to_str().unwrap();
        let shows_it = |line: &str| line.starts_with("![") && line.ends_with(&format!("][{name}]"));
        assert!(page.lines().any(shows_it), "the performance page does not show {name}");
        let encoded = in_rustdoc[name].strip_prefix("data:image/svg+xml,").unwrap();
        assert!(percent_decoded(encoded) == read(&chart), "{RUSTDOC_CHARTS} has an older {name}");
    }
}

/// A git host shows the lines that rustdoc hides, and highlights only blocks that name a language.
#[test]
fn every_snippet_is_compiled_and_hides_nothing() {
    for page in pages_and_readme() {
        for block in read(&page).split("```").skip(1).step_by(2) {
            let name = page.display();
            let (language, code) = block.split_once('\n').unwrap();
            let known = ["rust", "rust,no_run", "c", "ini", "sh", "text", "toml", "yaml"];
            assert!(known.contains(&language), "{name}: a block of `{language}`");
            let is_hidden = |line: &&str| line.trim() == "#" || line.trim().starts_with("# ");
            if language.starts_with("rust") {
                assert_eq!(code.lines().find(is_hidden), None, "{name}");
            }
        }
    }
}
