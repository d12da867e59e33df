//! The client's bytes as commands. These rules hold whatever the broker has told it.

use std::collections::BTreeMap;

use amqp_codec::{ContentHeader, FrameHead, FrameKind, FrameMax, Method, PROTOCOL_HEADER};
use bytes::{Buf, Bytes, BytesMut};

pub struct Inbound {
    pub frame_max: FrameMax,
    buffer: BytesMut,
    /// Each channel's half-received message.
    partial: BTreeMap<u16, Command>,
}

#[derive(Clone)]
pub struct Command {
    pub channel: u16,
    method: Bytes,
    header: Option<Bytes>,
    pub body: Vec<u8>,
}

impl Command {
    pub fn method(&self) -> Method<'_> {
        Method::decode(&self.method).expect("a malformed method")
    }

    pub fn header(&self) -> Option<ContentHeader<'_>> {
        Some(ContentHeader::decode(self.header.as_ref()?).expect("a malformed header"))
    }

    fn is_complete(&self) -> bool {
        let Some(header) = self.header() else {
            return !matches!(self.method(), Method::BasicPublish(_));
        };
        assert!(self.body.len() as u64 <= header.body_size, "a body longer than announced");
        self.body.len() as u64 == header.body_size
    }
}

impl Inbound {
    pub fn new() -> Self {
        Self { frame_max: FrameMax::MIN, buffer: BytesMut::new(), partial: BTreeMap::new() }
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    pub fn take_greeting(&mut self) -> bool {
        let is_there = self.buffer.len() >= PROTOCOL_HEADER.len();
        if is_there {
            assert_eq!(self.buffer.split_to(PROTOCOL_HEADER.len()), PROTOCOL_HEADER[..]);
        }
        is_there
    }

    pub fn next_command(&mut self) -> Option<Command> {
        loop {
            let limit = self.frame_max.payload() as u32;
            let head = FrameHead::decode(&self.buffer, limit).expect("an illegal frame")?;
            let len = head.payload(&self.buffer).expect("an illegal frame")?.len();
            self.buffer.advance(FrameHead::LEN);
            let payload = self.buffer.split_to(len).freeze();
            self.buffer.advance(1);

            let channel = head.channel;
            let command = match (head.kind, self.partial.remove(&channel)) {
                (FrameKind::Heartbeat, None) if channel == 0 && len == 0 => continue,
                (FrameKind::Method, None) => {
                    Command { channel, method: payload, header: None, body: Vec::new() }
                }
                (FrameKind::Header, Some(command @ Command { header: None, .. })) => {
                    Command { header: Some(payload), ..command }
                }
                (FrameKind::Body, Some(mut command @ Command { header: Some(_), .. }))
                    if len > 0 =>
                {
                    command.body.extend_from_slice(&payload);
                    command
                }
                _ => panic!("{head:?} breaks the order of a message's frames"),
            };
            if command.is_complete() {
                return Some(command);
            }
            self.partial.insert(channel, command);
        }
    }
}
