//! The program that packets enter: the filter's own if it can be had, or else the general one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libbpf_rs::libbpf_sys::bpf_insn;
use nix::errno::Errno;

use super::form::Form;
use super::libbpf::check_capabilities;
use crate::sys::bpf::{self, XdpOptions};

#[derive(Debug)]
pub(super) struct Entry {
    /// Loaded first and kept, since it serves any filter and switching to it takes no capability.
    general: OwnedFd,
    compiled: Result<OwnedFd, Form>,
    options: XdpOptions,
    /// Closing it detaches the program.
    link: Option<OwnedFd>,
}

impl Entry {
    pub(super) fn new(general: OwnedFd, options: XdpOptions) -> Self {
        Self { general, compiled: Err(Form::Refused), options, link: None }
    }

    pub(super) fn program(&self) -> BorrowedFd<'_> {
        self.compiled.as_ref().unwrap_or(&self.general).as_fd()
    }

    pub(super) fn form(&self) -> Form {
        self.compiled.as_ref().err().copied().unwrap_or(Form::Compiled)
    }

    /// From now on, a change of program is made on this link too.
    pub(super) fn keep_link(&mut self, link: OwnedFd) {
        self.link = Some(link);
    }

    /// Loads what `compile` gives and switches to it, or says why not and changes nothing.
    pub(super) fn switch_to_compiled(
        &mut self,
        compile: impl FnOnce() -> Option<Vec<bpf_insn>>,
    ) -> Result<(), Form> {
        check_capabilities().map_err(|_| Form::NoCapability)?;
        let instructions = compile().ok_or(Form::Refused)?;
        let program = bpf::load_xdp(&instructions, self.options).map_err(|_| Form::Refused)?;
        self.update_link(program.as_fd()).map_err(|_| Form::Refused)?;
        self.compiled = Ok(program);
        Ok(())
    }

    pub(super) fn switch_to_general(&mut self, why: Form) -> nix::Result<()> {
        if self.compiled.is_ok() {
            self.update_link(self.general.as_fd())?;
        }
        self.compiled = Err(why);
        Ok(())
    }

    fn update_link(&self, program: BorrowedFd<'_>) -> nix::Result<()> {
        match self.link.as_ref().map(|link| bpf::update_link(link.as_fd(), program)) {
            // The interface is gone, and no packet meets either program.
            None | Some(Err(Errno::ENOLINK)) => Ok(()),
            Some(updated) => updated,
        }
    }
}
