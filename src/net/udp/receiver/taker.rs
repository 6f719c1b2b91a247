//! What a receiving call does with the datagrams that it finds.

use std::io;

use crate::error::{ErrorKind, Fixed};
use crate::net::udp::datagrams::Datagrams;
use crate::net::udp::inbox::Inbox;

const UNSENT: Fixed = Fixed {
    kind: ErrorKind::BatchNotEmpty,
    operation: "receive",
    reason: "the batch has replies that were not sent",
    remedy: "call `send_batch` or `clear` first",
};

/// What a receiving call does with datagrams: a closure on the inbox, or a batch.
pub(in crate::net) trait Taker {
    type Output;

    /// It gives something whenever the inbox [is ready](Inbox::is_ready).
    fn take(&mut self, inbox: &mut Inbox) -> io::Result<Option<Self::Output>>;

    /// Comes before each try.
    #[inline]
    fn prepare(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// The batch to lend datagrams to in place.
    #[inline]
    fn batch(&mut self) -> Option<&mut Datagrams> {
        None
    }

    /// The output, if that batch has any.
    #[inline]
    fn lent(&self) -> Option<Self::Output> {
        None
    }
}

impl<T, F: FnMut(&mut Inbox) -> io::Result<Option<T>>> Taker for F {
    type Output = T;

    #[inline(always)]
    fn take(&mut self, inbox: &mut Inbox) -> io::Result<Option<T>> {
        self(inbox)
    }
}

/// Fills a batch, and gives its length.
pub(in crate::net::udp) struct IntoBatch<'a>(pub(in crate::net::udp) &'a mut Datagrams);

impl Taker for IntoBatch<'_> {
    type Output = usize;

    #[inline]
    fn take(&mut self, inbox: &mut Inbox) -> io::Result<Option<usize>> {
        self.0.fill_from(inbox)?;
        Ok(self.lent())
    }

    #[inline]
    fn prepare(&mut self) -> io::Result<()> {
        if self.0.has_unsent() {
            return Err(UNSENT.error().into());
        }
        self.0.clear();
        Ok(())
    }

    #[inline]
    fn batch(&mut self) -> Option<&mut Datagrams> {
        Some(self.0)
    }

    #[inline]
    fn lent(&self) -> Option<usize> {
        Some(self.0.len()).filter(|&len| len > 0)
    }
}
