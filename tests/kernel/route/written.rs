//! A written table against a real host that has the same routes.

use std::net::IpAddr;

use fastrand::Rng;
use xskit::filter::Prefix;
use xskit::route::{Flow, RouteTable, Router};

use super::{batch, random_address, with_both_families};
use crate::net::sysctl;

#[test]
fn it_gives_the_routes_of_a_host_that_is_set_up_alike() {
    with_both_families(|rig| {
        let link = rig.near.device().unwrap().index();
        let mut table = RouteTable::new().link(link, rig.near.mac(), 1500);
        table = table.address(link, rig.near.ipv4(), 24).address(link, rig.near.ipv6(), 64);
        let mut rng = Rng::with_seed(1);
        let mut commands = Vec::new();
        let mut destinations = vec![rig.near.ipv4().into(), rig.near.ipv6().into()];
        for host in 10..50 {
            let is_ipv6 = host % 2 == 0;
            let gateway: IpAddr = if is_ipv6 {
                [0x2001, 2, 0, 0, 0, 0, 0, host].into()
            } else {
                [198, 18, 0, host as u8].into()
            };
            let mac = [2, 0, 0, 0, 3, host as u8];
            let bits = if is_ipv6 { rng.u8(31..=48) } else { rng.u8(15..=24) };
            let prefix = Prefix::new(random_address(&mut rng, is_ipv6), bits).unwrap();
            table = table.neighbour(link, gateway, mac).route(link, prefix, gateway);
            rig.near.set_neighbour(gateway, mac).unwrap();
            commands.push(format!("route replace {prefix} via {gateway}"));
            destinations.extend([gateway, prefix.address(), random_address(&mut rng, is_ipv6)]);
        }
        batch(commands);
        sysctl(&rig.near, "ipv4/conf/near0/forwarding", "1");
        sysctl(&rig.near, "ipv6/conf/all/forwarding", "1");

        let mut real = Router::new().unwrap();
        let mut written = table.router().unwrap();
        let mut routed = 0;
        for destination in destinations {
            let source: IpAddr =
                if destination.is_ipv6() { rig.far.ipv6().into() } else { rig.far.ipv4().into() };
            let own = Flow::to(destination);
            for flow in [own, own.source(source).arrived_on(link)] {
                assert_eq!(written.route(&flow), real.route(&flow), "{flow:?}");
                routed += usize::from(written.route(&flow).is_ok());
            }
        }
        assert!(routed >= 160, "{routed}");
    });
}
