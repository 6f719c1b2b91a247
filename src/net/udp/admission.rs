//! All that can take time in a bind: finding the stacks, and checking the host's policy.

use std::io;
use std::net::UdpSocket;

use rustix::net::netdevice::name_to_index;

use super::OPERATION;
use super::config::UdpConfig;
use super::kernel::Kernel;
use super::namespace::{Lease, Namespace, Needs};
use super::path::{self, Opened};
use super::settings::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::host::policy::{CheckedSocket, PolicyVerdict, PolicyView};
use crate::ipc::take_over::OldProcess;
use crate::program::XdpLinks;
use crate::want::Want;

#[derive(Debug)]
pub(super) struct Admission {
    pub(super) namespace: Lease<Namespace>,
    /// For each interface that is to have a fast path. The bind goes on despite these errors.
    pub(super) opened: Vec<Result<Opened>>,
    /// Present if any is open.
    pub(super) clearance: Option<Clearance>,
}

/// What the host's policy means for an endpoint.
#[derive(Debug)]
pub(super) struct Clearance {
    pub(super) view: PolicyView,
    /// That of the policy when it was checked, and what it was checked for. `None` while the verdict is a stand-in.
    pub(super) checked: Option<(u64, CheckedSocket)>,
    pub(super) verdict: PolicyVerdict,
}

/// The socket whose cgroup counts, unless that is the calling thread's.
pub(super) fn made_elsewhere(kernel: &Kernel) -> Option<&UdpSocket> {
    if kernel.is_made_here { None } else { Some(kernel.first()) }
}

impl Clearance {
    /// As [`read`](Self::read), in microseconds, if the policy is known.
    pub(super) fn at_once(
        namespace: &Namespace,
        made_elsewhere: Option<&UdpSocket>,
        interfaces: &[u32],
        subject: CheckedSocket,
    ) -> Option<Self> {
        let policies = namespace.policies()?;
        let generation = policies.generation();
        let view = policies.view_quickly(made_elsewhere, interfaces)?;
        let verdict = view.check_quickly(&subject)?;
        Some(Self { view, checked: Some((generation, subject)), verdict })
    }

    /// For a socket with a fast path on `interfaces`. It may take a second.
    pub(super) fn read(
        namespace: &Namespace,
        made_elsewhere: Option<&UdpSocket>,
        interfaces: &[u32],
        subject: CheckedSocket,
    ) -> Result<Self> {
        let failed = |error| Error::io(OPERATION, &error);
        let policies = namespace.start_reading_policies().map_err(failed)?;
        let earlier = policies.generation();
        let view = policies.view(made_elsewhere, interfaces).map_err(failed)?;
        let generation = policies.generation();
        // This may have taken an announcement that the maintenance thread would have heard.
        if generation != earlier {
            namespace.announce_news();
        }
        Ok(Self { verdict: view.check(&subject), view, checked: Some((generation, subject)) })
    }
}

impl Admission {
    /// In microseconds, if every interface is open and the policy is known.
    pub(super) fn at_once(
        kernel: &Kernel,
        config: &UdpConfig,
        settings: &Settings,
    ) -> Option<Self> {
        let namespace = Namespace::find(kernel)?;
        if !namespace.is_maintained_for(config.needs()) {
            return None;
        }
        let address = settings.listener.local.ip().to_canonical();
        let mut opened = Vec::new();
        let mut interfaces = Vec::new();
        for name in config.fast_interfaces() {
            let index = name_to_index(kernel.first(), name).ok()?;
            let stack = namespace.join_stack(index, config)?;
            if !address.is_unspecified() && !stack.knows(address) {
                return None;
            }
            interfaces.push(index);
            opened.push(Ok(Opened { stack, instead: None }));
        }
        let mut clearance = None;
        if !interfaces.is_empty() {
            let subject = settings.subject(config.bypasses_firewall);
            let found =
                Clearance::at_once(&namespace, made_elsewhere(kernel), &interfaces, subject)?;
            if config.fast_path == Some(Want::Required) && found.verdict.obstacles.first().is_some()
            {
                return None;
            }
            clearance = Some(found);
        }
        Some(Self { namespace, opened, clearance })
    }

    /// It may take seconds. `old` is the process to take over from, and `inherited` has the links of its programs.
    pub(super) fn new(
        kernel: &Kernel,
        config: &UdpConfig,
        settings: &Settings,
        old: Option<&OldProcess>,
        inherited: &XdpLinks,
    ) -> io::Result<Self> {
        let namespace = Namespace::find_or_start(kernel)?;
        // This comes first, since the thread looks at a stack as soon as that is open.
        namespace.share().maintain_for(config.needs())?;
        let subject = settings.subject(config.bypasses_firewall);
        let read_policy = |interfaces: &[u32]| {
            Clearance::read(&namespace, made_elsewhere(kernel), interfaces, subject.clone())
        };
        if config.fast_path == Some(Want::Required) {
            // No interface is opened in vain.
            for name in &config.interfaces {
                let verdict = read_policy(&[path::find(name)?.index()])?.verdict;
                if let Some(obstacle) = verdict.obstacles.first().cloned() {
                    let error = Error::new(
                        ErrorKind::Unsupported,
                        OPERATION,
                        obstacle.reason,
                        obstacle.remedy,
                    );
                    return Err(error.on(name).into());
                }
            }
        }
        let kept = old.map_or(Ok(Vec::new()), OldProcess::release)?;
        let mut opened = Vec::new();
        for name in config.fast_interfaces() {
            if let Some(old) = old
                && let Ok(device) = path::find(name)
                && kept.contains(&device.index())
            {
                let reason = format!("process {} has other sockets there", old.process());
                let error = Error::new(ErrorKind::Busy, OPERATION, reason, "take those over too");
                opened.push(Err(error.on(device.name())));
                continue;
            }
            match path::open(&namespace, name, config, inherited) {
                Err(error) if !config.tolerates(&error, old.is_some()) => return Err(error.into()),
                result => opened.push(result),
            }
        }
        let interfaces: Vec<_> =
            opened.iter().flatten().map(|opened| opened.stack.index()).collect();
        let mut clearance = None;
        if !interfaces.is_empty() {
            match read_policy(&interfaces) {
                Ok(read) => clearance = Some(read),
                Err(error) if config.only_prefers_fast_path() => {
                    let copy = || {
                        Error::new(
                            error.kind(),
                            OPERATION,
                            error.reason().to_owned(),
                            error.remedy().to_owned(),
                        )
                    };
                    opened.fill_with(|| Err(copy()));
                }
                Err(error) => return Err(error.into()),
            }
        }
        if opened.iter().any(Result::is_err)
            || (clearance.is_some() && !namespace.can_maintain_maps())
        {
            namespace.share().maintain_for(Needs::OpenInterfaces)?;
        }
        Ok(Self { namespace, opened, clearance })
    }
}
