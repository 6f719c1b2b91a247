//! Trying the kernel's optional features on a private veth pair.

use std::time::Duration;
use std::{panic, thread};

use xskit::executor::{Executor, Wait, sleep};
use xskit::socket::Direction;
use xskit::testing::VethPair;
use xskit::umem::{Hint, UmemBuilder};
use xskit::{Binding, Fallback, FallbackKind, Filter, Program, Socket, SocketOptions, Umem, Want};

use super::answer::{Availability, FeatureList};

/// Tries one feature on an interface and a queue. Each trial has a queue of its own, because a
/// queue stays busy for a while after its socket has closed.
type FeatureTest = fn(&str, u32) -> xskit::Result<Availability>;

const TESTS: [(&str, FeatureTest); 8] = [
    ("multi_buffer", multi_buffer),
    ("busy_polling", accepts_busy_polling),
    ("tx_budget", |name, queue| send_with(name, queue, SocketOptions::new().tx_budget(64))),
    ("tx_metadata", |name, queue| {
        send_with(name, queue, SocketOptions::new().checksum_offload(Want::Required))
    }),
    ("rx_metadata", |name, _| attach_with(name, Hint::Headers)),
    ("rx_hash", |name, _| attach_with(name, Hint::Hash)),
    ("rx_timestamp", |name, _| attach_with(name, Hint::Timestamp)),
    ("rx_vlan", |name, _| attach_with(name, Hint::Vlan)),
];

pub fn features() -> std::io::Result<FeatureList> {
    // On a thread of its own: in a user namespace, one that enters the pair's network namespace
    // may not be allowed to return.
    let thread = thread::Builder::new().spawn(try_on_private_pair)?;
    match thread.join() {
        Ok(Ok(answers)) => Ok(answers),
        Ok(Err(error)) => {
            let reason = format!("there is no private veth pair to try them on: {error}");
            Ok(TESTS.map(|(name, _)| (name, Availability::unknown(&reason))).into())
        }
        Err(payload) => panic::resume_unwind(payload),
    }
}

fn try_on_private_pair() -> xskit::Result<FeatureList> {
    let veth = VethPair::builder().ipv4(false).queues(TESTS.len() as u32).build()?;
    veth.near().namespace().run(|| {
        let mut answers = FeatureList::new();
        for (queue, (name, test)) in (0..).zip(TESTS) {
            let answer =
                test(veth.near().name(), queue).unwrap_or_else(|error| Availability::of(&error));
            answers.push((name, answer));
        }
        answers
    })
}

/// Fits the smallest usual memlock limit.
fn small_umem() -> UmemBuilder {
    Umem::builder().frames(8)
}

fn multi_buffer(name: &str, queue: u32) -> xskit::Result<Availability> {
    let umem = small_umem().build_multi_buffer()?;
    Binding::new(name, queue).rx(&umem)?;
    Ok(Availability::Yes)
}

fn send_with(name: &str, queue: u32, options: SocketOptions) -> xskit::Result<Availability> {
    let umem = small_umem().tx_metadata(true).build()?;
    Binding::new(name, queue).options(options).tx(&umem)?;
    Ok(Availability::Yes)
}

fn attach_with(name: &str, hint: Hint) -> xskit::Result<Availability> {
    Program::builder(Filter::none()).hints([hint]).attach(name)?;
    Ok(Availability::Yes)
}

/// Whether the kernel accepts the socket options. Whether they then take effect is up to the driver.
fn accepts_busy_polling(name: &str, queue: u32) -> xskit::Result<Availability> {
    let umem = small_umem().build()?;
    let socket = Socket::receiver(Binding::new(name, queue).rx(&umem)?)?;
    match busy_poll([socket], Duration::ZERO)? {
        // The pair has no traffic, and so no NAPI id.
        Some(fallback) if fallback.kind() == FallbackKind::NapiId => Ok(Availability::Yes),
        fallback => Ok(polling_answer(fallback)),
    }
}

/// Busy-polls `sockets` for `time`, and says why that did not take effect, if it did not.
pub fn busy_poll<D: Direction>(
    sockets: impl IntoIterator<Item = Socket<D>>,
    time: Duration,
) -> xskit::Result<Option<Fallback>> {
    let executor = Executor::new().wait(Wait::BusyPoll);
    let handle = executor.handle();
    executor.run_async(sockets, async |_socket| {
        sleep(time).await;
        Ok(())
    })?;
    Ok(handle.fallbacks().into_iter().next())
}

/// What the result of [`busy_poll`] says about the feature.
pub fn polling_answer(fallback: Option<Fallback>) -> Availability {
    let Some(fallback) = fallback else { return Availability::Yes };
    match fallback.kind() {
        // A NAPI id may yet come with traffic, and another user may have the capability.
        FallbackKind::NapiId | FallbackKind::BusyPollingPermission => {
            Availability::unknown(fallback.reason())
        }
        _ => Availability::no(fallback.reason()),
    }
}
