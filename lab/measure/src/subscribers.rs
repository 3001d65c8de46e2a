//! `rdmux-measure subscribers`: what a message to many subscribers costs the server, directly and with
//! `--share-subscriptions`.

use anyhow::{Result, ensure};
use rdmux_bench::rdmux;
use rdmux_testkit::{Client, Server, encode};

use crate::turns::in_turns;

const CHANNELS: usize = 10;

#[derive(Debug, clap::Args)]
pub(crate) struct Subscribers {
    /// How many subscribers are spread over ten channels
    #[arg(long, default_value = "5000")]
    count: usize,
    /// How many messages each subscriber gets in one round
    #[arg(long, default_value = "20", value_parser = clap::value_parser!(u16).range(1..))]
    messages: u16,
    /// How many times to run each route
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

impl Subscribers {
    pub(crate) fn run(&self) -> Result<()> {
        let limit = (self.count + 100).to_string();
        let servers = [(); 2].map(|()| Server::redis(&["--maxclients", &limit]));
        let proxy = rdmux("proxy --share-subscriptions", ":0", &servers[1].url())?;
        let mut subscribers = [servers[0].url(), proxy.url.clone()].map(|url| self.subscribe(&url));
        let connections = servers
            .each_ref()
            .map(|it| it.client().info("connected_clients") - 1);
        let [direct, shared] = in_turns(self.rounds, |side| {
            self.server_microseconds(&servers[side], &mut subscribers[side])
        })?;
        println!(
            "{} subscribers on {CHANNELS} channels, by TCP: the server's processor time in µs a message, as median \
             (least–most)",
            self.count
        );
        println!("direct: {direct:.1}, with {} connections", connections[0]);
        println!("shared: {shared:.1}, with {} connections", connections[1]);
        println!("ratio:  {:.3}", shared.median / direct.median);
        Ok(())
    }

    fn subscribe(&self, url: &str) -> Vec<Client> {
        let subscribe = |number| {
            let mut client = Client::connect(url);
            client.call(&format!("SUBSCRIBE {}", number % CHANNELS));
            client
        };
        (0..self.count).map(subscribe).collect()
    }

    /// Publishes straight to the server, one message at a time, and checks what each subscriber gets.
    fn server_microseconds(&self, server: &Server, subscribers: &mut [Client]) -> Result<f64> {
        let (mut publisher, before) = (server.client(), server.process.cpu_time());
        for number in 0..self.messages {
            let text = format!("{number:064}");
            for channel in 0..CHANNELS {
                publisher.call(&format!("PUBLISH {channel} {text}"));
            }
            for (index, subscriber) in subscribers.iter_mut().enumerate() {
                let message = encode(&["message", &(index % CHANNELS).to_string(), &text]);
                ensure!(
                    subscriber.reply() == message,
                    "subscriber {index} missed message {number}"
                );
            }
        }
        let used = server.process.cpu_time().saturating_sub(before);
        Ok(used.as_secs_f64() * 1e6 / (f64::from(self.messages) * CHANNELS as f64))
    }
}
