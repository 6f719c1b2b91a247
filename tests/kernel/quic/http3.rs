//! h3 on a `QuicServer`, with ngtcp2's client.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use bytes::Bytes;
use quinn::crypto::rustls::QuicServerConfig;
use quinn::rustls;
use tokio::sync::watch;

use super::*;
use crate::examples::Example;
use crate::rig::{skip, wait_until};

const CLIENT: &str = "/usr/bin/gtlsclient";
const CLIENTS: usize = 8;

fn config(identity: &Identity) -> ServerConfig {
    let chain = vec![identity.certificate.clone()];
    #[allow(deprecated, reason = "ring is the one provider that the tests build")]
    let builder = rustls::ServerConfig::builder().with_no_client_auth();
    let mut tls = builder.with_single_cert(chain, identity.key.clone_key().into()).unwrap();
    tls.alpn_protocols = vec![b"h3".to_vec()];
    ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).unwrap()))
}

fn page(server: &str) -> Bytes {
    format!("from the {server} server\n").repeat(10_000).into()
}

/// Makes the client retry. It answers once the client has changed its port, and the test says so.
async fn serve(
    incoming: Incoming,
    page: Bytes,
    mut may_answer: watch::Receiver<bool>,
) -> anyhow::Result<()> {
    if !incoming.remote_address_validated() {
        return Ok(incoming.retry()?);
    }
    let first_address = incoming.remote_address();
    let connection = incoming.await?;
    let mut http =
        h3::server::Connection::new(h3_quinn::Connection::new(connection.clone())).await?;
    while let Some(request) = http.accept().await? {
        let (_, mut stream) = request.resolve_request().await?;
        while connection.remote_address() == first_address {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        may_answer.wait_for(|&may| may).await?;
        stream.send_response(http::Response::new(())).await?;
        stream.send_data(page.clone()).await?;
        stream.finish().await?;
    }
    Ok(())
}

fn download(rig: &Rig, directory: &Path, name: &str) -> Example {
    let mut command = Command::new(CLIENT);
    command.args(["--quiet", "--exit-on-all-streams-close", "--change-local-addr=100ms"]);
    // It uses the new port only when it has something to send.
    command.arg("--delay-stream=300ms");
    command.arg("--download").arg(directory);
    command.args([
        rig.near.ipv4().to_string(),
        PORT.to_string(),
        format!("https://localhost/{name}"),
    ]);
    rig.far.namespace().run(|| Example::of(&mut command)).unwrap()
}

#[test]
fn ngtcp2_downloads_through_a_retry_a_change_of_port_and_a_take_over() {
    if !Path::new(CLIENT).exists() {
        return skip("it needs Debian's ngtcp2-client");
    }
    with_four_queues(|rig| {
        let identity = Identity::new();
        let directory = tempfile::tempdir().unwrap();
        let (allow, may_answer) = watch::channel(false);
        let mut generations = Vec::<(Server, &str, Vec<Example>)>::new();
        for name in ["old", "new"] {
            let may_answer = may_answer.clone();
            let serve = move |incoming| serve(incoming, page(name), may_answer.clone());
            let server = Server::start(replaceable(rig), 4, config(&identity), serve);
            if let Some((old, ..)) = generations.last() {
                old.await_replaced();
            }
            let start = |index| download(rig, directory.path(), &format!("{name}{index}"));
            let clients = (0..CLIENTS).map(start).collect();
            wait_until("all are connected", || server.all_connections() == CLIENTS);
            generations.push((server, name, clients));
        }
        allow.send(true).unwrap();
        for (_, name, clients) in &mut generations {
            for (index, client) in clients.drain(..).enumerate() {
                let (_, messages) = client.finish(0);
                let saved = std::fs::read(directory.path().join(format!("{name}{index}"))).unwrap();
                assert!(saved == page(name), "{name}{index} has {} bytes: {messages}", saved.len());
            }
        }
    });
}
