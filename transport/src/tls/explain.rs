//! rustls's errors, each as its cause and its cure.

use std::time::{Duration, SystemTime};

use rustls::pki_types::UnixTime;
use rustls::{AlertDescription as Alert, CertificateError as Fault};

use crate::Error;

/// How many of a certificate's names a message lists.
const MAX_NAMES: usize = 8;

/// The other end of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Peer {
    Server,
    Client,
}

impl Peer {
    fn name(self) -> &'static str {
        match self {
            Self::Server => "the server",
            Self::Client => "the client",
        }
    }

    /// The peer's first bytes are no TLS record.
    pub(super) fn speaks_no_tls(self) -> Error {
        Error::Tls(match self {
            Self::Server => "the server does not speak TLS on this port. Use its TLS port, or an address without TLS",
            Self::Client => "the client does not speak TLS, and this is a TLS port. Have it use TLS, as with \
                             `redis-cli --tls` or a rediss:// URL",
        }.into())
    }

    /// The peer left during the handshake. A client that does so is taken for a check that the port
    /// is open, and not for a failure of TLS.
    pub(super) fn hung_up(self) -> Error {
        match self {
            Self::Server => Error::Tls(
                "the server closed the connection during the TLS handshake. Check that this is its TLS port, \
                 and see its log".into(),
            ),
            Self::Client => Error::Refused,
        }
    }

    pub(super) fn timed_out(self, timeout: Duration) -> Error {
        let (peer, cure) = (
            self.name(),
            match self {
                Self::Server => "Check that this is its TLS port: a plain port does not answer",
                Self::Client => "If it is only slow, raise the connect timeout",
            },
        );
        Error::Tls(format!(
            "{peer} did not finish the TLS handshake within {timeout:?}. {cure}"
        ))
    }

    pub(super) fn explain(self, error: &rustls::Error) -> Error {
        let peer = self.name();
        Error::Tls(match error {
            rustls::Error::InvalidCertificate(fault) => {
                format!("{peer}'s certificate {}", self.describe(fault))
            }
            rustls::Error::NoCertificatesPresented => {
                format!(
                    "{peer} showed no certificate, and one is demanded. Give it one that the trusted authority signed"
                )
            }
            rustls::Error::AlertReceived(Alert::CertificateRequired) => {
                format!(
                    "{peer} demands a client certificate. Give one, with its key (--upstream-cert and --upstream-key)"
                )
            }
            rustls::Error::AlertReceived(Alert::CertificateExpired) => {
                format!("{peer} says that this end's certificate has expired. Renew it")
            }
            rustls::Error::AlertReceived(Alert::UnknownCA) => {
                format!(
                    "{peer} does not trust the authority that signed this end's certificate. Give {peer} that authority's certificate"
                )
            }
            rustls::Error::AlertReceived(
                alert @ (Alert::BadCertificate
                | Alert::CertificateUnknown
                | Alert::UnsupportedCertificate),
            ) => {
                format!(
                    "{peer} refused this end's certificate ({alert:?}). Check the certificate's names, dates and authority"
                )
            }
            rustls::Error::AlertReceived(Alert::HandshakeFailure) if self == Self::Server => {
                format!(
                    "{peer} refused the TLS handshake. It may demand a client certificate, or an older cipher; see its log"
                )
            }
            rustls::Error::PeerIncompatible(reason) => {
                format!(
                    "{peer} offers no usable version of TLS, or no usable cipher ({reason:?}). Have it use TLS 1.2 or 1.3"
                )
            }
            other => format!("TLS with {peer} failed: {other}. See its log"),
        })
    }

    fn describe(self, fault: &Fault) -> String {
        let flag = match self {
            Self::Server => "--upstream-ca",
            Self::Client => "--tls-client-ca",
        };
        match (fault, cause(fault)) {
            (Fault::ExpiredContext { not_after, .. }, _) => format!("expired at {}. Renew it", date(*not_after)),
            (Fault::NotValidYetContext { not_before, .. }, _) => {
                format!("is not valid until {}. Check this host's clock", date(*not_before))
            }
            (Fault::NotValidForNameContext { expected, presented }, _) if presented.is_empty() => format!(
                "has no subjectAltName, so it is not valid for the name {}. Issue it again with that name as a subjectAltName",
                expected.to_str()
            ),
            (Fault::NotValidForNameContext { expected, presented }, _) => {
                let names: Vec<_> = presented.iter().take(MAX_NAMES).map(|it| bare(it)).collect();
                format!(
                    "is not valid for the name {}, but for {}. Connect by such a name, or give it as the server name (--upstream-server-name)",
                    expected.to_str(),
                    names.join(", ")
                )
            }
            (Fault::UnknownIssuer | Fault::BadSignature, _) => {
                format!("was not signed by a trusted authority. Name the certificate of the authority that signed it ({flag})")
            }
            (_, Some(webpki::Error::CaUsedAsEndEntity)) if self == Self::Server => {
                format!("is self-signed or an authority's own, and is not among those that are trusted. Add it to the file of authorities ({flag})")
            }
            (_, Some(webpki::Error::CaUsedAsEndEntity)) => "is an authority's own. Have that authority sign one for the client".into(),
            (_, Some(webpki::Error::UnsupportedCertVersion)) => {
                "is of X.509 version 1. Issue it again with an extension such as subjectAltName, which makes it version 3".into()
            }
            _ => format!("cannot be used: {fault}. Issue it again"),
        }
    }
}

/// webpki's error, where rustls has none of its own for it.
pub(super) fn cause(fault: &Fault) -> Option<&webpki::Error> {
    match fault {
        Fault::Other(other) => other.0.downcast_ref(),
        _ => None,
    }
}

/// `db.example` for webpki's `DnsName("db.example")`. The peer chose it, so it is escaped.
fn bare(name: &str) -> String {
    let inner = name.split_once('(').map_or(name, |(_, rest)| rest);
    inner.trim_matches(['"', ')']).escape_debug().to_string()
}

fn date(time: UnixTime) -> humantime::Rfc3339Timestamp {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(time.as_secs()))
}
