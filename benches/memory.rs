//! The library alone, on in-memory rings and behind each modelled driver. It needs no privileges.

mod common;

use xskit::packet::udp;
use xskit::testing::bench::{self, Bench};
use xskit::testing::{Profile, Traffic};

fn main() -> xskit::Result<()> {
    let mut criterion = bench::criterion();
    common::by_size_and_batch(&mut criterion, &Bench::in_memory())?;

    let clients = Traffic::builder().sources([10, 0, 0, 1]..=[10, 0, 255, 254]).build()?;
    Bench::in_memory().traffic(&clients).run(&mut criterion, "reflect", |batch, socket| {
        batch.retain_mut(|packet| udp::reflect(packet).is_ok());
        socket.send_all(batch)
    });

    for profile in Profile::ALL {
        Bench::on_profile(profile).run(&mut criterion, "l2fwd", common::l2fwd);
    }
    criterion.final_summary();
    Ok(())
}
