//! Rule filters: in dry runs of the real programs, beside libpcap, and on live traffic.
//!
//! [`BothForms`] runs a packet through each implementation of a filter, and `packets` builds the packets.
//! `rules` and `bytes` test what each condition matches, `oracle` compares expressions with libpcap,
//! `forms` compares the compiled program with the general one, and `live` uses real interfaces. `sets` changes
//! a running filter's sets.

mod bytes;
mod forms;
mod live;
mod oracle;
mod packets;
mod rules;
mod sets;

use caps::Capability::{CAP_BPF, CAP_PERFMON, CAP_SYS_ADMIN};
use xskit::filter::{Classifier, Verdict};
use xskit::program::DryRun;
use xskit::{Action, ErrorKind, Fallback, FallbackKind, Filter, Match, Program, Result};

pub use self::packets::Sample;
#[cfg_attr(
    not(feature = "cli"),
    allow(unused_imports, reason = "the UDP socket's tests use it")
)]
pub use self::sets::map_on;
use crate::rig::skip;
use crate::startup::without;

pub fn is_compiled(fallbacks: &[Fallback]) -> bool {
    fallbacks.iter().all(|fallback| fallback.kind() != FallbackKind::CompiledFilter)
}

/// Has the general program serve `filter`.
pub fn set_general(program: &Program, filter: &Filter) {
    without(&[CAP_SYS_ADMIN, CAP_BPF], || program.set_filter(filter)).unwrap();
    assert!(!is_compiled(&program.fallbacks()));
}

/// A dry run of each form of the program, and the interpreter, which must agree on everything.
struct BothForms {
    compiled: DryRun,
    general: DryRun,
    classifier: Classifier,
}

impl BothForms {
    fn set_filter(&mut self, filter: &Filter) -> Result<()> {
        // The verifier is at its strictest without these.
        let compiled = without(&[CAP_SYS_ADMIN, CAP_PERFMON], || self.compiled.set_filter(filter));
        let general = without(&[CAP_SYS_ADMIN, CAP_BPF], || self.general.set_filter(filter));
        assert_eq!(compiled.is_ok(), general.is_ok());
        assert!(is_compiled(&self.compiled.fallbacks()), "{filter:?}");
        assert!(general.is_err() || !is_compiled(&self.general.fallbacks()));
        compiled?;
        self.classifier = Classifier::new(filter).unwrap();
        Ok(())
    }

    fn verdict(&mut self, packet: &[u8]) -> Result<Verdict> {
        let compiled = self.compiled.verdict(packet);
        let general = self.general.verdict(packet);
        assert_eq!(compiled.as_ref().ok(), general.as_ref().ok(), "{packet:02x?}");
        let verdict = compiled?;
        assert_eq!(verdict, self.classifier.verdict(packet), "{packet:02x?}");
        Ok(verdict)
    }
}

/// Runs `test` with the programs loaded, where that is allowed.
fn with_dry_run(test: impl FnOnce(&mut BothForms)) {
    let compiled = match DryRun::new(&Filter::none()) {
        Ok(dry_run) => dry_run,
        Err(error) => {
            let may_skip = std::env::var_os("XSKIT_REQUIRE_KERNEL").is_none();
            assert!(may_skip && error.kind() == ErrorKind::PermissionDenied, "{error}");
            skip("it needs root; scripts/test runs it");
            return;
        }
    };
    let general = DryRun::new(&Filter::none()).unwrap();
    let classifier = Classifier::new(&Filter::none()).unwrap();
    test(&mut BothForms { compiled, general, classifier });
}

/// A filter with a rule for each of `conditions`, which drops what matches.
fn dropping(conditions: impl IntoIterator<Item = Match>) -> Filter {
    let mut filter = Filter::none();
    for condition in conditions {
        filter = filter.rule(condition, Action::Drop);
    }
    filter
}

/// Which of `packets` match.
fn matches(dry_run: &mut BothForms, matching: Match, packets: &[Vec<u8>]) -> Vec<bool> {
    dry_run.set_filter(&Filter::none().rule(matching, Action::Socket)).unwrap();
    packets.iter().map(|packet| dry_run.verdict(packet).unwrap().rule.is_some()).collect()
}
