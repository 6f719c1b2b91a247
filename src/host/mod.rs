//! What the kernel would do with a packet: where it would route it, and what the firewall would say.
//!
//! `route` answers the first question and `policy` the second. Both read the host's links and addresses
//! with `links`, read the kernel's structs with `fields`, and name IPv4 and IPv6 with `ip_version`.
//! `sharers` says which other sockets the kernel could give a datagram to. It and `policy` ask about
//! sockets with `sock_diag`.

mod fields;
mod ip_version;
mod links;
#[cfg(feature = "udp")]
pub(crate) mod policy;
pub mod route;
#[cfg(feature = "udp")]
pub(crate) mod sharers;
#[cfg(feature = "udp")]
mod sock_diag;

/// Runs `test` on a thread of its own, in an empty network namespace whose `lo` is up. It is skipped
/// without the privileges for that.
#[cfg(all(test, feature = "udp"))]
fn in_new_namespace(test: impl FnOnce() + Send + 'static) {
    let run = || {
        if let Err(errno) = nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET) {
            assert!(std::env::var_os("XSKIT_REQUIRE_KERNEL").is_none(), "{errno}");
            return;
        }
        run_script("ip link set lo up");
        test();
    };
    std::thread::spawn(run).join().unwrap();
}

/// Runs shell commands in this thread's network namespace.
#[cfg(all(test, feature = "udp"))]
fn run_script(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    let status = std::process::Command::new("sh").args(["-ec", &script]).status().unwrap();
    assert!(status.success(), "{script}");
}
