//! Values that go to and from the caller's own memory, on each kind of handle.

use std::thread;
use std::time::Duration;

use rdmux_client::{Config, Error, Frame, Pool, Resp3Frame, RingSize, aio};
use rdmux_testkit::{eventually, noise};

use crate::route::{Route, block_on, suite, text};

suite!(
    a_batch_has_an_outcome_for_each_buffer,
    threads_share_a_pool_of_bounded_size,
    a_tasks_transfer_holds_up_nobody_and_can_be_dropped,
);

const SIZES: [usize; 6] = [0, 1, (16 << 10) - 1, 16 << 10, 70_000, 1_200_000];

fn config(route: &Route, max_links: usize) -> Config {
    let mut config: Config = route.url.parse().unwrap();
    (config.max_links, config.link.ring_size) = (max_links, RingSize::new(128 << 10).unwrap());
    config
}

fn a_batch_has_an_outcome_for_each_buffer(route: &mut Route) {
    let (mut connection, values) = (route.connection(), SIZES.map(noise));
    let keys = SIZES.map(|size| size.to_string());
    connection.call(["RPUSH", "list", "x"]).unwrap();
    let sets = keys
        .iter()
        .zip(&values)
        .map(|(key, value)| (["SET", key], &value[..]));
    let replies = connection
        .pipeline_from(sets.chain([(["APPEND", "list"], &values[4][..])]))
        .unwrap();
    assert!(
        replies[..6].iter().all(|it| it.as_str() == Some("OK"))
            && matches!(replies[6], Frame::SimpleError { .. })
    );

    let mut buffers = SIZES.map(|size| vec![0; size]);
    let [mut small, mut unused, mut wrong] = [[7; 100]; 3];
    let troubles = [
        (["GET", "70000"], &mut small[..]),
        (["GET", "none"], &mut unused),
        (["GET", "list"], &mut wrong),
    ];
    let gets = keys
        .iter()
        .zip(&mut buffers)
        .map(|(key, buffer)| (["GET", key], &mut buffer[..]));
    let sizes = connection
        .pipeline_into(troubles.into_iter().chain(gets))
        .unwrap();
    assert_eq!(sizes[..2], [Err(Error::BufferTooSmall(70_000)), Ok(None)]);
    assert!(matches!(sizes[2], Err(Error::Server(_))));
    assert_eq!(sizes[3..], SIZES.map(|size| Ok(Some(size))));
    assert!(buffers == values && [small, unused, wrong] == [[7; 100]; 3]);
    assert_eq!(
        connection.pipeline_into(Vec::<([&str; 1], _)>::new()),
        Ok(Vec::new())
    );
}

fn threads_share_a_pool_of_bounded_size(route: &mut Route) {
    let (mut direct, pool) = (route.direct(), Pool::open(config(route, 2)).unwrap());
    let before = direct.info("total_connections_received");
    thread::scope(|scope| {
        let blocked = scope.spawn(|| pool.call(["BLPOP", "jobs", "0"]));
        eventually("one link is taken", || direct.info("blocked_clients") == 1);
        let workers = [1, 2, 3, 4].map(|number: u8| {
            let pool = pool.clone();
            scope.spawn(move || {
                let (key, value, mut buffer) =
                    (number.to_string(), vec![number; 300_000], vec![0; 300_000]);
                pool.call_from(["SET", &key], &value).unwrap();
                pool.call_into(["GET", &key], &mut buffer) == Ok(Some(value.len()))
                    && buffer == value
            })
        });
        let outcomes = workers.map(|it| it.join());
        direct.call("RPUSH jobs one");
        assert!(outcomes.into_iter().all(|it| it.unwrap()));
        assert_eq!(text(blocked.join().unwrap().unwrap()), "jobs one");
    });
    assert!(direct.info("total_connections_received") - before <= 2);
    assert!(matches!(pool.call(["SELECT", "1"]), Err(Error::Misuse(_))));
}

fn a_tasks_transfer_holds_up_nobody_and_can_be_dropped(route: &mut Route) {
    let (config, value) = (config(route, 2), noise(500_000));
    block_on(async {
        let client = aio::Client::open(config).await.unwrap();
        let (mut first, mut second) = (vec![0; value.len()], vec![0; value.len()]);
        let dropped = client.call_into(["BRPOPLPUSH", "none", "other", "0"], &mut first);
        assert!(
            tokio::time::timeout(Duration::from_millis(50), dropped)
                .await
                .is_err()
        );

        let waiting = client.call_into(["BRPOPLPUSH", "jobs", "done", "0"], &mut first);
        let (popped, _) = tokio::join!(waiting, async {
            client.call(["PING"]).await.unwrap();
            client
                .pipeline_from([(["SET", "k"], &value[..])])
                .await
                .unwrap();
            client.call_from(["RPUSH", "jobs"], &value).await.unwrap()
        });
        let sizes = client
            .pipeline_into([(["GET", "k"], &mut second[..])])
            .await
            .unwrap();
        assert_eq!(
            [popped, sizes[0].clone()],
            [Ok(Some(value.len())), Ok(Some(value.len()))]
        );
        assert!(first == value && second == value);
    });
}
