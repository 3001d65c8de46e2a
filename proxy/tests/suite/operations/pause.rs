//! `rdmux pause` and `rdmux resume`.

use rdmux_testkit::{Client, Cluster, Server, bulk, encode, eventually, noise};

use super::reload::Configured;
use super::*;
use crate::rig::*;
use crate::routing::cluster_proxy;

const MODES: [&str; 2] = ["shared", "dedicated"];

/// The digest of `return 1`.
const ONE: &str = "e0e1f9fabfc9d4800c877a703b823ac0578ff8db";

/// A primary and its replica, which let in only the user `app` and the default user with the password `pw`.
pub(crate) struct Pair {
    pub(crate) old: Server,
    pub(crate) new: Server,
}

impl Pair {
    pub(crate) fn start() -> Self {
        let flags = "--requirepass pw --masterauth pw --repl-diskless-sync-delay 0 --user app on >secret ~* &* +@all";
        let flags: Vec<_> = flags.split(' ').collect();
        let pair = Self {
            old: Server::redis(&flags),
            new: Server::redis(&flags),
        };
        assert_eq!(
            admin(&pair.new).call(&format!("REPLICAOF 127.0.0.1 {}", pair.old.port)),
            OK
        );
        eventually("the replica is in step", || {
            admin(&pair.old)
                .call("INFO replication")
                .contains("state=online")
        });
        pair
    }

    /// Follows docs/recipes.md.
    pub(crate) fn switch_over(&self, proxies: &[&Configured], settings: &str) {
        proxies.iter().for_each(|it| pause(&it.proxy));
        assert_eq!(
            admin(&self.old).call(&format!("FAILOVER TO 127.0.0.1 {}", self.new.port)),
            OK
        );
        eventually("it is promoted", || {
            admin(&self.new).call("ROLE").contains("master")
        });
        for it in proxies {
            it.ask_for_reload(&upstream(&self.new, settings));
            assert!(resume(&it.proxy).contains(&self.new.url()));
        }
    }
}

pub(crate) fn admin(server: &Server) -> Client {
    let mut client = server.client();
    assert_eq!(client.call("AUTH pw"), OK);
    client
}

pub(crate) fn upstream(server: &Server, settings: &str) -> String {
    format!("upstream = '{}'\nthreads = 2\n{settings}", server.url())
}

fn start_pause(proxy: &Rdmux) -> Process {
    Process::spawn(&mut rdmux(&["pause", &proxy.url, "--timeout", "10m"]))
}

fn pause(proxy: &Rdmux) {
    let mut command = start_pause(proxy);
    assert!(command.wait().success(), "{}", command.output());
}

fn resume(proxy: &Rdmux) -> String {
    let (is_ok, output) = outcome(&mut rdmux(&["resume", &proxy.url]));
    assert!(is_ok && !output.contains("warning"), "{output}");
    output
}

#[test]
fn clients_carry_on_at_the_new_server_unless_they_have_state_at_the_old() {
    for mode in MODES {
        let (pair, mode) = (
            Pair::start(),
            format!("mode = '{mode}'\nrequest-timeout = '20s'"),
        );
        let it = Configured::new(&upstream(&pair.old, &mode));
        let client = |commands: &str| {
            let mut client = it.proxy.client();
            let replies = client.call(&format!("AUTH app secret; {commands}"));
            assert!(!replies.contains("\n-"), "{replies}");
            client
        };
        let mut plain = client("HELLO 3; SELECT 2; CLIENT SETNAME plain; SET k before");
        let long = format!("return 2 --{}", "x".repeat(200_000));
        let digest = plain.call_with(&[b"SCRIPT", b"LOAD", long.as_bytes()]);
        let digest = str::from_utf8(&digest[5..45]).unwrap();
        plain.write(
            &[
                encode(&["MULTI"]),
                encode(&["EVAL", "return 1", "0"]),
                encode(&["EXEC"]),
            ]
            .concat(),
        );
        assert_eq!([(); 3].map(|()| plain.text())[2], "*1\r\n:1\r\n");
        let mut stateful = [
            "WATCH k",
            "SUBSCRIBE news",
            "HELLO 3; CLIENT TRACKING ON",
            "MULTI; SELECT 1; EXEC",
        ]
        .map(client);
        let mut blocked = client("PING");
        blocked.send("BLPOP jobs 0");
        eventually("it is blocked", || {
            admin(&pair.old).info("blocked_clients") == 1
        });

        pair.switch_over(&[&it], &mode);
        assert_eq!(
            plain.call(&format!("GET k; GET none; CLIENT GETNAME; ACL WHOAMI; EVALSHA {ONE} 0; EVALSHA {digest} 0; SET k after")),
            "$6\r\nbefore\r\n_\r\n$5\r\nplain\r\n$3\r\napp\r\n:1\r\n:2\r\n+OK\r\n"
        );
        assert_eq!(
            admin(&pair.new).call("SELECT 2; GET k"),
            "+OK\r\n$5\r\nafter\r\n"
        );
        stateful.iter_mut().for_each(|it| assert_eq!(it.rest(), ""));
        assert!(blocked.text().starts_with("-UNBLOCKED"));
    }
}

#[test]
fn a_pause_waits_for_an_open_transaction_and_a_large_request_and_holds_what_follows() {
    for mode in MODES {
        let server = Server::redis(&[]);
        let proxy = proxy(&server.url(), &["--mode", mode, "--metrics", ":0"]);
        let (mut queuing, mut sending, mut direct) =
            (served(&proxy), served(&proxy), server.client());
        let mut watching = served(&proxy);
        assert_eq!(watching.call("WATCH w"), OK);
        assert_eq!(queuing.call("MULTI; INCR n"), "+OK\r\n+QUEUED\r\n");
        let large = encode(&[&b"SET"[..], b"large", &noise(3 << 20)]);
        sending.write(&large[..2 << 20]);
        eventually("the request has begun", || {
            direct.info("total_net_input_bytes") > 1 << 20
        });

        let mut command = start_pause(&proxy);
        eventually("it is pausing", || metric(&proxy, "paused") == 1.0);
        queuing.send("INCR n; EXEC; INCR n");
        assert_eq!(
            [queuing.text(), queuing.text()],
            ["+QUEUED\r\n", "*2\r\n:1\r\n:2\r\n"]
        );
        assert!(!command.has_exited());
        sending.write(&[&large[2 << 20..], &encode(&["INCR", "n"])].concat());
        assert!(command.wait().success() && sending.text() == OK);
        let mut newcomer = proxy.client();
        newcomer.send("INCR n");
        eventually("all four are there", || {
            status(&proxy)["clients"].as_array().unwrap().len() == 4
        });
        assert_eq!(direct.call("GET n").as_bytes(), bulk("2"));
        assert!(status(&proxy)["pause_seconds_left"].as_f64().unwrap() > 0.0);

        resume(&proxy);
        let mut counts = [queuing.text(), sending.text(), newcomer.text()];
        counts.sort();
        assert_eq!(counts, [":3\r\n", ":4\r\n", ":5\r\n"]);
        assert!(
            watching
                .call("MULTI; SET w 1; EXEC")
                .ends_with("*1\r\n+OK\r\n")
        );
    }
}

#[test]
fn a_wait_passes_and_earlier_errors_or_one_off_scripts_spoil_nothing() {
    for mode in MODES {
        let (pair, mode) = (Pair::start(), format!("mode = '{mode}'"));
        let it = Configured::new(&upstream(&pair.old, &mode));
        let mut client = it.proxy.client();
        client.call("AUTH app wrong; AUTH app secret; GET; SELECT 1; MULTI; SET a; DISCARD");
        for number in 0..600 {
            client.call_with(&[b"EVAL", format!("return {}", number + 2).as_bytes(), b"0"]);
            client.call_with(&[b"EVAL", b"return 1", b"0"]);
        }
        assert_eq!(client.call("SET k v"), OK);
        pause(&it.proxy);
        assert_eq!(client.call_with(&[b"wait", b"1", b"0"]), b":1\r\n");
        // It starts as a WAIT does.
        client.write(&encode(&["INCR", "n", "more"]));
        client.send(&format!("GET k; EVALSHA {ONE} 0"));
        pair.switch_over(&[&it], &mode);
        assert!(client.text().contains("'incr'"));
        assert_eq!([client.text(), client.text()], ["$1\r\nv\r\n", ":1\r\n"]);
    }
}

#[test]
fn clients_outlast_a_restart_of_the_server_in_a_pause() {
    for mode in MODES {
        let mut server = Server::redis(&[]);
        let proxy = proxy(&server.url(), &["--mode", mode]);
        let mut client = served(&proxy);
        assert_eq!(
            client.call_with(&[b"SCRIPT", b"LOAD", b"return 1"]),
            bulk(ONE)
        );
        pause(&proxy);
        server.process.kill();
        let mut newcomer = proxy.client();
        newcomer.send("PING");
        client.send(&format!("EVALSHA {ONE} 0"));
        eventually("both are held", || {
            status(&proxy)["clients"].as_array().unwrap().len() == 2
        });
        server.restart();
        resume(&proxy);
        assert_eq!([client.text(), newcomer.text()], [":1\r\n", PONG]);
    }
}

#[test]
fn a_wait_vouches_for_no_write_that_went_to_the_old_server() {
    for mode in MODES {
        let mut server = Server::redis(&[]);
        let proxy = proxy(&server.url(), &["--mode", mode]);
        let (mut writer, mut reader) = (served(&proxy), served(&proxy));
        assert_eq!(writer.call("SET k v"), OK);
        pause(&proxy);
        server.restart();
        resume(&proxy);
        assert_eq!(reader.call("WAIT 0 0"), ":0\r\n");
        let replies = writer.call("GET k; WAIT 0 0");
        assert!(
            replies.starts_with("$-1\r\n-ERR") && replies.contains("may have been lost"),
            "{replies}"
        );
        assert_eq!(writer.call("SET k v; WAIT 0 0"), "+OK\r\n:0\r\n");
    }
}

#[test]
fn a_pause_waits_for_a_client_that_has_turned_replies_on() {
    let server = Server::redis(&[]);
    let (proxy, mut direct) = (proxy(&server.url(), &["--metrics", ":0"]), server.client());
    let mut client = served(&proxy);
    assert_eq!(client.call("CLIENT REPLY ON"), OK);
    assert_eq!(direct.call("CLIENT PAUSE 600000 WRITE"), OK);
    client.send("INCR n");
    eventually("it is held", || direct.info("blocked_clients") == 1);
    assert!(!outcome(&mut rdmux(&["pause", &proxy.url, "--timeout", "1s"])).0);
    direct.call("CLIENT UNPAUSE");
    assert_eq!(client.text(), ":1\r\n");
}

#[test]
fn a_script_outlasts_its_senders_password_and_strangers_who_send_it_too() {
    for mode in MODES {
        let (pair, mode) = (Pair::start(), format!("mode = '{mode}'"));
        let it = Configured::new(&upstream(&pair.old, &mode));
        let (mut client, load) = (it.proxy.client(), encode(&["SCRIPT", "LOAD", "return 1"]));
        assert_eq!(client.call("AUTH app secret"), OK);
        client.write(&load);
        assert_eq!(client.reply(), bulk(ONE));
        for server in [&pair.old, &pair.new] {
            assert_eq!(admin(server).call("ACL SETUSER app resetpass >newer"), OK);
        }
        assert_eq!(client.call("HELLO 2 AUTH app newer").as_bytes()[0], b'*');
        for number in 0..10 {
            let mut stranger = it.proxy.client();
            stranger.write(&[encode(&["AUTH", "app", &number.to_string()]), load.clone()].concat());
            assert!(
                [stranger.text(), stranger.text()]
                    .iter()
                    .all(|it| it.starts_with('-'))
            );
        }
        pair.switch_over(&[&it], &mode);
        assert_eq!(client.call(&format!("EVALSHA {ONE} 0")), ":1\r\n");
    }
}

#[test]
fn a_script_is_loaded_only_with_the_rights_of_its_sender() {
    let mut server = Server::redis(&["--user", "plain", "on", "nopass", "+@all", "-@scripting"]);
    let proxy = proxy(&server.url(), &[]);
    let mut client = served(&proxy);
    assert_eq!(client.call("AUTH plain x"), OK);
    assert!(
        client
            .call_with(&[b"EVAL", b"return 1", b"0"])
            .starts_with(b"-NOPERM")
    );
    pause(&proxy);
    server.restart();
    let (is_ok, output) = outcome(&mut rdmux(&["resume", &proxy.url]));
    assert!(is_ok && output.contains("NOPERM"), "{output}");
    assert_eq!(
        server.client().call(&format!("SCRIPT EXISTS {ONE}")),
        "*1\r\n:0\r\n"
    );
}

#[test]
fn a_pause_ends_by_itself_and_holds_no_more_than_the_limits() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(
        &cluster,
        &["--max-total-buffer", "16MiB", "--metrics", ":0"],
    );
    let (mut flooding, mut queuing) = (served(&proxy), served(&proxy));
    assert_eq!(queuing.call("MULTI"), OK);
    let (is_ok, output) = outcome(&mut rdmux(&["pause", &proxy.url, "--timeout", "200ms"]));
    assert!(!is_ok && output.contains("still busy"), "{output}");
    assert_eq!(queuing.call("DISCARD"), OK);
    let (is_ok, output) = outcome(&mut rdmux(&["resume", &proxy.url]));
    assert!(!is_ok && output.contains("ended by itself"), "{output}");

    pause(&proxy);
    let requests = encode(&[&b"SET"[..], b"k", &noise(100_000)]).repeat(640);
    let mut writer = flooding.socket().try_clone().unwrap();
    let writing = std::thread::spawn(move || writer.write_all(&requests).unwrap());
    eventually("requests are held", || {
        metric(&proxy, "buffered_bytes") > 0.0
    });
    assert!(metric(&proxy, "buffered_bytes") < 16e6 && !writing.is_finished());
    // A second pause sets the time that is left.
    outcome(&mut rdmux(&["pause", &proxy.url, "--timeout", "100ms"]));
    (0..640).for_each(|_| assert_eq!(flooding.text(), OK));
    writing.join().unwrap();
}

#[test]
fn it_stays_paused_after_a_reload_that_failed_and_is_not_taken_over() {
    let server = Server::redis(&[]);
    let it = Configured::new(&upstream(&server, ""));
    pause(&it.proxy);
    let successor = [
        "proxy",
        "--take-over",
        "--listen",
        &it.proxy.url,
        "--upstream",
        &server.url(),
    ];
    let (is_ok, output) = outcome(&mut rdmux(&successor));
    assert!(!is_ok && output.contains("paused"), "{output}");
    it.ask_for_reload("upstream = ':1'");
    let (is_ok, output) = outcome(&mut rdmux(&["resume", &it.proxy.url]));
    assert!(!is_ok && output.contains("reload failed"), "{output}");
    it.ask_for_reload(&upstream(&server, ""));
    resume(&it.proxy);
    assert_eq!(it.proxy.client().call("PING"), PONG);
}
