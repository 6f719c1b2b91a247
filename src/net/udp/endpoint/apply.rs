//! Carrying an endpoint's state to the stacks' tables, the XDP programs and its sockets.

use std::mem;
use std::sync::Arc;

use super::{Endpoint, Phase, State};
use crate::diagnostics::trace;
use crate::error::{Error, Result};
use crate::host::policy::Cleared;
use crate::ipc::dump;
use crate::net::udp::OPERATION;
use crate::net::udp::admission::Clearance;
use crate::net::udp::demux::SteerBy;
use crate::net::udp::inbox::Limit;
use crate::net::udp::path::{Joined, Opened, Path};
use crate::net::udp::sender::SendSettings;
use crate::net::udp::settings::{Listening, Reuse};
use crate::net::udp::stack::{Member, QueueGroup, Stack};
use crate::program::BanList;

/// The socket that gets the datagrams of a queue. The queues of one that has closed go to the next.
fn owner_of(queue: usize, is_open: &[bool]) -> usize {
    (queue..queue + is_open.len())
        .map(|index| index % is_open.len())
        .find(|&index| is_open[index])
        .unwrap_or(0)
}

impl Endpoint {
    /// Puts the paths with these indices to use, or notes why not. `clearance` covers all that are then in use.
    /// If it `must`, it fails where a stack that is open cannot be joined.
    pub(super) fn join(
        &self,
        opened: impl Iterator<Item = (usize, Result<Opened>)>,
        clearance: Option<Clearance>,
        must: bool,
    ) -> Result<()> {
        // Loading a long ban list is too slow to be done under the lock.
        let mut ready = Vec::new();
        for (index, opened) in opened {
            let ban_list = opened.as_ref().ok().and_then(|opened| self.ban_list_on(&opened.stack));
            ready.push((index, opened, ban_list));
        }
        // These are dropped after the state is unlocked.
        let mut programs = Vec::new();
        let mut state = self.state();
        if !state.wants_queues() {
            return Ok(());
        }
        let State { paths, is_open, .. } = &mut *state;
        for (index, opened, ban_list) in ready.drain(..) {
            let path = &mut paths[index];
            if path.joined.is_some() {
                continue;
            }
            let is_open_here = opened.is_ok();
            match opened.and_then(|opened| self.prepare(path, opened, ban_list, is_open)) {
                Err(error) if must && is_open_here => return Err(error),
                Err(error) => programs.extend(path.fail(&error)),
                // The stack's program has the links now.
                Ok(()) => programs.push(path.take_program()),
            }
        }
        if clearance.is_some() {
            state.clearance = clearance;
        }
        // The host's default TTL may only now be known.
        if let Some(kernel) = state.kernel.as_ref().filter(|_| self.was_lent()) {
            let read = state.settings.read(kernel.first(), self.setters(&state));
            state.settings = read.map_err(|error| Error::io(OPERATION, &error))?;
        }
        self.watch_for_errors(&mut state);
        self.check_policy_quickly(&mut state);
        self.apply(&mut state);
        Ok(())
    }

    /// As for [`Joined::ban_list`].
    fn ban_list_on(&self, stack: &Stack) -> Option<Result<Arc<BanList>, String>> {
        let bans = self.config.bans.as_ref()?;
        let loaded = match &stack.program {
            Some(program) => program.ban_list(bans).map_err(|error| error.to_string()),
            None => Err("another loader's program chooses the packets".to_owned()),
        };
        Some(loaded)
    }

    /// Does what can fail of joining a stack.
    fn prepare(
        &self,
        path: &mut Path,
        Opened { stack, instead }: Opened,
        ban_list: Option<Result<Arc<BanList>, String>>,
        is_open: &[bool],
    ) -> Result<()> {
        let mut groups = Vec::new();
        for index in 0..is_open.len() {
            groups.push(self.group_for(&stack, index, is_open)?);
        }
        if self.config.is_dumpable
            && path.dump.as_ref().is_none_or(|&(known, _)| known != stack.index())
        {
            path.dump = Some((stack.index(), dump::Offer::new(&path.name, stack.index())?));
        }
        if let Some(Ok(list)) = &ban_list {
            for socket in &self.sockets {
                let mut known = socket.counts.ban_drops.lock();
                if !known.iter().any(|other| Arc::ptr_eq(other, &list.drops)) {
                    known.push(Arc::clone(&list.drops));
                }
            }
        }
        path.joined = Some(Joined { member: None, failure: None, ban_list, groups, stack });
        path.note = instead;
        path.is_awaited = false;
        Ok(())
    }

    fn group_for(
        &self,
        stack: &Stack,
        index: usize,
        is_open: &[bool],
    ) -> Result<Option<Arc<QueueGroup>>> {
        let mut queues: Vec<_> =
            (0..stack.queue_count()).filter(|&queue| owner_of(queue, is_open) == index).collect();
        // A socket that gets datagrams from another's queue reads that queue too, while the other is busy.
        if queues.is_empty() && self.demux.is_some() && is_open[index] {
            queues.push(index % stack.queue_count());
        }
        if queues.is_empty() {
            return Ok(None);
        }
        let group = stack.group(queues, self.config.delay)?;
        let mut known = self.sockets[index].counts.rings.lock();
        for counts in stack.counts_of(&group) {
            if !known.iter().any(|other| Arc::ptr_eq(other, &counts)) {
                known.push(counts);
            }
        }
        Ok(Some(group))
    }

    /// Gives the queues of a socket that has closed to another.
    pub(super) fn regroup(&self, state: &mut State) {
        for joined in state.paths.iter_mut().filter_map(|path| path.joined.as_mut()) {
            for (index, group) in joined.groups.iter_mut().enumerate() {
                // With no descriptors for a new group, the watchdog reads the further queues.
                if let Ok(new) = self.group_for(&joined.stack, index, &state.is_open) {
                    *group = new;
                }
            }
        }
    }

    /// Only a connected socket gets ICMP errors, unless someone has asked for them.
    pub(super) fn watch_for_errors(&self, state: &mut State) {
        if let Some(kernel) = &state.kernel
            && !state.hears_errors
            && (state.settings.listener.peer.is_some() || self.was_lent())
        {
            state.hears_errors = self.namespace.watchdog.watch_for_errors(kernel, self.key).is_ok();
        }
    }

    /// Checks settings that have changed against the host's policy. If that would take long, the socket goes
    /// through the kernel until the maintenance thread has done it.
    pub(super) fn check_policy_quickly(&self, state: &mut State) {
        let subject = state.settings.subject(self.config.bypasses_firewall);
        let (Some(clearance), Some(policies)) = (&mut state.clearance, self.namespace.policies())
        else {
            return;
        };
        let generation = policies.generation();
        match &mut clearance.checked {
            Some((_, checked)) if *checked == subject => {}
            // Connecting has narrowed the socket to one of the addresses that were cleared.
            Some((_, checked))
                if checked.address.is_unspecified()
                    && checked.mark == subject.mark
                    && !subject.address.is_unspecified()
                    && clearance.verdict.cleared.contains(subject.address) =>
            {
                *checked = subject;
            }
            _ => match clearance.view.check_quickly(&subject) {
                Some(verdict) => {
                    clearance.verdict = verdict;
                    clearance.checked = Some((generation, subject));
                }
                None => {
                    clearance.verdict.cleared = Cleared::Nothing;
                    clearance.checked = None;
                }
            },
        }
        if clearance.checked.as_ref().is_none_or(|&(known, _)| known != generation) {
            self.namespace.announce_news();
        }
    }

    pub(super) fn apply(&self, state: &mut State) {
        if let Some(Clearance { verdict, .. }) = &state.clearance {
            state.settings.listener.cleared = verdict.cleared.clone();
            state.settings.is_bypassing = verdict.is_bypassing;
        }
        // Another socket's reader may deliver as soon as the endpoint is in a stack's table.
        self.set_inbox_limits(state);
        let State { settings, paths, is_open, phase, .. } = state;
        let is_steered = settings.listener.may_be_fast() && matches!(phase, Phase::Serving);
        let listener = Some(&settings.listener).filter(|_| is_open.contains(&true));
        for path in paths.iter_mut() {
            self.update_member(path, listener, is_steered, is_open);
        }

        for (index, socket) in self.sockets.iter().enumerate() {
            let mut rings = Vec::new();
            let mut stacks = Vec::new();
            for path in paths.iter().filter(|_| is_open[index]) {
                let Some(Joined { member, groups, stack, .. }) = &path.joined else { continue };
                if settings.listener.may_be_fast() {
                    stacks.push((
                        stack.share(),
                        path.dump.as_ref().map(|(_, offer)| Arc::clone(offer.tap())),
                    ));
                }
                if let Some(group) = &groups[index]
                    && member.is_some()
                    && is_steered
                {
                    rings.push((stack.share(), Arc::clone(group)));
                }
            }
            let mut receiver = socket.receiver.lock();
            receiver.set_rings(rings, &socket.inbox);
            if let Some(kernel) = &mut receiver.kernel {
                kernel.fit_naps_to(settings.receive_buffer);
            }
            drop(receiver);
            // A connection moves between a runtime's threads, and its packets must stay in order.
            let is_quic = self.config.steer_by == SteerBy::QuicConnectionId;
            let own_queue = if self.sockets.len() > 1 || is_quic { Some(index) } else { None };
            *socket.sending.lock() = SendSettings::new(settings, stacks, own_queue, &socket.counts);
        }
        self.publish(state);
    }

    fn set_inbox_limits(&self, state: &State) {
        for (index, socket) in self.sockets.iter().enumerate() {
            let mut queues = 0;
            for joined in state.joined().filter(|_| state.is_open[index]) {
                queues += joined.groups[index].as_ref().map_or(0, |group| group.set.sockets.len());
            }
            // What is still in the rings of a stack that it has just left must fit too.
            if queues > 0 || self.demux.is_some() {
                socket.inbox.lock().limit = match self.config.queue_depth {
                    Some(depth) => Limit::Datagrams(queues.max(1).saturating_mul(depth as usize)),
                    None => Limit::Bytes(state.settings.receive_buffer as usize),
                };
            }
        }
    }

    /// With no `listener`, the endpoint leaves the table.
    fn update_member(
        &self,
        path: &mut Path,
        listener: Option<&Listening>,
        is_steered: bool,
        is_open: &[bool],
    ) {
        let Some(Joined { member, failure, ban_list, stack, .. }) = &mut path.joined else {
            return;
        };
        let new = listener.filter(|listener| [0, stack.index()].contains(&listener.device)).map(
            |listener| Member {
                listener: listener.clone(),
                is_steered,
                unfinished_checksums: self
                    .config
                    .unfinished_checksums
                    .unwrap_or_else(|| stack.device.has_unfinished_checksums()),
                sockets: (0..is_open.len())
                    .map(|queue| Arc::clone(&self.sockets[owner_of(queue, is_open)]))
                    .collect(),
                demux: self.demux.clone(),
                ban_list: ban_list.clone().and_then(Result::ok),
                tap: path.dump.as_ref().map(|(_, offer)| Arc::clone(offer.tap())),
            },
        );
        if let (Some(old), Some(new)) = (&member, &new)
            && (&old.listener, old.is_steered) == (&new.listener, new.is_steered)
            && old.sockets.iter().zip(&new.sockets).all(|(old, new)| Arc::ptr_eq(old, new))
            && failure.is_none()
        {
            return;
        }
        let mut _listing = None;
        if let Some(Member { listener, .. }) = &new {
            // Twins of a connected socket are rare, and many such may come, so those are left to the maintenance thread.
            let was_shared = member.as_ref().is_some_and(|old| old.listener.reuse != Reuse::None);
            if listener.reuse != Reuse::None && listener.peer.is_none() && !was_shared {
                let joining = (listener.inode, listener.local.port());
                _listing = Some(stack.find_strangers(&self.namespace, Some(joining)));
            }
        }
        let old = mem::replace(member, new.map(Arc::new));
        *failure =
            stack.replace(old.as_ref(), member.as_ref()).err().map(|error| error.to_string());
    }

    /// Tells a subscriber of the fallbacks that have changed. A stack tells of its own.
    pub(super) fn publish(&self, state: &mut State) {
        if trace::is_on() && state.wants_queues() {
            let now = state.own_fallbacks();
            trace::fallbacks(&self.config.interfaces[0], &state.told, &now);
            state.told = now;
        }
    }
}
