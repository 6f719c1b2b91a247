//! The program that packets enter: the one compiled for the filter if it can be had, or else the general one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libbpf_rs::libbpf_sys::bpf_insn;

use super::libbpf::has_capabilities;
use crate::device::Device;
use crate::error::Result;
use crate::ipc::channel::Announcement;
use crate::program::attach::{self, AttachMethod, AttachedMode, Attachment, Sharing, XdpLinks};
use crate::sys::bpf::{self, XdpOptions};
use crate::sys::bpf_program;
use crate::want::{Fallback, FallbackKind, Want};

/// Which program serves a filter. All but `Compiled` mean the general one, and say why.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum ProgramForm {
    Compiled,
    NoCapability,
    Refused,
    DriverResets,
    OtherNamespace,
    Chained,
}

impl ProgramForm {
    /// The fallback that says why the general program serves, if it does.
    pub(crate) fn fallback(self) -> Option<Fallback> {
        let reason = match self {
            Self::Compiled => return None,
            Self::NoCapability => {
                "the filter was changed without CAP_BPF and CAP_NET_ADMIN, so the slower general \
                 program serves it"
            }
            Self::Refused => {
                "the filter's own program is too large, or the kernel refused it, so the slower \
                 general program serves it"
            }
            Self::DriverResets => {
                "this driver may reset its queues for each new program, so the slower general \
                 program serves every filter"
            }
            Self::OtherNamespace => {
                "the filter was changed where the interface's name does not lead to it, as in \
                 another network namespace, so the slower general program serves it"
            }
            Self::Chained => "in libxdp's chain, the slower general program serves every filter",
        };
        Some(Fallback::new(FallbackKind::CompiledFilter, reason))
    }
}

/// Both forms of the bundled program, and what keeps the one in use on its interface. The UDP sockets'
/// program has only the general form.
#[derive(Debug)]
pub(in crate::program) struct EntryProgram {
    /// Loaded first and kept, since it serves any filter and switching to it takes no capability.
    general: OwnedFd,
    /// The program for the present filter, or why there is none.
    compiled: Result<OwnedFd, ProgramForm>,
    options: XdpOptions,
    /// `None` before the attach, and in a dry run.
    attachment: Option<Attachment>,
    announcement: Option<Announcement>,
}

impl EntryProgram {
    pub(super) fn new(general: OwnedFd, options: XdpOptions) -> Self {
        Self {
            general,
            compiled: Err(ProgramForm::Refused),
            options,
            attachment: None,
            announcement: None,
        }
    }

    /// The program in use.
    pub(in crate::program) fn program(&self) -> BorrowedFd<'_> {
        self.compiled.as_ref().unwrap_or(&self.general).as_fd()
    }

    pub(in crate::program) fn form(&self) -> ProgramForm {
        match self.compiled {
            Ok(_) => ProgramForm::Compiled,
            Err(form) => form,
        }
    }

    /// From now on, a change of program is made on `device` too.
    pub(in crate::program) fn attach(
        &mut self,
        device: &Device,
        native: Want,
        method: AttachMethod,
        sharing: &Sharing,
    ) -> Result<AttachedMode> {
        let (attachment, attached_mode) =
            Attachment::new(self.program(), self.options, device, native, method, sharing)?;
        self.attachment = Some(attachment);
        self.announcement = attach::announce(device);
        Ok(attached_mode)
    }

    pub(in crate::program) fn activate(&mut self) -> Result<()> {
        let Some(attachment) = &mut self.attachment else { return Ok(()) };
        let program = self.compiled.as_ref().unwrap_or(&self.general);
        attachment.activate(program.as_fd())
    }

    pub(in crate::program) fn links(&self) -> XdpLinks {
        self.attachment.as_ref().map(Attachment::links).unwrap_or_default()
    }

    /// Loads what `compile` gives and switches to it, or says why not and changes nothing.
    pub(in crate::program) fn switch_to_compiled(
        &mut self,
        compile: impl FnOnce() -> Option<Vec<bpf_insn>>,
        tables: BorrowedFd<'_>,
    ) -> Result<(), ProgramForm> {
        if !has_capabilities() {
            return Err(ProgramForm::NoCapability);
        }
        let instructions = compile().ok_or(ProgramForm::Refused)?;
        let program = bpf::load_xdp(c"xskit", &instructions, self.options)
            .map_err(|_| ProgramForm::Refused)?;
        // The program never reads `tables`, but another process finds the rules' actions there.
        let _ = bpf_program::bind_map(program.as_fd(), tables);
        self.replace_with(program.as_fd()).map_err(|_| ProgramForm::Refused)?;
        self.compiled = Ok(program);
        Ok(())
    }

    pub(in crate::program) fn switch_to_general(&mut self, why: ProgramForm) -> nix::Result<()> {
        if self.compiled.is_ok() {
            self.replace_with(self.general.as_fd())?;
        }
        self.compiled = Err(why);
        Ok(())
    }

    fn replace_with(&self, program: BorrowedFd<'_>) -> nix::Result<()> {
        match &self.attachment {
            Some(attachment) => attachment.replace(self.program(), program),
            None => Ok(()),
        }
    }
}
