//! The NAT example, between real stacks:
//!
//! ```text
//! client ── lan: NAT :wan ──(MTU 1400)── router ──(MTU 1300)── server
//! 10.0.0.2  10.0.0.1  192.0.2.1      192.0.2.2  203.0.113.1  203.0.113.2
//! ```

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::process::Command;
use std::thread;

use xskit::Mode;
use xskit::testing::{Namespace, VethPair};

use super::{echo_by_tcp, has_private_interface, output_of, random_bytes};
use crate::examples::Example;
use crate::rig::{PATIENCE, Rig, scaled, skip, try_script, wait_until};

const SERVER: &str = "203.0.113.2";
const PUBLIC: [u8; 4] = [192, 0, 2, 1];

struct Network {
    client: Namespace,
    nat: Namespace,
    server: Namespace,
    /// The NAT's interface towards the client.
    inside: String,
    _router: Namespace,
}

/// No host knows a neighbour yet, and neither the router nor the server has a route to the client.
fn with_network(vlan: Option<u16>, test: impl FnOnce(&Rig, &Network)) {
    Rig::with_veth(VethPair::builder().ipv4(false).queues(2), Mode::Native, |rig| {
        let nat = rig.near.namespace();
        let link = |near, name, mtu| {
            let builder = VethPair::builder().near_end(near, name).ipv4(false).far_host(9);
            builder.mtu(mtu).queues(3).build().unwrap().far().namespace().clone()
        };
        let router = link(nat, "wan", 1400);
        let server = link(&router, "narrow", 1300);
        let client = rig.far.namespace();
        let (mut inside, mut of_client) = ("near0".to_owned(), "far0".to_owned());
        if let Some(id) = vlan {
            for (namespace, name) in [(nat, &mut inside), (client, &mut of_client)] {
                let script = format!("ip link add {name}.{id} link {name} up type vlan id {id}");
                if let Err(why) = try_script(namespace, &script) {
                    return skip(why);
                }
                *name = format!("{name}.{id}");
            }
        }
        let scripts = [
            (
                client,
                format!(
                    "ip address add 10.0.0.2/24 dev {of_client}; ip route add default via 10.0.0.1"
                ),
            ),
            (
                nat,
                format!(
                    "echo 0 > /proc/sys/net/ipv4/ip_forward; ip address add 10.0.0.1/24 dev {inside}
                     ip address add 192.0.2.1/24 dev wan; ip route add 203.0.113.0/24 via 192.0.2.2"
                ),
            ),
            (
                &router,
                "echo 1 > /proc/sys/net/ipv4/ip_forward; ip address add 192.0.2.2/24 dev far0
                 ip address add 203.0.113.1/24 dev narrow"
                    .to_owned(),
            ),
            // Its own MTU would otherwise keep the client's segments short, with no need for ICMP.
            (
                &server,
                format!(
                    "ip address add {SERVER}/24 dev far0; ip route add 192.0.2.0/24 via 203.0.113.1 advmss 1460"
                ),
            ),
        ];
        for (namespace, script) in scripts {
            try_script(namespace, &script).unwrap();
        }
        let (client, nat) = (client.clone(), nat.clone());
        test(rig, &Network { client, nat, server, inside, _router: router });
    });
}

impl Network {
    fn start_nat(&self) -> Option<Example> {
        let mut nat = Example::spawn("nat", [self.inside.as_str(), "wan"])?;
        let message = nat.next_message();
        assert!(message.contains("now appear as 192.0.2.1"), "{message}");
        Some(nat)
    }

    /// Runs shell commands on the client, and checks that they print `words` in this order.
    #[track_caller]
    fn assert_prints(&self, script: &str, words: &[&str]) {
        let output = output_of(&self.client, script);
        let mut rest = output.as_str();
        for word in words {
            rest = rest
                .split_once(word)
                .unwrap_or_else(|| panic!("{script}: no {word} in {output}"))
                .1;
        }
    }

    /// The client's counter of this name in `/proc/net/netstat`.
    fn tcp_counter(&self, name: &str) -> u64 {
        let table = output_of(&self.client, "grep ^TcpExt /proc/net/netstat");
        let (names, values) = table.split_once('\n').unwrap();
        let mut counters = names.split(' ').zip(values.split(' '));
        counters.find(|(found, _)| *found == name).unwrap().1.trim().parse().unwrap()
    }
}

fn server_address(port: u16) -> SocketAddr {
    SocketAddr::new(SERVER.parse().unwrap(), port)
}

#[test]
fn a_cold_connection_loses_no_packet_and_finds_both_narrow_links() {
    for vlan in [None, Some(7)] {
        with_network(vlan, |_, network| {
            let Some(_nat) = network.start_nat() else { return };
            // The client keeps what it has learnt, so that the NAT need not be told the client's MAC address.
            network.assert_prints("ping -c 1 -W 30 10.0.0.1", &["1 received"]);
            try_script(&network.nat, "ip neighbour flush all").unwrap();
            let bytes = random_bytes(scaled(4_000_000) as usize);
            let seen = echo_by_tcp(&network.client, &network.server, server_address(0), &bytes);
            assert!(seen.ip() == std::net::IpAddr::from(PUBLIC) && seen.port() >= 61_000, "{seen}");
            assert_eq!(network.tcp_counter("TCPSynRetrans"), 0);
            network.assert_prints(&format!("ip route get {SERVER}"), &["mtu 1300"]);
        });
    }
}

#[test]
fn ping_and_traceroute_see_each_hop_and_each_mtu() {
    with_network(None, |_, network| {
        let Some(_nat) = network.start_nat() else { return };
        let ping = |more: &str| format!("ping -n -c 1 -W 30 {more} {SERVER}");
        network.assert_prints(&ping(""), &["ttl=62", "1 received"]);
        // Both directions have fragments, and the NAT has to cut the client's again.
        network.assert_prints(&ping("-M dont -s 4000"), &["4008 bytes from", "1 received"]);
        network.assert_prints(&ping("-M do -s 1450"), &["From 10.0.0.1", "mtu = 1400"]);
        network.assert_prints(&ping("-M do -s 1350"), &["From 192.0.2.2", "mtu = 1300"]);
        network
            .assert_prints("ping -n -c 1 -W 30 100.64.0.1", &["From 10.0.0.1", "Net Unreachable"]);
        for method in ["--udp", "--icmp", "--tcp"] {
            let traceroute = format!("traceroute.db -n -q 1 -N 1 -w 30,0,0 {method} {SERVER}");
            network.assert_prints(&traceroute, &["1  10.0.0.1", "2  192.0.2.2", "3  203.0.113.2"]);
        }
    });
}

#[test]
fn curl_and_iperf3_work() {
    with_network(None, |_, network| {
        let Some(_nat) = network.start_nat() else { return };
        let listener =
            network.server.run(|| TcpListener::bind(server_address(80))).unwrap().unwrap();
        let web_server = thread::spawn(move || {
            let (mut stream, peer) = listener.accept().unwrap();
            assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
            write!(stream, "HTTP/1.0 200 OK\r\n\r\n{}you are {}", " ".repeat(200_000), peer.ip())
                .unwrap();
        });
        network.assert_prints(
            &format!("curl -sS -m 60 --noproxy '*' http://{SERVER}/"),
            &["you are 192.0.2.1"],
        );
        web_server.join().unwrap();

        let mut command = Command::new("iperf3");
        let _iperf_server =
            network.server.run(|| Example::of(command.args(["-s", "-B", SERVER]))).unwrap();
        let run = |more: &str| {
            let line = format!("iperf3 -c {SERVER} -J {more}");
            let mut report = serde_json::Value::Null;
            wait_until("the server is ready", || {
                report = serde_json::from_str(&output_of(&network.client, &line)).unwrap();
                report["error"].is_null()
            });
            report["end"].take()
        };
        for more in ["-n 4M -P 4", "-n 4M -R"] {
            assert!(run(more)["sum_received"]["bytes"].as_u64().unwrap() > 0);
        }
        for more in ["-u -k 100 -b 1M -l 1000", "-u -k 100 -b 1M -l 1000 -R"] {
            let sum = &run(more)["sum"];
            assert!(sum["packets"].as_u64().unwrap() >= 99 && sum["lost_packets"] == 0, "{sum}");
        }
    });
}

#[test]
fn the_host_keeps_its_own_traffic_and_forwards_nothing_once_the_nat_is_killed() {
    with_network(None, |rig, network| {
        let Some(nat) = network.start_nat() else { return };
        echo_by_tcp(&network.nat, &network.server, server_address(0), b"the host's own");
        echo_by_tcp(
            &network.server,
            &network.nat,
            (PUBLIC, 65_000).into(),
            b"a port that nobody has mapped",
        );
        let pings = output_of(&network.server, "ping -c 1 -W 30 -s 3000 192.0.2.1");
        assert!(pings.contains("1 received"), "{pings}");
        assert!(
            output_of(&network.nat, &format!("ping -c 1 -W 30 {SERVER}")).contains("1 received")
        );

        let bind = |namespace: &Namespace, address| {
            namespace.run(|| UdpSocket::bind(address)).unwrap().unwrap()
        };
        let server = bind(&network.server, server_address(7));
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        let client = bind(&network.client, ([0; 4], 0).into());
        let mut buffer = [0; 16];
        client.send_to(b"translated", server_address(7)).unwrap();
        assert_eq!(server.recv_from(&mut buffer).unwrap().1.ip(), std::net::IpAddr::from(PUBLIC));

        drop(nat);
        rig.await_no_program();
        wait_until("the taps are gone", || !has_private_interface(rig));
        client.send_to(b"untranslated", server_address(7)).unwrap();
        network.assert_prints("ping -c 1 -W 30 10.0.0.1", &["1 received"]);
        bind(&network.nat, ([0; 4], 0).into()).send_to(b"the host's", server_address(7)).unwrap();
        let len = server.recv(&mut buffer).unwrap();
        assert_eq!(&buffer[..len], b"the host's");
    });
}
