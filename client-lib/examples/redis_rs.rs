//! A redis-rs program in which only the lines that connect have changed.
//!
//! `cargo run -p rdmux-client --features redis,tokio --example redis_rs -- URL`

use redis::{AsyncCommands, Commands, RedisResult};

#[tokio::main]
async fn main() -> RedisResult<()> {
    let url = std::env::args()
        .nth(1)
        .unwrap_or("redis://127.0.0.1:6380".into());

    // Was: redis::Client::open(url)?.get_connection()?
    let mut blocking = rdmux_client::Connection::open(&url)?;
    let () = Commands::set(&mut blocking, "answer", 41)?;

    // Was: redis::Client::open(url)?.get_multiplexed_async_connection().await?
    let mut multiplexed = rdmux_client::aio::multiplexed(&url).await?;
    let answer: i64 = AsyncCommands::incr(&mut multiplexed, "answer", 1).await?;
    println!("{answer}");
    Ok(())
}
