//! An echo server in each of the ways to drive a socket.

use std::thread;
use std::time::Duration;

use xskit::executor::{Executor, Wait};
use xskit::packet::udp;
use xskit::socket::{AsyncSocket, Runtime};
use xskit::{Batch, Socket};

/// The payload that ends a server.
pub const LAST: &[u8] = b"this is the last one";
const COALESCING: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Blocking,
    BlockingCoalesced,
    Closure(Wait),
    Futures(Wait),
    #[cfg(feature = "tokio")]
    TokioCurrentThread,
    #[cfg(feature = "tokio")]
    TokioMultiThread,
    #[cfg(feature = "tokio")]
    TokioCoalesced,
}

pub fn every_way() -> impl Iterator<Item = Way> {
    let mut ways = Vec::new();
    for wait in [Wait::Spin, Wait::BusyPoll, Wait::Sleep, Wait::Adaptive, Wait::Coalesce] {
        ways.extend([Way::Closure(wait), Way::Futures(wait)]);
    }
    ways.extend([Way::Blocking, Way::BlockingCoalesced]);
    #[cfg(feature = "tokio")]
    ways.extend([Way::TokioCurrentThread, Way::TokioMultiThread, Way::TokioCoalesced]);
    ways.into_iter()
}

/// Reflects the batch, and says whether the client wants more.
fn reflect(batch: &mut Batch) -> bool {
    batch.retain_mut(|packet| udp::reflect(packet).is_ok());
    !batch.iter().any(|packet| packet.ends_with(LAST))
}

fn echo_blocking(mut socket: Socket) -> xskit::Result<()> {
    let mut batch = socket.batch(64);
    let mut wants_more = true;
    while wants_more {
        socket.recv(&mut batch)?;
        wants_more = reflect(&mut batch);
        socket.send_all(&mut batch)?;
    }
    socket.flush()
}

/// The same code under both runtimes.
async fn echo_async<R: Runtime>(mut socket: AsyncSocket<R>) -> xskit::Result<()> {
    let mut batch = socket.batch(64);
    let mut wants_more = true;
    while wants_more {
        socket.recv(&mut batch).await?;
        wants_more = reflect(&mut batch);
        socket.send_all(&mut batch).await?;
    }
    socket.flush().await
}

fn echo_in_closure(executor: Executor, socket: Socket) -> xskit::Result<()> {
    let handle = executor.handle();
    let handler = |batch: &mut Batch, socket: &mut Socket| {
        if !reflect(batch) {
            handle.stop();
        }
        socket.send_all(batch)
    };
    executor.run([socket], |_| &handler)
}

#[cfg(feature = "tokio")]
fn echo_on_tokio(mut builder: tokio::runtime::Builder, socket: Socket) -> xskit::Result<()> {
    let runtime = builder.enable_all().build().unwrap();
    runtime.block_on(async {
        let socket = xskit::tokio::AsyncSocket::new(socket)?;
        tokio::spawn(echo_async(socket)).await.unwrap()
    })
}

impl Way {
    /// Echoes until [`LAST`] comes.
    pub fn echo(self, mut socket: Socket) -> xskit::Result<()> {
        match self {
            Self::Blocking => {
                socket.coalesce(Duration::ZERO);
                echo_blocking(socket)
            }
            Self::BlockingCoalesced => {
                socket.coalesce(COALESCING);
                echo_blocking(socket)
            }
            Self::Closure(wait) => echo_in_closure(Executor::new().wait(wait), socket),
            Self::Futures(wait) => Executor::new().wait(wait).run_async([socket], echo_async),
            #[cfg(feature = "tokio")]
            Self::TokioCurrentThread => {
                socket.coalesce(Duration::ZERO);
                echo_on_tokio(tokio::runtime::Builder::new_current_thread(), socket)
            }
            #[cfg(feature = "tokio")]
            Self::TokioMultiThread => {
                echo_on_tokio(tokio::runtime::Builder::new_multi_thread(), socket)
            }
            #[cfg(feature = "tokio")]
            Self::TokioCoalesced => {
                socket.coalesce(COALESCING);
                echo_on_tokio(tokio::runtime::Builder::new_multi_thread(), socket)
            }
        }
    }

    /// Echoes on a new thread. It prints the way, so that a failing test shows which it was.
    pub fn start(self, socket: Socket) -> thread::JoinHandle<xskit::Result<()>> {
        println!("{self:?}");
        thread::spawn(move || self.echo(socket))
    }
}
