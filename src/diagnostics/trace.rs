//! Events for the `tracing` crate. Without the feature of that name they come to nothing.

#![cfg_attr(not(feature = "tracing"), expect(unused_variables))]

use std::fmt::Arguments;

use crate::want::Fallback;

/// Whether any subscriber listens for warnings. None is asked, since the caller may hold a lock.
pub(crate) fn is_on() -> bool {
    #[cfg(feature = "tracing")]
    return tracing::level_filters::LevelFilter::current() >= tracing::Level::WARN;
    #[cfg(not(feature = "tracing"))]
    false
}

pub(crate) fn info(event: &'static str, interface: &str, message: Arguments<'_>) {
    #[cfg(feature = "tracing")]
    when_unlocked(interface, message, move |interface, message| {
        tracing::info!(target: "xskit", event, interface, "{message}");
    });
}

pub(crate) fn warn(event: &'static str, interface: &str, message: Arguments<'_>) {
    #[cfg(feature = "tracing")]
    when_unlocked(interface, message, move |interface, message| {
        tracing::warn!(target: "xskit", event, interface, "{message}");
    });
}

/// Calls `emit` once this thread holds no lock of ours, since a subscriber may call back.
#[cfg(feature = "tracing")]
fn when_unlocked(interface: &str, message: Arguments<'_>, emit: impl FnOnce(&str, &str) + 'static) {
    let interface = interface.to_owned();
    let message = message.to_string();
    crate::lock::Call::Other(Box::new(move || emit(&interface, &message))).run_unlocked();
}

/// Tells of the fallbacks that have begun and ended.
pub(crate) fn fallbacks(interface: &str, before: &[Fallback], now: &[Fallback]) {
    for fallback in now {
        if !before.contains(fallback) {
            warn("fallback", interface, format_args!("{fallback}"));
        }
    }
    for fallback in before {
        // One whose reason has changed has not ended.
        let goes_on = now.iter().any(|current| current.kind() == fallback.kind());
        if !goes_on {
            info("fallback_ended", interface, format_args!("it has {} now", fallback.feature()));
        }
    }
}
