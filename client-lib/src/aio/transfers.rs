//! The links on which a [`Client`](super::Client) moves values to and from its callers' memory.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Semaphore;

use super::{Connection, within};
use crate::exchange::Exchange;
use crate::pool::SHORTAGE_PAUSE;
use crate::{Config, Result};

#[derive(Debug)]
pub(super) struct Transfers {
    /// One for each link that may be in use.
    permits: Arc<Semaphore>,
    idle: Mutex<Vec<(Connection, Arc<()>)>>,
    /// Each link that is open or being opened holds a clone, so its reference count counts them.
    link_count: Arc<()>,
}

impl Transfers {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            permits: Arc::new(Semaphore::new(
                config.max_links.clamp(1, Semaphore::MAX_PERMITS),
            )),
            idle: Mutex::default(),
            link_count: Arc::default(),
        }
    }

    /// Dropping the future closes its link, so that nothing touches the caller's memory afterwards.
    pub(super) async fn run<'a>(
        &self,
        exchange: Exchange<'a>,
        config: &Config,
    ) -> Result<Exchange<'a>> {
        let take = async {
            loop {
                let permit = Arc::clone(&self.permits)
                    .acquire_owned()
                    .await
                    .expect("it is never closed");
                if let Some(link) = self.idle().pop() {
                    return Ok((link, permit));
                }
                let member = Arc::clone(&self.link_count);
                match Connection::open(config).await {
                    Ok(connection) => return Ok(((connection, member), permit)),
                    Err(error) if error.is_shortage() && Arc::strong_count(&member) > 2 => {
                        tokio::spawn(async move {
                            tokio::time::sleep(SHORTAGE_PAUSE).await;
                            drop(permit);
                        });
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        let (mut link, _permit) = within(config.reply_timeout, take).await?;
        let result = link.0.run(exchange).await;
        self.idle().push(link);
        result
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Connection, Arc<()>)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
