//! `xskit probe --udp-port`, whose rules must give the port its fast path.

use xskit::Mode;

use super::{await_fast, bind, configure, nft_chain, with_programs};
use crate::probe::probe;
use crate::rig::Rig;
use crate::tool::xskit;

fn assert_its_commands_help(rig: &Rig) {
    let socket = bind(rig);
    let report = probe("-i near0 --udp-port 7777");
    let udp = &report["interfaces"][0]["udp"];
    assert!(udp["port"] == 7777 && udp["fast_path"] == false, "{udp:#}");
    assert_eq!(socket.mode(), Mode::Kernel);

    let text = xskit("probe -i near0 --udp-port 7777").output().unwrap().stdout;
    let text = String::from_utf8(text).unwrap();
    assert!(text.contains(udp["obstacles"][0]["reason"].as_str().unwrap()), "{text}");
    for command in udp["commands"].as_array().unwrap() {
        assert!(text.contains(command.as_str().unwrap()), "{text}");
        configure(rig, command.as_str().unwrap());
    }
    await_fast(rig, &socket);
    drop(socket);
    rig.await_no_program();
    assert_eq!(probe("-i near0 --udp-port 7777")["interfaces"][0]["udp"]["fast_path"], true);
    assert_eq!(probe("-i near0 --udp-port 7778")["interfaces"][0]["udp"]["fast_path"], false);
}

#[test]
fn the_commands_for_nftables_help() {
    with_programs(&["nft"], |rig| {
        let stateful = "policy drop; ct state invalid drop; ct state established,related accept";
        configure(rig, &nft_chain("inet", "input", stateful));
        configure(rig, &nft_chain("inet", "output", "policy drop"));
        configure(rig, &nft_chain("ip6", "prerouting", "ip6 saddr fc00::/7 drop"));
        configure(
            rig,
            &nft_chain("netdev", "ingress device near0 priority 0", "ip saddr 10.0.0.1 drop"),
        );
        configure(
            rig,
            "nft 'table ip n { chain c { type nat hook postrouting priority 0; masquerade; }; }'",
        );
        assert_its_commands_help(rig);
    });
}

#[test]
fn it_finds_the_cgroup_where_ip_netns_exec_has_hidden_the_mount() {
    with_programs(&["unshare"], |rig| {
        let hidden = "umount -l /sys && mount -t sysfs none /sys";
        let probe = format!("{} probe -i near0 --udp-port 7777", env!("CARGO_BIN_EXE_xskit"));
        configure(
            rig,
            &format!(
                "unshare -m --propagation private sh -c '{hidden} && {probe}' | grep -q 'would have the fast path'"
            ),
        );
    });
}

#[test]
fn the_commands_for_iptables_help_and_leave_its_tables_readable() {
    with_programs(&["iptables-nft", "iptables-legacy"], |rig| {
        for tool in ["iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"] {
            configure(rig, &format!("{tool} -w -A INPUT -m conntrack --ctstate RELATED -j ACCEPT"));
            configure(rig, &format!("{tool} -w -P INPUT DROP; {tool} -w -P OUTPUT DROP"));
        }
        assert_its_commands_help(rig);
        configure(rig, "iptables-nft -S | grep -q 'dport 7777'");
    });
}
