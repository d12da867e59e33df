//! A throwaway certificate authority, with one certificate for the broker and one for a client.

use std::path::PathBuf;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::launcher::guard::Scratch;
use crate::unique;

/// Paths of PEM files. Keys are PKCS #8, without a passphrase.
#[derive(Debug)]
pub struct Tls {
    /// The authority that signed both certificates.
    pub ca: PathBuf,
    /// Valid for `localhost` and `127.0.0.1`.
    pub server_certificate: PathBuf,
    /// The key of the server's certificate.
    pub server_key: PathBuf,
    /// Its common name is [`Tls::CLIENT_NAME`].
    pub client_certificate: PathBuf,
    /// The key of the client's certificate.
    pub client_key: PathBuf,
    _directory: Scratch,
}

impl Tls {
    /// The user as whom the client certificate logs in with `EXTERNAL`.
    pub const CLIENT_NAME: &str = "tls-client";

    /// Makes a new authority and certificates. A second set gives ones that a broker does not trust.
    pub fn generate() -> Result<Self> {
        let directory = Scratch::new("tls")?;
        let mut authority = named(&unique("broker-kit test authority"), &[])?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        let ca = directory.write("ca.pem", &authority.self_signed(&key)?.pem())?;
        let issuer = Issuer::new(authority, key);

        let issue = |file: &str, mut params: CertificateParams, purpose| -> Result<_> {
            params.extended_key_usages = vec![purpose];
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate()?;
            let certificate = params.signed_by(&key, &issuer)?;
            Ok((
                directory.write(&format!("{file}.pem"), &certificate.pem())?,
                directory.write(&format!("{file}.key"), &key.serialize_pem())?,
            ))
        };
        let server = named("localhost", &["localhost", "127.0.0.1"])?;
        let (server_certificate, server_key) =
            issue("server", server, ExtendedKeyUsagePurpose::ServerAuth)?;
        let client = named(Self::CLIENT_NAME, &[])?;
        let (client_certificate, client_key) =
            issue("client", client, ExtendedKeyUsagePurpose::ClientAuth)?;
        Ok(Self {
            ca,
            server_certificate,
            server_key,
            client_certificate,
            client_key,
            _directory: directory,
        })
    }
}

fn named(common_name: &str, hosts: &[&str]) -> Result<CertificateParams> {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}
