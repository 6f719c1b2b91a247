#![forbid(unsafe_code)]
//! A QUIC server that echoes each bidirectional stream, with no ALPN. It hears every queue, and has an
//! endpoint for each core.
//!
//! It keeps a self-signed certificate for `localhost` in DIR, as `cert.der` and `key.der`.
//!
//! With `--take-over` it replaces a running server of the same user, which goes on serving the connections
//! that it has. Once the server has been replaced, it exits when its last connection has closed, or closes
//! the rest after an hour. On SIGTERM it closes them at once.
//!
//! Usage: `quic_server IFACE PORT DIR [--take-over]`

use std::fs::{self, Permissions};
use std::io::Write;
use std::net::Ipv6Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use quinn::rustls::pki_types::PrivateKeyDer;
use quinn::{Endpoint, Incoming, RecvStream, SendStream, ServerConfig, VarInt};
use tokio::signal::unix::{SignalKind, signal};
use xskit::net::UdpSocket;
use xskit::net::quinn::QuicServer;
use xskit::{Device, Want};

const USAGE: &str = "usage: quic_server IFACE PORT DIR [--take-over]";
const DRAIN_DEADLINE: Duration = Duration::from_secs(3600);
const NO_ERROR: VarInt = VarInt::from_u32(0);

/// Whoever finds the file finds all of it.
fn write_whole(directory: &Path, name: &str, bytes: &[u8], mode: u32) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.persist_noclobber(directory.join(name))?;
    Ok(())
}

/// The certificate and its key. They are made if `directory` has neither.
fn identity(directory: &Path) -> Result<(Vec<u8>, Vec<u8>)> {
    fs::create_dir_all(directory)?;
    if !directory.join("cert.der").exists() && !directory.join("key.der").exists() {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
        write_whole(directory, "key.der", &made.signing_key.serialize_der(), 0o600)?;
        write_whole(directory, "cert.der", made.cert.der(), 0o644)?;
    }
    let read = |name| fs::read(directory.join(name)).with_context(|| format!("cannot read {name}"));
    Ok((read("cert.der")?, read("key.der")?))
}

fn server_config(certificate: Vec<u8>, key: &[u8]) -> Result<ServerConfig> {
    let key = PrivateKeyDer::try_from(key).map_err(anyhow::Error::msg)?;
    Ok(ServerConfig::with_single_cert(vec![certificate.into()], key.clone_key())?)
}

async fn echo_stream(mut send: SendStream, mut recv: RecvStream) -> Result<()> {
    while let Some(chunk) = recv.read_chunk(usize::MAX, true).await? {
        send.write_chunk(chunk.bytes).await?;
    }
    Ok(send.finish()?)
}

/// A connection always ends with an error, and the usual one says that the client has closed it.
async fn serve_connection(incoming: Incoming) -> Result<()> {
    let connection = incoming.await?;
    loop {
        let (send, recv) = connection.accept_bi().await?;
        tokio::spawn(echo_stream(send, recv));
    }
}

async fn accept_connections(endpoint: Endpoint) {
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(serve_connection(incoming));
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, port, directory, flags @ ..] = arguments.as_slice() else { bail!(USAGE) };
    let port: u16 = port.parse().with_context(|| format!("{port:?} is not a port"))?;
    let takes_over = match flags {
        [] => false,
        [flag] if flag == "--take-over" => true,
        _ => bail!(USAGE),
    };
    let unusable = || {
        format!(
            "{directory:?} must have a certificate and its key as DER, or be writable and have neither"
        )
    };
    let (certificate, key) = identity(Path::new(directory)).with_context(unusable)?;
    let config = server_config(certificate, &key).with_context(unusable)?;

    let mut terminate = signal(SignalKind::terminate())?;
    let socket = UdpSocket::builder(interface).fast_path(Want::Preferred);
    let socket = socket.replaceable(true).take_over(takes_over);
    // With a seed that outlasts a crash, the next server can tell this one's clients of that crash.
    // Hosts may share a key, and must not share a seed.
    let mac = Device::query(interface).ok().and_then(|device| device.mac()).unwrap_or_default();
    let builder = QuicServer::builder(socket).seed(&[&key[..], &mac].concat());
    let server = builder.bind((Ipv6Addr::UNSPECIFIED, port).into(), config)?;
    for endpoint in server.endpoints() {
        tokio::spawn(accept_connections(endpoint.clone()));
    }
    eprintln!("echoing on {interface} in {} mode", server.socket().mode());
    for fallback in server.socket().fallbacks() {
        eprintln!("{fallback}");
    }

    let replaced_and_drained = async {
        server.replaced().await;
        server.drain(DRAIN_DEADLINE, NO_ERROR, b"the server has been replaced").await;
    };
    tokio::select! {
        () = replaced_and_drained => {}
        _ = terminate.recv() => server.close(NO_ERROR, b"the server is stopping").await,
    }
    Ok(())
}
