//! Fifty tasks on one link.
//!
//! `cargo run -p rdmux-client --features tokio --example tasks -- URL`

use rdmux_client::aio::Client;
use rdmux_client::{Resp3Frame, Result};
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args()
        .nth(1)
        .unwrap_or("redis://127.0.0.1:6380".into());
    let client = Client::open(url).await?;
    let mut tasks = JoinSet::new();
    for _ in 0..50 {
        let client = client.clone();
        tasks.spawn(async move { client.call(["INCR", "hits"]).await });
    }
    tasks
        .join_all()
        .await
        .into_iter()
        .try_for_each(|reply| reply.map(drop))?;
    println!("{:?}", client.call(["GET", "hits"]).await?.as_str());
    Ok(())
}
