//! The program that packets enter: the filter's own if it can be had, or else the general one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libbpf_rs::libbpf_sys::bpf_insn;

use super::attach::{self, Placed};
use super::form::Form;
use super::hook::{Hook, Sharing, Way};
use super::libbpf::check_capabilities;
use super::links::Links;
use crate::channel::Announcement;
use crate::device::Device;
use crate::error::Result;
use crate::sys::bpf::{self, XdpOptions};
use crate::sys::bpf_program;
use crate::want::Want;

#[derive(Debug)]
pub(super) struct Entry {
    /// Loaded first and kept, since it serves any filter and switching to it takes no capability.
    general: OwnedFd,
    compiled: Result<OwnedFd, Form>,
    options: XdpOptions,
    hook: Option<Hook>,
    announcement: Option<Announcement>,
}

impl Entry {
    pub(super) fn new(general: OwnedFd, options: XdpOptions) -> Self {
        Self { general, compiled: Err(Form::Refused), options, hook: None, announcement: None }
    }

    pub(super) fn program(&self) -> BorrowedFd<'_> {
        self.compiled.as_ref().unwrap_or(&self.general).as_fd()
    }

    pub(super) fn form(&self) -> Form {
        self.compiled.as_ref().err().copied().unwrap_or(Form::Compiled)
    }

    /// From now on, a change of program is made on `device` too.
    pub(super) fn attach(
        &mut self,
        device: &Device,
        native: Want,
        how: (Way, &Sharing),
    ) -> Result<Placed> {
        let (hook, placed) = Hook::new((self.program(), self.options), device, native, how)?;
        (self.hook, self.announcement) = (Some(hook), attach::announce(device));
        Ok(placed)
    }

    pub(super) fn activate(&mut self) -> Result<()> {
        let program = self.compiled.as_ref().unwrap_or(&self.general).as_fd();
        self.hook.iter_mut().try_for_each(|hook| hook.activate(program))
    }

    pub(super) fn links(&self) -> Links {
        self.hook.iter().map(Hook::links).collect()
    }

    /// Loads what `compile` gives and switches to it, or says why not and changes nothing. `tables` is
    /// listed among its maps, for those who look from outside.
    pub(super) fn switch_to_compiled(
        &mut self,
        compile: impl FnOnce() -> Option<Vec<bpf_insn>>,
        tables: BorrowedFd<'_>,
    ) -> Result<(), Form> {
        check_capabilities().map_err(|_| Form::NoCapability)?;
        let instructions = compile().ok_or(Form::Refused)?;
        let program =
            bpf::load_xdp(c"xskit", &instructions, self.options).map_err(|_| Form::Refused)?;
        let _ = bpf_program::bind_map(program.as_fd(), tables);
        self.replace_with(program.as_fd()).map_err(|_| Form::Refused)?;
        self.compiled = Ok(program);
        Ok(())
    }

    pub(super) fn switch_to_general(&mut self, why: Form) -> nix::Result<()> {
        if self.compiled.is_ok() {
            self.replace_with(self.general.as_fd())?;
        }
        self.compiled = Err(why);
        Ok(())
    }

    fn replace_with(&self, program: BorrowedFd<'_>) -> nix::Result<()> {
        self.hook.iter().try_for_each(|hook| hook.replace(self.program(), program))
    }
}
