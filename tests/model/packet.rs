//! What the model expects of one packet.

use xskit::{ErrorKind, Packet};

use crate::program::Edit;

#[derive(Clone, Debug)]
pub struct Expected {
    pub frame: usize,
    /// Where in the frame it starts.
    pub offset: usize,
    pub bytes: Vec<u8>,
}

/// Makes contents that tell packets apart.
#[derive(Default)]
pub struct Tags(u32);

impl Tags {
    pub fn fresh(&mut self, len: usize) -> Vec<u8> {
        self.0 += 1;
        let mut bytes = self.0.wrapping_mul(0x9e37_79b1).to_le_bytes().repeat(len.div_ceil(4));
        bytes.truncate(len);
        bytes
    }
}

impl Expected {
    /// Gives the packet new contents, which spoils any other packet that shares its memory.
    pub fn retag(&mut self, packet: &mut [u8], tags: &mut Tags) {
        self.bytes = tags.fresh(self.bytes.len());
        packet.copy_from_slice(&self.bytes);
    }

    /// Makes `edit` to both the model and `packet`, which must refuse just what does not fit.
    pub fn edit(&mut self, packet: &mut Packet, edit: Edit, frame_size: usize, tags: &mut Tags) {
        let len = self.bytes.len();
        let room = frame_size - self.offset;
        assert_eq!((packet.headroom(), packet.tailroom()), (self.offset, room - len));
        let accepted = |result: xskit::Result<()>, fits: bool| {
            let refusal = if fits { None } else { Some(ErrorKind::InvalidLength) };
            assert_eq!(result.err().map(|error| error.kind()), refusal, "{edit:?}");
            fits
        };
        match edit {
            Edit::GrowFront(count) => {
                if accepted(packet.grow_front(count).map(drop), count <= self.offset) {
                    self.offset -= count;
                    self.bytes = [&vec![0; count][..], &self.bytes].concat();
                }
            }
            Edit::ShrinkFront(count) => {
                if accepted(packet.shrink_front(count), count < len) {
                    self.offset += count;
                    self.bytes.drain(..count);
                }
            }
            Edit::Resize(new_len) => {
                if accepted(packet.resize(new_len), (1..=room).contains(&new_len)) {
                    self.bytes.resize(new_len, 0);
                }
            }
            Edit::Extend(count) => {
                let added = tags.fresh(count);
                if accepted(packet.extend_from_slice(&added), len + count <= room) {
                    self.bytes.extend(added);
                }
            }
            Edit::WholeFrame => {
                self.edit(packet, Edit::GrowFront(self.offset), frame_size, tags);
                self.edit(packet, Edit::Resize(frame_size), frame_size, tags);
            }
            Edit::LastByte => {
                self.edit(packet, Edit::Resize(room), frame_size, tags);
                self.edit(packet, Edit::ShrinkFront(room - 1), frame_size, tags);
            }
        }
        assert!(packet[..] == self.bytes, "wrong bytes after {edit:?}");
        self.retag(packet, tags);
    }
}
