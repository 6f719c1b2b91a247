//! quinn on our socket, against an unmodified quinn client on a kernel socket.

use std::sync::Arc;

use quinn::{Connection, Endpoint, RecvStream, SendStream, TokioRuntime};
use xskit::net::quinn::QuinnSocket;

use super::Identity;
use crate::net::{bind, run};
use crate::rig::{PORT, Rig, scaled};

in_driver_modes!(a_hundred_megabytes_go_each_way_intact);

const BLOCK: usize = 100_000;

/// Block `number` of the stream that `seed` stands for.
fn block(seed: u64, number: u32) -> Vec<u8> {
    let mut pattern = [0; 1009];
    fastrand::Rng::with_seed(seed << 32 | u64::from(number)).fill(&mut pattern);
    pattern.repeat(BLOCK / pattern.len() + 1)[..BLOCK].to_vec()
}

async fn exchange((mut send, mut recv): (SendStream, RecvStream), own: u64, other: u64) {
    let sending = async {
        for number in 0..scaled(1000) {
            send.write_all(&block(own, number)).await.unwrap();
        }
        send.finish().unwrap();
        send.stopped().await.unwrap();
    };
    let receiving = async {
        let mut buffer = vec![0; BLOCK];
        for number in 0..scaled(1000) {
            recv.read_exact(&mut buffer).await.unwrap();
            assert!(buffer == block(other, number), "block {number} differs");
        }
        assert_eq!(recv.read(&mut buffer).await.unwrap(), None);
    };
    tokio::join!(sending, receiving);
}

fn a_hundred_megabytes_go_each_way_intact(rig: &Rig) {
    let identity = Identity::new();
    let socket = Arc::new(QuinnSocket::new(bind(rig)).unwrap());
    let (ours, _theirs): (Connection, Connection) = run(async {
        let runtime = Arc::new(TokioRuntime);
        let server = Endpoint::new_with_abstract_socket(
            Default::default(),
            Some(identity.server()),
            socket.clone(),
            runtime,
        );
        let server = server.unwrap();
        let make_client = || Endpoint::client((rig.far.ipv4(), 0).into()).unwrap();
        let client = rig.far.namespace().run(make_client).unwrap();
        let serving = async {
            let connection = server.accept().await.unwrap().await.unwrap();
            assert_eq!(
                connection.local_ip().map(|own| own.to_canonical()),
                Some(rig.near.ipv4().into())
            );
            exchange(connection.accept_bi().await.unwrap(), 1, 2).await;
            connection
        };
        let asking = async {
            let connecting =
                client.connect_with(identity.client(), (rig.near.ipv4(), PORT).into(), "localhost");
            let connection = connecting.unwrap().await.unwrap();
            exchange(connection.open_bi().await.unwrap(), 2, 1).await;
            connection
        };
        tokio::join!(serving, asking)
    });
    assert!(ours.stats().path.current_mtu > 1400, "path MTU discovery got nowhere");
    let counted = socket.get_ref().statistics().unwrap();
    let is_zero_copy = rig.mode == xskit::Mode::ZeroCopy;
    assert_eq!(counted.rx_via_kernel, 0);
    assert_eq!(counted.tx_via_kernel == 0, is_zero_copy);
    assert_eq!(counted.drops.bad_checksum, 0);
    assert_eq!(counted.drops.malformed, 0);
}
