//! The manual: tutorials, recipes and reference pages. New users begin with the [guide].
//!
//! This module exists only in the documentation, and is no part of the API.
//!
//! [guide]: start::guide

// The pages use every feature, so only a build with all of them tests their code.
#![cfg(any(
    not(doctest),
    all(
        feature = "criterion-0_8",
        feature = "metrics-0_25",
        feature = "quinn-0_11",
        feature = "smoltcp-0_14"
    )
))]

// The pages are the Markdown files in `docs/`. Each links to others by label, and defines its
// labels at its foot as relative paths, which a git host follows. Markdown takes the first
// definition of a label, so those of `links.md`, put in front, replace them with rustdoc's paths.
// `tests/api/manual.rs` keeps the two in step.
macro_rules! pages {
    ($($(#[$more_labels:meta])? $name:ident = $path:literal,)+) => {$(
        $(#[$more_labels])?
        #[doc = include_str!("links.md")]
        #[doc = ""]
        #[doc = include_str!(concat!("../../docs/", $path))]
        pub mod $name {}
    )+};
}

/// First steps: a tutorial, the examples, building, and moving from another library.
pub mod start {
    pages! {
        building = "start/building.md",
        examples = "start/examples.md",
        guide = "start/guide.md",
        migrating = "start/migrating.md",
    }
}

/// One task on each page: UDP, QUIC, TCP, headers and routes, copies, async, your own XDP program, testing, benchmarking, deploying, restarting, tuning and debugging.
pub mod how_to {
    pages! {
        benchmarks = "how-to/benchmarks.md",
        beside_the_kernel = "how-to/beside-the-kernel.md",
        deployment = "how-to/deployment.md",
        driving = "how-to/driving.md",
        firewall = "how-to/firewall.md",
        monitoring = "how-to/monitoring.md",
        own_program = "how-to/own-program.md",
        packets = "how-to/packets.md",
        quic = "how-to/quic.md",
        restarts = "how-to/restarts.md",
        rigs = "how-to/rigs.md",
        sharing = "how-to/sharing.md",
        smoltcp = "how-to/smoltcp.md",
        troubleshooting = "how-to/troubleshooting.md",
        tuning = "how-to/tuning.md",
        udp = "how-to/udp.md",
    }
}

/// The `xskit` tool: its commands, tuning a NIC, testing a device, watching a live process, and capture and replay.
pub mod tool {
    pages! {
        bench = "tool/bench.md",
        capture = "tool/capture.md",
        commands = "tool/commands.md",
        tune = "tool/tune.md",
        watching = "tool/watching.md",
    }
}

/// For look-up: security, filters, memory, metadata, devices, kernels, and measurements.
pub mod reference {
    pages! {
        devices = "reference/devices.md",
        filters = "reference/filters.md",
        kernels = "reference/kernels.md",
        memory = "reference/memory.md",
        metadata = "reference/metadata.md",
        // Rustdoc copies no images, so `scripts/bench` writes each chart there as a data URL.
        #[doc = include_str!("charts.md")]
        performance = "reference/performance.md",
        security = "reference/security.md",
    }
}

/// How xskit is built, why it is safe, and how it is tested.
pub mod internals {
    pages! {
        architecture = "internals/architecture.md",
        safety = "internals/safety.md",
        testing = "internals/testing.md",
    }
}

/// The example programs, and the other files that the pages link to.
// Cargo already compiles the examples, so they are not doctests too.
#[cfg(not(doctest))]
pub mod files {
    macro_rules! listings {
        ($language:literal: $($name:ident = $path:literal,)+) => {$(
            #[doc = concat!("`", $path, "`\n\n````", $language)]
            #[doc = include_str!(concat!("../../", $path))]
            #[doc = "````"]
            pub mod $name {}
        )+};
    }

    listings! { "no_run":
        balancer = "examples/load_balancer/balancer.rs",
        bench_forwarder = "examples/bench_forwarder.rs",
        bridge = "examples/bridge.rs",
        dns = "examples/dns_server/server.rs",
        dns_server = "examples/dns_server/main.rs",
        drop_capabilities = "examples/drop_capabilities.rs",
        four_rings = "examples/four_rings.rs",
        hand_over = "examples/hand_over.rs",
        http_server = "examples/http_server.rs",
        in_kernel = "examples/load_balancer/in_kernel.rs",
        load_balancer = "examples/load_balancer/main.rs",
        nat = "examples/nat/main.rs",
        nat_link = "examples/nat/link.rs",
        nat_tables = "examples/nat/tables.rs",
        nat_translator = "examples/nat/translator.rs",
        own_program = "examples/own_program/main.rs",
        pipeline = "examples/pipeline.rs",
        priority = "examples/priority.rs",
        prometheus = "examples/prometheus.rs",
        quic_server = "examples/quic_server.rs",
        receive = "examples/receive.rs",
        tokio_echo = "examples/tokio_echo.rs",
        udp_relay = "examples/udp_relay.rs",
        udp_server = "examples/udp_server.rs",
    }
    listings! { "c":
        balance = "examples/load_balancer/balance.bpf.c",
        steer = "examples/own_program/steer.bpf.c",
        xskit_metadata = "bpf/xskit_metadata.h",
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
