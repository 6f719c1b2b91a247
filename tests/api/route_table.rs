//! Routers of written tables. `tests/kernel/route/written.rs` compares one with the kernel.

use std::net::IpAddr;

use xskit::route::{Flow, NoRoute, RouteTable};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn host() -> RouteTable {
    RouteTable::new()
        .link(2, [2; 6], 1500)
        .address(2, ip("192.0.2.1"), 24)
        .neighbour(2, ip("192.0.2.7"), [7; 6])
        .neighbour(2, ip("192.0.2.8"), [8; 6])
}

#[test]
fn the_longest_and_then_the_last_route_wins() {
    let mut router = host()
        .route(2, "0.0.0.0/0".parse().unwrap(), ip("192.0.2.7"))
        .route(2, "10.0.0.0/8".parse().unwrap(), ip("192.0.2.7"))
        .route(2, "10.0.0.0/8".parse().unwrap(), ip("192.0.2.8"))
        .router()
        .unwrap();
    for (destination, expected) in [
        ("8.8.8.8", Ok([7; 6])),
        ("10.0.0.1", Ok([8; 6])),
        ("192.0.2.8", Ok([8; 6])),
        ("192.0.2.9", Err(NoRoute::Unresolved)),
        ("192.0.2.1", Err(NoRoute::Local)),
        ("224.0.0.1", Err(NoRoute::NeedsKernel)),
        ("2001:db8::1", Err(NoRoute::Unreachable)),
    ] {
        let flow = Flow::to(ip(destination)).arrived_on(2);
        assert_eq!(router.route(&flow).map(|route| route.next_hop_mac), expected, "{destination}");
    }
    router.refresh();
    assert!(router.fallbacks().is_empty());
}

#[test]
fn a_table_that_could_only_drop_is_refused() {
    let anywhere = "0.0.0.0/0".parse().unwrap();
    for (table, words) in [
        (host().route(3, anywhere, ip("192.0.2.7")), "no link 3"),
        (host().address(3, ip("10.0.0.1"), 8), "no link 3"),
        (host().neighbour(3, ip("10.0.0.1"), [1; 6]), "no link 3"),
        (host().link(0, [1; 6], 1500), "index 0"),
        (host().address(2, ip("10.0.0.1"), 33), "0 to 32"),
        (host().route(2, anywhere, ip("192.0.2.9")), "`neighbour`"),
        (host().route(2, "::/0".parse().unwrap(), ip("192.0.2.7")), "`address`"),
    ] {
        let message = table.router().unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}
