//! The example DNS server on either socket, asked by `dig` and `dnsperf`.

use std::process::Command;

use xskit::Mode;

use crate::examples::Example;
use crate::rig::{Rig, skip};

#[test]
fn the_example_answers_alike_on_either_socket() {
    Rig::with(Mode::Native, |rig| {
        if ["dig", "dnsperf"].iter().any(|tool| Command::new(tool).arg("-h").output().is_err()) {
            return skip("it needs dig and dnsperf");
        }
        let ask = |line: String| {
            let mut words = line.split(' ');
            let output = || Command::new(words.next().unwrap()).args(words).output().unwrap();
            String::from_utf8_lossy(&rig.far.namespace().run(output).unwrap().stdout).into_owned()
        };
        let zone = "examples/dns_server/example.zone";
        let queries = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&queries, "www.example.com A\nnone.example.com A\n").unwrap();
        for (interface, words) in [(None, "tokio's socket"), (Some("near0"), "native mode")] {
            let arguments = [zone, "0.0.0.0:53"].into_iter().chain(interface);
            let Some(mut server) = Example::spawn("dns_server", arguments) else { return };
            assert!(server.next_message().contains(words));
            let own = rig.near.ipv4();
            assert_eq!(
                ask(format!("dig +short +timeout=30 @{own} www.example.com AAAA")),
                "2001:db8::80\n"
            );
            let report =
                ask(format!("dnsperf -s {own} -d {} -c 4 -n 500 -t 30", queries.path().display()));
            assert!(report.contains("NOERROR 500 (50.00%), NXDOMAIN 500 (50.00%)"), "{report}");
        }
    });
}
