//! Turning [`Tls`] settings into a rustls session.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::options::Trust;
use crate::{Error, Tls};

/// Everything needed to secure a socket, so that bad settings fail before one is opened.
pub(crate) struct Connector {
    config: Arc<ClientConfig>,
    server_name: ServerName<'static>,
}

impl Connector {
    pub(crate) async fn new(tls: &Tls, host: &str) -> Result<Self, Error> {
        let name = tls.server_name.as_deref().unwrap_or(host);
        let server_name = ServerName::try_from(name.to_owned())
            .map_err(|_| Error::invalid_options(format_args!("{name:?} is no TLS server name")))?;
        let config = match tls.config.clone() {
            Some(config) => config,
            None => {
                let tls = tls.clone();
                let built = tokio::task::spawn_blocking(move || build_config(&tls)).await;
                Arc::new(built.map_err(std::io::Error::from)??)
            }
        };
        Ok(Self { config, server_name })
    }

    pub(crate) async fn secure(self, stream: TcpStream) -> Result<TlsStream<TcpStream>, Error> {
        Ok(TlsConnector::from(self.config).connect(self.server_name, stream).await?)
    }
}

fn build_config(tls: &Tls) -> Result<ClientConfig, Error> {
    let provider = provider()?;
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(Error::invalid_options)?;

    let mut roots = RootCertStore::empty();
    let builder = match &tls.trust {
        Trust::SystemRoots => {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if roots.is_empty() {
                return Err(Error::invalid_options(
                    "the system has no root certificates; install them, or name a CA file",
                ));
            }
            builder.with_root_certificates(roots)
        }
        Trust::CaFile(path) => {
            for certificate in read_certificates(path)? {
                roots.add(certificate).map_err(|error| bad_file(path, error))?;
            }
            builder.with_root_certificates(roots)
        }
        Trust::Anyone => {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(TrustAnyone(algorithms)))
        }
    };

    let Some((certificate_path, key_path)) = &tls.identity else {
        return Ok(builder.with_no_client_auth());
    };
    // The parser's own error may quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(&read_pem(key_path)?)
        .map_err(|_| bad_file(key_path, "holds no unencrypted PEM private key"))?;
    builder
        .with_client_auth_cert(read_certificates(certificate_path)?, key)
        .map_err(|error| bad_file(key_path, error))
}

/// The application's choice if it made one. Asking rustls to choose would panic whenever two
/// providers are compiled in.
fn provider() -> Result<Arc<CryptoProvider>, Error> {
    let installed = CryptoProvider::get_default().cloned();
    #[cfg(feature = "ring")]
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange; an application that wants it installs a provider"
    )]
    let installed = installed.or_else(|| Some(Arc::new(crypto::ring::default_provider())));
    installed.ok_or_else(|| {
        Error::invalid_options(
            "TLS needs a crypto provider: enable the `ring` feature, or install a default one",
        )
    })
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(&read_pem(path)?).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(bad_file(path, "holds no valid PEM certificate")),
    }
}

fn read_pem(path: &Path) -> Result<Vec<u8>, Error> {
    let text = std::fs::read_to_string(path).map_err(|error| bad_file(path, error))?;
    // A byte order mark would hide the first section, and with it the head of a chain.
    Ok(text.replace('\u{feff}', "").into_bytes())
}

fn bad_file(path: &Path, problem: impl Display) -> Error {
    Error::invalid_options(format_args!("{}: {problem}", path.display()))
}

#[derive(Debug)]
struct TrustAnyone(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for TrustAnyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
