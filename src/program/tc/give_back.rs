//! The way from a port back into the kernel's stack.
//!
//! A packet is written to a tap. There tc's `mirred` turns it around, and `bpf/give_back.bpf.c` redirects it
//! to the ingress of the port's interface. Either step alone would get it there, and each has a fault that
//! the other mends. Only `mirred` marks the packet on every kernel so that a generic XDP program skips it.
//! Only the program has the kernel compare the packet's MAC address with that of the port's interface.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::AsFd;

use super::{NAME_PATTERN, find_program, write_words};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::program::load::libbpf::{Aligned, explain};
use crate::program::load::prepare;
use crate::sys::netlink::LinkChanges;
use crate::sys::tun;

const OPERATION: &str = "prepare to give packets back";
const PROGRAM: &str = "xskit_give_back";

static OBJECT: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/give_back.bpf.o")));

/// The tap, with its programs. The kernel removes them all when this is dropped or the process ends.
#[derive(Debug)]
pub(crate) struct GiveBack {
    tap: File,
    /// Whether packets of the port's interface may have checksums that their senders left for a NIC.
    pub(crate) has_unfinished_checksums: bool,
}

impl GiveBack {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Self::set_up(device).map_err(|error| error.on(device.name()))
    }

    fn set_up(device: &Device) -> Result<Self> {
        if !device.has_ethernet_header() {
            let reason = "the interface's packets have no Ethernet header";
            let remedy = "have the filter pass what the kernel is to get";
            return Err(Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy));
        }
        prepare()?;
        let load = || {
            let object = super::load(&OBJECT.0, &[PROGRAM], &[])?;
            write_words(&object, "target", &[device.index()])?;
            find_program(&object, PROGRAM)
        };
        let program = load().map_err(|error| explain(OPERATION, &error))?;

        let (tap, name) = tun::new_tap(NAME_PATTERN).map_err(|error| explain_tap(&error))?;
        let index = Device::query(&name)?.index();
        let failed = |error| Error::io(OPERATION, &error);
        let changes = LinkChanges::open().map_err(failed)?;
        changes.loop_into(index, program.as_fd()).map_err(|error| explain_tc(&error))?;
        let alias = format!("xskit: gives packets back to {}", device.name());
        changes.set_alias(index, &alias).map_err(failed)?;
        changes.set_up_silent(index).map_err(failed)?;
        // A virtual interface may be fed by a veth, whatever its own driver is.
        let has_unfinished_checksums =
            device.has_unfinished_checksums() || device.is_software() || !device.is_ethernet();
        Ok(Self { tap, has_unfinished_checksums })
    }

    /// Any thread may call this. The stack has had the packet when it returns.
    pub(crate) fn send(&self, pieces: &[IoSlice<'_>]) -> io::Result<()> {
        (&self.tap).write_vectored(pieces).map(drop)
    }
}

fn explain_tap(error: &io::Error) -> Error {
    if !matches!(
        error.raw_os_error(),
        Some(libc::ENOENT | libc::ENODEV | libc::EPERM | libc::EACCES)
    ) {
        return Error::io(OPERATION, error);
    }
    let file = tun::DEVICE_FILE;
    let kind = match error.kind() {
        io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
        _ => ErrorKind::Unsupported,
    };
    let remedy = format!(
        "run `modprobe tun`; give a container `--device {file}`, and a systemd unit \
         `DeviceAllow={file}` without `PrivateDevices=`"
    );
    Error::new(kind, OPERATION, format!("no tap can be made with {file}: {error}"), remedy)
}

fn explain_tc(error: &io::Error) -> Error {
    if !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EOPNOTSUPP)) {
        return Error::io(OPERATION, error);
    }
    let reason = "this kernel lacks a part of traffic control";
    let remedy = "run `modprobe -a sch_ingress cls_bpf act_mirred`";
    Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy)
}
