//! Commands, a transaction and pub/sub on blocking connections.
//!
//! `cargo run -p rdmux-client --example blocking -- URL`

use rdmux_client::{Connection, Pipeline, Resp3Frame, Result};

fn main() -> Result<()> {
    let url = std::env::args()
        .nth(1)
        .unwrap_or("redis://127.0.0.1:6380".into());
    let mut connection = Connection::open(&url)?;
    connection.call(["SET", "greeting", "hello"])?;
    println!("{:?}", connection.call(["GET", "greeting"])?.as_str());

    let mut visit = Pipeline::new();
    visit
        .push(["INCR", "visits"])
        .push(["EXPIRE", "visits", "60"]);
    println!("{:?}", connection.transaction(&visit)?);

    let mut subscriber = Connection::open(&url)?;
    subscriber.call(["SUBSCRIBE", "news"])?;
    connection.call(["PUBLISH", "news", "it works"])?;
    println!("{:?}", subscriber.next_push(None)?);
    Ok(())
}
