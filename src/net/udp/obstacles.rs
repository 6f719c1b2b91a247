//! What keeps a UDP socket off its fast path, before any is bound.

use std::io;
use std::net::SocketAddr;

use super::settings::Settings;
use super::stack::{host_obstacle, offload_obstacle};
use super::{generic_mode, path};
use crate::host::policy::{Obstacle, Policies};
use crate::host::route::RouteReader;
use crate::program::tag_function;

/// What would keep a socket with the default settings off its fast path on `interface`, if it were bound to
/// `address` now. `[::]` stands for every address of both IP versions.
///
/// It binds nothing, and does not say whether the interface can be opened. Without `CAP_NET_ADMIN` the
/// rules cannot be read, which is an obstacle itself.
///
/// # Errors
///
/// If there is no such interface, or the process is out of descriptors or threads.
///
/// # Examples
///
/// ```no_run
/// for obstacle in xskit::net::obstacles("eth0", "[::]:7777".parse()?)? {
///     eprintln!("{obstacle}");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn obstacles(interface: &str, address: SocketAddr) -> io::Result<Vec<Obstacle>> {
    let device = path::find(interface)?;
    if !device.is_ethernet() {
        let reason = format!("{} is not an Ethernet interface", device.name());
        let remedy = "name the NIC; datagrams on other interfaces are delivered too";
        return Ok(vec![Obstacle::new(reason, remedy.to_owned())]);
    }
    let policy = Policies::new()?.view(None, &[device.index()])?;
    let subject = Settings::new(address, address.port()).subject(false);
    let mut obstacles = policy.check(&subject).obstacles.to_vec();
    obstacles.extend(host_obstacle(&RouteReader::new()?.tables(), device.index()));
    if generic_mode::would_lose_gro(&device)
        && let Err(error) = generic_mode::check_has_native(&device)
    {
        obstacles.push(Obstacle::new(error.reason().to_owned(), error.remedy().to_owned()));
    }
    let mut receiving = device.bindable_members()?;
    if receiving.is_empty() {
        receiving.push(device);
    }
    // A native program asks the driver for a stripped tag, where it can.
    receiving.retain(|device| tag_function(device).is_none());
    obstacles.extend(offload_obstacle(&receiving));
    Ok(obstacles)
}
