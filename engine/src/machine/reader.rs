//! From received bytes to whole commands. This needs no connection state, so the driver runs it
//! outside the machine's lock.

use std::collections::HashMap;

use amqp_codec::method::{BasicDeliver, BasicGetOk, BasicReturn, MethodId};
use amqp_codec::{ContentHeader, FrameHead, FrameKind, FrameMax};
use bytes::{Bytes, BytesMut};

use super::read_buffer::{BodyPool, ReadBuffer};
use crate::{Error, Message};

/// The largest frame payload accepted. RabbitMQ does not hold the header frames that it sends
/// to `frame_max`, and dead-lettering grows them.
pub(super) const MAX_FRAME_SIZE: u32 = 16 << 20;

/// The largest body accepted, which is the most that RabbitMQ can be configured to carry.
const MAX_BODY_SIZE: u64 = 512 << 20;

/// The most that all half-received messages of a connection may announce together.
const MAX_ASSEMBLING: usize = 1 << 30;

/// A method, with its content if it carries any.
#[derive(Debug)]
pub struct Command {
    pub(super) channel: u16,
    /// For a method without content, the properties and the body are empty.
    pub(super) message: Message,
}

/// Cuts received bytes into frames, and joins frames into commands.
#[derive(Debug)]
pub struct Reader {
    buffer: ReadBuffer,
    /// The bytes that the next frame needs in the buffer, once its head is there.
    awaited: usize,
    greeted: bool,
    /// The message that the last frame belonged to, if it is incomplete.
    current: Option<Assembly>,
    /// Incomplete messages of other channels, and the bytes that they announced.
    interrupted: HashMap<u16, Assembly>,
    interrupted_size: usize,
    bodies: BodyPool,
}

#[derive(Debug)]
struct Assembly {
    channel: u16,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    /// The method's frame, of this length, is still at the front of the buffer, to be taken in
    /// one slice with the header that normally follows it.
    Method(usize),
    /// The method's frame, copied out because another channel's frame came next.
    MethodAside(Vec<u8>),
    /// `pieces` is the body so far, if it comes in several frames.
    Body { message: Message, total: usize, pieces: BytesMut },
}

impl Reader {
    /// A reader at the start of a connection.
    pub fn new() -> Self {
        Self {
            buffer: ReadBuffer::new(),
            awaited: 0,
            greeted: false,
            current: None,
            interrupted: HashMap::new(),
            interrupted_size: 0,
            bodies: BodyPool::default(),
        }
    }

    /// Where to append received bytes. It has spare capacity.
    pub fn buffer(&mut self) -> &mut BytesMut {
        self.buffer.with_room_for(self.awaited)
    }

    /// Appends to `commands` all that the received bytes complete. An error is final.
    pub fn read(&mut self, commands: &mut Vec<Command>) -> Result<(), Error> {
        if !self.greeted && !self.check_greeting()? {
            return Ok(());
        }
        loop {
            let held = match self.current {
                Some(Assembly { stage: Stage::Method(len), .. }) => len,
                _ => 0,
            };
            let unread = &self.buffer[held..];
            let Some(head) = FrameHead::decode(unread, MAX_FRAME_SIZE)? else {
                self.awaited = 0;
                return Ok(());
            };
            if head.payload(unread)?.is_none() {
                self.awaited = held + head.frame_len();
                return Ok(());
            }
            if self.current.as_ref().map(|assembly| assembly.channel) != Some(head.channel) {
                self.switch_to(head.channel)?;
            }
            self.take_frame(head, commands)?;
        }
    }

    /// Takes the next frame, which is all there and belongs to the current message, if there is one.
    #[inline]
    fn take_frame(&mut self, head: FrameHead, commands: &mut Vec<Command>) -> Result<(), Error> {
        let FrameHead { kind, channel, .. } = head;
        let (size, buffer) = (head.size as usize, &mut self.buffer);
        let stage = self.current.as_mut().map(|assembly| &mut assembly.stage);
        let message = match (kind, stage) {
            (FrameKind::Heartbeat, None) if channel == 0 && size == 0 => {
                buffer.skip(head.frame_len());
                return Ok(());
            }
            (FrameKind::Method, None) if carries_content(&buffer[FrameHead::LEN..][..size]) => {
                self.current = Some(Assembly { channel, stage: Stage::Method(head.frame_len()) });
                return Ok(());
            }
            (FrameKind::Method, None) => Message::of_method(buffer.take_framed(head.frame_len())),

            (FrameKind::Header, Some(stage @ (Stage::Method(_) | Stage::MethodAside(_)))) => {
                let (message, total) = take_head(stage, buffer, head.frame_len())?;
                if total > 0 {
                    *stage = Stage::Body { message, total, pieces: BytesMut::new() };
                    return Ok(());
                }
                message
            }

            (FrameKind::Body, Some(Stage::Body { message, total, pieces }))
                if pieces.len() + size <= *total =>
            {
                let body = if size == *total {
                    buffer.take_framed(head.frame_len())
                } else {
                    if pieces.capacity() == 0 {
                        // Beyond the usual limit, memory is taken only as the bytes really arrive.
                        *pieces = self.bodies.take((*total).min(MAX_FRAME_SIZE as usize));
                    }
                    pieces.extend_from_slice(&buffer[FrameHead::LEN..][..size]);
                    buffer.skip(head.frame_len());
                    if pieces.len() < *total {
                        return Ok(());
                    }
                    self.bodies.finish(std::mem::take(pieces))
                };
                Message { head: std::mem::take(&mut message.head), body, ..*message }
            }
            _ => {
                return Err(Error::protocol(format_args!(
                    "an unexpected {kind:?} frame of {size} bytes on channel {channel}"
                )));
            }
        };
        self.current = None;
        commands.push(Command { channel, message });
        Ok(())
    }

    /// Puts the current message aside, and takes up that of `channel`.
    #[inline]
    fn switch_to(&mut self, channel: u16) -> Result<(), Error> {
        if let Some(mut assembly) = self.current.take() {
            if let Stage::Method(len) = assembly.stage {
                assembly.stage = Stage::MethodAside(self.buffer[..len].to_vec());
                self.buffer.skip(len);
            }
            self.interrupted_size += assembly.announced();
            self.interrupted.insert(assembly.channel, assembly);
            if self.interrupted_size > MAX_ASSEMBLING {
                return Err(Error::protocol("over 1 GiB of messages are half sent"));
            }
        }
        if !self.interrupted.is_empty() {
            self.current = self.interrupted.remove(&channel);
            self.interrupted_size -= self.current.as_ref().map_or(0, Assembly::announced);
        }
        Ok(())
    }

    /// A broker begins with a method on channel 0. Says whether enough has arrived to tell.
    fn check_greeting(&mut self) -> Result<bool, Error> {
        const START: &[u8] = &[FrameKind::Method as u8, 0, 0, 0];
        let seen = &self.buffer[..self.buffer.len().min(START.len())];
        if START.starts_with(seen) {
            self.greeted = seen.len() == START.len();
            return Ok(self.greeted);
        }
        let hint = match &self.buffer[..] {
            [0x15 | 0x16, 3, ..] => "; that is TLS, so use amqps://",
            [b'H', b'T', b'T', b'P', ..] => "; that is HTTP, so check the port",
            _ => "",
        };
        let greeting = self.buffer[..self.buffer.len().min(24)].escape_ascii();
        Err(Error::NotAmqp(format!("it answered \"{greeting}\"{hint}").into()))
    }
}

impl Default for Reader {
    fn default() -> Self {
        Self::new()
    }
}

impl Assembly {
    fn announced(&self) -> usize {
        match &self.stage {
            Stage::Method(len) => *len,
            Stage::MethodAside(frame) => frame.len(),
            Stage::Body { message, total, .. } => message.size() + total,
        }
    }
}

/// Joins a method with the header frame that is next in `buffer`, and gives the body's size.
#[inline]
fn take_head(
    method: &mut Stage,
    buffer: &mut ReadBuffer,
    header_len: usize,
) -> Result<(Message, usize), Error> {
    let head = match method {
        Stage::MethodAside(frames) => {
            frames.extend_from_slice(&buffer[..header_len]);
            buffer.skip(header_len);
            Bytes::copy_from_slice(&frames[FrameHead::LEN..frames.len() - 1])
        }
        Stage::Method(len) => buffer.take_framed(*len + header_len),
        Stage::Body { .. } => return Err(Error::protocol("a second content header")),
    };
    // What is left of two frames: payload, frame end, frame head, payload.
    let method_len = head.len() - header_len;
    let header_at = method_len + FrameMax::OVERHEAD;
    let total = ContentHeader::decode(&head[header_at..])?.body_size;
    if total > MAX_BODY_SIZE {
        return Err(Error::protocol(format_args!(
            "a body of {total} bytes, over the limit of {MAX_BODY_SIZE}"
        )));
    }
    let properties_at = (header_at + ContentHeader::PROPERTIES_OFFSET) as u32;
    Ok((
        Message { head, method_len: method_len as u32, properties_at, body: Bytes::new() },
        total as usize,
    ))
}

#[inline]
fn carries_content(method: &[u8]) -> bool {
    let [c0, c1, m0, m1, ..] = *method else { return false };
    let id = MethodId { class: u16::from_be_bytes([c0, c1]), method: u16::from_be_bytes([m0, m1]) };
    [BasicDeliver::ID, BasicGetOk::ID, BasicReturn::ID].contains(&id)
}
