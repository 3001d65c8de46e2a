//! Programs written for redis-rs.

use std::collections::HashMap;

use rdmux_client::{Connection, aio};
use redis::{ErrorKind, RedisResult, Script, ServerErrorKind};

use crate::route::{Route, block_on, suite};

suite!(typed_commands_pipelines_and_scripts_work);

const DOUBLE: &str = "return 2 * redis.call('GET', KEYS[1])";

fn typed_commands_pipelines_and_scripts_work(route: &mut Route) {
    route.direct().call("CONFIG SET requirepass pw");
    for protocol in [2, 3] {
        let url = route.with(&format!("password=pw&db=1&protocol={protocol}"));
        blocking(&mut Connection::open(&url).unwrap()).unwrap();
        block_on(async {
            asynchronous(&mut aio::multiplexed_with_config(&url, patient()).await?).await?;
            asynchronous(&mut aio::Client::open(&url).await?).await?;
            asynchronous(&mut aio::Connection::open(&url).await?).await
        })
        .unwrap();
    }
}

fn patient() -> redis::AsyncConnectionConfig {
    redis::AsyncConnectionConfig::new().set_response_timeout(None)
}

fn blocking(connection: &mut impl redis::ConnectionLike) -> RedisResult<()> {
    use redis::Commands;
    assert!(connection.get_db() == 1 && connection.check_connection());
    let () = connection.hset("h", "f", 7)?;
    assert_eq!(
        connection.hgetall("h"),
        Ok(HashMap::from([("f".to_owned(), 7)]))
    );
    let () = connection.set("n", 1)?;
    let (next,): (i64,) = redis::transaction(connection, &["n"], |connection, pipe| {
        let value: i64 = connection.get("n")?;
        pipe.set("n", value + 1).ignore().get("n").query(connection)
    })?;
    assert_eq!(
        (next, Script::new(DOUBLE).key("n").invoke(connection)?),
        (2, 4)
    );

    let wrong = connection.incr::<_, _, i64>("h", 1).unwrap_err();
    assert_eq!(wrong.code(), Some("WRONGTYPE"));
    let aborted = redis::pipe()
        .atomic()
        .cmd("NOSUCH")
        .exec(connection)
        .unwrap_err();
    assert_eq!(
        aborted.kind(),
        ErrorKind::Server(ServerErrorKind::ExecAbort)
    );
    Ok(())
}

async fn asynchronous(
    connection: &mut (impl redis::aio::ConnectionLike + Send + Sync),
) -> RedisResult<()> {
    use redis::AsyncCommands;
    let large = vec![7_u8; 2 << 20];
    let () = connection.set("large", &large).await?;
    assert!(connection.get::<_, Vec<u8>>("large").await? == large);
    for pipe in [&mut redis::pipe(), redis::pipe().atomic()] {
        let replies = pipe
            .set("n", 4)
            .ignore()
            .incr("n", 1)
            .query_async(connection)
            .await;
        assert_eq!(replies, Ok((5,)));
    }
    assert_eq!(
        Script::new(DOUBLE).key("n").invoke_async(connection).await,
        Ok(10)
    );
    Ok(())
}
