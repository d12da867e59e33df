//! Reading and writing frames, as the server.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use amqp_codec::method::MethodId;
use amqp_codec::{ContentHeader, FrameHead, FrameKind, FrameMax, Method, Properties, encode_body};
use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::PATIENCE;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for S {}

/// The server's end of one connection. Dropping it drops the socket.
///
/// It reads only when asked to, and holds the client to `frame_max` and to the order of a
/// message's frames. A read that is dropped loses nothing.
pub struct Peer {
    stream: Box<dyn Stream>,
    received: BytesMut,
    /// For each channel, the publish whose content is still to come.
    incomplete: HashMap<u16, Sent>,
    pub(super) frame_max: FrameMax,
}

/// One frame from the client.
#[derive(Debug, Clone)]
pub struct RawFrame {
    /// Its type, channel and size.
    pub head: FrameHead,
    /// Its payload.
    pub payload: Bytes,
}

/// A method from the client, with its content if it is a publish.
#[derive(Clone)]
pub struct Sent {
    /// The channel.
    pub channel: u16,
    /// The body; empty unless it is a publish.
    pub body: BytesMut,
    method: Bytes,
    header: Option<Bytes>,
}

impl Peer {
    pub(super) fn new(stream: impl AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static) -> Self {
        Self {
            stream: Box::new(stream),
            received: BytesMut::new(),
            incomplete: HashMap::new(),
            frame_max: FrameMax::DEFAULT,
        }
    }

    /// Sends a method.
    pub async fn send<'a>(&mut self, channel: u16, method: impl Into<Method<'a>>) {
        let mut frame = BytesMut::new();
        method.into().encode(channel, self.frame_max, &mut frame).expect("a valid method");
        self.send_bytes(&frame).await;
    }

    /// Sends a method with content.
    pub async fn send_message<'a>(
        &mut self,
        channel: u16,
        method: impl Into<Method<'a>>,
        properties: &Properties<'_>,
        body: &[u8],
    ) {
        let frames = self.encode_message(channel, method, properties, body);
        self.send_bytes(&frames).await;
    }

    /// The frames of a method with content, for a test that joins, cuts or damages them.
    pub fn encode_message<'a>(
        &self,
        channel: u16,
        method: impl Into<Method<'a>>,
        properties: &Properties<'_>,
        body: &[u8],
    ) -> BytesMut {
        // RabbitMQ does not hold its own header frames to `frame_max` either.
        let unlimited = FrameMax::new(u32::MAX).expect("over the minimum");
        let mut frames = BytesMut::new();
        method.into().encode(channel, self.frame_max, &mut frames).expect("a valid method");
        properties
            .encode_header(body.len() as u64, channel, unlimited, &mut frames)
            .expect("valid properties");
        encode_body(body, channel, self.frame_max, &mut frames);
        frames
    }

    /// Sends a frame with any payload.
    pub async fn send_frame(&mut self, kind: FrameKind, channel: u16, payload: &[u8]) {
        let head = FrameHead { kind, channel, size: payload.len() as u32 };
        self.send_bytes(&[&head.to_bytes(), payload, &[amqp_codec::FRAME_END]].concat()).await;
    }

    /// Sends any bytes.
    pub async fn send_bytes(&mut self, mut bytes: &[u8]) {
        timeout(PATIENCE, self.send_all(&mut bytes)).await.expect("the client reads");
    }

    /// Sends `bytes`, however long that takes. If this is dropped, `bytes` is what is left.
    pub async fn send_all(&mut self, bytes: &mut &[u8]) {
        self.stream.write_all_buf(bytes).await.expect("the client's socket is open");
    }

    /// Expects exactly this method next.
    pub async fn expect<'a>(&mut self, channel: u16, method: impl Into<Method<'a>>) -> Sent {
        let method = method.into();
        let sent = self.expect_any(channel, method.id()).await;
        assert_eq!(sent.method(), method);
        sent
    }

    /// Expects this kind of method next, with any fields.
    pub async fn expect_any(&mut self, channel: u16, id: MethodId) -> Sent {
        match timeout(PATIENCE, self.receive()).await {
            Ok(Some(sent)) if (sent.channel, sent.method().id()) == (channel, id) => sent,
            Ok(Some(sent)) => panic!("expected {id} on channel {channel}, got {sent:?}"),
            Ok(None) => panic!("expected {id} on channel {channel}, but the client hung up"),
            Err(_) => panic!("expected {id} on channel {channel}, but the client is silent"),
        }
    }

    /// Expects nothing but heartbeats for `span`.
    pub async fn expect_silence(&mut self, span: Duration) {
        if let Ok(sent) = timeout(span, self.receive()).await {
            panic!("expected silence on an open connection, got {sent:?}");
        }
    }

    /// Expects the client to drop the socket without another method.
    pub async fn expect_hang_up(&mut self) {
        let sent = timeout(PATIENCE, self.receive()).await.expect("the client hangs up");
        assert!(sent.is_none(), "expected the client to hang up, got {sent:?}");
    }

    /// The next whole method, however long that takes; `None` once the client has hung up.
    pub async fn receive(&mut self) -> Option<Sent> {
        loop {
            let RawFrame { head: FrameHead { kind, channel, .. }, payload } =
                self.receive_frame().await?;
            let sent = match (kind, self.incomplete.remove(&channel)) {
                (FrameKind::Heartbeat, None) if channel == 0 => continue,
                (FrameKind::Method, None) => {
                    Sent { channel, method: payload, header: None, body: BytesMut::new() }
                }
                (FrameKind::Header, Some(sent @ Sent { header: None, .. })) => {
                    Sent { header: Some(payload), ..sent }
                }
                (FrameKind::Body, Some(mut sent @ Sent { header: Some(_), .. })) => {
                    sent.body.extend_from_slice(&payload);
                    sent
                }
                (kind, sent) => panic!("a stray {kind:?} frame on channel {channel} in {sent:?}"),
            };
            if sent.is_complete() {
                return Some(sent);
            }
            self.incomplete.insert(channel, sent);
        }
    }

    /// The next frame, heartbeats included; `None` once the client has hung up.
    pub async fn receive_frame(&mut self) -> Option<RawFrame> {
        loop {
            let limit = self.frame_max.payload() as u32;
            if let Some(head) = FrameHead::decode(&self.received, limit).expect("a valid frame")
                && head.payload(&self.received).expect("a valid frame").is_some()
            {
                let frame = self.received.split_to(head.frame_len()).freeze();
                let payload = frame.slice(FrameHead::LEN..frame.len() - 1);
                return Some(RawFrame { head, payload });
            }
            self.fill().await?;
        }
    }

    /// The next `count` bytes, whatever they are.
    pub async fn read_bytes(&mut self, count: usize) -> Bytes {
        while self.received.len() < count {
            let filled = timeout(PATIENCE, self.fill()).await;
            filled.expect("the client writes").expect("the client's socket is open");
        }
        self.received.split_to(count).freeze()
    }

    async fn fill(&mut self) -> Option<()> {
        self.received.reserve(super::PIPE_CAPACITY);
        self.stream.read_buf(&mut self.received).await.ok().filter(|&read| read > 0).map(drop)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer").finish_non_exhaustive()
    }
}

impl Sent {
    /// The method.
    pub fn method(&self) -> Method<'_> {
        Method::decode(&self.method).expect("a valid method")
    }

    /// The properties; empty unless it is a publish.
    pub fn properties(&self) -> Properties<'_> {
        self.header().unwrap_or_default().properties
    }

    fn header(&self) -> Option<ContentHeader<'_>> {
        self.header.as_ref().map(|header| ContentHeader::decode(header).expect("a valid header"))
    }

    fn is_complete(&self) -> bool {
        !matches!(self.method(), Method::BasicPublish(_))
            || self.header().is_some_and(|header| header.body_size == self.body.len() as u64)
    }
}

impl fmt::Debug for Sent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on channel {}", self.method(), self.channel)?;
        match self.header {
            Some(_) => write!(f, " with {} bytes", self.body.len()),
            None => Ok(()),
        }
    }
}
