//! TLS, and logging in by certificate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use amqp_engine::rustls::pki_types::CertificateDer;
use amqp_engine::rustls::pki_types::pem::PemObject;
use amqp_engine::rustls::{self, CertificateError, ClientConfig, RootCertStore};
use amqp_engine::{
    ConnectOptions, Connection, Credentials, Error, Heartbeat, Properties, QueueKind, Tls,
};
use broker_kit_tests::scripted::Listener;
use broker_kit_tests::{RabbitMq, launcher, unique};

use super::support::*;

fn secured(broker: &RabbitMq, tls: Tls) -> ConnectOptions {
    let mut options = ConnectOptions::new("localhost", broker.tls_address().port());
    options.tls = Some(tls);
    options
}

async fn connect(tls: Tls) -> Result<Connection, Error> {
    Connection::connect(&secured(RabbitMq::shared(), tls)).await
}

fn files() -> &'static launcher::Tls {
    RabbitMq::shared().tls()
}

/// A file beside the certificates, which goes when they do.
fn file_with(content: &str) -> PathBuf {
    let path = files().ca.with_file_name(unique("copy"));
    std::fs::write(&path, content).unwrap();
    path
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap()
}

#[tokio::test]
async fn a_certificate_from_an_unknown_authority_is_refused() {
    let stranger = launcher::Tls::generate().unwrap();
    for tls in [Tls::new(), Tls::new().ca_file(&stranger.ca)] {
        assert_matches!(connect(tls).await, Err(Error::Certificate(error))
            if *error == CertificateError::UnknownIssuer.into());
    }
}

#[tokio::test]
async fn a_certificate_for_another_name_is_refused() {
    let tls = Tls::new().ca_file(&files().ca).server_name("other.example");
    assert_matches!(connect(tls).await, Err(Error::Certificate(error))
        if error.to_string().contains("other.example"));
}

#[tokio::test]
async fn verification_can_be_switched_off() {
    connect(Tls::new().danger_accept_any_certificate()).await.unwrap().close().await.unwrap();
}

#[tokio::test]
async fn the_server_name_is_sent() {
    let listener = Listener::bind().await;
    let mut options: ConnectOptions = listener.url().parse().unwrap();
    options.tls = Some(Tls::new().danger_accept_any_certificate().server_name("mq.example"));
    let (connected, hello) = tokio::join!(Connection::connect(&options), async {
        let mut peer = listener.accept_raw().await;
        let head = peer.read_bytes(5).await;
        peer.read_bytes(u16::from_be_bytes([head[3], head[4]]).into()).await
    });
    assert!(hello.escape_ascii().to_string().contains("mq.example"));
    assert_matches!(connected, Err(Error::Io(_)));
}

#[tokio::test]
async fn large_publishes_are_confirmed_without_a_heartbeat_to_push_them() {
    let mut options: ConnectOptions = RabbitMq::shared().tls_url().parse().unwrap();
    options.heartbeat = Heartbeat::Off;
    let real = Real::with(&options, QueueKind::Classic).await;
    for size in [1, 16 << 10, 48 << 10, 64 << 10, 65 << 10, 4 << 20] {
        let body = patterned(size);
        let delivery = real.round_trip(Properties::default(), &body).await;
        assert!(delivery.body() == &body, "a body of {size} bytes differs");
        delivery.ack().unwrap();
    }
    real.connection.close().await.unwrap();
}

#[tokio::test]
async fn the_callers_own_configuration_is_used() {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(&files().ca).unwrap()).unwrap();
    #[allow(deprecated, reason = "the provider that the engine is built with")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS12])
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    connect(Tls::from_config(Arc::new(config))).await.unwrap().close().await.unwrap();
}

#[tokio::test]
async fn a_client_certificate_logs_in_however_its_files_were_saved() {
    let from_windows = |text: String| format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n"));
    let originals = [&files().ca, &files().client_certificate, &files().client_key];
    let [ca, certificate, key] = originals.map(|path| from_windows(read(path)));
    let both = file_with(&format!("{certificate}{key}"));
    let saved = [&ca, &certificate, &key].map(|text| file_with(text));
    let joined = [&saved[0], &both, &both];

    for paths in [originals, saved.each_ref(), joined] {
        let [ca, certificate, key] = paths.map(|path| path.display());
        let url = format!(
            "amqps://{}?auth_mechanism=external&cacertfile={ca}&certfile={certificate}&keyfile={key}",
            RabbitMq::shared().tls_address()
        );
        let real = Real::with(&url.parse().unwrap(), QueueKind::Classic).await;
        // The broker closes the channel if this is not who logged in.
        let user_id = Some(launcher::Tls::CLIENT_NAME.into());
        real.round_trip(Properties { user_id, ..Properties::default() }, b"").await.ack().unwrap();
    }
}

#[tokio::test]
async fn a_broker_that_demands_a_certificate_says_so() {
    let broker = strict_broker().await;
    let (own, stranger) = (broker.tls(), launcher::Tls::generate().unwrap());
    let trusting = || Tls::new().ca_file(&own.ca);
    for tls in [trusting(), trusting().identity(&stranger.client_certificate, &stranger.client_key)]
    {
        assert_matches!(
            Connection::connect(&secured(&broker, tls)).await,
            Err(Error::Certificate(_))
        );
    }
    let mut options =
        secured(&broker, trusting().identity(&own.client_certificate, &own.client_key));
    options.credentials = Credentials::External;
    Connection::connect(&options).await.unwrap().close().await.unwrap();
}

#[tokio::test]
async fn an_unusable_file_is_named_and_no_key_is_quoted() {
    let launcher::Tls { ca, client_certificate, client_key, server_key, .. } = files();
    let key = read(client_key);
    let secret = key.lines().nth(1).unwrap();
    let (missing, cut) = (ca.with_file_name("missing.pem"), file_with(&key.replace("-----\n", "")));
    let trusting = || Tls::new().ca_file(ca);
    for (tls, culprit) in [
        (Tls::new().ca_file(&missing), &missing),
        (Tls::new().ca_file(client_key), client_key),
        (trusting().identity(client_certificate, &cut), &cut),
        (trusting().identity(client_certificate, server_key), server_key),
    ] {
        assert_matches!(connect(tls).await, Err(Error::InvalidOptions(problem))
            if problem.contains(culprit.to_str().unwrap()) && !problem.contains(secret));
    }
}

#[tokio::test]
async fn the_wrong_scheme_for_a_port_fails_promptly() {
    let broker = RabbitMq::shared();
    let tls_to_plain = broker.tls_url_at(broker.address()).parse().unwrap();
    assert_matches!(Connection::connect(&tls_to_plain).await, Err(Error::Tls(_) | Error::Io(_)));
    let plain_to_tls = RabbitMq::url_at(broker.tls_address()).parse().unwrap();
    assert_matches!(Connection::connect(&plain_to_tls).await, Err(Error::NotAmqp(problem))
        if problem.contains("amqps://"));
}
