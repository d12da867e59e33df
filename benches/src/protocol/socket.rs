//! A blocking socket, plain or under TLS.

use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;

pub enum Socket {
    Plain(TcpStream),
    /// The buffer lets one system call fetch many records.
    Tls(Box<rustls::Connection>, BufReader<TcpStream>),
}

impl Socket {
    pub fn new(mut tcp: TcpStream, tls: Option<rustls::Connection>) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let Some(mut tls) = tls else {
            return Ok(Self::Plain(tcp));
        };
        tls.set_buffer_limit(None);
        while tls.is_handshaking() {
            tls.complete_io(&mut tcp)?;
        }
        Ok(Self::Tls(Box::new(tls), BufReader::with_capacity(256 * 1024, tcp)))
    }

    pub fn tcp(&self) -> &TcpStream {
        match self {
            Self::Plain(tcp) => tcp,
            Self::Tls(_, tcp) => tcp.get_ref(),
        }
    }

    /// Blocks until there is something, and returns all that there is room for.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (tls, tcp) = match self {
            Self::Plain(tcp) => return tcp.read(buffer),
            Self::Tls(tls, tcp) => (tls, tcp),
        };
        let mut filled = 0;
        loop {
            match tls.reader().read(&mut buffer[filled..]) {
                Ok(0) => return Ok(filled),
                Ok(count) => filled += count,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if filled > 0 && tcp.buffer().is_empty() => return Ok(filled),
                Err(_) if tcp.fill_buf()?.is_empty() => return Ok(0),
                Err(_) => {
                    tls.read_tls(tcp)?;
                    tls.process_new_packets().map_err(io::Error::other)?;
                }
            }
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_parts(&mut [IoSlice::new(bytes)])
    }

    /// Ends TLS in good order. The peer may have gone already.
    pub fn close(&mut self) {
        if let Self::Tls(tls, _) = self {
            tls.send_close_notify();
            let _ = self.write(&[]);
        }
    }

    /// Writes all the parts, in as few system calls as it can.
    pub fn write_parts(&mut self, mut unwritten: &mut [IoSlice<'_>]) -> io::Result<()> {
        match self {
            Self::Plain(tcp) => {
                IoSlice::advance_slices(&mut unwritten, 0);
                while !unwritten.is_empty() {
                    let count = tcp.write_vectored(unwritten)?;
                    IoSlice::advance_slices(&mut unwritten, count);
                }
            }
            Self::Tls(tls, tcp) => {
                for part in unwritten {
                    tls.writer().write_all(part)?;
                }
                while tls.wants_write() {
                    tls.write_tls(tcp.get_mut())?;
                }
            }
        }
        Ok(())
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, which loopback can do without")]
pub fn crypto() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
