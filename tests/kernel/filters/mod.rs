//! Rule filters: in dry runs of the real programs, beside libpcap, and on live traffic.

mod bytes;
mod forms;
mod live;
mod oracle;
mod packets;
mod rules;

use caps::Capability::{CAP_BPF, CAP_PERFMON, CAP_SYS_ADMIN};
use xskit::{
    Classifier, DryRun, ErrorKind, Fallback, FallbackKind, Filter, Match, Program, Result, Verdict,
};

pub use self::packets::Sample;
use crate::rig::skip;
use crate::startup::without;

pub fn is_compiled(fallbacks: &[Fallback]) -> bool {
    fallbacks.iter().all(|fallback| fallback.kind() != FallbackKind::CompiledFilter)
}

/// Has the general program serve `filter`.
pub fn set_general(program: &Program, filter: &Filter) {
    without(&[CAP_SYS_ADMIN, CAP_BPF], || program.set_filter(filter)).unwrap();
    assert!(!is_compiled(program.fallbacks()));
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
        assert!(is_compiled(self.compiled.fallbacks()), "{filter:?}");
        assert!(general.is_err() || !is_compiled(self.general.fallbacks()));
        compiled.map(|()| self.classifier = Classifier::new(filter).unwrap())
    }

    fn verdict(&mut self, packet: &[u8]) -> Result<Verdict> {
        let compiled = self.compiled.verdict(packet);
        assert_eq!(
            compiled.as_ref().ok(),
            self.general.verdict(packet).as_ref().ok(),
            "{packet:02x?}"
        );
        compiled.inspect(|verdict| {
            assert_eq!(*verdict, self.classifier.verdict(packet), "{packet:02x?}")
        })
    }
}

/// Runs `test` with the programs loaded, where that is allowed.
fn with_dry_run(test: impl FnOnce(&mut BothForms)) {
    match [(); 2].map(|()| DryRun::new(&Filter::none())) {
        [Ok(compiled), Ok(general)] => test(&mut BothForms {
            compiled,
            general,
            classifier: Classifier::new(&Filter::none()).unwrap(),
        }),
        [Err(error), _] | [_, Err(error)] => {
            let may_skip = std::env::var_os("XSKIT_REQUIRE_KERNEL").is_none();
            assert!(may_skip && error.kind() == ErrorKind::PermissionDenied, "{error}");
            skip("it needs root; scripts/test runs it");
        }
    }
}

/// Which of `packets` match.
fn matches(dry_run: &mut BothForms, matching: Match, packets: &[Vec<u8>]) -> Vec<bool> {
    dry_run.set_filter(&Filter::none().rule(matching, xskit::Action::Socket)).unwrap();
    packets.iter().map(|packet| dry_run.verdict(packet).unwrap().rule.is_some()).collect()
}
