//! The channels between processes, with a test's own socket at the other end.

use std::fs;
use std::io::{IoSlice, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::*;
use xskit::dump::Listener;

use super::*;
use crate::rig::PATIENCE;

/// The version, and the kind of message.
const DENIED: [u8; 2] = [1, 1];

fn seqpacket() -> OwnedFd {
    socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap()
}

/// Connects to the one offer of the test's namespace that begins with `topic`.
pub fn connect_to(topic: &str) -> UnixStream {
    let table = fs::read_to_string("/proc/thread-self/net/unix").unwrap();
    let mut names = table.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    let name = names.find(|name| name.starts_with(&format!("xskit/{topic}/"))).unwrap();
    let stream = UnixStream::from(seqpacket());
    connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes()).unwrap()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// Answers a server with a proof that shows no capability, and gives the kind of each of its messages.
pub fn kinds_after_empty_proof(mut stream: UnixStream) -> Vec<u8> {
    let (proof, _) = UnixStream::pair().unwrap();
    let rights = [ControlMessage::ScmRights(&[proof.as_raw_fd()])];
    let parts = [IoSlice::new(&[1, 8])];
    let _ = sendmsg::<()>(stream.as_raw_fd(), &parts, &rights, MsgFlags::MSG_NOSIGNAL, None);
    let mut kinds = Vec::new();
    let mut message = [0; 8];
    loop {
        match stream.read(&mut message) {
            Ok(0) => return kinds,
            Ok(_) => kinds.push(message[1]),
            // The server has left the proof unread. What it sent is still there.
            Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
        }
    }
}

/// Listens under `name`, and accepts nobody.
pub fn announce(name: &str) -> OwnedFd {
    let listener = seqpacket();
    let address = UnixAddr::new_abstract(format!("xskit/{name}").as_bytes()).unwrap();
    bind(listener.as_raw_fd(), &address).unwrap();
    listen(&listener, Backlog::new(8).unwrap()).unwrap();
    listener
}

/// Offers `topic`, and sends the first client `messages`, the first of them with `descriptor`.
pub fn pose_as(topic: &str, messages: &[&[u8]], descriptor: Option<OwnedFd>) -> JoinHandle<()> {
    // A child process of another test may hold an earlier name for a moment.
    let listener = announce(&format!("{topic}/1-{}", fastrand::u32(..)));
    let messages: Vec<_> = messages.iter().map(|message| message.to_vec()).collect();
    thread::spawn(move || {
        let mut stream = UnixStream::from(rustix::net::accept(&listener).unwrap());
        // Later clients are refused, even while such a child has the socket.
        shutdown(listener.as_raw_fd(), Shutdown::Both).unwrap();
        let mut fds: Vec<_> = descriptor.iter().map(AsRawFd::as_raw_fd).collect();
        for message in messages {
            let rights = [ControlMessage::ScmRights(&fds)];
            let parts = [IoSlice::new(&message)];
            match sendmsg::<()>(stream.as_raw_fd(), &parts, &rights, MsgFlags::MSG_NOSIGNAL, None) {
                Ok(_) => fds.clear(),
                // The client hangs up at the first message that it does not accept.
                Err(Errno::EPIPE | Errno::ECONNRESET) => return,
                Err(errno) => panic!("{errno}"),
            }
        }
        while stream.read(&mut [0]).is_ok_and(|len| len > 0) {}
    })
}

#[test]
fn another_user_gets_nothing_and_junk_disturbs_nothing() {
    with_queues(1, |rig| {
        let server = Echo::start(&builder(rig).dumpable(true));
        let load = load(rig, PORT);
        let mut random = fastrand::Rng::with_seed(17);
        for topic in ["udp", "dump"] {
            let mut all = Vec::new();
            as_nobody(|| connect_to(topic)).read_to_end(&mut all).unwrap();
            assert_eq!(all, DENIED);

            let noise = [1, 100, 100_000].map(|len| (0..len).map(|_| random.u8(..)).collect());
            // Among them a request in a later version, and a commit before its time.
            for junk in [vec![], vec![1], vec![3, 4], vec![1, 6]].into_iter().chain(noise) {
                let mut stream = connect_to(topic);
                let fds = [server.socket.as_fd().as_raw_fd(); 9];
                let rights = [ControlMessage::ScmRights(&fds)];
                let _ = sendmsg::<()>(
                    stream.as_raw_fd(),
                    &[IoSlice::new(&junk)],
                    &rights,
                    MsgFlags::MSG_NOSIGNAL,
                    None,
                );
                let ended = stream.read_to_end(&mut all);
                assert!(
                    !ended.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
                    "{topic}"
                );
            }
        }
        assert_eq!(server.socket.statistics().unwrap().rx_via_kernel, 0);
        let new = Echo::start(&builder(rig));
        server.await_end();
        new.await_fast_path();
        assert_flawless(load);
    });
}

#[test]
fn what_a_server_sends_is_checked() {
    with_queues(1, |rig| {
        let udp = |port| Some(std::net::UdpSocket::bind(any(port)).unwrap().into());
        let file = || Some(fs::File::open("/dev/null").unwrap().into());
        // Version 1, descriptors, and whether more of those follow.
        let last: &[u8] = &[1, 3, 0];
        let more: &[u8] = &[1, 3, 1];
        let garbled = "does not allow";
        let elsewhere = rig.far.namespace().run(|| udp(PORT + 5)).unwrap();
        let cases = [
            (&[&[9, 3, 0][..]][..], None, "version 9"),
            (&[last], None, garbled),
            (&[more], udp(1), garbled),
            (&[last], file(), garbled),
            (&[last], udp(2), garbled),
            (&[&[1; 70_000]], None, garbled),
            (&[last, last], elsewhere, garbled),
        ];
        // A port for each, since a child process of another test may hold the last one for a moment.
        for ((messages, descriptor, words), port) in cases.into_iter().zip(PORT - 1..) {
            let _taken = std::net::UdpSocket::bind(any(port)).unwrap();
            let poser = pose_as(&format!("udp/::%0/{port}+{port}"), messages, descriptor);
            let error = builder(rig).bind(any(port)).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
            poser.join().unwrap();
        }

        let poser = pose_as("udp/::%0/9+9", &[], None);
        let bound = builder(rig).replaceable(false).bind(any(9));
        bound.expect("an offer is beside the point while the port is free");
        drop(connect_to("udp/::%0/9+9"));
        poser.join().unwrap();

        // A message of copies: the count of lost ones, and one record with its time, lengths and queue.
        let copies = |lost: u64, len: u32, kept: u16, bytes: &[u8]| {
            [
                &[1, 7][..],
                &lost.to_le_bytes(),
                &[0xff; 8],
                &len.to_le_bytes(),
                &kept.to_le_bytes(),
                &[3, 0, 1],
                bytes,
            ]
            .concat()
        };
        for bad in [
            copies(5, 4, 4, b"cut"),
            copies(5, 3, 4, b"long"),
            copies(4, 4, 4, b"back"),
            vec![1, 7],
        ] {
            let messages = [&[1, 7, 0, 0, 0, 0, 0, 0, 0, 0][..], &copies(5, 9, 4, b"good"), &bad];
            let poser =
                pose_as(&format!("dump/{}", rig.near.device().unwrap().index()), &messages, None);
            let mut listener = Listener::connect("near0").unwrap();
            let mut seen = Vec::new();
            let mut recv = || {
                listener.recv(PATIENCE, |copy| {
                    seen.push((copy.len, copy.queue, copy.is_outgoing, copy.bytes.to_vec()))
                })
            };
            let error = std::iter::repeat_with(&mut recv).find_map(Result::err).unwrap();
            assert!(
                error.reason().contains(garbled) && seen == [(9, 3, true, b"good".to_vec())],
                "{error}"
            );
            assert!(listener.lost() == 5 && listener.processes().is_empty());
            poser.join().unwrap();
        }
    });
}
