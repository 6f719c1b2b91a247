//! Whether a UDP socket on one port would have the fast path.

use std::net::Ipv6Addr;

use xskit::Device;
use xskit::net::{self, Obstacle};

use crate::support::error::Result;

#[derive(Debug)]
pub struct UdpPort {
    pub port: u16,
    pub obstacles: Vec<Obstacle>,
}

impl UdpPort {
    /// For a socket on every address of both IP versions.
    pub fn examine(device: &Device, port: u16) -> Result<Self> {
        let obstacles = net::obstacles(device.name(), (Ipv6Addr::UNSPECIFIED, port).into())?;
        Ok(Self { port, obstacles })
    }

    /// The commands of all obstacles, each once.
    pub fn commands(&self) -> Vec<&str> {
        let mut commands = Vec::new();
        for command in self.obstacles.iter().flat_map(|obstacle| &obstacle.commands) {
            if !commands.contains(&command.as_str()) {
                commands.push(command.as_str());
            }
        }
        commands
    }
}
