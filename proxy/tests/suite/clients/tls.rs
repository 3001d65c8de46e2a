//! Client libraries through an encrypted listener that demands their certificates.

use rdmux_testkit::{Server, run};

use super::installed;
use crate::tls::Pki;

fn check(program: &str, script: &str) {
    let (pki, server) = (Pki::new(), Server::redis(&[]));
    let proxy = pki.listener(&server.url(), &["--tls-client-ca", &pki.ca]);
    let mut command = installed(program, Some(script));
    command.args([
        proxy.host_and_port()[3],
        &pki.ca,
        &pki.own.certificate,
        &pki.own.key,
    ]);
    assert_eq!(run(&mut command, b""), b"done\n");
    assert!(
        !proxy.process.output().contains("lost a client"),
        "{}",
        proxy.process.output()
    );
}

#[test]
#[ignore = "needs lab/clients"]
fn redis_py() {
    check("venv/bin/python", "tls.py");
}

#[test]
#[ignore = "needs lab/clients"]
fn ioredis() {
    check("node", "tls.js");
}
