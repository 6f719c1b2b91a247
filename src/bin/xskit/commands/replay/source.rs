//! The thread that reads the files, as often as asked, and passes on what can be sent.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use super::frame::Framer;
use super::limits::Limits;
use super::origin::{Origin, Position, name_of};
use super::timeline::Stamp;
use crate::support::backlog::Producer;
use crate::support::error::{Error, Result};

/// Further packets that cannot be sent are only counted.
const MAX_COMPLAINTS: u64 = 10;

/// What the sender needs to know about a packet.
#[derive(Debug)]
pub struct PacketInfo {
    pub stamp: Stamp,
    /// Bytes of the files read so far, in all loops.
    pub position: u64,
}

pub struct Source {
    origins: Vec<Origin>,
    /// 0 is for ever.
    loops: u64,
    position: Position,
    framer: Framer,
}

impl Source {
    /// Checks the header of each file.
    pub fn open(paths: &[PathBuf], loops: u64, framer: Framer) -> Result<Self> {
        let position = Position::default();
        let open = |path: &PathBuf| -> Result<Origin> {
            let origin = Origin::open(path, &position)?;
            if origin.size().is_none() && loops != 1 {
                return Err("--loop cannot read a pipe twice; save it to a file first".into());
            }
            Ok(origin)
        };
        let named = |path: &PathBuf| open(path).map_err(|error| in_file(&name_of(path), error));
        let origins = paths.iter().map(named).collect::<Result<_>>()?;
        position.store(0, Ordering::Relaxed);
        Ok(Self { origins, loops, position, framer })
    }

    /// The last [`PacketInfo::position`], if that is known.
    pub fn total(&self) -> Option<u64> {
        let size: u64 = self.origins.iter().map(Origin::size).sum::<Option<_>>()?;
        size.checked_mul(self.loops).filter(|&total| total > 0)
    }

    /// Runs until the end, or until the sender has gone. `skipped` counts in the first loop alone.
    pub fn feed(
        mut self,
        limits: &Limits,
        mut backlog: Producer<PacketInfo>,
        skipped: &AtomicU64,
        complain: impl Fn(String),
    ) -> Result<()> {
        for round in 1.. {
            let mut has_any = false;
            for origin in &mut self.origins {
                let (name, mut starts_file) = (origin.name(), true);
                let mut reader =
                    origin.read(&self.position).map_err(|error| in_file(&name, error))?;
                while let Some(packet) = reader.next().map_err(|error| in_file(&name, error))? {
                    let frame = self.framer.frame(&packet, limits).unwrap_or_else(|objection| {
                        if round == 1 && skipped.fetch_add(1, Ordering::Relaxed) < MAX_COMPLAINTS {
                            complain(format!(
                                "{name}: skipping packet {}: {objection}",
                                packet.number
                            ));
                        }
                        None
                    });
                    let Some(frame) = frame else { continue };
                    if !backlog.wait_for_room(frame.len()) {
                        return Ok(());
                    }
                    let (stamp, position) = (
                        Stamp { time: packet.time, starts_file },
                        self.position.load(Ordering::Relaxed),
                    );
                    backlog.push(PacketInfo { stamp, position }, [frame], usize::MAX);
                    (has_any, starts_file) = (true, false);
                }
            }
            if !has_any || round == self.loops {
                break;
            }
        }
        Ok(())
    }
}

fn in_file(name: &str, error: impl Into<Error>) -> Error {
    format!("{name}: {}", error.into()).into()
}
