//! What only TLS can get wrong. The suite for every transport covers the rest.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use rdmux_certificates::{Authority, Identity, LOCAL};

use super::harness::{Host, Site, noise};
use super::suite;
use crate::{Address, Error, Status, TlsClient, TlsFiles, TlsServer};

const RING: u64 = 16 << 10;

suite!([tls]: a_close_delivers_the_records_that_waited_for_room, small_reads_lose_nothing);

/// Two ends that trust each other.
pub(super) static ENDS: LazyLock<(TlsClient, TlsServer)> = LazyLock::new(|| {
    let authority = Authority::default();
    let files = files(
        Some(&authority.certificate()),
        Some(&authority.issue("both", LOCAL, 1)),
    );
    let client = TlsClient::load(&files)
        .unwrap()
        .with_server_name("localhost");
    (client.unwrap(), TlsServer::load(&files).unwrap())
});

fn files(ca: Option<&str>, identity: Option<&Identity>) -> TlsFiles {
    TlsFiles {
        ca: ca.map(Into::into),
        certificate: identity.map(|it| it.certificate.clone().into()),
        key: identity.map(|it| it.key.clone().into()),
    }
}

/// What the client and the server each make of a connection on which the server greets.
fn meet(client: &TlsFiles, server: &TlsFiles) -> [String; 2] {
    let (site, mut near, mut far) = (Site::new("tcp+tls"), Host::new(RING), Host::new(RING));
    near.options.tls_client = Some(TlsClient::load(client).unwrap());
    far.options.tls_server = Some(TlsServer::load(server).unwrap());
    let address = &site.address;
    thread::scope(|scope| {
        let client = scope.spawn(move || match near.connect(address) {
            Ok(id) => near
                .blocking(id)
                .read(&mut [0])
                .map_or_else(|it| it.to_string(), |_| "ok".into()),
            Err(error) => error.to_string(),
        });
        let server = far
            .accept(site.incoming())
            .map(|id| far.blocking(id).write_all(b"+").unwrap());
        [
            client.join().unwrap(),
            server.map_or_else(|it| it.to_string(), |()| "ok".into()),
        ]
    })
}

#[test]
fn each_end_says_what_is_wrong_with_a_certificate() {
    let (ours, theirs) = (Authority::default(), Authority::default());
    let (ca, good) = (ours.certificate(), ours.issue("good", LOCAL, 1));
    let (old, foreign) = (
        ours.issue("old", LOCAL, -1),
        theirs.issue("foreign", LOCAL, 1),
    );
    let (misnamed, nameless) = (
        ours.issue("misnamed", &["db.example"], 1),
        ours.issue("nameless", &[], 1),
    );
    for (server, client, expected) in [
        (&good, Some(&good), ["ok", "ok"]),
        (
            &old,
            Some(&good),
            ["server's certificate expired at 20", "has expired"],
        ),
        (
            &misnamed,
            Some(&good),
            ["name 127.0.0.1, but for db.example.", "refused this end's"],
        ),
        (
            &nameless,
            Some(&good),
            ["no subjectAltName", "refused this end's"],
        ),
        (
            &foreign,
            Some(&good),
            ["not signed by a trusted", "does not trust"],
        ),
        (
            &good,
            None,
            ["demands a client certificate", "showed no certificate"],
        ),
        (
            &good,
            Some(&old),
            ["has expired", "client's certificate expired"],
        ),
        (&good, Some(&foreign), ["does not trust", "--tls-client-ca"]),
    ] {
        let found = meet(&files(Some(&ca), client), &files(Some(&ca), Some(server)));
        assert!(
            found[0].contains(expected[0]) && found[1].contains(expected[1]),
            "{found:?}"
        );
    }
}

#[test]
fn a_self_signed_certificate_serves_only_if_it_is_trusted_named_and_in_date() {
    let folder = Authority::default();
    let other = folder.self_signed("other", LOCAL, 1);
    for (names, days, is_trusted, expected) in [
        (LOCAL, 1, true, "ok"),
        (LOCAL, 1, false, "self-signed"),
        (LOCAL, -1, true, "expired"),
        (&["db.example"], 1, true, "not valid for the name"),
    ] {
        let own = folder.self_signed("own", names, days);
        let ca = &if is_trusted { &own } else { &other }.certificate;
        let [found, _] = meet(&files(Some(ca), None), &files(None, Some(&own)));
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn files_are_read_as_people_save_them_and_mistakes_are_named() {
    let authority = Authority::default();
    let (good, other) = (
        authority.issue("good", LOCAL, 1),
        authority.issue("other", LOCAL, 1),
    );
    let [certificate, key, other_key] =
        [&good.certificate, &good.key, &other.key].map(|it| fs::read_to_string(it).unwrap());
    let both = format!("{key}{certificate}");
    let locked = key.replace("PRIVATE", "ENCRYPTED PRIVATE");
    let without_a_line = |text: &str| text.replacen(text.lines().nth(2).unwrap(), "", 1);
    for (text, expected) in [
        (both.clone(), ""),
        (format!("\u{feff}{}", both.replace('\n', " \r\n    ")), ""),
        (format!("subject=good\n{}", both.trim_end()), ""),
        (certificate.clone(), "no private key"),
        (key.clone(), "no certificate"),
        (format!("{certificate}{other_key}"), "belong together"),
        (format!("{certificate}{locked}"), "passphrase"),
        (both[..both.len() - 100].into(), "cut short"),
        (format!("{key}{}", without_a_line(&certificate)), "damaged"),
    ] {
        fs::write(&good.certificate, text).unwrap();
        let files = TlsFiles {
            key: None,
            ..files(None, Some(&good))
        };
        let found = TlsServer::load(&files)
            .err()
            .map(|it| it.to_string())
            .unwrap_or_default();
        assert!(
            found.contains(expected) && found.is_empty() == expected.is_empty(),
            "{expected}: {found}"
        );
    }
}

#[test]
fn a_plain_client_is_told_so_in_the_clear() {
    let (site, mut host) = (Site::new("tcp+tls"), Host::new(RING));
    let mut client = TcpStream::connect(site.address.host_port().unwrap().to_string()).unwrap();
    client.write_all(b"AUTH secret\r\n").unwrap();
    let id = host.reactor.accept(site.incoming(), &host.options, 0);
    let error = host.await_open(id).unwrap_err().to_string();
    assert!(
        error.contains("does not speak TLS") && !error.contains("secret"),
        "{error}"
    );
    host.reactor.close(id);
    let mut reply = String::new();
    client.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("-ERR this port speaks TLS"), "{reply}");
}

#[test]
fn a_plain_server_is_named_whether_it_answers_or_not() {
    for (answer, expected) in [
        ("-ERR unknown command\r\n", "does not speak TLS"),
        ("", "its TLS port"),
    ] {
        let (listener, mut host) = (TcpListener::bind("127.0.0.1:0").unwrap(), Host::new(RING));
        if answer.is_empty() {
            host.options.connect_timeout = Duration::from_millis(200);
        }
        let address = Address::Tls(Box::new(Address::Tcp(
            listener.local_addr().unwrap().into(),
        )));
        let id = host.reactor.connect(&address, &host.options, 0);
        let (mut server, _) = listener.accept().unwrap();
        server.write_all(answer.as_bytes()).unwrap();
        let error = host.await_open(id).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_changed_record_ends_the_stream_after_what_came_before() {
    let (site, mut near, mut far) = (Site::new("tcp+tls"), Host::new(RING), Host::new(RING));
    let (client, server) = site.join(&mut near, &mut far);
    near.blocking(client).write_all(b"first").unwrap();
    near.reactor.strip_tls(client);
    near.blocking(client)
        .write_all(&[&[23, 3, 3, 0, 40][..], &[7; 40]].concat())
        .unwrap();
    far.blocking(server).expect(b"first");
    assert!(matches!(far.blocking(server).failure(), Error::Tls(_)));
}

#[test]
fn an_open_stream_is_served_between_handshakes() {
    let (site, mut near, mut far) = (Site::new("tcp+tls"), Host::new(RING), Host::new(RING));
    let (client, server) = site.join(&mut near, &mut far);
    let crowd: Vec<_> = (0..100)
        .map(|_| near.reactor.connect(&site.address, &near.options, 1))
        .collect();
    let accepted: Vec<_> = crowd
        .iter()
        .map(|_| far.reactor.accept(site.incoming(), &far.options, 1))
        .collect();
    let (mut turns, mut events) = (0, Vec::new());
    while accepted
        .iter()
        .any(|&id| far.reactor.status(id) == Status::Connecting)
    {
        // The clients go as far as they can, so that the server always has a queue.
        for _ in &crowd {
            near.reactor
                .poll(&mut events, Some(Duration::ZERO))
                .unwrap();
        }
        far.reactor.poll(&mut events, Some(Duration::ZERO)).unwrap();
        near.blocking(client).write_all(b"x").unwrap();
        far.blocking(server).expect(b"x");
        turns += 1;
    }
    assert!(
        accepted
            .iter()
            .all(|&id| far.reactor.status(id) == Status::Open)
    );
    assert!(turns >= 10, "only {turns} turns");
}

#[test]
fn handshakes_that_are_closed_in_the_queue_let_the_reactor_sleep() {
    let (site, mut host) = (Site::new("tcp+tls"), Host::new(RING));
    let mut clients = Host::new(RING);
    (0..100).for_each(|_| _ = clients.reactor.connect(&site.address, &clients.options, 0));
    let accepted: Vec<_> = (0..100)
        .map(|_| host.reactor.accept(site.incoming(), &host.options, 0))
        .collect();
    (0..100).for_each(|_| {
        clients
            .reactor
            .poll(&mut Vec::new(), Some(Duration::ZERO))
            .unwrap()
    });
    host.reactor
        .poll(&mut Vec::new(), Some(Duration::ZERO))
        .unwrap();
    accepted.into_iter().for_each(|id| host.reactor.abort(id));
    host.reactor
        .poll(&mut Vec::new(), Some(Duration::from_millis(50)))
        .unwrap();
    assert_eq!(host.reactor.park(), None);
}

fn a_close_delivers_the_records_that_waited_for_room(site: &Site) {
    let (mut near, mut far) = (Host::new(RING), Host::new(RING));
    let (client, server) = site.join(&mut near, &mut far);
    let (chunk, mut sent) = (noise(100_000, 1), Vec::new());
    loop {
        match near.reactor.stream(client).write(&chunk) {
            Ok(count) => sent.extend_from_slice(&chunk[..count]),
            Err(error) => break assert_eq!(error.kind(), ErrorKind::WouldBlock),
        }
    }
    near.reactor.close(client);
    assert_eq!(near.reactor.status(client), Status::Closed);
    assert!(!near.reactor.has_delivered());
    thread::scope(|scope| {
        scope.spawn(|| near.finish(client));
        assert!(far.blocking(server).rest() == sent);
        far.finish(server);
    });
}

fn small_reads_lose_nothing(site: &Site) {
    let bytes = noise(200_000, 2);
    site.converse(
        256 << 10,
        |client| client.write_all(&bytes).unwrap(),
        |server| {
            bytes.chunks(7).for_each(|chunk| server.expect(chunk));
            assert_eq!(server.rest(), b"");
        },
    );
}
