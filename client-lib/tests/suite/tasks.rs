//! The asynchronous handle and connection.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use rdmux_client::aio::Client;
use rdmux_client::{Config, Error, Frame, Pipeline, Resp3Frame};
use rdmux_testkit::{Module, Server, eventually, noise};
use tokio::task::JoinSet;

use crate::route::{Route, block_on, suite, text};

suite!(
    tasks_share_one_link_and_dropped_futures_shift_nothing,
    a_blocking_command_stalls_nobody,
    a_connection_holds_the_state_that_a_handle_refuses,
    a_timeout_and_a_killed_server_are_survived,
);

fn tasks_share_one_link_and_dropped_futures_shift_nothing(route: &mut Route) {
    let mut direct = route.direct();
    let before = direct.info("total_connections_received");
    block_on(async {
        let client = Client::open(route.with("protocol=3&db=1")).await.unwrap();
        let mut tasks = JoinSet::new();
        for task in 0..50 {
            let client = client.clone();
            tasks.spawn(async move {
                for round in 0..100 {
                    {
                        let mut abandoned = pin!(client.call(["ECHO", "abandoned"]));
                        let _ =
                            poll_fn(|context| Poll::Ready(abandoned.as_mut().poll(context))).await;
                        if round % 2 == 0 {
                            tokio::task::yield_now().await;
                        }
                    }
                    let word = format!("{task}:{round}");
                    assert_eq!(text(client.call(["ECHO", &word]).await.unwrap()), word);
                }
                let key = task.to_string();
                let twice = Pipeline::from_iter([["INCR", &key]; 2]);
                assert_eq!(
                    text(client.transaction(&twice).await.unwrap().remove(1)),
                    "2"
                );
                assert_eq!(text(client.pipeline(&twice).await.unwrap().remove(0)), "3");
            });
        }
        let value = noise(64 << 20);
        assert!(
            client
                .call([&b"ECHO"[..], &value])
                .await
                .unwrap()
                .as_bytes()
                == Some(&value)
        );
        assert!(matches!(
            client.call(["COMMAND"]).await,
            Ok(Frame::Array { .. })
        ));
        tasks.join_all().await;
    });
    // Valkey's RDMA link is counted on a connection of its own, and both are kept.
    let ledgers = u64::from(direct.call("CLIENT LIST").contains("rdmux-claim"));
    assert_eq!(
        direct.info("total_connections_received") - before,
        1 + ledgers
    );
    eventually("the link closes", || {
        direct.info("connected_clients") == 1 + 2 * ledgers
    });
}

fn a_blocking_command_stalls_nobody(route: &mut Route) {
    let mut direct = route.direct();
    block_on(async {
        let client = Client::open(route.with("db=1")).await.unwrap();
        let pop =
            |client: Client| tokio::spawn(async move { client.call(["BLPOP", "q", "0"]).await });
        let quitter = pop(client.clone());
        eventually("it blocks", || direct.info("blocked_clients") == 1);
        quitter.abort();
        eventually("it lets go", || direct.info("blocked_clients") == 0);

        let waiter = pop(client.clone());
        eventually("it blocks", || direct.info("blocked_clients") == 1);
        client.call(["RPUSH", "q", "job"]).await.unwrap();
        assert_eq!(text(waiter.await.unwrap().unwrap()), "q job");
    });
}

fn a_connection_holds_the_state_that_a_handle_refuses(route: &mut Route) {
    block_on(async {
        let client = Client::open(&route.url).await.unwrap();
        for words in [
            &["SELECT", "1"][..],
            &["MULTI"],
            &["WATCH", "k"],
            &["SUBSCRIBE", "c"],
            &["WAIT", "0", "0"],
        ] {
            assert!(
                matches!(client.call(words).await, Err(Error::Misuse(_))),
                "{words:?}"
            );
        }
        let durable = Pipeline::from_iter([["SET", "k", "value"], ["WAIT", "0", "0"]]);
        assert_eq!(client.pipeline(&durable).await.unwrap().len(), 2);

        let mut connection = client.connection().await.unwrap();
        let mut buffer = [0; 8];
        assert_eq!(
            connection.call_into(["GET", "k"], &mut buffer).await,
            Ok(Some(5))
        );
        connection.call(["WATCH", "k"]).await.unwrap();
        client.call(["DEL", "k"]).await.unwrap();
        assert_eq!(connection.transaction(&Pipeline::new()).await, Ok(None));

        connection.call(["WATCH", "k"]).await.unwrap();
        let brief = Duration::from_millis(20);
        tokio::time::timeout(brief, connection.call(["BLPOP", "q", "0"]))
            .await
            .unwrap_err();
        assert_eq!(connection.call(["PING"]).await, Err(Error::StateLost));

        connection.call(["SUBSCRIBE", "c"]).await.unwrap();
        tokio::time::timeout(brief, connection.next_push())
            .await
            .unwrap_err();
        client.call(["PUBLISH", "c", "news"]).await.unwrap();
        assert_eq!(
            text(connection.next_push().await.unwrap()),
            "message c news"
        );
    });
}

fn a_timeout_and_a_killed_server_are_survived(route: &mut Route) {
    block_on(async {
        let mut config: Config = route.with("db=1").parse().unwrap();
        let patient = Client::open(&config).await.unwrap();
        config.reply_timeout = Some(Duration::from_secs(2));
        let hasty = Client::open(config).await.unwrap();
        route.server.process.pause();
        assert!(matches!(
            hasty.call(["ECHO", "late"]).await,
            Err(Error::Timeout(_))
        ));
        route.server.process.resume();
        assert_eq!(text(hasty.call(["ECHO", "next"]).await.unwrap()), "next");

        let (client, mut direct) = (patient.clone(), route.direct());
        direct.call("CLIENT PAUSE 600000 WRITE");
        let pipeline = Pipeline::from_iter([["GET", "n"], ["INCR", "n"], ["GET", "n"]]);
        let caller = tokio::spawn(async move { client.pipeline(&pipeline).await.unwrap_err() });
        eventually("it is halfway", || direct.info("blocked_clients") == 1);
        route.server.process.kill();
        assert!(matches!(caller.await.unwrap(), Error::Lost(_)));
        assert!(
            !patient
                .call(["INCR", "n"])
                .await
                .unwrap_err()
                .may_have_run()
        );

        route.server.restart();
        assert_eq!(text(patient.call(["INCR", "n"]).await.unwrap()), "1");
        assert_eq!(route.direct().call("SELECT 1; EXISTS n"), "+OK\r\n:1\r\n");
    });
}

#[test]
fn a_command_that_blocks_without_saying_so_stalls_nobody() {
    let module = Module::build();
    let server = Server::redis(&["--loadmodule", &module.path()]);
    let mut direct = server.client();
    block_on(async {
        let client = Client::open(server.url()).await.unwrap();
        for (command, count) in ["TS.READ k 0 BLOCK 0 1", "BLMOVEM a b"]
            .into_iter()
            .zip(1..)
        {
            let (words, caller): (Vec<_>, _) = (command.split(' ').collect(), client.clone());
            tokio::spawn(async move { caller.call(&words[..]).await });
            eventually("it blocks", || direct.info("blocked_clients") == count);
            assert_eq!(text(client.call(["JSON.GET", "k"]).await.unwrap()), "OK");
        }
        let stateful = client.call(["HIMPORT", "PREPARE", "row", "name"]).await;
        assert!(matches!(stateful, Err(Error::Misuse(_))));
    });
}
