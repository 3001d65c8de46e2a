//! Certificates for tests, as PEM files in a folder that goes with their authority.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// The names by which a test reaches its own host.
pub const LOCAL: &[&str] = &["localhost", "127.0.0.1"];

/// A certificate authority.
#[derive(Debug)]
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

/// The paths of a certificate and of its key.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The certificate's file.
    pub certificate: String,
    /// The key's file.
    pub key: String,
}

impl Default for Authority {
    fn default() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut params = params(&folder.path().to_string_lossy(), &[], 3650);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        fs::write(folder.path().join("ca.pem"), issuer.pem()).unwrap();
        Self { issuer, folder }
    }
}

impl Authority {
    /// The file of its own certificate.
    pub fn certificate(&self) -> String {
        text(self.folder.path().join("ca.pem"))
    }

    /// Signs a certificate for `names` that expires in `days`, or has expired if that is negative. It replaces
    /// the files of any earlier one with this label.
    pub fn issue(&self, label: &str, names: &[&str], days: i64) -> Identity {
        let key = KeyPair::generate().unwrap();
        let signed = params(label, names, days)
            .signed_by(&key, &self.issuer)
            .unwrap();
        self.save(label, &signed.pem(), &key)
    }

    /// Makes a certificate that signs itself, and is marked as an authority's as `openssl req -x509` marks it.
    pub fn self_signed(&self, label: &str, names: &[&str], days: i64) -> Identity {
        let (key, mut params) = (KeyPair::generate().unwrap(), params(label, names, days));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        self.save(label, &params.self_signed(&key).unwrap().pem(), &key)
    }

    fn save(&self, label: &str, certificate: &str, key: &KeyPair) -> Identity {
        let write = |extension: &str, pem: &str| {
            let path = self.folder.path().join(format!("{label}.{extension}"));
            fs::write(&path, pem).unwrap();
            text(path)
        };
        Identity {
            certificate: write("pem", certificate),
            key: write("key", &key.serialize_pem()),
        }
    }
}

fn params(label: &str, names: &[&str], days: i64) -> CertificateParams {
    let mut params =
        CertificateParams::new(names.iter().map(|&it| it.into()).collect::<Vec<_>>()).unwrap();
    params.distinguished_name.push(DnType::CommonName, label);
    params.use_authority_key_identifier_extension = true;
    let (now, span) = (
        std::time::SystemTime::now(),
        Duration::from_secs(days.unsigned_abs() * 86_400),
    );
    params.not_after = if days < 0 { now - span } else { now + span }.into();
    params
}

fn text(path: PathBuf) -> String {
    path.into_os_string().into_string().unwrap()
}
