//! Each kind of connection over TLS, on a socket and on a ring.

use std::process::Command;

use rdmux_certificates::{Authority, LOCAL};
use rdmux_client::{Config, Connection, Resp3Frame, TlsClient, TlsFiles, aio};
use rdmux_testkit::{Rdmux, Server, built, noise};

use crate::route::block_on;

#[test]
fn large_values_pass_both_ways_and_a_stranger_is_refused() {
    let (authority, server, folder) = (
        Authority::default(),
        Server::redis(&[]),
        tempfile::tempdir().unwrap(),
    );
    let (own, mut files, value) = (
        authority.issue("own", LOCAL, 1),
        TlsFiles::default(),
        noise(9 << 20),
    );
    files.ca = Some(authority.certificate().into());
    for listen in [
        "rediss://:0".into(),
        format!("shm+tls://{}/ring", folder.path().display()),
    ] {
        let mut gateway = Command::new(built("rdmux"));
        gateway.args(["gateway", "--listen", &listen, "--upstream", &server.url()]);
        let gateway =
            Rdmux::start(gateway.args(["--tls-cert", &own.certificate, "--tls-key", &own.key]));
        let mut config: Config = gateway.url.parse().unwrap();
        let refusal = Connection::open(&config).unwrap_err().to_string();
        assert!(refusal.contains("certificate"), "{refusal}");

        config.link.tls_client = Some(TlsClient::load(&files).unwrap());
        let mut connection = Connection::open(&config).unwrap();
        assert!(connection.call([&b"ECHO"[..], &value]).unwrap().as_bytes() == Some(&value));
        block_on(async {
            let client = aio::Client::open(&config).await.unwrap();
            let (large, small) =
                tokio::join!(client.call([&b"ECHO"[..], &value]), client.call(["PING"]));
            assert!(large.unwrap().as_bytes() == Some(&value));
            assert_eq!(small.unwrap().as_str(), Some("PONG"));
        });
    }
}
