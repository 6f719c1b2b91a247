//! Taking packets from an interface: which of them, without cutting the host off, and with their tags.

use clap::Args;
use xskit::device::KeptTags;
use xskit::socket::Direction;
use xskit::umem::Framing;
use xskit::{Action, Device, Filter, Match, Port};

use super::args::FilterArgs;
use super::error::Result;
use super::host;
use super::report::{self, note};

const FILTER_HELP: &str = "What to take from the kernel, in tcpdump's syntax, such as 'udp dst port \
                           53' [default: all, but only on an interface that the host does not use]";

#[derive(Clone, Debug, Args)]
#[command(mut_arg("filter", |filter| filter.help(FILTER_HELP)))]
pub struct IntakeArgs {
    #[command(flatten)]
    filter: FilterArgs,
    /// Also take the host's SSH, ARP, neighbour discovery and DHCP where the filter matches them, which
    /// can cut the host off
    #[arg(long)]
    pub take_management: bool,
    /// Go ahead where xskit cannot keep VLAN tags from being stripped: the link has no VLANs, or you have
    /// switched stripping off yourself
    #[arg(long)]
    allow_stripped_tags: bool,
}

impl IntakeArgs {
    /// What the filter matches, or else everything.
    pub fn wanted(&self) -> Match {
        self.filter.expression().cloned().unwrap_or_else(Match::all)
    }

    /// Whether the filter has to look into packets.
    pub fn reads_headers(&self) -> bool {
        self.filter.expression().is_some_and(|expression| *expression != Match::all())
    }
}

/// An interface that is ready to have its packets taken. Keep it until the port has closed.
pub struct Intake {
    name: String,
    filter: Filter,
    /// How the host uses the interface, if its management traffic is left to the kernel for that.
    spared_for: Option<String>,
    /// What goes wrong if packets come without their VLAN tags, if anything does.
    harm_without_tags: Option<&'static str>,
    allows_stripped_tags: bool,
    /// An error says why packets may come without their VLAN tags.
    tags: xskit::Result<Vec<KeptTags>>,
}

impl Intake {
    /// Without a filter it takes everything. That is refused on an interface that the host uses, and
    /// there only `--filter all` takes what keeps the host reachable.
    ///
    /// A command that needs VLAN tags says why in `harm_without_tags`.
    pub fn prepare(
        args: &IntakeArgs,
        device: &Device,
        mut harm_without_tags: Option<&'static str>,
    ) -> Result<Self> {
        let name = device.name().to_owned();
        let expression = args.filter.expression();
        let mut filter = Filter::none();
        let mut spared_for = None;
        match (expression, host::use_of(device)?) {
            (None, Some(usage)) => {
                return Err(format!(
                    "{name} {usage}, and taking all of its traffic would cut the host off there; \
                     give `--filter 'udp dst port N'`, or `--filter all` if you mean it"
                )
                .into());
            }
            (Some(_), Some(usage)) if args.reads_headers() && !args.take_management => {
                filter = filter.rule(host::management()?, Action::Pass);
                spared_for = Some(usage);
            }
            _ => {}
        }
        if expression.is_some_and(Match::asks_for_vlan) {
            harm_without_tags = Some("the filter asks for a VLAN");
        }
        Ok(Self {
            name,
            filter: filter.rule(args.wanted(), Action::Socket),
            spared_for,
            harm_without_tags,
            allows_stripped_tags: args.allow_stripped_tags,
            tags: device.keep_vlan_tags().map(|kept| vec![kept]),
        })
    }

    pub fn filter(&self) -> Filter {
        self.filter.clone()
    }

    /// Finishes the set-up for `port`, which was opened with [`filter`](Self::filter). It fails if
    /// VLAN tags are needed and may be stripped.
    pub fn opened<D: Direction, F: Framing>(&mut self, port: &Port<D, F>) -> Result<()> {
        // Only now is it known whether a bond's members were bound, which do see tags.
        let mut bound: Vec<_> =
            port.sockets().iter().map(|socket| socket.info().interface()).collect();
        bound.dedup();
        if bound != [&self.name] {
            let keep_tags = |member| Device::query(member)?.keep_vlan_tags();
            self.tags = bound.into_iter().map(keep_tags).collect();
        }
        let Some(harm) = self.harm_without_tags else { return Ok(()) };
        let Some(error) = self.tag_error() else { return Ok(()) };
        Err(format!(
            "{harm}, but xskit {error}; once no tag can be stripped, or if the link has none, add \
             --allow-stripped-tags"
        )
        .into())
    }

    /// Why tags may be stripped, unless the user has allowed that.
    fn tag_error(&self) -> Option<&xskit::Error> {
        if self.allows_stripped_tags { None } else { self.tags.as_ref().err() }
    }

    pub fn announce<D: Direction, F: Framing>(&self, workload: &str, port: &Port<D, F>) {
        report::announce(workload, &self.name, port);
        if let Some(usage) = &self.spared_for {
            note(format_args!(
                "  {} {usage}, so the host's SSH, ARP, neighbour discovery and DHCP stay with the \
                 kernel; --take-management takes them too",
                self.name
            ));
        }
        if let Some(error) = self.tag_error() {
            note(format_args!("  packets may come without their tags, since xskit {error}"));
        }
    }
}
