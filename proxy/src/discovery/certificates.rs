//! A thread that looks at the servers' certificates. Links outlast a certificate's renewal and its expiry, so only a
//! new handshake shows either.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rdmux_client::{Error, RingSize, Stream};

use crate::routes::Routes;

const INTERVAL: Duration = Duration::from_secs(240);

pub(super) fn run(routes: &Arc<Routes>) {
    loop {
        routes.await_location();
        let (settings, destination) = (routes.settings(), routes.current());
        let fallbacks = settings
            .upstreams
            .iter()
            .filter(|it| settings.has_fallback() && !destination.has(&it.address));
        for upstream in destination
            .upstreams()
            .chain(fallbacks)
            .filter(|it| it.address.is_encrypted())
        {
            let mut config = settings.control_config(&upstream.address);
            config.link.ring_size = RingSize::MIN;
            match Stream::connect(config) {
                Ok(stream) => upstream.note_certificate(stream.peer_expires_at()),
                Err(Error::Connect(error)) => upstream.report_failure(&error),
                Err(_) => {}
            }
        }
        thread::sleep(INTERVAL);
    }
}
