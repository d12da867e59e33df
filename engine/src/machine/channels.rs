//! The table of a connection's channels, and the order in which they take turns.

use std::collections::VecDeque;
use std::time::Instant;

use super::channel::Channel;
use crate::Error;
use crate::wakes::Wakes;

/// Names one life of a channel, until it is [released](super::Machine::release_channel).
///
/// The number on the wire is used again sooner, which is why a late ack cannot reach its next user.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ChannelKey(pub(super) usize);

#[derive(Debug, Default)]
pub(super) struct Channels {
    slots: Vec<Option<Box<Channel>>>,
    /// Who holds each number, from 1.
    numbers: Vec<Option<ChannelKey>>,
    numbers_in_use: usize,
    active: VecDeque<ChannelKey>,
}

impl Channels {
    /// The lowest free key and number.
    pub(super) fn vacancy(&self, channel_max: u16) -> Result<(ChannelKey, u16), Error> {
        let number = u16::try_from(first_vacant(&self.numbers) + 1)
            .ok()
            .filter(|&number| number <= channel_max);
        Ok((ChannelKey(first_vacant(&self.slots)), number.ok_or(Error::ChannelLimit(channel_max))?))
    }

    pub(super) fn insert(&mut self, key: ChannelKey, channel: Channel) {
        occupy(&mut self.numbers, usize::from(channel.framing.channel) - 1, key);
        occupy(&mut self.slots, key.0, Box::new(channel));
        self.numbers_in_use += 1;
    }

    #[inline]
    pub(super) fn get(&mut self, key: ChannelKey) -> Option<&mut Channel> {
        self.slots.get_mut(key.0)?.as_deref_mut()
    }

    #[inline]
    pub(super) fn by_number(&mut self, number: u16) -> Option<(ChannelKey, &mut Channel)> {
        let key = (*self.numbers.get(usize::from(number).checked_sub(1)?)?)?;
        Some((key, self.get(key)?))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Channel> {
        self.slots.iter().flatten().map(Box::as_ref)
    }

    pub(super) fn keys(&self) -> Vec<ChannelKey> {
        self.numbers.iter().flatten().copied().collect()
    }

    /// Gives the channel a turn after those that wait already.
    #[inline]
    pub(super) fn activate(&mut self, key: ChannelKey) {
        if self.get(key).is_some_and(|channel| !std::mem::replace(&mut channel.active, true)) {
            self.active.push_back(key);
        }
    }

    pub(super) fn activate_all(&mut self) {
        self.keys().into_iter().for_each(|key| self.activate(key));
    }

    pub(super) fn next_active(&mut self) -> Option<(ChannelKey, &mut Channel)> {
        let key = self.active.pop_front()?;
        let channel = self.get(key)?;
        channel.active = false;
        Some((key, channel))
    }

    pub(super) fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    pub(super) fn all_closed(&self) -> bool {
        self.numbers_in_use == 0
    }

    /// Frees the number of a closed channel, and its slot once no handle is left. If the number
    /// was freed just now, says how the channel ended.
    pub(super) fn retire_if_closed(&mut self, key: ChannelKey) -> Option<Result<(), Error>> {
        let channel = self.slots.get(key.0)?.as_ref().filter(|channel| channel.is_closed())?;
        let holder = &mut self.numbers[usize::from(channel.framing.channel) - 1];
        let ended = holder.take_if(|holder| *holder == key).and_then(|_| {
            self.numbers_in_use -= 1;
            channel.end().borrow().clone()
        });
        if !channel.attended {
            self.slots[key.0] = None;
            self.active.retain(|active| *active != key);
        }
        ended
    }

    /// Stops waiting for closes that are overdue, and finds the next deadline.
    pub(super) fn expire_closes(&mut self, now: Instant, wakes: &mut Wakes) -> Option<Instant> {
        let mut deadlines = Vec::new();
        for key in self.keys() {
            let Some(channel) = self.get(key) else { continue };
            match channel.close_deadline() {
                Some(deadline) if deadline <= now => {
                    channel.finish(Err(Error::Timeout("closing the channel")), wakes);
                    self.activate(key);
                }
                later => deadlines.extend(later),
            }
        }
        deadlines.into_iter().min()
    }

    pub(super) fn abort_all(&mut self, cause: &Error, wakes: &mut Wakes) {
        for key in self.keys() {
            if let Some(channel) = self.get(key) {
                channel.abort(cause, wakes);
            }
            self.retire_if_closed(key);
        }
    }
}

fn first_vacant<T>(slots: &[Option<T>]) -> usize {
    slots.iter().position(Option::is_none).unwrap_or(slots.len())
}

fn occupy<T>(slots: &mut Vec<Option<T>>, index: usize, value: T) {
    match slots.get_mut(index) {
        Some(slot) => *slot = Some(value),
        None => slots.push(Some(value)),
    }
}
