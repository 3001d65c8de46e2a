//! Judging a server's certificate.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{VerifierBuilderError, WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::explain::cause;
use super::files::Certificates;

/// The usual checks, with one addition that OpenSSL has too: a server may show a trusted certificate itself.
///
/// `openssl req -x509` marks a self-signed certificate as an authority's, which webpki does not let a server use.
#[derive(Debug)]
pub(super) struct ServerVerifier {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Certificates,
}

pub(super) fn roots(trusted: &Certificates) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    Arc::new(roots)
}

/// When a chain's first certificate expires. webpki tells that only by judging it at a later time.
pub(super) fn expires_at(chain: &[CertificateDer<'_>]) -> Option<SystemTime> {
    let certificate = webpki::EndEntityCert::try_from(chain.first()?).ok()?;
    let (never, usage) = (
        UnixTime::since_unix_epoch(Duration::MAX),
        webpki::KeyUsage::server_auth(),
    );
    match certificate.verify_for_usage(&[], &[], &[], never, usage, None, None) {
        Err(webpki::Error::CertExpired { not_after, .. }) => {
            Some(SystemTime::UNIX_EPOCH + Duration::from_secs(not_after.as_secs()))
        }
        _ => None,
    }
}

impl ServerVerifier {
    pub(super) fn new(
        trusted: Certificates,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, VerifierBuilderError> {
        let usual =
            WebPkiServerVerifier::builder_with_provider(roots(&trusted), Arc::clone(provider))
                .build()?;
        Ok(Self { usual, trusted })
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self
            .usual
            .verify_server_cert(shown, intermediates, name, ocsp, now)
        {
            // webpki gives this error only for a certificate whose dates are good.
            Err(Error::InvalidCertificate(error))
                if cause(&error) == Some(&webpki::Error::CaUsedAsEndEntity)
                    && self.trusted.contains(shown) =>
            {
                verify_server_name(&shown.try_into()?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, shown, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, shown, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
