use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use broker_kit::{
    Broker, BrokerBuilder, Bytes, ClaimCheck, Compression, Failure, PublishError, millis,
};
use broker_kit_tests::unique;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;

use crate::support::{Scene, Seen, accept, encoded, encoding_of, fail_for_now, noise};

/// A store in a directory, whose bodies are in `bodies/`.
struct Store(PathBuf);

impl Store {
    fn new() -> Self {
        let root = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(unique("store"));
        fs::create_dir_all(root.join("bodies")).unwrap();
        Self(root)
    }

    fn broker(&self) -> BrokerBuilder {
        let store = Arc::new(LocalFileSystem::new_with_prefix(&self.0).unwrap());
        Broker::builder().claim_check(ClaimCheck::new(store, "bodies").threshold(1000))
    }

    fn bodies(&self) -> PathBuf {
        self.0.join("bodies")
    }

    fn count(&self) -> usize {
        fs::read_dir(self.bodies()).unwrap().count()
    }

    /// Puts a file in the directory's place, so that every access fails.
    fn break_down(&self) {
        fs::rename(self.bodies(), self.0.join("away")).unwrap();
        fs::write(self.bodies(), "").unwrap();
    }

    fn recover(&self) {
        fs::remove_file(self.bodies()).unwrap();
        fs::rename(self.0.join("away"), self.bodies()).unwrap();
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[tokio::test]
async fn a_body_over_the_threshold_travels_and_is_retried_as_a_reference() {
    let store = Store::new();
    let scene = Scene::with(store.broker()).await;
    let mut seen = Seen::by(scene.worker().retry([millis(20)]), fail_for_now).await;
    let publisher = scene.publisher().await.unwrap();

    // The second is more than the broker would take.
    for (body, is_stored) in [(vec![1; 1000], false), (vec![2; 20 << 20], true)] {
        publisher.publish("", &body).await.unwrap();
        for _attempt in 0..2 {
            let message = seen.next().await;
            assert!(message.body() == &body);
            assert_eq!(encoding_of(message.properties()), None);
        }
        let (copy, _) = scene.dead_letter().await;
        assert_eq!(store.count(), usize::from(is_stored));
        if is_stored {
            assert_eq!(encoding_of(copy.properties()).unwrap(), "claim-check");
            let name = std::str::from_utf8(copy.body()).unwrap();
            assert!(fs::read(store.bodies().join(name)).unwrap() == body);
        }
    }
}

#[tokio::test]
async fn a_body_is_compressed_first_and_stored_only_if_still_large() {
    let store = Store::new();
    let scene = Scene::with(store.broker()).await;
    let mut seen = Seen::by(scene.worker(), fail_for_now).await;
    let publisher = scene.publisher().compress(Compression::zstd()).await.unwrap();
    for (body, encoding) in [(vec![0; 9000], "zstd"), (noise(3000).repeat(3), "claim-check, zstd")]
    {
        publisher.publish("", &body).await.unwrap();
        assert!(seen.next().await.body() == &body);
        assert_eq!(encoding_of(scene.dead_letter().await.0.properties()).unwrap(), encoding);
    }
    assert_eq!(store.count(), 1);
}

#[tokio::test]
async fn a_reference_resolves_only_to_an_object_under_the_prefix_and_the_cap() {
    let store = Store::new();
    let outside = store.0.join("outside");
    fs::write(&outside, "private").unwrap();
    fs::write(store.bodies().join("huge"), [0; 5001]).unwrap();
    let scene = Scene::with(store.broker().max_inflated_size(5000)).await;
    let seen = Seen::by(scene.worker().retry([millis(60_000)]), accept).await;

    let (path, url) = (outside.to_str().unwrap(), format!("file://{}", outside.display()));
    let escapes = ["../outside", "..%2Foutside", "..\\outside", "..", "", path, &url];
    let refused = escapes.map(|reference| (reference, "not the name of an object"));
    for (reference, cause) in
        refused.into_iter().chain([("outside", "has no object"), ("huge", "over 5000 bytes")])
    {
        scene.publish_raw(encoded("claim-check"), reference.as_bytes()).await;
        let (_, reason) = scene.dead_letter().await;
        assert!(reason.contains(cause), "{reference:?}: {reason}");
    }
    assert!(seen.is_empty());
}

#[tokio::test]
async fn a_worker_without_a_store_never_takes_the_reference_for_the_body() {
    let scene = Scene::new().await;
    let seen = Seen::by(scene.worker(), accept).await;
    scene.publish_raw(encoded("claim-check"), b"0123abcd").await;
    assert!(scene.dead_letter().await.1.contains("no store"));
    assert!(seen.is_empty());
}

#[tokio::test]
async fn an_outage_of_the_store_is_transient_on_both_sides() {
    let store = Store::new();
    fs::write(store.bodies().join("waiting"), "the body").unwrap();
    let scene = Scene::with(store.broker()).await;
    let (sender, mut failures) = tokio::sync::mpsc::unbounded_channel();
    let worker = scene.worker().retry([millis(50); 500]).classify(move |failure| {
        let _ = sender.send(failure.to_string());
        failure.kind()
    });
    let mut seen = Seen::by(worker, accept).await;
    store.break_down();

    let error = scene.publisher().await.unwrap().publish("", vec![0; 2000]).await.unwrap_err();
    assert!(matches!(error, PublishError::NotSent(_)), "{error}");
    assert!(error.to_string().contains("claim-check store"), "{error}");
    assert_eq!(Failure::from(error).kind(), broker_kit::FailureKind::Transient);

    scene.publish_raw(encoded("claim-check"), b"waiting").await;
    let failure = broker_kit_tests::soon(failures.recv()).await.unwrap();
    assert!(failure.contains("cannot read the claim-check store"), "{failure}");
    store.recover();
    assert_eq!(seen.next().await.body(), "the body");
}

#[tokio::test]
async fn a_store_that_streams_its_objects_is_read_too() {
    let claim_check = ClaimCheck::new(Arc::new(InMemory::new()), "bodies").threshold(1000);
    let scene = Scene::with(Broker::builder().claim_check(claim_check)).await;
    let (mut seen, body) = (Seen::by(scene.worker(), accept).await, noise(5000));
    scene.publisher().await.unwrap().publish("", &body).await.unwrap();
    assert_eq!(seen.next().await.body(), &body);
}

#[tokio::test]
async fn a_call_and_its_reply_may_both_be_stored() {
    let store = Store::new();
    let scene = Scene::with(store.broker()).await;
    scene.worker().serve(|body: Bytes| async move { Ok(body.repeat(2)) }).await.unwrap();
    let client = scene.broker.rpc(scene.exchange()).await.unwrap();
    assert!(client.call::<Bytes>("", noise(2000)).await.unwrap() == noise(2000).repeat(2));
    assert_eq!(store.count(), 2);
}
