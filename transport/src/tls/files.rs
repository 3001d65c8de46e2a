//! Reading certificates and keys. No error repeats what is in a file.

use std::fs;
use std::path::{Path, PathBuf};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{InconsistentKeys, RootCertStore};

use crate::Error;

/// The PEM files of one end of a TLS connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TlsFiles {
    /// The certificate authorities that may have signed the peer's certificate.
    pub ca: Option<PathBuf>,
    /// This end's certificate, followed by any intermediate ones.
    pub certificate: Option<PathBuf>,
    /// The certificate's private key, if that is not in the same file.
    pub key: Option<PathBuf>,
}

pub(super) type Certificates = Vec<CertificateDer<'static>>;

impl TlsFiles {
    pub(super) fn authorities(&self) -> Result<Option<Certificates>, Error> {
        let Some(path) = &self.ca else {
            return Ok(None);
        };
        let found = certificates(path)?;
        match RootCertStore::empty().add_parsable_certificates(found.iter().cloned()) {
            (1.., _) => Ok(Some(found)),
            _ => Err(fault(path, DAMAGED)),
        }
    }

    pub(super) fn identity(
        &self,
        provider: &CryptoProvider,
    ) -> Result<Option<CertifiedKey>, Error> {
        let (path, key_path) = match (&self.certificate, &self.key) {
            (Some(path), key) => (path, key.as_ref().unwrap_or(path)),
            (None, Some(key)) => return Err(fault(key, "is a key with no certificate. Give both")),
            (None, None) => return Ok(None),
        };
        let (chain, text) = (certificates(path)?, read(key_path)?);
        if text.contains("ENCRYPTED") {
            let cure =
                "holds a key with a passphrase. Remove that with `openssl pkey -in OLD -out NEW`";
            return Err(fault(key_path, cure));
        }
        let key = PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|_| {
            fault(
                key_path,
                "holds no private key. Give a PEM file with a line such as BEGIN PRIVATE KEY",
            )
        })?;
        let key = provider.key_provider.load_private_key(key).map_err(|_| {
            let cure =
                "holds a key that cannot be used. Use RSA of at least 2048 bits, ECDSA or Ed25519";
            fault(key_path, cure)
        })?;
        let identity = CertifiedKey::new(chain, key);
        match identity.keys_match() {
            Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
                let cure = format!(
                    "does not hold the key of the first certificate in {}. Give a pair that belong together",
                    path.display()
                );
                Err(fault(key_path, &cure))
            }
            Err(rustls::Error::InvalidCertificate(rustls::CertificateError::BadEncoding)) => {
                Err(fault(path, DAMAGED))
            }
            // Whether an old form of certificate will do is for the peer to judge.
            _ => Ok(Some(identity)),
        }
    }
}

const DAMAGED: &str = "holds a certificate that is damaged or cut short. Copy the file again";

pub(super) fn system_roots() -> Result<Certificates, Error> {
    let found = rustls_native_certs::load_native_certs().certs;
    let cure = "this host has no root certificates. Install ca-certificates, or name the server's \
                certificate authority (--upstream-ca)";
    Some(found)
        .filter(|it| !it.is_empty())
        .ok_or(Error::Tls(cure.into()))
}

fn certificates(path: &Path) -> Result<Certificates, Error> {
    match CertificateDer::pem_slice_iter(read(path)?.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(fault(
            path,
            "holds no certificate. Give a PEM file with a line such as BEGIN CERTIFICATE",
        )),
        found => found.map_err(|_| fault(path, DAMAGED)),
    }
}

pub(super) fn in_text(text: &str) -> Result<Certificates, Error> {
    let found =
        CertificateDer::pem_slice_iter(tidy(text).as_bytes()).collect::<Result<Vec<_>, _>>();
    let cure = "the authorities that were given hold no whole certificate. Give PEM text with a line such as BEGIN CERTIFICATE";
    found
        .ok()
        .filter(|it| !it.is_empty())
        .ok_or(Error::Tls(cure.into()))
}

fn read(path: &Path) -> Result<String, Error> {
    let bytes = fs::read(path)
        .map_err(|error| Error::Tls(format!("cannot read {}: {error}", path.display())))?;
    Ok(tidy(&String::from_utf8_lossy(&bytes)))
}

/// The text, without the marks and indents that editors and templates add.
fn tidy(text: &str) -> String {
    let text = text.replace('\u{feff}', "");
    text.lines().map(str::trim).collect::<Vec<_>>().join("\n")
}

fn fault(path: &Path, what: &str) -> Error {
    Error::Tls(format!("{} {what}", path.display()))
}
