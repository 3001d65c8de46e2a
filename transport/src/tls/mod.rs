//! TLS, on rustls: what each end trusts, and what it shows.

mod explain;
mod files;
mod session;
mod verifier;

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::ServerName;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};

use crate::address::without_zone;
use crate::reactor::Session;
use crate::{Address, Error, Options};
pub use files::TlsFiles;
use session::Rustls;
use verifier::ServerVerifier;
pub use verifier::TlsChecks;

/// The settings of the end that connects. Clones share them, and only clones are equal.
///
/// ```no_run
/// use rdmux_transport::{Options, TlsClient, TlsFiles};
///
/// let mut files = TlsFiles::default();
/// files.ca = Some("ca.pem".into());
/// let mut options = Options::default();
/// options.tls_client = Some(TlsClient::load(&files)?.with_server_name("db.example")?);
/// # Ok::<(), rdmux_transport::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsClient {
    config: Shared<ClientConfig>,
    server_name: Option<ServerName<'static>>,
    expires_at: Option<SystemTime>,
}

/// The settings of the end that accepts. Clones share them, and only clones are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsServer {
    config: Shared<ServerConfig>,
    expires_at: Option<SystemTime>,
}

/// The choices that redis-py offers its users, and so the Python package does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsPolicy {
    /// Further authorities, as PEM text.
    pub authorities: Option<String>,
    /// What is asked of the server's certificate.
    pub checks: TlsChecks,
    /// TLS 1.2 is refused.
    pub needs_tls13: bool,
}

impl TlsClient {
    /// Reads the files. With no `ca`, it trusts the system's root certificates.
    pub fn load(files: &TlsFiles) -> Result<Self, Error> {
        Self::load_with(files, &TlsPolicy::default())
    }

    /// It is for rdmux's own use.
    #[doc(hidden)]
    pub fn load_with(files: &TlsFiles, policy: &TlsPolicy) -> Result<Self, Error> {
        let provider = provider();
        let mut trusted = files.authorities()?.unwrap_or_default();
        trusted.extend(
            policy
                .authorities
                .as_deref()
                .map(files::in_text)
                .transpose()?
                .into_iter()
                .flatten(),
        );
        if trusted.is_empty() && policy.checks != TlsChecks::None {
            trusted = files::system_roots()?;
        }
        let verifier = ServerVerifier::new(trusted, policy.checks, Arc::clone(&provider));
        let versions = match policy.needs_tls13 {
            true => &[&rustls::version::TLS13][..],
            false => rustls::DEFAULT_VERSIONS,
        };
        let identity = files.identity(&provider)?;
        let expires_at = identity
            .as_ref()
            .and_then(|it| verifier::expires_at(&it.cert));
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match identity {
            Some(it) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(it))),
            None => builder.with_no_client_auth(),
        };
        // rustls keeps session tickets by server name. The nodes of a cluster may all have one
        // name, so one node's ticket would be offered to another.
        config.resumption = Resumption::disabled();
        Ok(Self {
            config: Shared(Arc::new(config)),
            server_name: None,
            expires_at,
        })
    }

    /// Sets the name that a server's certificate must have. Without it, that is the address's host, or
    /// `localhost` if the address is a path.
    pub fn with_server_name(mut self, name: &str) -> Result<Self, Error> {
        self.server_name = Some(server_name(name)?);
        Ok(self)
    }

    /// When its own certificate expires, if it has one.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.expires_at
    }

    fn system() -> Result<&'static Self, Error> {
        static SYSTEM: OnceLock<TlsClient> = OnceLock::new();
        match SYSTEM.get() {
            Some(client) => Ok(client),
            None => Self::load(&TlsFiles::default()).map(|client| SYSTEM.get_or_init(|| client)),
        }
    }
}

impl TlsServer {
    /// Reads the files. With a `ca`, every client must show a certificate that it signed.
    pub fn load(files: &TlsFiles) -> Result<Self, Error> {
        let provider = provider();
        let identity = files.identity(&provider)?.ok_or(NO_CERTIFICATE)?;
        let verifier = match files.authorities()? {
            Some(trusted) => {
                let roots = verifier::roots(&trusted);
                WebPkiClientVerifier::builder_with_provider(roots, Arc::clone(&provider))
                    .build()
                    .map_err(unusable)?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let expires_at = verifier::expires_at(&identity.cert);
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        if files.ca.is_some() {
            // A client that resumes a session shows no certificate, so its expiry would go unnoticed.
            (config.session_storage, config.send_tls13_tickets) =
                (Arc::new(NoServerSessionStorage {}), 0);
        }
        let config = Shared(Arc::new(config));
        Ok(Self { config, expires_at })
    }

    /// When its certificate expires. It is `None` for one of X.509 version 1.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.expires_at
    }
}

const NO_CERTIFICATE: Error = Error::Unsupported("a TLS listener needs a certificate and its key");

/// The session of a stream that goes to `server`, or else is being accepted.
pub(crate) fn open_session(
    server: Option<&Address>,
    options: &Options,
) -> Result<Box<dyn Session>, Error> {
    let connection = match server {
        Some(server) => {
            let client = options
                .tls_client
                .as_ref()
                .map_or_else(|| TlsClient::system(), Ok)?;
            let host = server.host_port().map_or("localhost", |place| &place.host);
            let name = client
                .server_name
                .clone()
                .map_or_else(|| server_name(host), Ok)?;
            ClientConnection::new(Arc::clone(&client.config.0), name).map(Into::into)
        }
        None => {
            let TlsServer { config, .. } = options.tls_server.as_ref().ok_or(NO_CERTIFICATE)?;
            ServerConnection::new(Arc::clone(&config.0)).map(Into::into)
        }
    };
    Ok(Box::new(Rustls::new(connection.map_err(unusable)?)))
}

fn server_name(host: &str) -> Result<ServerName<'static>, Error> {
    ServerName::try_from(without_zone(host).trim().to_owned()).map_err(|_| {
        let host = host.escape_debug();
        Error::Tls(format!(
            "\"{host}\" cannot be the name in a certificate. Give a host name or an IP address, with no port"
        ))
    })
}

/// AES-128 comes first, since it is the fastest and no weaker than the key exchange.
fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    let first = aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256;
    provider.cipher_suites.sort_by_key(|suite| *suite != first);
    Arc::new(provider)
}

fn unusable(error: impl fmt::Display) -> Error {
    Error::Tls(format!(
        "cannot set TLS up: {error}. Check the certificates"
    ))
}

/// A configuration that never changes, so that [`Options`] can be compared, printed and used after a panic.
#[derive(Clone)]
struct Shared<T>(Arc<T>);

impl<T> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Eq for Shared<T> {}
impl<T> UnwindSafe for Shared<T> {}
impl<T> RefUnwindSafe for Shared<T> {}

impl<T> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
