//! Large replies between sockets, whose middles the proxy does not read.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::{fs, thread};

use rdmux_testkit::{Client, PATIENCE, Rdmux, Server, bulk, noise};

use crate::rig::*;

#[test]
fn large_values_reach_their_owners_whole_while_others_stall_and_leave() {
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &[]);
    let all = noise(6 << 20);
    let values = [40_000, 262_144, 5 << 20].map(|size| &all[size % 999..][..size]);
    for (key, value) in [b"a", b"b", b"c"].into_iter().zip(values) {
        server.client().call_with(&[b"SET", key, value]);
    }
    let [a, b, c] = values.map(bulk);
    let read_all = |client: &mut Client| {
        assert!(client.reply() == c && client.reply() == b && client.text() == PONG);
        assert!(client.reply() == [b"*3\r\n", &a[..], &b, &a].concat());
    };
    let requests = "GET c; GET b; PING; MGET a b a";
    let mut stalled = proxy.client();
    stalled.send(requests);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut client = proxy.client();
                for _ in 0..5 {
                    let mut leaver = proxy.client();
                    leaver.send(requests);
                    leaver.socket().peek(&mut [0]).unwrap();
                    client.send(requests);
                    drop(leaver);
                    read_all(&mut client);
                }
            });
        }
    });
    read_all(&mut stalled);
}

/// A server that leaves each `GET` to the test, so that a reply can stop at a chosen byte.
fn puppet() -> (Rdmux, Receiver<TcpStream>) {
    let (listener, (sender, links)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut link in listener.incoming().flatten() {
            let sender = sender.clone();
            thread::spawn(move || {
                let lines = BufReader::new(link.try_clone().unwrap()).lines();
                for line in lines.map_while(Result::ok) {
                    match line.as_str() {
                        "GET" => sender.send(link.try_clone().unwrap()).unwrap(),
                        "PING" => link.write_all(PONG.as_bytes()).unwrap(),
                        "RESET" => link.write_all(b"+RESET\r\n").unwrap(),
                        "INFO" => link.write_all(b"$8\r\nrun_id:1\r\n").unwrap(),
                        "ACL" | "HELLO" | "SETNAME" => link.write_all(OK.as_bytes()).unwrap(),
                        _ => {}
                    }
                }
            });
        }
    });
    (proxy(&url, &[]), links)
}

fn pipes(proxy: &Rdmux) -> usize {
    let open = fs::read_dir(format!("/proc/{}/fd", proxy.process.id())).unwrap();
    let targets = open.filter_map(|fd| fd.ok()?.path().read_link().ok());
    (targets.filter(|target| target.to_string_lossy().starts_with("pipe:"))).count()
}

#[test]
fn a_push_is_not_spliced_and_a_value_that_is_cut_short_closes_its_client() {
    let ((proxy, links), value) = (puppet(), bulk(noise(2 << 20)));
    let (mut client, before) = (proxy.client(), pipes(&proxy));
    client.send("GET k");
    let mut link = links.recv_timeout(PATIENCE).unwrap();
    let (start, rest) = value.split_at(20);
    link.write_all(&[b">1\r\n", &value[..], start].concat())
        .unwrap();
    let mut received = vec![0; start.len()];
    client.socket().read_exact(&mut received).unwrap();
    assert_eq!(received, start);

    link.write_all(&rest[..50_000]).unwrap();
    link.shutdown(Shutdown::Write).unwrap();
    client.socket().read_to_end(&mut received).unwrap();
    assert!(received == value[..50_020]);
    assert_eq!(pipes(&proxy), before + 2, "nothing was spliced");
}
