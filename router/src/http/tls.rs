//! TLS for the HTTP server, from `--tls-cert` and `--tls-key`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::files::read_flag_file;

/// Loads the certificate and the key, which are both PEM. The certificate's file may hold a chain, with the server's
/// own certificate first.
pub fn acceptor(certificate_file: &Path, key_file: &Path) -> Result<TlsAcceptor> {
    let certificate_name = certificate_file.display();
    let key_name = key_file.display();
    let no_certificate = || format!("--tls-cert is {certificate_name}, which holds no valid PEM certificate");
    let chain = read_flag_file("--tls-cert", certificate_file)?;
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>().with_context(no_certificate)?;
    ensure!(!chain.is_empty(), no_certificate());
    // The parser's error is left out, since it may quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(read_flag_file("--tls-key", key_file)?.as_bytes())
        .ok()
        .with_context(|| format!("--tls-key is {key_name}, which holds no PEM private key without a passphrase"))?;
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds with only a C compiler")]
    let cryptography = ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(cryptography.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .with_context(|| format!("--tls-key {key_name} cannot be used with --tls-cert {certificate_name}"))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
