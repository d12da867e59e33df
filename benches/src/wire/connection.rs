//! One connection: read what there is, answer it, deliver what the prefetch allows.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::BufMut;

use super::channel::Channel;
use super::{Shared, Tally};
use crate::protocol::frame::{
    Encode, FRAME_MAX, Fields, Frame, HEARTBEAT, Inbox, METHOD, PROTOCOL_HEADER, method,
};
use crate::protocol::socket::Socket;

const CAPABILITIES: [&str; 7] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "authentication_failure_close",
    "per_consumer_qos",
];

pub(super) fn serve(mut socket: Socket, shared: &Shared) -> Result<Tally> {
    let mut greeting = [0; PROTOCOL_HEADER.len()];
    let count = socket.read(&mut greeting)?;
    ensure!(greeting[..count] == *PROTOCOL_HEADER, "wrong protocol header");

    let mut connection = Connection {
        socket,
        shared,
        channels: BTreeMap::new(),
        out: Vec::new(),
        tally: Tally::default(),
    };
    connection.out.put_method(0, method::START, put_start);
    connection.run()?;
    connection.socket.close();
    for channel in connection.channels.into_values() {
        channel.close(&mut connection.tally)?;
    }
    Ok(connection.tally)
}

struct Connection<'a> {
    socket: Socket,
    shared: &'a Shared,
    channels: BTreeMap<u16, Channel<'a>>,
    out: Vec<u8>,
    tally: Tally,
}

impl Connection<'_> {
    fn run(&mut self) -> Result<()> {
        let mut inbox = Inbox::default();
        let mut delivering = false;
        loop {
            delivering = delivering || self.shared.all_queues_are_consumed();
            for channel in self.channels.values_mut() {
                channel.confirm(&mut self.out);
                if delivering {
                    channel.deliver(&mut self.out, &mut self.socket)?;
                }
            }
            self.socket.write(&self.out)?;
            self.out.clear();

            match inbox.fill(&mut self.socket) {
                Ok(0) => return Ok(()),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.heartbeat(),
                Err(error) => return Err(error.into()),
            }
            while let Some(frame) = inbox.next_frame()? {
                if self.handle(frame)?.is_break() {
                    return Ok(self.socket.write(&self.out)?);
                }
            }
        }
    }

    #[inline]
    fn handle(&mut self, frame: Frame<'_>) -> Result<ControlFlow<()>> {
        let id = frame.channel;
        let is = |method: u32| {
            frame.kind == METHOD && frame.payload.0.first_chunk() == Some(&method.to_be_bytes())
        };
        match self.channels.get_mut(&id) {
            Some(_) if is(method::CHANNEL_CLOSE) => {
                self.channels.remove(&id).context("no channel")?.close(&mut self.tally)?;
                self.out.put_method(id, method::reply_to(method::CHANNEL_CLOSE), |_| {});
            }
            Some(channel) => channel.handle(frame, &mut self.out, &mut self.tally)?,
            // The client's heartbeats keep the read from timing out, so each is answered.
            None if id == 0 && frame.kind == HEARTBEAT => self.heartbeat(),
            None if id == 0 && frame.kind == METHOD => return self.control(frame.payload),
            None if is(method::CHANNEL_OPEN) => {
                self.channels.insert(id, Channel::new(id, self.shared));
                self.out
                    .put_method(id, method::reply_to(method::CHANNEL_OPEN), |out| out.put_u32(0));
            }
            None => bail!("a frame on channel {id}, which is not open"),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn control(&mut self, mut fields: Fields<'_>) -> Result<ControlFlow<()>> {
        match fields.u32()? {
            method::START_OK => self.out.put_method(0, method::TUNE, |out| {
                out.put_u16(2047);
                out.put_u32(FRAME_MAX as u32);
                out.put_u16(60);
            }),
            method::TUNE_OK => {
                let (_channel_max, frame_max, heartbeat) =
                    (fields.u16()?, fields.u32()?, fields.u16()?);
                ensure!(
                    frame_max as usize == FRAME_MAX,
                    "only a frame_max of {FRAME_MAX} is served"
                );
                let interval = (heartbeat > 0).then(|| Duration::from_secs(heartbeat.into()) / 2);
                self.socket.tcp().set_read_timeout(interval)?;
            }
            method::OPEN => {
                self.out.put_method(0, method::reply_to(method::OPEN), |out| out.put_short(""));
            }
            method::CLOSE => {
                self.out.put_method(0, method::reply_to(method::CLOSE), |_| {});
                return Ok(ControlFlow::Break(()));
            }
            other => bail!("connection method {other:#010x} is not served"),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn heartbeat(&mut self) {
        self.out.put_frame(HEARTBEAT, 0, |_| {});
    }
}

fn put_start(out: &mut Vec<u8>) {
    out.put_slice(&[0, 9]);
    out.put_long(|properties| {
        properties.put_short("capabilities");
        properties.put_u8(b'F');
        properties.put_long(|capabilities| {
            for name in CAPABILITIES {
                capabilities.put_short(name);
                capabilities.put_slice(b"t\x01");
            }
        });
        for (name, value) in [("product", "wire"), ("version", "4.2.0"), ("cluster_name", "wire")] {
            properties.put_short(name);
            properties.put_u8(b'S');
            properties.put_long(|text| text.put_slice(value.as_bytes()));
        }
    });
    out.put_long(|mechanisms| mechanisms.put_slice(b"PLAIN"));
    out.put_long(|locales| locales.put_slice(b"en_US"));
}
