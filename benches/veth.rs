//! The library on the real kernel, over a private veth pair, with the kernel's CPU time. It needs root, and for
//! the tokio and UDP sockets the feature `net`.

mod common;

use xskit::executor::Wait;
use xskit::testing::bench::{self, Bench};

fn main() -> xskit::Result<()> {
    let mut criterion = bench::criterion();
    common::by_size_and_batch(&mut criterion, &Bench::on_veth())?;

    for wait in [Wait::Sleep, Wait::Adaptive, Wait::Spin, Wait::BusyPoll] {
        let bench = Bench::on_veth().wait(wait);
        bench.run(&mut criterion, &format!("rxdrop/wait {wait:?}"), common::rxdrop);
        bench.run(&mut criterion, &format!("l2fwd/wait {wait:?}"), common::l2fwd);
    }

    #[cfg(feature = "net")]
    servers::run(&mut criterion)?;
    #[cfg(not(feature = "net"))]
    eprintln!("SKIPPED the tokio and UDP sockets: add `--features net`");
    criterion.final_summary();
    Ok(())
}

#[cfg(feature = "net")]
mod servers {
    use std::io;

    use criterion::Criterion;
    use xskit::net::UdpSocket;
    use xskit::testing::Traffic;
    use xskit::testing::bench::{Bench, CoreTime, ServerContext};
    use xskit::{Filter, Port};

    pub fn run(criterion: &mut Criterion<CoreTime>) -> xskit::Result<()> {
        Bench::on_veth().run_server(criterion, "l2fwd/tokio", |server| {
            Ok(until_stopped(server, forward(server))?)
        });

        let clients = Traffic::builder().sources([10, 0, 0, 1]..=[10, 0, 255, 254]);
        let bench = Bench::on_veth().traffic(&clients.payload(&[7; 40]).build()?);
        bench.run_server(criterion, "udp echo/single calls", |server| {
            Ok(until_stopped(server, echo_singly(server))?)
        });
        bench.run_server(criterion, "udp echo/batches", |server| {
            Ok(until_stopped(server, echo_in_batches(server))?)
        });
        Ok(())
    }

    fn until_stopped(
        server: &ServerContext,
        serve: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            tokio::select! {
                result = serve => result,
                () = server.stopped() => Ok(()),
            }
        })
    }

    async fn forward(server: &ServerContext) -> io::Result<()> {
        let port = Port::builder(server.interface(), Filter::all()).open()?;
        server.ready(port.counters());
        let socket = port.into_iter().next().expect("the link has one queue");
        let mut socket = xskit::tokio::AsyncSocket::new(socket)?;
        let mut batch = socket.batch(64);
        loop {
            socket.recv(&mut batch).await?;
            super::common::swap_all(&mut batch);
            socket.send_all(&mut batch).await?;
        }
    }

    async fn bind(server: &ServerContext) -> io::Result<UdpSocket> {
        let socket = UdpSocket::bind(server.interface(), server.address()).await?;
        server.ready(socket.counters());
        Ok(socket)
    }

    async fn echo_singly(server: &ServerContext) -> io::Result<()> {
        let socket = bind(server).await?;
        let mut buffer = [0; 1500];
        loop {
            let (len, peer) = socket.recv_from(&mut buffer).await?;
            socket.send_to(&buffer[..len], peer).await?;
        }
    }

    async fn echo_in_batches(server: &ServerContext) -> io::Result<()> {
        let socket = bind(server).await?;
        let mut batch = socket.batch(64);
        loop {
            socket.recv_batch(&mut batch).await?;
            for mut datagram in batch.iter_mut() {
                datagram.reply();
            }
            socket.send_batch(&mut batch).await?;
        }
    }
}
