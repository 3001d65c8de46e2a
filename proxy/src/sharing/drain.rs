//! Letting clients go, when the process is stopping.

use super::Sharing;

impl Sharing {
    /// Has each client that may be asked to leave closed once it has had its replies. When the last
    /// has gone, it closes the links.
    pub(crate) fn drain(&mut self) {
        for key in 0..self.clients.capacity() {
            if let Some(client) = self.clients.get_mut(key)
                && !client.is_leaving
                && client.visitor.may_be_sent_away(self.io.reactor.now())
            {
                client.is_leaving = true;
                self.wake(key);
            }
        }
        if self.clients.is_empty() {
            let keys: Vec<usize> = self.links.iter().map(|(key, _)| key).collect();
            for key in keys {
                self.remove_link(key);
            }
            self.pools.clear();
            self.pool_keys.clear();
            self.checker = Default::default();
        }
    }
}
