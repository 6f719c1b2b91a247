//! xskit's contestant: the public API at its defaults, unless the case names a variant.

use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use anyhow::{Context, Result};
use xskit::executor::{self, Executor, Wait};
use xskit::packet::swap_macs;
use xskit::socket::SendOnly;
use xskit::{Batch, Filter, Port, PortBuilder, Socket, SocketOptions, Umem, Want};
use xskit_lab::cpu;

use crate::capture::PcapFile;

const WATERMARK: usize = 64;
const DEADLINE: Duration = Duration::from_micros(100);

fn setting(name: &str) -> Result<String> {
    env::var(name).with_context(|| format!("{name} is not set"))
}

fn port(variant: &str, template: &[u8]) -> Result<PortBuilder> {
    let native = if setting("BENCH_MODE")? == "native" { Want::Required } else { Want::Never };
    let port = Port::builder(&setting("BENCH_INTERFACE")?, Filter::all()).native(native);
    let umem = Umem::builder().template(template);
    Ok(match variant {
        "huge" => port.umem(umem.transparent_huge_pages(Want::Required)),
        "coloured" => port.umem(umem.stride(4160)),
        "few" => port.umem(umem).options(SocketOptions::new().fill_frames(1024)),
        "budget-32" => port.umem(umem).options(SocketOptions::new().tx_budget(32)),
        _ => port.umem(umem),
    })
}

/// Answers the harness from a thread of its own, and stops the executor when it hangs up.
fn answer(executor: &Executor, counters: xskit::Counters) -> Result<()> {
    let handle = executor.handle();
    let spare_core = setting("BENCH_SPARE_CORE")?.parse()?;
    thread::spawn(move || {
        cpu::pin(spare_core);
        for _ in io::stdin().lines().map_while(Result::ok) {
            println!("RX-packets: {}", counters.read().rx_packets);
        }
        handle.stop();
    });
    Ok(())
}

fn swap_all(batch: &mut Batch) {
    for mut packet in batch.iter_mut() {
        swap_macs(&mut packet);
    }
}

/// l2fwd that holds packets back for fewer kicks. The load never pauses, so it needs no timer.
fn forward_by_watermark() -> impl FnMut(&mut Batch, &mut Socket) -> xskit::Result<()> {
    let mut held = None;
    let mut sent_at = Instant::now();
    move |batch, socket| {
        let held = held.get_or_insert_with(|| socket.batch(WATERMARK + batch.capacity()));
        swap_all(batch);
        held.append(batch)?;
        if held.len() >= WATERMARK || sent_at.elapsed() >= DEADLINE {
            sent_at = Instant::now();
            socket.send_all(held)?;
        }
        Ok(())
    }
}

fn forward_under_tokio(port: Port, core: usize, batch: usize) -> Result<()> {
    let socket = port.into_iter().next().context("no socket")?;
    let forward = async move {
        let mut socket = xskit::tokio::AsyncSocket::new(socket)?;
        let mut batch = socket.batch(batch);
        loop {
            socket.recv(&mut batch).await?;
            swap_all(&mut batch);
            socket.send_all(&mut batch).await?;
        }
    };
    // l2fwd is counted at the far end.
    let (hang_up, hung_up) = tokio::sync::oneshot::channel();
    thread::spawn(move || {
        for _ in io::stdin().lines().map_while(Result::ok) {
            println!("RX-packets: 0");
        }
        hang_up.send(())
    });
    cpu::pin(core);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        tokio::select! {
            result = tokio::spawn(forward) => result?,
            _ = hung_up => Ok(()),
        }
    })
}

pub fn run() -> Result<()> {
    let workload = setting("BENCH_WORKLOAD")?;
    let variant = setting("BENCH_VARIANT")?;
    let batch: usize = setting("BENCH_BATCH")?.parse()?;
    let cores: Vec<usize> =
        setting("BENCH_CORES")?.split(' ').map(str::parse).collect::<Result<_, _>>()?;
    let packet = fs::read(setting("BENCH_PACKET")?)?;
    let port = port(&variant, if workload == "txpush" { &packet } else { &[] })?;
    let wait = match setting("BENCH_WAIT")?.as_str() {
        "tokio" => return forward_under_tokio(port.open()?, cores[0], batch),
        "Spin" => Wait::Spin,
        "BusyPoll" => Wait::BusyPoll,
        "Sleep" => Wait::Sleep,
        "Adaptive" => Wait::Adaptive,
        _ => Wait::Coalesce,
    };
    let executor = Executor::new().wait(wait).cores(cores).batch_size(batch);
    let executor = executor.defer_interrupts(setting("BENCH_DEFERS")?.parse()?);

    let result = match workload.as_str() {
        "txpush" => {
            let port = port.open_senders()?;
            let handle = executor.handle();
            answer(&executor, port.counters())?;
            executor.run_async(port, async |mut socket: executor::AsyncSocket<SendOnly>| {
                let mut packets = socket.batch(batch);
                while !handle.is_stopping() {
                    socket.alloc_unzeroed(&mut packets, batch, packet.len()).await?;
                    socket.send_all(&mut packets).await?;
                }
                Ok(())
            })
        }
        "l2fwd" => {
            let port = port.open()?;
            answer(&executor, port.counters())?;
            if variant == "watermark" {
                executor.run(port, |_| forward_by_watermark())
            } else {
                executor.run(port, |_| {
                    |batch, socket| {
                        swap_all(batch);
                        socket.send_all(batch)
                    }
                })
            }
        }
        "rxdrop" => {
            let port = port.open_receivers()?;
            answer(&executor, port.counters())?;
            executor.run(port, |_| |_, _| Ok(()))
        }
        _ => {
            let port = port.open_receivers()?;
            let path = setting("BENCH_CAPTURE")?;
            answer(&executor, port.counters())?;
            executor.run(port, |_| {
                let mut capture = PcapFile::create(&path).expect("cannot create the capture file");
                move |batch, _| capture.write(batch).map_err(xskit::Error::other)
            })
        }
    };
    Ok(result?)
}
