use std::fs;
use std::path::PathBuf;

use broker_kit::{BrokerConfig, PublishError, PublisherConfig, WorkerConfig};
use broker_kit_tests::launcher::Permissions;
use broker_kit_tests::{Proxy, RabbitMq, soon, unique};

use crate::support::{Scene, Seen, encoding_of, fail_for_now};

const SECRET: &str = "hunter2";

fn broker_config(variables: &[(&str, &str)]) -> Result<BrokerConfig, broker_kit::Error> {
    BrokerConfig::default().with_vars("AMQP", variables.iter().copied())
}

#[test]
fn the_environment_and_files_mean_the_same_however_they_are_written() {
    let variables = [
        ("APP_CONCURRENCY", " 8\r"),
        ("app_retry", "500ms, 1min 30s,"),
        ("APP_MAX_PARKED_BYTES", "16 mib"),
        ("APP_TIMEOUT", ""),
        ("APP_SERVICE_HOST", "ignored"),
        ("OTHER_PREFETCH", "3"),
    ];
    let from_env = WorkerConfig::default().with_vars("APP_", variables).unwrap();
    let from_toml: WorkerConfig =
        toml::from_str("Concurrency = 8\r\nretry = ['500ms', '90s']\nmax-parked-bytes = 16777216")
            .unwrap();
    let from_json: WorkerConfig = serde_json::from_str(
        r#"{"concurrency": "8", "retry": "500ms,90s", "max_parked_bytes": "16MiB", "timeout": null}"#,
    )
    .unwrap();
    let shown = format!("{from_env:?}");
    assert!(shown.contains("[500ms, 90s]") && shown.contains("16777216"), "{shown}");
    assert_eq!(shown, format!("{from_toml:?}"));
    assert_eq!(shown, format!("{from_json:?}"));
}

#[test]
fn an_error_names_the_setting_and_never_quotes_the_value() {
    for (name, value) in [
        ("concurrency", "0"),
        ("prefetch", "65536"),
        ("timeout", "77"),
        ("timeout", "0s"),
        ("timeout", "7M"),
        ("retry", "7s,soon"),
        ("max_parked_bytes", "-7"),
        ("max_parked_bytes", SECRET),
    ] {
        let variable = format!("APP_{}", name.to_uppercase());
        let error = WorkerConfig::default().with_vars("APP", [(&variable, value)]).unwrap_err();
        assert!(error.to_string().contains(&variable), "{error}");
        let json = serde_json::from_str::<WorkerConfig>(&format!("{{{name:?}: {value:?}}}"));
        for text in [error.to_string(), json.unwrap_err().to_string()] {
            assert!(text.starts_with(&format!("invalid {name}: ")), "{text}");
            assert!(value.len() < 2 || value == "0s" || !text.contains(value), "{text}");
        }
    }
    for (json, named) in [
        (r#"{"concurency": 8}"#, "concurency"),
        (r#"{"timeout": {"secs": 8}}"#, "timeout"),
        (r#"{"timeout": ["8s"]}"#, "timeout"),
    ] {
        let error = serde_json::from_str::<WorkerConfig>(json).unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
}

#[test]
fn no_secret_shows_in_debug_or_in_an_error() {
    let (good, bad) = (format!("amqp://u:{SECRET}@host"), format!("amqp://u:{SECRET}@host:99999"));
    let config = broker_config(&[("AMQP_URL", &good), ("AMQP_PASSWORD", SECRET)]).unwrap();
    let in_a_file: BrokerConfig = toml::from_str(&format!("url = {bad:?}")).unwrap();
    let misplaced = broker_config(&[("AMQP_URL", &good), ("AMQP_PASSWORD_FILE", SECRET)]).unwrap();
    let errors = [&in_a_file, &misplaced, &BrokerConfig::default()]
        .map(|config| config.builder().unwrap_err().to_string());
    for (error, setting) in errors.iter().zip(["url", "password_file", "url"]) {
        assert!(error.starts_with(&format!("invalid {setting}: ")), "{error}");
    }
    let shown = format!("{config:?} {:?} {in_a_file:?} {errors:?}", config.builder().unwrap());
    assert!(!shown.contains(SECRET), "{shown}");
}

#[test]
fn several_urls_are_parted_even_if_a_password_holds_a_comma() {
    let urls = "amqp://u:a,b@one,amqp://u:a,b@two, amqps://three\n";
    let shown = format!("{:?}", broker_config(&[("AMQP_URL", urls)]).unwrap().builder().unwrap());
    assert_eq!(shown.matches(" host: ").count(), 3, "{shown}");
}

#[tokio::test]
async fn a_password_file_is_read_as_saved_and_again_at_each_connect() {
    let (rabbit, user) = (RabbitMq::shared(), unique("user"));
    rabbit.add_user(&user, "first secret");
    rabbit.set_permissions(&user, "/", Permissions { configure: "", write: "", read: "" });
    let file = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(&user);
    fs::write(&file, "\u{feff}first secret\r\n").unwrap();

    let proxy = Proxy::start(rabbit.address()).unwrap();
    let url = format!("amqp://{}", proxy.address());
    let variables =
        [("AMQP_URL", &*url), ("AMQP_USER", &user), ("AMQP_PASSWORD_FILE", file.to_str().unwrap())];
    let broker = broker_config(&variables).unwrap().builder().unwrap().connect().await.unwrap();

    let mut events = broker.events();
    fs::write(&file, "a wrong one").unwrap();
    proxy.cut_all();
    while !soon(events.recv()).await.unwrap().to_string().contains("login refused") {}
    fs::remove_file(file).unwrap();
}

#[tokio::test]
async fn settings_reach_the_worker_and_the_publisher_and_the_environment_wins() {
    let scene = Scene::new().await;
    let worker: WorkerConfig = toml::from_str("retry = '1h'").unwrap();
    let worker = worker.with_vars("W", [("W_RETRY", "10ms,20ms")]).unwrap();
    let mut seen = Seen::by(scene.worker().config(&worker), fail_for_now).await;
    let publisher: PublisherConfig =
        toml::from_str("compression = 'ZSTD'\nmax_body_size = '1KB'").unwrap();
    let publisher = scene.publisher().config(&publisher).await.unwrap();

    let too_large = publisher.publish("", crate::support::noise(1001)).await;
    assert!(matches!(too_large, Err(PublishError::NotSent(_))));
    publisher.publish("", vec![0; 5000]).await.unwrap();
    for attempt in 1..=3 {
        assert_eq!(seen.next().await.attempt(), attempt);
    }
    assert_eq!(encoding_of(scene.dead_letter().await.0.properties()).unwrap(), "zstd");
}
