//! Whether a capture takes its packets or copies them, and opening its port either way.

use xskit::socket::RecvOnly;
use xskit::{Action, Device, ErrorKind, Filter, Port};

use super::CaptureArgs;
use super::clock::Timestamps;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::host;
use crate::support::intake::Intake;
use crate::support::report::note;

/// Keep it until the port has closed.
pub enum Source {
    Taken(Intake),
    /// With the way in which the host uses the interface.
    Copied {
        usage: String,
    },
}

/// How the host uses `device`, if the capture is to copy its packets for that reason.
fn reason_to_copy(args: &CaptureArgs, device: &Device) -> Result<Option<String>> {
    if args.take || args.intake.take_management {
        return Ok(None);
    }
    let Some(usage) = host::use_of(device)? else { return Ok(None) };
    let flag = if args.port.queue.is_some() {
        "--queue"
    } else if args.port.modes.zero_copy {
        "--zero-copy"
    } else if args.timestamps == Timestamps::Nic {
        "--timestamps nic"
    } else {
        return Ok(Some(usage));
    };
    Err(format!(
        "{} {usage}, so its packets would be copied, and {flag} works only on packets that are taken \
         from the kernel; leave {flag} out, or add --take",
        device.name()
    )
    .into())
}

impl Source {
    pub fn prepare(args: &CaptureArgs, device: &Device) -> Result<Self> {
        if let Some(usage) = reason_to_copy(args, device)? {
            return Ok(Self::Copied { usage });
        }
        let harm_without_tags = Some("tagged packets would be recorded as untagged");
        Ok(Self::Taken(Intake::prepare(&args.intake, device, harm_without_tags)?))
    }

    pub fn is_copied(&self) -> bool {
        matches!(self, Self::Copied { .. })
    }

    /// Gives the port and the timestamps that it has. If `--timestamps auto` had to settle for those of a
    /// batch, the error says why.
    pub fn open<F: Framed>(
        &mut self,
        args: &CaptureArgs,
    ) -> Result<(Port<RecvOnly, F>, Timestamps, Option<xskit::Error>)> {
        let mut opened = self.open_with(args, args.timestamps);
        let mut timestamps = args.timestamps;
        let mut why_not_finer = None;
        if timestamps == Timestamps::Auto
            && opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported)
        {
            timestamps = Timestamps::Batch;
            why_not_finer = opened.err();
            opened = self.open_with(args, timestamps);
        }
        let port = match (self, opened) {
            (Self::Taken(intake), opened) => {
                let port = opened?;
                intake.opened(&port)?;
                port
            }
            (Self::Copied { .. }, Ok(port)) => port,
            (Self::Copied { usage }, Err(error)) => {
                let name = &args.port.interface;
                return Err(format!(
                    "{error}; {name} {usage}, so its packets are copied unless you add --take"
                )
                .into());
            }
        };
        Ok((port, timestamps, why_not_finer))
    }

    fn open_with<F: Framed>(
        &self,
        args: &CaptureArgs,
        timestamps: Timestamps,
    ) -> xskit::Result<Port<RecvOnly, F>> {
        let name = &args.port.interface;
        match self {
            Self::Taken(intake) => {
                let builder = args.port.builder(name, intake.filter());
                F::port(builder.hints(timestamps.hint())).open_receivers()
            }
            Self::Copied { .. } => {
                let filter = Filter::none().rule(args.intake.wanted(), Action::Socket);
                F::port(Port::builder(name, filter).hints(timestamps.hint())).open_copies()
            }
        }
    }

    pub fn announce<F: Framed>(&self, name: &str, port: &Port<RecvOnly, F>) {
        match self {
            Self::Taken(intake) => {
                intake.announce("capture", port);
                note(format_args!("  captured packets do not reach the kernel"));
            }
            Self::Copied { usage } => {
                note(format_args!("capture on {name}: copies of both directions"));
                note(format_args!("  {name} {usage}, so its packets stay with the kernel"));
            }
        }
    }
}
