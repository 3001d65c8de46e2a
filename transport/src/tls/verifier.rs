//! Judging a server's certificate.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::explain::cause;
use super::files::Certificates;

/// What is asked of a server's certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TlsChecks {
    /// A trusted authority has signed it, and it has the server's name.
    #[default]
    All,
    /// A trusted authority has signed it.
    Authority,
    /// Nothing, so that anybody could pose as the server.
    None,
}

/// The usual checks, with one addition that OpenSSL has too: a server may show a trusted certificate itself.
///
/// `openssl req -x509` marks a self-signed certificate as an authority's, which webpki does not let a server use.
#[derive(Debug)]
pub(super) struct ServerVerifier {
    provider: Arc<CryptoProvider>,
    checks: TlsChecks,
    roots: Arc<RootCertStore>,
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
        checks: TlsChecks,
        provider: Arc<CryptoProvider>,
    ) -> Self {
        let roots = roots(&trusted);
        Self {
            provider,
            checks,
            roots,
            trusted,
        }
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.checks == TlsChecks::None {
            return Ok(ServerCertVerified::assertion());
        }
        let (parsed, algorithms) = (
            shown.try_into()?,
            self.provider.signature_verification_algorithms.all,
        );
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            algorithms,
        ) {
            // webpki gives this error only for a certificate whose dates are good.
            Err(Error::InvalidCertificate(error))
                if cause(&error) == Some(&webpki::Error::CaUsedAsEndEntity)
                    && self.trusted.contains(shown) => {}
            verdict => verdict?,
        }
        if self.checks == TlsChecks::All {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(
            message,
            shown,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            shown,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}
