//! Writing packets, file after file.

use std::time::Duration;
use std::{io, thread};

use super::arrival::now;
use super::encode::{Encoder, Summary};
use super::merge::Merge;
use super::rotation::Rotation;
use super::sink::Sink;
use crate::support::backlog::PAUSE;

pub struct Writer {
    encoder: Encoder,
    sink: Sink,
    rotation: Option<Rotation>,
    header: Vec<u8>,
    /// When this file was begun.
    start: Duration,
}

impl Writer {
    /// `encoder` holds a file's header.
    pub fn begin(
        mut encoder: Encoder,
        mut sink: Sink,
        rotation: Option<Rotation>,
    ) -> io::Result<Self> {
        let (header, start) = (encoder.drain(<[u8]>::to_vec), now());
        sink.begin(&header)?;
        Ok(Self { encoder, sink, rotation, header, start })
    }

    /// Runs until `packets` have ended.
    pub fn copy(&mut self, packets: &mut Merge) -> io::Result<()> {
        loop {
            while let Some((arrival, bytes)) = packets.pop() {
                if let Some(rotation) = &mut self.rotation
                    && rotation.is_due(self.sink.file_len(), bytes.len(), arrival.taken)
                {
                    self.rotate()?;
                }
                self.encoder.packet(arrival, bytes)?;
                self.encoder.drain(|record| self.sink.packet(record))?;
            }
            self.sink.flush()?;
            if packets.has_ended() {
                return Ok(());
            }
            thread::sleep(PAUSE);
        }
    }

    fn rotate(&mut self) -> io::Result<()> {
        let end = now();
        self.sink.flush()?;
        self.write_statistics(Summary { start: self.start, end, dropped: None })?;
        self.start = end;
        self.rotation
            .iter_mut()
            .try_for_each(|it| it.advance(|path| self.sink.move_to(path, &self.header)))
    }

    /// The last file has the summary of the whole run.
    pub fn end(mut self, summary: Summary) -> io::Result<()> {
        self.write_statistics(summary).and(self.sink.sync())
    }

    /// On a full disk it removes the last packets to make room, because a file without its drop count would
    /// look complete.
    fn write_statistics(&mut self, summary: Summary) -> io::Result<()> {
        let mut outcome = Ok(());
        loop {
            self.encoder.statistics(summary, self.sink.packets_in_file())?;
            let attempt = self.encoder.drain(|record| self.sink.write_whole(record));
            let is_last = attempt.is_ok() || !self.sink.remove_last_packet()?;
            outcome = outcome.and(attempt);
            if is_last {
                return outcome;
            }
        }
    }
}
