//! Free loopback ports that stay ours while their server is down.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};

/// Below the kernel's ephemeral range, so that no outgoing connection takes a port during a restart.
const RANGE: Range<u16> = 16_000..32_000;

#[derive(Debug)]
pub(crate) struct Port {
    number: u16,
    /// Holding the UDP port of the same number keeps launchers in other processes off this one.
    _claim: UdpSocket,
}

impl Port {
    pub(crate) fn reserve() -> Result<Self> {
        let claim = |number| {
            let _claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _claim })
        };
        (0..1000).find_map(|_| claim(fastrand::u16(RANGE))).context("found no free loopback port")
    }

    pub(crate) fn number(&self) -> u16 {
        self.number
    }

    pub(crate) fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}
