//! Load from tasks that share one handle of a Rust client library, on one thread.

use std::time::Instant;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use rdmux_client::{Command, Frame, Pipeline, aio};
use redis::aio::MultiplexedConnection;
use tokio::task::JoinSet;

use crate::load::{KEY, Load};

#[derive(Debug, clap::Args)]
pub(crate) struct Run {
    /// The server
    url: String,
    /// As in get:64:50:1, for command, value size, tasks and pipeline
    load: Load,
    /// How many requests to make
    requests: usize,
    /// Use redis-rs's multiplexed connection instead of rdmux-client
    #[arg(long)]
    redis_rs: bool,
}

#[derive(Clone)]
enum Handle {
    Rdmux(aio::Client),
    RedisRs(MultiplexedConnection),
}

impl Run {
    pub(crate) fn run(&self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(self.measure())
    }

    async fn measure(&self) -> Result<()> {
        let handle = match self.redis_rs {
            true => {
                // Neither library is given a timer for each request.
                let settings = redis::AsyncConnectionConfig::new().set_response_timeout(None);
                let client = redis::Client::open(self.url.replace("tcp://", "redis://"))?;
                Handle::RedisRs(
                    client
                        .get_multiplexed_async_connection_with_config(&settings)
                        .await?,
                )
            }
            false => Handle::Rdmux(aio::Client::open(&self.url).await?),
        };
        let (load, start, mut tasks) = (self.load, Instant::now(), JoinSet::new());
        let calls = self.requests.div_ceil(load.clients * load.pipeline);
        let value: &'static [u8] = vec![b'x'; load.size].leak();
        for _ in 0..load.clients {
            let mut handle = handle.clone();
            tasks.spawn(async move {
                let words = [load.command.as_bytes(), KEY.as_bytes(), value];
                let words = &words[..if load.command == "set" { 3 } else { 2 }];
                let mut micros = Vec::with_capacity(calls);
                for _ in 0..calls {
                    let sent = Instant::now();
                    handle.call(words, load.pipeline).await?;
                    micros.push(sent.elapsed().as_micros() as u64);
                }
                anyhow::Ok(micros)
            });
        }
        let results = tasks.join_all().await;
        let rate = (calls * load.clients * load.pipeline) as f64 / start.elapsed().as_secs_f64();
        let mut latencies = Histogram::<u64>::new(3)?;
        for micros in results {
            micros?
                .into_iter()
                .try_for_each(|time| latencies.record(time))?;
        }
        let [least, p50, p95, p99, most] =
            [0.0, 0.5, 0.95, 0.99, 1.0].map(|q| latencies.value_at_quantile(q) as f64 / 1e3);
        let mean = latencies.mean() / 1e3;
        println!(
            "\"{}\",{rate:.2},{mean:.3},{least},{p50},{p95},{p99},{most}",
            load.command.to_uppercase()
        );
        Ok(())
    }
}

impl Handle {
    async fn call(&mut self, words: &[&[u8]], pipeline: usize) -> Result<()> {
        let command = || {
            let mut command = redis::Cmd::new();
            words.iter().for_each(|word| _ = command.arg(word));
            command
        };
        match (self, pipeline) {
            (Self::Rdmux(client), 1) => ensure!(client.call(words).await? != Frame::Null),
            (Self::Rdmux(client), _) => {
                let commands: Pipeline = (0..pipeline).map(|_| Command::from(words)).collect();
                ensure!(client.pipeline(&commands).await?.len() == pipeline);
            }
            (Self::RedisRs(connection), 1) => {
                ensure!(
                    command().query_async::<redis::Value>(connection).await? != redis::Value::Nil
                );
            }
            (Self::RedisRs(connection), _) => {
                let mut commands = redis::pipe();
                (0..pipeline).for_each(|_| _ = commands.add_command(command()));
                ensure!(
                    commands
                        .query_async::<Vec<redis::Value>>(connection)
                        .await?
                        .len()
                        == pipeline
                );
            }
        }
        Ok(())
    }
}
