//! How long certificates have left. A handshake has checked everything else about a server's.

use std::time::{Duration, SystemTime};

use rdmux_diagnose::Finding;

use crate::settings::Settings;

const WARNING_PERIOD: Duration = Duration::from_secs(14 * 24 * 3600);

/// Checks when rdmux's own certificates expire. Reading the settings has already matched each with its key.
pub(super) fn check_own(settings: &Settings) -> impl Iterator<Item = Finding> {
    let certificates = settings.certificates();
    certificates.map(|(flag, time)| judge(&format!("the certificate in --{flag}"), time))
}

pub(super) fn judge(subject: &str, expires_at: SystemTime) -> Finding {
    let date = humantime::format_rfc3339_seconds(expires_at);
    let finding = |verb| Finding::ok("certificate", format!("{subject} {verb} {date}"));
    match expires_at.duration_since(SystemTime::now()) {
        Ok(left) if left > WARNING_PERIOD => finding("is valid until"),
        Ok(_) => finding("expires soon, at")
            .warn("Renew it. SIGHUP has rdmux read its own certificates again"),
        Err(_) => finding("expired at").fail("Renew it"),
    }
}
