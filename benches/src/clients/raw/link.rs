//! A connection with one channel.

use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytes::BufMut;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::protocol::frame::{Encode, FRAME_MAX, Fields, Inbox, PROTOCOL_HEADER, method};
use crate::protocol::socket::{self, Socket};
use crate::workload::Job;

pub(super) const CHANNEL: u16 = 1;

pub(super) struct Link {
    pub socket: Socket,
    pub inbox: Inbox,
}

impl Link {
    pub fn open(job: &Job) -> Result<Self> {
        let url = crate::clients::parse_url(&job.url)?;
        let (at, user) = (&url.authority, &url.authority.userinfo);
        let tcp = TcpStream::connect((at.host.as_str(), at.port))?;
        let tls = job.ca.as_deref().map(|ca| tls(ca, &at.host)).transpose()?;
        let mut link = Self { socket: Socket::new(tcp, tls)?, inbox: Inbox::default() };

        link.socket.write(PROTOCOL_HEADER)?;
        link.await_method(method::START)?;
        link.send(0, method::START_OK, |out| {
            out.put_u32(0);
            out.put_short("PLAIN");
            out.put_long(|out| {
                out.put_slice(format!("\0{}\0{}", user.username, user.password).as_bytes())
            });
            out.put_short("en_US");
        })?;
        link.await_method(method::TUNE)?;
        link.send(0, method::TUNE_OK, |out| {
            out.put_u16(CHANNEL);
            out.put_u32(FRAME_MAX as u32);
            out.put_u16(0);
        })?;
        link.call(0, method::OPEN, |out| {
            out.put_short(&url.vhost);
            out.put_u16(0);
        })?;
        link.call(CHANNEL, method::CHANNEL_OPEN, |out| out.put_short(""))?;
        Ok(link)
    }

    pub fn fill(&mut self) -> Result<()> {
        ensure!(self.inbox.fill(&mut self.socket)? > 0, "the server hung up");
        Ok(())
    }

    pub fn send(
        &mut self,
        channel: u16,
        method: u32,
        fields: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        let mut frame = Vec::new();
        frame.put_method(channel, method, fields);
        Ok(self.socket.write(&frame)?)
    }

    pub fn call(
        &mut self,
        channel: u16,
        request: u32,
        fields: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        self.send(channel, request, fields)?;
        self.await_method(method::reply_to(request))
    }

    pub fn ack_through(&mut self, tag: u64) -> Result<()> {
        let mut frame = Vec::with_capacity(32);
        frame.put_ack_through(CHANNEL, tag);
        Ok(self.socket.write(&frame)?)
    }

    pub fn close(mut self) -> Result<()> {
        self.call(0, method::CLOSE, |out| {
            out.put_u16(200);
            out.put_short("");
            out.put_u32(0);
        })
    }

    fn await_method(&mut self, method: u32) -> Result<()> {
        loop {
            match self.inbox.next_frame()? {
                Some(frame) => return expect(method, frame.payload).map(drop),
                None => self.fill()?,
            }
        }
    }
}

/// The fields of a method frame, provided that it holds the wanted method.
#[inline]
pub(super) fn expect(wanted: u32, mut payload: Fields<'_>) -> Result<Fields<'_>> {
    match payload.u32()? {
        found if found == wanted => Ok(payload),
        method::CLOSE | method::CHANNEL_CLOSE => {
            bail!("closed by the server: {} {}", payload.u16()?, payload.short()?.escape_ascii())
        }
        found => bail!("expected method {wanted:#010x}, and got {found:#010x}"),
    }
}

fn tls(ca: &Path, host: &str) -> Result<rustls::Connection> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca)?)?;
    let config = ClientConfig::builder_with_provider(socket::crypto())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(ClientConnection::new(Arc::new(config), host.to_owned().try_into()?)?.into())
}
