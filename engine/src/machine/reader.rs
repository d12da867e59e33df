//! From received bytes to whole commands. This needs no connection state, so the driver runs it
//! outside the machine's lock.

use std::collections::HashMap;

use amqp_codec::method::{BasicDeliver, BasicGetOk, BasicReturn, MethodId};
use amqp_codec::{ContentHeader, FrameHead, FrameKind};
use bytes::{Buf, Bytes, BytesMut};

use crate::buffers::BufferPool;
use crate::{Error, Message};

/// The largest frame payload accepted. RabbitMQ does not hold the header frames that it sends
/// to `frame_max`, and dead-lettering grows them.
pub const MAX_FRAME_SIZE: u32 = 16 << 20;

/// The largest body accepted, which is the most that RabbitMQ can be configured to carry.
pub const MAX_BODY_SIZE: u64 = 512 << 20;

/// The most that all half-received messages of a connection may announce together.
const MAX_ASSEMBLING: usize = 1 << 30;

const BUFFER_SIZE: usize = 256 << 10;

/// A read is offered at least this much room.
const MIN_READ: usize = 32 << 10;

/// Messages are slices of read buffers. Once this many buffers are held by them, further
/// messages are copied out, so that holding a few small messages cannot pin more than 8 MiB.
const BUFFERS_LENT: usize = 32;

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
    buffer: BytesMut,
    origin: Origin,
    pool: BufferPool,
    /// The length of the frame at the front of the buffer, once its head is there.
    awaited: usize,
    greeted: bool,
    /// The message that the last frame belonged to, if it is incomplete.
    current: Option<Assembly>,
    /// Incomplete messages of other channels, and the bytes that they announced.
    interrupted: HashMap<u16, Assembly>,
    interrupted_size: usize,
}

/// Where the read buffer came from, which decides whether messages may keep slices of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Origin {
    Pool,
    /// Sized for one frame that is larger than the pool's buffers.
    OneFrame,
    /// Taken when the pool had lent out all that it may: nothing keeps a slice of this one.
    Private,
}

#[derive(Debug)]
struct Assembly {
    command: Command,
    /// `None` until the header arrives.
    body_size: Option<usize>,
    /// The body so far, if it comes in several frames.
    pieces: Vec<u8>,
}

impl Reader {
    /// A reader at the start of a connection.
    pub fn new() -> Self {
        let mut pool = BufferPool::new(BUFFER_SIZE, BUFFERS_LENT);
        Self {
            buffer: pool.take(),
            origin: Origin::Pool,
            pool,
            awaited: 0,
            greeted: false,
            current: None,
            interrupted: HashMap::new(),
            interrupted_size: 0,
        }
    }

    /// Where to append received bytes. It has spare capacity.
    pub fn buffer(&mut self) -> &mut BytesMut {
        let held = self.buffer.len();
        // Starting over in the same buffer keeps reads in the cache.
        if self.origin == Origin::Pool && held < MIN_READ {
            let _ = self.buffer.try_reclaim(BUFFER_SIZE - held);
        }
        let wanted = if self.awaited > held { self.awaited - held } else { MIN_READ };
        if self.buffer.capacity() - held < wanted {
            self.replace_buffer(held + wanted);
        }
        &mut self.buffer
    }

    /// Appends to `commands` all that the received bytes complete. An error is final.
    pub fn read(&mut self, commands: &mut Vec<Command>) -> Result<(), Error> {
        if !self.greeted && !self.check_greeting()? {
            return Ok(());
        }
        self.awaited = 0;
        while let Some(head) = FrameHead::decode(&self.buffer, MAX_FRAME_SIZE)? {
            if head.payload(&self.buffer)?.is_none() {
                self.awaited = head.frame_len();
                break;
            }
            self.buffer.advance(FrameHead::LEN);
            self.take_frame(head, commands)?;
            self.buffer.advance(1);
        }
        Ok(())
    }

    /// Consumes the payload at the front of the buffer.
    #[inline]
    fn take_frame(&mut self, head: FrameHead, commands: &mut Vec<Command>) -> Result<(), Error> {
        let size = head.size as usize;
        if self.current.as_ref().map(|assembly| assembly.command.channel) != Some(head.channel) {
            self.switch_to(head.channel)?;
        }
        let (buffer, origin) = (&mut self.buffer, self.origin);
        let detach = |buffer: &mut BytesMut, len: usize| match origin {
            Origin::Pool | Origin::OneFrame => buffer.split_to(len).freeze(),
            Origin::Private => {
                let copy = Bytes::copy_from_slice(&buffer[..len]);
                buffer.advance(len);
                copy
            }
        };

        let is_complete = match (head.kind, &mut self.current) {
            (FrameKind::Heartbeat, None) if head.channel == 0 && size == 0 => false,
            (FrameKind::Method, None) => {
                let method = detach(buffer, size);
                let is_complete = !carries_content(&method);
                let message = Message { method, properties: Bytes::new(), body: Bytes::new() };
                let command = Command { channel: head.channel, message };
                self.current = Some(Assembly { command, body_size: None, pieces: Vec::new() });
                is_complete
            }
            (FrameKind::Header, Some(Assembly { command, body_size: body_size @ None, .. })) => {
                let announced = ContentHeader::decode(&buffer[..size])?.body_size;
                if announced > MAX_BODY_SIZE {
                    return Err(Error::protocol(format_args!(
                        "a body of {announced} bytes, over the limit of {MAX_BODY_SIZE}"
                    )));
                }
                *body_size = Some(announced as usize);
                buffer.advance(ContentHeader::PROPERTIES_OFFSET);
                command.message.properties =
                    detach(buffer, size - ContentHeader::PROPERTIES_OFFSET);
                announced == 0
            }
            (FrameKind::Body, Some(Assembly { command, body_size: Some(total), pieces }))
                if pieces.len() + size <= *total =>
            {
                if size == *total {
                    command.message.body = detach(buffer, size);
                } else {
                    // Beyond the usual limit, memory is taken only as the bytes really arrive.
                    pieces.reserve_exact(
                        (*total).min(MAX_FRAME_SIZE as usize).saturating_sub(pieces.len()),
                    );
                    pieces.extend_from_slice(&buffer[..size]);
                    buffer.advance(size);
                    if pieces.len() == *total {
                        command.message.body = std::mem::take(pieces).into();
                    }
                }
                command.message.body.len() == *total
            }
            (kind, _) => {
                return Err(Error::protocol(format_args!(
                    "an unexpected {kind:?} frame of {size} bytes on channel {}",
                    head.channel
                )));
            }
        };
        if is_complete {
            commands.extend(self.current.take().map(|assembly| assembly.command));
        }
        Ok(())
    }

    /// Puts the current message aside, and takes up that of `channel`.
    #[inline]
    fn switch_to(&mut self, channel: u16) -> Result<(), Error> {
        if let Some(assembly) = self.current.take() {
            self.interrupted_size += assembly.announced();
            self.interrupted.insert(assembly.command.channel, assembly);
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

    #[cold]
    fn replace_buffer(&mut self, needed: usize) {
        // The used buffer is counted first, so that none is ever lent past the limit.
        let unread = self.buffer.split();
        if self.origin == Origin::Pool {
            self.pool.retire(std::mem::take(&mut self.buffer));
        }
        (self.buffer, self.origin) = if needed > BUFFER_SIZE {
            (BytesMut::with_capacity(needed), Origin::OneFrame)
        } else if let Some(free) = self.pool.reclaim() {
            (free, Origin::Pool)
        } else if !self.pool.is_full() {
            (self.pool.take(), Origin::Pool)
        } else {
            (self.pool.take(), Origin::Private)
        };
        self.buffer.extend_from_slice(&unread);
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
        self.command.message.size() + self.body_size.unwrap_or(0)
    }
}

#[inline]
fn carries_content(method: &[u8]) -> bool {
    let [c0, c1, m0, m1, ..] = *method else { return false };
    let id = MethodId { class: u16::from_be_bytes([c0, c1]), method: u16::from_be_bytes([m0, m1]) };
    [BasicDeliver::ID, BasicGetOk::ID, BasicReturn::ID].contains(&id)
}
