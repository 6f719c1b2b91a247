//! An echo server in each of the ways to drive a socket.

use std::thread;
use std::time::Duration;

use xskit::executor::{Executor, Wait};
use xskit::packet::udp;
use xskit::{AsyncSocket, Batch, Runtime, Socket};

pub const LAST: &[u8] = b"this is the last one";

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Blocking,
    BlockingCoalesced,
    Closure(Wait),
    Futures(Wait),
    TokioCurrentThread,
    TokioMultiThread,
    TokioCoalesced,
}

pub fn every_way() -> impl Iterator<Item = Way> {
    let waits = [Wait::Spin, Wait::BusyPoll, Wait::Sleep, Wait::Adaptive, Wait::Coalesce];
    let executor = waits.into_iter().flat_map(|wait| [Way::Closure(wait), Way::Futures(wait)]);
    let tokio = [Way::TokioCurrentThread, Way::TokioMultiThread, Way::TokioCoalesced];
    executor.chain([Way::Blocking, Way::BlockingCoalesced]).chain(tokio)
}

/// Reflects the batch, and says whether the client wants more.
fn reflect(batch: &mut Batch) -> bool {
    batch.retain_mut(|packet| udp::reflect(packet).is_ok());
    !batch.iter().any(|packet| packet.ends_with(LAST))
}

/// The same code under both runtimes.
async fn echo<R: Runtime>(mut socket: AsyncSocket<R>) -> xskit::Result<()> {
    let (mut batch, mut more) = (socket.batch(64), true);
    while more {
        socket.recv(&mut batch).await?;
        more = reflect(&mut batch);
        socket.send_all(&mut batch).await?;
    }
    socket.flush().await
}

impl Way {
    /// Echoes until [`LAST`] comes.
    pub fn echo(self, mut socket: Socket) -> xskit::Result<()> {
        let on_tokio = |mut builder: tokio::runtime::Builder, socket| {
            let task = async {
                tokio::spawn(echo(xskit::tokio::AsyncSocket::new(socket)?)).await.unwrap()
            };
            builder.enable_all().build().unwrap().block_on(task)
        };
        if matches!(self, Self::BlockingCoalesced | Self::TokioCoalesced) {
            socket.coalesce(Duration::from_micros(200));
        }
        match self {
            Self::Blocking | Self::BlockingCoalesced => {
                let (mut batch, mut more) = (socket.batch(64), true);
                while more {
                    socket.recv(&mut batch)?;
                    more = reflect(&mut batch);
                    socket.send_all(&mut batch)?;
                }
                socket.flush()
            }
            Self::Closure(wait) => {
                let executor = Executor::new().wait(wait);
                let handle = executor.handle();
                let handler = |batch: &mut Batch, socket: &mut Socket| {
                    if !reflect(batch) {
                        handle.stop();
                    }
                    socket.send_all(batch)
                };
                executor.run([socket], |_| &handler).map(drop)
            }
            Self::Futures(wait) => Executor::new().wait(wait).run_async([socket], echo).map(drop),
            Self::TokioCurrentThread => {
                on_tokio(tokio::runtime::Builder::new_current_thread(), socket)
            }
            Self::TokioMultiThread | Self::TokioCoalesced => {
                on_tokio(tokio::runtime::Builder::new_multi_thread(), socket)
            }
        }
    }

    pub fn start(self, socket: Socket) -> thread::JoinHandle<xskit::Result<()>> {
        println!("{self:?}");
        thread::spawn(move || self.echo(socket))
    }
}
