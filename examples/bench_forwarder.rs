//! Measures an IP forwarder under criterion, in millions of packets a second for each core.
//!
//! Usage: `cargo run --release --features criterion-0_8,route --example bench_forwarder -- --bench`
//!
//! In a project of your own this file goes in `benches/`, where `cargo bench` passes that flag. It needs no
//! privileges, except for the last bench.

use xskit::filter::Prefix;
use xskit::packet::{self, ip::Editor};
use xskit::route::{Flow, RouteTable, Router};
use xskit::testing::bench::{self, Bench};
use xskit::testing::{Profile, Traffic};
use xskit::{Batch, Socket};

const LINK: u32 = 2;

/// The code under test: a router on one link.
fn forward(router: &mut Router, batch: &mut Batch, socket: &mut Socket) -> xskit::Result<()> {
    batch.retain_mut(|packet| {
        let Ok(mut editor) = Editor::new(packet) else { return false };
        let flow = Flow::to(editor.destination()).source(editor.source()).arrived_on(LINK);
        let Ok(route) = router.route(&flow) else { return false };
        if editor.ttl() <= 1 {
            return false;
        }
        editor.set_ttl(editor.ttl() - 1);
        packet::set_macs(packet, route.source_mac, route.next_hop_mac);
        true
    });
    socket.send_all(batch)
}

/// A route for each /24 of 10.0.0.0/8, through two gateways.
fn table() -> xskit::Result<RouteTable> {
    let gateways = [[192, 0, 2, 253], [192, 0, 2, 254]];
    let mut table = RouteTable::new()
        .link(LINK, [2, 0, 0, 0, 2, 1], 1500)
        .address(LINK, [192, 0, 2, 1], 24)
        .neighbour(LINK, gateways[0], [2, 0, 0, 0, 2, 253])
        .neighbour(LINK, gateways[1], [2, 0, 0, 0, 2, 254]);
    for network in 0..=u16::MAX {
        let [high, low] = network.to_be_bytes();
        let prefix = Prefix::new([10, high, low, 0].into(), 24)?;
        table = table.route(LINK, prefix, gateways[usize::from(low % 2)]);
    }
    Ok(table)
}

fn main() -> xskit::Result<()> {
    let mut router = table()?.router()?;
    let traffic =
        Traffic::builder().imix().destinations([10, 0, 0, 1]..=[10, 255, 255, 254]).build()?;
    let mlx5: Profile = "mlx5".parse()?;

    let mut criterion = bench::criterion();
    for bench in [Bench::in_memory(), Bench::on_profile(&mlx5), Bench::on_veth()] {
        let counts = bench
            .traffic(&traffic)
            .run(&mut criterion, "forward", |batch, socket| forward(&mut router, batch, socket));
        // Without its routes, the forwarder would drop every packet, and look the faster for it.
        if let Some(counts) = counts {
            assert_eq!(counts.tx_packets, counts.rx_packets);
        }
    }
    criterion.final_summary();
    Ok(())
}
