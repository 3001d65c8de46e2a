//! The flags for TLS.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use rdmux_transport::{TlsClient, TlsFiles, TlsServer};

#[derive(Debug, Args)]
#[command(next_help_heading = "TLS")]
pub(super) struct Tls {
    /// The certificate that encrypted listeners show, followed by any intermediate ones, as PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,

    /// That certificate's private key [default: in the same file]
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,

    /// Demand from each client of an encrypted listener a certificate that an authority in this file signed
    #[arg(long, value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,

    /// The authorities to trust for an encrypted upstream [default: the system's]
    #[arg(long, value_name = "FILE")]
    upstream_ca: Option<PathBuf>,

    /// The name that an encrypted upstream's certificate must have [default: the address's host, or localhost for a path]
    #[arg(long, value_name = "NAME")]
    upstream_server_name: Option<String>,

    /// The certificate to show to an upstream that demands one
    #[arg(long, value_name = "FILE")]
    upstream_cert: Option<PathBuf>,

    /// That certificate's private key [default: in the same file]
    #[arg(long, value_name = "FILE")]
    upstream_key: Option<PathBuf>,
}

impl Tls {
    /// Refuses flags that would have no effect, since whoever gave them believes that traffic is encrypted.
    pub(super) fn check_use(&self, has_listener: bool, has_upstream: bool) -> Result<()> {
        ensure!(
            has_listener || self.listener_files() == TlsFiles::default(),
            "the --tls flags are for an encrypted listener, and there is none. Use one, as in --listen rediss://127.0.0.1:6379"
        );
        ensure!(
            has_upstream || !self.describes_upstream(),
            "--upstream-ca, --upstream-server-name and --upstream-cert are for an encrypted upstream, and there is none. \
             Use one, as in --upstream rediss://192.0.2.1:6379"
        );
        Ok(())
    }

    /// Reads the listeners' files, if any are given.
    pub(super) fn server(&self, is_needed: bool) -> Result<Option<TlsServer>> {
        ensure!(
            !is_needed || self.tls_cert.is_some(),
            "an encrypted listener needs a certificate. Give --tls-cert FILE and --tls-key FILE"
        );
        let load = |_| {
            TlsServer::load(&self.listener_files()).context("cannot set up TLS for the listeners")
        };
        self.tls_cert.as_ref().map(load).transpose()
    }

    /// Reads the upstreams' files, or the system's roots.
    pub(super) fn client(&self, is_needed: bool) -> Result<Option<TlsClient>> {
        let load = || match (
            TlsClient::load(&self.upstream_files())?,
            &self.upstream_server_name,
        ) {
            (client, Some(name)) => client.with_server_name(name),
            (client, None) => Ok(client),
        };
        is_needed
            .then(load)
            .transpose()
            .context("cannot set up TLS for the upstreams")
    }

    pub(super) fn upstream_key_file(&self) -> Option<PathBuf> {
        self.upstream_key.clone().or(self.upstream_cert.clone())
    }

    fn describes_upstream(&self) -> bool {
        self.upstream_files() != TlsFiles::default() || self.upstream_server_name.is_some()
    }

    fn listener_files(&self) -> TlsFiles {
        files([&self.tls_client_ca, &self.tls_cert, &self.tls_key])
    }

    fn upstream_files(&self) -> TlsFiles {
        files([&self.upstream_ca, &self.upstream_cert, &self.upstream_key])
    }
}

/// What to use in place of a TLS option of redis-server or redis-cli. `name` has no leading dashes.
///
/// Redis uses one set of files in both directions, so the flag with the nearest spelling is often the wrong one.
pub(super) fn advice_for_redis_option(name: &str) -> Option<&'static str> {
    Some(match name {
        "tls-ca-cert-file" | "cacert" => {
            "Use --upstream-ca to verify the server, or --tls-client-ca to verify clients"
        }
        "tls-cert-file" | "cert" => {
            "Use --tls-cert for the certificate that clients see, or --upstream-cert for the one that the server sees"
        }
        "tls-key-file" | "key" => {
            "Use --tls-key with --tls-cert, or --upstream-key with --upstream-cert"
        }
        "tls-client-cert-file" => "Use --upstream-cert",
        "tls-client-key-file" => "Use --upstream-key",
        "tls-auth-clients" => "Use --tls-client-ca to demand a certificate from each client",
        "sni" => "Use --upstream-server-name",
        "tls" | "tls-port" => "Give --listen or --upstream an address that starts with rediss://",
        _ => return None,
    })
}

fn files(paths: [&Option<PathBuf>; 3]) -> TlsFiles {
    let mut files = TlsFiles::default();
    [files.ca, files.certificate, files.key] = paths.map(Clone::clone);
    files
}
