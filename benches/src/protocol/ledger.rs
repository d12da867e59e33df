//! Numbered things that await an acknowledgement.

use std::collections::VecDeque;

use anyhow::{Result, bail};

/// A channel's deliveries or publishes, numbered from 1, each to be settled exactly once.
pub struct Ledger<T> {
    entries: VecDeque<Option<T>>,
    /// The number of the first entry.
    first: u64,
    outstanding: usize,
}

/// What an ack or a nack covers.
#[derive(Clone, Copy, Debug)]
pub enum Cover {
    Only(u64),
    Through(u64),
}

impl Cover {
    pub fn new(tag: u64, multiple: bool) -> Self {
        if multiple { Self::Through(tag) } else { Self::Only(tag) }
    }
}

impl<T> Ledger<T> {
    /// Returns the entry's number.
    #[inline]
    pub fn push(&mut self, entry: T) -> u64 {
        self.entries.push_back(Some(entry));
        self.outstanding += 1;
        self.first + self.entries.len() as u64 - 1
    }

    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    /// Hands each covered entry to `settled`. As with RabbitMQ, the number named must itself be
    /// outstanding, except that "through 0" means everything.
    #[inline]
    pub fn settle(&mut self, cover: Cover, mut settled: impl FnMut(T)) -> Result<()> {
        let range = match cover {
            Cover::Through(0) => 0..self.entries.len(),
            Cover::Through(tag) => 0..self.position(tag)? + 1,
            Cover::Only(tag) => self.position(tag).map(|at| at..at + 1)?,
        };
        for entry in self.entries.range_mut(range).filter_map(Option::take) {
            self.outstanding -= 1;
            settled(entry);
        }
        let finished = self.entries.iter().take_while(|entry| entry.is_none()).count();
        self.entries.drain(..finished);
        self.first += finished as u64;
        Ok(())
    }

    fn position(&self, tag: u64) -> Result<usize> {
        match tag.checked_sub(self.first).map(|at| at as usize) {
            Some(at) if matches!(self.entries.get(at), Some(Some(_))) => Ok(at),
            _ => bail!("tag {tag} is unknown, or was settled twice"),
        }
    }
}

impl<T> Default for Ledger<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), first: 1, outstanding: 0 }
    }
}
